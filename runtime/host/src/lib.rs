//! The host: reads a config, loads plugins, places models, and runs them.

pub mod config;

pub use config::{Config, ConfigError};
