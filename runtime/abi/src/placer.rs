//! The first question that a scheduler can answer: who gets which CPUs, and why?

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{CpuId, CpuSet, Machine, Plugin, Priority, Result};

/// A scheduler for the `place` field.
pub trait Placer: Plugin {
    /// Placers are asked in ascending order. `ExplicitMask` has 100, `Reserved` 200, `Shared` 1000.
    const PRECEDENCE: i32 = 500;

    /// Places all the models that chose this scheduler. The answer depends on `request` alone.
    fn place(request: &PlaceRequest<'_, Self>) -> Result<PlaceAnswer>;
}

/// What a model's requests should be quick at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Hint {
    #[default]
    Latency = 0,
    Throughput = 1,
}

/// Who else may run on a model's CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub enum Hold {
    /// Anybody, by priority.
    #[default]
    Shared = 0,
    /// Nobody, nor on their SMT siblings.
    Exclusive = 1,
    /// Others while the owner is idle.
    Lent = 2,
}

/// The question. `P` is the scheduler's options.
#[derive(Debug)]
#[non_exhaustive]
pub struct PlaceRequest<'a, P> {
    pub machine: Machine,
    /// The allowed CPUs that no earlier placer gave to anybody and that are not `host_cpus`.
    pub free: CpuSet,
    /// The allowed CPUs that nobody holds exclusively. Lent ones are among them.
    pub shareable: CpuSet,
    /// Who has the rest, so that a refusal can name them.
    pub holders: Vec<Holder>,
    /// The models and pools to place, by falling priority and then by name.
    pub demands: Vec<Demand<'a, P>>,
    /// The time since the host started.
    pub now: Duration,
    /// How busy each CPU was since the last call, from 0 to 1. Empty on the first call.
    pub cpu_use: Vec<(CpuId, f64)>,
}

impl<P> PlaceRequest<'_, P> {
    /// A first call with no demands yet and every allowed CPU free.
    pub fn new(machine: Machine) -> Self {
        Self {
            free: machine.allowed(),
            shareable: machine.allowed(),
            machine,
            holders: Vec::new(),
            demands: Vec::new(),
            now: Duration::ZERO,
            cpu_use: Vec::new(),
        }
    }
}

/// CPUs that are already given away.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Holder {
    pub name: String,
    pub cpus: CpuSet,
    pub hold: Hold,
}

impl Holder {
    pub fn new(name: impl Into<String>, cpus: CpuSet, hold: Hold) -> Self {
        let name = name.into();
        Self { name, cpus, hold }
    }
}

/// One model or pool that wants CPUs.
#[derive(Debug)]
#[non_exhaustive]
pub struct Demand<'a, P> {
    pub name: String,
    pub options: &'a P,
    /// The CPUs that it can use: the allowed ones, narrowed by its devices' `cpus`.
    pub usable: CpuSet,
    pub priority: Priority,
    pub hint: Hint,
    /// The number of streams, if the config fixes it.
    pub streams: Option<u32>,
    /// The CPUs that it was given last time. Empty on the first call.
    pub previous: CpuSet,
    pub load: Load,
}

impl<'a, P> Demand<'a, P> {
    pub fn new(name: impl Into<String>, options: &'a P, usable: CpuSet) -> Self {
        Self {
            name: name.into(),
            options,
            usable,
            priority: Priority::default(),
            hint: Hint::default(),
            streams: None,
            previous: CpuSet::new(),
            load: Load::default(),
        }
    }
}

/// How a model is faring. All zero on the first call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Load {
    /// Requests that wait now.
    pub queued: u64,
    /// Requests that run now.
    pub running: u64,
    /// Requests answered since the last call, and their latency.
    pub completed: u64,
    pub p50: Duration,
    pub p99: Duration,
}

/// The answer.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PlaceAnswer {
    /// One for each demand, in order. `Err` says why it cannot be met, and the host then tries
    /// the model's next alternative.
    pub grants: Vec<Result<Grant, String>>,
    /// Asks to be called again after this long, with the load figures.
    pub again_after: Option<Duration>,
}

impl PlaceAnswer {
    pub fn new(grants: impl IntoIterator<Item = Result<Grant, String>>) -> Self {
        Self {
            grants: grants.into_iter().collect(),
            again_after: None,
        }
    }

    pub fn again_after(mut self, wait: Duration) -> Self {
        self.again_after = Some(wait);
        self
    }
}

/// What one model gets.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Grant {
    pub cpus: CpuSet,
    pub hold: Hold,
    /// The CPUs of each stream, one thread on each. Left empty, the host derives them from the hint.
    pub streams: Vec<CpuSet>,
    /// Whether derived streams use both SMT siblings of a core. `None` leaves it to the hint.
    pub smt: Option<bool>,
    /// The most threads that run for it at once, on whichever of its CPUs.
    pub width: Option<u32>,
    /// These very CPUs were asked for. Its threads then keep to them under a quota too, and a
    /// `Latency` stream is not narrowed to one NUMA node.
    pub exact: bool,
    /// Why, for the plan. One reason a line.
    pub reason: String,
}

impl Grant {
    pub fn new(cpus: CpuSet, hold: Hold, reason: impl Into<String>) -> Self {
        Self {
            cpus,
            hold,
            reason: reason.into(),
            ..Self::default()
        }
    }
}
