//! Whether the nodes that read only constants are computed at load.
//!
//! A few bytes of a file can ask for any amount of that work, and rten does all of it or none.

use coreloom_graph::partition::rough_flops;
use coreloom_graph::{Graph, Node};

/// What the results may take besides four times the weights.
const SPARE_BYTES: u64 = 512 << 20;
/// Some seconds of one core.
const MOST_FLOPS: f64 = 1e11;

/// Whether that work is known to be small. If not, it is left to each run.
pub fn is_modest(graph: &Graph) -> bool {
    let mut is_known = Vec::from_iter(graph.values.iter().map(|it| it.constant.is_some()));
    let (mut bytes, mut flops) = (0u64, 0.0);
    for node in &graph.nodes {
        if !node.reads().all(|id| is_known[id.0]) {
            continue;
        }
        if !is_bounded(graph, node) {
            return false;
        }
        flops += rough_flops(graph, node);
        for id in node.writes() {
            is_known[id.0] = true;
            bytes = bytes.saturating_add(graph[id].least_bytes());
        }
    }
    flops <= MOST_FLOPS && bytes.saturating_sub(SPARE_BYTES) / 4 <= graph.weight_bytes()
}

fn is_bounded(graph: &Graph, node: &Node) -> bool {
    node.subgraphs().next().is_none() && node.writes().all(|id| graph[id].fixed_shape().is_some())
}
