//! The description of a machine, as its RON file has it, and the list of CPUs that follows.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;

use coreloom_abi::{
    CacheId, CoreClass, CoreId, Cpu, CpuId, CpuSet, Isa, Machine, NodeId, PackageId,
};
use serde::Deserialize;

use crate::costs::{StatedCoreCosts, StatedCosts};

/// The version of the RON form that this build reads and writes.
pub(crate) const VERSION: u32 = 1;

/// The most that Linux runs on.
pub(crate) const MAX_CPUS: usize = 8192;

/// Every speed, cost and quota lies in here, so that their products and quotients stay finite.
pub(crate) const NUMBERS: RangeInclusive<f64> = 1e-6..=1e6;

/// A machine. Its online CPUs are those of its tiers; whatever else is left out is flat.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Topology {
    #[serde(deserialize_with = "crate::read_ron::known_version")]
    pub(crate) version: u32,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub origin: Origin,
    #[serde(default)]
    pub isa: Isa,
    /// The kinds of core, fastest first.
    pub tiers: Vec<Tier>,
    /// The CPUs of each core with SMT. Any other CPU is a core of its own.
    #[serde(default)]
    pub siblings: Vec<CpuSet>,
    /// The CPUs of each socket; empty for one socket.
    #[serde(default)]
    pub packages: Vec<CpuSet>,
    /// The CPUs of each NUMA node; empty for one node, number 0.
    #[serde(default)]
    pub nodes: BTreeMap<u32, CpuSet>,
    #[serde(default)]
    pub l1d: Vec<Caches>,
    #[serde(default)]
    pub l2: Vec<Caches>,
    #[serde(default)]
    pub l3: Vec<Caches>,
    /// CPUs that are present but switched off.
    #[serde(default)]
    pub offline: CpuSet,
    /// The CPUs inside the inherited mask and the cpuset, if that is not all of them.
    #[serde(default)]
    pub allowed: Option<CpuSet>,
    /// The tightest cgroup quota, in CPUs' worth of time.
    #[serde(default)]
    pub quota_cpus: Option<f64>,
    /// The tightest cgroup memory limit.
    #[serde(default)]
    pub memory_limit_bytes: Option<u64>,
    #[serde(default)]
    pub(crate) costs: StatedCosts,
    /// What could not be read or believed, and what was taken in its place.
    #[serde(default)]
    pub notes: Vec<String>,
}

/// Where a description came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum Origin {
    /// Read from a running machine or a copy of its files; the text says which.
    Recorded(String),
    /// Written from published figures; the text says whose.
    Published(String),
    /// Made up, as an example or a test; the text says from what.
    Invented(String),
    #[default]
    Unstated,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Recorded(text) => write!(f, "recorded {text}"),
            Self::Published(text) => write!(f, "written from published figures: {text}"),
            Self::Invented(text) => write!(f, "invented: {text}"),
            Self::Unstated => f.write_str("not stated"),
        }
    }
}

/// The cores of one design. Favoured cores and speed bins of a design are one tier.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Tier {
    pub cpus: CpuSet,
    #[serde(default)]
    pub class: CoreClass,
    /// Relative to the first tier, as the kernel rates it. This is what schedulers see.
    #[serde(default = "full_speed")]
    pub speed: f64,
    /// The mean of the cores' highest clocks.
    #[serde(default)]
    pub ghz: Option<f64>,
    /// So slow that it is used only when asked for, or when nothing else is allowed.
    #[serde(default)]
    pub straggler: bool,
    #[serde(default)]
    pub(crate) costs: StatedCoreCosts,
}

fn full_speed() -> f64 {
    1.0
}

/// The caches of one level that have one size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Caches {
    /// The size of each; 0 where unknown.
    #[serde(default)]
    pub kib: u32,
    /// Each core of these CPUs has one to itself.
    #[serde(default)]
    pub per_core: CpuSet,
    /// Each of these sets shares one.
    #[serde(default)]
    pub shared_by: Vec<CpuSet>,
}

impl Topology {
    /// A machine with nothing known but its tiers.
    pub(crate) fn of_tiers(tiers: Vec<Tier>) -> Self {
        Self {
            version: VERSION,
            name: String::new(),
            origin: Origin::Unstated,
            isa: Isa::Portable,
            tiers,
            siblings: Vec::new(),
            packages: Vec::new(),
            nodes: BTreeMap::new(),
            l1d: Vec::new(),
            l2: Vec::new(),
            l3: Vec::new(),
            offline: CpuSet::new(),
            allowed: None,
            quota_cpus: None,
            memory_limit_bytes: None,
            costs: StatedCosts::default(),
            notes: Vec::new(),
        }
    }

