//! Finds the process's cgroups, of version 1, 2 or both, and reads their limits.

use std::path::{Component, Path};

use coreloom_abi::CpuSet;

use super::files::Files;
use crate::topology::NUMBERS;

/// Version 1 writes "no limit" as the largest whole number of pages.
const UNLIMITED_BYTES: u64 = 1 << 62;

/// Linux's limit.
const MAX_PATH_BYTES: usize = 4096;

/// Where the cgroup hierarchies are mounted.
#[derive(Clone, Debug)]
pub(crate) struct Mounts(Vec<Mount>);

#[derive(Clone, Debug)]
struct Mount {
    /// The group that shows at the mount point; in a container, often its own.
    top: String,
    point: String,
    /// The controllers of a version 1 hierarchy; `None` for version 2.
    controllers: Option<String>,
}

impl Mount {
    fn new(top: &str, point: &str, filesystem: &str, options: &str) -> Option<Self> {
        let controllers = match filesystem {
            "cgroup2" => None,
            "cgroup" => Some(options.to_owned()),
            "cpuset" => Some("cpuset".to_owned()),
            _ => return None,
        };
        Some(Self {
            top: unescape(top),
            point: unescape(point).trim_matches('/').to_owned(),
            controllers,
        })
    }

    /// `id parent device top point options [tags...] - filesystem source options`
    fn from_mountinfo(line: &str) -> Option<Self> {
        let (mount, filesystem) = line.split_once(" - ")?;
        let (mut mount, mut filesystem) = (mount.split(' '), filesystem.split(' '));
        let (top, point) = (mount.nth(3)?, mount.next()?);
        Self::new(top, point, filesystem.next()?, filesystem.nth(1)?)
    }

    /// `source point filesystem options ...`
    fn from_mounts(line: &str) -> Option<Self> {
        let mut fields = line.split(' ');
        Self::new("/", fields.nth(1)?, fields.next()?, fields.next()?)
    }

    /// The folder of `group` and those of its ancestors, nearest first, if this mount shows it.
    fn folders(&self, group: &str) -> Option<Vec<String>> {
        // No such folder can be opened, and those of all its ancestors would fill the memory.
        if self.point.len() + group.len() > MAX_PATH_BYTES {
            return None;
        }
        let below = Path::new(group).strip_prefix(&self.top).ok()?;
        // A group outside the process's cgroup namespace is written with `..`.
        if below.components().any(|part| part == Component::ParentDir) {
            return None;
        }
        let folder = |path: &Path| Path::new(&self.point).join(path).display().to_string();
        Some(below.ancestors().map(folder).collect())
    }
}

/// Mount tables write these four characters in octal.
fn unescape(field: &str) -> String {
    let escapes = [
        ("\\040", " "),
        ("\\011", "\t"),
        ("\\012", "\n"),
        ("\\134", "\\"),
    ];
    let replace = |text: String, (from, to)| text.replace(from, to);
    escapes.into_iter().fold(field.to_owned(), replace)
}

fn has(controllers: &str, wanted: &str) -> bool {
    controllers.split(',').any(|name| name == wanted)
}

impl Mounts {
    pub fn read(files: &Files) -> Self {
        let table = |path, parse: fn(&str) -> Option<Mount>| {
            let mounts: Vec<Mount> = files.text(path)?.lines().filter_map(parse).collect();
            (!mounts.is_empty()).then_some(mounts)
        };
        let mounts = table("proc/self/mountinfo", Mount::from_mountinfo)
            .or_else(|| table("proc/self/mounts", Mount::from_mounts))
            .or_else(|| table("proc/mounts", Mount::from_mounts));
        Self(mounts.unwrap_or_else(|| Self::usual(files)))
    }

    /// Where systemd and container runtimes put the hierarchies.
    fn usual(files: &Files) -> Vec<Mount> {
        let version_1 = ["cpuset", "cpu,cpuacct", "cpu", "memory"].map(|controllers| {
            let point = format!("sys/fs/cgroup/{controllers}");
            Mount::new("/", &point, "cgroup", controllers)
        });
        let version_2 = Mount::new("/", "sys/fs/cgroup", "cgroup2", "");
        let all = version_1.into_iter().chain([version_2]).flatten();
        all.filter(|mount| files.exists(&mount.point)).collect()
    }

    /// The groups that the process is in now; it can be moved at any time.
    pub fn groups<'a>(&'a self, files: &'a Files) -> Groups<'a> {
        let membership = files.text("proc/self/cgroup").unwrap_or_else(|| {
            let cpuset = files.text("proc/self/cpuset").unwrap_or("/".to_owned());
            format!("1:cpuset:{cpuset}\n0::{cpuset}")
        });
        Groups {
            mounts: &self.0,
            files,
            membership,
        }
    }
}

