//! Development tasks: `cargo xtask --help` lists them.

use clap::Parser;

/// Development tasks for coreloom.
#[derive(Parser)]
enum Task {}

fn main() -> anyhow::Result<()> {
    match Task::try_parse()? {}
}
