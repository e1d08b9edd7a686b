//! Operators that make a tensor from shapes, scalars and positions.

use coreloom_abi::{DType, Element, Error, Result, Tensor};

use super::args::{self, IntList, ensure, single};
use super::arithmetic::select;
use super::formula::Formula;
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
            table(planner, count([start, limit, delta])?, Box::new(move |n| start.plus(delta.times(L::from_i64(n)))))?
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

/// A list of `len` elements, each a function of its position. Unless it is small it is made by the
/// request, within its memory budget.
pub fn table<T: Element>(
    planner: &mut Planner,
    len: usize,
    element: Box<dyn Fn(i64) -> T + Send + Sync>,
) -> Result<View> {
    let output = planner.tensor(T::DTYPE, &[len])?;
    planner.fill(
        &output,
        1,
        Cost::new(128 * len as u64, output.bytes()),
        move |_, positions, output| {
            output
                .iter_mut()
                .zip(positions)
                .for_each(|(to, position)| *to = element(position as i64));
            Ok(())
        },
    );
    Ok(output)
}

/// The numbers from 0 to below `len`, along `axis` of `rank` axes.
fn positions(planner: &mut Planner, len: usize, axis: usize, rank: usize) -> Result<View> {
    let list = table(planner, len, Box::new(|position| position))?;
    Ok((axis + 1..rank).fold(list, |view, _| view.insert_axis(1)))
}

pub fn one_hot(site: &mut Site<'_>) -> Result<Operator> {
    site.require_inputs(3)?;
    let (along, wraps) = (site.node.int_or("axis", -1)?, site.node.opset >= 11);
    single(move |planner, inputs| {
        let (indices, depth, values) = (
            inputs.at(0)?,
            args::number::<i64>(planner, inputs.at(1)?)?,
            inputs.at(2)?,
        );
        ensure!(depth >= 0, "the depth is {depth}");
        let (values, rank) = (planner.reshape(values, &[2])?, indices.rank() + 1);
        let axis = super::axis(along, rank)?;
        let classes = positions(planner, depth as usize, axis, rank)?;
        let is_hot = Formula::binary(32, move |index: i64, class| {
            i64::from(index == class || wraps && index == class - depth)
        });
        let hot = is_hot.apply(
            planner,
            &[&indices.insert_axis(axis), &classes],
            DType::Bool,
        )?;
        select(planner, &hot, &values.index(0, 1), &values.index(0, 0))
    })
}

pub fn trilu(site: &mut Site<'_>) -> Result<Operator> {
    let (dtype, upper) = (site.dtype(0)?, site.node.flag_or("upper", true)?);
    let zero = Tensor::from_bytes(dtype, [], &[0; 8][..dtype.size()])?;
    let is_kept = Formula::ternary(32, move |row: i64, column, diagonal| {
        i64::from(if upper {
            column - row >= diagonal
        } else {
            column - row <= diagonal
        })
    });
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        let &[.., rows, columns] = &input.shape[..] else {
            return Err(Error::invalid_input(format!(
                "an input of shape {:?} is no matrix",
                input.shape
            )));
        };
        if input.is_empty() {
            return Ok(input.clone());
        }
        let diagonal = inputs
            .get(1)
            .map_or_else(|| planner.constant(&[], &[0i64]), args::scalar)?;
        let (rows, columns) = (
            positions(planner, rows, 0, 2)?,
            positions(planner, columns, 1, 2)?,
        );
        let (kept, zero) = (
            is_kept.apply(planner, &[&rows, &columns, &diagonal], DType::Bool)?,
            planner.known(&zero)?,
        );
        select(planner, &kept, input, &zero)
    })
}
