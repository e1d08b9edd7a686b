//! Scheduling changes where real models run, and never what they answer.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::Verifier;
use super::sightings::Sightings;
use crate::assets::{self, REFERENCE_MODELS};
use crate::engines::Shape;

const SPLITS: [&str; 3] = ["Adaptive()", "FixedBlock(size: 1)", "FixedBlock(size: 7)"];

pub fn check(verifier: &Verifier) {
    for name in REFERENCE_MODELS {
        verifier.check(&format!("identical bits of {name}"), || {
            identical(verifier, name)
        });
    }
    let [first, second, ..] = verifier.cores[..] else {
        return println!("skipped separate cores: this machine has one");
    };
    let masks = [first, second].map(|cpu| format!(r#"ExplicitMask(cpus: "{cpu}")"#));
    verifier.check("separate cores under ExplicitMask", || {
        let cpus = observe(verifier, [&masks[0], &masks[1]])?;
        ensure!(cpus == [first, second], "they ran on {cpus:?}");
        Ok(format!("CPUs {cpus:?}"))
    });
    verifier.check("separate cores under Reserved", || {
        let cpus = observe(verifier, ["Reserved(cores: 1)"; 2])?;
        ensure!(cpus[0] != cpus[1], "both ran on CPU {}", cpus[0]);
        Ok(format!("CPUs {cpus:?}"))
    });
}

fn identical(verifier: &Verifier, name: &str) -> Result<String> {
    let model = assets::model(name)?;
    let shape = Shape::new(2, 45).padded(true);
    let inputs = verifier.engines.tensors.inputs(&model, shape)?.file;
    let all = verifier.cores.len();
    let workers = BTreeSet::from([1, 2, 3, 7, all].map(|count| count.min(all)));
    let mut first = None;
    for count in &workers {
        for split in SPLITS {
            let fields = format!("path: {model:?}, place: Shared(cores: {count}), split: {split}");
            let config = verifier.config(&format!(r#"models: {{"model": ({fields})}}"#))?;
            let answer = fs::read(verifier.our_answer(&config, &inputs)?)?;
            let is_same = *first.get_or_insert_with(|| answer.clone()) == answer;
            ensure!(
                is_same,
                "the answer changes under {split} with {count} workers"
            );
        }
    }
    Ok(format!("{} splits, with {workers:?} workers", SPLITS.len()))
}

/// Benches two ResNet-50s, and gives the one CPU that each computed on. What the host says of
/// that must agree with its plan, and with where Linux saw its busy threads.
fn observe(verifier: &Verifier, places: [&str; 2]) -> Result<[usize; 2]> {
    let model = assets::model("resnet50")?;
    let [a, b] = places.map(|place| format!("(path: {model:?}, place: {place})"));
    let config = verifier.config(&format!(r#"models: {{"a": {a}, "b": {b}}}"#))?;
    let plan = verifier.ask("plan", &config, &[])?;

    let mut bench = verifier.coreloom("bench", &config);
    bench.args(["--seconds", "4", "--format", "json"]);
    let (sightings, printed) = Sightings::of(&mut bench)?;
    let report: Value = serde_json::from_slice(&printed)?;

    let cpu_of = |name: &str| {
        let list = |value: &Value| serde_json::from_value::<Vec<usize>>(value.clone());
        let seen = list(&report["models"][name]["cpus_seen"])?;
        let planned = list(&plan["models"][name]["cpus"])?;
        let is_right = seen.len() == 1 && planned.contains(&seen[0]);
        ensure!(
            is_right,
            "{name} was planned on {planned:?} and ran on {seen:?}"
        );
        Ok(seen[0])
    };
    let cpus = [cpu_of("a")?, cpu_of("b")?];
    let (busy, mut expected) = (sightings.busiest(), cpus.map(|cpu| BTreeSet::from([cpu])));
    expected.sort();
    ensure!(
        busy == expected,
        "the two busiest threads ran on {busy:?}, not on {cpus:?}"
    );
    Ok(cpus)
}