pub(crate) struct Groups<'a> {
    mounts: &'a [Mount],
    files: &'a Files,
    /// Lines of `id:controllers:path`, where version 2 has no controllers.
    membership: String,
}

impl Groups<'_> {
    pub fn cpuset(&self) -> Option<CpuSet> {
        // The plain files hold what was asked for, which can be more than was given.
        let names = [
            "cpuset.cpus.effective",
            "cpuset.effective_cpus",
            "effective_cpus",
            "cpuset.cpus",
            "cpus",
        ];
        let (folders, _) = self.folders("cpuset");
        let mut paths = (folders.iter()).flat_map(|at| names.map(|name| format!("{at}/{name}")));
        paths.find_map(|path| self.files.list(&path))
    }

    pub fn quota_cpus(&self) -> Option<f64> {
        let (folders, version_1) = self.folders("cpu");
        let quota = |folder: &String| {
            let (quota, period): (i64, i64) = if version_1 {
                let quota = self.files.number(&format!("{folder}/cpu.cfs_quota_us"));
                let period = format!("{folder}/cpu.cfs_period_us");
                let quota = quota.filter(|&quota| quota > 0)?;
                (quota, self.files.number(&period).unwrap_or(DEFAULT_PERIOD))
            } else {
                let path = format!("{folder}/cpu.max");
                self.files.parsed(&path, "a quota", parse_cpu_max)?
            };
            (quota > 0 && period > 0).then(|| quota as f64 / period as f64)
        };
        let tightest = folders.iter().filter_map(quota).reduce(f64::min);
        tightest.map(|cpus| cpus.clamp(*NUMBERS.start(), *NUMBERS.end()))
    }

    pub fn throttled_periods(&self) -> u64 {
        let count = |folder: &String| {
            let stat = self.files.text(&format!("{folder}/cpu.stat"))?;
            let mut lines = stat.lines();
            (lines
                .find_map(|line| line.strip_prefix("nr_throttled "))?
                .parse())
            .ok()
        };
        let (folders, _) = self.folders("cpu");
        folders
            .iter()
            .filter_map(count)
            .fold(0, u64::saturating_add)
    }

    pub fn memory_limit_bytes(&self) -> Option<u64> {
        let (folders, version_1) = self.folders("memory");
        let name = match version_1 {
            true => "memory.limit_in_bytes",
            false => "memory.max",
        };
        let parse = |text: &str| match text {
            "max" => Some(u64::MAX),
            bytes => bytes.parse().ok(),
        };
        let limit = |folder| (self.files).parsed(&format!("{folder}/{name}"), "a size", parse);
        let tightest = folders.iter().filter_map(limit).min();
        tightest.filter(|&bytes| bytes < UNLIMITED_BYTES)
    }

    /// The folders of the process's group under `controller` and of its ancestors, nearest first,
    /// and whether they are of version 1. A controller is in version 2 unless version 1 has it.
    fn folders(&self, controller: &str) -> (Vec<String>, bool) {
        let owns =
            |mount: &&Mount| (mount.controllers.as_ref()).is_some_and(|c| has(c, controller));
        let mut mounts: Vec<&Mount> = self.mounts.iter().filter(owns).collect();
        let version_1 = !mounts.is_empty();
        if !version_1 {
            mounts.extend(self.mounts.iter().filter(|m| m.controllers.is_none()));
        }
        let group = self.membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            has(controllers, if version_1 { controller } else { "" }).then_some(path)
        });
        // Of several mounts of one hierarchy, the one with the highest top shows most ancestors.
        let shown = mounts.iter().filter_map(|m| m.folders(group?));
        let top_alone = || mounts.iter().take(1).map(|m| m.point.clone()).collect();
        let folders = shown.max_by_key(Vec::len).unwrap_or_else(top_alone);
        (folders, version_1)
    }
}

/// The kernel's period, in microseconds, unless it is told another.
const DEFAULT_PERIOD: i64 = 100_000;

/// Reads `150000 100000` or `max 100000`; no quota is -1, as in version 1.
fn parse_cpu_max(text: &str) -> Option<(i64, i64)> {
    let mut words = text.split_whitespace();
    let quota = match words.next()? {
        "max" => -1,
        number => number.parse().ok()?,
    };
    let period = words.next().map_or(Ok(DEFAULT_PERIOD), str::parse);
    Some((quota, period.ok()?))
}
