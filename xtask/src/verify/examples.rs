//! The programs in `examples/`, and the README's first command, do what they say.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Verifier;
use crate::assets;
use crate::process::{self, repository};

pub fn check(verifier: &Verifier) {
    verifier.check("example two-minilms", || two_minilms(verifier));
    verifier.check("example classify", || classify(verifier));
    verifier.check("example rank", rank);
}

fn example(name: &str) -> Result<Command> {
    let package = ["--release", "--package", "coreloom-examples"];
    let args = [&package[..], &["--features", name, "--bin", name]].concat();
    Ok(Command::new(process::build(&args)?))
}

fn two_minilms(verifier: &Verifier) -> Result<String> {
    let config = repository().join("docs/examples/two-minilms.ron");
    let report = verifier.ask("bench", &config, &["--seconds", "2"])?;
    let [query, indexer] = ["query", "indexer"].map(|name| &report["models"][name]);
    for model in [query, indexer] {
        ensure!(
            model["requests"].as_u64() > Some(0) && model["failed"] == 0,
            "{model}"
        );
    }
    let cpus = |model: &serde_json::Value| serde_json::from_value(model["cpus_seen"].clone());
    let (query, indexer): (Vec<usize>, Vec<usize>) = (cpus(query)?, cpus(indexer)?);
    let are_apart = query.iter().all(|cpu| !indexer.contains(cpu));
    let seen = format!("query on {query:?}, indexer on {indexer:?}");
    ensure!(are_apart || verifier.cores.len() == 1, seen);
    Ok(seen)
}

/// The example's classes for a picture are ONNX Runtime's for what NumPy makes of it.
fn classify(verifier: &Verifier) -> Result<String> {
    let (model, tensors) = (assets::model("resnet50")?, &verifier.engines.tensors);
    let (png, inputs) = tensors.picture("image")?;
    let expected = tensors.largest(&verifier.their_answer(&model, &inputs)?, 5)?;
    let printed = process::output(example("classify")?.arg(model).arg(png))?;
    let class = |line: &str| line.split_whitespace().nth(1)?.parse::<usize>().ok();
    let classes: Vec<_> = printed.lines().filter_map(class).collect();
    ensure!(
        classes == expected,
        "expected the classes {expected:?}, not:\n{printed}"
    );
    Ok(printed.lines().next().context("no class")?.trim().into())
}

fn rank() -> Result<String> {
    let answer = "Knead the dough, let it rise, and put it in a hot oven.";
    let sentences = [
        "How do I bake bread?",
        "How do I change a flat tyre?",
        answer,
        "Shares fell.",
    ];
    let printed = process::output(example("rank")?.args(sentences))?;
    let best = printed.lines().next().unwrap_or_default();
    ensure!(
        best.ends_with(answer) && printed.lines().count() == 3,
        printed
    );
    Ok(best.trim().into())
}
