//! Named cases. `random` holds the property test.

mod random;

use coreloom_abi::DType;

use super::*;
use crate::{GraphBuilder, Type, dims};

fn device(name: &str, graph: &Graph, unsupported: &[&str]) -> Candidate {
    let mut device = Candidate::new(name, "Cpu", vec![Ok(()); graph.nodes.len()]);
    device.unsupported_ops = unsupported.iter().map(|&op| op.into()).collect();
    device
}

fn split(graph: &Graph, devices: &[Candidate], assign: &[(&str, &str)]) -> Result<Vec<Partition>> {
    let assign = assign.iter().map(|&(node, on)| (node.into(), on.into()));
    partition(&Request {
        graph,
        devices,
        assign: &assign.collect(),
        replicate: true,
        estimate: &|_, graph| Ok(graph.weight_bytes()),
    })
}

/// Each partition as its device and the operators that it compiles.
fn outline(partitions: &[Partition]) -> String {
    let one = |partition: &Partition| {
        let ops: Vec<_> = partition.graph.nodes.iter().map(|it| &it.op[..]).collect();
        format!("{}:{}", partition.device, ops.join(","))
    };
    partitions.iter().map(one).collect::<Vec<_>>().join(" ")
}

/// Nodes in a row over 100 floats, where each `Mul` has 400 bytes of weights of its own.
fn chain(ops: &[&str]) -> Graph {
    let mut model = GraphBuilder::new(17);
    let mut x = model.input("x", DType::F32, dims![100]);
    for &op in ops {
        let weights = (op == "Mul").then(|| model.constant([100], vec![2f32; 100]));
        x = model.node(op, &[x]).input(weights).output();
    }
    model.output("y", x);
    model.build().unwrap()
}

#[test]
fn a_forbidden_operator_makes_three_partitions() {
    let graph = chain(&["Relu", "Mul", "Erf", "Neg"]);
    let devices = [device("a", &graph, &["Erf"]), device("b", &graph, &[])];
    let partitions = split(&graph, &devices, &[]).unwrap();
    assert_eq!(outline(&partitions), "0:Relu,Mul 1:Erf 0:Neg");
    let ids: Vec<_> = partitions.iter().map(|it| it.logical_device).collect();
    assert_eq!(ids, [0, 1, 0]);
    assert_eq!(partitions[0].cut, None);
    for partition in &partitions[1..] {
        let cut = partition.cut.as_ref().unwrap();
        assert_eq!((&cut.node[..], cut.bytes), ("Erf_2", 400));
        assert_eq!(cut.reason, "`unsupported_ops` of a lists Erf");
    }
}

#[test]
fn memory_cuts_a_graph_and_spare_devices_take_replicas() {
    let graph = chain(&["Mul", "Relu", "Mul", "Relu", "Mul"]);
    let mut devices = ["a", "b", "c", "d", "e"].map(|name| device(name, &graph, &[]));
    devices
        .iter_mut()
        .for_each(|it| it.memory_bytes = Some(800));
    devices[4].driver = "Other".into();
    let partitions = split(&graph, &devices, &[]).unwrap();
    assert_eq!(outline(&partitions), "0:Mul,Relu,Mul,Relu 1:Mul");
    for (partition, device) in partitions.iter().zip([2, 3]) {
        let logical_device = device;
        assert_eq!(
            partition.replicas,
            [Replica {
                device,
                logical_device
            }]
        );
    }
    let error = split(&graph, &devices[..1], &[]).unwrap_err();
    assert!(error.message.contains("raise `memory` of a"), "{error}");
}

#[test]
fn a_node_too_large_for_a_device_leaves_alone() {
    let graph = chain(&["Mul", "Relu", "Neg"]);
    let mut devices = [device("a", &graph, &[]), device("b", &graph, &[])];
    devices[0].memory_bytes = Some(399);
    assert_eq!(
        outline(&split(&graph, &devices, &[]).unwrap()),
        "1:Mul 0:Relu,Neg"
    );
}

#[test]
fn an_island_not_worth_its_copies_is_absorbed_unless_assigned() {
    let graph = chain(&["Erf", "Relu", "Erf"]);
    let mut devices = [device("gpu", &graph, &["Erf"]), device("cpu", &graph, &[])];
    devices[0].link = Some(Link {
        flops_per_second: 1e13,
        bytes_per_second: 1e10,
        latency_seconds: 1e-5,
    });
    let absorbed = split(&graph, &devices, &[]).unwrap();
    assert_eq!(outline(&absorbed), "1:Erf,Relu,Erf");
    assert!(absorbed[0].notes[0].contains("cost more than they gain"));

    let forced = split(&graph, &devices, &[("Relu_1", "gpu")]).unwrap();
    assert_eq!(outline(&forced), "1:Erf 0:Relu 1:Erf");
    devices[0].link = Some(Link {
        flops_per_second: 1e13,
        bytes_per_second: f64::INFINITY,
        latency_seconds: 0.0,
    });
    assert_eq!(
        outline(&split(&graph, &devices, &[]).unwrap()),
        outline(&forced)
    );
}

