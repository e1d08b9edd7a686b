//! End-to-end tests, through the public library and the real `coreloom` command.
//!
//! They are modules of this one binary, because each binary costs a link of the whole runtime.

pub mod models;
pub mod support;

mod auto;
mod bench;
mod command;
mod config;
mod devices;
mod files;
#[cfg(target_os = "linux")]
mod frozen;
mod hub;
mod inference;
mod library;
#[cfg(target_os = "linux")]
mod limits;
#[cfg(target_os = "linux")]
mod manual;
mod names;
mod partitions;
mod placement;
#[cfg(target_os = "linux")]
mod plugins;
mod run;
#[cfg(all(target_os = "linux", feature = "serve"))]
mod serve;
mod sharing;
mod simulate;
mod topology;
