//! `cargo xtask verify`: the checks that need real models and a release build.

mod agreement;
mod devices;
mod examples;
mod files;
mod gpu;
mod install;
mod machines;
mod manual;
mod scheduling;
mod sightings;

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::engines::{self, Engines, Library, MODEL, Peer, Setup};
use crate::process;

#[derive(clap::Args)]
pub struct Args {
    /// Only the checks whose names hold one of these
    filters: Vec<String>,
    /// A folder of recorded machines, as `cargo xtask topologies` takes
    #[arg(long, value_name = "DIR")]
    recordings: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let verifier = Verifier {
        program: process::release_command()?,
        engines: Engines::new()?,
        cores: engines::cores()?,
        filters: args.filters,
        checked: Cell::new(0),
        failed: Cell::new(0),
    };
    agreement::check(&verifier);
    scheduling::check(&verifier);
    files::check(&verifier);
    devices::check(&verifier);
    gpu::check(&verifier);
    examples::check(&verifier);
    manual::check(&verifier)?;
    machines::check(&verifier, args.recordings.as_deref());
    // Last, since `cargo install` leaves its own build where the command was.
    install::check(&verifier);

    let (checked, failed) = (verifier.checked.get(), verifier.failed.get());
    ensure!(checked > 0, "no check has such a name");
    ensure!(failed == 0, "{failed} of {checked} checks failed");
    println!("all {checked} checks passed");
    Ok(())
}

/// Runs checks, and lends them the command and the peers.
pub struct Verifier {
    pub engines: Engines,
    /// One CPU of each core.
    pub cores: Vec<usize>,
    program: PathBuf,
    filters: Vec<String>,
    checked: Cell<usize>,
    failed: Cell<usize>,
}

impl Verifier {
    /// Runs one check, which tells what it saw. A failure does not stop the others.
    pub fn check(&self, name: &str, check: impl FnOnce() -> Result<String>) {
        if !self.filters.is_empty() && !self.filters.iter().any(|part| name.contains(part)) {
            return;
        }
        self.checked.update(|count| count + 1);
        match check() {
            Ok(seen) => println!("ok      {name}: {seen}"),
            Err(error) => {
                self.failed.update(|count| count + 1);
                println!("FAILED  {name}: {error:#}");
            }
        }
    }

    /// The `coreloom` command, with a subcommand and its CONFIG.
    pub fn coreloom(&self, subcommand: &str, config: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command.arg(subcommand).arg(config);
        command.env("ORT_DISABLE_TELEMETRY", "1");
        command
    }

    /// What a subcommand prints, in JSON.
    pub fn ask(&self, subcommand: &str, config: &Path, args: &[&str]) -> Result<Value> {
        let mut command = self.coreloom(subcommand, config);
        let text = process::output(command.args(["--format", "json"]).args(args))?;
        Ok(serde_json::from_str(&text)?)
    }

    /// A config file for a host with this text between its brackets.
    pub fn config(&self, fields: &str) -> Result<PathBuf> {
        let file = self.engines.tensors.file("ron");
        std::fs::write(&file, format!("Host({fields})"))?;
        Ok(file)
    }

    /// The file of outputs that `coreloom run` gives for a config or a model.
    pub fn our_answer(&self, config: &Path, inputs: &Path) -> Result<PathBuf> {
        let outputs = self.engines.tensors.file("npz");
        let mut run = self.coreloom("run", config);
        process::output(run.arg("--input").arg(inputs).arg("--output").arg(&outputs))?;
        Ok(outputs)
    }

    /// The file of outputs that ONNX Runtime gives.
    pub fn their_answer(&self, model: &Path, inputs: &Path) -> Result<PathBuf> {
        let peer = Peer::new(model, &self.cores).with(|peer| peer.spin = false);
        let setup = Setup::peer("ONNX Runtime", Library::OnnxRuntime, &[(MODEL, peer)]);
        let outputs = self.engines.tensors.file("npz");
        let mut engine = self.engines.open(&setup, &self.cores)?;
        engine.answer(inputs, &outputs)?;
        Ok(outputs)
    }
}
