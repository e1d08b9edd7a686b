//! The `gpu` device: runs partitions on any GPU that has a Vulkan driver, through wgpu.
//!
//! ```text
//! graph ──program──▶ operators and weights ──plan, per shape──▶ dispatches ──hardware──▶ answers
//! ```
//!
//! - `program` fuses the graph, and decides which nodes are shape arithmetic for the host.
//! - `ops` turns each other node into an operator, which writes its kernels around `shaders`.
//! - `plan` calls the operators with the shapes of a request. Tensors are strided views, so
//!   reshaping and transposing cost nothing, and images are channels-last without a pass for it.
//! - `hardware` and `session` are all that touches wgpu.

#![deny(unsafe_code)]

mod device;
#[allow(unsafe_code)]
mod hardware;
mod ops;
mod plan;
mod program;
mod query;
mod session;
#[cfg(test)]
mod tests;
mod words;

pub use device::Gpu;

coreloom_abi::export!(Gpu: engine);
