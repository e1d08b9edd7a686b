//! `Einsum`, as views, sums and matrix products, from left to right.

use coreloom_abi::{DType, Error, MAX_RANK, Result};
use coreloom_kernels::{Binary, Reduction};

use super::args::{ensure, refuse_if, single};
use super::fused::Epilogue;
use super::loops::Packed;
use super::matmul::multiply;
use super::{Site, elementwise, reduce};
use crate::plan::{Operator, Planner, View};

/// A letter, or below [`MAX_RANK`], one of the axes that an ellipsis stands for. Those are
/// numbered so that the last is always the same, as broadcasting lines them up.
type Label = u8;
const ELLIPSIS: u8 = b'.';

/// Planning compares each input with all the later ones.
const MAX_INPUTS: usize = 256;

pub fn einsum(site: &mut Site<'_>) -> Result<Operator> {
    refuse_if!(
        site.node.inputs.len() > MAX_INPUTS,
        "it has more than {MAX_INPUTS} inputs"
    );
    site.require_all(site.node.inputs.len().max(1), DType::F32)?;
    let equation = site.node.string_or("equation", "")?.replace(' ', "");
    let (left, right) = equation
        .split_once("->")
        .map_or((&equation[..], None), |(left, right)| (left, Some(right)));
    let terms = left.split(',').map(parse).collect::<Result<Vec<_>>>()?;
    refuse_if!(
        terms.len() != site.node.inputs.len(),
        "{equation:?} has not one term for each input"
    );
    let letters = terms.concat();
    // Unless it is stated, the result has the letters that appear once, in order.
    let once =
        (b'A'..=b'z').filter(|letter| letters.iter().filter(|it| *it == letter).count() == 1);
    let result = right.map_or_else(|| Ok([ELLIPSIS].into_iter().chain(once).collect()), parse)?;
    let is_sound = |(place, label): (usize, &u8)| {
        (*label == ELLIPSIS || letters.contains(label)) && !result[..place].contains(label)
    };
    refuse_if!(
        !result.iter().enumerate().all(is_sound),
        "the result of {equation:?} has a new or repeated letter"
    );
    single(move |planner, inputs| {
        let operands = terms
            .iter()
            .zip(inputs.iter())
            .map(|(term, view)| Operand::new(term, view));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let unnamed = operands.iter().map(|operand| {
            operand
                .labels
                .iter()
                .filter(|label| !label.is_ascii_alphabetic())
                .count()
        });
        contract_all(
            planner,
            &operands,
            &spell_out(&result, unnamed.max().unwrap_or(0)),
        )
    })
}

fn parse(term: &str) -> Result<Vec<u8>> {
    let sound = term
        .replacen("...", "", 1)
        .bytes()
        .all(|byte| byte.is_ascii_alphabetic());
    refuse_if!(!sound, "{term:?} is not letters and an ellipsis");
    Ok(term.replace("...", ".").into_bytes())
}

/// With `count` labels for the ellipsis.
fn spell_out(term: &[u8], count: usize) -> Vec<Label> {
    let labels = |&label: &u8| match label {
        ELLIPSIS => (MAX_RANK - count) as u8..MAX_RANK as u8,
        letter => letter..letter + 1,
    };
    term.iter().flat_map(labels).collect()
}

/// A tensor with a different label on each axis.
#[derive(Clone)]
struct Operand {
    view: View,
    labels: Vec<Label>,
}

impl Operand {
    fn new(term: &[u8], view: &View) -> Result<Self> {
        let mut labels = spell_out(term, (view.rank() + 1).saturating_sub(term.len()));
        ensure!(
            labels.len() == view.rank(),
            "{:?} does not suit {:?}",
            String::from_utf8_lossy(term),
            view.shape
        );
        let mut view = view.clone();
        // A repeated letter takes the diagonal.
        for axis in (0..labels.len()).rev() {
            if let Some(first) = labels[..axis]
                .iter()
                .position(|&label| label == labels[axis])
            {
                ensure!(
                    view.shape.remove(axis) == view.shape[first],
                    "a repeated letter has two sizes"
                );
                view.strides[first] += view.strides.remove(axis);
                labels.remove(axis);
            }
        }
        Ok(Self { view, labels })
    }

