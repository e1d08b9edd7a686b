//! The host: reads a config, loads plugins, places models, and runs them.

pub mod config;
pub mod drawing;
pub mod npy;
pub mod placement;
pub mod plan;
pub mod plugins;
pub mod report;
pub mod workload;

pub use config::{Config, ConfigError};
pub use plan::Plan;
