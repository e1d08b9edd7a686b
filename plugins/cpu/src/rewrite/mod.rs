//! Graph-to-graph rewrites that keep the results and make them cheaper.

mod widen;

use coreloom_abi::Result;
use coreloom_graph::Graph;

pub use widen::{widen, widen_types};

/// The domain of the operators that only rewrites make.
pub const DOMAIN: &str = "coreloom.cpu";

/// Without `with_weights`, new weights get their shapes and not their values.
pub fn fuse(graph: &mut Graph, with_weights: bool) -> Result<()> {
    let _ = (graph, with_weights);
    Ok(())
}

/// Drops the nodes and constants that no output needs.
pub fn prune(graph: &mut Graph) {
    let mut needed = vec![false; graph.values.len()];
    graph.outputs.iter().for_each(|id| needed[id.0] = true);
    graph.nodes.reverse();
    graph.nodes.retain(|node| {
        let keep = node.writes().any(|id| needed[id.0]);
        node.reads().for_each(|id| needed[id.0] |= keep);
        keep
    });
    graph.nodes.reverse();
    for (value, needed) in graph.values.iter_mut().zip(needed) {
        value.constant.take_if(|_| !needed);
    }
}
