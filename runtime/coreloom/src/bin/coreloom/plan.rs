//! `coreloom plan`: who gets what and why. Runs nothing.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use coreloom::config::Environment;
use coreloom::{Config, Plan, Topology};

#[derive(clap::Args)]
pub struct Args {
    /// A RON file, or a bare .onnx path or hf:// name
    config: PathBuf,
    /// Plan for this machine, a RON file or a built-in name, and not for the present one
    #[arg(long, value_name = "MACHINE")]
    topology: Option<PathBuf>,
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// The machine, coloured by owner
    Svg,
    /// The models' partitions, for Graphviz
    Dot,
}

pub fn run(args: Args, out: &mut dyn Write) -> Result<()> {
    let config = Config::from_file(&args.config)?;
    let plan = match args.topology {
        Some(machine) => elsewhere(&config, &Topology::find(machine)?)?,
        None => here(&config, &Topology::live())?,
    };
    let text = match args.format {
        Format::Text => plan.to_string(),
        Format::Json => format!("{:#}\n", plan.to_json()),
        Format::Svg => plan.to_svg(),
        Format::Dot => plan.to_dot(),
    };
    Ok(out.write_all(text.as_bytes())?)
}

/// The plan for a machine that is not this one, whose adapters therefore do not count.
pub fn elsewhere(config: &Config, topology: &Topology) -> Result<Plan> {
    let (plugins, environment) = (coreloom::built_in_plugins(), Environment::from_process()?);
    Ok(Plan::new(config, &plugins, &environment, topology)?)
}

pub fn here(config: &Config, topology: &Topology) -> Result<Plan> {
    let (plugins, environment) = (coreloom::built_in_plugins(), Environment::from_process()?);
    Ok(Plan::with_local_adapters(
        config,
        &plugins,
        &environment,
        topology,
    )?)
}
