//! Operators that only move elements about. Most give another view of them, and cost nothing.

use coreloom_abi::{Error, Result, Tensor};
use coreloom_cpu::shared::{View, axes_or_all, axis, sizes};
use coreloom_graph::Node;

use super::formula::{Formula, reshape};
use super::{Inputs, Operator, not_for, single};
use crate::plan::Planner;

type Rearrange = fn(&mut Planner, &Inputs) -> Result<View>;

/// How the node's output is a view of its first input, if it is one.
pub fn view(node: &Node) -> Option<Rearrange> {
    Some(match node.op.as_str() {
        "Identity" => |_, inputs| inputs.at(0).cloned(),
        "Dropout" if node.output(1).is_none() => |_, inputs| inputs.at(0).cloned(),
        "Reshape" => |planner, inputs| {
            let (input, allow_zero) = (inputs.at(0)?, inputs.node.flag_or("allowzero", false)?);
            let shape = input.resolve_shape(&inputs.list("shape", 1)?, allow_zero)?;
            reshape(planner, input, &shape)
        },
        "Flatten" => |planner, inputs| {
            let (input, at) = (inputs.at(0)?, inputs.node.int_or("axis", 1)?);
            reshape(planner, input, &input.flattened_shape(at)?)
        },
        "Squeeze" => |_, inputs| inputs.at(0)?.squeeze(&inputs.list("axes", 1)?),
        "Unsqueeze" => |_, inputs| inputs.at(0)?.unsqueeze(&inputs.list("axes", 1)?),
        "Transpose" => |_, inputs| inputs.at(0)?.transpose(&inputs.list("perm", 1)?),
        "Expand" => |_, inputs| inputs.at(0)?.expand(&inputs.list("shape", 1)?),
        "Slice" => |_, inputs| {
            let (starts, ends) = (inputs.list("starts", 1)?, inputs.list("ends", 2)?);
            let (axes, steps) = (inputs.list("axes", 3)?, inputs.list("steps", 4)?);
            inputs.at(0)?.slice_axes([starts, ends, axes, steps])
        },
        _ => return None,
    })
}

pub fn split(node: &Node) -> Result<Operator> {
    let (along, count) = (node.int_or("axis", 0)?, node.outputs.len());
    Ok(Box::new(move |_, inputs| {
        inputs.at(0)?.split(along, &inputs.list("split", 1)?, count)
    }))
}

pub fn concat(node: &Node) -> Result<Operator> {
    let along = node.int_or("axis", 0)?;
    single(move |planner, inputs| {
        let (first, parts) = (inputs.at(0)?, inputs.all());
        let (along, mut shape) = (axis(along, first.rank())?, first.shape.clone());
        for part in &parts[1..] {
            let agrees = |axis| axis == along || part.shape[axis] == shape[axis];
            if part.rank() != first.rank() || !(0..first.rank()).all(agrees) {
                let message = format!("cannot join {:?} and {:?}", first.shape, part.shape);
                return Err(Error::invalid_input(message));
            }
            shape[along] = shape[along].saturating_add(part.shape[along]);
        }
        let (result, mut end) = (
            planner.tensor_in_order(first.dtype, &shape, &first.order())?,
            0,
        );
        for part in parts {
            end += part.shape[along];
            let place = result.narrow(along, end - part.shape[along]..end);
            Formula::COPY.write(planner, &[part], &place)?;
        }
        Ok(result)
    })
}

pub fn pad(node: &Node) -> Result<Operator> {
    match node.string_or("mode", "constant")? {
        "constant" => {}
        mode => return Err(not_for(format!("the mode {mode:?}"))),
    }
    // Only old opsets, which pad only floats, have this. Otherwise it is 0, in any type.
    let default = node.float_or("value", 0.0)?;
    single(move |planner, inputs| {
        let mut kept = inputs.at(0)?.clone();
        let margins = margins(&kept, &inputs.list("pads", 1)?, &inputs.list("axes", 3)?)?;
        let grown = (kept.shape.iter().zip(&margins)).map(|(&size, [before, after])| {
            (size as i64).saturating_add(before.saturating_add(*after))
        });
        let shape = sizes(&Vec::from_iter(grown))?;
        let result = planner.tensor_in_order(kept.dtype, &shape, &kept.order())?;
        let value = match inputs.get(2).filter(|value| !value.is_empty()) {
            Some(value) => reshape(planner, value, &[])?,
            None => View {
                dtype: kept.dtype,
                ..planner.known(&Tensor::scalar(default))?
            },
        };
        Formula::COPY.write(planner, &[&value], &result)?;

        // A negative margin crops.
        let mut place = result.clone();
        for (axis, [before, _]) in margins.into_iter().enumerate() {
            let from = kept.shape[axis].min(before.min(0).unsigned_abs() as usize);
            let to = shape[axis].min(before.max(0) as usize);
            let len = (kept.shape[axis] - from).min(shape[axis] - to);
            (kept, place) = (
                kept.narrow(axis, from..from + len),
                place.narrow(axis, to..to + len),
            );
        }
        Formula::COPY.write(planner, &[&kept], &place)?;
        Ok(result)
    })
}

/// What is added before and after each axis.
fn margins(input: &View, pads: &[i64], axes: &[i64]) -> Result<Vec<[i64; 2]>> {
    let axes = axes_or_all(axes, input.rank())?;
    if pads.len() != 2 * axes.len() {
        let message = format!("the pads {pads:?} do not suit {:?}", input.shape);
        return Err(Error::invalid_input(message));
    }
    let mut margins = vec![[0; 2]; input.rank()];
    for (entry, &axis) in axes.iter().enumerate() {
        margins[axis] = [pads[entry], pads[axes.len() + entry]];
    }
    Ok(margins)
}
