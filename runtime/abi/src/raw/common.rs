//! The entry point, and the values that schedulers and devices share.

use std::ffi::{c_char, c_void};

/// Changes when old plugins stop working. Host and plugin must agree on it.
pub const ABI_MAJOR: u32 = 1;
/// Grows when something is added. The host's must be at least the plugin's.
pub const ABI_MINOR: u32 = 0;

/// The one symbol of a plugin: `coreloom_plugin_<library name>`, or plain `coreloom_plugin`.
/// Both `host` and the result are valid for the life of the process. May be called again.
pub type Entry = unsafe extern "C" fn(host: *const Host) -> *const Plugin;

/// UTF-8 text, not terminated.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Text {
    pub data: *const c_char,
    pub len: usize,
}

/// Takes answers, during the call that received it and on that thread. The entry's comment gives
/// the type of `item`. `put` copies what it needs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Sink {
    pub context: *mut c_void,
    pub put: unsafe extern "C" fn(context: *mut c_void, item: *const c_void),
}

pub const ERROR_FAILED: u32 = 0;
pub const ERROR_INVALID_INPUT: u32 = 1;
pub const ERROR_OUT_OF_MEMORY: u32 = 2;
pub const ERROR_CANCELLED: u32 = 3;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Error {
    pub size: usize,
    /// An `ERROR_` constant.
    pub kind: u32,
    pub message: Text,
    /// The bytes of the options that are at fault. Both are 0 when there are none.
    pub span_start: usize,
    pub span_end: usize,
}

pub const LOG_ERROR: u32 = 0;
pub const LOG_WARN: u32 = 1;
pub const LOG_INFO: u32 = 2;
pub const LOG_DEBUG: u32 = 3;

/// What the host offers.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Host {
    pub size: usize,
    pub major: u32,
    pub minor: u32,
    /// `level` is a `LOG_` constant.
    pub log: unsafe extern "C" fn(level: u32, message: Text),
    /// An optional service by name, valid for ever, or null.
    pub extension: unsafe extern "C" fn(name: Text) -> *const c_void,
}

/// What a plugin offers. The first three fields keep their places in every version.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Plugin {
    pub size: usize,
    pub major: u32,
    pub minor: u32,
    /// The RON type that names it in a config.
    pub name: Text,
    /// One line about it, and its options, one a line.
    pub summary: Text,
    pub options: Text,
    /// Reads `options` into an instance that the plugin owns. They are RON from the opening to the
    /// closing bracket, such as `(cores: 4)`, followed by a NUL. Relative paths in them start at
    /// `folder`. Opens no hardware. Null if there are no options; the instance is then null.
    pub open: Option<
        unsafe extern "C" fn(
            options: Text,
            folder: Text,
            instance: *mut *mut c_void,
            errors: Sink,
        ) -> bool,
    >,
    /// Frees an instance, after everything made from it. May be null.
    pub close: Option<unsafe extern "C" fn(instance: *mut c_void)>,
    /// The table for a role, valid for ever, or null. The names are "placer", "splitter", "device",
    /// "steps" and "engine". A device has "device" and one of the last two.
    pub extension: Option<unsafe extern "C" fn(name: Text) -> *const c_void>,
}

/// Linux CPU numbers, ascending.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CpuList {
    pub ids: *const u32,
    pub len: usize,
}

pub const CLASS_PERFORMANCE: u32 = 0;
pub const CLASS_EFFICIENT: u32 = 1;
pub const CLASS_LOW_POWER: u32 = 2;

/// The id of a cache that is absent or unknown.
pub const NO_CACHE: u32 = 0xFFFF_FFFF;

/// One online CPU. Core and cache ids are unique across the machine.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Cpu {
    pub size: usize,
    pub id: u32,
    pub core: u32,
    pub package: u32,
    pub node: u32,
    pub l2: u32,
    pub l3: u32,
    /// 0 for the fastest kind of core.
    pub tier: u32,
    /// A `CLASS_` constant.
    pub core_class: u32,
    /// Relative to tier 0.
    pub speed: f64,
    pub l1d_bytes: u64,
    pub l2_bytes: u64,
    pub l3_bytes: u64,
    /// Whether the host may use it.
    pub allowed: bool,
    /// So slow that it is used only when asked for or when nothing else is.
    pub straggler: bool,
}

pub const ISA_PORTABLE: u32 = 0;
pub const ISA_NEON: u32 = 1;
pub const ISA_AVX2: u32 = 2;
pub const ISA_AVX512: u32 = 3;

/// A machine, which need not be the one that the process runs on.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Machine {
    pub size: usize,
    pub cpus: *const *const Cpu,
    pub cpu_count: usize,
    /// The cgroup's quota in CPUs, or 0 for none.
    pub quota_cpus: f64,
    /// An `ISA_` constant.
    pub isa: u32,
}

pub const PRIORITY_LOW: u32 = 0;
pub const PRIORITY_MEDIUM: u32 = 1;
pub const PRIORITY_HIGH: u32 = 2;
