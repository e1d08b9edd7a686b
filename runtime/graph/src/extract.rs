//! Makes a graph out of some of another's nodes.

use std::collections::HashMap;

use crate::{Graph, ValueId};

impl Graph {
    /// The graph of the nodes at these rising positions, with the given outputs.
    ///
    /// Values keep their names, types and shapes. What the nodes read and do not make becomes an
    /// input, unless it is a constant; inputs are in the order of their ids here.
    pub fn extract(&self, nodes: &[usize], outputs: &[ValueId]) -> Self {
        let mut part = Self {
            name: self.name.clone(),
            ..Self::default()
        };
        let mut ids = HashMap::new();
        let mut copy = |id: ValueId| {
            *ids.entry(id).or_insert_with(|| {
                part.values.push(self[id].clone());
                ValueId(part.values.len() - 1)
            })
        };
        let inputs = self.needs(nodes, outputs);
        part.inputs = inputs.into_iter().map(&mut copy).collect();
        for &position in nodes {
            let mut node = self.nodes[position].clone();
            let slots = node.inputs.iter_mut().chain(&mut node.outputs).flatten();
            slots
                .chain(&mut node.captures)
                .for_each(|id| *id = copy(*id));
            part.nodes.push(node);
        }
        part.outputs = outputs.iter().copied().map(copy).collect();
        part
    }

    /// The values that become the inputs of [`extract`](Self::extract).
    pub(crate) fn needs(&self, nodes: &[usize], outputs: &[ValueId]) -> Vec<ValueId> {
        let nodes = nodes.iter().map(|&position| &self.nodes[position]);
        let mut made: Vec<_> = nodes.clone().flat_map(|node| node.writes()).collect();
        made.sort_unstable();
        let mut needs: Vec<_> = (nodes.flat_map(|node| node.reads()))
            .chain(outputs.iter().copied())
            .filter(|&id| self[id].constant.is_none() && made.binary_search(&id).is_err())
            .collect();
        needs.sort_unstable();
        needs.dedup();
        needs
    }
}
