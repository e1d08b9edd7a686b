//! Reads a machine from Linux's `/sys` and `/proc`, or from a copy of them.
//!
//! Nothing here fails. A missing or bad file makes the picture flatter, and adds a note.

pub(crate) mod cgroups;
mod cpuinfo;
pub(crate) mod files;
#[cfg(test)]
pub(crate) mod fixture;
mod groups;
#[cfg(test)]
mod tests;
mod tiers;

use std::path::Path;

use coreloom_abi::{CpuId, CpuSet, Error, Result};

use crate::topology::MAX_CPUS;
use crate::{LimitsReader, Origin, Topology, os};
use cpuinfo::CpuInfo;
use files::Files;

const CPUS: &str = "sys/devices/system/cpu";

fn cpu_folder(cpu: CpuId) -> String {
    format!("{CPUS}/cpu{cpu}")
}

impl Topology {
    /// The machine that this process runs on. Anywhere but Linux, it is flat.
    pub fn live() -> Self {
        let count = || std::thread::available_parallelism().map_or(1, |n| n.get() as u32);
        let last_resort =
            || os::process_mask().unwrap_or_else(|| (0..count()).map(CpuId).collect());
        let mut topology = read(Path::new("/"), &LimitsReader::live(), last_resort);
        topology.isa = os::isa();
        topology.origin = Origin::Recorded("from the running machine".to_owned());
        topology
    }

    /// The machine whose `sys` and `proc` folders lie under `root`.
    pub fn from_sysroot(root: impl AsRef<Path>) -> Result<Self> {
        let root = root.as_ref();
        let cannot_open = |error| Error::new(error).context(format!("sysroot {}", root.display()));
        root.read_dir().map_err(cannot_open)?;
        let one_cpu = || CpuSet::from_iter([CpuId(0)]);
        let mut topology = read(root, &LimitsReader::from_sysroot(root), one_cpu);
        topology.origin = Origin::Recorded("from a copy of /sys and /proc".to_owned());
        Ok(topology)
    }
}

fn read(root: &Path, limits: &LimitsReader, last_resort: impl FnOnce() -> CpuSet) -> Topology {
    let files = Files::new(root);
    let info = CpuInfo::parse(&files.text("proc/cpuinfo").unwrap_or_default());
    let online = read_online(&files, &info, last_resort);
    let caches = groups::caches(&files, &online);

    let mut topology = Topology::of_tiers(Vec::new());
    topology.siblings = groups::siblings(&files, &online);
    let cores = crate::topology::cores(&online, &topology.siblings);
    topology.tiers = tiers::read(&files, &info, &caches, &cores, &online);
    [topology.l1d, topology.l2, topology.l3] = caches.each_ref().map(|level| level.by_size(&cores));

    let together = caches[2].sets().chain(&topology.siblings);
    let packages = groups::packages(&files, &online, together);
    let nodes = groups::nodes(&files, &online, &packages);
    if nodes.keys().ne([&0]) {
        topology.nodes = nodes;
    }
    if packages.len() > 1 {
        topology.packages = packages;
    }

    topology.offline = &files.list(&format!("{CPUS}/present")).unwrap_or_default() - &online;
    topology.set_limits(&limits.read_from(&files));
    topology.name = info.name.unwrap_or_default();
    topology.isa = info.isa.unwrap_or_default();
    topology.notes = files.into_notes();
    topology
}

fn read_online(files: &Files, info: &CpuInfo, last_resort: impl FnOnce() -> CpuSet) -> CpuSet {
    let is_possible = |cpus: &CpuSet| (1..=MAX_CPUS).contains(&cpus.len());
    if let Some(online) = files.list(&format!("{CPUS}/online")).filter(is_possible) {
        return online;
    }
    // A CPU that cannot be switched off has no `online` file.
    let is_on = |&cpu: &CpuId| files.number(&format!("{}/online", cpu_folder(cpu))) != Some(0);
    let folders = files.numbered(CPUS, "cpu").into_iter().map(CpuId);
    let sources = [
        (folders.filter(is_on).collect(), "the CPUs' own folders"),
        (info.processors.clone(), "/proc/cpuinfo"),
    ];
    let found = sources.into_iter().find(|(cpus, _)| is_possible(cpus));
    let (online, source) = found.unwrap_or_else(|| (last_resort(), "a guess"));
    files.remark(format!(
        "/{CPUS}/online is missing or impossible: the CPUs are taken as {online}, from {source}"
    ));
    online
}
