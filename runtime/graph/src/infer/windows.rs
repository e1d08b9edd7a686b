//! The shapes of operators on images and signals: convolution, pooling and resampling.

use super::expr::Expr;
use super::facts::{Call, Scalar, Shape, axes_or_all, unknown_shape};

pub(super) fn output(call: Call) -> Option<Shape> {
    let shape = call.shape(0)?;
    match call.op() {
        "Conv" | "ConvInteger" | "DeformConv" => convolution(call, 1),
        "QLinearConv" => convolution(call, 3),
        "ConvTranspose" => transposed_convolution(call),
        "AveragePool" | "LpPool" => pool(call),
        "GlobalAveragePool" | "GlobalMaxPool" | "GlobalLpPool" => {
            let mut shape = Shape::from(shape);
            shape.get_mut(2..)?.fill(1.into());
            Some(shape)
        }
        "Resize" | "Upsample" => {
            Some(resize(call, shape).unwrap_or_else(|| unknown_shape(shape.len())))
        }
        "GridSample" => Some([shape.get(..2)?, call.shape(1)?.split_last()?.1.get(1..)?].concat()),
        "RoiAlign" => Some(vec![
            call.dim(1, 0)?,
            call.dim(0, 1)?,
            call.attr("output_height", 1)?.into(),
            call.attr("output_width", 1)?.into(),
        ]),
        "STFT" => short_time_transform(call),
        _ => None,
    }
}

/// How a window moves along one axis.
struct Window {
    input: Expr,
    /// From its first element to its last, dilation included.
    reach: Expr,
    stride: i64,
    pads: [i64; 2],
}

enum Padding {
    Stated,
    Same,
    Valid,
}

fn windows(call: Call, kernel: &[Expr]) -> Option<(Vec<Window>, Padding)> {
    let inputs = call
        .shape(0)?
        .get(2..)
        .filter(|it| it.len() == kernel.len())?;
    let entry = |name, index: usize, default| match call.attr_ints(name) {
        Some([]) | None => Some(default),
        Some(list) => list.get(index).copied(),
    };
    let window = |(axis, (input, size)): (usize, (&Expr, &Expr))| {
        Some(Window {
            input: input.clone(),
            reach: (size.clone() - 1) * entry("dilations", axis, 1)? + 1,
            stride: entry("strides", axis, 1).filter(|&stride| stride > 0)?,
            pads: [
                entry("pads", axis, 0)?,
                entry("pads", axis + kernel.len(), 0)?,
            ],
        })
    };
    let windows: Vec<_> = inputs
        .iter()
        .zip(kernel)
        .enumerate()
        .map(window)
        .collect::<Option<_>>()?;
    let padding = match call.attr_str("auto_pad", "")? {
        "" | "NOTSET" => Padding::Stated,
        "SAME_UPPER" | "SAME_LOWER" => Padding::Same,
        "VALID" if windows.iter().all(|window| window.pads == [0, 0]) => Padding::Valid,
        _ => return None,
    };
    Some((windows, padding))
}

/// How many places each window stops at.
fn positions(call: Call, kernel: &[Expr]) -> Option<Shape> {
    let (windows, padding) = windows(call, kernel)?;
    let ceil = call.attr("ceil_mode", 0)? != 0;
    let count = |Window {
                     input,
                     reach,
                     stride,
                     pads,
                 }| {
        let room = input.clone() + pads[0] + pads[1] - reach;
        match padding {
            Padding::Same => input.ceil_div(stride),
            // Engines disagree on these two.
            _ if room.int().is_some_and(|room| room < 0) => Expr::unknown(),
            Padding::Valid if ceil => Expr::unknown(),
            // A window may not start in the padding at the end.
            _ if ceil => (room.ceil_div(stride) + 1).least((input + pads[0]).ceil_div(stride)),
            _ => room.floor_div(stride.into()) + 1,
        }
    };
    Some(windows.into_iter().map(count).collect())
}

pub(super) fn pool(call: Call) -> Option<Shape> {
    let kernel: Shape = call
        .attr_ints("kernel_shape")?
        .iter()
        .map(|&size| size.into())
        .collect();
    Some([call.shape(0)?.get(..2)?, &positions(call, &kernel)?].concat())
}

fn convolution(call: Call, weights: usize) -> Option<Shape> {
    let leading = vec![call.dim(0, 0)?, call.dim(weights, 0)?];
    Some([leading, positions(call, call.shape(weights)?.get(2..)?)?].concat())
}

fn transposed_convolution(call: Call) -> Option<Shape> {
    let (windows, padding) = windows(call, call.shape(1)?.get(2..)?)?;
    let mut shape = vec![call.dim(0, 0)?, call.dim(1, 1)? * call.attr("group", 1)?];
    if let Some(stated) = call.attr_ints("output_shape") {
        let spatial = &stated[stated.len().checked_sub(windows.len())?..];
        shape.extend(spatial.iter().map(|&size| Expr::from(size)));
        return Some(shape);
    }
    for (
        axis,
        Window {
            input,
            reach,
            stride,
            pads,
        },
    ) in windows.into_iter().enumerate()
    {
        let extra = call
            .attr_ints("output_padding")
            .map_or(Some(&0), |list| list.get(axis))?;
        let overlap = reach + *extra - stride;
        shape.push(match padding {
            Padding::Same if overlap.at_least(0) => input * stride,
            Padding::Same => Expr::unknown(),
            _ => input * stride + overlap - pads[0] - pads[1],
        });
    }
    Some(shape)
}

fn resize(call: Call, input: &[Expr]) -> Option<Shape> {
    let axes = axes_or_all(call.attr_ints("axes").unwrap_or_default(), input.len())?;
    let mut shape = Shape::from(input);
    // An input that is not used may be absent or empty.
    let sizes = if call.has(3) {
        call.sizes(3)?
    } else {
        Vec::new()
    };
    if sizes.len() == axes.len() {
        let stretch = call.attr_str("keep_aspect_ratio_policy", "stretch")? == "stretch";
        for (axis, size) in axes.into_iter().zip(sizes) {
            shape[axis] = if stretch { size } else { Expr::unknown() };
        }
        return Some(shape);
    }
    let scales = match call.node.floats("scales").ok()? {
        Some(scales) => scales.iter().copied().map(Scalar::Float).collect(),
        None => call.elements(if call.op() == "Resize" && call.node.opset > 10 {
            2
        } else {
            1
        })?,
    };
    if scales.len() != axes.len() || crops(call) {
        return None;
    }
    for (axis, scale) in axes.into_iter().zip(scales) {
        shape[axis] = match scale {
            Scalar::Float(factor) => input[axis].clone().scaled(factor),
            _ => Expr::unknown(),
        };
    }
    Some(shape)
}

/// Whether a `Resize` reads a region of interest.
pub(super) fn crops(call: Call) -> bool {
    call.attr_str("coordinate_transformation_mode", "") == Some("tf_crop_and_resize")
}

fn short_time_transform(call: Call) -> Option<Shape> {
    let frame = if call.has(3) {
        call.scalar(3)?.to_size()
    } else {
        call.dim(2, 0)?
    };
    let frames = (call.dim(0, 1)? - frame.clone()).floor_div(call.scalar(1)?.to_size()) + 1;
    let bins = match call.attr("onesided", 1)? {
        0 => frame,
        _ => frame.floor_div(2.into()) + 1,
    };
    Some(vec![call.dim(0, 0)?, frames, bins, 2.into()])
}
