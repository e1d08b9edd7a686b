//! The reference models on the `gpu` device, on whichever adapter it finds.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Verifier;
use super::agreement::agree;
use crate::engines::Shape;
use crate::{assets, gpu, process};

/// Each model, and the operators that do its work, with their counts.
const MODELS: &[(&str, &[(&str, u64)])] = &[
    ("resnet18", &[("Conv", 20), ("MaxPool", 1), ("Gemm", 1)]),
    ("resnet50", &[("Conv", 53), ("MaxPool", 1), ("Gemm", 1)]),
    (
        "mobilenetv3",
        &[("Conv", 63), ("ReduceMean", 8), ("Gemm", 1)],
    ),
    ("minilm", &[("MatMul", 48), ("Softmax", 6), ("Erf", 6)]),
    (
        "bert-base",
        &[("MatMul", 96), ("Softmax", 12), ("LayerNormalization", 25)],
    ),
];

/// Batches and tokens, which are few since the adapter may be software.
const SIZES: [(usize, usize); 2] = [(1, 16), (2, 37)];

pub fn check(verifier: &Verifier) {
    for &(name, heavy) in MODELS {
        verifier.check(&format!("gpu: {name}"), || {
            with_adapter(verifier, || runs_whole(verifier, name, heavy))
        });
    }
    verifier.check("gpu: Auto", || with_adapter(verifier, || switch(verifier)));
}

fn config(verifier: &Verifier, model: &Path, run_on: &str) -> Result<PathBuf> {
    let models = format!(r#"models: {{"model": (path: {model:?}, run_on: {run_on})}}"#);
    verifier.config(&format!("devices: {{{}}}, {models}", gpu::DEVICE))
}

/// Builds the dylib beside the command, and does `check` unless there is no adapter.
fn with_adapter(verifier: &Verifier, check: impl FnOnce() -> Result<String>) -> Result<String> {
    process::release_plugin("coreloom-gpu")?;
    let config = config(verifier, &assets::model("resnet18")?, r#"Only("gpu")"#)?;
    match String::from_utf8(verifier.coreloom("plan", &config).output()?.stderr)? {
        error if error.contains(gpu::NO_ADAPTER) => gpu::leave_out(&error),
        _ => check(),
    }
}

/// What a subcommand says of the model, in JSON.
fn ask(verifier: &Verifier, subcommand: &str, config: &Path, args: &[&str]) -> Result<Value> {
    Ok(verifier.ask(subcommand, config, args)?["models"]["model"].take())
}

/// The CPU is on offer, so that a node which the GPU stopped taking would show as a partition.
fn runs_whole(verifier: &Verifier, name: &str, heavy: &[(&str, u64)]) -> Result<String> {
    let model = assets::model(name)?;
    let config = config(verifier, &model, r#"Partition(["gpu", "cpu"])"#)?;
    let partitions = ask(verifier, "plan", &config, &[])?["partitions"].take();
    let whole = partitions
        .as_array()
        .filter(|it| it.len() == 1 && it[0]["device"] == "gpu");
    let ops = &whole.with_context(|| format!("it is cut into {partitions}"))?[0]["ops"];
    let has_all = heavy.iter().all(|&(op, count)| ops[op] == count);
    ensure!(has_all, "the GPU has {ops}");

    let (tensors, mut errors) = (&verifier.engines.tensors, Vec::new());
    for (batch, tokens) in SIZES {
        let inputs = tensors.inputs(&model, Shape::new(batch, tokens).padded(batch > 1))?;
        let error = agree(verifier, &config, &model, &inputs.file);
        errors.push(error.with_context(|| format!("at batch {batch}"))?);
    }
    Ok(format!(
        "one partition, with {heavy:?}; errors {}",
        errors.join(", ")
    ))
}

/// The CPU stands in at first, and the GPU takes over once it has agreed with it.
fn switch(verifier: &Verifier) -> Result<String> {
    let config = config(
        verifier,
        &assets::model("resnet18")?,
        r#"Auto(["gpu", "cpu"])"#,
    )?;
    for (args, expected) in [(&[][..], "(cpu)"), (&["--wait", "600"], "gpu")] {
        let properties = ask(verifier, "properties", &config, args)?;
        let is_right = properties["execution_devices"] == json!([expected]);
        ensure!(is_right, "it should be on {expected}: {properties}");
    }
    Ok("resnet18 starts on the CPU and moves to the GPU".into())
}
