//! The "device", "steps" and "engine" tables.

use std::ffi::c_void;

use super::{CpuList, Machine, Sink, Text};

/// Read-only bytes. Whoever is passed one, in an argument or through a sink, calls
/// `release(owner)` once, from any thread, even if the call fails. With a null `release` the
/// bytes are borrowed: an input's last until its request ends, and all others' during the call.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Buffer {
    pub data: *const u8,
    pub len: usize,
    pub owner: *mut c_void,
    pub release: Option<unsafe extern "C" fn(owner: *mut c_void)>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Shape {
    pub dims: *const usize,
    pub rank: usize,
}

/// Memory that the CPU can read.
pub const DOMAIN_HOST: u32 = 0;
/// The same, with a copy on a device. Only an engine that has `upload` is given such inputs.
pub const DOMAIN_UPLOADED: u32 = 1;

/// Dense and row-major, with `data` aligned to one element. A device makes no further use of an
/// output's memory, so that is never a weight's or an upload's.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tensor {
    pub size: usize,
    /// ONNX's `TensorProto.DataType`.
    pub dtype: i32,
    /// A `DOMAIN_` constant.
    pub domain: u32,
    pub shape: Shape,
    pub data: Buffer,
    /// In `DOMAIN_UPLOADED`, what this plugin's `upload` gave, though perhaps for another session
    /// or instance. It lasts until the run is finished.
    pub upload: *mut c_void,
}

/// The bytes of the initializer whose external `location` is `key`. They need not be aligned.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Weight {
    pub key: Text,
    pub data: Buffer,
}

/// A serialised ONNX `ModelProto`, with its large weights beside it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Model {
    pub size: usize,
    pub proto: Buffer,
    pub weights: *const Weight,
    pub weight_count: usize,
}

/// Where a model will run.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Setting {
    pub size: usize,
    pub machine: *const Machine,
    /// The most that compiled weights should take; all bits set for no limit.
    pub memory_bytes: u64,
    /// For an engine: the CPUs of its threads, how many may run, and a `PRIORITY_` constant.
    pub cpus: CpuList,
    pub threads: usize,
    pub priority: u32,
}

/// A node that a device cannot run, by its index in the graph.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Refusal {
    pub size: usize,
    pub node: usize,
    pub reason: Text,
}

/// The table "device". All but `probe` open no hardware, and depend on their arguments and the
/// options alone, since the host also plans for machines that are not there.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Device {
    pub size: usize,
    /// Puts a `Refusal` into `refusals` for each node that it cannot run.
    pub query: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            model: *const Model,
            refusals: Sink,
            errors: Sink,
        ) -> bool,
    >,
    /// Sets `bytes` to about what the model would take once compiled.
    pub estimate: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            model: *const Model,
            bytes: *mut u64,
            errors: Sink,
        ) -> bool,
    >,
    /// Optional. For a device with memory of its own, fills in `link` and returns true.
    pub link: Option<unsafe extern "C" fn(instance: *mut c_void, link: *mut Link) -> bool>,
    /// Optional. Puts one `Datasheet` into `datasheet`.
    pub datasheet: Option<unsafe extern "C" fn(instance: *mut c_void, datasheet: Sink)>,
    /// Optional. Looks for its hardware, for as long as that takes, and puts one `Adapter` into
    /// `adapter` or says why there is none. The instance may keep what it opens.
    pub probe:
        Option<unsafe extern "C" fn(instance: *mut c_void, adapter: Sink, errors: Sink) -> bool>,
}

pub const FAULT_NONE: u32 = 0;
/// Compiling fails.
pub const FAULT_COMPILE: u32 = 1;
/// The outputs are not those of other devices.
pub const FAULT_WRONG: u32 = 2;
/// Each run of a compiled model after its `good_runs` fails.
pub const FAULT_FAIL: u32 = 3;
/// Each such run never ends.
pub const FAULT_HANG: u32 = 4;

/// A datasheet that claims more streams counts as claiming this many.
pub const MAX_STREAMS: usize = 1024;

/// What follows from a device's options. A field that is 0 says nothing.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Datasheet {
    pub size: usize,
    /// For an engine: how many runs of one model are best at once for latency, and for throughput.
    pub least_streams: usize,
    pub most_streams: usize,
    /// The rows of axis 0 beyond which a larger batch gains nothing.
    pub best_batch: usize,
    /// It computes float16 and bfloat16 in float32.
    pub widens_halves: bool,
    /// The rest is what `simulate` is to assume of an engine. First, the time that `probe` takes,
    /// and the times to compile a partition and to run one.
    pub open_ns: u64,
    pub compile_ns: u64,
    pub run_ns: u64,
    pub good_runs: u64,
    /// A `FAULT_` constant.
    pub fault: u32,
}

/// The hardware that a device has found.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Adapter {
    pub size: usize,
    pub name: Text,
    /// It is a program on the CPU.
    pub is_software: bool,
}

