//! `Conv` and `ConvTranspose`.
//!
//! Both read and write images whose channels are next to each other in memory. An output keeps
//! ONNX's order of axes as a view, so a chain of convolutions changes layout only at its start.

mod direct;
mod expansion;
#[cfg(test)]
mod tests;
mod transposed;
mod winograd;

use coreloom_abi::{DType, Error, Result};
use coreloom_graph::Constant;
use coreloom_kernels::{Filters, Winograd};

pub use transposed::conv_transpose;

use expansion::Expansion;

use super::Site;
use super::fused::{self, BIAS, Epilogue, RESIDUAL, SCALE, WEIGHTS};
use super::loops::{Convolution, Packed};
use super::window::Window;
use crate::plan::{Inputs, Operator, Planner, View, Weight};

/// How constant filters are packed, which decides the kernels.
#[derive(Clone, Copy)]
enum Method {
    Direct,
    Depthwise,
    Winograd(Winograd),
}

pub fn conv(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(2, DType::F32)?;
    let (window, groups) = (Window::new(site.node)?, groups(site)?);
    let activation = fused::activation(site.node)?;
    let constant = site.take_constant(WEIGHTS).map(|filters| {
        check_filters(&filters.shape, groups, &window)?;
        Ok::<_, Error>((pack(site, filters, groups, &window)?, filters.shape.clone()))
    });
    let (constant, expansion) = (constant.transpose()?, Expansion::take(site)?);
    Ok(Box::new(move |planner, inputs| {
        let input = inputs.at(0)?;
        let filter_shape = match &constant {
            Some((_, shape)) => shape,
            None => &inputs.at(WEIGHTS)?.shape[..],
        };
        check_filters(filter_shape, groups, &window)?;
        let (outputs, channels, kernel) = (filter_shape[0], filter_shape[1], &filter_shape[2..]);
        match &expansion {
            Some(expansion) => expansion.check(input)?,
            None => check_input(input, filter_shape, channels * groups)?,
        }
        let geometry = window.on(&input.shape[2..], kernel)?;
        let shape = [&[input.shape[0], outputs][..], &geometry.output()].concat();
        let (epilogue, rest) = epilogue(planner, inputs, activation, &shape)?;
        let output = new_image(planner, &shape)?;
        let (slides, input) = (geometry.slides, as_image(input));
        let conv = Convolution {
            input,
            slides,
            groups,
            epilogue,
            output: as_image(&output),
        };
        let (depth, columns) = (
            channels * kernel.iter().product::<usize>(),
            outputs / groups,
        );
        match &constant {
            _ if output.is_empty() => {}
            Some(((method, weight), _)) => match (method, planner.weight(weight)) {
                (Method::Direct, view) => conv.direct(
                    planner,
                    Packed {
                        view,
                        depth,
                        columns,
                    },
                )?,
                (Method::Depthwise, view) => match &expansion {
                    Some(expansion) => expansion.then(planner, conv, view)?,
                    None => conv.depthwise(planner, view)?,
                },
                (&Method::Winograd(tile), view) => conv.winograd(planner, tile, view)?,
            },
            None => {
                let filters = inputs.at(WEIGHTS)?.move_axis(1, shape.len() - 1);
                let matrices = planner.reshape(&filters, &[groups, columns, depth])?;
                let packed = Packed::new(planner, &matrices.permute(&[0, 2, 1]))?;
                conv.direct(planner, packed)?;
            }
        }
        Ok(vec![rest.apply(planner, output)?])
    }))
}

fn groups(site: &Site<'_>) -> Result<usize> {
    match site.node.int_or("group", 1)? {
        groups @ 1..=0x4000_0000 => Ok(groups as usize),
        groups => Err(Error::new(format!("`group` is {groups}"))),
    }
}

