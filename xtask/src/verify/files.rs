//! Files that people really have run on the default devices, and give ONNX Runtime's answers.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use super::Verifier;
use super::agreement::agree;
use crate::assets;
use crate::engines::Shape;
use crate::engines::child::{Child, allowed_cpus};

/// The models in the `onnx` package, of opset 9.
const LIGHT: [&str; 9] = [
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
];

pub fn check(verifier: &Verifier) {
    for name in LIGHT {
        verifier.check(&format!("files: light {name}"), || light(verifier, name));
    }
    verifier.check("files: Silero VAD", || silero(verifier));
    verifier.check("files: over 2 GB", || large(verifier));
}

/// Has `xtask/python/unusual_models.py` write some files.
fn make(request: &Value) -> Result<Value> {
    let script = assets::peers()?.script("unusual_models");
    Child::start("Python", script, &allowed_cpus()?)?.ask(request)
}

/// As published, every class gets the same score, so it is also run with random weights.
fn light(verifier: &Verifier, name: &str) -> Result<String> {
    let folder = assets::peers()?.site_packages()?;
    let model = folder.join(format!("onnx/backend/test/data/light/light_{name}.onnx"));
    let tensors = &verifier.engines.tensors;
    let (inputs, varied) = (
        tensors.inputs(&model, Shape::new(1, 0))?.file,
        tensors.file("onnx"),
    );
    make(&json!({"do": "with_weights", "light": model, "file": varied}))?;
    let errors = [&model, &varied].map(|model| agree(verifier, model, model, &inputs));
    fs::remove_file(varied)?;
    let [plain, random] = errors;
    Ok(format!(
        "error {}, and {} with random weights",
        plain?, random?
    ))
}

fn silero(verifier: &Verifier) -> Result<String> {
    let model = assets::silero_vad()?;
    let mut errors = Vec::new();
    for (batch, rate) in [(1, 16_000), (3, 16_000), (2, 8_000)] {
        let inputs = verifier.engines.tensors.file("npz");
        make(&json!({"do": "speech", "file": inputs, "batch": batch, "rate": rate}))?;
        errors.push(agree(verifier, &model, &model, &inputs)?);
    }
    Ok(format!("errors {}", errors.join(", ")))
}

fn large(verifier: &Verifier) -> Result<String> {
    let [model, inputs] = ["onnx", "npz"].map(|extension| verifier.engines.tensors.file(extension));
    let made = make(&json!({"do": "large", "file": model, "inputs": inputs}))?;
    let error = agree(verifier, &model, &model, &inputs);
    fs::remove_file(model.with_extension("data"))?;
    Ok(format!("{} bytes, error {}", made["bytes"], error?))
}
