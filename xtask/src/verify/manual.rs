//! The manual's examples that `cargo test` leaves out: the commands that build, and the configs
//! that need a library or hardware.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::Verifier;
use super::agreement::agree;
use crate::assets;
use crate::engines::Shape;
use crate::process::{self, repository};

pub const INSTALLING: &str = "docs/install.md";

pub fn check(verifier: &Verifier) -> Result<()> {
    let ci = fs::read_to_string(repository().join(".ci/run"))?;
    for page in pages()? {
        for line in commands(&page)? {
            let is_run_elsewhere = ci.contains(&format!("step {line}\n"))
                || (page == INSTALLING && line.starts_with("cargo install "));
            if line.starts_with("cargo ") && !is_run_elsewhere {
                verifier.check(&format!("manual: {line}"), || succeeds(verifier, &line));
            }
        }
    }
    verifier.check("manual: gpu.ron", || {
        process::release_plugin("coreloom-gpu")?;
        config_works(verifier, "docs/gpu.md", "gpu", true)
    });
    verifier.check("manual: ort.ron", || {
        process::release_plugin("coreloom-onnxruntime")?;
        let has_its_cpus = matches!(verifier.cores[..], [0, 1..=7, ..]);
        config_works(verifier, "docs/devices.md", "ort", has_its_cpus)
    });
    Ok(())
}

fn pages() -> Result<Vec<String>> {
    let mut pages = vec!["README.md".to_owned()];
    for file in fs::read_dir(repository().join("docs"))? {
        pages.push(format!("docs/{}", file?.file_name().display()));
    }
    pages.retain(|page| page.ends_with(".md"));
    pages.sort();
    Ok(pages)
}

/// What follows `start` in each fenced block of a page that has it. The language comes first.
fn blocks(page: &str, start: &str) -> Result<Vec<String>> {
    let text = fs::read_to_string(repository().join(page))?;
    let fenced = text.split("```").skip(1).step_by(2);
    let rests = fenced.filter_map(|block| block.strip_prefix(start));
    Ok(rests.map(String::from).collect())
}

/// The lines of a page's `sh` blocks, without their comments.
fn commands(page: &str) -> Result<Vec<String>> {
    let text = blocks(page, "sh\n")?.concat().replace("\\\n", "");
    let bare = text.lines().filter_map(|line| line.split(" #").next());
    Ok(bare.map(|line| line.trim().to_owned()).collect())
}

/// The same for a page's only such block.
pub fn block(page: &str, start: &str) -> Result<String> {
    only(blocks(page, start)?, page, start)
}

/// A page's only command that begins with `start`.
pub fn command(page: &str, start: &str) -> Result<String> {
    let mut lines = commands(page)?;
    lines.retain(|line| line.starts_with(start));
    only(lines, page, start)
}

fn only(found: Vec<String>, page: &str, start: &str) -> Result<String> {
    match &found[..] {
        [one] => Ok(one.clone()),
        _ => bail!("{page} has {} of {start:?}, and one is run", found.len()),
    }
}

/// A shell that runs `line`.
pub fn shell(line: &str) -> Command {
    let mut shell = Command::new("sh");
    process::hide_xtask(&mut shell).args(["-c", line]);
    shell
}

/// In the repository, with real files in the place of the reader's.
fn succeeds(verifier: &Verifier, line: &str) -> Result<String> {
    let line = line
        .replace("resnet50.onnx", r#""$MODEL""#)
        .replace("path/to/other.onnx", r#""$MODEL""#)
        .replace("cat.jpg", r#""$PICTURE""#);
    let mut shell = shell(&line);
    shell.env("MODEL", assets::model("resnet50")?);
    shell.env("PICTURE", verifier.engines.tensors.picture("image")?.0);
    let printed = process::output(shell.current_dir(repository()))?;
    let last = printed.lines().last().context("it printed nothing")?;
    Ok(last.trim().into())
}

/// The page's `DEVICE.ron` puts its model on that device. Under `Auto` it also runs without one.
fn config_works(verifier: &Verifier, page: &str, device: &str, can_run: bool) -> Result<String> {
    let (folder, model) = (tempfile::tempdir()?, assets::model("resnet50")?);
    let path = |name: &str| folder.path().join(name);
    let config = path("host.ron");
    fs::write(&config, block(page, &format!("ron\n// {device}.ron\n"))?)?;
    fs::create_dir(path("lib"))?;
    symlink(
        assets::onnxruntime_library()?,
        path("lib/libonnxruntime.so"),
    )?;
    symlink(&model, path("detector.onnx"))?;
    symlink(&model, path("resnet50.onnx"))?;

    let plan = verifier.ask("plan", &config, &["--topology", "rk3588"])?;
    let models = plan["models"]
        .as_object()
        .context("the plan has no models")?;
    for partitions in models.values().map(|it| &it["partitions"]) {
        let is_whole = partitions[0]["device"] == device && partitions[1].is_null();
        ensure!(is_whole, "it is cut into {partitions}");
    }
    if !can_run {
        return Ok(format!("planned on {device}; its CPUs are not here"));
    }
    let inputs = verifier.engines.tensors.inputs(&model, Shape::new(1, 0))?;
    let error = agree(verifier, &config, &model, &inputs.file)?;
    Ok(format!("planned on {device}, error {error}"))
}
