//! Which nodes ONNX Runtime can run. It has no way to ask, so each form of node is loaded alone.

use std::collections::{BTreeMap, HashMap};

use coreloom_abi::{Refusal, Result};
use coreloom_graph::{Attribute, Graph, Node, Type};

use crate::api::Runtime;
use crate::session;

/// Larger constants are weights, whose elements have no bearing on the answer.
const SMALL_BYTES: usize = 1024;

/// Keeps the search among the accepted forms of an operator short, whatever the model.
const REMEMBERED_FORMS: usize = 64;

/// What picks a kernel: the operator, and the type of each input and output.
type Signature = (String, Vec<Option<Type>>, Vec<Option<Type>>);

pub fn refusals(runtime: Runtime, graph: &Graph) -> Vec<Refusal> {
    let mut accepted: HashMap<Signature, Vec<&BTreeMap<String, Attribute>>> = HashMap::new();
    let mut refusals = Vec::new();
    for (position, node) in graph.nodes.iter().enumerate() {
        let forms = accepted.entry(signature(graph, node)).or_default();
        if forms.contains(&&node.attributes) {
            continue;
        }
        match try_alone(runtime, graph, position) {
            Ok(()) if forms.len() < REMEMBERED_FORMS => forms.push(&node.attributes),
            Ok(()) => {}
            Err(error) => refusals.push(Refusal::new(position, gist(&error.message))),
        }
    }
    refusals
}

fn signature(graph: &Graph, node: &Node) -> Signature {
    let types = |ids: &[Option<_>]| ids.iter().map(|id| Some(graph[(*id)?].ty)).collect();
    (
        node.qualified_op(),
        types(&node.inputs),
        types(&node.outputs),
    )
}

fn try_alone(runtime: Runtime, graph: &Graph, position: usize) -> Result<()> {
    let outputs: Vec<_> = graph.nodes[position].writes().collect();
    let mut alone = graph.extract(&[position], &outputs);
    // An input must have a type. Without one, the node is left to fail when it is compiled.
    let is_untyped = |id: &_| matches!(alone[*id].ty, Type::Unknown | Type::Other);
    if alone.inputs.iter().any(is_untyped) {
        return Ok(());
    }
    for id in alone.nodes[0].clone().reads() {
        let weight = alone[id]
            .constant
            .take_if(|it| it.bytes.len() >= SMALL_BYTES);
        alone.inputs.extend(weight.map(|_| id));
    }
    alone.nodes[0].name.clear();
    session::try_load(runtime, alone)
}

/// The reason in a message, without the dump of the node or the place in ONNX Runtime's source.
fn gist(message: &str) -> String {
    let line = message.lines().next().unwrap_or_default();
    let markers = [", Error ", "] : ", ") const "];
    let after = |text: &'_ str, marker| text.rfind(marker).map(|it| it + str::len(marker));
    let start = markers.iter().filter_map(|marker| after(line, *marker));
    let reason = &line[start.max().unwrap_or(0)..];
    reason.trim_end_matches(" node with name ''").into()
}
