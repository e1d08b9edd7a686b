//! The machine as plugins see it: a flat list of CPUs, each with the groups that it is in.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::CpuSet;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

ids! {
    /// A Linux CPU number: one hardware thread.
    CpuId;
    /// A physical core, unique across the machine. SMT siblings share one.
    CoreId;
    /// A cache, unique across the machine among those of its level.
    CacheId;
    /// A NUMA node.
    NodeId;
    /// A socket.
    PackageId;
}

/// The kind of a core. A uniform machine is all `Performance`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub enum CoreClass {
    #[default]
    Performance = 0,
    Efficient = 1,
    /// A core of a hybrid part that has an L2 cache but no L3.
    LowPower = 2,
}

/// The widest vector instructions of a machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Isa {
    /// None that coreloom has kernels for.
    #[default]
    Portable = 0,
    Neon = 1,
    /// AVX2 with FMA.
    Avx2 = 2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512 = 3,
}

/// One online CPU.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cpu {
    pub id: CpuId,
    pub core: CoreId,
    pub package: PackageId,
    pub node: NodeId,
    pub l2: Option<CacheId>,
    pub l3: Option<CacheId>,
    /// 0 for the fastest kind of core, 1 for the next, and so on.
    pub tier: u32,
    pub class: CoreClass,
    /// The speed of the core relative to tier 0.
    pub speed: f64,
    /// Whether the host may use it: inside the inherited mask, the cpuset and the config's `cpus`.
    pub allowed: bool,
    /// So much slower than the rest that it is used only when asked for or when nothing else is.
    pub straggler: bool,
    /// The sizes of the whole caches that it reads through; 0 where absent or unknown.
    pub l1d_bytes: u64,
    pub l2_bytes: u64,
    pub l3_bytes: u64,
}

impl Cpu {
    /// An allowed CPU that is a core of its own, with no known caches.
    pub fn new(id: CpuId) -> Self {
        Self {
            id,
            core: CoreId(id.0),
            package: PackageId(0),
            node: NodeId(0),
            l2: None,
            l3: None,
            tier: 0,
            class: CoreClass::Performance,
            speed: 1.0,
            allowed: true,
            straggler: false,
            l1d_bytes: 0,
            l2_bytes: 0,
            l3_bytes: 0,
        }
    }
}

/// A machine, which need not be the one that the process runs on.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Machine {
    /// In ascending order of id.
    pub cpus: Vec<Cpu>,
    pub isa: Isa,
    /// The cgroup's quota, in CPUs' worth of time.
    pub quota_cpus: Option<f64>,
}

impl Machine {
    pub fn new(mut cpus: Vec<Cpu>) -> Self {
        cpus.sort_by_key(|cpu| cpu.id);
        Self {
            cpus,
            ..Self::default()
        }
    }

    /// `count` equal cores without SMT.
    pub fn flat(count: u32) -> Self {
        Self::new((0..count).map(CpuId).map(Cpu::new).collect())
    }

    pub fn cpu(&self, id: CpuId) -> Option<&Cpu> {
        let index = self.cpus.binary_search_by_key(&id, |cpu| cpu.id).ok()?;
        Some(&self.cpus[index])
    }

    /// The CPUs for which `wanted` holds.
    pub fn select(&self, wanted: impl Fn(&Cpu) -> bool) -> CpuSet {
        let chosen = self.cpus.iter().filter(|cpu| wanted(cpu));
        chosen.map(|cpu| cpu.id).collect()
    }

    /// The CPUs that the host may use.
    pub fn allowed(&self) -> CpuSet {
        self.select(|cpu| cpu.allowed)
    }

    /// Sorts `cpus` into groups, for instance by core, node or tier.
    pub fn group_by<K: Ord>(&self, cpus: &CpuSet, key: impl Fn(&Cpu) -> K) -> BTreeMap<K, CpuSet> {
        let mut groups = BTreeMap::<K, CpuSet>::new();
        for cpu in cpus.iter().filter_map(|id| self.cpu(id)) {
            groups.entry(key(cpu)).or_default().insert(cpu.id);
        }
        groups
    }

    /// `cpus` and their SMT siblings, allowed or not.
    pub fn with_siblings(&self, cpus: &CpuSet) -> CpuSet {
        let cores = self.group_by(cpus, |cpu| cpu.core);
        self.select(|cpu| cores.contains_key(&cpu.core))
    }

    /// The first CPU of each core among `cpus`.
    pub fn one_per_core(&self, cpus: &CpuSet) -> CpuSet {
        let cores = self.group_by(cpus, |cpu| cpu.core);
        cores.values().filter_map(CpuSet::first).collect()
    }
}
