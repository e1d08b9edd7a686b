//! `ConvTranspose`: a product gives every input pixel's share for each tap, and then each output
//! pixel gathers the shares that land on it.

use coreloom_abi::{DType, Error, Result, Tensor};
use coreloom_graph::{Constant, Node};
use coreloom_kernels::Slide;

use super::{as_image, check_filters, check_input, epilogue, groups, new_image};
use crate::ops::Site;
use crate::ops::fused::{self, Epilogue, WEIGHTS};
use crate::ops::loops::{Packed, PackedWeight, add};
use crate::ops::matmul::multiply;
use crate::ops::window::{AutoPad, Window};
use crate::plan::{Cost, Operator, Planner, View};

/// The attributes that decide the output's size.
struct Spread {
    window: Window,
    output_padding: Vec<i64>,
    output_shape: Vec<i64>,
}

impl Spread {
    fn new(node: &Node) -> Result<Self> {
        let list = |name| Ok::<_, Error>(node.ints(name)?.unwrap_or_default().to_vec());
        Ok(Self {
            window: Window::new(node)?,
            output_padding: list("output_padding")?,
            output_shape: list("output_shape")?,
        })
    }

    /// The slide of the convolution that this is the transpose of, so its input is our output.
    fn slide(&self, axis: usize, rank: usize, input: usize, kernel: usize) -> Option<Slide> {
        let Window {
            strides,
            dilations,
            pads,
            auto_pad,
            ..
        } = &self.window;
        let [stride, dilation] = [strides, dilations].map(|list| *list.get(axis).unwrap_or(&1));
        let extra = usize::try_from(*self.output_padding.get(axis).unwrap_or(&0)).ok()?;
        let full = input
            .checked_sub(1)?
            .checked_mul(stride)?
            .checked_add(extra)?
            .checked_add((kernel - 1) * dilation + 1)?;
        let wanted = match self.output_shape.iter().rev().nth(rank - 1 - axis) {
            Some(&size) => Some(usize::try_from(size).ok()?),
            None if matches!(auto_pad, AutoPad::SameUpper | AutoPad::SameLower) => {
                Some(full.min(input.saturating_mul(stride)))
            }
            None => None,
        };
        let (size, pad) = match wanted.map(|size| (size, full.saturating_sub(size))) {
            Some((size, cut)) if *auto_pad == AutoPad::SameUpper => (size, cut / 2),
            Some((size, cut)) => (size, cut - cut / 2),
            None => {
                let [before, after] =
                    [axis, rank + axis].map(|entry| *pads.get(entry).unwrap_or(&0));
                (full.checked_sub(before + after)?, before)
            }
        };
        Some(Slide {
            input: size,
            output: input,
            kernel,
            stride,
            dilation,
            pad,
        })
    }
}

/// From ONNX's `[channels, outputs, taps..]` to a matrix of `[channels, (taps, outputs)]` a group.
fn matrices(filters: &Constant, groups: usize) -> Result<Constant> {
    let (channels, outputs) = (filters.shape[0], filters.shape[1]);
    let columns = filters.len() / channels;
    let (taps, (floats, _)) = (columns / outputs, filters.bytes.as_chunks());
    let mut moved = Vec::with_capacity(filters.len());
    for row in floats.chunks_exact(columns) {
        (0..taps).for_each(|tap| {
            moved.extend(
                row[tap..]
                    .iter()
                    .step_by(taps)
                    .map(|&bits| f32::from_le_bytes(bits)),
            )
        });
    }
    Ok(Tensor::new([groups, channels / groups, columns], moved)?.into())
}

