//! Starting other programs: Cargo, Python, and what Cargo has built.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The root of the repository.
pub fn repository() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().expect("xtask is inside the repository")
}

/// Cargo, at the root of the repository.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    hide_xtask(&mut cargo).current_dir(repository());
    cargo
}

/// `cargo run` describes xtask in variables, and some build scripts run again when those change.
pub fn hide_xtask(command: &mut Command) -> &mut Command {
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// What `cargo metadata` says of the workspace's own packages.
pub fn metadata() -> Result<Value> {
    let text = output(cargo().args(["metadata", "--no-deps", "--format-version", "1"]))?;
    Ok(serde_json::from_str(&text)?)
}

/// Where Cargo builds.
pub fn target_folder() -> Result<PathBuf> {
    Ok(serde_json::from_value(
        metadata()?["target_directory"].take(),
    )?)
}

/// Runs `cargo build` with `args`, and gives what it says of each crate, dependencies included.
pub fn artifacts(args: &[&str]) -> Result<Vec<Value>> {
    let mut build = cargo();
    build.args(["build", "--message-format=json-render-diagnostics"]);
    let lines = output(build.args(args))?;
    let messages = lines.lines().flat_map(serde_json::from_str::<Value>);
    Ok(messages
        .filter(|it| it["reason"] == "compiler-artifact")
        .collect())
}

/// Runs `cargo build` with `args`, which select one program, and gives that program's path.
pub fn build(args: &[&str]) -> Result<PathBuf> {
    let executable = |artifact: &Value| artifact["executable"].as_str().map(PathBuf::from);
    let found = artifacts(args)?.iter().rev().find_map(executable);
    found.with_context(|| format!("`cargo build {}` made no program", args.join(" ")))
}

/// Builds the `coreloom` command for release, and gives its path.
pub fn release_command() -> Result<PathBuf> {
    build(&["--release", "--package", "coreloom", "--bin", "coreloom"])
}

/// Builds a plugin's dylib beside that command, and with it, so that they share their dependencies.
pub fn release_plugin(package: &str) -> Result<()> {
    artifacts(&["--release", "--package", "coreloom", "--package", package]).map(drop)
}

/// Runs a command that must succeed.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status();
    let status = status.with_context(|| format!("cannot start {}", describe(command)))?;
    ensure!(
        status.success(),
        "{} ended with {status}",
        describe(command)
    );
    Ok(())
}

/// Runs a command that must succeed, and gives its standard output.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {}", describe(command)))?;
    let status = output.status;
    ensure!(
        status.success(),
        "{} ended with {status}",
        describe(command)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Whether a program of this name is on `PATH`.
pub fn on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

/// The command line, for a message.
pub fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    format!("`{}`", words.join(" "))
}