fn check_filters(shape: &[usize], groups: usize, window: &Window) -> Result<()> {
    window.check(shape.get(2..).unwrap_or_default())?;
    match shape[0].is_multiple_of(groups) && !shape.contains(&0) {
        true => Ok(()),
        false => Err(Error::new(format!(
            "filters of {shape:?} do not make {groups} groups"
        ))),
    }
}

fn check_input(input: &View, filter_shape: &[usize], channels: usize) -> Result<()> {
    match input.rank() == filter_shape.len() && input.shape[1] == channels {
        true => Ok(()),
        false => Err(Error::invalid_input(format!(
            "an input of {:?} does not suit filters of {filter_shape:?}",
            input.shape
        ))),
    }
}

pub fn is_depthwise(filter_shape: &[usize], groups: usize) -> bool {
    matches!(*filter_shape, [outputs, 1, _] | [outputs, 1, _, _] if outputs == groups && groups > 1)
}

fn pack(
    site: &mut Site<'_>,
    constant: &Constant,
    groups: usize,
    window: &Window,
) -> Result<(Method, Weight)> {
    let kernels = site.target.kernels;
    let (outputs, channels) = (constant.shape[0], constant.shape[1]);
    let (taps, columns) = (constant.len() / (outputs * channels), outputs / groups);
    let (method, shape) = match winograd::choose(site, &constant.shape, groups, window) {
        Some(tile) => (
            Method::Winograd(tile),
            [tile.points(), kernels.packed_len(channels, outputs)],
        ),
        None if is_depthwise(&constant.shape, groups) => {
            (Method::Depthwise, [1, kernels.packed_len(taps, outputs)])
        }
        None => (
            Method::Direct,
            [groups, kernels.packed_len(taps * channels, columns)],
        ),
    };
    let scales = site.take_constant(SCALE).and_then(Constant::to_f32s);
    let weight = site.weights.pack_factors(&shape, |packed| {
        let all = Filters {
            bytes: &constant.bytes,
            scales: scales.as_deref(),
            outputs,
            channels,
            taps,
        };
        match method {
            Method::Winograd(tile) => kernels.pack_winograd(tile, all, packed),
            Method::Depthwise => kernels.pack_depthwise(all, packed),
            Method::Direct => {
                let groups = packed.chunks_exact_mut(shape[1]).enumerate();
                let part = |group: usize| all.part(group * columns..(group + 1) * columns);
                groups
                    .map(|(group, to)| kernels.pack_filters(part(group), to))
                    .sum()
            }
        }
    })?;
    Ok((method, weight))
}

/// What the kernels do to an output of `shape`, and what is left for loops of its own.
fn epilogue(
    planner: &mut Planner,
    inputs: &Inputs,
    activation: coreloom_kernels::Unary,
    shape: &[usize],
) -> Result<(Epilogue, Epilogue)> {
    let mut fused = Epilogue {
        bias: None,
        residual: inputs.get(RESIDUAL).cloned(),
        activation,
    };
    let rest = fused.split_off(shape, shape[1]);
    if let Some(residual) = &mut fused.residual {
        *residual = planner.dense(&as_image(&residual.broadcast_to(shape)?))?;
    }
    if let Some(bias) = inputs.get(BIAS) {
        if bias.shape[..] != [shape[1]] {
            let message = format!(
                "a bias of {:?} does not suit {} channels",
                bias.shape, shape[1]
            );
            return Err(Error::invalid_input(message));
        }
        fused.bias = Some(planner.dense(bias)?);
    }
    Ok((fused, rest))
}

/// A tensor with ONNX's axes and its channels last in memory.
fn new_image(planner: &mut Planner, shape: &[usize]) -> Result<View> {
    let order: Vec<_> = [0].into_iter().chain(2..shape.len()).chain([1]).collect();
    planner.tensor_in_order(DType::F32, shape, &order)
}

/// From ONNX's axes to the five of a [`Convolution`].
fn as_image(view: &View) -> View {
    let mut image = view.move_axis(1, view.rank() - 1);
    while image.rank() < 5 {
        image = image.insert_axis(1);
    }
    image
}
