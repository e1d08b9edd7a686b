//! Operators that copy tensors into a larger one, in the layout of their input.

use coreloom_abi::Result;

use super::args::{ensure, single};
use super::formula::distinct;
use super::{Site, axis};
use crate::plan::{Operator, Planner, View};

pub fn concat(site: &mut Site<'_>) -> Result<Operator> {
    site.common_type(0..site.node.inputs.len())?;
    let along = site.required_int("axis")?;
    single(move |planner, inputs| {
        // A list of nothing joins anything: exporters start with one.
        let parts: Vec<_> = inputs
            .iter()
            .filter(|view| view.shape != [0])
            .cloned()
            .collect();
        match parts.first() {
            Some(first) => join(planner, &parts, axis(along, first.rank())?),
            None => inputs.at(0).cloned(),
        }
    })
}

/// Joins one or more tensors of one type along an axis.
pub fn join(planner: &mut Planner, parts: &[View], axis: usize) -> Result<View> {
    let mut shape = parts[0].shape.clone();
    shape[axis] = 0;
    for part in parts {
        let fits = part.rank() == shape.len()
            && (0..shape.len()).all(|a| a == axis || part.shape[a] == shape[a]);
        ensure!(
            fits,
            "cannot join {:?} and {:?} along axis {axis}",
            parts[0].shape,
            part.shape
        );
        shape[axis] = shape[axis].saturating_add(part.shape[axis]);
    }
    let largest = parts
        .iter()
        .rev()
        .max_by_key(|view| distinct(view))
        .unwrap_or(&parts[0]);
    if largest.shape == shape {
        return Ok(largest.clone());
    }
    let (output, mut start) = (
        planner.tensor_in_order(largest.dtype, &shape, &largest.order())?,
        0,
    );
    for part in parts {
        planner.copy(part, &output.narrow(axis, start..start + part.shape[axis]));
        start += part.shape[axis];
    }
    Ok(output)
}
