//! Computing 16-bit floats in `f32`, with casts where they enter and leave the graph.

use coreloom_abi::DType;
use coreloom_graph::{Graph, Node, Value, ValueId};

fn is_narrow(value: &Value) -> bool {
    matches!(value.dtype(), Some(DType::F16 | DType::BF16))
}

/// Changes the types of values only, so that each node can be judged as it would be built.
pub fn widen_types(graph: &mut Graph) {
    for value in graph.values.iter_mut().filter(|value| is_narrow(value)) {
        // A widened constant is a constant again once its cast is folded, but no operator
        // refuses a node for its values.
        (value.ty, value.constant) = (DType::F32.into(), None);
    }
}

/// Gives each 16-bit value an `f32` twin, which the nodes use in its place. Casts of constants are
/// left for folding.
pub fn widen(graph: &mut Graph) {
    let narrow: Vec<_> = (0..graph.values.len())
        .map(ValueId)
        .filter(|&id| is_narrow(&graph[id]))
        .collect();
    if narrow.is_empty() {
        return;
    }
    let (producers, mut twins) = (graph.producers(), vec![None; graph.values.len()]);
    let mut nodes = Vec::new();
    for id in narrow {
        let mut twin = Value::named(format!("{} as float32", graph[id].name));
        (twin.ty, twin.shape) = (DType::F32.into(), graph[id].shape.clone());
        let twin = *twins[id.0].insert(graph.add_value(twin));
        if producers[id.0].is_none() && (graph[id].constant.is_some() || graph.inputs.contains(&id))
        {
            nodes.push(cast(graph, id, twin));
        }
    }
    for mut node in std::mem::take(&mut graph.nodes) {
        if let Some(like) = node.input(1).filter(|_| node.is("CastLike")) {
            node.attributes
                .insert("to".into(), i64::from(graph[like].ty.element_code()).into());
            (node.op, node.inputs) = ("Cast".into(), node.inputs[..1].into());
        }
        // A node that names its output's type still writes that type, and so rounds as it should.
        let states_type = node.is("Cast")
            || node.is("ConstantOfShape")
            || node.int_or("output_dtype", 0) != Ok(0);
        let mut casts = Vec::new();
        for id in node.inputs.iter_mut().flatten() {
            *id = twins[id.0].unwrap_or(*id);
        }
        for id in node.outputs.iter_mut().flatten() {
            match twins[id.0] {
                Some(twin) if states_type => casts.push(cast(graph, *id, twin)),
                Some(twin) => {
                    if graph.outputs.contains(id) {
                        casts.push(cast(graph, twin, *id));
                    }
                    *id = twin;
                }
                None => {}
            }
        }
        nodes.push(node);
        nodes.extend(casts);
    }
    graph.nodes = nodes;
}

fn cast(graph: &Graph, from: ValueId, to: ValueId) -> Node {
    Node {
        name: graph[to].name.clone(),
        op: "Cast".into(),
        opset: 13,
        inputs: vec![Some(from)],
        outputs: vec![Some(to)],
        attributes: [("to".into(), i64::from(graph[to].ty.element_code()).into())].into(),
        ..Node::default()
    }
}
