//! `cargo xtask predictions`: holds `simulate` against `bench`, on this machine.
//!
//! A machine's speed drifts, so every measurement lies between two calibrations, and its
//! prediction is the mean of theirs. A calibration is `topology --measure`, which runs no model.

mod cases;
mod ranking;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::process;
use crate::rounds::{median, ratios};
use cases::{Case, WATCHED};

/// How far a prediction may be from the measurement, as a share of that.
const TOLERANCE: f64 = 0.25;

#[derive(clap::Args)]
pub struct Args {
    /// What to check [default: everything]
    parts: Vec<Part>,
    /// Only the cases whose names hold this
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Each reference model's p50, on one core and on all
    Latency,
    /// The order of several configs of one model
    Ranking,
    /// How long a simulated minute takes
    Speed,
}

/// A case's p50 in each round, in milliseconds.
pub struct Outcome {
    name: String,
    measured: Vec<f64>,
    predicted: Vec<f64>,
}

impl Outcome {
    /// Above 0 where the prediction is the slower.
    fn error(&self) -> f64 {
        median(&ratios(&self.predicted, &self.measured)) - 1.0
    }
}

pub fn run(args: Args) -> Result<()> {
    let lab = Lab {
        program: process::release_command()?,
        folder: tempfile::tempdir()?,
        args: &args,
    };
    let wanted = |part| args.parts.is_empty() || args.parts.contains(&part);
    let mut faults = Vec::new();
    if wanted(Part::Latency) {
        for outcome in lab.compare(cases::latency()?)? {
            if outcome.error().abs() > TOLERANCE {
                let percent = 100.0 * outcome.error();
                faults.push(format!("{} is off by {percent:+.0}%", outcome.name));
            }
        }
    }
    if wanted(Part::Ranking) {
        let (apart, swapped) = ranking::check(&lab.compare(cases::ranking()?)?);
        let right = apart - swapped.len();
        println!("{right} of the {apart} pairs that measure clearly apart are in the same order");
        faults.extend(swapped);
    }
    if wanted(Part::Speed) {
        lab.time_a_minute()?;
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n       "));
    Ok(())
}

struct Lab<'a> {
    program: PathBuf,
    folder: TempDir,
    args: &'a Args,
}

impl Lab<'_> {
    /// Measures and predicts every case once a round, and prints the table.
    fn compare(&self, mut cases: Vec<Case>) -> Result<Vec<Outcome>> {
        cases.retain(|case| case.name.contains(&self.args.only));
        ensure!(!cases.is_empty(), "no case has such a name");
        let outcome = |case: &Case| Outcome {
            name: case.name.clone(),
            measured: Vec::new(),
            predicted: Vec::new(),
        };
        let mut outcomes: Vec<Outcome> = cases.iter().map(outcome).collect();
        self.calibrate()?;
        for round in 1..=self.args.rounds {
            eprintln!("round {round} of {}", self.args.rounds);
            for (case, outcome) in cases.iter().zip(&mut outcomes) {
                let config = format!("Host(models: {{{}}})", case.models);
                fs::write(self.folder.path().join("host.ron"), config)?;
                let predict = || self.p50("simulate", case, &["--topology", "machine.ron"]);
                let before = predict()?;
                outcome.measured.push(self.p50("bench", case, &[])?);
                self.calibrate()?;
                outcome.predicted.push((before + predict()?) / 2.0);
            }
        }
        println!("\n{:44}  measured  predicted  error", "p50 in milliseconds");
        for outcome in &outcomes {
            let (measured, predicted) = (median(&outcome.measured), median(&outcome.predicted));
            let (name, percent) = (&outcome.name, 100.0 * outcome.error());
            println!("{name:44}{measured:10.2}{predicted:11.2}{percent:+6.0}%");
        }
        Ok(outcomes)
    }

    fn calibrate(&self) -> Result<()> {
        let machine = self.coreloom(&["topology", "--measure", "--format", "ron"])?;
        Ok(fs::write(self.folder.path().join("machine.ron"), machine)?)
    }

    fn p50(&self, subcommand: &str, case: &Case, more: &[&str]) -> Result<f64> {
        let seconds = case.seconds.to_string();
        let common = [
            subcommand,
            "host.ron",
            "--seconds",
            &seconds,
            "--format",
            "json",
        ];
        let report: Value = serde_json::from_str(&self.coreloom(&[&common, more].concat())?)?;
        let p50 = report["models"][WATCHED]["p50_ms"].as_f64();
        p50.with_context(|| format!("{subcommand} answered no request of {}", case.name))
    }

    fn time_a_minute(&self) -> Result<()> {
        println!();
        for case in cases::speed()? {
            let config = format!("Host(models: {{{}}})", case.models);
            fs::write(self.folder.path().join("host.ron"), config)?;
            let start = Instant::now();
            self.p50("simulate", &case, &["--topology", "meteor-lake-h"])?;
            let seconds = start.elapsed().as_secs_f64();
            println!("a minute of {} on 22 CPUs takes {seconds:.1} s", case.name);
        }
        Ok(())
    }

    fn coreloom(&self, args: &[&str]) -> Result<String> {
        let mut command = Command::new(&self.program);
        process::output(command.current_dir(self.folder.path()).args(args))
    }
}