pub fn conv_transpose(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(2, DType::F32)?;
    let (spread, groups) = (Spread::new(site.node)?, groups(site)?);
    let activation = fused::activation(site.node)?;
    let constant = site.take_constant(WEIGHTS).map(|filters| {
        check_filters(&filters.shape, groups, &spread.window)?;
        let packed = PackedWeight::new(
            site.weights,
            site.target.kernels,
            &matrices(filters, groups)?,
            false,
        )?;
        Ok::<_, Error>((packed, filters.shape.clone()))
    });
    let constant = constant.transpose()?;
    Ok(Box::new(move |planner, inputs| {
        let input = inputs.at(0)?;
        let (right, filter_shape) = match &constant {
            Some((packed, shape)) => (packed.view(planner), &shape[..]),
            None => {
                let filters = inputs.at(WEIGHTS)?;
                check_filters(&filters.shape, groups, &spread.window)?;
                let shape = [
                    groups,
                    filters.shape[0] / groups,
                    filters.len() / filters.shape[0],
                ];
                let matrices =
                    planner.reshape(&filters.move_axis(1, filters.rank() - 1), &shape)?;
                (Packed::new(planner, &matrices)?, &filters.shape[..])
            }
        };
        check_input(input, filter_shape, filter_shape[0])?;
        let (rank, mut slides) = (input.rank() - 2, [Slide::NONE; 3]);
        let mut shape = vec![input.shape[0], groups * filter_shape[1]];
        for (axis, slide) in slides[3 - rank..].iter_mut().enumerate() {
            let misfit = || {
                Error::invalid_input(format!(
                    "the attributes do not suit an input of {:?}",
                    input.shape
                ))
            };
            *slide = spread
                .slide(axis, rank, input.shape[2 + axis], filter_shape[2 + axis])
                .ok_or_else(misfit)?;
            shape.push(slide.input);
        }
        let (epilogue, rest) = epilogue(planner, inputs, activation, &shape)?;
        let pixels = planner.reshape(
            &as_image(input),
            &[input.len() / filter_shape[0], groups, right.depth],
        )?;
        let shares = multiply(planner, &pixels.permute(&[1, 0, 2]), &right, Epilogue::NONE)?;
        let output = new_image(planner, &shape)?;
        gather(planner, shares, slides, epilogue, &as_image(&output));
        Ok(vec![rest.apply(planner, output)?])
    }))
}

/// The taps that reach position `at` of the larger side, and the positions that they come from.
fn sources(slide: Slide, at: usize) -> impl Iterator<Item = (usize, usize)> {
    let at = at + slide.pad;
    let last = (at / slide.stride).min(slide.output - 1);
    let mut source = at
        .saturating_sub((slide.kernel - 1) * slide.dilation)
        .div_ceil(slide.stride);
    std::iter::from_fn(move || {
        while source <= last {
            let reach = at - source * slide.stride;
            match reach % slide.dilation {
                0 => {
                    source += 1;
                    return Some((reach / slide.dilation, source - 1));
                }
                // On to the next tap, however many positions a wide dilation puts in between.
                past => source += past.div_ceil(slide.stride),
            }
        }
        None
    })
}

/// `shares` is a dense `[groups, input pixels, (taps, outputs)]`.
fn gather(
    planner: &mut Planner,
    shares: View,
    [deep, high, wide]: [Slide; 3],
    epilogue: Epilogue,
    output: &View,
) {
    let (kernels, channels) = (planner.target.kernels, output.shape[4]);
    let (group_len, columns) = (
        shares.shape[1] * shares.shape[2],
        channels / shares.shape[0],
    );
    let flops = 8 * shares.len() as u64 + (8 + 1024 / channels as u64) * output.len() as u64;
    planner.detail(format_args!("gather"));
    planner.fill(
        output,
        channels,
        Cost::new(flops, shares.bytes() + output.bytes()),
        move |buffers, pixels, all: &mut [f32]| {
            let floats = buffers.read::<f32>(&shares);
            for (pixel, sums) in pixels.clone().zip(all.chunks_exact_mut(channels)) {
                match &epilogue.bias {
                    Some(bias) => sums.copy_from_slice(buffers.read(bias)),
                    None => sums.fill(0.0),
                }
                let (line, x) = (pixel / wide.input, pixel % wide.input);
                let (plane, y) = (line / high.input, line % high.input);
                for (tap_z, z) in sources(deep, plane % deep.input) {
                    for ((tap_y, y), (tap_x, x)) in
                        sources(high, y).flat_map(|y| sources(wide, x).map(move |x| (y, x)))
                    {
                        let source = ((plane / deep.input * deep.output + z) * high.output + y)
                            * wide.output
                            + x;
                        let start = source * shares.shape[2]
                            + ((tap_z * high.kernel + tap_y) * wide.kernel + tap_x) * columns;
                        for (group, sums) in sums.chunks_exact_mut(columns).enumerate() {
                            add(sums, &floats[group * group_len + start..]);
                        }
                    }
                }
            }
            if let Some(residual) = &epilogue.residual {
                add(all, &buffers.read(residual)[pixels.start * channels..]);
            }
            kernels.unary_in_place(epilogue.activation, all);
            Ok(())
        },
    );
}
