//! Throughput beside another process, and under a quota.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::rounds::{alternate, median, ratios};
use crate::{assets, engines, process};

/// Of what the CPU time at hand could give.
const LEAST_SHARE: f64 = 0.8;
const ROUNDS: usize = 5;
const PERIOD_US: f64 = 100_000.0;
/// Long steps, and short ones, whose hand-overs suffer most from a worker that is descheduled.
const ROWS: [(&str, &str); 2] = [
    ("resnet50", "image=1x3x224x224"),
    ("minilm", "input_ids=1x16"),
];

pub fn neighbours() -> Result<()> {
    let program = process::release_command()?;
    println!("\nTwo processes on the same CPUs: their requests a second over one's");
    let mut least = f64::MAX;
    for row in ROWS {
        let rates = alternate(2, ROUNDS, |others, _| {
            let run = || per_second(Command::new(&program), row);
            thread::scope(|scope| {
                let runs = Vec::from_iter((0..=others).map(|_| scope.spawn(run)));
                (runs.into_iter().map(|run| run.join().expect("no panic"))).sum()
            })
        })?;
        let share = median(&ratios(&rates[1], &rates[0]));
        println!("{:12}{share:6.2}", row.0);
        least = least.min(share);
    }
    ensure!(least >= LEAST_SHARE, "two processes kept only {least:.2}");
    Ok(())
}

pub fn quota(parent: &Path) -> Result<()> {
    let (program, group) = (process::release_command()?, Cgroup::new(parent)?);
    let cores = engines::cores()?;
    println!("\nUnder a quota: requests a second, over one core's times the CPUs that it may use");
    let mut least = f64::MAX;
    for cpus in [0.5, 1.0, cores.len() as f64 - 0.5] {
        group.limit(cpus)?;
        // A host runs whole threads, and at least one.
        let usable = if cpus < 1.0 { cpus } else { cpus.floor() };
        for row in ROWS {
            let rates = alternate(2, ROUNDS, |turn, _| {
                let mut one_core = Command::new(&program);
                one_core.env("CORELOOM_CPUS", cores[0].to_string());
                per_second(
                    if turn == 0 {
                        one_core
                    } else {
                        group.command(&program)
                    },
                    row,
                )
            })?;
            let share = median(&ratios(&rates[1], &rates[0])) / usable;
            println!("{cpus:4} CPUs  {:12}{share:6.2}", row.0);
            least = least.min(share);
        }
    }
    ensure!(least >= LEAST_SHARE, "a quota left only {least:.2}");
    Ok(())
}

fn per_second(mut coreloom: Command, (model, shape): (&str, &str)) -> Result<f64> {
    coreloom.arg("bench").arg(assets::model(model)?);
    coreloom.args(["--shape", shape, "--seconds", "2", "--format", "json"]);
    let report: Value = serde_json::from_str(&process::output(&mut coreloom)?)?;
    let rate = report["models"]["model"]["per_second"].as_f64();
    rate.context("the report has no rate")
}

/// A cgroup of our own, which is removed when this is dropped.
struct Cgroup(PathBuf);

impl Cgroup {
    fn new(parent: &Path) -> Result<Self> {
        let path = parent.join(format!("coreloom-soak-{}", std::process::id()));
        fs::create_dir(&path).with_context(|| format!("cannot make {}", path.display()))?;
        Ok(Self(path))
    }

    fn limit(&self, cpus: f64) -> Result<()> {
        let write = |name: &str, text: String| {
            fs::write(self.0.join(name), text).with_context(|| format!("cannot write {name}"))
        };
        let quota = cpus * PERIOD_US;
        if self.0.join("cpu.max").exists() {
            return write("cpu.max", format!("{quota} {PERIOD_US}"));
        }
        write("cpu.cfs_period_us", PERIOD_US.to_string())?;
        write("cpu.cfs_quota_us", quota.to_string())
    }

    /// `program`, started inside it.
    fn command(&self, program: &Path) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"echo $$ > "$0" && exec "$@""#]);
        shell.arg(self.0.join("cgroup.procs")).arg(program);
        shell
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        _ = fs::remove_dir(&self.0);
    }
}
