//! The `cpu` device: compiles an ONNX graph into lists of parallel loops for the host's workers.
//!
//! ```text
//! graph ──rewrite──▶ fused graph ──ops──▶ Program ──plan, per shape──▶ loops ──▶ Request
//! ```
//!
//! - `rewrite` folds constants and fuses patterns, graph to graph.
//! - `ops` turns each node into an operator, and packs its weights. That needs no shapes.
//! - `plan` calls the operators with the shapes of a request. They emit loops over strided views,
//!   so reshaping and transposing cost nothing and a channels-last layout needs no pass of its own.
//! - `request` runs a plan in an arena.
//!
//! Unsafe code is in the modules that allow it by name: `memory` allocates, `plan::buffers` and
//! `plan::write` turn views into slices, `ops::loops` calls the kernels that take pointers, and
//! `request` decides when a plan's memory is in use.

#![deny(unsafe_code)]

mod compile;
mod device;
#[allow(unsafe_code)]
mod memory;
mod ops;
mod plan;
mod program;
#[allow(unsafe_code)]
mod request;
mod rewrite;
#[doc(hidden)]
pub mod shared;
#[cfg(test)]
#[allow(unsafe_code)]
mod testing;
#[cfg(test)]
mod tests;

pub use device::Cpu;

coreloom_abi::export!(Cpu: steps);
