//! Who gets which CPUs: a pure function of the machine, the config and the load.
//!
//! 1. `ceiling` narrows the machine to what the host may use.
//! 2. `search` finds the best combination of alternatives, trying each in a `round`, which asks
//!    the placers in order of precedence and checks their answers.
//! 3. `quota` turns a cgroup's quota into slots, and `streams` turns hints into teams of threads.
//! 4. `assemble` writes the result down, and `unused` explains the CPUs that are left.

mod assemble;
mod ceiling;
mod quota;
mod round;
mod search;
mod solver;
mod streams;
mod tenant;
mod unused;

use std::collections::BTreeMap;
use std::time::Duration;

use coreloom_abi::{CpuId, CpuSet, Hold, Load, Machine};

pub use coreloom_pool::policy::Stream;
pub use solver::Solver;
pub use tenant::DeviceCpus;

/// Where everything runs, and why.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Placement {
    /// The machine, with only the CPUs under the host's ceiling allowed.
    pub machine: Machine,
    pub models: BTreeMap<String, Allotment>,
    pub pools: BTreeMap<String, Allotment>,
    /// Every worker that some stream names, and the CPUs that its thread may run on: just the one
    /// that it is named by, except under a quota.
    pub workers: BTreeMap<CpuId, CpuSet>,
    /// How many threads may run at once, if a quota makes that fewer than the allowed CPUs.
    pub slots: Option<usize>,
    /// Where loading, compiling and serving run. Never empty.
    pub host_cpus: CpuSet,
    /// The allowed CPUs that no model or pool holds, where the application's threads belong.
    pub unreserved: CpuSet,
    /// The online CPUs on which no worker runs.
    pub unused: Vec<Unused>,
    /// What was decided for the host as a whole.
    pub notes: Vec<String>,
    /// A placer wants to be asked again after this long, through [`Solver::rebalance`].
    pub again_after: Option<Duration>,
}

/// What one model or pool got.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Allotment {
    pub team: Team,
    /// For each of its devices whose `cpus` leave it less than `team`, what runs there.
    pub device_teams: BTreeMap<String, Team>,
    pub hold: Hold,
    /// The CPUs that it keeps from others or lends to them, SMT siblings included. Empty for a
    /// shared place, for a member of a pool, and for a reservation of slots under a quota.
    pub held: CpuSet,
    /// False under a quota, unless its CPUs were named.
    pub pinned: bool,
    /// The alternative that was taken, as the config has it.
    pub place: String,
    /// The pool whose CPUs it runs on.
    pub pool: Option<String>,
    pub reasons: Vec<String>,
    /// What its placer answered, which that placer is shown next time.
    granted: CpuSet,
    /// The part of that which the `cpus` of its devices leave out.
    beyond_devices: CpuSet,
    /// Whether the very CPUs granted were asked for.
    pub exact: bool,
}

impl Allotment {
    /// The team that runs its partitions on `device`.
    pub fn on(&self, device: &str) -> &Team {
        self.device_teams.get(device).unwrap_or(&self.team)
    }
}

/// CPUs, and how they are divided among requests.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Team {
    /// Where its threads may run, which is the mask for an engine's threads.
    pub cpus: CpuSet,
    /// The workers of each request that runs at once, as keys of [`Placement::workers`]. There is
    /// at least one, and they overlap only if the config asks for more than there are threads.
    pub streams: Vec<Stream>,
}

impl Team {
    /// The workers of all its streams.
    pub fn workers(&self) -> CpuSet {
        workers_of(&self.streams)
    }

    /// The most threads that run for it at once.
    pub fn threads(&self) -> usize {
        let widths = self.streams.iter().map(|stream| stream.width);
        widths.sum::<usize>().min(self.workers().len())
    }
}

/// CPUs that no worker runs on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unused {
    pub cpus: CpuSet,
    pub reason: String,
}

/// How a running host is faring, for placers that asked to be called again.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Moment {
    /// The time since the host started.
    pub now: Duration,
    /// By model. A pool's load is that of its members.
    pub loads: BTreeMap<String, Load>,
    /// How busy each worker was since the last call, from 0 to 1.
    pub cpu_use: Vec<(CpuId, f64)>,
}

impl Moment {
    pub fn new(now: Duration) -> Self {
        Self {
            now,
            ..Self::default()
        }
    }
}

fn workers_of(streams: &[Stream]) -> CpuSet {
    streams
        .iter()
        .flat_map(|stream| &stream.cpus)
        .copied()
        .collect()
}

fn union<'a>(sets: impl IntoIterator<Item = &'a CpuSet>) -> CpuSet {
    sets.into_iter().fold(CpuSet::new(), |all, set| &all | set)
}

/// "1 stream", "2 streams".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
