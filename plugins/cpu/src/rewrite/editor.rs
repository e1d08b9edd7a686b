//! Matching patterns, backwards from their last node.

use std::cell::Cell;

use coreloom_abi::{DType, Element, Tensor};
use coreloom_graph::{Constant, Graph, Node, Value, ValueId};

use super::{DOMAIN, prune, readers};

/// The channels that one pass may work out new constants for. A large network has a million.
const MAX_CHANNELS: usize = 1 << 24;

/// If `node` ends a pattern, gives one node that computes the same. Its name and outputs will be
/// those of `node`.
pub type Rule = fn(&mut Editor<'_>, &Node) -> Option<Node>;

/// Tries the rules on each node of `f32` in turn, so that a pattern may begin with a replacement.
pub fn apply(graph: &mut Graph, rules: &[Rule]) {
    let (readers, producers) = (readers(graph), graph.producers());
    let mut editor = Editor {
        graph,
        producers,
        readers,
        channels_left: Cell::new(MAX_CHANNELS),
    };
    for position in 0..editor.graph.nodes.len() {
        let mut node = std::mem::take(&mut editor.graph.nodes[position]);
        let is_float = node
            .output(0)
            .is_some_and(|id| editor.graph[id].dtype() == Some(DType::F32));
        if is_float && let Some(new) = rules.iter().find_map(|rule| rule(&mut editor, &node)) {
            node = Node {
                name: node.name,
                outputs: node.outputs,
                ..new
            };
        }
        editor.graph.nodes[position] = node;
    }
    prune(graph);
}

pub struct Editor<'a> {
    pub graph: &'a mut Graph,
    producers: Vec<Option<usize>>,
    /// As they were before any replacement, which only moves reads.
    readers: Vec<usize>,
    channels_left: Cell<usize>,
}

impl Editor<'_> {
    /// The node that writes a value.
    pub fn writer(&self, id: ValueId) -> Option<&Node> {
        Some(&self.graph.nodes[(*self.producers.get(id.0)?)?])
    }

    /// The standard operator `op`, if that writes the value.
    pub fn from(&self, id: ValueId, op: &str) -> Option<&Node> {
        self.writer(id).filter(|node| node.is(op))
    }

    /// [`Editor::from`], if the value is read only once, so that replacing its reader frees it.
    pub fn only_from(&self, id: ValueId, op: &str) -> Option<&Node> {
        self.from(id, op).filter(|_| self.is_read_once(id))
    }

    pub fn is_read_once(&self, id: ValueId) -> bool {
        self.readers.get(id.0) == Some(&1)
    }

    pub fn constant(&self, id: ValueId) -> Option<&Constant> {
        self.graph[id].constant.as_ref()
    }

    /// Whether broadcasting `id` against `other` is known to add no axis.
    pub fn is_no_deeper(&self, id: ValueId, other: ValueId) -> bool {
        self.graph[id]
            .rank()
            .is_some_and(|rank| rank <= self.graph[other].rank().unwrap_or(0))
    }

    /// For `op` of a value and one number, both. The number may come first in `Add` and `Mul`.
    pub fn with_number(&self, node: &Node, op: &str) -> Option<(ValueId, f32)> {
        let orders = if matches!(op, "Add" | "Mul") { 2 } else { 1 };
        operands(node, op).take(orders).find_map(|(value, number)| {
            let constant = self
                .constant(number)
                .filter(|constant| constant.len() == 1)?;
            let number = self
                .is_no_deeper(number, value)
                .then(|| constant.to_f32s())??;
            Some((value, number[0]))
        })
    }

    /// For a value that is another times a number, or over one, that other and the factor.
    pub fn scaled(&self, node: &Node) -> Option<(ValueId, f32)> {
        let quotient = || {
            self.with_number(node, "Div")
                .map(|(value, divisor)| (value, divisor.recip()))
        };
        self.with_number(node, "Mul").or_else(quotient)
    }

    /// Whether `id` is a constant with an element for each entry of one axis of `beside`. The axis
    /// counts from the end, where the last is 1.
    pub fn is_along(&self, id: ValueId, beside: ValueId, from_end: usize, len: usize) -> bool {
        self.constant(id).is_some_and(|constant| {
            let size = constant.shape.iter().rev().nth(from_end - 1);
            constant.len() == len && size == Some(&len) && self.is_no_deeper(id, beside)
        })
    }

    /// `None` once the pass has worked on too many.
    pub fn spend_channels(&self, count: usize) -> Option<()> {
        let left = self.channels_left.get().checked_sub(count);
        left.map(|left| self.channels_left.set(left))
    }

    pub fn add_row<T: Element>(&mut self, elements: Vec<T>) -> Option<ValueId> {
        let row = Tensor::new([elements.len()], elements).ok()?;
        Some(
            self.graph
                .add_value(Value::from_constant("folded", row.into())),
        )
    }
}

/// The two inputs of `op` in their order and then swapped, or nothing for another node.
pub fn operands(node: &Node, op: &str) -> impl Iterator<Item = (ValueId, ValueId)> + use<> {
    let pair = node.input(0).zip(node.input(1)).filter(|_| node.is(op));
    pair.into_iter().flat_map(|(a, b)| [(a, b), (b, a)])
}

/// A standard operator in its newest version.
pub fn standard(op: &str, inputs: &[ValueId]) -> Node {
    Node {
        op: op.into(),
        opset: 24,
        inputs: inputs.iter().copied().map(Some).collect(),
        ..Node::default()
    }
}

/// `node` as the device's own operator of that name, with one more input.
pub fn fused_with(node: &Node, position: usize, input: Option<ValueId>) -> Node {
    let mut node = Node {
        domain: DOMAIN.into(),
        ..node.clone()
    };
    node.inputs
        .resize(node.inputs.len().max(position + 1), None);
    node.inputs[position] = input;
    node
}
