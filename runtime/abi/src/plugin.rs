//! What every plugin has: a name, options, and a way to log.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;

/// A scheduler or a device. The type is its options: `Coolest(limit: 80)` in a config makes one
/// value of it. Give it `#[serde(deny_unknown_fields)]`, so that a typo is an error.
pub trait Plugin: DeserializeOwned + Send + Sync + 'static {
    /// The RON type that names it in a config.
    const NAME: &str;
    /// One line for `coreloom plugins`.
    const SUMMARY: &str;
    /// Its options for `coreloom plugins`, one a line.
    const OPTIONS: &str = "";

    /// Checks the options just read. Relative paths in them start at `folder`.
    ///
    /// This runs whenever a config is read, for any machine, so it opens no hardware or library.
    fn open(&mut self, folder: &Path) -> Result<()> {
        let _ = folder;
        Ok(())
    }
}

/// How urgent a model or a request is. `Low < Medium < High`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub enum Priority {
    Low = 0,
    #[default]
    Medium = 1,
    High = 2,
}

/// How much a log line matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    Error = 0,
    Warn = 1,
    Info = 2,
    Debug = 3,
}

/// Writes a line to the host's log. A dylib's own `tracing` globals would not reach it.
pub fn log(level: Level, message: &str) {
    crate::export::log(level, message);
}
