//! `cargo xtask lint-python`: ruff on all Python, and mypy on all but its tests.

use anyhow::Result;

use crate::assets;
use crate::process::{self, repository};

pub fn run() -> Result<()> {
    let python = assets::peers()?;
    let checks: [(&str, &[&str]); 3] = [
        ("ruff", &["check"]),
        ("ruff", &["format", "--check"]),
        ("mypy", &[]),
    ];
    for (program, args) in checks {
        process::run(python.program(program).args(args).current_dir(repository()))?;
    }
    Ok(())
}
