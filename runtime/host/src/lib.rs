//! The host: reads a config, loads plugins, places models, and runs them.
//!
//! ```text
//! Config ──plan──▶ Plan ──control──▶ Deployment      one for each model, until the next change
//!                                        ▲
//! Model ──serving──▶ queue ──────────▶ Flight ──execution──▶ workers and engines
//! ```

#![deny(unsafe_code)]

pub mod auto;
pub mod config;
mod control;
pub mod drawing;
mod error;
mod execution;
mod host;
mod loops;
pub mod npy;
pub mod placement;
pub mod plan;
pub mod plugins;
pub mod queue;
pub mod report;
mod serving;
mod tenancy;
mod threads;
mod timer;
pub mod workload;

pub use config::{Config, ConfigError};
pub use coreloom_pool::Cost;
pub use error::{Error, ErrorKind, Result};
pub use execution::{Block, Detail, Input, MemoryUse, Recording};
pub use host::{Host, Setup};
pub use loops::Pool;
pub use plan::Plan;
pub use serving::{Context, Model, Options, Outputs, Properties, Request, Statistics, Timing};
