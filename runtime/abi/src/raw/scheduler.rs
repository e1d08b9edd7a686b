//! The "placer" and "splitter" tables. Both answer from their arguments alone.

use std::ffi::c_void;

use super::{CpuList, Machine, Sink, Text};

/// The table "placer": who gets which CPUs?
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Placer {
    pub size: usize,
    /// Placers are asked in ascending order. `ExplicitMask` has 100, `Reserved` 200, `Shared` 1000.
    pub precedence: i32,
    /// Puts one `Grant` for each demand, in order, into `grants`. Setting `again_after_ns` above 0
    /// asks for another call after that long.
    pub place: Option<
        unsafe extern "C" fn(
            request: *const PlaceRequest,
            grants: Sink,
            again_after_ns: *mut u64,
            errors: Sink,
        ) -> bool,
    >,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct PlaceRequest {
    pub size: usize,
    pub machine: *const Machine,
    /// The allowed CPUs that no earlier placer gave to anybody and that are not `host_cpus`.
    pub free: CpuList,
    /// The allowed CPUs that nobody holds exclusively.
    pub shareable: CpuList,
    /// Who has the rest.
    pub holders: *const *const Holder,
    pub holder_count: usize,
    /// By falling priority and then by name.
    pub demands: *const *const Demand,
    pub demand_count: usize,
    /// The time since the host started.
    pub now_ns: u64,
    /// Empty on the first call.
    pub cpu_use: *const CpuUse,
    pub cpu_use_count: usize,
}

/// How busy a CPU was since the last call, from 0 to 1.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CpuUse {
    pub id: u32,
    pub busy: f64,
}

/// Anybody may run on the CPUs, by priority.
pub const HOLD_SHARED: u32 = 0;
/// Nobody else may, nor on their SMT siblings.
pub const HOLD_EXCLUSIVE: u32 = 1;
/// Others may while the owner is idle.
pub const HOLD_LENT: u32 = 2;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Holder {
    pub size: usize,
    pub name: Text,
    pub cpus: CpuList,
    /// A `HOLD_` constant.
    pub hold: u32,
}

pub const HINT_LATENCY: u32 = 0;
pub const HINT_THROUGHPUT: u32 = 1;

/// One model or pool that wants CPUs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Demand {
    pub size: usize,
    pub name: Text,
    /// What `open` made of its options.
    pub instance: *mut c_void,
    /// The allowed CPUs, narrowed by its devices' `cpus`.
    pub usable: CpuList,
    /// The CPUs that it was given last time.
    pub previous: CpuList,
    /// A `PRIORITY_` and a `HINT_` constant.
    pub priority: u32,
    pub hint: u32,
    /// The number of streams that the config fixes, or 0.
    pub streams: u32,
    /// Requests that wait and that run now.
    pub queued: u64,
    pub running: u64,
    /// Requests answered since the last call, and their latency.
    pub completed: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
}

pub const SMT_BY_HINT: u32 = 0;
pub const SMT_ON: u32 = 1;
pub const SMT_OFF: u32 = 2;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Grant {
    pub size: usize,
    pub cpus: CpuList,
    /// Why, for the plan or for the error. One reason a line.
    pub reason: Text,
    /// The CPUs of each stream. With none, the host derives them from the hint.
    pub streams: *const CpuList,
    pub stream_count: usize,
    /// A `HOLD_` constant.
    pub hold: u32,
    /// An `SMT_` constant: whether derived streams use both siblings of a core.
    pub smt: u32,
    /// The most threads that run for it at once, or 0 for no limit.
    pub width: u32,
    /// These very CPUs were asked for, so its threads keep to them under a quota too.
    pub exact: bool,
    /// The demand cannot be met, and only `reason` counts.
    pub refused: bool,
}

/// The table "splitter": how is a loop cut into blocks?
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Splitter {
    pub size: usize,
    /// Puts one `Share` for each tier, in order, into `shares`. Tiers come fastest first.
    pub split: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            work: *const Loop,
            tiers: *const *const Tier,
            tier_count: usize,
            shares: Sink,
            errors: Sink,
        ) -> bool,
    >,
}

/// A parallel loop, with the arithmetic and the memory traffic of all its units together.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Loop {
    pub size: usize,
    pub units: usize,
    pub flops: u64,
    pub bytes: u64,
}

/// Workers of one speed, and what one of them gets through.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tier {
    pub size: usize,
    pub workers: usize,
    pub flops_per_ns: f64,
    pub bytes_per_ns: f64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Share {
    pub size: usize,
    /// How many of the tier's workers join in.
    pub workers: usize,
    /// The units that one claims at a time, shrinking to `min_block` as the loop runs out.
    pub block: usize,
    pub min_block: usize,
    /// They stop claiming when this many units or fewer are left.
    pub leave_last: usize,
}
