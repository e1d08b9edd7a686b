//! Files past the stated limits are refused by name, in a process with little memory and time.
//! Most are a few kilobytes that would otherwise ask for gigabytes.

use std::os::unix::process::CommandExt;

use coreloom::DType;
use coreloom_graph::GraphBuilder;
use coreloom_graph::proto::attribute_proto::AttributeType;
use coreloom_graph::proto::tensor_proto::DataLocation;
use coreloom_graph::proto::*;
use prost::Message;

use crate::support::{Finished, Folder, assert_mentions, finish};

/// Runs the command with 1 GiB of memory, not counting mapped files, and a minute of CPU time.
fn capped(folder: &Folder, args: &[&str]) -> Finished {
    let cap = || {
        for (resource, most) in [(libc::RLIMIT_DATA, 1 << 30), (libc::RLIMIT_CPU, 60)] {
            let (rlim_cur, rlim_max) = (most, most);
            // SAFETY: the pointer is valid for the call.
            if unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur, rlim_max }) } != 0 {
                return Err(std::io::Error::last_os_error());
            }
        }
        Ok(())
    };
    let mut command = folder.command(args);
    // SAFETY: `cap` only makes system calls, which is all that is allowed after a fork.
    finish(unsafe { command.pre_exec(cap) })
}

#[track_caller]
fn assert_refused(model: &[u8], causes: &[&str]) {
    let folder = Folder::new();
    folder.write("m.onnx", model);
    folder.write("data", vec![0; 1 << 20]);
    assert_mentions(&capped(&folder, &["plan", "m.onnx"]).failure(), causes);
}

/// `y = x` for an input of 32 dimensions with names of this length, as edited.
fn model(name_len: usize, edit: impl FnOnce(&mut GraphProto, &mut Vec<FunctionProto>)) -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let dim = "n".repeat(name_len).as_str().into();
    let x = graph.input("x", DType::F32, vec![dim; 32]);
    let y = graph.op("Identity", &[x]);
    graph.output("y", y);
    let mut model = ModelProto::decode(&graph.build().unwrap().to_bytes()[..]).unwrap();
    edit(model.graph.as_mut().unwrap(), &mut model.functions);
    model.encode_to_vec()
}

fn node(op: &str, input: &str, outputs: impl IntoIterator<Item = String>) -> NodeProto {
    NodeProto {
        op_type: Some(op.into()),
        input: vec![input.into()],
        output: outputs.into_iter().collect(),
        ..Default::default()
    }
}

fn names(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("v{number}"))
}

fn attribute(name: String, kind: AttributeType) -> AttributeProto {
    AttributeProto {
        name: Some(name),
        r#type: Some(kind as i32),
        ..Default::default()
    }
}

fn tensor(dtype: DType, dims: Vec<i64>) -> TensorProto {
    let data_type = Some(dtype as i32);
    TensorProto {
        data_type,
        dims,
        ..Default::default()
    }
}

/// A field of protobuf that holds `content`.
fn field(number: u32, content: Vec<u8>) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(number, &content, &mut bytes);
    bytes
}

/// `content` inside the fields of these numbers, the outermost first.
fn within(path: &[u32], content: Vec<u8>) -> Vec<u8> {
    (path.iter().rev()).fold(content, |inner, &number| field(number, inner))
}

#[test]
fn a_description_out_of_proportion_to_its_file() {
    // The path to a list, the path to the innermost field of an item, and the file's MiB.
    let cases: [(&str, &[u32], &[u32], usize); 10] = [
        ("tensors", &[7], &[5], 4),
        ("attributes", &[7, 1], &[5], 4),
        ("nodes of one attribute", &[7], &[1, 5], 1),
        ("names", &[7, 1], &[2], 4),
        ("stated values", &[7], &[13], 6),
        (
            "stated values of one dimension",
            &[7],
            &[13, 2, 1, 2, 1],
            12,
        ),
        ("functions", &[], &[25], 4),
        ("training", &[], &[20], 2),
        ("sharding", &[7, 1, 10], &[2], 4),
        ("metadata", &[], &[14], 8),
    ];
    for (what, list, item, mib) in cases {
        println!("{what}");
        let item = within(item, Vec::new());
        let file = within(list, item.repeat((mib << 20) / item.len()));
        let limit = format!("{} MiB", 256 + 8 * (file.len() >> 20));
        assert_refused(&file, &["its description", &limit]);
    }
    // Each of these bytes would be an int64.
    let packed = within(&[7, 5, 7], vec![0; 40 << 20]);
    assert_refused(&packed, &["its description", "576 MiB"]);
}

