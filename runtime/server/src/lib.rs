//! Serves a host over the Open Inference Protocol (KServe v2), by HTTP and gRPC.
//!
//! ```text
//! server ──▶ connection ──▶ routes ──▶ http, grpc ──▶ service ──▶ catalog ──▶ the host
//!                                          │
//!                                          └──▶ intake (bodies, within the budget), wire (pure decoding)
//! ```

#![cfg(unix)]
#![forbid(unsafe_code)]

mod backlog;
mod budget;
mod catalog;
mod connection;
mod fault;
mod grpc;
mod home;
mod http;
mod intake;
mod metrics;
mod pacer;
mod pieces;
mod routes;
mod server;
mod service;
mod settings;
mod ticket;
#[doc(hidden)]
pub mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use server::{Event, serve};
pub use settings::Settings;

/// What these locks guard is whole after every statement.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
