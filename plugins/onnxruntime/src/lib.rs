//! The `onnxruntime` device: runs partitions on the user's own ONNX Runtime, which it loads when
//! it is first asked about a model.
//!
//! ONNX Runtime makes a session's threads while it compiles. They inherit the CPUs and the
//! scheduling class of the host's thread, and it does not pin them itself once told how many.

mod api;
mod device;
mod model;
mod providers;
mod query;
mod session;
mod values;

pub use device::OnnxRuntime;

coreloom_abi::export!(OnnxRuntime: engine);
