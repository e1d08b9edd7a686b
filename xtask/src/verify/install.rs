//! Each way to install, followed outside the checkout, gives ONNX Runtime's answer for ResNet-50.
//!
//! Cargo and pip take the repository's last commit. All builds use the workspace's target folder, so that
//! no dependency is compiled twice.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::Verifier;
use super::agreement::TOLERANCE;
use super::manual::{self, INSTALLING, block};
use crate::assets::{self, Python};
use crate::engines::Shape;
use crate::process::{self, repository};
use crate::{dist, wheel};

/// What stands for the repository in the manual.
const URL: &str = "REPOSITORY";
const NOT_OF_THE_LIBRARY: [&str; 6] = ["anyhow", "axum", "clap", "tokio", "tonic", "wgpu"];

pub fn check(verifier: &Verifier) {
    type Check = fn(&Verifier, &Path) -> Result<String>;
    let checks: [(&str, Check); 5] = [
        ("install dist", unpacked),
        ("install wheel", wheel),
        ("install pip", pip),
        ("install library", library),
        ("install command", command),
    ];
    for (name, check) in checks {
        verifier.check(name, || check(verifier, tempfile::tempdir()?.path()));
    }
}

fn url() -> String {
    format!("file://{}", repository().display())
}

/// Has the Cargo that `command` is, or starts, work in `folder`.
fn building_in(folder: &Path, mut command: Command) -> Result<Command> {
    command.current_dir(folder);
    command.env("CARGO_TARGET_DIR", process::target_folder()?);
    // As in the workspace.
    command.env("CARGO_PROFILE_DEV_DEBUG", "false");
    Ok(command)
}

fn cargo_in(folder: &Path) -> Result<Command> {
    building_in(folder, process::cargo())
}

/// `run` gets the model, a file of inputs, and the file for the outputs.
fn agrees(
    verifier: &Verifier,
    run: impl FnOnce(&Path, &Path, &Path) -> Result<String>,
) -> Result<String> {
    let (model, tensors) = (assets::model("resnet50")?, &verifier.engines.tensors);
    let (inputs, outputs) = (
        tensors.inputs(&model, Shape::new(1, 0))?.file,
        tensors.file("npz"),
    );
    run(&model, &inputs, &outputs)?;
    let distance = tensors.distance(&outputs, &verifier.their_answer(&model, &inputs)?)?;
    ensure!(distance < TOLERANCE, "the error is {distance:.1e}");
    Ok(format!("error {distance:.1e}"))
}

/// An installed command, which must find all that it needs by itself.
fn installed(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().current_dir("/");
    command
}

fn command_agrees(verifier: &Verifier, program: &Path) -> Result<String> {
    agrees(verifier, |model, inputs, outputs| {
        let mut run = installed(program);
        run.arg("run").arg(model).arg("--input").arg(inputs);
        process::output(run.arg("--output").arg(outputs))
    })
}

fn command(verifier: &Verifier, folder: &Path) -> Result<String> {
    let line = manual::command(INSTALLING, "cargo install ")?.replace(URL, &url());
    let mut install = building_in(folder, manual::shell(&line))?;
    process::run(install.env("CARGO_INSTALL_ROOT", folder))?;
    command_agrees(verifier, &folder.join("bin/coreloom"))
}

