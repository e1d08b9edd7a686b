//! The second question that a scheduler can answer: how is a loop cut into blocks?

use crate::{Plugin, Result};

/// A scheduler for the `split` field.
pub trait Splitter: Plugin {
    /// Gives one share for each tier. The answer depends on the arguments alone, and is cached.
    fn split(&self, work: &Loop, tiers: &[Tier]) -> Result<Vec<Share>>;
}

/// A parallel loop over independent units of about equal cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Loop {
    pub units: usize,
    /// Arithmetic operations in the whole loop. A multiply-add is two.
    pub flops: u64,
    /// Bytes that the whole loop reads and writes.
    pub bytes: u64,
}

impl Loop {
    pub const fn new(units: usize, flops: u64, bytes: u64) -> Self {
        Self {
            units,
            flops,
            bytes,
        }
    }
}

/// Workers of one speed. Tiers come fastest first.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tier {
    pub workers: usize,
    /// What one worker gets through.
    pub flops_per_ns: f64,
    pub bytes_per_ns: f64,
}

impl Tier {
    pub const fn new(workers: usize, flops_per_ns: f64, bytes_per_ns: f64) -> Self {
        Self {
            workers,
            flops_per_ns,
            bytes_per_ns,
        }
    }

    /// How long one of these workers would take over all of `work`.
    pub fn nanos(&self, work: &Loop) -> f64 {
        (work.flops as f64 / self.flops_per_ns).max(work.bytes as f64 / self.bytes_per_ns)
    }
}

/// How the workers of one tier take part in a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// How many of them join in. A cheap loop is quickest on one.
    pub workers: usize,
    /// The units that one claims at a time.
    pub block: usize,
    /// Blocks shrink to this as the loop runs out, because everyone waits for the last one.
    pub min_block: usize,
    /// They stop claiming when this many units or fewer are left, and leave those to faster tiers.
    pub leave_last: usize,
}

impl Share {
    /// Blocks of one size, claimed to the end.
    pub const fn new(workers: usize, block: usize) -> Self {
        Self {
            workers,
            block,
            min_block: block,
            leave_last: 0,
        }
    }
}
