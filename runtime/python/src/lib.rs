//! `coreloom._native`: the library's handles, for the Python package in `python/`.
//!
//! No thread of a host ever takes the GIL. So a slow Python thread cannot hold up a worker, and
//! the interpreter can exit or fork at any moment.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod arrays;
mod error;
mod host;
mod model;
mod request;

#[pyo3::pymodule]
mod _native {
    use std::io::{self, IsTerminal};

    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;
    use tracing_subscriber::filter::{LevelFilter, Targets};
    use tracing_subscriber::prelude::*;

    #[pymodule_export]
    use crate::{
        arrays::Output,
        host::{Host, Plan},
        model::Model,
        request::{Inbox, Request},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Logs go to standard error, as the command's do.
    #[pymodule_init]
    fn start_logs() -> PyResult<()> {
        let text = std::env::var("CORELOOM_LOG").unwrap_or_default();
        let filter = format!("{},{text}", LevelFilter::WARN);
        let filter: Targets = filter.trim_end_matches(',').parse().map_err(|error| {
            PyValueError::new_err(format!("CORELOOM_LOG={text} is no log filter: {error}"))
        })?;
        let lines = tracing_subscriber::fmt::layer().with_ansi(io::stderr().is_terminal());
        let logs = lines.with_writer(io::stderr).with_filter(filter);
        // A module that is imported anew finds its logs started.
        _ = tracing_subscriber::registry().with(logs).try_init();
        Ok(())
    }
}
