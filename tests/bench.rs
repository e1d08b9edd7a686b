//! `coreloom bench`: its counts, its JSON, its profile and its timeline. No test here judges a time.

use coreloom::npy::write_npz;
use coreloom::{CpuSet, DType, Tensor, Topology};
use coreloom_graph::GraphBuilder;
use serde_json::{Value, json};

use crate::models;
use crate::support::{Finished, Folder, assert_mentions, finish};

/// A folder whose `host.ron` has these models, of `adder.onnx` and `classifier.onnx`.
fn folder(models: &str) -> Folder {
    let folder = Folder::new();
    folder.write("adder.onnx", models::adder());
    folder.write("classifier.onnx", models::classifier());
    folder.write("host.ron", format!("Host(models: {{{models}}})"));
    folder
}

fn bench(folder: &Folder, more: &[&str]) -> Finished {
    folder.coreloom(&[&["bench", "host.ron", "--seconds", "0.2"], more].concat())
}

fn report(folder: &Folder, more: &[&str]) -> Value {
    bench(folder, &[&["--format", "json"], more].concat()).json()
}

fn number(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("{value} is no number"))
}

#[test]
fn every_model_is_sent_its_traffic_and_reported() {
    let folder = folder(
        r#""busy": (path: "classifier.onnx"),
           "ticking": (path: "adder.onnx", traffic: Periodic(every_ms: 20)),
           "random": (path: "adder.onnx", traffic: Poisson(per_second: 200))"#,
    );
    let [first, second] = [(); 2].map(|()| report(&folder, &[])["models"].take());
    assert_eq!(first["ticking"]["requests"], 10);
    assert_eq!(first["random"]["requests"], second["random"]["requests"]);
    for model in first.as_object().unwrap().values() {
        for key in ["requests", "per_second", "p50_ms", "load_ms", "cpu_seconds"] {
            assert!(number(&model[key]) > 0.0, "{key} of {model}");
        }
        for key in ["failed", "refused", "late", "unanswered"] {
            assert_eq!(model[key], 0, "{key} of {model}");
        }
        assert!(number(&model["p99_ms"]) >= number(&model["p50_ms"]));
        assert_eq!(model["execution_devices"], json!(["cpu"]));
        assert_ne!(model["cpus_seen"], json!([]));
    }
}

#[test]
fn the_text_has_the_plan_the_inputs_and_the_latencies() {
    let folder = folder(r#""sums": (path: "adder.onnx", shapes: {"b": [2, 3]})"#);
    let printed = bench(&folder, &["--shape", "a=5x3"]).text();
    let parts = [
        "model \"sums\"",
        "partition 0 on cpu",
        "b float32[5, 3]",
        "p99 ms",
    ];
    assert_mentions(&printed, &parts);
}

#[test]
fn every_request_of_an_overloaded_model_is_accounted_for() {
    let folder = folder(
        r#""flooded": (path: "classifier.onnx", shapes: {"image": [16, 3, 32, 32]},
            traffic: Periodic(every_ms: 0.1), queue: (max: 1), deadline_ms: 0.001)"#,
    );
    let report = report(&folder, &[]);
    let model = &report["models"]["flooded"];
    let [answered, refused, late] = ["requests", "refused", "late"].map(|key| number(&model[key]));
    assert!(answered > 0.0 && refused > 0.0, "{model}");
    assert_eq!((answered + refused, late), (2000.0, answered), "{model}");
}

#[test]
fn a_model_that_cannot_take_generated_inputs_asks_for_samples() {
    // A generated index is 1, which this table lacks.
    let mut graph = GraphBuilder::new(17);
    let index = graph.input("index", DType::I64, vec![1.into()]);
    let table = graph.tensor(models::noise(0, &[1, 4], 1.0));
    let row = graph.op("Gather", &[table, index]);
    graph.output("row", row);
    let folder = folder(r#""lookup": (path: "lookup.onnx")"#);
    folder.write("lookup.onnx", graph.build().unwrap().to_bytes());
    assert_mentions(&bench(&folder, &[]).failure(), &["lookup", "`samples`"]);

    for (name, index) in [("good.npz", 0i64), ("bad.npz", 9)] {
        let index = Tensor::new([1], vec![index]).unwrap();
        write_npz(folder.path(name), [("index", &index)]).unwrap();
    }
    let config = r#"Host(models: {"lookup": (path: "lookup.onnx",
        samples: ["good.npz", "bad.npz"], traffic: Periodic(every_ms: 4))})"#;
    folder.write("host.ron", config);
    let finished = bench(&folder, &["--format", "json"]);
    assert_mentions(&finished.stderr, &["lookup", "failed"]);
    let model = &finished.json()["models"]["lookup"];
    let [answered, failed] = ["requests", "failed"].map(|key| number(&model[key]));
    assert!(answered > 0.0 && failed > 0.0, "{model}");
    assert_eq!(answered + failed, 50.0);
}

