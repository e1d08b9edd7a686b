//! `coreloom simulate`, with the `cpu` device's real steps.

use std::collections::BTreeMap;

use coreloom::DType;
use coreloom_graph::GraphBuilder;
use serde_json::Value;

use crate::models;
use crate::support::{Finished, Folder, assert_mentions};

const CONFIG: &str = r#"Host(models: {
    "text": (path: "encoder.onnx", shapes: {"ids": [1, 64]}, place: Reserved(cores: 2),
             traffic: Poisson(per_second: 300)),
    "images": (path: "classifier.onnx", traffic: Periodic(every_ms: 5)),
})"#;

fn desk(config: &str) -> Folder {
    let folder = Folder::new();
    folder.write("encoder.onnx", models::encoder());
    folder.write("classifier.onnx", models::classifier());
    folder.write("host.ron", config);
    folder
}

fn simulate(folder: &Folder, args: &str) -> Finished {
    let line = format!("simulate host.ron --seconds 0.1 {args}");
    folder.coreloom(&line.split_whitespace().collect::<Vec<_>>())
}

fn keys(object: &Value) -> Vec<&String> {
    object.as_object().unwrap().keys().collect()
}

#[test]
fn the_same_seed_gives_the_same_bytes_and_another_does_not() {
    let folder = desk(CONFIG);
    let run = |seed| {
        let args = format!("--topology meteor-lake-h --profile --trace t.json --seed {seed}");
        (
            simulate(&folder, &args).text(),
            std::fs::read(folder.path("t.json")).unwrap(),
        )
    };
    let first = run(1);
    assert!(first == run(1) && first.0 != run(2).0);
    assert_mentions(&first.0, &["a prediction", "assumed costs", "Conv", "busy"]);
}

#[test]
fn it_reports_what_bench_does() {
    let folder = desk(&CONFIG.replace("Reserved(cores: 2)", "Shared"));
    let predicted = simulate(&folder, "--format json").json();
    let measured = folder
        .coreloom(&["bench", "host.ron", "--seconds", "0.1", "--format", "json"])
        .json();
    for name in ["text", "images"] {
        let (predicted, measured) = (&predicted["models"][name], &measured["models"][name]);
        assert_eq!(keys(predicted), keys(measured));
        assert_eq!(
            predicted["execution_devices"],
            measured["execution_devices"]
        );
        let sent = |model: &Value| {
            ["requests", "unanswered"]
                .map(|key| model[key].as_u64().unwrap())
                .iter()
                .sum::<u64>()
        };
        assert_eq!(sent(predicted), sent(measured));
    }
}

