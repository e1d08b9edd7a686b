//! The plugin ABI of coreloom, and safe Rust on both sides of it.
//!
//! ```text
//! plugin                                              host
//! impl Placer, Splitter, ──export!──▶ raw (C) ◀────── import::Library, Instance,
//! StepDevice, EngineDevice                            Program, Request, Session
//! ```
//!
//! A plugin is a type that is read from its RON options. It implements [`Plugin`] and one or
//! more roles, and is made visible with [`export!`]. Linked in or loaded from a file, it is
//! reached through the same C structs, which `include/coreloom.h` documents.

mod cpu_set;
mod datasheet;
mod device;
mod dtype;
mod engine;
mod error;
#[doc(hidden)]
pub mod export;
#[doc(hidden)]
pub mod import;
mod machine;
mod marshal;
mod onnx;
pub mod options;
mod placer;
mod plugin;
#[doc(hidden)]
pub mod raw;
mod splitter;
mod tensor;

pub use bytes::Bytes;
pub use cpu_set::CpuSet;
pub use datasheet::{Adapter, Datasheet, Fault};
pub use device::{
    Budget, Description, Device, Program, Progress, Refusal, Request, Setting, Step, StepDevice,
    run_alone,
};
pub use dtype::{DType, Element};
pub use engine::{EngineDevice, Run, Session, Upload};
pub use error::{Error, ErrorKind, Result};
pub use export::Entry;
pub use half::{bf16, f16};
pub use machine::{CacheId, CoreClass, CoreId, Cpu, CpuId, Isa, Machine, NodeId, PackageId};
pub use onnx::OnnxModel;
pub use placer::{Demand, Grant, Hint, Hold, Holder, Load, PlaceAnswer, PlaceRequest, Placer};
pub use plugin::{Level, Plugin, Priority, log};
pub use raw::Link;
pub use splitter::{Loop, Share, Splitter, Tier};
pub use tensor::{MAX_RANK, Tensor, byte_len};