#[test]
fn the_profile_and_the_timeline_show_the_operators() {
    let folder = folder(r#""net": (path: "classifier.onnx", traffic: Periodic(every_ms: 50))"#);
    let report = report(&folder, &["--profile", "--trace", "trace.json"]);
    let model = &report["models"]["net"];
    let rows = |key: &str| model[key].as_array().unwrap().iter();
    let total = |key| rows(key).map(|row| number(&row["ms"])).sum::<f64>();
    assert!((total("profile") / total("operators") - 1.0).abs() < 1e-9);
    let conv = rows("operators")
        .find(|row| row["label"] == "Conv")
        .unwrap();
    assert!(number(&conv["steps"]) >= 3.0 && number(&conv["gflop_per_second"]) > 0.0);

    let trace = std::fs::read(folder.path("trace.json")).unwrap();
    let trace: Value = serde_json::from_slice(&trace).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let count = |phase: &str, name: &str| {
        let is_named = |event: &&Value| event["name"].as_str().unwrap().starts_with(name);
        events
            .iter()
            .filter(is_named)
            .filter(|event| event["ph"] == phase)
            .count()
    };
    assert_eq!((count("b", "net"), count("e", "net")), (4, 4));
    assert!(count("X", "net: Conv") >= 4 * 3);
}

#[test]
fn mistakes_in_the_arguments_are_named() {
    let folder = folder(r#""sums": (path: "adder.onnx")"#);
    for wrong in [["--shape", "a"], ["--shape", "a=2x-3"], ["--format", "svg"]] {
        assert_eq!(bench(&folder, &wrong).status, Some(2), "{wrong:?}");
    }
    for seconds in ["0", "nan", "1e30"] {
        let finished = folder.coreloom(&["bench", "host.ron", "--seconds", seconds]);
        assert_eq!(finished.status, Some(2), "{seconds}");
    }
    for (wrong, expected) in [
        (["--shape", "c=1x3"], r#"["a", "b"]"#),
        (["--shape", "a=1x4"], "expects [rows, 3]"),
        (["--shape", "a=99999999999x3"], "limit"),
        (
            ["--trace", "absent/trace.json"],
            "cannot write absent/trace.json",
        ),
    ] {
        assert_mentions(&bench(&folder, &wrong).failure(), &[expected]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn models_are_seen_only_on_their_own_cpus() {
    let topology = Topology::live();
    let machine = topology.machine();
    let allowed: Vec<_> = machine.allowed().iter().collect();
    let (first, last) = (allowed[0], allowed[allowed.len() - 1]);
    let seen = |report: &Value, name: &str| -> CpuSet {
        let cpus = report["models"][name]["cpus_seen"].as_array().unwrap();
        cpus.iter()
            .map(|cpu| coreloom::CpuId(number(cpu) as u32))
            .collect()
    };

    let folder = folder(&format!(
        r#""a": (path: "classifier.onnx", place: ExplicitMask(cpus: "{first}")),
           "b": (path: "classifier.onnx", place: ExplicitMask(cpus: "{last}"))"#
    ));
    let masked = report(&folder, &[]);
    assert_eq!(seen(&masked, "a"), CpuSet::from_iter([first]));
    assert_eq!(seen(&masked, "b"), CpuSet::from_iter([last]));

    let mut command =
        folder.command(&["bench", "host.ron", "--seconds", "0.1", "--format", "json"]);
    let moved = finish(command.env("CORELOOM_MODEL_A_CPUS", last.to_string())).json();
    assert_eq!(seen(&moved, "a"), CpuSet::from_iter([last]));

    let model = r#"(path: "classifier.onnx", place: [Reserved(cores: 1), Shared])"#;
    folder.write(
        "host.ron",
        format!(r#"Host(models: {{"a": {model}, "b": {model}}})"#),
    );
    let plan = folder
        .coreloom(&["plan", "host.ron", "--format", "json"])
        .json();
    let reserved = report(&folder, &[]);
    for name in ["a", "b"] {
        let planned = plan["models"][name]["cpus"].as_array().unwrap();
        let is_planned = |cpu: coreloom::CpuId| planned.contains(&json!(cpu.0));
        assert!(seen(&reserved, name).iter().all(is_planned), "{reserved}");
    }
}
