//! Tells whether requests can be stacked along axis 0 without changing their answers.
//!
//! Axis 0 of every input is given one symbol, `rows`. Inference then shows which axis of each
//! value carries it, and each operator is checked not to work along that axis. Whatever is not
//! understood counts as mixing.

use std::collections::HashSet;
use std::fmt;

use super::expr::{Expr, Symbol};
use super::facts::{Call, Facts, Scalar};
use super::shapes::{BROADCASTING, UNARY, normalised_axes};
use super::{infer_whole, movement, windows};
use crate::{Dim, Graph, Node, Value};

/// No file has this name for a dimension, because reading turns it into "unknown".
const ROWS: &str = "?";

/// Why a graph's requests cannot be batched.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RowMixing {
    /// The name of the node at fault, unless it is an input or an output that is.
    pub node: Option<String>,
    /// A sentence that names the node, input or output.
    pub reason: String,
}

impl fmt::Display for RowMixing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

/// How a value depends on the rows.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Not at all.
    Shared,
    /// It is a small list of known formulas in their number: a shape.
    Count,
    /// This axis has an equal block for each row, in order, made from that row alone.
    Rows(usize),
    /// It holds each row's own position, along this axis.
    Position(usize),
    /// Like `Rows`, but its last axis starts with the row's own position: indices for `GatherND`.
    Coordinates(usize),
    /// In any other way, from the node at this position on.
    Mixed(usize),
}

impl Graph {
    /// `None` only if each row of every output depends on the same row of the inputs and no other.
    pub fn row_mixing(&self) -> Option<RowMixing> {
        let fault = |reason| Some(RowMixing { node: None, reason });
        let mut graph = self.clone();
        let mut roles = vec![Role::Shared; self.values.len()];
        let shapes = self.inputs.iter().filter_map(|&id| self[id].shape.as_ref());
        let leading: HashSet<&Dim> = shapes.filter_map(|shape| shape.first()).collect();
        for &id in &self.inputs {
            let name = &self[id].name;
            match self[id].shape.as_deref() {
                Some([Dim::Named(_) | Dim::Unknown, ..]) => {
                    graph[id].shape = stacked(&self[id], &leading)
                }
                _ => {
                    return fault(format!(
                        "the input {name:?} is {}, with no open axis 0",
                        self[id]
                    ));
                }
            }
            if row_axis(&Facts::of(&graph[id])).is_none() {
                return fault(format!(
                    "the input {name:?} has the size of axis 0 on another axis"
                ));
            }
            roles[id.0] = Role::Rows(0);
        }
        let facts = match infer_whole(&mut graph) {
            Ok(facts) => facts,
            Err(error) => return fault(error.message),
        };
        for (position, node) in self.nodes.iter().enumerate() {
            let step = Step {
                call: Call {
                    node,
                    facts: &facts,
                },
                roles: &roles,
            };
            let found: Vec<_> = node
                .writes()
                .map(|id| step.role(&facts[id.0], position))
                .collect();
            node.writes()
                .zip(found)
                .for_each(|(id, role)| roles[id.0] = role);
        }
        self.outputs.iter().find_map(|&id| match roles[id.0] {
            Role::Rows(0) if facts[id.0].shape.as_ref().is_some_and(|it| it[0] == rows()) => None,
            Role::Mixed(position) => Some(blame(&self.nodes[position])),
            _ => fault(format!(
                "the output {:?} does not have one entry of axis 0 for each row",
                self[id].name
            )),
        })
    }
}

/// An input's shape with `ROWS` on axis 0, and on any that is named like an input's axis 0.
fn stacked(input: &Value, leading: &HashSet<&Dim>) -> Option<Vec<Dim>> {
    let leads = |dim| matches!(dim, &Dim::Named(_)) && leading.contains(dim);
    let dim = |(axis, dim)| match axis == 0 || leads(dim) {
        true => Dim::Named(ROWS.into()),
        false => dim.clone(),
    };
    Some(input.shape.as_ref()?.iter().enumerate().map(dim).collect())
}

