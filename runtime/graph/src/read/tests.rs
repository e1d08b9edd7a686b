//! Files as exporters write them, and files that are not what they should be.

use std::fs;

use coreloom_abi::DType;

use super::*;
use crate::proto::attribute_proto::AttributeType;
use crate::proto::*;
use crate::{Dim, GraphBuilder, dims};

/// `y = relu(x * w)`, where `w` is 512 twos.
fn sample() -> Graph {
    let mut model = GraphBuilder::new(17);
    let x = model.input("x", DType::F32, dims!["batch", 512]);
    let w = model.constant([512], vec![2f32; 512]);
    let product = model.op("Mul", &[x, w]);
    let y = model.op("Relu", &[product]);
    model.output("y", y);
    model.build().unwrap()
}

fn edited(edit: impl FnOnce(&mut ModelProto)) -> Vec<u8> {
    let mut model = ModelProto::decode(&sample().to_bytes()[..]).unwrap();
    edit(&mut model);
    model.encode_to_vec()
}

fn with_graph(edit: impl FnOnce(&mut GraphProto)) -> Result<Graph> {
    Graph::from_bytes(edited(|model| edit(model.graph.as_mut().unwrap())))
}

fn node(op: &str, inputs: &[&str], outputs: &[&str]) -> NodeProto {
    NodeProto {
        op_type: Some(op.into()),
        input: inputs.iter().map(|&name| name.into()).collect(),
        output: outputs.iter().map(|&name| name.into()).collect(),
        ..Default::default()
    }
}

fn attribute(name: &str, kind: AttributeType) -> AttributeProto {
    AttributeProto {
        name: Some(name.into()),
        r#type: Some(kind as i32),
        ..Default::default()
    }
}

fn weights(graph: &Graph) -> Vec<f32> {
    graph
        .constant_input(&graph.nodes[0], 1)
        .unwrap()
        .to_f32s()
        .unwrap()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.message.contains(expected), "{error}");
}

#[test]
fn a_device_gets_the_same_graph_and_the_same_memory() {
    let graph = sample();
    let shipped = Graph::from_model(graph.to_model()).unwrap();
    assert_eq!(shipped, graph);
    let address = |graph: &Graph| {
        graph
            .constant_input(&graph.nodes[0], 1)
            .unwrap()
            .bytes
            .as_ptr()
    };
    assert_eq!(address(&shipped), address(&graph));
}

#[test]
fn other_spellings_give_the_same_graph() {
    let edits: [fn(&mut GraphProto); 5] = [
        |graph| graph.node.reverse(),
        |graph| graph.node[0].domain = Some("ai.onnx".into()),
        |graph| graph.node[1].input.push(String::new()),
        |graph| {
            let name = graph.initializer[0].name.clone();
            graph.input.push(ValueInfoProto {
                name,
                ..Default::default()
            });
        },
        |graph| {
            let mut tensor = graph.initializer.remove(0);
            (tensor.raw_data, tensor.float_data) = (None, vec![2.0; 512]);
            let mut constant = node("Constant", &[], &[tensor.name()]);
            constant
                .attribute
                .push(attribute("value", AttributeType::Tensor));
            constant.attribute[0].t = Some(tensor.into());
            graph.node.insert(0, constant);
        },
    ];
    for edit in edits {
        assert_eq!(with_graph(edit).unwrap().to_bytes(), sample().to_bytes());
    }
}

#[test]
fn half_precision_and_sparse_weights_are_read() {
    let half = with_graph(|graph| {
        let tensor = &mut graph.initializer[0];
        (tensor.data_type, tensor.raw_data) = (Some(DType::F16 as i32), None);
        tensor.int32_data = vec![0x4000; 512];
    });
    assert_eq!(weights(&half.unwrap()), [2.0; 512]);

    let sparse = |index| {
        with_graph(|graph| {
            let mut values = graph.initializer.remove(0);
            (values.dims, values.raw_data, values.float_data) = (vec![1], None, vec![5.0]);
            let mut indices = values.clone();
            (indices.data_type, indices.int64_data) = (Some(DType::I64 as i32), vec![index]);
            graph.sparse_initializer.push(SparseTensorProto {
                values: Some(values),
                indices: Some(indices),
                dims: vec![512],
            });
        })
    };
    assert_eq!(weights(&sparse(1).unwrap())[..3], [0.0, 5.0, 0.0]);
    assert_fails(sparse(512), "sparse indices");
}

