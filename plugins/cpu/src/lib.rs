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

mod compile;
mod device;
mod memory;
mod ops;
mod plan;
mod program;
mod request;
mod rewrite;
#[doc(hidden)]
pub mod shared;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

pub use device::Cpu;

coreloom_abi::export!(Cpu: steps);
