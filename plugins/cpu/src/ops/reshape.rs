//! Operators that only give another view of their input's elements.

use coreloom_abi::Result;

use super::Site;
use super::args::{IntList, refuse_if, single};
use crate::plan::Operator;

pub fn identity(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    single(|_, inputs| inputs.at(0).cloned())
}

/// Outside training, it drops nothing.
pub fn dropout(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let off = site
        .constant(2)
        .filter(|it| it.len() == 1)
        .is_some_and(|it| it.to_i64s() == Some(vec![0]));
    refuse_if!(
        site.input(2).is_some() && !off,
        "training mode is not implemented"
    );
    let old = site.node.opset < 10;
    Ok(Box::new(move |planner, inputs| {
        let input = inputs.at(0)?;
        let mut mask = planner.constant(&[], &[true])?;
        if old {
            mask = super::formula::cast(planner, &mask, input.dtype)?;
        }
        Ok(vec![input.clone(), mask.broadcast_to(&input.shape)?])
    }))
}

pub fn reshape(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let (target, allow_zero) = (
        IntList::required(site, "shape", 1)?,
        site.node.flag_or("allowzero", false)?,
    );
    single(move |planner, inputs| {
        let (input, target) = (inputs.at(0)?, target.get(planner, inputs)?);
        planner.reshape(input, &input.resolve_shape(&target, allow_zero)?)
    })
}

pub fn flatten(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let at = site.node.int_or("axis", 1)?;
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        planner.reshape(input, &input.flattened_shape(at)?)
    })
}

pub fn squeeze(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let list = IntList::optional(site, "axes", 1)?;
    single(move |planner, inputs| inputs.at(0)?.squeeze(&list.get(planner, inputs)?))
}

pub fn unsqueeze(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let list = IntList::required(site, "axes", 1)?;
    single(move |planner, inputs| inputs.at(0)?.unsqueeze(&list.get(planner, inputs)?))
}

pub fn transpose(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let list = site.node.ints("perm")?.unwrap_or_default().to_vec();
    single(move |_, inputs| inputs.at(0)?.transpose(&list))
}

pub fn expand(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let shape = IntList::required(site, "shape", 1)?;
    single(move |planner, inputs| inputs.at(0)?.expand(&shape.get(planner, inputs)?))
}

pub fn slice(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let (starts, ends) = (
        IntList::required(site, "starts", 1)?,
        IntList::required(site, "ends", 2)?,
    );
    let (axes, steps) = (
        IntList::optional(site, "axes", 3)?,
        IntList::optional(site, "steps", 4)?,
    );
    single(move |planner, inputs| {
        let (starts, ends) = (starts.get(planner, inputs)?, ends.get(planner, inputs)?);
        let (axes, steps) = (axes.get(planner, inputs)?, steps.get(planner, inputs)?);
        inputs.at(0)?.slice_axes([starts, ends, axes, steps])
    })
}

pub fn split(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let (along, list) = (
        site.node.int_or("axis", 0)?,
        IntList::optional(site, "split", 1)?,
    );
    let count = site.node.outputs.len();
    let stated = site.node.int_or("num_outputs", count as i64)?;
    refuse_if!(
        count == 0 || stated != count as i64,
        "it has {count} outputs, not {stated}"
    );
    Ok(Box::new(move |planner, inputs| {
        inputs
            .at(0)?
            .split(along, &list.get(planner, inputs)?, count)
    }))
}
