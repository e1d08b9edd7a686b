//! Inference through the bodies of `If`, `Loop` and `Scan`.

use coreloom_abi::DType;

use super::expr::Expr;
use super::facts::{Call, Facts, axis};
use super::{dims, infer, stated_facts};
use crate::limits::Allowance;
use crate::{Attribute, Graph, Node, Type};

/// A loop's body may be visited twice, so only the outer loops try to keep their shapes.
const MAX_EXACT_DEPTH: usize = 3;

/// The facts of the outputs of a node that has bodies, which are annotated too.
pub(super) fn outputs(
    node: &mut Node,
    facts: &[Facts],
    depth: usize,
    work: &mut Allowance,
) -> Vec<Facts> {
    let of = |id: crate::ValueId| facts[id.0].clone();
    let inputs: Vec<Facts> = node
        .inputs
        .iter()
        .map(|id| id.map(of).unwrap_or_default())
        .collect();
    let scope = &mut Scope {
        captures: node.captures.iter().copied().map(of).collect(),
        depth,
        work,
    };
    let call = Call { node, facts };
    let outputs = if node.is("If") {
        let condition = call.scalar(0).and_then(|it| it.int());
        branch(node, scope, condition)
    } else if node.is("Loop") {
        repeat(node, scope, inputs)
    } else if node.is("Scan") && node.opset > 8 {
        scan(node, scope, inputs)
    } else {
        None
    };
    outputs.unwrap_or_else(|| {
        node.subgraphs_mut().for_each(forget_shapes);
        Vec::new()
    })
}

/// Drops what the file states of a body that is not understood.
fn forget_shapes(body: &mut Graph) {
    for node in &mut body.nodes {
        node.writes().for_each(|id| body.values[id.0].shape = None);
        node.subgraphs_mut().for_each(forget_shapes);
    }
}

struct Scope<'a> {
    captures: Vec<Facts>,
    depth: usize,
    work: &'a mut Allowance,
}

impl Scope<'_> {
    /// Infers a body from the facts of its inputs, and gives those of its outputs. If the allowance
    /// runs out, the caller learns so when it next spends.
    fn run(&mut self, body: &mut Graph, inputs: &[Facts], loops: usize) -> Option<Vec<Facts>> {
        let mut facts = stated_facts(body, self.work).ok()?;
        for (id, given) in body.inputs.iter().zip(inputs) {
            let value = &mut body.values[id.0];
            if given.ty != Type::Unknown {
                value.ty = given.ty;
            }
            value.shape = dims(given);
            facts[id.0] = Facts::shaped(value.ty, given.shape.clone());
        }
        for (id, outer) in body.captures.iter().zip(&self.captures) {
            facts[id.0] = outer.clone();
        }
        let facts = infer(body, facts, self.depth + loops, self.work).ok()?;
        Some(body.outputs.iter().map(|id| facts[id.0].clone()).collect())
    }
}

fn body<'a>(node: &'a mut Node, name: &str) -> Option<&'a mut Graph> {
    match node.attributes.get_mut(name)? {
        Attribute::Graph(body) => Some(body),
        _ => None,
    }
}

fn branch(node: &mut Node, scope: &mut Scope, condition: Option<i64>) -> Option<Vec<Facts>> {
    let then = scope.run(body(node, "then_branch")?, &[], 0)?;
    let otherwise = scope.run(body(node, "else_branch")?, &[], 0)?;
    Some(match condition {
        Some(0) => otherwise,
        Some(_) => then,
        None => then
            .iter()
            .zip(&otherwise)
            .map(|(a, b)| a.either(b))
            .collect(),
    })
}

fn repeat(node: &mut Node, scope: &mut Scope, inputs: Vec<Facts>) -> Option<Vec<Facts>> {
    let body = body(node, "body")?;
    let mut carried: Vec<Facts> = inputs.into_iter().skip(2).collect();
    if body.inputs.len() != carried.len() + 2 || body.outputs.len() <= carried.len() {
        return None;
    }
    // The count and the condition are scalars or lists of one, as the body prefers.
    let control = [DType::I64, DType::Bool].into_iter().zip(&body.inputs);
    let control: Vec<Facts> = control
        .map(|(dtype, &id)| Facts::shaped(dtype.into(), Facts::of(&body[id]).shape))
        .collect();
    let tries_exact = scope.depth < MAX_EXACT_DEPTH;
    let mut run = |carried: &[Facts]| {
        let mut outputs = scope.run(body, &[&control, carried].concat(), 1)?;
        Some(outputs.split_off(1))
    };

    // Shapes are kept only if one pass leaves them all as they were.
    let keeps = |carried: &[Facts], outputs: &[Facts]| {
        (carried.iter().zip(outputs))
            .all(|(before, after)| before.shape.is_none() || before.shape == after.shape)
    };
    let exact = tries_exact.then(|| run(&carried)).flatten();
    let outputs = exact
        .filter(|outputs| keeps(&carried, outputs))
        .or_else(|| {
            carried.iter_mut().for_each(|facts| facts.shape = None);
            run(&carried)
        })?;
    // With no trips, a gathered output is empty, and engines disagree on its other dimensions.
    let gathered = outputs[carried.len()..]
        .iter()
        .map(|it| Facts::shaped(it.ty, None));
    let finals = carried
        .iter()
        .map(|it| Facts::shaped(it.ty, it.shape.clone()));
    Some(finals.chain(gathered).collect())
}

fn scan(node: &mut Node, scope: &mut Scope, mut inputs: Vec<Facts>) -> Option<Vec<Facts>> {
    let scanned = usize::try_from(node.int("num_scan_inputs").ok()??).ok()?;
    let states = inputs.len().checked_sub(scanned)?;
    let list = |name| Some(node.ints(name).ok()?.unwrap_or_default().to_vec());
    let (input_axes, output_axes) = (list("scan_input_axes")?, list("scan_output_axes")?);
    let axis_of =
        |axes: &[i64], entry: usize, rank| axis(axes.get(entry).copied().unwrap_or(0), rank);

    let mut steps = Expr::unknown();
    for (entry, input) in inputs[states..].iter_mut().enumerate() {
        if let Some(shape) = &mut input.shape {
            steps = shape.remove(axis_of(&input_axes, entry, shape.len())?);
        }
    }
    let body = body(node, "body").filter(|body| body.inputs.len() == inputs.len())?;
    let mut outputs = scope.run(body, &inputs, 1)?;
    for (entry, output) in outputs.get_mut(states..)?.iter_mut().enumerate() {
        if let Some(shape) = &mut output.shape {
            shape.insert(
                axis_of(&output_axes, entry, shape.len() + 1)?,
                steps.clone(),
            );
        }
    }
    outputs.iter_mut().for_each(|output| output.elements = None);
    Some(outputs)
}