    pub fn online(&self) -> CpuSet {
        union(self.tiers.iter().map(|tier| &tier.cpus))
    }

    /// The machine as placers and devices see it.
    ///
    /// Cores, caches and packages are numbered from 0 in the order of their first CPUs, so the
    /// order of the lists in a file does not matter. CPUs and nodes keep Linux's numbers.
    pub fn machine(&self) -> Machine {
        let mut cpus = BTreeMap::new();
        for (number, tier) in (0..).zip(&self.tiers) {
            for id in tier.cpus.iter() {
                let mut cpu = Cpu::new(id);
                (cpu.tier, cpu.class) = (number, tier.class);
                (cpu.speed, cpu.straggler) = (tier.speed, tier.straggler);
                cpu.allowed = self.allowed.as_ref().is_none_or(|set| set.contains(id));
                cpus.insert(id, cpu);
            }
        }
        let mut mark = |set: &CpuSet, change: &dyn Fn(&mut Cpu)| {
            for id in set.iter() {
                cpus.entry(id).and_modify(change);
            }
        };
        let cores = self.cores();
        for (number, core) in (0..).zip(&cores) {
            mark(core, &|cpu| cpu.core = CoreId(number));
        }
        for (number, package) in (0..).zip(in_order(self.packages.clone())) {
            mark(&package, &|cpu| cpu.package = PackageId(number));
        }
        for (&number, node) in &self.nodes {
            mark(node, &|cpu| cpu.node = NodeId(number));
        }
        for (_, set, bytes) in each_cache(&self.l1d, &cores) {
            mark(set, &|cpu| cpu.l1d_bytes = bytes);
        }
        for (id, set, bytes) in each_cache(&self.l2, &cores) {
            mark(set, &|cpu| (cpu.l2, cpu.l2_bytes) = (Some(id), bytes));
        }
        for (id, set, bytes) in each_cache(&self.l3, &cores) {
            mark(set, &|cpu| (cpu.l3, cpu.l3_bytes) = (Some(id), bytes));
        }
        let mut machine = Machine::new(cpus.into_values().collect());
        (machine.isa, machine.quota_cpus) = (self.isa, self.quota_cpus);
        machine
    }

    /// The CPUs of every core, in the order of their first CPUs.
    pub(crate) fn cores(&self) -> Vec<CpuSet> {
        cores(&self.online(), &self.siblings)
    }
}

pub(crate) fn cores(online: &CpuSet, siblings: &[CpuSet]) -> Vec<CpuSet> {
    let alone = online - &union(siblings);
    in_order(alone.iter().map(only).chain(siblings.to_vec()).collect())
}

/// Every cache of one level, with its id, its CPUs and its bytes.
fn each_cache<'a>(
    level: &'a [Caches],
    cores: &'a [CpuSet],
) -> impl Iterator<Item = (CacheId, &'a CpuSet, u64)> {
    let members = cores.iter().enumerate();
    let core_of: BTreeMap<CpuId, usize> =
        (members.flat_map(|(core, cpus)| cpus.iter().map(move |cpu| (cpu, core)))).collect();
    let mut all = Vec::new();
    for caches in level {
        let owners = caches.per_core.iter().filter_map(|cpu| core_of.get(&cpu));
        let own = BTreeSet::from_iter(owners)
            .into_iter()
            .map(|&core| &cores[core]);
        let sets = own.chain(&caches.shared_by);
        all.extend(sets.map(|set| (set, u64::from(caches.kib) * 1024)));
    }
    all.sort_by_cached_key(|(set, _)| set.first());
    (0..)
        .zip(all)
        .map(|(id, (set, bytes))| (CacheId(id), set, bytes))
}

pub(crate) fn in_order(mut sets: Vec<CpuSet>) -> Vec<CpuSet> {
    sets.sort_by_cached_key(CpuSet::first);
    sets
}

pub(crate) fn union<'a>(sets: impl IntoIterator<Item = &'a CpuSet>) -> CpuSet {
    (sets.into_iter()).fold(CpuSet::new(), |all, set| &all | set)
}

pub(crate) fn only(cpu: CpuId) -> CpuSet {
    CpuSet::from_iter([cpu])
}
