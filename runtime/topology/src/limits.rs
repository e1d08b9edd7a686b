//! What the process may use: its inherited mask, and its cgroups' cpuset, quota and memory limit.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use coreloom_abi::{CpuSet, Machine};

use crate::sysfs::cgroups::Mounts;
use crate::sysfs::files::Files;
use crate::{Topology, os};

/// What the process may use, at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// The online CPUs inside the inherited mask and the cpuset; `None` if nothing is known.
    pub allowed: Option<CpuSet>,
    /// The tightest quota of the cgroup and its ancestors, in CPUs' worth of time.
    pub quota_cpus: Option<f64>,
    /// The tightest memory limit of the cgroup and its ancestors.
    pub memory_limit_bytes: Option<u64>,
}

impl Limits {
    /// Sets which of `machine`'s CPUs are allowed, and its quota.
    ///
    /// Limits that would leave no CPU are a misreading, since the process runs: they allow all.
    pub fn apply_to(&self, machine: &mut Machine) {
        let allowed = self.among(&machine.select(|_| true));
        for cpu in &mut machine.cpus {
            cpu.allowed = allowed.contains(cpu.id);
        }
        machine.quota_cpus = self.quota_cpus;
    }

    fn among(&self, online: &CpuSet) -> CpuSet {
        narrowed(Some(online.clone()), self.allowed.as_ref()).unwrap_or_default()
    }
}

impl Topology {
    /// Replaces the limits with ones read later.
    pub fn set_limits(&mut self, limits: &Limits) {
        let online = self.online();
        self.allowed = Some(limits.among(&online)).filter(|allowed| *allowed != online);
        self.quota_cpus = limits.quota_cpus;
        self.memory_limit_bytes = limits.memory_limit_bytes;
    }
}

/// Reads the limits again and again, for the price of a few small files.
#[derive(Clone, Debug)]
pub struct LimitsReader {
    root: PathBuf,
    mounts: Mounts,
    /// The inherited mask, where it says more than the cpuset did.
    mask: Option<CpuSet>,
}

impl LimitsReader {
    /// For this process. Its mask is captured at the first call and then kept, so that threads
    /// pinned later, by the application or by a library, do not shrink the ceiling.
    pub fn live() -> Self {
        static LIVE: OnceLock<LimitsReader> = OnceLock::new();
        let capture = || Self::with_mask(Path::new("/"), os::process_mask());
        LIVE.get_or_init(capture).clone()
    }

    /// For the process whose `proc/self` lies under `root`.
    pub fn from_sysroot(root: impl AsRef<Path>) -> Self {
        let status = Files::new(root.as_ref()).text("proc/self/status");
        let mask = status.as_deref().and_then(|status| {
            let mut lines = status.lines();
            let list = lines.find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
            list.parse().ok()
        });
        Self::with_mask(root.as_ref(), mask)
    }

    fn with_mask(root: &Path, mask: Option<CpuSet>) -> Self {
        let files = Files::new(root);
        let mounts = Mounts::read(&files);
        // The kernel cuts every mask down to the cpuset. A mask that covers it is no choice of the
        // user's, and keeping it would stop the host from following a cpuset that grows.
        let cpuset = mounts.groups(&files).cpuset();
        let cpuset = cpuset.and_then(|cpuset| narrowed(Some(cpuset), online(&files).as_ref()));
        let mask = mask.filter(|mask| !cpuset.is_some_and(|cpuset| cpuset.is_subset(mask)));
        let root = root.to_owned();
        Self { root, mounts, mask }
    }

    pub fn read(&self) -> Limits {
        self.read_from(&Files::new(&self.root))
    }

    pub(crate) fn read_from(&self, files: &Files) -> Limits {
        let groups = self.mounts.groups(files);
        let in_cpuset = narrowed(online(files), groups.cpuset().as_ref());
        Limits {
            allowed: narrowed(in_cpuset, self.mask.as_ref()),
            quota_cpus: groups.quota_cpus(),
            memory_limit_bytes: groups.memory_limit_bytes(),
        }
    }
}

fn online(files: &Files) -> Option<CpuSet> {
    files.list("sys/devices/system/cpu/online")
}

/// `set` within `limit`. Like the kernel, this ignores a limit that would leave nothing.
fn narrowed(set: Option<CpuSet>, limit: Option<&CpuSet>) -> Option<CpuSet> {
    match (set, limit) {
        (Some(set), Some(limit)) if !set.is_disjoint(limit) => Some(&set & limit),
        (set, limit) => set.or(limit.cloned()),
    }
}
