//! Convolution with one filter for each channel, a line of outputs at a time.

use std::ops::Range;

use coreloom_abi::{DType, Result};
use coreloom_kernels::{Depthwise, Gemm, Kernels, Left, Region, Slide, Unary};

use super::{Convolution, Packed, add, is_rows};
use crate::ops::fused::Epilogue;
use crate::plan::{Buffers, Cost, Planner, View};

/// The most multiply-adds in a piece of a line. Sound is one very long line.
const PIECE_STEPS: usize = 1 << 18;

/// A 1x1 convolution that comes before a depthwise one.
pub struct Pointwise {
    pub right: Packed,
    pub bias: View,
    pub activation: Unary,
}

impl Convolution {
    pub fn depthwise(mut self, planner: &mut Planner, filters: View) -> Result<()> {
        self.input = planner.with_dense_rows(&self.input)?;
        self.describe(planner, " depthwise");
        let (kernels, [_, high, wide]) = (planner.target.kernels, self.slides);
        assert!(self.is_depthwise(kernels, &filters) && self.input.shape[4] == self.groups);
        let piece = PIECE_STEPS / (high.kernel * wide.kernel * self.groups);
        let piece = piece.max(1).next_multiple_of(Depthwise::PIXELS);
        let pieces = wide.output.div_ceil(piece);
        let units = self.input.shape[0] * high.output * pieces;
        planner.emit(units, self.depthwise_cost(), 0, move |buffers, units, _| {
            for (line, x) in units.map(|unit| (unit / pieces, unit % pieces * piece)) {
                let strides = &self.input.strides;
                let image = buffers
                    .start::<f32>(&self.input)
                    .wrapping_offset((line / high.output) as isize * strides[0]);
                let (source, pixels) = (
                    (image.cast_const(), [strides[2], strides[3]]),
                    x..wide.output.min(x + piece),
                );
                // SAFETY: the source is the line's image, and no other unit has the piece.
                unsafe { self.depthwise_line(kernels, buffers, &filters, source, line, pixels) };
            }
            Ok(())
        });
        Ok(())
    }

    /// Does both in one loop, `band` lines of the output at a time. The input is that of `first`.
    pub fn expanded_depthwise(
        mut self,
        planner: &mut Planner,
        first: Pointwise,
        filters: View,
        band: usize,
    ) -> Result<()> {
        let Pointwise {
            right,
            bias,
            activation,
        } = first;
        self.input = planner.dense(&self.input)?;
        self.describe(planner, " expanded depthwise");
        let (kernels, [_, high, wide]) = (planner.target.kernels, self.slides);
        assert!(self.is_depthwise(kernels, &filters) && right.is_for(kernels, &[]));
        assert!(right.depth == self.input.shape[4] && right.columns == self.groups);
        assert!(is_rows(&bias, &[], &[right.columns]));
        let (depth, columns, bands) = (right.depth, right.columns, high.output.div_ceil(band));
        let (units, most_pixels) = (self.input.shape[0] * bands, reach(high, band) * wide.input);
        let stride = columns.next_multiple_of(16);
        let pixel_flops = 2 * right.view.len() as u64 + (8 + activation.flops()) * columns as u64;
        let Cost { flops, bytes } = self.depthwise_cost();
        let cost = Cost::new(flops + (units * most_pixels) as u64 * pixel_flops, bytes);
        planner.emit(
            units,
            cost,
            most_pixels * stride * DType::F32.size(),
            move |buffers, units, scratch| {
                for (image, first) in units.map(|unit| (unit / bands, unit % bands * band)) {
                    let lines = first..high.output.min(first + band);
                    let [top, bottom] = [0, reach(high, lines.len())].map(|more| {
                        (first * high.stride + more)
                            .saturating_sub(high.pad)
                            .min(high.input)
                    });
                    let (pixels, expanded) = (
                        (bottom - top) * wide.input,
                        scratch.as_mut_ptr().cast::<f32>(),
                    );
                    let start = buffers
                        .start::<f32>(&self.input)
                        .wrapping_add((image * high.input + top) * wide.input * depth);
                    let line_len = wide.output * columns;
                    let output = buffers
                        .start::<f32>(&self.output)
                        .wrapping_add((image * high.output + first) * line_len);
                    let gemm = Gemm {
                        bias: buffers.start(&bias),
                        activation,
                        upcoming: [
                            Region::of(output, lines.len() * line_len),
                            Region::of(start.wrapping_add(pixels * depth), pixels * depth),
                            Region::EMPTY,
                        ],
                        ..Gemm::plain(
                            (pixels, depth, columns),
                            Left::Matrix(start, depth as isize),
                            buffers.start(&right.view),
                            (expanded, stride as isize),
                        )
                    };
                    let source = (
                        expanded
                            .wrapping_sub(top * wide.input * stride)
                            .cast_const(),
                        [(wide.input * stride) as isize, stride as isize],
                    );
                    // SAFETY: the scratch holds the lines that the band reads, and no other unit has it.
                    unsafe {
                        kernels.gemm(&gemm);
                        for line in lines {
                            self.depthwise_line(
                                kernels,
                                buffers,
                                &filters,
                                source,
                                image * high.output + line,
                                0..wide.output,
                            );
                        }
                    }
                }
                Ok(())
            },
        );
        Ok(())
    }

