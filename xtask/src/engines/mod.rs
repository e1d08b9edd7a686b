//! coreloom, ONNX Runtime and OpenVINO behind one interface, each in a process of its own.
//!
//! An engine is `xtask/runner` or `xtask/python/peer.py`. Both answer the same requests, which
//! are the methods of [`Engine`]. Tensors travel in `.npz` files.

pub mod child;
mod peer;
mod tensors;

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::assets::{self, Python};
use crate::process;
use child::Child;
pub use peer::{Library, Peer};
pub use tensors::{Inputs, Shape, Tensors};

/// The name of the model that an engine is asked about.
pub const MODEL: &str = "model";
/// The name of the model that runs flat out in the contest.
pub const BATCH: &str = "batch";

/// What an engine is, and how it is set up.
#[derive(Clone)]
pub struct Setup {
    pub name: String,
    /// `None` for coreloom.
    pub library: Option<Library>,
    pub environment: Vec<(&'static str, &'static str)>,
    open: Value,
}

impl Setup {
    /// coreloom with these models: each a name, a file, and more fields of its config as RON.
    pub fn ours(name: &str, models: &[(&str, &Path, &str)]) -> Self {
        let entry = |(name, path, fields): &(_, &Path, _)| {
            format!("{name:?}: (path: {path:?}, {fields}),\n")
        };
        let models: String = models.iter().map(entry).collect();
        Self::from_config(name, &format!("Host(models: {{\n{models}}})"))
    }

    /// coreloom with a whole config.
    pub fn from_config(name: &str, ron: &str) -> Self {
        Self {
            name: name.into(),
            library: None,
            environment: Vec::new(),
            open: json!({"do": "open", "config": ron}),
        }
    }

    /// A peer with these named models.
    pub fn peer(name: &str, library: Library, models: &[(&str, Peer)]) -> Self {
        let models: Value = models
            .iter()
            .map(|(name, peer)| (*name, json!(peer)))
            .collect();
        Self {
            name: name.into(),
            library: Some(library),
            environment: Vec::new(),
            open: json!({"do": "open", "models": models}),
        }
    }
}

/// Starts engines. The runner is built when it is first needed.
pub struct Engines {
    python: Python,
    runner: OnceCell<PathBuf>,
    pub tensors: Tensors,
}

impl Engines {
    pub fn new() -> Result<Self> {
        let python = assets::peers()?;
        Ok(Self {
            tensors: Tensors::new(&python)?,
            runner: OnceCell::new(),
            python,
        })
    }

    /// An engine that is confined to `cpus` and has opened nothing yet.
    pub fn start(&self, setup: &Setup, cpus: &[usize]) -> Result<Engine> {
        let mut command = match setup.library {
            Some(_) => self.python.script("peer"),
            None => Command::new(self.runner()?),
        };
        command.args(setup.library.map(Library::module));
        command.envs(setup.environment.iter().copied());
        Ok(Engine {
            child: Child::start(&setup.name, command, cpus)?,
            setup: setup.clone(),
        })
    }

    /// An engine with its models open.
    pub fn open(&self, setup: &Setup, cpus: &[usize]) -> Result<Engine> {
        let mut engine = self.start(setup, cpus)?;
        engine.open()?;
        Ok(engine)
    }

    fn runner(&self) -> Result<&PathBuf> {
        if let Some(runner) = self.runner.get() {
            return Ok(runner);
        }
        let runner = process::build(&["--release", "--package", "xtask-runner"])?;
        Ok(self.runner.get_or_init(|| runner))
    }
}

pub struct Engine {
    pub setup: Setup,
    pub child: Child,
}

/// How long a timing goes on: for `least` requests and for `seconds`, after `untimed` requests.
#[derive(Clone, Copy)]
pub struct Effort {
    pub untimed: usize,
    pub least: usize,
    pub seconds: f64,
}

impl Effort {
    pub const ONE_REQUEST: Self = Self {
        untimed: 0,
        least: 1,
        seconds: 0.0,
    };
}

/// When the answers of a contest came, in seconds from its start.
#[derive(Deserialize)]
pub struct Contest {
    pub answers: Vec<f64>,
    pub batch_answers: Vec<f64>,
    /// What [`MODEL`] and [`BATCH`] had used by the last of `answers`, if the engine can tell.
    pub cpu_seconds: Option<[f64; 2]>,
}

impl Engine {
    /// Opens the models, and tells how many milliseconds that took.
    pub fn open(&mut self) -> Result<f64> {
        self.child.ask_for("ms", &self.setup.open)
    }

    /// Opens the models and runs [`MODEL`] once, and tells how many milliseconds both took.
    pub fn first_answer(&mut self, inputs: &Path) -> Result<f64> {
        Ok(self.open()? + self.time(MODEL, inputs, Effort::ONE_REQUEST)?[0][0])
    }

    /// Runs [`MODEL`] once, and writes its outputs.
    pub fn answer(&mut self, inputs: &Path, outputs: &Path) -> Result<()> {
        let request = json!({"do": "answer", "model": MODEL, "inputs": inputs, "outputs": outputs});
        self.child.ask(&request).map(drop)
    }

    /// Runs requests back to back, in as many lanes at once as the set-up is meant for, and
    /// gives each lane's times in milliseconds. The process is asleep again on return.
    pub fn time(&mut self, model: &str, inputs: &Path, effort: Effort) -> Result<Vec<Vec<f64>>> {
        let request = json!({
            "do": "time", "model": model, "inputs": inputs,
            "untimed": effort.untimed, "least": effort.least, "seconds": effort.seconds,
        });
        let lanes = self.child.ask_for("lanes", &request)?;
        self.child.wait_until_asleep()?;
        Ok(lanes)
    }

    /// Gives [`MODEL`] a request at each of the seconds `due`, while [`BATCH`] runs flat out if
    /// it has inputs. The process is asleep again on return.
    pub fn contest(&mut self, inputs: &Path, batch: Option<&Path>, due: &[f64]) -> Result<Contest> {
        let request = json!({"do": "contest", "inputs": inputs, "batch_inputs": batch, "due": due});
        let contest = serde_json::from_value(self.child.ask(&request)?)?;
        self.child.wait_until_asleep()?;
        Ok(contest)
    }
}

/// One CPU of each core that this process may use.
pub fn cores() -> Result<Vec<usize>> {
    let mut cpus = child::allowed_cpus()?;
    let mut seen = std::collections::HashSet::new();
    cpus.retain(|cpu| {
        let siblings = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        std::fs::read_to_string(siblings).map_or(true, |siblings| seen.insert(siblings))
    });
    Ok(cpus)
}
