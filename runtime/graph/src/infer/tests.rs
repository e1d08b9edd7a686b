//! Symbolic shapes and row mixing. `cargo xtask conformance` checks fixed shapes on ONNX's cases.

use coreloom_abi::DType;

use crate::{Graph, GraphBuilder, ValueId, dims};

type Build = fn(&mut GraphBuilder, ValueId) -> ValueId;

/// A graph from `x`, which is `float32[batch, len, 8]`, to `y`.
fn graph(build: Build) -> Graph {
    let mut model = GraphBuilder::new(18);
    let x = model.input("x", DType::F32, dims!["batch", "len", 8]);
    let y = build(&mut model, x);
    model.output("y", y);
    model.build().unwrap()
}

fn result(graph: &Graph) -> String {
    graph[graph.outputs[0]].to_string()
}

/// Applies `op` to `x` and some lists of integers.
fn with_lists(m: &mut GraphBuilder, op: &str, x: ValueId, lists: &[&[i64]]) -> ValueId {
    let lists: Vec<_> = lists.iter().map(|list| m.ints(list)).collect();
    m.op(op, &[&[x], &lists[..]].concat())
}

fn dim(m: &mut GraphBuilder, x: ValueId, axis: i64) -> ValueId {
    let shape = m.op("Shape", &[x]);
    with_lists(m, "Gather", shape, &[&[axis]])
}

fn split_heads(m: &mut GraphBuilder, x: ValueId) -> ValueId {
    let parts = [dim(m, x, 0), dim(m, x, 1), m.ints(&[-1, 4])];
    let shape = m.node("Concat", &parts).attr("axis", 0).output();
    m.op("Reshape", &[x, shape])
}

fn add_positions(m: &mut GraphBuilder, x: ValueId) -> ValueId {
    let table = m.constant([64, 8], vec![0f32; 512]);
    let inputs = [table, m.ints(&[0]), dim(m, x, 1)];
    let positions = m.op("Slice", &inputs);
    m.op("Add", &[x, positions])
}

fn branches(m: &mut GraphBuilder, x: ValueId) -> ValueId {
    let [then, otherwise] = [("then", 2), ("else", 3)].map(|(name, times)| {
        let mut body = m.body(name);
        let x = body.capture(m, x);
        let y = with_lists(&mut body, "Tile", x, &[&[1, 1, times]]);
        body.output(name, y);
        body
    });
    let condition = m.input("condition", DType::Bool, dims![]);
    let node = m.node("If", &[condition]).attr("then_branch", then);
    node.attr("else_branch", otherwise).output()
}

fn looping(m: &mut GraphBuilder, x: ValueId, step: Build) -> ValueId {
    let mut body = m.body("body");
    body.input("trip", DType::I64, dims![]);
    let more = body.input("more", DType::Bool, dims![]);
    let carried = body.input("carried", DType::F32, dims![1, 1, 8]);
    let next = step(&mut body, carried);
    body.output("more", more);
    body.output("next", next);
    let trips = m.scalar(3i64);
    m.node("Loop", &[trips])
        .input(None)
        .input(x)
        .attr("body", body)
        .output()
}

#[test]
fn shapes_stay_symbolic() {
    let cases: [(Build, &str); 12] = [
        (split_heads, "float32[batch, len, 2, 4]"),
        (add_positions, "float32[batch, len, 8]"),
        (
            |m, x| with_lists(m, "Reshape", x, &[&[-1, 4]]),
            "float32[2*batch*len, 4]",
        ),
        (
            |m, x| with_lists(m, "Pad", x, &[&[0, 1, 0, 0, 2, 0]]),
            "float32[batch, len+3, 8]",
        ),
        (
            |m, x| with_lists(m, "Slice", x, &[&[0], &[i64::MAX], &[1]]),
            "float32[batch, len, 8]",
        ),
        // `len` may be 0.
        (
            |m, x| with_lists(m, "Slice", x, &[&[0], &[1], &[1]]),
            "float32[batch, min(1,len), 8]",
        ),
        // Either may be 1.
        (|m, x| m.op("Squeeze", &[x]), "float32"),
        (|m, x| m.op("NonZero", &[x]), "int64[3, ?]"),
        (
            |m, x| m.node("Custom", &[x]).domain("mine", 1).output(),
            "unknown type",
        ),
        (branches, "float32[batch, len, ?]"),
        (
            |m, x| looping(m, x, |m, x| m.op("Neg", &[x])),
            "float32[batch, len, 8]",
        ),
        (
            |m, x| looping(m, x, |m, x| with_lists(m, "Tile", x, &[&[2, 1, 1]])),
            "float32",
        ),
    ];
    for (build, expected) in cases {
        assert_eq!(result(&graph(build)), expected);
    }
}