    /// Whether the output has a channel for each group, and `filters` a filter for each.
    fn is_depthwise(&self, kernels: Kernels, filters: &View) -> bool {
        let taps = self.slides[1].kernel * self.slides[2].kernel;
        self.is_planar()
            && self.output.shape[4] == self.groups
            && is_rows(filters, &[1], &[kernels.packed_len(taps, self.groups)])
    }

    fn depthwise_cost(&self) -> Cost {
        // Besides its multiply-adds, an output has loads and a store that nothing else shares.
        let each = 2 * (self.slides[1].kernel * self.slides[2].kernel) as u64
            + 56
            + self.epilogue.activation.flops();
        Cost::new(
            each.saturating_mul(self.output.len() as u64),
            self.input.bytes() + self.output.bytes(),
        )
    }

    /// Some pixels of a line, which is counted through all the images.
    ///
    /// # Safety
    /// `input` has the lines that they read, and nothing else uses their outputs.
    unsafe fn depthwise_line(
        &self,
        kernels: Kernels,
        buffers: &Buffers,
        filters: &View,
        input: (*const f32, [isize; 2]),
        line: usize,
        pixels: Range<usize>,
    ) {
        let ([_, high, wide], channels) = (self.slides, self.groups);
        let (
            Epilogue {
                bias,
                residual,
                activation,
            },
            start,
        ) = (&self.epilogue, line * wide.output * channels);
        let work = Depthwise {
            slides: [high, wide],
            channels,
            input,
            filters: buffers.start(filters),
            bias: bias
                .as_ref()
                .map_or(std::ptr::null(), |bias| buffers.start(bias)),
            activation: if residual.is_some() {
                Unary::IDENTITY
            } else {
                *activation
            },
            line: line % high.output,
            pixels: (pixels.start, pixels.end),
            output: buffers.start::<f32>(&self.output).wrapping_add(start),
        };
        // SAFETY: the caller's promise.
        let sums = unsafe {
            kernels.depthwise(&work);
            std::slice::from_raw_parts_mut(
                work.output.add(pixels.start * channels),
                pixels.len() * channels,
            )
        };
        if let Some(residual) = residual {
            add(
                sums,
                &buffers.read(residual)[start + pixels.start * channels..],
            );
            kernels.unary_in_place(*activation, sums);
        }
    }
}

/// The input lines under so many output lines.
fn reach(high: Slide, lines: usize) -> usize {
    (lines - 1) * high.stride + (high.kernel - 1) * high.dilation + 1
}
