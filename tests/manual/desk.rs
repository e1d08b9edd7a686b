//! The folder in which a page is followed, with small models in the place of those that it names.

use std::os::unix::fs::symlink;

use coreloom::{DType, Tensor, npy};
use coreloom_graph::{GraphBuilder, dims};

use crate::devices::bytes;
use crate::models::{noise, rectifier};
use crate::support::{Folder, repository};

/// A folder with the repository within reach and MiniLM in the hub's cache.
pub fn desk() -> Folder {
    let folder = Folder::new();
    symlink(repository(), folder.path("coreloom")).unwrap();
    symlink(repository().join("docs"), folder.path("docs")).unwrap();
    let (cache, commit) = ("hf/hub/models--Xenova--all-MiniLM-L6-v2", "0".repeat(40));
    folder.write(&format!("{cache}/refs/main"), &commit);
    folder.write(
        &format!("{cache}/snapshots/{commit}/onnx/model.onnx"),
        minilm(),
    );
    folder
}

/// The same, with the files that a page takes its reader to have.
pub fn desk_for(page: &str) -> Folder {
    let folder = desk();
    match page {
        "docs/commands.md" => add_models_and_arrays(&folder),
        "docs/devices.md" => {
            folder.write("resnet50.onnx", resnet50());
            folder.write("determinant.onnx", determinant());
        }
        _ => {}
    }
    folder
}

fn add_models_and_arrays(folder: &Folder) {
    let mut graph = GraphBuilder::new(17);
    let inputs = ["input_ids", "mask"].map(|name| graph.input(name, DType::F32, dims![2, 3]));
    let sum = graph.op("Add", &inputs);
    graph.output("sum", sum);
    graph.save(folder.path("search.onnx")).unwrap();
    folder.write("host.ron", r#"(models: {"search": (path: "search.onnx")})"#);
    folder.write("resnet50.onnx", rectifier());
    for name in ["photo.npy", "ids.npy"] {
        symlink(
            repository().join("tests/data/unusual.npy"),
            folder.path(name),
        )
        .unwrap();
    }
    let mask = Tensor::new([2, 3], vec![1f32; 6]).unwrap();
    npy::write_npz(folder.path("masks.npz"), [("mask", &mask)]).unwrap();
}

/// It has MiniLM's first input, and enough work for a request to need the workers.
fn minilm() -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let ids = graph.input(
        "input_ids",
        DType::I64,
        vec!["batch".into(), "length".into()],
    );
    let [table, weight] = [[2, 512], [512, 1024]].map(|shape| graph.tensor(noise(1, &shape, 1.0)));
    let embedded = graph.op("Gather", &[table, ids]);
    let states = graph.op("MatMul", &[embedded, weight]);
    graph.output("states", states);
    bytes(&graph)
}

/// It ends as ResNet-50 does, and weighs about as much.
fn resnet50() -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let image = graph.input("image", DType::F32, dims!["batch", 3, 224, 224]);
    let stem = graph.constant([2048, 3, 1, 1], vec![0f32; 2048 * 3]);
    let stem = graph.node("Conv", &[image, stem]);
    let mut features = stem.attr("strides", vec![32, 32]).output();
    for _ in 0..5 {
        let weight = graph.constant([2048, 2048, 1, 1], vec![0f32; 2048 * 2048]);
        features = graph.op("Conv", &[features, weight]);
    }
    let pool = graph.node("GlobalAveragePool", &[features]);
    let pooled = pool.name("/global_pool/pool/GlobalAveragePool").output();
    let flat = graph.op("Flatten", &[pooled]);
    let weight = graph.constant([2048, 1000], vec![0f32; 2048 * 1000]);
    let logits = graph.op("Gemm", &[flat, weight]);
    graph.output("logits", logits);
    bytes(&graph)
}

fn determinant() -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![2, 2]);
    let y = graph.node("Det", &[x]).name("Det_0").output();
    graph.output("y", y);
    bytes(&graph)
}
