//! Any bytes as an ONNX file: they are refused, or give a graph that devices can be handed.

use coreloom_abi::DType;
use coreloom_graph::proto::{FunctionProto, ModelProto, SparseTensorProto};
use coreloom_graph::{Graph, GraphBuilder, dims};
use prost::Message;

use crate::{Target, device, nodes};

pub const TARGET: Target = Target {
    check,
    seeds: || {
        let built = (nodes::TARGET.seeds)().into_iter();
        let plain = built.filter_map(|choices| Some(nodes::build(&choices)?.0.to_bytes()));
        let unusual = [branching(), with_function_and_sparse_weight(branching())];
        plain.chain(unusual).collect()
    },
};

fn check(input: &[u8]) -> bool {
    let Ok(graph) = Graph::from_bytes(input.to_vec()) else {
        return false;
    };
    let shipped = Graph::from_model(graph.to_model()).unwrap();
    assert_eq!(shipped.nodes.len(), graph.nodes.len());
    device::exercise(&graph, &device::blank_inputs(&graph).unwrap_or_default());
    true
}

/// A `Scan`, then an `If` in a `Loop`, which reads values from both graphs around it.
fn branching() -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims!["n", 2]);
    let (weight, trips) = (graph.constant([2], vec![1f32; 2]), graph.scalar(3i64));
    let x = graph.op("Add", &[x, weight]);

    let mut row = graph.body("row");
    let entry = row.input("entry", DType::F32, dims![2]);
    let negated = row.op("Neg", &[entry]);
    row.output("negated", negated);
    let scan = graph.node("Scan", &[x]).attr("num_scan_inputs", 1);
    let x = scan.attr("body", row).output();

    let mut body = graph.body("body");
    body.input("trip", DType::I64, dims![]);
    let go = body.input("go", DType::Bool, dims![]);
    let state = body.input("state", DType::F32, dims!["n", 2]);
    let [then, otherwise] = ["Add", "Mul"].map(|op| {
        let mut branch = body.body(op);
        let operands = [branch.capture(&body, state), branch.capture(&graph, x)];
        let result = branch.op(op, &operands);
        branch.output(op, result);
        branch
    });
    let choice = body.node("If", &[go]).attr("then_branch", then);
    let next = choice.attr("else_branch", otherwise).output();
    body.output("go", go);
    body.output("next", next);
    let repeat = graph.node("Loop", &[trips]).input(None).input(x);
    let y = repeat.attr("body", body).output();
    graph.output("y", y);
    graph.build().unwrap().to_bytes()
}

/// Moves the last node into a function, and writes the first weight as a sparse one.
fn with_function_and_sparse_weight(model: Vec<u8>) -> Vec<u8> {
    let mut model = ModelProto::decode(&model[..]).unwrap();
    let graph = model.graph.as_mut().unwrap();
    let values = graph.initializer.remove(0);
    let mut indices = values.clone();
    (indices.raw_data, indices.int64_data) = (None, vec![0, 1]);
    indices.data_type = Some(DType::I64 as i32);
    graph.sparse_initializer.push(SparseTensorProto {
        values: Some(values),
        indices: Some(indices),
        dims: vec![2],
    });
    let call = graph.node.last_mut().unwrap();
    let mut inner = call.clone();
    inner.attribute[0].g = None;
    inner.attribute[0].ref_attr_name = inner.attribute[0].name.clone();
    call.op_type = Some("Repeat".into());
    model.functions.push(FunctionProto {
        name: call.op_type.clone(),
        input: call.input.clone(),
        output: call.output.clone(),
        opset_import: model.opset_import.clone(),
        node: vec![inner],
        ..FunctionProto::default()
    });
    model.encode_to_vec()
}
