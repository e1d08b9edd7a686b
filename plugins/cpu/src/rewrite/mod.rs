//! Graph-to-graph rewrites that keep the results and make them cheaper.

mod attention;
mod editor;
mod epilogue;
mod expansion;
mod projections;
mod quantized;
mod reshape;
mod spellings;
#[cfg(test)]
mod tests;
mod widen;

use coreloom_graph::{Graph, Node};

pub use widen::{widen, widen_types};

/// The domain of the operators that only rewrites make.
pub const DOMAIN: &str = "coreloom.cpu";

/// Replaces patterns of nodes with operators that do the same in fewer passes over memory.
pub fn fuse(graph: &mut Graph) {
    fuse_with(graph, &[attention::attention, quantized::dynamic_product]);
    editor::apply(graph, &[expansion::expansion]);
    projections::merge(graph);
}

/// The part of [`fuse`] that suits any device that computes in `f32`.
pub fn fuse_portably(graph: &mut Graph) {
    fuse_with(graph, &[attention::attention]);
}

/// `products` make the products that epilogues then join.
fn fuse_with(graph: &mut Graph, products: &[editor::Rule]) {
    editor::apply(
        graph,
        &[
            reshape::constant_shape,
            spellings::gelu,
            spellings::swish,
            spellings::layer_norm,
            spellings::norm_bias,
        ],
    );
    editor::apply(graph, products);
    editor::apply(
        graph,
        &[
            epilogue::channel_affine,
            epilogue::addend,
            epilogue::activation,
        ],
    );
}

/// For each value, how often nodes and the graph's outputs read it.
pub fn readers(graph: &Graph) -> Vec<usize> {
    let mut readers = vec![0; graph.values.len()];
    let reads = graph.nodes.iter().flat_map(Node::reads);
    reads
        .chain(graph.outputs.clone())
        .for_each(|id| readers[id.0] += 1);
    readers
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
