//! What a tenant and a job ask of the policy, and what they are given.

use coreloom_abi::{CpuId, CpuSet, Priority};

/// Nanoseconds, as a span or counted from whatever start the policy's driver likes.
pub type Nanos = u64;

/// A model or an application's pool: the party that CPU time is shared between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TenantId(pub(super) usize);

/// One list of loops. No two jobs of a policy ever have the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobId {
    pub(crate) serial: u64,
    pub(crate) index: usize,
}

impl JobId {
    /// A small number that no other unfinished job has, for tables beside the policy.
    pub fn index(self) -> usize {
        self.index
    }
}

/// The workers that one job may use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stream {
    /// The best first.
    pub cpus: Vec<CpuId>,
    /// Those of `cpus` that another tenant lends, and takes back whatever the priorities.
    pub borrowed: CpuSet,
    /// The most workers that one job has at a time.
    pub width: usize,
}

impl Stream {
    /// A stream that borrows nothing and may use all of `cpus` at once.
    pub fn new(cpus: impl IntoIterator<Item = CpuId>) -> Self {
        let cpus: Vec<CpuId> = cpus.into_iter().collect();
        Self {
            width: cpus.len(),
            borrowed: CpuSet::new(),
            cpus,
        }
    }
}

/// What a job's blocks do, which decides who may run them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum JobKind {
    /// They only compute, as a model's do.
    #[default]
    Leaf,
    /// They are the application's code, this many loops deep, and may wait for other jobs.
    Loop { depth: u32 },
    /// There are none: the job keeps borrowers and lower priorities off its workers' CPUs while
    /// an engine's own threads run there. Under a quota it keeps equals off too, and the engine
    /// must not start while the job [is waiting](super::Policy::is_waiting).
    Hold,
}

/// The terms on which a job runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Terms {
    pub priority: Priority,
    pub deadline: Option<Nanos>,
    /// Which of the tenant's streams, modulo their number.
    pub stream: usize,
    pub kind: JobKind,
}

impl Terms {
    pub fn new(priority: Priority, deadline: Option<Nanos>, stream: usize) -> Self {
        Self {
            priority,
            deadline,
            stream,
            kind: JobKind::Leaf,
        }
    }

    /// A worker that waits inside a block takes only jobs deeper than that block's.
    pub(crate) fn depth(&self) -> u32 {
        match self.kind {
            JobKind::Loop { depth } => depth,
            JobKind::Leaf | JobKind::Hold => u32::MAX,
        }
    }
}

/// What a worker is to work on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub job: JobId,
    /// The worker's place in the job's crew, from 0. It is the number of its home shard.
    pub rank: usize,
}

/// What a tenant has had, and what it has been denied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The time that workers spent on its jobs, summed over the workers.
    pub cpu: Nanos,
    /// How often a job of its lost workers to a more urgent one, or to a lender.
    pub preemptions: u64,
    /// The time for which its jobs had work and no worker, summed over the jobs.
    pub starved: Nanos,
}
