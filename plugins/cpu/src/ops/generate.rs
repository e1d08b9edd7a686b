//! Operators that make a tensor from shapes and scalars.

use coreloom_abi::{DType, Error, Result, Tensor};

use super::args::{self, IntList, ensure, single};
use super::lanes::{Lane, with_lane};
use super::{Site, formula};
use crate::plan::{Cost, Operator, Planner, View};

pub fn shape(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let bounds = [
        site.node.int_or("start", 0)?,
        site.node.int_or("end", i64::MAX)?,
    ];
    single(move |planner, inputs| {
        let shape = &inputs.at(0)?.shape;
        let rank = shape.len() as i64;
        let [start, end] =
            bounds.map(|at| if at < 0 { at + rank } else { at }.clamp(0, rank) as usize);
        let sizes: Vec<_> = shape[start..end.max(start)]
            .iter()
            .map(|&size| size as i64)
            .collect();
        planner.constant(&[sizes.len()], &sizes)
    })
}

pub fn size(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    single(|planner, inputs| planner.constant(&[], &[inputs.at(0)?.len() as i64]))
}

pub fn constant_of_shape(site: &mut Site<'_>) -> Result<Operator> {
    let shape = IntList::required(site, "shape", 0)?;
    let value = match site.node.tensor("value")? {
        Some(value) => value.to_tensor()?.reshape([])?,
        None => Tensor::scalar(0f32),
    };
    single(move |planner, inputs| {
        let shape = args::sizes(&shape.get(planner, inputs)?)?;
        planner.known(&value)?.broadcast_to(&shape)
    })
}

pub fn range(site: &mut Site<'_>) -> Result<Operator> {
    site.require_inputs(3)?;
    let dtype = site.common_type(0..3)?;
    single(move |planner, inputs| {
        let output = with_lane!(dtype, L => {
            let mut number = |position| args::number::<L>(planner, inputs.at(position)?);
            let [start, limit, delta] = [number(0)?, number(1)?, number(2)?];
            steps(planner, start, delta, count([start, limit, delta])?)?
        });
        formula::cast(planner, &output, dtype)
    })
}

fn count<L: Lane>([start, limit, delta]: [L; 3]) -> Result<usize> {
    ensure!(delta.is_true(), "the step is 0");
    if L::DTYPE.is_float() {
        return Ok(
            ((limit.cast::<f64>() - start.cast::<f64>()) / delta.cast::<f64>()).ceil() as usize,
        );
    }
    let [start, limit, delta] = [start, limit, delta].map(|x| i128::from(x.cast::<i64>()));
    let span = ((limit - start) * delta.signum()).max(0) as u128;
    usize::try_from(span.div_ceil(delta.unsigned_abs())).map_err(Error::invalid_input)
}

/// `count` numbers from `start`, `delta` apart.
pub fn steps<L: Lane>(planner: &mut Planner, start: L, delta: L, count: usize) -> Result<View> {
    let output = planner.tensor(L::DTYPE, &[count])?;
    planner.fill(
        &output,
        1,
        Cost::new(32 * count as u64, output.bytes()),
        move |_, positions, output| {
            for (element, position) in output.iter_mut().zip(positions) {
                *element = start.plus(delta.times(L::from_i64(position as i64)));
            }
            Ok(())
        },
    );
    Ok(output)
}
