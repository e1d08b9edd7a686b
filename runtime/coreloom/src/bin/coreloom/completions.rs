//! `coreloom completions`: a script that lets a shell complete the subcommands and their options.

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn run(args: Args, out: &mut dyn Write) -> Result<()> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    let mut command = crate::Command::command();
    clap_complete::generate(args.shell, &mut command, "coreloom", &mut script);
    Ok(out.write_all(&script)?)
}
