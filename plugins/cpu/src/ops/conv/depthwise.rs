//! Convolution with one filter for each channel, a line of outputs at a time.

use std::ops::Range;

use coreloom_abi::Result;
use coreloom_kernels::{Depthwise, Kernels, Unary};

use super::{Convolution, add};
use crate::ops::fused::Epilogue;
use crate::plan::{Buffers, Cost, Planner, View};

/// The most multiply-adds in a piece of a line. Sound is one very long line.
const PIECE_STEPS: usize = 1 << 18;

impl Convolution {
    pub fn depthwise(mut self, planner: &mut Planner, filters: View) -> Result<()> {
        self.input = planner.with_dense_rows(&self.input)?;
        self.describe(planner, " depthwise");
        let (kernels, [_, high, wide]) = (planner.target.kernels, self.slides);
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

    pub fn depthwise_cost(&self) -> Cost {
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
    pub unsafe fn depthwise_line(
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
