//! What the process may use: its inherited mask, and its cgroups' cpuset, quota and memory limit.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use coreloom_abi::CpuSet;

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

impl Topology {
    /// Replaces the limits with ones read later.
    ///
    /// Limits that would leave no CPU are a misreading, since the process runs: they allow all.
    #[doc(hidden)]
    pub fn set_limits(&mut self, limits: &Limits) {
        let online = self.online();
        let allowed = narrowed(Some(online.clone()), limits.allowed.as_ref());
        self.allowed = allowed.filter(|allowed| *allowed != online);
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

    /// The CPUs that the process could have if it had inherited no mask.
    pub fn without_mask(&self) -> CpuSet {
        let unmasked = Self {
            mask: None,
            ..self.clone()
        };
        unmasked.read().allowed.unwrap_or_default()
    }

    /// In how many periods of a quota the kernel has stopped the cgroup or an ancestor so far.
    pub fn throttled_periods(&self) -> u64 {
        let files = Files::new(&self.root);
        self.mounts.groups(&files).throttled_periods()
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sysfs::fixture::{Tree, set};

    fn version_2() -> Tree {
        let tree = Tree::new("0-7");
        let mount = "30 25 0:26 / /my\\040groups rw shared:4 - cgroup2 cgroup2 rw";
        tree.file("proc/self/mountinfo", mount);
        tree.file("proc/self/cgroup", "0::/pod/app");
        tree.file("my groups/pod/app/cpu.max", "max 100000");
        tree.file("my groups/pod/app/memory.max", "max");
        tree
    }

    #[test]
    fn the_tightest_ancestor_sets_the_quota_and_the_memory() {
        let tree = version_2();
        let reader = LimitsReader::from_sysroot(tree.root());
        let read = || (reader.read().quota_cpus, reader.read().memory_limit_bytes);
        assert_eq!(read(), (None, None));
        tree.file("my groups/pod/cpu.max", "150000 100000");
        tree.file("my groups/pod/memory.max", 4096);
        assert_eq!(read(), (Some(1.5), Some(4096)));
        tree.file("my groups/pod/app/cpu.max", "400000 100000");
        assert_eq!(read(), (Some(1.5), Some(4096)));
        tree.file("my groups/pod/app/cpu.max", "25000 50000");
        assert_eq!(read(), (Some(0.5), Some(4096)));
    }

    #[test]
    fn version_1_is_read_in_a_container_that_sees_only_its_own_group() {
        let tree = Tree::new("0-7");
        let mount = |name| format!("1 0 0:1 /docker/a /cg/{name} ro - cgroup cgroup rw,{name}\n");
        let mounts = ["cpuset", "cpu,cpuacct", "memory"].map(mount).concat();
        let unified = "2 0 0:2 / /cg/unified rw - cgroup2 cgroup2 rw";
        tree.file("proc/self/mountinfo", mounts + unified);
        let groups = "3:cpuset:/docker/a\n2:cpu,cpuacct:/docker/a/job\n1:memory:/docker/a\n0::/";
        tree.file("proc/self/cgroup", groups);
        tree.file("cg/cpuset/cpuset.cpus", "0-63");
        tree.file("cg/cpuset/cpuset.effective_cpus", "2-3,9");
        tree.file("cg/cpu,cpuacct/cpu.cfs_quota_us", -1);
        tree.file("cg/cpu,cpuacct/job/cpu.cfs_quota_us", 200_000);
        tree.file("cg/cpu,cpuacct/job/cpu.cfs_period_us", 50_000);
        tree.file("cg/memory/memory.limit_in_bytes", "9223372036854771712");
        let topology = tree.read();
        assert_eq!(topology.allowed, Some(set("2-3")));
        assert_eq!(topology.quota_cpus, Some(4.0));
        assert_eq!(topology.memory_limit_bytes, None);
    }

    #[test]
    fn without_a_mount_table_the_usual_place_is_tried() {
        let tree = Tree::new("0-3");
        tree.file("sys/fs/cgroup/cpu.max", "250000 100000");
        assert_eq!(tree.read().machine().quota_cpus, Some(2.5));
    }

    #[test]
    fn a_changed_cpuset_is_followed_but_never_past_a_narrower_mask() {
        let cases = [
            ("0-3", "0-7", "0-7"),
            ("1-2", "0-7", "1-2"),
            ("1-2", "6-7", "6-7"),
        ];
        for (mask, later_cpuset, allowed) in cases {
            let tree = version_2();
            tree.file("proc/self/status", format!("Cpus_allowed_list:\t{mask}"));
            tree.file("my groups/pod/cpuset.cpus.effective", "0-3");
            let mut topology = tree.read();
            assert_eq!(topology.machine().allowed(), set(mask));

            let reader = LimitsReader::from_sysroot(tree.root());
            tree.file("my groups/pod/cpuset.cpus.effective", later_cpuset);
            topology.set_limits(&reader.read());
            let machine = topology.machine();
            assert_eq!(machine.allowed(), set(allowed), "under the mask {mask}");
        }
    }

    #[test]
    fn a_bad_quota_is_reported_and_not_applied() {
        let tree = version_2();
        tree.file("my groups/pod/cpu.max", "lots");
        let topology = tree.read();
        assert_eq!(topology.quota_cpus, None);
        let note = "could not read /my groups/pod/cpu.max: not a quota";
        assert_eq!(topology.notes, [note]);
    }
}