#[test]
fn prepared_weights_are_repeated_and_never_cross() {
    let mut model = GraphBuilder::new(17);
    let x = model.input("x", DType::F32, dims![2]);
    let stored = model.constant([2], vec![1f32, 2.0]);
    let weights = model.op("Identity", &[stored]);
    let first = model.op("Mul", &[x, weights]);
    let middle = model.op("Erf", &[first]);
    let last = model.op("Mul", &[middle, weights]);
    model.output("y", last);
    let graph = model.build().unwrap();
    let devices = [device("a", &graph, &["Erf"]), device("b", &graph, &[])];
    let partitions = split(&graph, &devices, &[]).unwrap();
    assert_eq!(outline(&partitions), "0:Identity,Mul 1:Erf 0:Identity,Mul");
    assert_eq!((partitions[0].ops.len(), partitions[2].ops.len()), (2, 1));
}

#[test]
fn no_cut_is_made_at_a_value_of_unknown_type() {
    let mut graph = chain(&["Relu", "Erf", "Neg", "Abs"]);
    let erf = graph.nodes[1].outputs[0].unwrap();
    graph[erf].ty = Type::Unknown;
    let mut devices = [device("a", &graph, &["Erf"]), device("b", &graph, &[])];
    assert_eq!(
        outline(&split(&graph, &devices, &[]).unwrap()),
        "0:Relu 1:Erf,Neg 0:Abs"
    );
    devices[1].unsupported_ops.push("Neg".into());
    let error = split(&graph, &devices, &[]).unwrap_err();
    assert!(
        error.message.starts_with("2 nodes must share a device"),
        "{error}"
    );
}

#[test]
fn every_unsupported_node_is_listed_once() {
    let graph = chain(&["Erf", "Relu", "Erf", "Neg"]);
    let mut devices = [device("a", &graph, &["Erf"]), device("b", &graph, &[])];
    devices[0].verdicts[3] = Err("too hard".into());
    devices[1].verdicts[3] = Err("far too hard".into());
    devices[1].supported_ops = vec!["Relu".into(), "Neg".into()];
    let expected = "\
no device can run 3 nodes of the model:
  Erf \"Erf_0\", \"Erf_2\"
    `unsupported_ops` of a lists Erf
    `supported_ops` of b does not list Erf
    remedy: take Erf out of `unsupported_ops` of a
  Neg \"Neg_3\"
    a refuses it: too hard
    b refuses it: far too hard
    remedy: add a device that supports it to `run_on`, such as one with the driver \
`OnnxRuntime()`, or export the model without it";
    assert_eq!(split(&graph, &devices, &[]).unwrap_err().message, expected);
}

#[test]
fn mistakes_in_rules_and_assignments_are_errors() {
    let graph = chain(&["Relu"]);
    let cases = [
        ("Rleu", ("Relu_0", "a"), "did you mean `Relu`?"),
        ("Erf", ("relu_0", "a"), "did you mean \"Relu_0\"?"),
        ("Erf", ("Relu_0", "b"), "add that device to `run_on`"),
        ("Relu", ("Relu_0", "a"), "`unsupported_ops` of a lists Relu"),
    ];
    for (forbidden, assignment, expected) in cases {
        let error = split(&graph, &[device("a", &graph, &[forbidden])], &[assignment]).unwrap_err();
        assert!(error.message.contains(expected), "{error}");
    }
}

#[test]
fn a_graph_without_nodes_is_one_partition() {
    let graph = chain(&[]);
    let partitions = split(&graph, &[device("a", &graph, &[])], &[]).unwrap();
    assert_eq!(
        (&partitions[0].inputs, &partitions[0].outputs),
        (&graph.inputs, &graph.outputs)
    );
}

#[test]
fn many_islands_are_absorbed_in_few_turns() {
    let graph = chain(&["Erf", "Relu"].repeat(1000));
    let mut devices = [device("gpu", &graph, &["Erf"]), device("cpu", &graph, &[])];
    devices[0].link = Some(Link {
        flops_per_second: 1e13,
        bytes_per_second: 1e10,
        latency_seconds: 1e-5,
    });
    // Each turn has the one partition that stays on the first device estimated.
    devices[0].memory_bytes = Some(u64::MAX);
    let (assign, turns) = ([("Relu_1".into(), "gpu".into())], std::cell::Cell::new(0));
    let partitions = partition(&Request {
        graph: &graph,
        devices: &devices,
        assign: &assign.into(),
        replicate: false,
        estimate: &|_, part| {
            turns.set(turns.get() + usize::from(part.nodes[0].name == "Relu_1"));
            Ok(0)
        },
    });
    assert_eq!(partitions.unwrap().len(), 3);
    assert!((100..200).contains(&turns.get()), "{turns:?}");
}
