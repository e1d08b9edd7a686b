//! coreloom as one of xtask's engines: the twin of `xtask/python/peer.py`, through the public
//! library alone. It answers one line of JSON with another; `xtask/src/engines` explains them.

#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coreloom::npy::{self, Arrays};
use coreloom::{Host, Model};
use coreloom_host::report::milliseconds;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "lowercase")]
enum Request {
    Open {
        config: String,
    },
    Answer {
        model: String,
        inputs: PathBuf,
        outputs: PathBuf,
    },
    Time {
        model: String,
        inputs: PathBuf,
        #[serde(flatten)]
        effort: Effort,
    },
    Contest {
        inputs: PathBuf,
        batch_inputs: Option<PathBuf>,
        due: Vec<f64>,
    },
}

#[derive(Deserialize)]
struct Effort {
    untimed: usize,
    least: usize,
    seconds: f64,
}

fn main() -> Result<()> {
    let (mut runner, mut out) = (Runner::default(), io::stdout());
    writeln!(out, "{{}}")?;
    for line in io::stdin().lines() {
        let answer = runner.answer(serde_json::from_str(&line?)?);
        let answer = answer.unwrap_or_else(|error| json!({"error": format!("{error:#}")}));
        writeln!(out, "{answer}")?;
    }
    Ok(())
}

#[derive(Default)]
struct Runner {
    host: Option<Host>,
}

impl Runner {
    fn answer(&mut self, request: Request) -> Result<Value> {
        match request {
            Request::Open { config } => {
                let start = Instant::now();
                self.host = Some(Host::new(config.parse()?)?);
                Ok(json!({"ms": milliseconds(start.elapsed())}))
            }
            Request::Answer {
                model,
                inputs,
                outputs,
            } => {
                let (model, inputs) = self.job(&model, &inputs)?;
                npy::write_npz(outputs, model.run(&inputs)?.iter())?;
                Ok(json!({}))
            }
            Request::Time {
                model,
                inputs,
                effort,
            } => time(&self.job(&model, &inputs)?, &effort),
            Request::Contest {
                inputs,
                batch_inputs,
                due,
            } => {
                let batch = batch_inputs.map(|inputs| self.job("batch", &inputs));
                contest(&self.job("model", &inputs)?, batch.transpose()?, &due)
            }
        }
    }

    fn job(&self, model: &str, inputs: &Path) -> Result<Job> {
        let host = self.host.as_ref().context("nothing is open")?;
        Ok((host.model(model)?, npy::read_npz(inputs)?))
    }
}

type Job = (Model, Arrays);

fn time((model, inputs): &Job, effort: &Effort) -> Result<Value> {
    let repeat = || -> Result<Vec<f64>> {
        for _ in 0..effort.untimed {
            model.run(inputs)?;
        }
        let (mut times, start) = (Vec::new(), Instant::now());
        while times.len() < effort.least || start.elapsed().as_secs_f64() < effort.seconds {
            let start = Instant::now();
            model.run(inputs)?;
            times.push(milliseconds(start.elapsed()));
        }
        Ok(times)
    };
    let count = model.properties()?.optimal_requests;
    let lanes: Result<Vec<_>> = thread::scope(|scope| {
        let others: Vec<_> = (1..count).map(|_| scope.spawn(repeat)).collect();
        let others = others.into_iter().map(|it| it.join().expect("no panic"));
        std::iter::once(repeat()).chain(others).collect()
    });
    Ok(json!({"lanes": lanes?}))
}

fn contest(urgent: &Job, batch: Option<Job>, due: &[f64]) -> Result<Value> {
    let cpu_seconds = || -> Result<[f64; 2]> {
        let of = |(model, _): &Job| anyhow::Ok(model.statistics()?.cpu_time.as_secs_f64());
        Ok([of(urgent)?, batch.as_ref().map_or(Ok(0.0), of)?])
    };
    let (before, stop, start) = (cpu_seconds()?, AtomicBool::new(false), Instant::now());
    let answer = |(model, inputs): &Job| {
        model.run(inputs)?;
        anyhow::Ok(start.elapsed().as_secs_f64())
    };
    let flat_out = |job| {
        let answers = std::iter::from_fn(|| (!stop.load(Relaxed)).then(|| answer(job)));
        answers.collect::<Result<Vec<_>>>()
    };
    let on_time = |&due: &f64| {
        thread::sleep(Duration::from_secs_f64(due).saturating_sub(start.elapsed()));
        answer(urgent)
    };
    thread::scope(|scope| {
        let batch = batch.as_ref().map(|job| scope.spawn(move || flat_out(job)));
        let answers: Result<Vec<_>> = due.iter().map(on_time).collect();
        let after = cpu_seconds();
        stop.store(true, Relaxed);
        let after = after?;
        let used = [after[0] - before[0], after[1] - before[1]];
        let batch = batch.map_or(Ok(Vec::new()), |it| it.join().expect("no panic"));
        Ok(json!({"answers": answers?, "batch_answers": batch?, "cpu_seconds": used}))
    })
}
