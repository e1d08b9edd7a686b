//! A graph: nodes in an order in which they can run, and the values between them.

use std::ops::{Index, IndexMut};

use coreloom_abi::Tensor;

use crate::{Constant, Node, Value, ValueId};

/// A model, a part of one, or the body of an `If`, `Loop` or `Scan`. Index it with a [`ValueId`].
///
/// Initializers and `Constant` nodes are values with a [`constant`](Value::constant), and are
/// neither nodes nor inputs. A body has ids of its own.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub name: String,
    /// Each node comes after those whose outputs it reads.
    pub nodes: Vec<Node>,
    pub values: Vec<Value>,
    pub inputs: Vec<ValueId>,
    /// What the last so many inputs are if a request leaves them out. Devices never see these.
    pub defaults: Vec<Tensor<'static>>,
    /// An output may also be an input, a capture or a constant, and may appear twice.
    pub outputs: Vec<ValueId>,
    /// In a body, `captures[i]` stands for [`Node::captures`]`[i]` of the node that owns it, and
    /// has that value's name and constant.
    pub captures: Vec<ValueId>,
}

impl Graph {
    pub fn add_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        ValueId(self.values.len() - 1)
    }

    /// The inputs that have no default.
    pub fn required_inputs(&self) -> &[ValueId] {
        &self.inputs[..self.inputs.len() - self.defaults.len()]
    }

    /// The value of this name, by a linear search.
    pub fn find(&self, name: &str) -> Option<ValueId> {
        let position = self.values.iter().position(|value| value.name == name);
        position.map(ValueId)
    }

    /// The node's input at `position`, if it is there and is a constant.
    pub fn constant_input(&self, node: &Node, position: usize) -> Option<&Constant> {
        self[node.input(position)?].constant.as_ref()
    }

    /// For each value, the position of the node that writes it.
    pub fn producers(&self) -> Vec<Option<usize>> {
        let mut producers = vec![None; self.values.len()];
        for (position, node) in self.nodes.iter().enumerate() {
            node.writes()
                .for_each(|id| producers[id.0] = Some(position));
        }
        producers
    }

    /// For each value, the positions of the nodes that read it, once each and in order.
    pub fn consumers(&self) -> Vec<Vec<usize>> {
        let mut consumers = vec![Vec::new(); self.values.len()];
        for (position, node) in self.nodes.iter().enumerate() {
            for id in node.reads() {
                if consumers[id.0].last() != Some(&position) {
                    consumers[id.0].push(position);
                }
            }
        }
        consumers
    }

    /// Calls `visit` for every node, those in bodies included, with the graph that it is in.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Graph, &'a Node)) {
        for node in &self.nodes {
            visit(self, node);
            node.subgraphs().for_each(|body| body.walk(visit));
        }
    }

    /// The bytes of all constants, those in bodies included.
    pub fn weight_bytes(&self) -> u64 {
        let bytes = |value: &Value| value.constant.as_ref().map_or(0, |c| c.bytes.len() as u64);
        let all: u64 = self.values.iter().map(bytes).sum();
        let borrowed: u64 = self.captures.iter().map(|&id| bytes(&self[id])).sum();
        let bodies = self.nodes.iter().flat_map(Node::subgraphs);
        all - borrowed + bodies.map(Self::weight_bytes).sum::<u64>()
    }

    /// Tells every body what is known of the values that it captures.
    pub(crate) fn share_captures(&mut self) {
        for node in &mut self.nodes {
            let captures = node.captures.clone();
            for body in node.subgraphs_mut() {
                for (inner, outer) in body.captures.iter().zip(&captures) {
                    body.values[inner.0] = self.values[outer.0].clone();
                }
                body.share_captures();
            }
        }
    }
}

impl Index<ValueId> for Graph {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.0]
    }
}

impl IndexMut<ValueId> for Graph {
    fn index_mut(&mut self, id: ValueId) -> &mut Value {
        &mut self.values[id.0]
    }
}
