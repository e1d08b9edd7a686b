//! The `interpreter` device: the long tail of operators, on the rten crate.
//!
//! ```text
//! graph ──lower──▶ a graph that rten gets right ──session──▶ rten, on a team of threads
//! ```
//!
//! rten's optimiser and its prepacking stay off, because both run on a process-wide pool that
//! knows nothing of the model's CPUs. The session folds constants itself, on its own team.

#![forbid(unsafe_code)]

mod device;
mod folding;
mod lower;
mod session;
mod team;
mod tensors;

pub use device::Interpreter;

coreloom_abi::export!(Interpreter: engine);
