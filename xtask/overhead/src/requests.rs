//! What the host itself costs: a request, an idle second, and a loaded model.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use coreloom::config::ModelConfig;
use coreloom::{Config, DType, Host, Tensor};
use coreloom_graph::{GraphBuilder, dims};

use crate::{Figures, microseconds};

const MODELS: usize = 1000;
const IDLE: Duration = Duration::from_secs(5);

pub fn measure() -> Result<Figures> {
    let folder = tempfile::tempdir()?;
    let mut figures = Figures::new();
    let mut note = |name: &str, value| figures.push((name.to_owned(), value));
    let x = Tensor::new([1, 8], vec![1f32; 8])?;

    let host = Host::new(Config::new().with_model("0", tiny(folder.path(), 0)?))?;
    let model = host.model("0")?;
    note(
        "run",
        microseconds(|| drop(model.run([("x", &x)]).unwrap())),
    );
    let submit = || model.submit([("x", &x)]).unwrap().wait().unwrap();
    note("submit", microseconds(|| drop(submit())));
    note("idle", idle_percent()?);

    let (threads, start) = (thread_times()?.len(), Instant::now());
    let mut config = host.plan().config.clone();
    for index in 1..MODELS {
        config = config.with_model(index.to_string(), tiny(folder.path(), index)?);
    }
    host.reload(config)?;
    note("load", start.elapsed().as_secs_f64());
    for model in host.models() {
        model.run([("x", &x)])?;
    }
    note("idle with many", idle_percent()?);
    note("threads", thread_times()?.len() as f64 - threads as f64);
    Ok(figures)
}

/// A model of one node, with a weight of its own.
fn tiny(folder: &Path, index: usize) -> Result<ModelConfig> {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims!["batch", 8]);
    let weight = graph.scalar(index as f32 + 0.5);
    let y = graph.op("Add", &[x, weight]);
    graph.output("y", y);
    let path = folder.join(format!("{index}.onnx"));
    graph.save(&path)?;
    Ok(ModelConfig::new(path))
}

/// The share of one core that the process uses while nothing is asked of it.
fn idle_percent() -> Result<f64> {
    let used = || anyhow::Ok(thread_times()?.into_iter().sum::<Duration>());
    thread::sleep(Duration::from_millis(10));
    let before = used()?;
    thread::sleep(IDLE);
    Ok(100.0 * used()?.saturating_sub(before).div_duration_f64(IDLE))
}

/// The CPU time of each of the host's threads.
fn thread_times() -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    for thread in fs::read_dir("/proc/self/task")? {
        let thread = thread?;
        if thread.file_name() != *std::process::id().to_string() {
            let text = fs::read_to_string(thread.path().join("schedstat"))?;
            let nanos = text.split(' ').next().context("schedstat is empty")?;
            times.push(Duration::from_nanos(nanos.parse()?));
        }
    }
    Ok(times)
}
