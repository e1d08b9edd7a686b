//! The plugin ABI of coreloom.

mod cpu_set;
mod dtype;
mod error;
mod machine;
mod onnx;
mod tensor;

pub use bytes::Bytes;
pub use cpu_set::CpuSet;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use machine::{CacheId, CoreClass, CoreId, Cpu, CpuId, Isa, Machine, NodeId, PackageId};
pub use onnx::OnnxModel;
pub use tensor::{MAX_RANK, Tensor, byte_len};
