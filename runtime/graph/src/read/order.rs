//! Gives a graph's nodes what a file need not: names of their own, and an order to run in.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::mem::take;

use coreloom_abi::{Error, Result};

use crate::{Graph, Node};

/// Gives a name of its own to each node that has none, or an earlier node's.
pub(super) fn name_nodes(nodes: &mut [Node]) {
    let mut taken = HashSet::new();
    let nameless: Vec<usize> = (0..nodes.len())
        .filter(|&i| nodes[i].name.is_empty() || !taken.insert(nodes[i].name.clone()))
        .collect();
    for position in nameless {
        let Node { name, op, .. } = &mut nodes[position];
        *name = format!("{}_{position}", if name.is_empty() { &*op } else { &*name });
        while !taken.insert(name.clone()) {
            name.push('_');
        }
    }
}

/// Puts each node after those that it reads from. Nodes that are already in order stay so.
pub(super) fn sort_nodes(graph: &mut Graph) -> Result<()> {
    let consumers = graph.consumers();
    let readers = |node: &Node| -> Vec<usize> {
        node.writes()
            .flat_map(|id| &consumers[id.0])
            .copied()
            .collect()
    };
    let mut waiting = vec![0usize; graph.nodes.len()];
    (graph.nodes.iter().flat_map(readers)).for_each(|reader| waiting[reader] += 1);
    let mut ready: BinaryHeap<_> = (0..waiting.len())
        .filter(|&position| waiting[position] == 0)
        .map(Reverse)
        .collect();
    let mut sorted = Vec::with_capacity(waiting.len());
    while let Some(Reverse(position)) = ready.pop() {
        let node = take(&mut graph.nodes[position]);
        for reader in readers(&node) {
            waiting[reader] -= 1;
            if waiting[reader] == 0 {
                ready.push(Reverse(reader));
            }
        }
        sorted.push(node);
    }
    if let Some(stuck) = waiting.iter().position(|&count| count > 0) {
        let node = &graph.nodes[stuck];
        return Err(Error::new(format!("the {node} waits on a cycle of nodes")));
    }
    graph.nodes = sorted;
    Ok(())
}
