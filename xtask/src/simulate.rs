//! `cargo xtask simulate`: `coreloom simulate`, from a release build.

use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;

use crate::process;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// The arguments of `coreloom simulate`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    let mut command = Command::new(process::release_command()?);
    let status = command.arg("simulate").args(args.arguments).status()?;
    // The command has said what went wrong, and its status tells a failure from a usage error.
    std::process::exit(status.code().unwrap_or(1))
}
