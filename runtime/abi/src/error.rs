//! The error that crosses the ABI: a kind, a message, and a place in the options.

use std::fmt;
use std::ops::Range;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an error is, which decides whether trying elsewhere or later can help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The plugin or its hardware failed.
    Failed = 0,
    /// The request's inputs are wrong, and would be on any device.
    InvalidInput = 1,
    /// The memory budget or the device refused an allocation.
    OutOfMemory = 2,
    Cancelled = 3,
}

/// What a plugin reports when it cannot do what was asked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The bytes of the options text that are at fault.
    pub span: Option<Range<usize>>,
}

impl Error {
    pub fn new(message: impl fmt::Display) -> Self {
        Self::of_kind(ErrorKind::Failed, message)
    }

    pub fn invalid_input(message: impl fmt::Display) -> Self {
        Self::of_kind(ErrorKind::InvalidInput, message)
    }

    pub fn of_kind(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
            span: None,
        }
    }

    /// Points the error at bytes of the options text.
    pub fn at(mut self, span: Range<usize>) -> Self {
        self.span = Some(span);
        self
    }

    /// Puts `context` and a colon before the message.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
