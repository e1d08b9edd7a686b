//! Runs several ONNX models in one process, each on the cores and devices it should have.

pub use coreloom_abi::{CpuId, CpuSet, DType, Element, Tensor, bf16, f16};
