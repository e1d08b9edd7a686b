//! From a caller's request to its answer: the handles, the queue behind them, and the figures.
//!
//! A [`Model`] is a handle on a `Station`, which lives through reloads. The station drives the
//! model's [`crate::queue::Line`] with the real clock, and starts flights on its deployment.

mod answer;
mod context;
mod json;
#[allow(unsafe_code)]
mod loan;
mod model;
mod outputs;
mod station;
mod statistics;
mod waiting;

pub use answer::Request;
pub use context::Context;
pub use model::{Model, Options, Properties};
pub use outputs::{Outputs, Timing};
pub use station::Station;
pub use statistics::Statistics;
