//! `cargo xtask soak`: a long run under faults, and runs on a machine that is not all ours.

mod crowded;

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::{assets, process};

#[derive(clap::Args)]
pub struct Args {
    /// What to run
    #[arg(default_values = ["endurance", "neighbours"])]
    parts: Vec<Part>,
    /// How long the endurance run takes
    #[arg(long, default_value_t = 20.0)]
    minutes: f64,
    /// Draws its requests and configs
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// For `quota`: a cgroup with the cpu controller, in which one may be made and removed
    #[arg(long, value_name = "DIR", required_if_eq("parts", "quota"))]
    cgroup: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// Mixed models under random shapes, cancellations, reloads and device faults
    Endurance,
    /// Two processes on the same CPUs, against one
    Neighbours,
    /// A process under a CPU quota, against one core
    Quota,
}

pub fn run(args: Args) -> Result<()> {
    args.parts.iter().try_for_each(|part| match part {
        Part::Endurance => endurance(&args),
        Part::Neighbours => crowded::neighbours(),
        Part::Quota => crowded::quota(args.cgroup.as_ref().expect("clap requires it")),
    })
}

fn endurance(args: &Args) -> Result<()> {
    let mut soak = Command::new(process::build(&["--release", "--package", "xtask-soak"])?);
    soak.args([(args.minutes * 60.0).to_string(), args.seed.to_string()]);
    process::run(soak.args([assets::model("minilm")?, assets::model("mobilenetv3")?]))
}
