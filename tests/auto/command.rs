//! `Auto` through the command.

use serde_json::json;

use super::{AN_HOUR, GPU_THEN_CPU, Rig, device};
use crate::support::{Folder, assert_mentions, dylib};

fn folder(gpu: &str, fields: &str) -> Folder {
    let rig = Rig::new();
    rig.config(&device("gpu", gpu), &[("a", fields)]);
    rig.folder
}

#[test]
fn properties_are_those_of_the_start_or_of_the_device_waited_for() {
    let args = ["properties", "host.ron", "--format", "json"];
    let early = folder(AN_HOUR, GPU_THEN_CPU).coreloom(&args).json();
    assert_eq!(early["models"]["a"]["execution_devices"], json!(["(cpu)"]));
    let waiting = [&args[..], &["--wait", "60"]].concat();
    let late = folder("", GPU_THEN_CPU).coreloom(&waiting).json();
    let model = &late["models"]["a"];
    assert_eq!(model["execution_devices"], json!(["gpu"]));
    assert_eq!(model["device_priorities"], json!(["gpu", "cpu"]));
    assert_eq!(model["inputs"], json!({"ids": "int64[rows]"}));
    assert_eq!(model["auto"]["tolerance"], 0.001);
}

#[test]
fn bench_goes_on_while_the_device_compiles() {
    let args = ["bench", "host.ron", "--seconds", "0.1", "--format", "json"];
    let report = folder(AN_HOUR, GPU_THEN_CPU).coreloom(&args).json();
    assert_eq!(report["models"]["a"]["execution_devices"], json!(["(cpu)"]));
    assert_eq!(report["models"]["a"]["failed"], 0);
}

#[test]
fn run_says_which_devices_computed() {
    let args = ["run", "host.ron"];
    for (fields, devices) in [(GPU_THEN_CPU, "cpu"), (r#"run_on: Only("gpu")"#, "gpu")] {
        let printed = folder("", fields).coreloom(&args).stdout;
        assert_mentions(&printed, &[&format!("computed on {devices}")]);
    }
}

#[test]
fn the_simulated_device_works_as_a_dylib() {
    let mut rig = Rig::new();
    let right = rig.right_answer(1);
    rig.setup
        .plugins
        .linked
        .retain(|it| it.name() != "Simulated");
    let mut config = rig.config(&device("gpu", ""), &[("a", r#"run_on: Only("gpu")"#)]);
    config.plugins.push(dylib("coreloom_simulated"));
    let host = coreloom::Host::with_setup(config, rig.setup.clone()).unwrap();
    assert_eq!(host.model("a").unwrap().run(super::ask(1)).unwrap(), right);
}
