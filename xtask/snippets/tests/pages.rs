//! Runs each page's examples beside the README's config, with a small model under every name.

use std::fs;
use std::path::Path;
use std::process::Command;

use coreloom::{DType, Tensor};
use coreloom_graph::{GraphBuilder, dims};

/// Each of its logits is the sum of the three colours' means.
fn stand_in() -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let image = graph.input("image", DType::F32, dims!["batch", 3, 224, 224]);
    let weight = graph.tensor(Tensor::new([3, 1000], vec![1f32; 3000]).unwrap());
    let means = graph.op("GlobalAveragePool", &[image]);
    let colours = graph.op("Flatten", &[means]);
    let logits = graph.op("MatMul", &[colours, weight]);
    graph.output("logits", logits);
    graph.build().unwrap().to_bytes()
}

fn follow(page: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| {
        let file = folder.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, bytes).unwrap();
    };
    let (_, rest) = include_str!("../../../README.md")
        .split_once("```ron")
        .unwrap();
    write("host.ron", rest.split_once("```").unwrap().0.as_bytes());
    let (repository, commit) = ("models--Xenova--all-MiniLM-L6-v2", "0".repeat(40));
    write(&format!("{repository}/refs/main"), commit.as_bytes());
    let cached = format!("{repository}/snapshots/{commit}/onnx/model.onnx");
    for name in ["resnet50.onnx", "minilm.onnx", &cached] {
        write(name, &stand_in());
    }

    let program = Path::new(env!("CARGO_BIN_EXE_xtask-snippets"));
    let mut run = Command::new(program);
    run.arg(page).current_dir(&folder);
    run.env("HF_HUB_CACHE", folder.path())
        .env("HF_HUB_OFFLINE", "1");
    // Cargo leaves the dylibs of the linked plugins there.
    run.env("CORELOOM_PLUGIN_PATH", program.with_file_name("deps"));
    let ended = run.output().unwrap();
    assert!(
        ended.status.success(),
        "{}",
        String::from_utf8_lossy(&ended.stderr)
    );
    String::from_utf8(ended.stdout).unwrap()
}

#[test]
fn the_readmes_example_prints_five_logits() {
    assert_eq!(follow("readme"), "[1.5, 1.5, 1.5, 1.5, 1.5]\n");
}

#[test]
fn the_library_pages_examples_run() {
    let printed = follow("library");
    for line in ["model \"search\"", "logits: [1, 1000]"] {
        assert!(printed.contains(line), "{printed}");
    }
}

#[test]
fn the_auto_pages_example_runs_a_tensor_that_is_on_the_device() {
    assert_eq!(follow("auto"), "[\"gpu\"] true\n");
}
