//! The host's decisions against a virtual clock.
//!
//! Every decision is made by the code that makes it in a host: the plan and its schedulers, the
//! queues, `Auto`'s dispatcher, the pool's policy, and the devices' lists of steps. This crate only
//! says how long things take, but for `gate`, which repeats the host's one rule for accelerators.
//!
//! ```text
//! traffic ─► model: its queue ─► flight: its partitions ─► workers: their blocks ─► hardware
//!                ▲                                              │
//!                └── rebalance ◄────────── record ◄─────────────┘
//! ```

#![forbid(unsafe_code)]

mod auto;
mod clock;
mod engine;
mod flight;
mod gate;
mod hardware;
mod measure;
mod model;
mod prediction;
mod rebalance;
mod record;
mod simulation;
mod traffic;
mod work;
mod workers;

pub use measure::measure;
pub use prediction::{EngineCost, Known, Prediction, comparison};
pub use simulation::{Settings, simulate};
