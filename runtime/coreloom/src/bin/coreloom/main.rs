//! The `coreloom` command: its subcommands, its logs and its exit status.
//!
//! Each subcommand is a module with an `Args` and a `run(args, out)`. Results go to `out`, never
//! through `println!`, which panics when the reader has gone.

#![forbid(unsafe_code)]

mod bench;
mod completions;
mod plan;
mod plugins;
mod properties;
mod run;
#[cfg(all(unix, feature = "serve"))]
mod serve;
mod simulate;
mod topology;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Runs several ONNX models in one process, each on the cores and devices it should have.
#[derive(Parser)]
#[command(name = "coreloom", version)]
enum Command {
    /// Run one inference
    Run(run::Args),
    /// Run all the models at once, under their traffic, and print their latencies
    Bench(bench::Args),
    /// Show who gets what and why, without running anything
    Plan(plan::Args),
    /// List the schedulers and devices found, with their origin and options
    Plugins(plugins::Args),
    /// Load the models, and show their inputs, outputs, devices and settings
    Properties(properties::Args),
    /// Serve the models over HTTP and gRPC, by the Open Inference Protocol
    #[cfg(all(unix, feature = "serve"))]
    Serve(serve::Args),
    /// Predict what `bench` would report, on any machine
    Simulate(simulate::Args),
    /// Show or record a machine
    Topology(topology::Args),
    /// Print a script that lets a shell complete these commands
    Completions(completions::Args),
}

/// The `--format` of a subcommand that draws no picture.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Command {
    fn run(self, out: &mut dyn Write) -> Result<()> {
        match self {
            Self::Run(args) => run::run(args, out),
            Self::Bench(args) => bench::run(args, out),
            Self::Plan(args) => plan::run(args, out),
            Self::Plugins(args) => plugins::run(args, out),
            Self::Properties(args) => properties::run(args, out),
            #[cfg(all(unix, feature = "serve"))]
            Self::Serve(args) => serve::run(args, out),
            Self::Simulate(args) => simulate::run(args, out),
            Self::Topology(args) => topology::run(args, out),
            Self::Completions(args) => completions::run(args, out),
        }
    }
}

fn main() -> ExitCode {
    match Command::try_parse().map(execute) {
        Err(usage) => usage.exit(),
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(error)) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Ok(Err(error)) => {
            let message = format!("{error:#}");
            // A diagnostic with a source line comes with its own heading.
            let message = message.strip_prefix("error: ").unwrap_or(&message);
            // It may quote a model's file, which must not control the terminal.
            let message = message.replace(|c: char| c.is_control() && !"\n\t".contains(c), " ");
            let _ = writeln!(io::stderr(), "error: {message}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<()> {
    start_logs()?;
    let mut out = io::stdout();
    command.run(&mut out)?;
    Ok(out.flush()?)
}

/// `CORELOOM_LOG` is a level such as `debug`, or a list such as `info,coreloom_pool=trace`.
fn start_logs() -> Result<()> {
    let filter = match std::env::var("CORELOOM_LOG") {
        Ok(text) if !text.is_empty() => text
            .parse()
            .with_context(|| format!("CORELOOM_LOG={text} is no log filter"))?,
        _ => Targets::new(),
    };
    let filter = match filter.default_level() {
        Some(_) => filter,
        None => filter.with_default(LevelFilter::WARN),
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(lines)
        .with(filter)
        .init();
    Ok(())
}

/// Whether the reader of our results left early, as `head` does.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let cause = error.chain().next();
    let kind = cause.and_then(|cause| match cause.downcast_ref::<serde_json::Error>() {
        Some(json) => json.io_error_kind(),
        None => cause.downcast_ref::<io::Error>().map(io::Error::kind),
    });
    kind == Some(io::ErrorKind::BrokenPipe)
}