#[test]
fn size_nodes_and_nesting() {
    let folder = Folder::new();
    let file = std::fs::File::create(folder.path("m.onnx")).unwrap();
    file.set_len(1 << 31).unwrap();
    let error = capped(&folder, &["plan", "m.onnx"]).failure();
    assert_mentions(&error, &["cannot exceed 2 GiB"]);

    let weight = within(&[7, 5, 9], vec![0; 4 << 20]);
    let nodes = field(7, field(1, Vec::new()).repeat(1_000_001));
    assert_refused(&[weight, nodes].concat(), &["1000000 nodes"]);
    let nest = |graph, _| field(1, field(5, field(6, graph)));
    let deep = field(7, (0..2000).fold(Vec::new(), nest));
    assert_refused(&deep, &["nest deeper than the limit of 24"]);
}

#[test]
fn rank_and_tensor_size() {
    for (dims, cause) in [
        (vec![1; 33], "33 dimensions; the limit is 32"),
        (vec![1 << 17, (1 << 17) + 1], "limit of 64 GiB"),
        (vec![1 << 40; 2], "limit of 64 GiB"),
        (vec![1 << 33], "but the file gives 0"),
    ] {
        let weight = tensor(DType::F32, dims);
        assert_refused(&model(1, |it, _| it.initializer.push(weight)), &[cause]);
    }
}

#[test]
fn constants_that_are_larger_in_memory() {
    let causes = ["sparse tensors and external attributes", "1024 MiB"];
    let sparse = |name| {
        let mut values = tensor(DType::F32, vec![0]);
        values.name = Some(name);
        SparseTensorProto {
            values: Some(values),
            indices: Some(tensor(DType::I64, vec![0])),
            dims: vec![150 << 20],
        }
    };
    let many = names(100).map(sparse).collect();
    assert_refused(&model(1, |it, _| it.sparse_initializer = many), &causes);

    let mut external = tensor(DType::U8, vec![1 << 20]);
    external.set_data_location(DataLocation::External);
    external.external_data = vec![StringStringEntryProto {
        key: Some("location".into()),
        value: Some("data".into()),
    }];
    let alias = |name| AttributeProto {
        t: Some(external.clone().into()),
        ..attribute(name, AttributeType::Tensor)
    };
    let many = names(5000).map(alias).collect();
    assert_refused(&model(1, |it, _| it.node[0].attribute = many), &causes);
}

#[test]
fn functions_that_multiply_what_is_small_in_the_file() {
    let mut leaf = node("Identity", "a", []);
    leaf.attribute = vec![attribute("many".into(), AttributeType::Tensors)];
    leaf.attribute[0].tensors = vec![TensorProto::default(); 20_000];
    let function = |level: usize| FunctionProto {
        name: Some(format!("f{level}")),
        input: vec!["a".into()],
        node: match level {
            0 => vec![leaf.clone()],
            _ => vec![node(&format!("f{}", level - 1), "a", []); 2],
        },
        ..Default::default()
    };
    let doubling = model(1, |graph, functions| {
        functions.extend((0..=20).map(function));
        graph.node.push(node("f20", "x", []));
    });
    assert_refused(&doubling, &["the calls of its functions", "256 MiB"]);
}

#[test]
fn many_bodies_that_each_read_another_value() {
    let body = |name: String| {
        let mut body = GraphProto::default();
        body.node.push(node("Identity", &name, []));
        AttributeProto {
            g: Some(body.into()),
            ..attribute(name, AttributeType::Graph)
        }
    };
    let bodies = names(10_000).map(body).collect();
    let crowded = model(1, |it, _| it.node[0].attribute = bodies);
    assert_refused(&crowded, &["the outer values of its bodies", "256 MiB"]);
}

