//! `LSTM`, `GRU` and `RNN`.
//!
//! One product applies the input weights to every time step. After that each sequence, in each
//! direction, is a row of one tensor, and a few loops take all rows through the steps.

mod layer;

use coreloom_abi::{DType, Error, Result};
use coreloom_graph::Node;
use coreloom_kernels::Unary;

use super::Site;
use super::args::{ensure, refuse_if};
use super::loops::{Packed, PackedWeight};
use crate::plan::{Operator, View};
use layer::Layer;

const BIAS: usize = 3;
const LENGTHS: usize = 4;
const INITIAL: usize = 5;
const PEEPHOLES: usize = 7;

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Lstm,
    Gru { linear_before_reset: bool },
    Rnn,
}

impl Cell {
    fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru { .. } => 3,
            Self::Rnn => 1,
        }
    }

    fn default_activations(self) -> &'static [Unary] {
        match self {
            Self::Lstm => &[Unary::Sigmoid, Unary::Tanh, Unary::Tanh],
            Self::Gru { .. } => &[Unary::Sigmoid, Unary::Tanh],
            Self::Rnn => &[Unary::Tanh],
        }
    }
}

#[derive(Clone)]
struct Direction {
    backwards: bool,
    activations: Vec<Unary>,
}

fn directions(node: &Node, cell: Cell) -> Result<Vec<Direction>> {
    let backwards: &[bool] = match node.string_or("direction", "forward")? {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => return Err(Error::new(format!("`direction` is {other:?}"))),
    };
    let activation = |name: &String| match name.to_lowercase().as_str() {
        "sigmoid" => Ok(Unary::Sigmoid),
        "tanh" => Ok(Unary::Tanh),
        "relu" => Ok(Unary::RELU),
        _ => Err(Error::new(format!(
            "the activation {name} is not implemented"
        ))),
    };
    let defaults = cell.default_activations();
    let all = match node.strings("activations")? {
        Some(names) => names.iter().map(activation).collect::<Result<_>>()?,
        None => defaults.repeat(2),
    };
    refuse_if!(
        all.len() < defaults.len() * backwards.len(),
        "it has too few activations"
    );
    let directions = backwards.iter().zip(all.chunks(defaults.len()));
    Ok(directions
        .map(|(&backwards, activations)| Direction {
            backwards,
            activations: activations.into(),
        })
        .collect())
}

pub fn recurrent(site: &mut Site<'_>) -> Result<Operator> {
    let node = site.node;
    site.require_inputs(3)?;
    let dtype = site.common_type((0..PEEPHOLES).filter(|&position| position != LENGTHS))?;
    refuse_if!(dtype != DType::F32, "input 0 is {dtype}, not float32");
    refuse_if!(
        site.input(PEEPHOLES).is_some(),
        "peepholes are not implemented"
    );
    refuse_if!(node.float("clip")?.is_some(), "`clip` is not implemented");
    refuse_if!(
        node.flag_or("input_forget", false)?,
        "`input_forget` is not implemented"
    );
    let cell = match node.op.as_str() {
        "LSTM" => Cell::Lstm,
        "GRU" => Cell::Gru {
            linear_before_reset: node.flag_or("linear_before_reset", false)?,
        },
        _ => Cell::Rnn,
    };
    let (directions, batch_first) = (directions(node, cell)?, node.flag_or("layout", false)?);
    let weights = [pack(site, 1)?, pack(site, 2)?];
    Ok(Box::new(move |planner, inputs| {
        let [w, r] = [1, 2].map(|position| match &weights[position - 1] {
            Some(weight) => Ok(weight.view(planner)),
            None => Packed::new(planner, &rank_three(inputs.at(position)?)?.move_axis(1, 2)),
        });
        let layer = Layer::new(planner, inputs, cell, &directions, [w?, r?], batch_first)?;
        let [sequence, hidden, memory] = layer.emit(planner)?;
        Ok(match batch_first {
            true => vec![
                sequence.permute(&[1, 2, 0, 3]),
                hidden.move_axis(1, 0),
                memory.move_axis(1, 0),
            ],
            false => vec![sequence.move_axis(2, 0), hidden, memory],
        })
    }))
}

fn pack(site: &mut Site<'_>, position: usize) -> Result<Option<PackedWeight>> {
    let Some(constant) = site.take_constant(position) else {
        return Ok(None);
    };
    refuse_if!(
        constant.shape.len() != 3,
        "input {position} does not have 3 dimensions"
    );
    PackedWeight::new(site.weights, site.target.kernels, constant, true).map(Some)
}

fn rank_three(view: &View) -> Result<&View> {
    ensure!(
        view.rank() == 3,
        "an input of shape {:?} does not have 3 dimensions",
        view.shape
    );
    Ok(view)
}
