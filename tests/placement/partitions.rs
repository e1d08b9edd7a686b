//! How a plan shows a model that is split across devices.

use coreloom::DType;
use coreloom_graph::GraphBuilder;
use expect_test::expect;
use serde_json::json;

use super::config_text;
use crate::models::noise;
use crate::support::{Finished, Folder, assert_mentions};

/// Plans a chain of three nodes, whose middle one is on a device with CPUs of its own.
fn plan(format: &str) -> Finished {
    let mut graph = GraphBuilder::new(17);
    let input = graph.input("x", DType::F32, vec!["rows".into(), 64.into()]);
    let link = |value, name| graph.node("Softmax", &[value]).name(name).output();
    let output = ["first", "mid \"1\"", "last"].into_iter().fold(input, link);
    graph.output("y", output);
    let folder = Folder::new();
    folder.write("m.onnx", graph.build().unwrap().to_bytes());
    let config = r#"Host(
        devices: {"side": (driver: Cpu, cpus: "0-1")},
        models: {"m": (
            path: "m.onnx",
            run_on: Partition(["cpu", "side"]),
            assign: {"mid \"1\"": "side"},
            shapes: {"x": [8, 64]},
        )},
    )"#;
    folder.write("host.ron", config);
    folder.coreloom(&[
        "plan",
        "host.ron",
        "--topology",
        "rk3588",
        "--format",
        format,
    ])
}

#[test]
fn the_text_gives_each_cut_its_node_and_its_bytes() {
    expect![[r#"
        Rockchip RK3588: 8 CPUs, 8 cores

        host: loads, compiles and serves on 0-7

        model "m": 8 threads on CPUs 0-7, shared, priority Medium
          - Shared: every CPU that nobody holds exclusively
          - its device "side" has `cpus` 0-1, and so runs on 0-1
          - 1 stream of 8 threads, for Latency
          streams: [0-7]
          streams on side: [0-1]
          loops are split by Adaptive
          partition 0 on cpu (logical device 0): 1 node, 0 B
            Softmax×1
          partition 1 on side (logical device 1): 1 node, 0 B
            Softmax×1
            cut at "mid \"1\"" (Softmax): `assign` puts it on side
            2 KiB cross from partition 0
          partition 2 on cpu (logical device 0): 1 node, 0 B
            Softmax×1
            cut at "mid \"1\"" (Softmax): `assign` puts it on side
            2 KiB cross from partition 1
    "#]]
    .assert_eq(&plan("text").text());
}

#[test]
fn the_json_gives_each_partition_its_device_cpus_and_cut() {
    let plan = plan("json").json();
    let partitions = plan["models"]["m"]["partitions"].as_array().unwrap();
    let column = |at| json!(Vec::from_iter(partitions.iter().map(|it| it.pointer(at))));
    assert_eq!(column("/device"), json!(["cpu", "side", "cpu"]));
    assert_eq!(column("/logical_device"), json!([0, 1, 0]));
    assert_eq!(column("/cut/bytes"), json!([null, 2048, 2048]));
    assert_eq!(column("/depends_on/0/partition"), json!([null, 0, 1]));
    assert_eq!(partitions[1]["cut"]["node"], "mid \"1\"");
    assert_eq!(partitions[1]["cpus"], json!([0, 1]));
}

#[test]
fn the_dot_graph_joins_inputs_partitions_and_outputs() {
    expect![[r#"
        digraph plan {
          graph [fontname="sans-serif"]; edge [fontname="sans-serif"]; node [shape=box, fontname="sans-serif"];
          subgraph cluster_0 {
            label="m";
            m0i0 [shape=ellipse, label="x\nfloat32[rows, 64]"];
            m0o3 [shape=ellipse, label="y\nfloat32[rows, 64]"];
            m0p0 [label="partition 0, 0 B\ncpu (logical device 0)\nSoftmax×1"];
            m0i0 -> m0p0;
            m0p1 [label="partition 1, 0 B\nside (logical device 1)\nSoftmax×1\ncut at mid \"1\": `assign` puts it on side"];
            m0p0 -> m0p1 [label="2 KiB"];
            m0p2 [label="partition 2, 0 B\ncpu (logical device 0)\nSoftmax×1\ncut at mid \"1\": `assign` puts it on side"];
            m0p1 -> m0p2 [label="2 KiB"];
            m0p2 -> m0o3;
          }
        }
    "#]].assert_eq(&plan("dot").text());
}

#[test]
fn the_plan_weighs_shared_weights_once_against_the_memory_budget() {
    let mut graph = GraphBuilder::new(17);
    let input = graph.input("x", DType::F32, vec![1024.into(), 1024.into()]);
    let weight = graph.tensor(noise(1, &[1024, 1024], 1.0));
    let sum = graph.op("Add", &[input, weight]);
    graph.output("y", sum);
    let folder = Folder::new();
    folder.write("m.onnx", graph.build().unwrap().to_bytes());
    for (memory, verdict) in [("3 MiB", "is too small for"), ("7 MiB", "covers")] {
        let config = config_text(&format!("memory: {memory:?}"), &[("a", ""), ("b", "")]);
        folder.write("host.ron", config);
        let expected = format!("budget of {memory}, from `memory`, {verdict} the weights");
        assert_mentions(&folder.coreloom(&["plan", "host.ron"]).text(), &[&expected]);
    }
}