#[test]
fn gemm_takes_a_stack_of_rows() {
    for (a, transposed, expected) in [
        (dims![3], 0, "float32[5]"),
        (dims![3, "n"], 1, "float32[n, 5]"),
        (dims![2, "n", 3], 0, "float32[2, n, 5]"),
        (dims![2, 3, "n"], 1, "float32[2, n, 5]"),
    ] {
        let mut model = GraphBuilder::new(29);
        let a = model.input("a", DType::F32, a);
        let b = model.input("b", DType::F32, dims![3, 5]);
        let y = model.node("Gemm", &[a, b]).attr("transA", transposed);
        let y = y.output();
        model.output("y", y);
        let graph = model.build().unwrap();
        assert_eq!(graph[graph.outputs[0]].to_string(), expected);
    }
}

#[test]
fn input_shapes_fix_all_that_follows() {
    let fixed = graph(split_heads)
        .with_input_shapes(&[vec![3, 5, 8]])
        .unwrap();
    assert_eq!(result(&fixed), "float32[3, 5, 2, 4]");
    assert!(fixed.with_input_shapes(&[]).is_err());
}

#[test]
fn stale_annotations_are_replaced() {
    let mut stale = graph(|m, x| m.op("Relu", &[x]));
    let y = stale.outputs[0];
    (stale[y].ty, stale[y].shape) = (DType::F16.into(), Some(dims![1, 128, 8]));
    let fresh = Graph::from_bytes(stale.to_bytes()).unwrap();
    assert_eq!(result(&fresh), "float32[batch, len, 8]");
}

#[test]
fn graphs_that_keep_rows_apart_may_be_batched() {
    let cases: [Build; 6] = [
        split_heads,
        add_positions,
        |m, x| m.op("Softmax", &[x]),
        |m, x| with_lists(m, "ReduceMean", x, &[&[1]]),
        |m, x| {
            let turned = m.node("Transpose", &[x]).attr("perm", [0, 2, 1]).output();
            m.op("MatMul", &[x, turned])
        },
        |m, x| {
            let (shape, flat) = (
                m.op("Shape", &[x]),
                with_lists(m, "Reshape", x, &[&[-1, 8]]),
            );
            m.op("Reshape", &[flat, shape])
        },
    ];
    for build in cases {
        assert_eq!(graph(build).row_mixing(), None);
    }
}

#[test]
fn the_node_that_mixes_rows_is_named() {
    let cases: [(Build, &str); 8] = [
        (
            |m, x| m.node("Softmax", &[x]).attr("axis", 0).output(),
            "Softmax",
        ),
        (
            |m, x| m.node("DynamicQuantizeLinear", &[x]).outputs::<3>()[0],
            "one scale",
        ),
        (
            |m, x| with_lists(m, "Slice", x, &[&[-1], &[i64::MIN], &[0], &[-1]]),
            "Slice",
        ),
        (
            |m, x| with_lists(m, "Pad", x, &[&[1, 0, 0, -1, 0, 0]]),
            "Pad",
        ),
        (|m, x| with_lists(m, "Tile", x, &[&[2, 1, 1]]), "Tile"),
        (
            |m, x| {
                let mean = with_lists(m, "ReduceMean", x, &[&[0]]);
                m.op("Sub", &[x, mean])
            },
            "ReduceMean",
        ),
        (
            |m, x| {
                let (shape, turned) = (m.op("Shape", &[x]), m.op("Transpose", &[x]));
                m.op("Reshape", &[turned, shape])
            },
            "Reshape",
        ),
        (
            |m, x| {
                let count = dim(m, x, 0);
                let count = m.op("CastLike", &[count, x]);
                m.op("Div", &[x, count])
            },
            "CastLike",
        ),
    ];
    for (build, expected) in cases {
        let mixing = graph(build).row_mixing().expect(expected);
        assert!(
            mixing.node.is_some() && mixing.reason.contains(expected),
            "{mixing}"
        );
    }
    let turned = graph(|m, x| m.op("Transpose", &[x])).row_mixing().unwrap();
    assert!(turned.reason.starts_with("the output \"y\""), "{turned}");
    let fixed = graph(split_heads)
        .with_input_shapes(&[vec![1, 5, 8]])
        .unwrap();
    assert!(
        fixed
            .row_mixing()
            .unwrap()
            .reason
            .starts_with("the input \"x\"")
    );
}