fn blame(node: &Node) -> RowMixing {
    let what = match node.op.as_str() {
        "DynamicQuantizeLinear" => "derives one scale from all rows",
        "If" | "Loop" | "Scan" => "has a body, which may treat rows together",
        _ => "mixes rows, or cannot be shown to keep them apart",
    };
    RowMixing {
        node: Some(node.name.clone()),
        reason: format!("the {node} {what}"),
    }
}

fn rows() -> Expr {
    Symbol::Named(ROWS.into()).into()
}

fn may_depend_on_values(expr: &Expr) -> bool {
    expr.mentions(&|symbol| matches!(symbol, Symbol::Unknown(_)))
}

/// Whether a size is the same for one request as for a stack of them.
fn is_shared(expr: &Expr) -> bool {
    !may_depend_on_values(expr)
        && !expr.mentions(&|it| matches!(it, Symbol::Named(name) if &**name == ROWS))
}

/// The one axis whose size is a multiple of the rows, if all others are shared.
fn row_axis(facts: &Facts) -> Option<usize> {
    let mut varying = (facts.shape.as_ref()?.iter().enumerate()).filter(|(_, dim)| !is_shared(dim));
    let (axis, dim) = varying.next()?;
    (varying.next().is_none() && is_shared(&dim.exact_div(&rows())?)).then_some(axis)
}

struct Step<'a> {
    call: Call<'a>,
    roles: &'a [Role],
}

