//! What a device says of itself: on paper, and once it has opened its hardware.

use std::ops::RangeInclusive;
use std::time::Duration;

/// What follows from a device's options alone, and so holds on any machine.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Datasheet {
    /// For an engine: how many runs of one model it likes at once, from the best for latency to
    /// the best for throughput. Without this it gets as many as the model has streams on the CPU.
    pub streams: Option<RangeInclusive<usize>>,
    /// The rows of axis 0 beyond which a larger batch gains nothing.
    pub best_batch: Option<usize>,
    /// It computes float16 and bfloat16 in float32, which the plan then says.
    pub widens_halves: bool,
    /// What `simulate` is to assume of an engine: the time to open it, and the times to
    /// compile a partition and to run one.
    pub open_time: Duration,
    pub compile_time: Duration,
    pub run_time: Duration,
    /// How `simulate` is to make it go wrong.
    pub fault: Option<Fault>,
}

/// How an engine goes wrong on purpose. Runs are counted for each compiled model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Compiling fails.
    Compile,
    /// Its outputs are not those of other devices.
    Wrong,
    /// Each run after so many fails.
    Fail { after: u64 },
    /// Each run after so many never ends.
    Hang { after: u64 },
}

/// The hardware that a device has found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Adapter {
    /// For people. It may be empty.
    pub name: String,
    /// It is a program on the CPU, so `Auto([])` ranks it below that.
    pub is_software: bool,
}

impl Adapter {
    pub fn new(name: impl Into<String>, is_software: bool) -> Self {
        let name = name.into();
        Self { name, is_software }
    }
}
