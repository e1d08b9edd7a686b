//! `RotaryEmbedding`.

use coreloom_abi::{DType, Error, Result};
use coreloom_kernels::Binary;

use super::args::{ensure, refuse_if, single};
use super::elementwise::{binary, mul_add};
use super::{Site, concat, gather};
use crate::plan::{Inputs, Operator, Planner, View};

pub fn rotary_embedding(site: &mut Site<'_>) -> Result<Operator> {
    site.require_inputs(3)?;
    let (node, dtype) = (site.node, site.common_type(0..3)?);
    refuse_if!(dtype != DType::F32, "input 0 is {dtype}, not float32");
    if site.input(3).is_some() {
        site.require_indices(3)?;
    }
    let (heads, rotated) = (
        node.int_or("num_heads", 0)?,
        node.int_or("rotary_embedding_dim", 0)?,
    );
    refuse_if!(heads < 0 || rotated < 0, "a size is negative");
    let (heads, interleaved) = (heads as usize, node.flag_or("interleaved", false)?);
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        // By batch, position, head and feature.
        let x = match input.shape[..] {
            [_, _, _, _] => input.move_axis(1, 2),
            [batch, len, width] if heads > 0 => {
                planner.reshape(input, &[batch, len, heads, width / heads])?
            }
            _ => {
                return Err(Error::invalid_input(format!(
                    "cannot find the heads in {:?}",
                    input.shape
                )));
            }
        };
        let width = x.shape[3];
        let rotated = if rotated == 0 {
            width
        } else {
            rotated as usize
        };
        ensure!(
            rotated <= width && rotated % 2 == 0,
            "cannot rotate {rotated} of {width} features"
        );
        let turned = rotate(planner, &x.narrow(3, 0..rotated), inputs, interleaved)?;
        let output = concat::join(planner, &[turned, x.narrow(3, rotated..width)], 3)?;
        match input.rank() {
            4 => Ok(output.move_axis(2, 1)),
            _ => planner.reshape(&output, &input.shape),
        }
    })
}

/// With the two halves of each pair along an axis, a rotation is `x * cos + swapped * [-sin, sin]`.
fn rotate(planner: &mut Planner, x: &View, inputs: &Inputs, interleaved: bool) -> Result<View> {
    let (half, pair_axis) = (x.shape[3] / 2, if interleaved { 4 } else { 3 });
    let mut angles = |cache: &View| {
        let shape = [x.shape[0], x.shape[1], half];
        let rows = match inputs.get(3) {
            Some(ids) => {
                ensure!(
                    cache.rank() == 2,
                    "a cache of shape {:?} is no table",
                    cache.shape
                );
                let rows = gather::take(planner, cache, 0, ids)?;
                planner.reshape(&rows, &[&ids.shape[..], &cache.shape[1..]].concat())?
            }
            None => cache.clone(),
        };
        Ok(rows
            .broadcast_to(&shape)?
            .insert_axis(2)
            .insert_axis(pair_axis))
    };
    let (cos, sin) = (angles(inputs.at(1)?)?, angles(inputs.at(2)?)?);
    let signs = planner.constant(if interleaved { &[2] } else { &[2, 1] }, &[-1f32, 1.0])?;
    let sin = binary(planner, Binary::Mul, &sin, &signs)?;
    let pair_shape = if interleaved { [half, 2] } else { [2, half] };
    let pairs = planner.reshape(x, &[&x.shape[..3], &pair_shape].concat())?;
    let straight = binary(planner, Binary::Mul, &pairs, &cos)?;
    let turned = mul_add(planner, &pairs.slice(pair_axis, 1, 2, -1), &sin, &straight)?;
    planner.reshape(&turned, &x.shape)
}
