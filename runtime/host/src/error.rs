//! Why a load or a request failed, in a form that a program can act on.

use std::fmt;

use crate::ConfigError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and so whether trying again can help.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The config has a mistake, or asks for what cannot be had.
    Config,
    /// The request's inputs or options are wrong.
    InvalidInput,
    /// The host has no model or pool of that name, or no longer has.
    NotLoaded,
    /// The queue refused the request, or dropped it for another.
    QueueFull,
    /// The deadline passed while the request waited, under `when_late: Fail`, or a wait for a
    /// device ran out.
    Late,
    /// The memory budget, or a device, refused an allocation.
    OutOfMemory,
    Cancelled,
    /// The host belongs to the process that this one was forked from.
    Forked,
    /// A device, a scheduler or the operating system failed.
    Failed,
}

/// A kind, and a message that names the cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self { kind, message }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn of_model(self, name: &str) -> Self {
        Self::new(self.kind, format!("model {name:?}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Readable too, because this is what `unwrap` and an error from `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        Self::new(ErrorKind::Config, error)
    }
}

impl From<coreloom_abi::Error> for Error {
    fn from(error: coreloom_abi::Error) -> Self {
        let kind = match error.kind {
            coreloom_abi::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            coreloom_abi::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            coreloom_abi::ErrorKind::Cancelled => ErrorKind::Cancelled,
            _ => ErrorKind::Failed,
        };
        let message = error.message;
        Self { kind, message }
    }
}