impl Step<'_> {
    fn input(&self, position: usize) -> Role {
        (self.call.node.input(position)).map_or(Role::Shared, |id| self.roles[id.0])
    }

    fn role(&self, output: &Facts, position: usize) -> Role {
        let node = self.call.node;
        let reads = || node.reads().map(|id| self.roles[id.0]);
        if reads().all(|role| role == Role::Shared) && node.is_deterministic() {
            return Role::Shared;
        }
        let formulas = |elements: &Vec<Scalar>| -> Option<Vec<Expr>> {
            let known = |it: &Scalar| it.expr().filter(|it| !may_depend_on_values(it)).cloned();
            elements.iter().map(known).collect()
        };
        if let Some(formulas) = output.elements.as_ref().and_then(formulas) {
            return if formulas.iter().all(is_shared) {
                Role::Shared
            } else {
                Role::Count
            };
        }
        let earlier = reads().find(|role| matches!(role, Role::Mixed(_)));
        let axis = row_axis(output).filter(|_| earlier.is_none() && node.domain.is_empty());
        let found = axis.and_then(|axis| {
            let plain = || self.keeps_rows(output, axis)?.then_some(Role::Rows(axis));
            self.by_position(output, axis).or_else(plain)
        });
        found.or(earlier).unwrap_or(Role::Mixed(position))
    }

    /// Recent exporters pick each row's attention mask by counting up to the number of rows.
    fn by_position(&self, output: &Facts, axis: usize) -> Option<Role> {
        let call = self.call;
        let shape = output
            .shape
            .as_ref()
            .filter(|shape| shape[axis] == rows())?;
        let rest_are_rows =
            || (1..call.node.inputs.len()).all(|it| self.input(it) == Role::Rows(axis));
        let is = |position, int| {
            call.scalar(position)
                .is_some_and(|it| it.int() == Some(int))
        };
        match (call.op(), self.input(0), self.input(1)) {
            ("Range", _, Role::Count) if is(0, 0) && is(2, 1) => Some(Role::Position(axis)),
            ("Unsqueeze" | "Expand", Role::Position(_), Role::Shared | Role::Count) => {
                Some(Role::Position(axis))
            }
            ("Concat", Role::Position(_), _)
                if call.axis(0)? + 1 == shape.len() && call.shape(0)?.last()?.is(1) =>
            {
                rest_are_rows().then_some(Role::Coordinates(axis))
            }
            ("GatherND", Role::Rows(0), Role::Coordinates(_)) if call.dim(0, 0)? == rows() => {
                (call.attr("batch_dims", 0)? == 0).then_some(Role::Rows(axis))
            }
            _ => None,
        }
    }

    /// Whether the node keeps rows apart, given that they are on `axis` of its output.
    fn keeps_rows(&self, output: &Facts, axis: usize) -> Option<bool> {
        let (call, shape) = (self.call, output.shape.as_ref()?);
        let op = call.op();
        let shape_operand = match op {
            "ConstantOfShape" => Some(0),
            "Reshape" | "Expand" | "Tile" => Some(1),
            "Resize" => Some(3),
            _ => None,
        };
        // The inputs that have rows, and their axes.
        let mut carriers = Vec::new();
        for position in 0..call.node.inputs.len() {
            match self.input(position) {
                Role::Shared => {}
                Role::Count if shape_operand == Some(position) => {}
                Role::Rows(axis) => carriers.push((position, axis)),
                _ => return Some(false),
            }
        }
        let only_first = carriers == [(0, axis)];
        let unchanged = || Some(only_first && call.dim(0, axis)? == shape[axis]);
        let all_on = |axis| carriers.iter().all(|it| it.1 == axis);
        Some(match op {
            _ if BROADCASTING.contains(&op) => true,
            _ if UNARY.contains(&op) => only_first,
            _ if op.starts_with("Reduce") => matches!(carriers[..], [(0, _)]),
            "ArgMax" | "ArgMin" | "Transpose" | "Squeeze" | "Unsqueeze" | "Gather" => {
                carriers.len() == 1
            }
            "Expand" | "ConstantOfShape" => true,
            "Dropout" => only_first && (!call.has(2) || call.scalar(2)?.int()? == 0),
            "BatchNormalization" => carriers == [(0, 0)] && call.node.outputs.len() == 1,
            "Conv"
            | "ConvTranspose"
            | "ConvInteger"
            | "QLinearConv"
            | "AveragePool"
            | "LpPool"
            | "GlobalAveragePool"
            | "GlobalMaxPool"
            | "InstanceNormalization"
            | "LRN"
            | "GroupNormalization"
            | "DepthToSpace"
            | "SpaceToDepth"
            | "STFT" => carriers == [(0, 0)],
            // Its indices count from the start of the batch.
            "MaxPool" => carriers == [(0, 0)] && call.node.output(1).is_none(),
            "GridSample" => carriers == [(0, 0), (1, 0)],
            "Attention" => axis == 0 && all_on(0) && carriers.len() >= 3,
            "MatMul" | "MatMulInteger" => {
                is_shared(call.shape(0)?.last()?) && carriers.iter().all(|it| it.0 < 2) && {
                    let right = call.shape(1)?;
                    is_shared(right.get(right.len().saturating_sub(2))?)
                }
            }
            "Gemm" | "QLinearMatMul" => matches!(carriers[..], [(0, _)]),
            "Reshape" | "Flatten" => {
                let [(0, from)] = carriers[..] else {
                    return Some(false);
                };
                Expr::product(&call.shape(0)?[..from]) == Expr::product(&shape[..axis])
            }
            "Concat" => {
                call.axis(0)? != axis && all_on(axis) && carriers.len() == call.node.inputs.len()
            }
            "Split" => only_first && call.axis(0)? != axis,
            "Slice" => unchanged()? && movement::slice(call)?[axis].step == 1,
            "Pad" => unchanged()? && movement::pads(call)?[axis][0].is(0),
            "Resize" | "Upsample" => unchanged()? && !windows::crops(call),
            "Tile" => unchanged()? || (carriers.is_empty() && call.dim(0, axis)?.is(1)),
            "GatherElements" => {
                carriers == [(0, axis), (1, axis)]
                    && call.axis(0)? != axis
                    && call.dim(0, axis)? == shape[axis]
            }
            "LSTM" | "GRU" | "RNN" => {
                let batch = usize::from(call.attr("layout", 0)? == 0);
                let expected = |&it: &(usize, usize)| {
                    it == (4, 0) || (matches!(it.0, 0 | 5 | 6) && it.1 == batch)
                };
                carriers.iter().all(expected)
            }
            _ => only_first && !normalised_axes(call)?.contains(&axis),
        })
    }
}
