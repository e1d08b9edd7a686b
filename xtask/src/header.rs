//! `cargo xtask header`: regenerates the C header of the plugin ABI, or checks that it is current.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::process;

const HEADER: &str = "runtime/abi/include/coreloom.h";

#[derive(clap::Args)]
pub struct Args {
    /// Fail if the committed header is stale, and change nothing
    #[arg(long)]
    check: bool,
}

pub fn run(args: Args) -> Result<()> {
    // The generator is a program of its own, so that other tasks need not build cbindgen.
    let mut generate = process::cargo();
    generate.args([
        "run",
        "--quiet",
        "--package=xtask",
        "--features=header",
        "--bin=header",
    ]);
    let header = process::output(&mut generate)?;
    let path = process::repository().join(HEADER);
    if !args.check {
        return fs::write(path, header).with_context(|| format!("cannot write {HEADER}"));
    }
    let is_current = fs::read_to_string(path).is_ok_and(|committed| committed == header);
    ensure!(is_current, "{HEADER} is stale; run `cargo xtask header`");
    Ok(())
}
