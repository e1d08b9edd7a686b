//! `cargo xtask test-clients`: the server, as others' clients see it.

use std::path::PathBuf;

use anyhow::Result;

use crate::assets::{self, Python};
use crate::process::{self, repository};

const CLIENTS: &[&str] = &[
    "tritonclient==2.75.0",
    // These are what its extras `http` and `grpc` bring.
    "aiohttp==3.14.5",
    "geventhttpclient==2.6.2",
    "greenlet==3.3.2",
    "grpcio==1.86.1",
    "protobuf==6.33.6",
    "grpcio-health-checking==1.81.1",
    "numpy==2.4.6",
    "onnx==1.24.0",
    "prometheus-client==0.27.0",
    crate::wheel::PYTEST,
];

#[derive(clap::Args)]
pub struct Args {
    /// The `coreloom` to test [default: a debug build]
    #[arg(long, value_name = "FILE")]
    command: Option<PathBuf>,
    /// For pytest
    #[arg(last = true)]
    rest: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let python = Python::venv(assets::folder()?.join("clients"))?;
    python.install(CLIENTS, &[])?;
    let command = match args.command {
        Some(command) => std::path::absolute(command)?,
        None => process::build(&["--package", "coreloom", "--bin", "coreloom"])?,
    };
    let mut pytest = python.program("python");
    pytest.args(["-B", "-m", "pytest", "-q", "-p", "no:cacheprovider"]);
    pytest
        .arg(repository().join("tests/clients"))
        .args(args.rest);
    process::run(pytest.env("COMMAND_UNDER_TEST", command))
}
