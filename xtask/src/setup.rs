//! `cargo xtask setup`: makes the assets ahead of the tasks that need them.

use anyhow::Result;

use crate::assets::{self, REFERENCE_MODELS};

#[derive(clap::Args)]
pub struct Args {
    /// What to make [default: everything]
    parts: Vec<Part>,
}

#[derive(Clone, PartialEq, clap::ValueEnum)]
enum Part {
    Peers,
    Models,
    NodeCases,
}

pub fn run(args: Args) -> Result<()> {
    let wanted = |part| args.parts.is_empty() || args.parts.contains(&part);
    if wanted(Part::Peers) {
        println!("{}", assets::peers()?.site_packages()?.display());
    }
    if wanted(Part::Models) {
        for name in REFERENCE_MODELS {
            println!("{}", assets::model(name)?.display());
        }
    }
    if wanted(Part::NodeCases) {
        println!("{}", assets::node_cases()?.display());
    }
    Ok(())
}
