//! `coreloom simulate`: `bench` against a virtual clock, on any machine.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coreloom::{Config, Detail, Host, Model, Plan, Topology};
use coreloom_simulator::{Prediction, Settings, comparison, simulate};

use crate::Format;
use crate::bench::parse_seconds;
use crate::plan::{elsewhere, here};
use crate::topology::{machine_help, measured};

#[derive(clap::Args)]
pub struct Args {
    /// A RON file, or a bare .onnx path or hf:// name
    config: PathBuf,
    /// A RON file or a built-in name; give several to compare them. This machine if left out
    #[arg(long, value_name = "MACHINE", value_delimiter = ',')]
    #[arg(long_help = machine_help("Give several to compare them. This machine if left out"))]
    topology: Vec<PathBuf>,
    /// Measure this machine and the models' engines first, which makes runs differ
    #[arg(long, conflicts_with = "topology")]
    measure: bool,
    /// For how long requests are sent
    #[arg(long, value_name = "N", default_value = "5", value_parser = parse_seconds)]
    seconds: Duration,
    /// Decides when requests arrive, and which samples they are; `bench` uses 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// Also show where a request's time goes, by operator and by step
    #[arg(long)]
    profile: bool,
    /// Write a timeline of each CPU and of the requests, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

pub fn run(args: Args, out: &mut dyn Write) -> Result<()> {
    let config = Config::from_file(&args.config)?;
    ensure!(!config.models.is_empty(), "the config has no model");
    let mut settings = Settings::default();
    (settings.duration, settings.seed, settings.profile) = (args.seconds, args.seed, args.profile);
    let plan = match &args.topology[..] {
        [] if args.measure => here(&config, &measured()?)?,
        [] => here(&config, &Topology::live())?,
        [machine] => elsewhere(&config, &Topology::find(machine)?)?,
        _ => return compare(&args, &config, &settings, out),
    };
    if args.measure {
        settings.engine_times = time_engines(&plan)?;
    }
    let create = |path: &PathBuf| {
        File::create(path).with_context(|| format!("cannot write {}", path.display()))
    };
    let mut trace = args
        .trace
        .as_ref()
        .map(create)
        .transpose()?
        .map(BufWriter::new);
    let prediction = predict(
        &plan,
        &settings,
        trace.as_mut().map(|file| file as &mut dyn Write),
    )?;
    let text = match args.format {
        Format::Text => prediction.to_string(),
        Format::Json => serde_json::to_string_pretty(&prediction)? + "\n",
    };
    Ok(out.write_all(text.as_bytes())?)
}

/// A machine on which the config fails is an error, but does not hide the others.
fn compare(args: &Args, config: &Config, settings: &Settings, out: &mut dyn Write) -> Result<()> {
    ensure!(
        args.trace.is_none() && !args.profile,
        "--trace and --profile take one --topology"
    );
    let topologies = args.topology.iter().map(Topology::find);
    let (mut predictions, mut failures) = (Vec::new(), Vec::new());
    for (machine, mut topology) in args
        .topology
        .iter()
        .zip(topologies.collect::<Result<Vec<_>, _>>()?)
    {
        topology.name = machine.display().to_string();
        match elsewhere(config, &topology).and_then(|plan| predict(&plan, settings, None)) {
            Ok(prediction) => predictions.push(prediction),
            Err(error) => failures.push(format!("on {}: {error:#}", topology.name)),
        }
    }
    match args.format {
        Format::Text => write!(
            out,
            "predictions of {:?}\n\n{}",
            args.seconds,
            comparison(&predictions)
        )?,
        Format::Json => writeln!(out, "{:#}", serde_json::json!({"machines": predictions}))?,
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn predict(plan: &Plan, settings: &Settings, trace: Option<&mut dyn Write>) -> Result<Prediction> {
    let prediction = simulate(plan, settings, trace)?;
    prediction
        .warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    Ok(prediction)
}

/// Loads the config, if it has a model on an engine, and times each of those alone.
fn time_engines(plan: &Plan) -> Result<BTreeMap<String, BTreeMap<String, Duration>>> {
    let mut models = plan.models.clone();
    models.retain(|_, model| {
        model
            .partitions
            .iter()
            .any(|part| part.device().is_engine())
    });
    if models.is_empty() {
        return Ok(BTreeMap::new());
    }
    let host = Host::new(plan.config.clone())?;
    let time = |name: String| {
        let times = time_engines_of(&host.model(&name)?);
        Ok((
            name.clone(),
            times.with_context(|| format!("cannot measure the model {name:?}"))?,
        ))
    };
    models.into_keys().map(time).collect()
}

/// The time that each engine spends on the model's first sample.
fn time_engines_of(model: &Model) -> Result<BTreeMap<String, Duration>> {
    const TIMED: usize = 5;
    model.wait_until_ready(Duration::MAX)?;
    let samples = model.sample_inputs()?;
    model.run(&samples[0])?;
    model.record(Detail::Profile);
    (0..TIMED).try_for_each(|_| model.run(&samples[0]).map(drop))?;
    let steps = model.take_recording().profile.into_iter();
    let engines = steps.filter_map(|step| {
        let device = step.label.strip_prefix("(engine) ")?;
        Some((device.to_owned(), Duration::from_secs_f64(step.ms / 1e3)))
    });
    Ok(engines.collect())
}
