//! Operators that copy a tensor and then write to the positions that another names.

use std::sync::Arc;

use coreloom_abi::{DType, Error, Result};

use super::args::{ensure, single};
use super::formula::cast;
use super::gather::{Places, dense_indices};
use super::lanes::{Lane, lane_of, with_lane};
use super::{Site, axis};
use crate::plan::{Cost, Operator, Planner, View};

/// The updates in one loop, where there are not very many.
const UPDATES: usize = 16 << 10;
const MAX_LOOPS: usize = 4096;

/// What an element becomes, given its value and an update.
type Merge<L> = fn(L, L) -> L;

/// `None` replaces the element.
fn merger<L: Lane>(reduction: &str) -> Result<Option<Merge<L>>> {
    Ok(Some(match reduction {
        "none" => return Ok(None),
        "add" => L::plus,
        "mul" => L::times,
        "max" => L::greater,
        "min" => L::lesser,
        other => return Err(Error::new(format!("`reduction` is {other:?}"))),
    }))
}

pub fn scatter(site: &mut Site<'_>) -> Result<Operator> {
    site.require_inputs(3)?;
    site.require_indices(1)?;
    let dtype = site.common_type([0, 2])?;
    let along = (!site.node.is("ScatterND")).then_some(site.node.int_or("axis", 0)?);
    let reduction = site.node.string_or("reduction", "none")?.to_owned();
    merger::<f32>(&reduction)?;
    single(move |planner, inputs| {
        let (data, indices) = (
            cast(planner, inputs.at(0)?, lane_of(dtype))?,
            dense_indices(planner, inputs.at(1)?)?,
        );
        let output = planner.tensor(data.dtype, &data.shape)?;
        let places = match along {
            Some(along) => Places::of_elements(&output, &indices, axis(along, data.rank())?)?,
            None => Places::of_slices(&output, &indices, 0)?,
        };
        let updates = cast(planner, inputs.at(2)?, data.dtype)?;
        ensure!(
            updates.shape == places.shape,
            "the updates are {:?}, not {:?}",
            updates.shape,
            places.shape
        );
        ensure!(
            updates.is_empty() || !output.is_empty(),
            "an empty tensor has nothing to update"
        );
        let updates = planner.dense(&updates)?;
        planner.copy(&data, &output);
        with_lane!(dtype, L => write::<L>(planner, &output, places, &updates, merger(&reduction)?));
        cast(planner, &output, dtype)
    })
}

/// Indices may repeat, so the updates are made in order, by loops of one unit each.
fn write<L: Lane>(
    planner: &mut Planner,
    output: &View,
    places: Places,
    updates: &View,
    merge: Option<Merge<L>>,
) {
    let (len, each) = (updates.len(), UPDATES.max(updates.len() / MAX_LOOPS));
    let (total, loops, places) = (places.cost(), len.div_ceil(each) as u64, Arc::new(places));
    for start in (0..len).step_by(each) {
        let (places, updates) = (places.clone(), updates.clone());
        let cost = Cost::new(total.flops / loops, total.bytes / loops);
        planner.fill(
            output,
            output.len().max(1),
            cost,
            move |buffers, _, output: &mut [L]| {
                let updates = &buffers.read::<L>(&updates)[start..];
                places.for_each_run(
                    buffers,
                    start..len.min(start + each),
                    &mut |run, offset, step| {
                        for (index, &update) in updates[run].iter().enumerate() {
                            let element = &mut output[offset + index * step as usize];
                            *element = merge.map_or(update, |merge| merge(*element, update));
                        }
                    },
                )
            },
        );
    }
}
