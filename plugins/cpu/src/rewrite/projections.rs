//! Merging products of one input with different weights, such as attention's Q, K and V.

use std::collections::HashMap;

use coreloom_graph::{Graph, Node, ValueId};
use coreloom_kernels::COLUMN_GROUP;

use super::DOMAIN;
use crate::ops::fused::{ACTIVATION, RESIDUAL, WEIGHTS};
use crate::ops::matmul::Parts;

/// What products must have in common: the operator that merges them, their input and its depth.
fn family(graph: &Graph, node: &Node) -> Option<(&'static str, ValueId, usize)> {
    let merged = match (node.domain.as_str(), node.op.as_str()) {
        ("" | DOMAIN, "MatMul") => "Projections",
        (DOMAIN, "DynamicMatMul") => "DynamicProjections",
        _ => return None,
    };
    let (input, &[depth, columns]) = (
        node.input(0)?,
        &graph.constant_input(node, WEIGHTS)?.shape[..],
    ) else {
        return None;
    };
    let is_plain = node.input(RESIDUAL).is_none() && !node.attributes.contains_key(ACTIVATION);
    // Without depth, a matrix can have any number of columns, each of which would get a bias.
    let fits =
        is_plain && depth > 0 && columns.is_multiple_of(COLUMN_GROUP) && graph[input].rank()? >= 2;
    fits.then_some((merged, input, depth))
}

/// The merged node takes the place of the first, since its other inputs are all constants.
pub fn merge(graph: &mut Graph) {
    let (mut firsts, mut nodes) = (HashMap::new(), Vec::<Node>::new());
    for node in std::mem::take(&mut graph.nodes) {
        let family = family(graph, &node);
        let first = family.map(|family| (family.0, *firsts.entry(family).or_insert(nodes.len())));
        match first.and_then(|(op, position)| Some((op, nodes.get_mut(position)?))) {
            Some((op, merged)) => {
                (merged.op, merged.domain) = (op.into(), DOMAIN.into());
                merged
                    .inputs
                    .resize(1 + merged.outputs.len() * Parts::INPUTS, None);
                merged.inputs.extend(&node.inputs[1..]);
                merged.outputs.extend(node.outputs);
            }
            None => nodes.push(node),
        }
    }
    graph.nodes = nodes;
}
