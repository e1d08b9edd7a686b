//! Elementwise functions of `f32` tensors, on the vector kernels. Inputs may have any layout and
//! are broadcast; the output keeps the layout of the largest.

use std::sync::Arc;

use coreloom_abi::{DType, Result};
use coreloom_graph::{Graph, Node};
use coreloom_kernels::{Binary, Operand, Unary};

use super::along::rectangles;
use super::formula::Aligned;
use crate::plan::{Planner, View, Walk};

/// Runs shorter than this are gathered into longer ones before a kernel sees them.
const SHORT_RUN: usize = 8;

/// The function that a node applies to its first input, if it is one that the kernels have and its
/// parameters are constant.
pub fn activation(graph: &Graph, node: &Node) -> Option<Unary> {
    if graph[node.input(0)?].dtype()? != DType::F32 {
        return None;
    }
    let float = |name, default| node.float_or(name, default).ok();
    let bound = |position, name, default| match node.input(position) {
        None => float(name, default),
        Some(id) => {
            let constant = graph[id].constant.as_ref().filter(|it| it.len() == 1)?;
            Some(constant.to_f32s()?[0]).filter(|bound| !bound.is_nan())
        }
    };
    Some(match (node.domain.as_str(), node.op.as_str()) {
        ("", "Relu") => Unary::RELU,
        ("", "Clip") => Unary::Clamp(
            bound(1, "min", f32::NEG_INFINITY)?,
            bound(2, "max", f32::INFINITY)?,
        ),
        ("", "LeakyRelu") => Unary::LeakyRelu(float("alpha", 0.01)?),
        ("", "HardSigmoid") => Unary::HardSigmoid(float("alpha", 0.2)?, float("beta", 0.5)?),
        ("", "HardSwish") => Unary::HardSwish,
        ("", "Sigmoid") => Unary::Sigmoid,
        ("", "Swish") => Unary::Swish(float("alpha", 1.0)?),
        ("", "Tanh") => Unary::Tanh,
        ("", "Gelu") => match node.string_or("approximate", "none").ok()? {
            "none" => Unary::Gelu,
            "tanh" => Unary::GeluTanh,
            _ => return None,
        },
        ("", "Erf") => Unary::Erf,
        ("", "Exp") => Unary::Exp,
        ("", "Log") => Unary::Log,
        ("", "Elu") => Unary::Elu {
            alpha: float("alpha", 1.0)?,
            gamma: 1.0,
        },
        ("", "Selu") => Unary::Elu {
            alpha: float("alpha", 1.673_263_2)?,
            gamma: float("gamma", 1.050_701)?,
        },
        ("", "Softplus") => Unary::Softplus,
        ("", "Mish") => Unary::Mish,
        ("", "Sin") => Unary::Sin,
        ("", "Cos") => Unary::Cos,
        ("", "Floor") => Unary::Floor,
        ("", "Ceil") => Unary::Ceil,
        ("", "Round") => Unary::Round,
        ("", "Sqrt") => Unary::Sqrt,
        _ => return None,
    })
}

pub fn unary(planner: &mut Planner, function: Unary, input: &View) -> Result<View> {
    let kernels = planner.target.kernels;
    zip(
        planner,
        [input],
        function.flops(),
        move |[x], len, output| {
            for (row, output) in output.chunks_exact_mut(len).enumerate() {
                let input = &x.values[row * x.stride..];
                if x.repeats {
                    output.fill(input[0]);
                    kernels.unary_in_place(function, output);
                } else {
                    kernels.unary(function, &input[..len], output);
                }
            }
        },
    )
}

pub fn binary(planner: &mut Planner, function: Binary, left: &View, right: &View) -> Result<View> {
    let (kernels, flops) = (
        planner.target.kernels,
        if function == Binary::Div { 20 } else { 2 },
    );
    zip(
        planner,
        [left, right],
        flops,
        move |operands, len, output| kernels.binary(function, operands, len, output),
    )
}

/// `x * factor + addend`.
pub fn mul_add(planner: &mut Planner, x: &View, factor: &View, addend: &View) -> Result<View> {
    let kernels = planner.target.kernels;
    zip(
        planner,
        [x, factor, addend],
        2,
        move |operands, len, output| kernels.mul_add(operands, len, output),
    )
}

/// Plans a kernel that takes rows of its inputs, their length, and rows of the output.
fn zip<const N: usize>(
    planner: &mut Planner,
    inputs: [&View; N],
    flops: u64,
    kernel: impl Fn([Operand<'_>; N], usize, &mut [f32]) + Send + Sync + 'static,
) -> Result<View> {
    let aligned = Aligned::new(planner, &inputs, DType::F32)?;
    let views: [View; N] = std::array::from_fn(|input| aligned.inputs[input].clone());
    let mut rows = Walk::new(views.each_ref());
    let (len, steps) = rows.axes.pop().expect("a walk has an axis");
    if rows.axes.is_empty() {
        rows.axes.push((1, [0; N]));
    }
    let (count, strides) = rows.inner();
    let in_place = steps.iter().all(|step| (0..=1).contains(step))
        && strides.iter().all(|&stride| stride >= 0);
    if !in_place || len < SHORT_RUN && count > SHORT_RUN {
        aligned.emit(
            planner,
            flops,
            Arc::new(move |inputs, output| {
                kernel(
                    std::array::from_fn(|input| Operand::row(inputs[input])),
                    output.len(),
                    output,
                );
                Ok(())
            }),
        );
        return Ok(aligned.result);
    }
    planner.fill(
        &aligned.output,
        1,
        aligned.cost(flops),
        move |buffers, positions, mut output| {
            for (numbers, columns) in rectangles(positions, len) {
                rows.for_each_run(numbers, |run, offsets| {
                    let operands = std::array::from_fn(|input| Operand {
                        values: &buffers.whole(&views[input])
                            [offsets[input] + columns.start * steps[input] as usize..],
                        stride: strides[input] as usize,
                        repeats: steps[input] == 0,
                    });
                    let part = output.split_off_mut(..run.len() * columns.len());
                    kernel(
                        operands,
                        columns.len(),
                        part.expect("the output has these rows"),
                    );
                });
            }
            Ok(())
        },
    );
    Ok(aligned.result)
}
