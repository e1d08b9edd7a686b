//! One node that is being lowered, with its surroundings.

use coreloom_abi::{DType, Error, Result};
use coreloom_graph::{Attribute, Constant, Graph, Node, Value};

use super::emit::{Emitter, Val};
use super::{Lowering, Scope, load, refuse};

pub struct Site<'e> {
    pub(super) lowering: &'e Lowering,
    /// The model's graph, which `node`'s ids refer to.
    pub graph: &'e Graph,
    pub original: &'e Node,
    /// A copy, which a lowering may alter before it calls [`keep`](Self::keep).
    pub node: Node,
    pub inputs: Vec<Option<Val<'e>>>,
    pub captures: Vec<Val<'e>>,
}

impl<'e> Site<'e> {
    pub fn emitter(&self) -> &'e Emitter {
        &self.lowering.emitter
    }

    pub fn optional(&self, position: usize) -> Option<Val<'e>> {
        self.inputs.get(position).copied().flatten()
    }

    pub fn input(&self, position: usize) -> Result<Val<'e>> {
        let missing = || Error::new(format!("input {position} is missing"));
        self.optional(position).ok_or_else(missing)
    }

    /// What the model says of an input.
    pub fn facts(&self, position: usize) -> Option<&'e Value> {
        Some(&self.graph[self.node.input(position)?])
    }

    pub fn dtype(&self, position: usize) -> Option<DType> {
        self.facts(position)?.dtype()
    }

    pub fn output_dtype(&self) -> Option<DType> {
        self.graph[self.node.output(0)?].dtype()
    }

    pub fn constant(&self, position: usize) -> Option<&'e Constant> {
        self.facts(position)?.constant.as_ref()
    }

    pub fn rank(&self, position: usize) -> Option<usize> {
        self.facts(position)?.rank()
    }

    /// Whether an input is known to be more than a lone element.
    pub fn has_several(&self, position: usize) -> bool {
        let shape = self.facts(position).and_then(|it| it.shape.as_ref());
        shape.is_some_and(|dims| dims.iter().any(|dim| dim.fixed() > Some(1)))
    }

    pub fn known_rank(&self, position: usize) -> Result<usize> {
        let unknown = || Error::new(format!("the rank of input {position} is unknown"));
        self.rank(position).ok_or_else(unknown)
    }

    pub fn required_int(&self, name: &str) -> Result<i64> {
        let missing = || Error::new(format!("the attribute `{name}` is missing"));
        self.node.int(name)?.ok_or_else(missing)
    }

    /// Replaces an input, if it is there.
    pub fn alter(&mut self, position: usize, change: impl FnOnce(Val<'e>) -> Val<'e>) {
        if let Some(input) = self.optional(position) {
            self.inputs[position] = Some(change(input));
        }
    }

    pub fn set(&mut self, name: &str, value: impl Into<Attribute>) {
        self.node.attributes.insert(name.into(), value.into());
    }

    /// Emits the nodes of the body `name` on these inputs, and gives its outputs.
    pub fn inline(&self, name: &str, inputs: &[Val<'e>]) -> Result<Vec<Val<'e>>> {
        let body = self.body(name)?;
        if body.inputs.len() != inputs.len() {
            return refuse(format!("`{name}` must have {} inputs", inputs.len()));
        }
        Scope::new(self.lowering, body).inline(inputs, &self.captures)
    }

    pub fn body(&self, name: &str) -> Result<&'e Graph> {
        let missing = || Error::new(format!("the attribute `{name}` is missing"));
        self.original.graph(name)?.ok_or_else(missing)
    }

    /// Emits the node as it now stands, if rten knows its operator and all of its attributes.
    pub fn keep(&self) -> Result<Vec<Val<'e>>> {
        let mut draft = self
            .emitter()
            .node(&self.node.op, &[])
            .optional(&self.inputs);
        draft.node.domain.clone_from(&self.node.domain);
        draft.node.attributes.clone_from(&self.node.attributes);
        let outputs = self.node.outputs.len();
        self.try_load(Node {
            name: "it".into(),
            inputs: vec![None; self.inputs.len()],
            outputs: vec![None; outputs],
            ..draft.node.clone()
        })?;
        Ok(draft.outputs(outputs))
    }

    /// Emits a standard operator that has this node's attributes, and one output.
    pub fn keep_as(&self, op: &str, inputs: Vec<Option<Val<'e>>>) -> Result<Val<'e>> {
        let node = Node {
            op: op.into(),
            attributes: self.node.attributes.clone(),
            outputs: vec![None],
            ..Node::default()
        };
        let other = Site {
            node,
            inputs,
            captures: Vec::new(),
            ..*self
        };
        Ok(other.keep()?[0])
    }

    fn try_load(&self, form: Node) -> Result<()> {
        let mut accepted = self.lowering.accepted.borrow_mut();
        if accepted.contains(&form) {
            return Ok(());
        }
        let alone = Graph {
            nodes: vec![form.clone()],
            ..Graph::default()
        };
        if let Err(error) = load(alone.to_model()) {
            let own_words = error.message.rsplit("operator error: ").next();
            return refuse(match own_words.unwrap_or_default() {
                words if words.ends_with("or not enabled") => "the operator is not implemented",
                words => words,
            });
        }
        if accepted.len() == REMEMBERED_FORMS {
            accepted.clear();
        }
        accepted.push(form);
        Ok(())
    }
}

/// Keeps the search among accepted forms short, whatever the model.
const REMEMBERED_FORMS: usize = 256;
