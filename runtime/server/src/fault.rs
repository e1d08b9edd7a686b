//! Why a request gets no answer, and how each protocol says so.

use std::fmt;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use coreloom_host::ErrorKind;
use tonic::{Code, Status};

pub type Result<T, E = Fault> = std::result::Result<T, E>;

/// A message may quote the request, and gRPC clients refuse headers of more than 8 KiB.
const MAX_MESSAGE_BYTES: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Invalid,
    Forbidden,
    NotFound,
    SlowClient,
    TooLarge,
    Failed,
    Unsupported,
    Overloaded,
    Timeout,
    NotReady,
}

impl Cause {
    pub const ALL: [Self; 10] = {
        use Cause::*;
        [
            Invalid,
            Forbidden,
            NotFound,
            SlowClient,
            TooLarge,
            Failed,
            Unsupported,
            Overloaded,
            Timeout,
            NotReady,
        ]
    };

    /// Its label in the metrics, its HTTP status and its gRPC code.
    pub(crate) fn forms(self) -> (&'static str, u16, Code) {
        match self {
            Self::Invalid => ("invalid", 400, Code::InvalidArgument),
            Self::Forbidden => ("forbidden", 403, Code::PermissionDenied),
            Self::NotFound => ("not_found", 404, Code::NotFound),
            Self::SlowClient => ("slow_client", 408, Code::DeadlineExceeded),
            Self::TooLarge => ("too_large", 413, Code::ResourceExhausted),
            Self::Failed => ("failed", 500, Code::Internal),
            Self::Unsupported => ("unsupported", 501, Code::Unimplemented),
            Self::Overloaded => ("overloaded", 503, Code::Unavailable),
            Self::Timeout => ("timeout", 503, Code::Unavailable),
            Self::NotReady => ("not_ready", 503, Code::Unavailable),
        }
    }

    pub(crate) fn because(self, message: impl fmt::Display) -> Fault {
        let mut message = message.to_string();
        if message.len() > MAX_MESSAGE_BYTES {
            let start = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
            let end = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
            message.replace_range(start..end, "...");
        }
        let cause = self;
        Fault { cause, message }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub cause: Cause,
    pub message: String,
}

pub fn invalid(message: impl fmt::Display) -> Fault {
    Cause::Invalid.because(message)
}

impl Fault {
    pub(crate) fn of_input(self, name: &str) -> Self {
        (self.cause).because(format_args!("input {name:?}: {}", self.message))
    }

    /// Carries the [`Cause`] as HTTP's response does.
    pub(crate) fn into_grpc_response(self) -> Response {
        let mut response = Status::new(self.cause.forms().2, self.message).into_http();
        response.extensions_mut().insert(self.cause);
        response
    }
}

/// The response carries the [`Cause`] as an extension, for its connection to count and pace.
impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.cause.forms().1).expect("it has three digits");
        let body = serde_json::json!({"error": self.message}).to_string();
        let headers = [(header::CONTENT_TYPE, "application/json")];
        let mut response = (status, headers, body).into_response();
        response.extensions_mut().insert(self.cause);
        response
    }
}

impl From<coreloom_host::Error> for Fault {
    fn from(error: coreloom_host::Error) -> Self {
        let cause = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Config => Cause::Invalid,
            ErrorKind::NotLoaded => Cause::NotFound,
            ErrorKind::QueueFull | ErrorKind::OutOfMemory => Cause::Overloaded,
            ErrorKind::Late => Cause::Timeout,
            _ => Cause::Failed,
        };
        cause.because(error)
    }
}

impl From<coreloom_abi::Error> for Fault {
    fn from(error: coreloom_abi::Error) -> Self {
        coreloom_host::Error::from(error).into()
    }
}
