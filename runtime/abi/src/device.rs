//! Devices in general, and the first kind: those whose requests are loops for the host's workers.

use std::ops::Range;

use crate::{
    Adapter, CpuSet, Datasheet, Error, ErrorKind, Link, Loop, Machine, OnnxModel, Plugin, Priority,
    Result, Tensor,
};

/// What both kinds of device answer without compiling.
///
/// All but `probe` open no hardware, and depend on the options and the model alone, since the
/// host also plans for machines that are not there.
pub trait Device: Plugin {
    /// The nodes of `model` that it cannot run.
    fn query(&self, model: OnnxModel) -> Result<Vec<Refusal>>;

    /// About how many bytes `model` would take once compiled.
    fn estimate(&self, model: OnnxModel) -> Result<u64>;

    /// What it costs to reach, unless it works in the host's memory.
    fn link(&self) -> Option<Link> {
        None
    }

    fn datasheet(&self) -> Datasheet {
        Datasheet::default()
    }

    /// Looks for its hardware on this machine, for as long as that takes, or says why there is
    /// none. A running host compiles on the same value afterwards, so it may keep what it opens.
    fn probe(&self) -> Result<Adapter> {
        Ok(Adapter::default())
    }
}

/// A node that a device cannot run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// Its index among the graph's nodes.
    pub node: usize,
    pub reason: String,
}

impl Refusal {
    pub fn new(node: usize, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { node, reason }
    }
}

/// Where a model will run.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Setting {
    pub machine: Machine,
    /// The most that compiled weights should take. A device then skips what would expand them.
    pub memory_bytes: Option<u64>,
    /// For an engine: the CPUs of its threads, and how many may run at once, the entering one
    /// included. A step device ignores these, so that its results do not depend on them.
    pub cpus: CpuSet,
    pub threads: usize,
    pub priority: Priority,
}

impl Setting {
    /// Every allowed CPU of `machine`, with no limit on memory.
    pub fn new(machine: Machine) -> Self {
        let cpus = machine.allowed();
        Self {
            machine,
            threads: cpus.len(),
            cpus,
            ..Self::default()
        }
    }
}

/// A device without threads of its own.
pub trait StepDevice: Device {
    /// Packs the weights. Needs no shapes.
    fn compile(&self, model: OnnxModel, setting: &Setting) -> Result<Box<dyn Program>>;

    /// Lists the steps for inputs of these shapes, without packing or computing. Where they
    /// depend on the inputs' values, the error names the node that needs them.
    fn describe(
        &self,
        model: OnnxModel,
        setting: &Setting,
        shapes: &[Vec<usize>],
    ) -> Result<Description>;
}

/// What a request would do.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Description {
    /// Each step's label and loop.
    pub steps: Vec<(String, Loop)>,
    pub working_bytes: u64,
}

/// A compiled model. Any number of requests run on it at once.
pub trait Program: Send + Sync {
    /// Makes one request's state. Inputs come in the graph's order.
    fn begin<'a>(
        &'a self,
        inputs: Vec<Tensor<'a>>,
        budget: &'a dyn Budget,
    ) -> Result<Box<dyn Request + 'a>>;

    /// The bytes that it holds for as long as it lives.
    fn weight_bytes(&self) -> u64;

    /// The working memory that it keeps for the next request.
    fn idle_bytes(&self) -> u64 {
        0
    }

    /// Gives that memory back.
    fn trim(&self) {}
}

/// The host's say over a request's working memory. All of it is released when the request ends.
pub trait Budget: Send + Sync {
    /// Whether the request may use `bytes` more, newly allocated or kept from an earlier one.
    fn try_reserve(&self, bytes: u64) -> bool;

    /// [`Budget::try_reserve`], with the error to report.
    fn reserve(&self, bytes: u64) -> Result<()> {
        if self.try_reserve(bytes) {
            return Ok(());
        }
        let message = format!("{bytes} bytes of working memory would exceed the memory budget");
        Err(Error::of_kind(ErrorKind::OutOfMemory, message))
    }
}

impl<F: Fn(u64) -> bool + Send + Sync> Budget for F {
    fn try_reserve(&self, bytes: u64) -> bool {
        self(bytes)
    }
}

/// One request. It may move between threads, and may be dropped between any two blocks.
pub trait Request: Send + Sync {
    /// Gives the next step, or the outputs. Called first, and when a step's units have all run.
    fn next(&mut self) -> Result<Progress<'_>>;

    /// Computes some units of the current step. `scratch` has at least the step's
    /// `scratch_bytes`, is aligned to 64, and holds nothing from one block to the next.
    ///
    /// # Safety
    /// `units` lies within the current step, and no unit of a step is run twice. An
    /// implementation may rely on that to write to shared memory without locks.
    unsafe fn run(&self, units: Range<usize>, scratch: &mut [u8]) -> Result<()>;
}

/// Computes a whole request on this thread. `scratch` grows as its steps need.
#[doc(hidden)]
pub fn run_alone(request: &mut dyn Request, scratch: &mut Vec<u8>) -> Result<Vec<Tensor<'static>>> {
    const ALIGNMENT: usize = 64;
    loop {
        let (units, bytes) = match request.next()? {
            Progress::Step(step) => (step.work.units, step.scratch_bytes),
            Progress::Done(outputs) => return Ok(outputs),
        };
        scratch.resize(scratch.len().max(bytes.saturating_add(ALIGNMENT)), 0);
        let start = scratch.as_ptr().align_offset(ALIGNMENT);
        // SAFETY: these are the current step's units, each once.
        unsafe { request.run(0..units, &mut scratch[start..]) }?;
    }
}

/// What a request does next.
#[derive(Debug)]
pub enum Progress<'a> {
    Step(Step<'a>),
    /// The outputs, in the graph's order.
    Done(Vec<Tensor<'static>>),
}

/// One parallel loop of a request. It has at least one unit.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step<'a> {
    /// What it computes, for profiles and traces: the operator, then any details after a space.
    pub label: &'a str,
    pub work: Loop,
    pub scratch_bytes: usize,
}

impl<'a> Step<'a> {
    pub const fn new(label: &'a str, work: Loop, scratch_bytes: usize) -> Self {
        Self {
            label,
            work,
            scratch_bytes,
        }
    }
}