/// Rough figures for a device that tensors must be copied to and from. With them the host judges
/// whether a piece of a model is worth its copies.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Link {
    /// How fast the device computes.
    pub flops_per_second: f64,
    /// How fast tensors reach it.
    pub bytes_per_second: f64,
    /// Paid once for each partition that is run.
    pub latency_seconds: f64,
}

/// A compiled model.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Compiled {
    pub size: usize,
    /// The plugin's, until `release`.
    pub handle: *mut c_void,
    pub weight_bytes: u64,
    /// For an engine: how many runs may be unfinished at once.
    pub concurrency: usize,
}

/// Puts one `Compiled` into `compiled`.
pub type Compile = Option<
    unsafe extern "C" fn(
        instance: *mut c_void,
        model: *const Model,
        setting: *const Setting,
        compiled: Sink,
        errors: Sink,
    ) -> bool,
>;

/// One parallel loop of a request.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Step {
    pub size: usize,
    /// From `next`, valid until the request's next `next` or its `end`.
    pub label: Text,
    /// At least 1.
    pub units: usize,
    pub flops: u64,
    pub bytes: u64,
    pub scratch_bytes: usize,
}

/// Asks for more working memory for one request. Valid until its `end`, which releases it all.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Budget {
    pub context: *mut c_void,
    pub reserve: unsafe extern "C" fn(context: *mut c_void, bytes: u64) -> bool,
}

/// The table "steps", for a device that the host's workers drive.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Steps {
    pub size: usize,
    pub compile: Compile,
    /// Frees a compiled model, after its requests have ended.
    pub release: Option<unsafe extern "C" fn(program: *mut c_void)>,
    /// Puts each `Step` for inputs of these shapes into `steps`, without packing or computing.
    pub describe: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            model: *const Model,
            setting: *const Setting,
            shapes: *const Shape,
            shape_count: usize,
            steps: Sink,
            working_bytes: *mut u64,
            errors: Sink,
        ) -> bool,
    >,
    /// Sets `request` to state that the plugin owns until `end`. Inputs are in the graph's order.
    pub begin: Option<
        unsafe extern "C" fn(
            program: *mut c_void,
            inputs: *const *const Tensor,
            input_count: usize,
            budget: Budget,
            request: *mut *mut c_void,
            errors: Sink,
        ) -> bool,
    >,
    /// Puts one `Step` into `step`, or else each output `Tensor` into `outputs`. Called first and
    /// when a step's units have all run, while no other call has this request.
    pub next: Option<
        unsafe extern "C" fn(request: *mut c_void, step: Sink, outputs: Sink, errors: Sink) -> bool,
    >,
    /// Computes units `start` to `end` (exclusive) of the current step. Each unit is run once.
    /// `scratch` is aligned to 64 and holds nothing from one call to the next.
    pub run: Option<
        unsafe extern "C" fn(
            request: *mut c_void,
            start: usize,
            end: usize,
            scratch: *mut u8,
            scratch_bytes: usize,
            errors: Sink,
        ) -> bool,
    >,
    /// Frees a request, finished or not, while no other call has it.
    pub end: Option<unsafe extern "C" fn(request: *mut c_void)>,
    /// The working memory that is kept for the next request. May be null.
    pub idle_bytes: Option<unsafe extern "C" fn(program: *mut c_void) -> u64>,
    /// Gives that memory back. May be null.
    pub trim: Option<unsafe extern "C" fn(program: *mut c_void)>,
}

/// Ends a run. Called exactly once, from any thread, with the outputs or a non-null `error`. The
/// inputs are no longer read after it is entered.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Completion {
    pub context: *mut c_void,
    pub finish: unsafe extern "C" fn(
        context: *mut c_void,
        outputs: *const *const Tensor,
        output_count: usize,
        error: *const super::Error,
    ),
}

/// The table "engine", for a device with threads or hardware of its own. `compile` and `start`
/// are entered from threads that carry the setting's CPUs and scheduling class.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Engine {
    pub size: usize,
    pub compile: Compile,
    /// Frees a compiled model, after its runs have finished.
    pub release: Option<unsafe extern "C" fn(session: *mut c_void)>,
    /// Begins a run, and finishes it before returning or later.
    pub start: Option<
        unsafe extern "C" fn(
            session: *mut c_void,
            run_id: u64,
            inputs: *const *const Tensor,
            input_count: usize,
            completion: Completion,
        ),
    >,
    /// Tries to end a run early. It is still finished, and may be already. May be null.
    pub cancel: Option<unsafe extern "C" fn(session: *mut c_void, run_id: u64)>,
    /// Copies `tensor` to the session's device, and sets `upload` to a handle on the copy, or
    /// leaves it null if a copy would gain nothing. May be null.
    pub upload: Option<
        unsafe extern "C" fn(
            session: *mut c_void,
            tensor: *const Tensor,
            upload: *mut *mut c_void,
            errors: Sink,
        ) -> bool,
    >,
    /// Frees such a copy, from any thread and perhaps after its session. Null only if `upload` is.
    pub release_upload: Option<unsafe extern "C" fn(upload: *mut c_void)>,
}
