//! `cargo xtask conformance`: ONNX's own operator test cases, on each device.
//!
//! A case passes, or is refused at load with a reason. Anything else fails the task, and there is
//! no list of exceptions.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Deserialize;
use serde_json::json;
use tempfile::TempDir;

use crate::assets::{self, Python};
use crate::engines::child::{Child, allowed_cpus};
use crate::{gpu, process};

#[derive(clap::Args)]
pub struct Args {
    /// Only the cases whose names hold one of these
    filters: Vec<String>,
    /// The devices to run on [default: each choice in turn]
    #[arg(long, value_delimiter = ',')]
    device: Vec<Devices>,
    /// Also list the refused cases, with their reasons
    #[arg(long)]
    refusals: bool,
    /// In place of ONNX's cases, run our own, of the forms that those leave out
    #[arg(long)]
    forms: bool,
    /// Use a release build
    #[arg(long)]
    release: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Devices {
    Cpu,
    Interpreter,
    Onnxruntime,
    /// Left out if there is no adapter, unless CORELOOM_REQUIRE_GPU is set
    Gpu,
    /// cpu, then interpreter
    Default,
    /// cpu, then interpreter, then onnxruntime
    All,
}

impl Devices {
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Cpu => &["cpu"],
            Self::Interpreter => &["interpreter"],
            Self::Onnxruntime => &["onnxruntime"],
            Self::Gpu => &["gpu"],
            Self::Default => &["cpu", "interpreter"],
            Self::All => &["cpu", "interpreter", "onnxruntime"],
        }
    }

    fn has_onnxruntime(self) -> bool {
        self.names().contains(&"onnxruntime")
    }

    /// How many of all the cases must pass, so that refusing is no way out. There is slack only
    /// where the count depends on a driver or on ONNX Runtime.
    fn least_passes(self) -> usize {
        match self {
            Self::Cpu => 1335,
            Self::Interpreter => 1211,
            Self::Gpu => 650,
            Self::Default => 1525,
            Self::Onnxruntime | Self::All => 1535,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Passed,
    Refused,
    /// ONNX Runtime by itself gives the same wrong answer, or the same error.
    Inherited,
    Wrong,
    Failed,
    Crashed,
}

#[derive(Deserialize)]
struct Verdict {
    outcome: Outcome,
    detail: String,
}

pub fn run(args: Args) -> Result<()> {
    let forms = args.forms.then(write_forms).transpose()?;
    let cases = match &forms {
        Some(folder) => cases(folder.path(), &args.filters)?,
        None => cases(&assets::node_cases()?, &args.filters)?,
    };
    let is_whole = args.filters.is_empty() && !args.forms;
    let profile = if args.release { "release" } else { "dev" };
    let suite = Suite {
        program: process::build(&["--profile", profile, "--package", "xtask-cases"])?,
        python: assets::peers()?,
        library: assets::onnxruntime_library()?,
    };
    let mut faults = Vec::new();
    let is_wanted = |it: &&Devices| args.device.is_empty() || args.device.contains(it);
    for &devices in Devices::value_variants().iter().filter(is_wanted) {
        let verdicts = suite.run(devices, &cases)?;
        if let Some(verdict) = verdicts
            .values()
            .find(|it| it.detail.contains(gpu::NO_ADAPTER))
        {
            println!("gpu: {}", gpu::leave_out(&verdict.detail)?);
            continue;
        }
        let label = devices.names().join(" + ");
        let counts = report(&label, &verdicts, args.refusals);
        let bad: usize = counts.range(Outcome::Wrong..).map(|(_, count)| count).sum();
        if bad > 0 {
            faults.push(format!("{bad} cases fail on {label}"));
        }
        let least = devices.least_passes();
        if is_whole && counts.get(&Outcome::Passed) < Some(&least) {
            faults.push(format!("fewer than {least} cases pass on {label}"));
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    Ok(())
}

fn write_forms() -> Result<TempDir> {
    let folder = TempDir::new()?;
    process::run(assets::peers()?.script("operator_forms").arg(folder.path()))?;
    Ok(folder)
}

fn cases(folder: &Path, filters: &[String]) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?;
    let mut cases = entries
        .map(|it| Ok(it?.path()))
        .collect::<Result<Vec<_>>>()?;
    cases.retain(|case| filters.is_empty() || filters.iter().any(|it| name(case).contains(it)));
    ensure!(!cases.is_empty(), "no case has such a name");
    Ok(cases)
}

fn name(case: &Path) -> String {
    case.file_name().unwrap_or_default().display().to_string()
}

/// Prints what is worth a look, and counts the outcomes.
fn report(
    label: &str,
    verdicts: &BTreeMap<String, Verdict>,
    refusals: bool,
) -> BTreeMap<Outcome, usize> {
    let word = |outcome: Outcome| format!("{outcome:?}").to_lowercase();
    let mut counts = BTreeMap::new();
    for (case, Verdict { outcome, detail }) in verdicts {
        *counts.entry(*outcome).or_default() += 1;
        if *outcome > Outcome::Refused || (refusals && *outcome == Outcome::Refused) {
            // An excerpt of the config follows the message.
            let lines = detail.lines().map(str::trim);
            let reasons = lines.take_while(|it| !it.starts_with("-->"));
            let reasons: Vec<_> = reasons.filter(|it| !it.starts_with("remedy")).collect();
            println!("  {:9} {case}: {}", word(*outcome), reasons.join(" "));
        }
    }
    let tally = counts
        .iter()
        .map(|(&it, count)| format!("{count} {}", word(it)));
    let tally: Vec<_> = tally.collect();
    println!("{label}: of {} cases, {}", verdicts.len(), tally.join(", "));
    counts
}

struct Suite {
    program: PathBuf,
    python: Python,
    library: PathBuf,
}

impl Suite {
    /// Shares the cases among a process for each CPU.
    fn run(&self, devices: Devices, cases: &[PathBuf]) -> Result<BTreeMap<String, Verdict>> {
        let shares = cases.chunks(cases.len().div_ceil(allowed_cpus()?.len().min(8)));
        thread::scope(|scope| {
            let start = |share| scope.spawn(move || self.run_share(devices, share));
            let mut verdicts = BTreeMap::new();
            for worker in shares.map(start).collect::<Vec<_>>() {
                verdicts.extend(worker.join().expect("no panic")?);
            }
            Ok(verdicts)
        })
    }

    fn run_share(&self, devices: Devices, cases: &[PathBuf]) -> Result<Vec<(String, Verdict)>> {
        let (scratch, mut worker) = (TempDir::new()?, self.worker()?);
        let config = scratch.path().join("host.ron");
        let mut peer = None;
        let mut verdicts = Vec::new();
        for case in cases {
            fs::write(&config, self.config(devices, case))?;
            let mut judge = |expected: PathBuf| -> Result<Verdict> {
                let inputs = case.join("inputs.npz");
                let request = json!({"config": config, "inputs": inputs, "expected": expected});
                worker
                    .ask(&request)
                    .and_then(|it| Ok(serde_json::from_value(it)?))
                    .or_else(|error| {
                        worker = self.worker()?;
                        let (outcome, detail) = (Outcome::Crashed, format!("{error:#}"));
                        Ok(Verdict { outcome, detail })
                    })
            };
            let mut verdict = judge(case.join("outputs.npz"))?;
            if devices.has_onnxruntime()
                && matches!(verdict.outcome, Outcome::Wrong | Outcome::Failed)
            {
                let peer = match &mut peer {
                    Some(peer) => peer,
                    None => peer.insert(self.peer()?),
                };
                let theirs = scratch.path().join("theirs.npz");
                let request = json!({"do": "answer", "case": case, "file": theirs});
                let is_same = match peer.ask_for::<Option<String>>("failure", &request)? {
                    Some(failure) => verdict.detail.contains(&failure),
                    None => judge(theirs)?.outcome == Outcome::Passed,
                };
                if is_same {
                    verdict.outcome = Outcome::Inherited;
                }
            }
            verdicts.push((name(case), verdict));
        }
        Ok(verdicts)
    }

    fn config(&self, devices: Devices, case: &Path) -> String {
        let device = match devices {
            _ if devices.has_onnxruntime() => format!(
                r#""onnxruntime": (driver: OnnxRuntime(library: {:?}))"#,
                self.library
            ),
            Devices::Gpu => gpu::DEVICE.to_owned(),
            _ => String::new(),
        };
        let (path, names) = (case.join("model.onnx"), devices.names());
        let model = format!(r#""model": (path: {path:?}, run_on: Partition({names:?}))"#);
        format!("Host(devices: {{{device}}}, models: {{{model}}})")
    }

    fn worker(&self) -> Result<Child> {
        let mut command = Command::new(&self.program);
        command.env("CORELOOM_PLUGIN_PATH", self.program.with_file_name("deps"));
        command.env("ORT_DISABLE_TELEMETRY", "1");
        Child::start("the process", command, &allowed_cpus()?)
    }

    fn peer(&self) -> Result<Child> {
        let script = self.python.script("node_case_peer");
        Child::start("ONNX Runtime", script, &allowed_cpus()?)
    }
}
