//! Machines that are not here: their recordings, and real models simulated on them.

use std::path::Path;

use anyhow::{Result, ensure};
use coreloom_topology::Topology;
use serde_json::Value;

use super::Verifier;
use crate::assets::{self, REFERENCE_MODELS};
use crate::{process, topologies};

pub fn check(verifier: &Verifier, recordings: Option<&Path>) {
    if let Some(dir) = recordings {
        verifier.check("recordings", || topologies::check(dir, None));
    }
    for name in REFERENCE_MODELS {
        verifier.check(&format!("simulation of {name}"), || {
            simulate(verifier, name)
        });
    }
}

fn simulate(verifier: &Verifier, name: &str) -> Result<String> {
    let machines: Vec<&str> = Topology::built_in_names().collect();
    let mut command = verifier.coreloom("simulate", &assets::model(name)?);
    command.args([
        "--seconds",
        "0.1",
        "--format",
        "json",
        "--topology",
        &machines.join(","),
    ]);
    let text = process::output(&mut command)?;
    ensure!(
        process::output(&mut command)? == text,
        "a second run printed other bytes"
    );
    let report: Value = serde_json::from_str(&text)?;
    for (index, machine) in machines.iter().enumerate() {
        let prediction = &report["machines"][index];
        let model = &prediction["models"]["model"];
        let is_right = model["requests"].as_u64() > Some(0)
            && model["execution_devices"] == Value::from(["cpu"]);
        ensure!(is_right, "on {machine} it gave {model}");
    }
    Ok(format!(
        "the same bytes twice, on {} machines",
        machines.len()
    ))
}
