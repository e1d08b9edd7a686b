//! `coreloom properties`: loads a config, and shows what each model then is.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use coreloom::config::{ModelConfig, RunOn};
use coreloom::report::Table;
use coreloom::{Host, Properties};
use serde_json::{Map, Value, json};

#[derive(clap::Args)]
pub struct Args {
    /// A RON file, or a bare .onnx path or hf:// name
    config: PathBuf,
    /// First wait, for at most so long, until each model under Auto is on its best device
    #[arg(long, value_name = "SECONDS")]
    wait: Option<u32>,
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn run(args: Args, out: &mut dyn Write) -> Result<()> {
    let host = Host::from_file(&args.config)?;
    let (start, mut models) = (Instant::now(), Map::new());
    for model in host.models() {
        let name = model.name();
        if let Some(seconds) = args.wait {
            let left = Duration::from_secs(seconds.into()).saturating_sub(start.elapsed());
            let is_ready = model.wait_until_ready(left)?;
            ensure!(
                is_ready,
                "the device of {name:?} is not ready after {seconds} s"
            );
        }
        models.insert(name.to_owned(), describe(&model.properties()?));
    }
    match args.format {
        Format::Text => write!(out, "{}", table(&models))?,
        Format::Json => writeln!(out, "{:#}", json!({"models": models}))?,
    }
    Ok(())
}

fn describe(properties: &Properties) -> Value {
    let ends = |values: &[coreloom::Value]| {
        let pairs = values
            .iter()
            .map(|it| (it.name.clone(), json!(it.to_string())));
        pairs.collect::<Map<_, _>>()
    };
    let passed_over = properties.passed_over.iter();
    let passed_over = passed_over.map(|(device, why)| (device.clone(), json!(why)));
    let mut entry = settings(&properties.config);
    entry["inputs"] = ends(&properties.inputs).into();
    entry["outputs"] = ends(&properties.outputs).into();
    entry["device_priorities"] = json!(properties.device_priorities);
    entry["execution_devices"] = json!(properties.execution_devices);
    entry["passed_over"] = passed_over.collect::<Map<_, _>>().into();
    entry["optimal_requests"] = json!(properties.optimal_requests);
    entry["load_ms"] = json!(ms(properties.load_time));
    entry
}

/// The config in force, but for what `plan` shows.
fn settings(config: &ModelConfig) -> Value {
    let is_auto = matches!(config.run_on, Some(RunOn::Auto(_)));
    let auto = is_auto
        .then(|| config.auto.unwrap_or_default())
        .map(|auto| {
            json!({
                "start_on_cpu": auto.start_on_cpu,
                "check": auto.check,
                "tolerance": auto.tolerance,
                "retry": auto.retry,
                "stuck_ms": ms(auto.stuck),
                "try_again_ms": ms(auto.try_again),
            })
        });
    json!({
        "path": config.path.to_string_lossy(),
        "hint": config.hint,
        "priority": config.priority,
        "streams": config.streams,
        "requests": config.requests,
        "deadline_ms": config.deadline.map(ms),
        "batch": config.batch.map(|it| json!({"max": it.max, "wait_ms": ms(it.wait)})),
        "queue": {
            "max": config.queue.max,
            "when_full": format!("{:?}", config.queue.when_full),
            "when_late": format!("{:?}", config.queue.when_late),
        },
        "auto": auto,
    })
}

fn ms(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

fn table(models: &Map<String, Value>) -> Table {
    let mut table = Table::new(&["model", "property", "value"]);
    for (name, entry) in models {
        let properties = entry.as_object().into_iter().flatten();
        for (property, value) in properties.filter(|(_, value)| !value.is_null()) {
            table.row(&[name, property, value]);
        }
    }
    table
}