fn unpacked(verifier: &Verifier, folder: &Path) -> Result<String> {
    let archive = dist::pack(&folder.join("packed"))?;
    let mut tar = Command::new("tar");
    tar.args(["--strip-components=1", "-xzf"]).arg(&archive);
    process::run(tar.current_dir(folder))?;
    let program = folder.join("packed/linked");
    symlink(folder.join("coreloom"), &program)?;

    let listing = installed(&program).arg("plugins").output()?;
    ensure!(
        listing.status.success() && listing.stderr.is_empty(),
        "{listing:?}"
    );
    let listing = String::from_utf8(listing.stdout)?.to_lowercase();
    let (plugins, mut beside) = (dist::plugins()?, Vec::new());
    for plugin in &plugins {
        let file = folder.join(dist::dylib(plugin)).canonicalize()?;
        let name = plugin.replace("coreloom-", "").replace('-', "");
        if !listing.contains(&format!("  {name} (linked in)")) {
            let found = format!("  {name} ({})", file.display()).to_lowercase();
            ensure!(listing.contains(&found), "{name} is missing:\n{listing}");
            beside.push(name);
        }
    }
    let model = assets::model("resnet18")?;
    let config = format!(r#"models: {{"model": (path: {model:?}, place: LongestQueue)}}"#);
    process::output(
        installed(&program)
            .arg("run")
            .arg(verifier.config(&config)?),
    )?;
    process::run(
        Command::new("cc")
            .arg("-fsyntax-only")
            .arg(folder.join("include/coreloom.h")),
    )?;
    process::run(Command::new("bash").arg(folder.join("completions/coreloom.bash")))?;

    let (error, bytes) = (
        command_agrees(verifier, &program)?,
        archive.metadata()?.len(),
    );
    Ok(format!(
        "{} MiB, finds {beside:?} beside it, {error}",
        bytes >> 20
    ))
}

fn wheel(verifier: &Verifier, folder: &Path) -> Result<String> {
    package_agrees(verifier, &wheel::installed("release", folder)?, folder)
}

fn pip(verifier: &Verifier, folder: &Path) -> Result<String> {
    let python = Python::venv(folder.join("venv"))?;
    let line = manual::command(INSTALLING, "pip install ")?.replace(URL, &url());
    let install = manual::shell(&format!(". venv/bin/activate && {line} --quiet"));
    process::run(&mut building_in(folder, install)?)?;
    package_agrees(verifier, &python, folder)
}

fn package_agrees(verifier: &Verifier, python: &Python, folder: &Path) -> Result<String> {
    const SOURCE: &str = "
import sys, coreloom, numpy
model, inputs, outputs = sys.argv[1:]
numpy.savez(outputs, **coreloom.load(model).run(numpy.load(inputs)))";
    agrees(verifier, |model, inputs, outputs| {
        let mut run = python.program("python");
        run.current_dir(folder).args(["-c", SOURCE]);
        process::output(run.args([model, inputs, outputs]))
    })
}

/// A new crate with the manual's dependency, and the README's example and config.
fn new_crate(folder: &Path) -> Result<PathBuf> {
    process::run(cargo_in(folder)?.args(["new", "--quiet", "--vcs", "none", "newcomer"]))?;
    let root = folder.join("newcomer");
    let manifest = fs::read_to_string(root.join("Cargo.toml"))?;
    let dependency = block(INSTALLING, "toml")?.replace(URL, &url());
    fs::write(
        root.join("Cargo.toml"),
        manifest.replace("[dependencies]", &dependency),
    )?;
    let example = block("README.md", "rust")?;
    let main = format!("fn main() -> Result<(), Box<dyn std::error::Error>> {{{example} Ok(()) }}");
    fs::write(root.join("src/main.rs"), main)?;
    fs::write(root.join("host.ron"), block("README.md", "ron")?)?;
    symlink(assets::model("resnet50")?, root.join("resnet50.onnx"))?;
    Ok(root)
}

fn library(_: &Verifier, folder: &Path) -> Result<String> {
    const THEIRS: &str = "
import numpy, onnxruntime
pixels = numpy.full((1, 3, 224, 224), 0.5, 'float32')
print(onnxruntime.InferenceSession('resnet50.onnx').run(None, {'image': pixels})[0][0, :5].tolist())";
    let root = new_crate(folder)?;
    let printed = process::output(cargo_in(&root)?.arg("run"))?;
    let tree = process::output(cargo_in(&root)?.args([
        "tree",
        "--prefix=none",
        "--edges=normal,no-proc-macro",
    ]))?;
    for name in NOT_OF_THE_LIBRARY {
        ensure!(
            !tree.contains(&format!("\n{name} v")),
            "the library depends on {name}"
        );
    }
    let mut python = assets::peers()?.program("python");
    python.current_dir(&root);
    let expected = process::output(python.args(["-c", THEIRS]))?;
    let [ours, theirs]: [[f64; 5]; 2] = [
        serde_json::from_str(&printed)?,
        serde_json::from_str(&expected)?,
    ];
    let is_close = |(a, b): (&f64, f64)| (a - b).abs() < TOLERANCE * b.abs().max(1.0);
    ensure!(
        ours.iter().zip(theirs).all(is_close),
        "expected {theirs:?}, not {ours:?}"
    );
    Ok(format!("{ours:?}"))
}
