//! The names in a config and in a model stay text in everything that the command writes.

use coreloom::DType;
use coreloom_graph::{GraphBuilder, dims};
use serde_json::Value;

use crate::support::{Folder, assert_mentions};

/// Would end a string, open a tag, start an entity, break a line and clear a terminal.
const NAME: &str = "é\"];<b>&lt;\\N\n\u{1b}[2J";

/// The model, its pool, device, input, dimension and nodes, and the machine all have the name.
fn folder() -> Folder {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input(NAME, DType::F32, dims![NAME, 4096]);
    let scores = graph.node("Softmax", &[x]).name(NAME).output();
    let y = graph.node("Tanh", &[scores]).name(NAME).output();
    graph.output(&format!("{NAME}!"), y);
    let folder = Folder::new();
    graph.save(folder.path("m.onnx")).unwrap();
    let config = format!(
        r#"Host(
            devices: {{{NAME:?}: (driver: Cpu(), unsupported_ops: ["Tanh"])}},
            pools: {{{NAME:?}: ()}},
            models: {{{NAME:?}: (path: "m.onnx", place: Pool({NAME:?}), run_on: Partition([{NAME:?}, "cpu"]))}},
        )"#
    );
    folder.write("host.ron", config);
    let machine = format!(r#"(version: 1, name: {NAME:?}, tiers: [(cpus: "0-1")])"#);
    folder.write("machine.ron", machine);
    folder
}

fn run(folder: &Folder, line: &str) -> String {
    let finished = folder.coreloom(&Vec::from_iter(line.split(' ')));
    for text in [&finished.stdout, &finished.stderr] {
        assert!(!text.contains('\u{1b}'), "{line}: {text:?}");
    }
    finished.text()
}

const PLAN: &str = "plan host.ron --topology machine.ron";

#[test]
fn in_pictures() {
    let folder = folder();
    for line in [PLAN, "topology machine.ron"] {
        let svg = run(&folder, &format!("{line} --format svg"));
        assert_mentions(&svg, &[r#"é"];&lt;b&gt;&amp;lt;\N\n\u{1b}[2J"#]);
        assert!(
            !svg.contains("<b>") && !svg.contains("&gt;&lt;\\N"),
            "{svg}"
        );
    }
    let dot = run(&folder, &format!("{PLAN} --format dot"));
    assert_mentions(&dot, &[r#""é\"];<b>&amp;lt;\\N\\n\\u{1b}[2J""#, "cut at"]);
    let unescaped = dot.replace(r"\\", "").replace("\\\"", "");
    let outside_quotes: String = unescaped.split('"').step_by(2).collect();
    assert!(!outside_quotes.contains(['é', '<', '&', 'J']), "{dot}");
}

#[test]
fn in_text_json_and_traces() {
    let folder = folder();
    let lines = [
        PLAN,
        "bench host.ron --seconds 0.05 --trace bench.json",
        "simulate host.ron --topology machine.ron --seconds 0.001 --trace simulate.json",
    ];
    for line in lines {
        run(&folder, line);
        let json = run(&folder, &format!("{line} --format json"));
        let json: Value = serde_json::from_str(&json).unwrap();
        assert!(json["models"][NAME].is_object(), "{line}: {json}");
    }
    for file in ["bench.json", "simulate.json"] {
        let trace = std::fs::read(folder.path(file)).unwrap();
        let trace: Value = serde_json::from_slice(&trace).unwrap();
        let events = trace["traceEvents"].as_array().unwrap();
        assert!(events.iter().any(|event| event["name"] == NAME), "{file}");
    }
    for line in [
        "run host.ron",
        "properties host.ron",
        "topology machine.ron",
    ] {
        run(&folder, line);
    }
}

#[test]
fn in_errors() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1]);
    let y = graph.node(NAME, &[x]).domain("custom", 1).output();
    graph.output("y", y);
    let folder = Folder::new();
    graph.save(folder.path("m.onnx")).unwrap();
    let error = folder.coreloom(&["plan", "m.onnx"]).failure();
    assert!(
        error.contains("<b>") && !error.contains('\u{1b}'),
        "{error:?}"
    );
}
