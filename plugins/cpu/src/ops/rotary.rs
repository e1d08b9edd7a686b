//! `RotaryEmbedding`.

use coreloom_abi::{DType, Error, Result};

use super::args::{ensure, refuse_if, single};
use super::{Site, gather};
use crate::plan::{Cost, Inputs, Operator, Planner, View};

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
        let shape = [x.shape[0], x.shape[1], rotated / 2];
        let angles = [
            angles(planner, inputs, 1, shape)?,
            angles(planner, inputs, 2, shape)?,
        ];
        let output = rotate(planner, &x, angles, interleaved)?;
        match input.rank() {
            4 => Ok(output.move_axis(2, 1)),
            _ => planner.reshape(&output, &input.shape),
        }
    })
}

/// The cosines or the sines, dense by batch, position and pair of features.
fn angles(
    planner: &mut Planner,
    inputs: &Inputs,
    position: usize,
    shape: [usize; 3],
) -> Result<View> {
    let mut cache = inputs.at(position)?.clone();
    if let Some(ids) = inputs.get(3) {
        ensure!(
            cache.rank() == 2,
            "a cache of shape {:?} is no table",
            cache.shape
        );
        let rows = gather::take(planner, &cache, 0, ids)?;
        cache = planner.reshape(&rows, &[&ids.shape[..], &cache.shape[1..]].concat())?;
    }
    planner.dense(&cache.broadcast_to(&shape)?)
}

fn rotate(planner: &mut Planner, x: &View, angles: [View; 2], interleaved: bool) -> Result<View> {
    let (len, heads, width, half) = (x.shape[1], x.shape[2], x.shape[3], angles[0].shape[2]);
    let heads_first = x.strides[2] > x.strides[1];
    let order = if heads_first {
        [0, 2, 1, 3]
    } else {
        [0, 1, 2, 3]
    };
    let x = planner.dense(&x.permute(&order))?;
    let output = planner.tensor(DType::F32, &x.shape)?;
    planner.fill(
        &output,
        width.max(1),
        Cost::new(24 * x.len() as u64, 2 * x.bytes()),
        move |buffers, rows, output: &mut [f32]| {
            let (x, angles) = (
                buffers.read::<f32>(&x),
                angles.each_ref().map(|view| buffers.read(view)),
            );
            for (row, output) in rows.zip(output.chunks_exact_mut(width)) {
                let token = if heads_first {
                    row / (heads * len) * len + row % len
                } else {
                    row / heads
                };
                rotate_head(
                    &x[row * width..][..width],
                    angles.map(|all| &all[token * half..][..half]),
                    interleaved,
                    output,
                );
            }
            Ok(())
        },
    );
    Ok(output.unpermute(&order))
}

fn rotate_head(x: &[f32], [cos, sin]: [&[f32]; 2], interleaved: bool, output: &mut [f32]) {
    let (half, angles) = (cos.len(), cos.iter().zip(sin));
    let turn = |[a, b]: [f32; 2], (cos, sin): (&f32, &f32)| [a * cos - b * sin, a * sin + b * cos];
    output[2 * half..].copy_from_slice(&x[2 * half..]);
    if interleaved {
        let pairs = x.as_chunks().0.iter().zip(angles);
        for (output, (&pair, angle)) in output.as_chunks_mut().0.iter_mut().zip(pairs) {
            *output = turn(pair, angle);
        }
    } else {
        let ((firsts, seconds), pairs) = (
            output.split_at_mut(half),
            x.iter().zip(&x[half..]).zip(angles),
        );
        for ((first, second), ((&a, &b), angle)) in firsts.iter_mut().zip(seconds).zip(pairs) {
            [*first, *second] = turn([a, b], angle);
        }
    }
}