    fn size(&self, label: Label) -> Option<usize> {
        Some(self.view.shape[self.labels.iter().position(|&it| it == label)?])
    }

    /// With an axis for each of `labels`, of size 1 where it has none. Its other axes have size 1.
    fn arranged(&self, labels: &[Label]) -> View {
        let axis = |label| self.labels.iter().position(|it| it == label);
        let mut view = self.view.clone();
        view.shape = labels
            .iter()
            .map(|label| axis(label).map_or(1, |axis| self.view.shape[axis]))
            .collect();
        view.strides = labels
            .iter()
            .map(|label| axis(label).map_or(0, |axis| self.view.strides[axis]))
            .collect();
        view
    }

    /// Sums over the labels that are not wanted.
    fn keep(mut self, planner: &mut Planner, wanted: impl Fn(Label) -> bool) -> Result<Self> {
        let axes: Vec<_> = (0..self.labels.len())
            .filter(|&axis| !wanted(self.labels[axis]))
            .collect();
        if !axes.is_empty() {
            self.view = reduce::reduce(planner, &self.view, &axes, Reduction::Sum)?;
        }
        let labels: Vec<_> = self
            .labels
            .iter()
            .copied()
            .filter(|&label| wanted(label))
            .collect();
        Ok(Self {
            view: self.arranged(&labels),
            labels,
        })
    }
}

fn contract_all(planner: &mut Planner, operands: &[Operand], result: &[Label]) -> Result<View> {
    let mut total = operands[0].clone();
    for (position, next) in operands.iter().enumerate().skip(1) {
        let is_needed = |label| {
            result.contains(&label)
                || operands[position + 1..]
                    .iter()
                    .any(|later| later.size(label).is_some())
        };
        // An axis of size 1 is broadcast, so the other side can be summed over it alone.
        let is_in = |operand: &Operand, label| operand.size(label).is_some_and(|size| size != 1);
        let left = total.clone().keep(planner, |label| {
            is_needed(label) || is_in(next, label) && is_in(&total, label)
        })?;
        let right = next.clone().keep(planner, |label| {
            is_needed(label) || left.size(label).is_some()
        })?;
        total = contract(planner, &left, &right, &is_needed)?;
    }
    Ok(total
        .keep(planner, |label| result.contains(&label))?
        .arranged(result))
}

/// Multiplies two operands, and sums over their common labels that are not needed.
fn contract(
    planner: &mut Planner,
    left: &Operand,
    right: &Operand,
    is_needed: &dyn Fn(Label) -> bool,
) -> Result<Operand> {
    let (common, rows): (Vec<Label>, Vec<Label>) = left
        .labels
        .iter()
        .partition(|label| right.labels.contains(label));
    let (batch, depth): (Vec<Label>, Vec<Label>) =
        common.iter().partition(|&&label| is_needed(label));
    let columns: Vec<_> = right
        .labels
        .iter()
        .copied()
        .filter(|label| !common.contains(label))
        .collect();
    let labels = [&batch[..], &rows, &columns].concat();
    if depth.is_empty() {
        let view = elementwise::binary(
            planner,
            Binary::Mul,
            &left.arranged(&labels),
            &right.arranged(&labels),
        )?;
        return Ok(Operand { view, labels });
    }
    if let Some(&label) = depth
        .iter()
        .find(|&&label| left.size(label) != right.size(label))
    {
        return Err(Error::invalid_input(format!(
            "the inputs differ in the size of {:?}",
            label as char
        )));
    }
    let mut matrices = |operand: &Operand, down: &[Label], across: &[Label]| {
        let view = operand.arranged(&[&batch[..], down, across].concat());
        let sizes = [down, across].map(|labels| operand.arranged(labels).len());
        planner.reshape(&view, &[&view.shape[..batch.len()], &sizes].concat())
    };
    let (a, b) = (
        matrices(left, &rows, &depth)?,
        matrices(right, &depth, &columns)?,
    );
    let packed = Packed::new(planner, &b)?;
    let product = multiply(planner, &a, &packed, Epilogue::NONE)?;
    let shape = [
        &product.shape[..batch.len()],
        &left.arranged(&rows).shape,
        &right.arranged(&columns).shape,
    ]
    .concat();
    Ok(Operand {
        view: planner.reshape(&product, &shape)?,
        labels,
    })
}
