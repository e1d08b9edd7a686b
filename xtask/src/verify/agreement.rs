//! The reference models run wholly on `cpu`, and give ONNX Runtime's answers.

use std::path::Path;

use anyhow::{Result, ensure};

use super::Verifier;
use crate::assets::{self, REFERENCE_MODELS};
use crate::engines::Shape;

/// The largest relative L2 error.
pub const TOLERANCE: f64 = 1e-4;
/// How much further from the f32 model a quantised one may be with us than with ONNX Runtime.
const QUANTISED_SLACK: f64 = 1.1;

/// Batches, tokens, and whether masks are padded.
const TEXTS: &[(usize, usize, bool)] = &[
    (1, 1, false),
    (1, 16, false),
    (1, 128, false),
    (3, 37, true),
    (8, 64, true),
    (2, 512, true),
];
const IMAGES: &[(usize, usize, bool)] = &[(1, 0, false), (2, 0, false), (5, 0, false)];

pub fn check(verifier: &Verifier) {
    for name in REFERENCE_MODELS {
        verifier.check(&format!("agreement of {name}"), || {
            at_every_size(verifier, name)
        });
    }
}

/// The distance of the answer under `config` from ONNX Runtime's, which must be small.
pub fn agree(verifier: &Verifier, config: &Path, model: &Path, inputs: &Path) -> Result<String> {
    let ours = verifier.our_answer(config, inputs)?;
    let theirs = verifier.their_answer(model, inputs)?;
    let error = verifier.engines.tensors.distance(&ours, &theirs)?;
    ensure!(error <= TOLERANCE, "the error is {error:.2e}");
    Ok(format!("{error:.1e}"))
}

fn at_every_size(verifier: &Verifier, name: &str) -> Result<String> {
    let model = assets::model(name)?;
    let only_cpu = format!(r#"models: {{"model": (path: {model:?}, run_on: Only("cpu"))}}"#);
    let config = verifier.config(&only_cpu)?;
    let is_text = name.starts_with("minilm") || name.starts_with("bert");
    let tensors = &verifier.engines.tensors;
    let mut errors = Vec::new();
    for &(batch, tokens, padded) in if is_text { TEXTS } else { IMAGES } {
        let shape = Shape::new(batch, tokens).padded(padded);
        let inputs = tensors.inputs(&model, shape)?.file;
        let ours = verifier.our_answer(&config, &inputs)?;
        let theirs = verifier.their_answer(&model, &inputs)?;
        let (error, limit) = match name.strip_suffix("-int8") {
            Some(original) => quantised_error(verifier, original, &inputs, [&ours, &theirs])?,
            None => (tensors.distance(&ours, &theirs)?, TOLERANCE),
        };
        ensure!(
            error <= limit,
            "the error is {error:.2e}, over {limit:.2e}, at batch {batch} with {tokens} tokens"
        );
        errors.push(format!("{error:.1e}"));
    }
    Ok(format!("errors {}", errors.join(", ")))
}

/// Dynamic quantisation turns a last-bit difference into another integer, so that correct engines
/// disagree widely. Each is therefore judged by its distance from the f32 model.
fn quantised_error(
    verifier: &Verifier,
    original: &str,
    inputs: &Path,
    answers: [&Path; 2],
) -> Result<(f64, f64)> {
    let exact = verifier.their_answer(&assets::model(original)?, inputs)?;
    let [ours, theirs] = answers.map(|answer| verifier.engines.tensors.distance(answer, &exact));
    Ok((ours?, QUANTISED_SLACK * theirs?))
}
