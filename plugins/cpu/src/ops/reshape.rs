//! Operators that only give another view of their input's elements.

use coreloom_abi::{Error, Result};

use super::args::{self, IntList, ensure, refuse_if, single};
use super::{Site, axis};
use crate::plan::{Operator, PerAxis, View, broadcast_shape};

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
        let wrong =
            || Error::invalid_input(format!("cannot reshape {:?} to {target:?}", input.shape));
        let shape = resolve(&target, input, allow_zero).ok_or_else(wrong)?;
        planner.reshape(input, &shape)
    })
}

/// Replaces 0 with the input's size, and -1 with what is left.
fn resolve(target: &[i64], input: &View, allow_zero: bool) -> Option<PerAxis<usize>> {
    let open = target.iter().position(|&size| size == -1);
    let size = |(axis, &size): (usize, &i64)| match size {
        0 if !allow_zero => input.shape.get(axis).copied(),
        _ if open == Some(axis) => Some(1),
        _ => usize::try_from(size).ok(),
    };
    let mut shape: PerAxis<_> = target.iter().enumerate().map(size).collect::<Option<_>>()?;
    if let Some(open) = open {
        // A 0 that both shapes have cancels, as it does for an empty batch.
        let len = |shape: &[usize]| {
            shape
                .iter()
                .try_fold(1usize, |len, &size| len.checked_mul(size.max(1)))
        };
        shape[open] = match input.is_empty() && !shape.contains(&0) {
            true => 0,
            false => len(&input.shape)? / len(&shape)?,
        };
    }
    Some(shape)
}

pub fn flatten(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let at = site.node.int_or("axis", 1)?;
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        let at = if at == input.rank() as i64 {
            input.rank()
        } else {
            axis(at, input.rank())?
        };
        let (rows, columns) = input.shape.split_at(at);
        planner.reshape(input, &[rows.iter().product(), columns.iter().product()])
    })
}

pub fn squeeze(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let list = IntList::optional(site, "axes", 1)?;
    single(move |planner, inputs| {
        let (mut view, list) = (inputs.at(0)?.clone(), list.get(planner, inputs)?);
        let named = args::axes(&list, view.rank())?;
        for axis in (0..view.rank()).rev() {
            let size = view.shape[axis];
            if named.contains(&axis) || named.is_empty() && size == 1 {
                ensure!(
                    size == 1,
                    "cannot squeeze axis {axis}, whose size is {size}"
                );
                view = view.index(axis, 0);
            }
        }
        Ok(view)
    })
}

pub fn unsqueeze(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let list = IntList::required(site, "axes", 1)?;
    single(move |planner, inputs| {
        let (input, list) = (inputs.at(0)?, list.get(planner, inputs)?);
        let rank = input.rank() + list.len();
        ensure!(
            rank <= coreloom_abi::MAX_RANK,
            "{rank} dimensions are too many"
        );
        let mut axes = args::axes(&list, rank)?;
        axes.sort_unstable();
        Ok(axes
            .into_iter()
            .fold(input.clone(), |view, axis| view.insert_axis(axis)))
    })
}

pub fn transpose(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let list = site.node.ints("perm")?.unwrap_or_default().to_vec();
    single(move |_, inputs| {
        let input = inputs.at(0)?;
        let axes = match list.is_empty() {
            true => (0..input.rank()).rev().collect(),
            false => args::axes(&list, input.rank())?,
        };
        ensure!(
            axes.len() == input.rank(),
            "{list:?} does not permute {:?}",
            input.shape
        );
        Ok(input.permute(&axes))
    })
}

pub fn expand(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let shape = IntList::required(site, "shape", 1)?;
    single(move |planner, inputs| {
        let (input, shape) = (inputs.at(0)?, args::sizes(&shape.get(planner, inputs)?)?);
        input.broadcast_to(&broadcast_shape(&[&input.shape, &shape])?)
    })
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
        let mut view = inputs.at(0)?.clone();
        let (starts, ends) = (starts.get(planner, inputs)?, ends.get(planner, inputs)?);
        let (mut axes, steps) = (axes.get(planner, inputs)?, steps.get(planner, inputs)?);
        if axes.is_empty() {
            axes.extend(0..starts.len() as i64);
        }
        let count = starts.len();
        let agree = ends.len() == count && axes.len() == count && [0, count].contains(&steps.len());
        ensure!(agree, "the starts, ends, axes and steps differ in number");
        for (entry, axis) in args::axes(&axes, view.rank())?.into_iter().enumerate() {
            let (size, step) = (view.shape[axis] as i64, *steps.get(entry).unwrap_or(&1));
            ensure!(step != 0, "a step is 0");
            let [start, end] =
                [starts[entry], ends[entry]].map(|at| if at < 0 { at + size } else { at });
            let (start, end) = match step > 0 {
                true => (start.clamp(0, size), end.clamp(0, size)),
                false => (start.max(0).min(size - 1), end.clamp(-1, size - 1)),
            };
            let span = ((end - start) * step.signum()).max(0) as u64;
            view = view.slice(
                axis,
                start as usize,
                span.div_ceil(step.unsigned_abs()) as usize,
                step as isize,
            );
        }
        Ok(view)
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
        let input = inputs.at(0)?;
        let axis = axis(along, input.rank())?;
        let (size, mut parts) = (input.shape[axis], args::sizes(&list.get(planner, inputs)?)?);
        if parts.is_empty() {
            let each = size.div_ceil(count);
            parts.extend((0..count).map(|part| size.saturating_sub(part * each).min(each)));
        }
        let total = parts
            .iter()
            .fold(0, |total, &part| part.saturating_add(total));
        ensure!(
            total == size && parts.len() == count,
            "cannot split {size} into {count} parts of {parts:?}"
        );
        let mut end = 0;
        let views = parts.iter().map(|part| {
            end += part;
            input.narrow(axis, end - part..end)
        });
        Ok(views.collect())
    }))
}
