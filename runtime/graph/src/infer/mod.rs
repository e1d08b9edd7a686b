//! Infers types and symbolic shapes. Unknown is a legal answer; a wrong one is not.
//!
//! What a file states of inner values and outputs is often stale, so shapes come from the inputs
//! and constants alone. A stated type is kept only where none can be inferred. Answers hold for
//! every run that succeeds, with one exception: a symbolic size given to `Reshape` is taken at face
//! value, though a 0 there would mean "as it was".

mod control;
mod elements;
mod expr;
mod facts;
mod movement;
mod rows;
mod shapes;
#[cfg(test)]
mod tests;
mod types;
mod windows;

use coreloom_abi::{Error, Result};

use crate::limits::{Allowance, INFERRED, MAX_RANK};
use crate::{Attribute, Dim, Graph, Node, Type};
use expr::Expr;
use facts::{Call, Facts};
pub use rows::RowMixing;

impl Graph {
    /// Works out every type and shape again from those of the inputs.
    pub(crate) fn infer(&mut self) -> Result<()> {
        infer_whole(self)?;
        self.share_captures();
        Ok(())
    }

    /// The same graph, ids included, with all that follows from inputs of these shapes.
    pub fn with_input_shapes(&self, shapes: &[Vec<usize>]) -> Result<Self> {
        if shapes.len() != self.inputs.len() {
            let (given, inputs) = (shapes.len(), self.inputs.len());
            let message = format!("{given} shapes were given for {inputs} inputs");
            return Err(Error::invalid_input(message));
        }
        let mut graph = self.clone();
        for (&id, shape) in self.inputs.iter().zip(shapes) {
            graph[id].shape = Some(shape.iter().map(|&size| Dim::Fixed(size)).collect());
        }
        graph.infer()?;
        Ok(graph)
    }
}

/// The facts of every value of a graph that is no body.
fn infer_whole(graph: &mut Graph) -> Result<Vec<Facts>> {
    let mut work = INFERRED;
    let facts = stated_facts(graph, &mut work)?;
    infer(graph, facts, 0, &mut work)
}

/// What each value states of itself. A constant's element that is followed grows to 32 bytes.
fn stated_facts(graph: &Graph, work: &mut Allowance) -> Result<Vec<Facts>> {
    let of = |value| {
        let facts = Facts::of(value);
        work.spend(facts.elements.as_deref().map_or(0, size_of_val))?;
        Ok(facts)
    };
    graph.values.iter().map(of).collect()
}

/// Completes `facts`, which must be right for all values that no node makes, and annotates the
/// graph. `depth` counts the loops around it.
fn infer(
    graph: &mut Graph,
    mut facts: Vec<Facts>,
    depth: usize,
    work: &mut Allowance,
) -> Result<Vec<Facts>> {
    for node in &mut graph.nodes {
        pay_for_reads(node, &facts, work)?;
        let outputs = match node.subgraphs().count() {
            1.. => control::outputs(node, &facts, depth, work),
            0 => outputs(Call {
                node,
                facts: &facts,
            }),
        };
        let mut outputs = outputs.into_iter();
        for id in &node.outputs {
            let mut found = outputs.next().unwrap_or_default();
            let Some(id) = id else { continue };
            let value = &mut graph.values[id.0];
            if found.ty == Type::Unknown {
                found.ty = value.ty;
            }
            let is_tensor = matches!(
                found.ty,
                Type::Tensor(_) | Type::OtherTensor(_) | Type::Unknown
            );
            if !(is_tensor && found.shape.as_deref().is_some_and(is_possible)) {
                found = Facts::shaped(found.ty, None);
            }
            work.spend(found.bytes())?;
            value.ty = found.ty;
            value.shape = dims(&found);
            facts[id.0] = found;
        }
    }
    (graph.outputs.iter()).try_for_each(|id| work.spend(facts[id.0].bytes()))?;
    work.spend(0)?;
    Ok(facts)
}

/// A node without bodies may copy all that it reads to each of its outputs, and a standard one may
/// take a list in its attributes for sizes.
fn pay_for_reads(node: &Node, facts: &[Facts], work: &mut Allowance) -> Result<()> {
    for attribute in node.attributes.values().filter(|_| node.domain.is_empty()) {
        work.spend(match attribute {
            Attribute::Ints(ints) => ints.len() * size_of::<Expr>(),
            Attribute::Floats(floats) => floats.len() * size_of::<Expr>(),
            _ => 0,
        })?;
    }
    let copies = match node.subgraphs().next() {
        Some(_) => 1,
        None => node.outputs.len().max(1),
    };
    (node.reads()).try_for_each(|id| work.spend(facts[id.0].bytes().saturating_mul(copies)))
}

fn is_possible(shape: &[Expr]) -> bool {
    shape.len() <= MAX_RANK
        && shape
            .iter()
            .all(|dim| dim.int().is_none_or(|size| size >= 0))
}

fn dims(facts: &Facts) -> Option<Vec<Dim>> {
    Some(facts.shape.as_ref()?.iter().map(Expr::to_dim).collect())
}

/// The facts of the outputs of a node that has no body.
fn outputs(call: Call) -> Vec<Facts> {
    let is_standard = call.node.domain.is_empty() && call.node.version().is_some();
    let shapes = match is_standard {
        true => shapes::outputs(call),
        false => shapes::contributed(call),
    };
    let mut shapes = shapes.into_iter().flatten();
    let mut outputs: Vec<Facts> = (0..call.node.outputs.len())
        .map(|position| Facts::shaped(types::output(call, position), shapes.next()))
        .collect();
    if let Some(first) = outputs.first_mut() {
        first.elements = elements::output(call, first);
    }
    outputs
}
