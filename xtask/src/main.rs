//! Development tasks: `cargo xtask --help` lists them.
//!
//! This crate does not link the host, so that it builds in seconds. A task that needs the
//! host has Cargo build a program, and starts that.

#![forbid(unsafe_code)]

mod assets;
mod clients;
mod compare;
mod conformance;
mod dist;
mod engines;
mod fuzz;
mod gpu;
mod header;
mod lint_python;
mod memcheck;
mod neon;
mod predictions;
mod process;
mod rounds;
mod schema;
mod setup;
mod simulate;
mod soak;
mod topologies;
mod verify;
mod wheel;

use clap::Parser;

/// Development tasks for coreloom.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Time coreloom beside ONNX Runtime and OpenVINO
    Compare(compare::Args),
    /// Run ONNX's operator test cases on each device
    Conformance(conformance::Args),
    /// Pack the command, the plugins, the C header and shell completions
    Dist,
    /// Fuzz the parsers and the cpu device
    Fuzz(fuzz::Args),
    /// Regenerate the C header of the plugin ABI
    Header(header::Args),
    /// Run ruff and mypy
    LintPython,
    /// Run the tests of the pool and of the ABI under valgrind
    Memcheck,
    /// Test the NEON kernels under qemu-user
    Neon(neon::Args),
    /// Hold the simulator's predictions against measurements on this machine
    Predictions(predictions::Args),
    /// Regenerate ONNX's messages and its table of operators
    Schema,
    /// Install the peers and make the reference models; other tasks do so when they need to
    Setup(setup::Args),
    /// Run a config against a virtual clock, on any machine
    Simulate(simulate::Args),
    /// Test the server with NVIDIA's tritonclient, and follow its page of the manual
    TestClients(clients::Args),
    /// Build the Python package's wheel, and test it in a new environment
    TestPython(wheel::Args),
    /// Run mixed models under faults for a long time, and on a crowded machine
    Soak(soak::Args),
    /// Check the sysfs reader against a folder of recorded machines
    Topologies(topologies::Args),
    /// Run the slow checks, on real models
    Verify(verify::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Compare(args) => compare::run(args),
        Task::Conformance(args) => conformance::run(args),
        Task::Dist => dist::run(),
        Task::Fuzz(args) => fuzz::run(args),
        Task::Header(args) => header::run(args),
        Task::LintPython => lint_python::run(),
        Task::Memcheck => memcheck::run(),
        Task::Neon(args) => neon::run(args),
        Task::Predictions(args) => predictions::run(args),
        Task::Schema => schema::run(),
        Task::Setup(args) => setup::run(args),
        Task::Simulate(args) => simulate::run(args),
        Task::TestClients(args) => clients::run(args),
        Task::TestPython(args) => wheel::test(args),
        Task::Soak(args) => soak::run(args),
        Task::Topologies(args) => topologies::run(args),
        Task::Verify(args) => verify::run(args),
    }
}