#[test]
fn long_shapes_that_are_copied_often() {
    let edits: [fn(&mut GraphProto); 3] = [
        |it| (it.node).extend(names(20_000).map(|name| node("Identity", "x", [name]))),
        |it| it.node.push(node("Split", "x", names(20_000))),
        |it| {
            it.output[0].r#type = None;
            it.output = vec![it.output[0].clone(); 20_000];
        },
    ];
    for edit in edits {
        let copying = model(4000, |it, _| edit(it));
        assert_refused(&copying, &["working out its shapes", "512 MiB"]);
    }
}

#[test]
fn small_numbers_that_inference_follows() {
    let causes = ["working out its shapes", "512 MiB"];
    let small = |name| TensorProto {
        name: Some(name),
        raw_data: Some(vec![0; 128].into()),
        ..tensor(DType::U8, vec![128])
    };
    let many = names(140_000).map(small).collect();
    assert_refused(&model(1, |it, _| it.initializer = many), &causes);
}

#[test]
fn one_data_file_under_many_names() {
    let alias = |(number, name): (usize, String)| {
        let dots = (0..15).map(|bit| ["./", ".//"][number >> bit & 1]);
        let mut external = tensor(DType::U8, vec![1]);
        external.name = Some(name);
        external.set_data_location(DataLocation::External);
        external.external_data = vec![StringStringEntryProto {
            key: Some("location".into()),
            value: Some(String::from_iter(dots) + "data"),
        }];
        external
    };
    let many = names(16_385).enumerate().map(alias).collect();
    assert_refused(
        &model(1, |it, _| it.initializer = many),
        &["16384 data files"],
    );
}

#[test]
fn a_long_preparation_of_a_weight_that_many_partitions_read() {
    let mut graph = GraphBuilder::new(17);
    let mut x = graph.input("x", DType::F32, vec![1.into()]);
    let mut weight = graph.scalar(1f32);
    for _ in 0..3000 {
        weight = graph.op("Neg", &[weight]);
    }
    for _ in 0..3000 {
        let sum = graph.op("Add", &[x, weight]);
        x = graph.op("Relu", &[sum]);
    }
    graph.output("y", x);
    let folder = Folder::new();
    graph.save(folder.path("m.onnx")).unwrap();
    let devices = r#"{"cpu": (driver: Cpu(), unsupported_ops: ["Relu"])}"#;
    let config = format!(r#"(devices: {devices}, models: {{"m": (path: "m.onnx")}})"#);
    folder.write("host.ron", config);
    let error = capped(&folder, &["plan", "host.ron"]).failure();
    assert_mentions(&error, &["its partitions repeat", "256 MiB"]);
}

#[test]
fn machines_and_configs() {
    let folder = Folder::new();
    let refusal = |args: &[&str]| capped(&folder, args).failure();
    assert_mentions(&refusal(&["plan", "/dev/zero"]), &["at most 4 MiB"]);
    assert_mentions(&refusal(&["topology", "/dev/zero"]), &["at most 1 MiB"]);
    let tiers = r#"(cpus: "0-65535"),"#.repeat(20_000);
    folder.write("wide.ron", format!("(version: 1, tiers: [{tiers}])"));
    assert_mentions(&refusal(&["topology", "wide.ron"]), &["1 to 8192 CPUs"]);

    let caches = "(),".repeat(50_000);
    let text = format!(r#"(version: 1, tiers: [(cpus: "0-8191")], l2: [{caches}])"#);
    folder.write("caches.ron", text);
    let shown = capped(&folder, &["topology", "caches.ron"]).text();
    assert_mentions(&shown, &["0-8191"]);

    folder.write("root/sys/devices/system/cpu/online", "0-65535");
    let shown = capped(&folder, &["topology", "--sysroot", "root"]).text();
    assert_mentions(&shown, &["online is missing or impossible"]);

    folder.write("deep/proc/self/mounts", "none /cgroup cgroup2 rw 0 0");
    folder.write(
        "deep/proc/self/cgroup",
        format!("0::{}", "/a".repeat(1 << 20)),
    );
    let mut pipe = std::process::Command::new("mkfifo");
    assert!(
        pipe.arg(folder.path("deep/proc/cpuinfo"))
            .status()
            .unwrap()
            .success()
    );
    let shown = capped(&folder, &["topology", "--sysroot", "deep"]).text();
    assert_mentions(&shown, &["/proc/cpuinfo: not a regular file"]);
}