#[test]
fn open_dimensions_have_several_spellings() {
    use tensor_shape_proto::dimension::Value::{DimParam, DimValue};
    for spelling in [Some(DimValue(-1)), Some(DimParam("?".into())), None] {
        let graph = with_graph(|graph| {
            let Some(type_proto::Value::TensorType(tensor)) =
                &mut graph.input[0].r#type.as_mut().unwrap().value
            else {
                unreachable!()
            };
            tensor.shape.as_mut().unwrap().dim[0].value = spelling;
        });
        let graph = graph.unwrap();
        assert_eq!(
            graph[graph.outputs[0]].shape,
            Some(vec![Dim::Unknown, 512.into()])
        );
    }
}

#[test]
fn a_broken_graph_is_named_for_its_fault() {
    type Edit = fn(&mut GraphProto);
    let cases: [(Edit, &str); 7] = [
        (|graph| graph.node[0].input[0] = "y".into(), "cycle"),
        (|graph| graph.node[0].input[0] = "z".into(), "\"z\" is used"),
        (
            |graph| graph.node[0].output[0] = "y".into(),
            "defined twice",
        ),
        (
            |graph| graph.initializer[0].dims = vec![511],
            "needs 2044 bytes",
        ),
        (|graph| graph.initializer[0].dims = vec![-1], "negative"),
        (
            |graph| graph.initializer[0].dims = vec![1; 33],
            "33 dimensions",
        ),
        (
            |graph| graph.initializer[0].dims = vec![1 << 40, 1 << 40],
            "limit of 64 GiB",
        ),
    ];
    for (edit, expected) in cases {
        assert_fails(with_graph(edit), expected);
    }
    let future = edited(|model| model.opset_import[0].version = Some(99));
    assert_fails(Graph::from_bytes(future), "its opset is 99");
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let whole = sample().to_bytes();
    let cases: [(&[u8], &str); 6] = [
        (b"", "empty"),
        (&whole[..1000], "truncated"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid",
            "Git LFS pointer",
        ),
        (b"\x40\0\0\0\0\0\0\0{\"w\":{\"dtype\"", "safetensors"),
        (b"<!DOCTYPE html>", "web page"),
        (b"Host(models: {})", "not an ONNX model"),
    ];
    for (bytes, expected) in cases {
        assert_fails(Graph::from_bytes(bytes.to_vec()), expected);
    }
    assert_fails(Graph::load(std::env::temp_dir()), "not a regular file");
}

/// `f(a) = neg(leaky_relu(a, alpha = @slope))`, where `slope` is 0.5 by default.
fn leaky() -> FunctionProto {
    let mut first = node("LeakyRelu", &["a"], &["between"]);
    first
        .attribute
        .push(attribute("alpha", AttributeType::Float));
    first.attribute[0].ref_attr_name = Some("slope".into());
    FunctionProto {
        name: Some("f".into()),
        input: vec!["a".into()],
        output: vec!["b".into()],
        attribute_proto: vec![AttributeProto {
            f: Some(0.5),
            ..attribute("slope", AttributeType::Float)
        }],
        node: vec![first, node("Neg", &["between"], &["b"])],
        ..Default::default()
    }
}

/// A model that calls `f` twice, the second time with a slope of 0.25.
fn calling(functions: Vec<FunctionProto>) -> Vec<u8> {
    edited(|model| {
        let mut calls = vec![
            node("f", &["x"], &["between"]),
            node("f", &["between"], &["y"]),
        ];
        calls[1].attribute = vec![AttributeProto {
            f: Some(0.25),
            ..attribute("slope", AttributeType::Float)
        }];
        let graph = model.graph.as_mut().unwrap();
        (graph.node, graph.initializer) = (calls, Vec::new());
        model.functions = functions;
    })
}

