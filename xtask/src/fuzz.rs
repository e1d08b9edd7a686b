//! `cargo xtask fuzz`: runs the targets in `fuzz/` under cargo-fuzz and AddressSanitizer.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{self, cargo, repository};

#[derive(clap::Args)]
pub struct Args {
    /// The name of a file in fuzz/targets; each in turn if left out
    target: Option<String>,
    /// For how long each target runs
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Run the target once on this input, such as one that it saved in fuzz/artifacts
    #[arg(long, value_name = "FILE", requires = "target")]
    replay: Option<PathBuf>,
    /// Run rustfmt and clippy on the targets, and nothing else
    #[arg(long, conflicts_with = "target")]
    lint: bool,
}

pub fn run(args: Args) -> Result<()> {
    // So that the targets are built from the versions that the product is.
    fs::copy(repository().join("Cargo.lock"), folder().join("Cargo.lock"))?;
    if args.lint {
        return lint();
    }
    let installed = cargo().args(["fuzz", "--version"]).output()?.status;
    ensure!(
        installed.success(),
        "first run `cargo install --locked cargo-fuzz`"
    );
    let targets = match args.target {
        Some(target) => target,
        None => process::output(cargo().args(["fuzz", "list"]))?,
    };
    for target in targets.lines() {
        let mut command = fuzzer(target);
        match &args.replay {
            Some(input) => command.arg(std::path::absolute(input)?),
            None => {
                let corpus = folder().join("corpus").join(target);
                fs::create_dir_all(&corpus)?;
                command.env("CORELOOM_FUZZ_CORPUS", corpus)
            }
        };
        command.args([
            "--",
            "-timeout=20",
            "-print_funcs=0",
            "-print_final_stats=1",
        ]);
        process::run(command.arg(format!("-max_total_time={}", args.seconds)))?;
    }
    Ok(())
}

fn folder() -> PathBuf {
    repository().join("fuzz")
}

fn fuzzer(target: &str) -> Command {
    let mut command = cargo();
    // This lets a stable compiler take the sanitizer's flags.
    command.env("RUSTC_BOOTSTRAP", "1");
    // These two double the time that an input takes.
    command.env(
        "ASAN_OPTIONS",
        "detect_stack_use_after_return=0:malloc_context_size=0",
    );
    command.args(["fuzz", "run", "--dev", target]);
    command
}

/// Without libFuzzer itself, and beside the workspace's own checks, so that little is built.
fn lint() -> Result<()> {
    let run = |args: &[&str]| process::run(cargo().current_dir(folder()).args(args));
    run(&["fmt", "--check"])?;
    let clippy = "clippy --no-default-features --target-dir ../target -- -D warnings";
    run(&Vec::from_iter(clippy.split(' ')))
}