#[test]
fn the_timeline_has_one_span_at_a_time_on_each_cpu_and_agrees_with_the_use() {
    let folder = desk(CONFIG);
    let report = simulate(&folder, "--topology rk3588 --format json --trace t.json").json();
    let trace: Value =
        serde_json::from_slice(&std::fs::read(folder.path("t.json")).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let mut cpus = BTreeMap::<u64, (f64, f64)>::new();
    for event in events.iter().filter(|event| event["ph"] == "X") {
        let cpu = event["tid"].as_u64().unwrap() - 1;
        let [start, time] = ["ts", "dur"].map(|key| event[key].as_f64().unwrap());
        let (end, busy) = cpus.entry(cpu).or_default();
        assert!(start > *end - 1e-6, "{event}");
        (*end, *busy) = (start + time, *busy + time);
        let seen = &report["models"][event["cat"].as_str().unwrap()]["cpus_seen"];
        assert!(seen.as_array().unwrap().contains(&cpu.into()));
    }
    assert_eq!(keys(&report["cpu_use"]).len(), 8);
    for (cpu, (_, busy)) in cpus {
        super::assert_near(report["cpu_use"][cpu.to_string()].as_f64(), busy / 1e5);
    }
    let ends = events
        .iter()
        .filter(|event| event["ph"] == "e" && event["name"] == "images");
    assert_eq!(ends.count(), 20);
}

#[test]
fn several_machines_make_one_table_and_one_that_fails_hides_no_other() {
    let folder = desk(CONFIG);
    folder.write("one.ron", r#"(version: 1, tiers: [(cpus: "0")])"#);
    let both = simulate(&folder, "--topology rk3588,ryzen-5950x --format json").json();
    let alone = simulate(&folder, "--topology ryzen-5950x --format json").json();
    assert_eq!(both["machines"][1]["models"], alone["models"]);
    let p50 = |index: usize| both["machines"][index]["models"]["text"]["p50_ms"].as_f64();
    assert!(p50(0) > p50(1));

    let finished = simulate(
        &folder,
        "--topology rk3588 --topology one.ron --topology lunar-lake",
    );
    let machines: Vec<_> = finished
        .stdout
        .lines()
        .skip(2)
        .filter_map(|line| line.split(' ').next())
        .collect();
    assert_eq!(
        machines,
        ["machine", "rk3588", "rk3588", "lunar-lake", "lunar-lake"]
    );
    assert_mentions(&finished.failure(), &["on one.ron", "text"]);
}

#[test]
fn measuring_marks_the_machine_and_the_engines_as_measured() {
    let folder =
        desk(r#"Host(models: {"m": (path: "encoder.onnx", run_on: Only("interpreter"))})"#);
    for (args, known) in [("", "assumed"), ("--measure", "measured")] {
        let report = simulate(&folder, &format!("--format json {args}")).json();
        assert_eq!(
            [&report["costs"], &report["engines"][0]["known_as"]],
            [known; 2]
        );
        assert!(report["models"]["m"]["p50_ms"].as_f64() > report["engines"][0]["ms"].as_f64());
    }
}

#[test]
fn samples_give_their_shapes() {
    let folder = desk("");
    for (file, length) in [("short.npz", 8), ("long.npz", 512)] {
        let ones = || coreloom::Tensor::new([1, length], vec![1i64; length]).unwrap();
        let arrays = [("mask", &ones()), ("ids", &ones())];
        coreloom_host::npy::write_npz(folder.path(file), arrays).unwrap();
    }
    let latencies = |fields: &str| {
        folder.write(
            "host.ron",
            format!(r#"Host(models: {{"m": (path: "encoder.onnx", {fields})}})"#),
        );
        let report = simulate(&folder, "--topology rk3588 --format json").json();
        ["p50_ms", "max_ms"].map(|key| report["models"]["m"][key].as_f64().unwrap())
    };
    let [long, _] = latencies(r#"shapes: {"ids": [1, 512]}"#);
    let [median, max] =
        latencies(r#"samples: ["short.npz", "short.npz", "short.npz", "long.npz"]"#);
    assert!(
        median < long / 4.0 && max > long * 0.9,
        "{median} {max} {long}"
    );
}

#[test]
fn what_cannot_be_simulated_is_refused_with_the_cause() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, vec!["rows".into(), 8.into()]);
    let shape = graph.input("shape", DType::I64, vec![2.into()]);
    let x = graph.node("Softmax", &[x]).attr("axis", 0).output();
    let x = graph.node("Expand", &[x, shape]).name("spread").output();
    graph.output("y", x);
    let folder = desk("");
    folder.write("m.onnx", graph.build().unwrap().to_bytes());
    for (fields, cause) in [
        ("", "spread"),
        ("batch: (max: 4)", "cannot be batched"),
        ("traffic: Periodic(every_ms: 0.001)", "at most 100000000"),
    ] {
        folder.write(
            "host.ron",
            format!(r#"Host(models: {{"m": (path: "m.onnx", {fields})}})"#),
        );
        let error = folder
            .coreloom(&["simulate", "host.ron", "--seconds", "1000"])
            .failure();
        assert_mentions(&error, &["\"m\"", cause]);
    }
}
