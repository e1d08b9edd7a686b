//! `cargo xtask test-python`: builds the Python package's wheel, and tests that.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::assets::{self, Python};
use crate::process::{self, repository};

const MATURIN: &str = "maturin==1.17.0";
pub const PYTEST: &str = "pytest==9.2.0";

#[derive(clap::Args)]
pub struct Args {
    /// Passed on to pytest, such as `-k fork`
    #[arg(allow_hyphen_values = true)]
    pytest: Vec<String>,
}

pub fn test(args: Args) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let python = installed("dev", folder.path())?;
    python.install(&[assets::PEERS, &[PYTEST]].concat(), &["--no-compile"])?;
    let mut pytest = python.program("pytest");
    pytest.current_dir(package());
    process::run(pytest.args(["-p", "no:cacheprovider"]).args(args.pytest))
}

/// A new environment in `folder`, with only the wheel of this Cargo profile and what that needs.
pub fn installed(profile: &str, folder: &Path) -> Result<Python> {
    let wheel = build(profile, &folder.join("wheels"))?;
    let python = Python::venv(folder.join("venv"))?;
    let install = ["install", "--quiet", "--no-compile"];
    process::run(python.program("pip").args(install).arg(wheel))?;
    Ok(python)
}

fn package() -> PathBuf {
    repository().join("runtime/python")
}

fn build(profile: &str, folder: &Path) -> Result<PathBuf> {
    let tools = assets::peers()?;
    tools.install(&[MATURIN], &[])?;
    let mut maturin = tools.program("maturin");
    process::hide_xtask(&mut maturin).current_dir(package());
    process::run(
        maturin
            .args(["build", "--profile", profile, "--out"])
            .arg(folder),
    )?;
    let wheel = fs::read_dir(folder)?
        .next()
        .context("maturin made no wheel")?;
    Ok(wheel?.path())
}
