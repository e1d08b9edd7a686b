//! Which nodes the device takes. The answer is the same on every adapter, and with none.

use coreloom_abi::{DType, Error, Refusal, Result};
use coreloom_cpu::shared;
use coreloom_graph::{Graph, Node, ValueId};

use crate::ops;

pub fn refusals(graph: &Graph) -> Result<Vec<Refusal>> {
    // Operators rely on this check of each node's form, and so does evaluating one on the host.
    let mut malformed = vec![None; graph.nodes.len()];
    for refusal in shared::refusals(graph)? {
        malformed[refusal.node] = Some(Error::new(refusal.reason));
    }
    // Whether each value follows from the weights and the shapes of the inputs.
    let is_constant = graph.values.iter().map(|value| value.constant.is_some());
    let mut is_known: Vec<bool> = is_constant.collect();
    let mut refusals = Vec::new();
    for (position, (node, malformed)) in graph.nodes.iter().zip(malformed).enumerate() {
        let follows = ops::reads_only_shape(node) || node.reads().all(|id| is_known[id.0]);
        let verdict = match malformed {
            Some(error) => Err(error),
            None if follows && !computes_in_halves(graph, node) => Ok(()),
            None => check(graph, node, &is_known),
        };
        match verdict {
            Ok(()) => node.writes().for_each(|id| is_known[id.0] = follows),
            Err(error) => refusals.push(Refusal::new(position, error.message)),
        }
    }
    Ok(refusals)
}

/// The host can only convert 16-bit floats, since the graph around the node is not widened.
fn computes_in_halves(graph: &Graph, node: &Node) -> bool {
    let is_half = |id: ValueId| matches!(graph[id].dtype(), Some(DType::F16 | DType::BF16));
    !node.is("Cast") && node.reads().chain(node.writes()).any(is_half)
}

fn check(graph: &Graph, node: &Node, is_known: &[bool]) -> Result<()> {
    drop(ops::build(graph, node)?);
    let is_computed = |id: &ValueId| !is_known[id.0] && !graph.inputs.contains(id);
    match ops::arguments(node).find(is_computed) {
        Some(id) => Err(Error::new(format!(
            "its shape depends on {:?}, which is known only while the model runs",
            graph[id].name
        ))),
        None => Ok(()),
    }
}

/// The bytes that the weights take on the device.
pub fn estimate(graph: &Graph) -> u64 {
    let constants = graph.values.iter().flat_map(|value| &value.constant);
    let bytes = constants.map(|constant| constant.len() * crate::words::WORD);
    bytes.sum::<usize>() as u64
}
