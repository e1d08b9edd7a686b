//! Runs several ONNX models in one process, each on the cores and devices it should have.

mod built_in;

pub use built_in::built_in_plugins;
pub use coreloom_abi::{CpuId, CpuSet, DType, Element, Tensor, bf16, f16};
pub use coreloom_host::{Config, ConfigError, Plan, config, placement, plan, plugins};
pub use coreloom_topology::Topology;
