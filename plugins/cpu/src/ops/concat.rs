//! Operators that copy tensors into one of another shape, in the layout of their input.

use coreloom_abi::{Error, Result, Tensor};

use super::args::{self, IntList, ensure, refuse_if, single};
use super::formula::distinct;
use super::{Site, axis, gather, generate};
use crate::plan::{Operator, Planner, View};

pub fn concat(site: &mut Site<'_>) -> Result<Operator> {
    site.common_type(0..site.node.inputs.len())?;
    let along = site.required_int("axis")?;
    single(move |planner, inputs| {
        // A list of nothing joins anything: exporters start with one.
        let parts: Vec<_> = inputs
            .iter()
            .filter(|view| view.shape[..] != [0])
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

pub fn tile(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    refuse_if!(
        site.node.opset < 6,
        "its form before opset 6 is not implemented"
    );
    let repeats = IntList::required(site, "repeats", 1)?;
    single(move |planner, inputs| {
        let (input, repeats) = (inputs.at(0)?, args::sizes(&repeats.get(planner, inputs)?)?);
        ensure!(
            repeats.len() == input.rank(),
            "the repeats {repeats:?} do not suit {:?}",
            input.shape
        );
        let order = input.order();
        let (mut view, mut shape) = (input.permute(&order), vec![0; order.len()]);
        for (place, &axis) in order.iter().enumerate().rev() {
            shape[place] = input.shape[axis].saturating_mul(repeats[axis]);
            if repeats[axis] != 1 {
                view = view.insert_axis(place);
                view.shape[place] = repeats[axis];
            }
        }
        Ok(planner
            .reshape(&view.broadcast_to(&view.shape)?, &shape)?
            .unpermute(&order))
    })
}

/// The entry that a position outside an axis of some size repeats.
type Source = fn(i64, i64) -> i64;

pub fn pad(site: &mut Site<'_>) -> Result<Operator> {
    let dtype = site.common_type([0, 2])?;
    let (pads, axes) = (
        IntList::required(site, "pads", 1)?,
        IntList::optional(site, "axes", 3)?,
    );
    let source: Option<Source> = match site.node.string_or("mode", "constant")? {
        "constant" => None,
        "edge" => Some(|at, size| at.clamp(0, size - 1)),
        "wrap" => Some(i64::rem_euclid),
        "reflect" => {
            Some(|at, size| size - 1 - (at.rem_euclid((2 * size - 2).max(1)) - (size - 1)).abs())
        }
        other => return Err(Error::new(format!("`mode` is {other:?}"))),
    };
    let default = match site.node.float("value")? {
        Some(value) => Tensor::scalar(value),
        None => Tensor::from_bytes(dtype, [], &[0; 8][..dtype.size()])?,
    };
    refuse_if!(default.dtype() != dtype, "input 0 is {dtype}, not float32");
    single(move |planner, inputs| {
        let (mut view, pads) = (inputs.at(0)?.clone(), pads.get(planner, inputs)?);
        let axes = args::axes_or_all(&axes.get(planner, inputs)?, view.rank())?;
        let margins = crop(&mut view, &axes, &pads)?;
        match (source, inputs.get(2).filter(|value| !value.is_empty())) {
            _ if margins.is_empty() => Ok(view),
            (Some(source), _) => margins
                .iter()
                .try_fold(view, |view, margin| extend(planner, &view, margin, source)),
            (None, value) => {
                let value = value.map_or_else(|| planner.known(&default), args::scalar)?;
                surround(planner, &view, &margins, &value)
            }
        }
    })
}

/// How an axis grows.
struct Margin {
    axis: usize,
    before: usize,
    /// With the padding at both ends.
    size: usize,
}

/// Applies the negative pads, and gives the margins that the others make.
fn crop(view: &mut View, axes: &[usize], pads: &[i64]) -> Result<Vec<Margin>> {
    ensure!(
        pads.len() == 2 * axes.len(),
        "the pads {pads:?} do not suit {:?}",
        view.shape
    );
    let mut margins = Vec::new();
    for (entry, &axis) in axes.iter().enumerate() {
        let (size, ends) = (view.shape[axis], [pads[entry], pads[axes.len() + entry]]);
        let padded = (size as i64).saturating_add(ends[0].saturating_add(ends[1]));
        ensure!(padded >= 0, "the pads {pads:?} remove more than there is");
        // One end may remove some of the other's padding too.
        let [start, end] = ends.map(|pad| size.min(pad.min(0).unsigned_abs() as usize));
        *view = view.narrow(axis, start..size - end);
        if padded as usize > view.shape[axis] {
            margins.push(Margin {
                axis,
                before: ends[0].clamp(0, padded) as usize,
                size: padded as usize,
            });
        }
    }
    Ok(margins)
}

fn extend(planner: &mut Planner, view: &View, margin: &Margin, source: Source) -> Result<View> {
    let (size, before) = (view.shape[margin.axis] as i64, margin.before as i64);
    ensure!(size > 0, "an empty axis has nothing to repeat");
    let sources = generate::table(
        planner,
        margin.size,
        Box::new(move |at| source(at - before, size)),
    )?;
    gather::take(planner, view, margin.axis, &sources)
}

fn surround(planner: &mut Planner, view: &View, margins: &[Margin], value: &View) -> Result<View> {
    let mut shape = view.shape.clone();
    margins
        .iter()
        .for_each(|margin| shape[margin.axis] = margin.size);
    let output = planner.tensor_in_order(view.dtype, &shape, &view.order())?;
    let mut middle = output.clone();
    for &Margin { axis, before, size } in margins {
        let end = before + view.shape[axis];
        for border in [
            middle.narrow(axis, 0..before),
            middle.narrow(axis, end..size),
        ] {
            planner.copy(&value.broadcast_to(&border.shape)?, &border);
        }
        middle = middle.narrow(axis, before..end);
    }
    planner.copy(view, &middle);
    Ok(output)
}

/// `DepthToSpace` and `SpaceToDepth`.
pub fn move_blocks(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let (to_space, block) = (
        site.node.is("DepthToSpace"),
        site.required_int("blocksize")?,
    );
    refuse_if!(!(1..=1 << 16).contains(&block), "`blocksize` is {block}");
    let (block, mode) = (block as usize, site.node.string_or("mode", "DCR")?);
    refuse_if!(!["DCR", "CRD"].contains(&mode), "`mode` is {mode:?}");
    let blocks_first = mode == "DCR";
    single(move |planner, inputs| {
        let (input, area) = (inputs.at(0)?, block * block);
        let [n, c, h, w] = match input.shape[..] {
            [n, c, h, w] if to_space && c % area == 0 => [n, c / area, h, w],
            [n, c, h, w] if !to_space && h % block == 0 && w % block == 0 => {
                [n, c, h / block, w / block]
            }
            _ => {
                return Err(Error::invalid_input(format!(
                    "{:?} is not made of blocks of {block}",
                    input.shape
                )));
            }
        };
        let shape = match to_space {
            true => [n, c, h.saturating_mul(block), w.saturating_mul(block)],
            false => [n, c.saturating_mul(area), h, w],
        };
        let output = planner.tensor_in_order(input.dtype, &shape, &input.order())?;
        // Splitting an axis never copies, so these are still views of the input and the output.
        let (deep, wide) = if to_space {
            (input, &output)
        } else {
            (&output, input)
        };
        let wide = planner.reshape(wide, &[n, c, h, block, w, block])?;
        let deep = match blocks_first {
            true => planner
                .reshape(deep, &[n, block, block, c, h, w])?
                .permute(&[0, 3, 4, 1, 5, 2]),
            false => planner
                .reshape(deep, &[n, c, block, block, h, w])?
                .permute(&[0, 1, 4, 2, 5, 3]),
        };
        let (from, to) = if to_space {
            (&deep, &wide)
        } else {
            (&wide, &deep)
        };
        planner.copy(from, to);
        Ok(output)
    })
}