#[test]
fn functions_are_inlined() {
    let graph = Graph::from_bytes(calling(vec![leaky()])).unwrap();
    let ops: Vec<_> = graph
        .nodes
        .iter()
        .map(|it| (&it.op[..], it.float("alpha").unwrap()))
        .collect();
    assert_eq!(
        ops,
        [
            ("LeakyRelu", Some(0.5)),
            ("Neg", None),
            ("LeakyRelu", Some(0.25)),
            ("Neg", None)
        ]
    );
    assert_eq!(graph[graph.outputs[0]].to_string(), "float32[batch, 512]");

    let mut recursive = leaky();
    recursive.node[1].op_type = Some("f".into());
    assert_fails(Graph::from_bytes(calling(vec![recursive])), "calls itself");
}

/// A model whose weights are at offset 3 of `location`, and the contents of that file.
fn external(location: &str) -> (Vec<u8>, Vec<u8>) {
    let mut shipped = sample().to_model();
    let mut model = ModelProto::decode(shipped.proto).unwrap();
    let entries = &mut model.graph.as_mut().unwrap().initializer[0].external_data;
    (entries[0].value, entries[1].value) = (Some(location.into()), Some("3".into()));
    (
        model.encode_to_vec(),
        [&[0; 3], &shipped.weights.remove(0).1[..]].concat(),
    )
}

#[test]
fn external_data_is_found_beside_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let (path, data_path) = (folder.path().join("m.onnx"), folder.path().join("m.data"));
    let (model, data) = external("m.data");
    fs::write(&path, &model).unwrap();
    assert_eq!(external_files(&path).unwrap(), ["m.data"]);
    assert_fails(Graph::load(&path), "\"m.data\" is missing");
    assert_fails(Graph::from_bytes(model), "loaded from its file");
    fs::write(&data_path, &data[..100]).unwrap();
    assert_fails(Graph::load(&path), "truncated");
    fs::write(&data_path, &data).unwrap();
    let graph = Graph::load(&path).unwrap();
    // Giving the pages back loses nothing.
    drop(graph.to_model());
    assert_eq!(weights(&graph), [2.0; 512]);
    drop(graph);

    for outside in ["../m.data", data_path.to_str().unwrap()] {
        fs::write(&path, external(outside).0).unwrap();
        assert_fails(Graph::load(&path), "outside the model's folder");
        assert_fails(external_files(&path), "outside the model's folder");
    }
}

#[cfg(unix)]
#[test]
fn only_the_hub_caches_links_may_leave_the_folder() {
    use std::os::unix::fs::symlink;
    let cache = tempfile::tempdir().unwrap();
    let repository = cache.path().join("models--a--b");
    let (blobs, snapshot) = (
        repository.join("blobs"),
        repository.join("snapshots/1/onnx"),
    );
    fs::create_dir_all(&blobs).unwrap();
    fs::create_dir_all(&snapshot).unwrap();
    let (model, data) = external("m.data");
    for (name, blob, bytes) in [("m.onnx", "1", &model), ("m.data", "2", &data)] {
        fs::write(blobs.join(blob), bytes).unwrap();
        symlink(format!("../../../blobs/{blob}"), snapshot.join(name)).unwrap();
    }
    let shortcut = cache.path().join("shortcut.onnx");
    symlink(snapshot.join("m.onnx"), &shortcut).unwrap();
    for path in [snapshot.join("m.onnx"), shortcut] {
        assert_eq!(weights(&Graph::load(path).unwrap()), [2.0; 512]);
    }

    let elsewhere = tempfile::tempdir().unwrap();
    fs::write(elsewhere.path().join("m.onnx"), &model).unwrap();
    symlink(blobs.join("2"), elsewhere.path().join("m.data")).unwrap();
    assert_fails(
        Graph::load(elsewhere.path().join("m.onnx")),
        "outside the model's folder",
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_dropped_weight_gives_its_pages_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("resident.onnx");
    let mut model = GraphBuilder::new(17);
    let w = model.constant([8 << 20], vec![1u8; 8 << 20]);
    model.output("w", w);
    model.save(&path).unwrap();
    let resident_kib = || -> usize {
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, entry) = maps.split_once("resident.onnx").unwrap();
        let (_, rest) = entry.split_once("Rss:").unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    };
    let graph = Graph::load(&path).unwrap();
    let shipped = graph.to_model();
    assert!(
        shipped.weights[0]
            .1
            .iter()
            .step_by(4096)
            .all(|&byte| byte == 1)
    );
    assert!(resident_kib() >= 8 << 10);
    drop(shipped);
    assert!(resident_kib() < 4 << 10);
}
