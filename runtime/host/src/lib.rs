//! The host: reads a config, loads plugins, places models, and runs them.

pub mod config;
pub mod npy;
pub mod report;
pub mod workload;

pub use config::{Config, ConfigError};
