//! Convolution of channels-last images: the row pointers that make it a matrix product, and the
//! kernels for the cases where something else is quicker.

mod depthwise;
mod winograd;

use std::ops::Range;

pub use depthwise::Depthwise;
pub use winograd::{Image, Winograd};

use crate::{Kernels, Strided};

/// How a window slides along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slide {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before the first input.
    pub pad: usize,
}

impl Slide {
    /// An axis that the convolution does not have.
    pub const NONE: Self = Self {
        input: 1,
        output: 1,
        kernel: 1,
        stride: 1,
        dilation: 1,
        pad: 0,
    };

    /// The input under a tap of an output, unless that is padding.
    #[inline(always)]
    pub fn source(&self, output: usize, tap: usize) -> Option<usize> {
        let at = (output * self.stride + tap * self.dilation).wrapping_sub(self.pad);
        (at < self.input).then_some(at)
    }
}

/// The windows of a batch of images, as the rows of a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Patches {
    /// Depth, height and width.
    pub slides: [Slide; 3],
    /// Between images, and then along each of those axes.
    pub strides: [isize; 4],
}

impl Patches {
    pub fn taps(&self) -> usize {
        self.slides.iter().map(|slide| slide.kernel).product()
    }

    /// Fills the table of a [`Left::Taps`](crate::Left::Taps). Padding points at `zeros`.
    pub fn locate(
        &self,
        input: *const f32,
        zeros: *const f32,
        rows: Range<usize>,
        table: &mut [*const f32],
    ) {
        let ([deep, high, wide], [image_stride, z_stride, y_stride, x_stride]) =
            (self.slides, self.strides);
        let mut row = rows.start;
        while row < rows.end {
            let (line, x) = (row / wide.output, row % wide.output);
            let (plane, y) = (line / high.output, line % high.output);
            let (image, z) = (plane / deep.output, plane % deep.output);
            let count = (wide.output - x).min(rows.end - row);
            let mut taps = table.chunks_exact_mut(rows.len());
            for (tap_z, tap_y) in
                (0..deep.kernel).flat_map(|z| (0..high.kernel).map(move |y| (z, y)))
            {
                let line = deep
                    .source(z, tap_z)
                    .zip(high.source(y, tap_y))
                    .map(|(z, y)| {
                        image as isize * image_stride
                            + z as isize * z_stride
                            + y as isize * y_stride
                    });
                for (tap_x, pointers) in (0..wide.kernel).zip(&mut taps) {
                    for (x, pointer) in (x..).zip(&mut pointers[row - rows.start..][..count]) {
                        *pointer = match (line, wide.source(x, tap_x)) {
                            (Some(line), Some(x)) => {
                                input.wrapping_offset(line + x as isize * x_stride)
                            }
                            _ => zeros,
                        };
                    }
                }
            }
            row += count;
        }
    }
}

/// Filters as ONNX stores them: for each output, each channel's taps. They need no alignment.
#[derive(Clone, Copy)]
pub struct Filters<'a> {
    pub bytes: &'a [u8],
    /// A factor for each output.
    pub scales: Option<&'a [f32]>,
    pub outputs: usize,
    pub channels: usize,
    pub taps: usize,
}

impl Filters<'_> {
    /// The filters of some outputs.
    pub fn part(self, outputs: Range<usize>) -> Self {
        let size = self.channels * self.taps * size_of::<f32>();
        Self {
            bytes: &self.bytes[outputs.start * size..outputs.end * size],
            outputs: outputs.len(),
            scales: self.scales.map(|scales| &scales[outputs]),
            ..self
        }
    }

    /// Calls `take` with each packed panel's first output and its width. Its rows are in the
    /// file's order, by channel and then by tap. Like those who call it, it returns how many
    /// subnormal weights it took as zero.
    fn for_each_panel(
        &self,
        kernels: Kernels,
        mut take: impl FnMut(usize, usize, &[f32]),
    ) -> usize {
        let (depth, full) = (self.channels * self.taps, kernels.panel_width());
        assert_eq!(self.bytes.len(), self.outputs * depth * size_of::<f32>());
        let (mut panel, mut subnormals) = (Vec::new(), 0);
        for first in (0..self.outputs).step_by(full) {
            let columns = full.min(self.outputs - first);
            panel.resize(kernels.packed_len(depth, columns), 0.0);
            let start = self
                .bytes
                .as_ptr()
                .cast::<f32>()
                .wrapping_add(first * depth);
            // SAFETY: the size of `bytes` was checked.
            subnormals += unsafe {
                kernels.pack_weight(
                    Strided {
                        start,
                        strides: [1, depth as isize],
                    },
                    depth,
                    columns,
                    &mut panel,
                )
            };
            let width = kernels.packed_len(1, columns);
            if let Some(scales) = self.scales {
                for row in panel.chunks_exact_mut(width) {
                    for (weight, scale) in row.iter_mut().zip(&scales[first..]) {
                        let scaled = *weight * scale;
                        subnormals += usize::from(scaled.is_subnormal());
                        *weight = if scaled.abs() < f32::MIN_POSITIVE {
                            0.0
                        } else {
                            scaled
                        };
                    }
                }
            }
            take(first, width, &panel);
        }
        subnormals
    }
}

impl Kernels {
    /// Packs filters as the right operand of a product whose depth runs by tap and then by channel.
    pub fn pack_filters(self, filters: Filters<'_>, packed: &mut [f32]) -> usize {
        let Filters { channels, taps, .. } = filters;
        filters.for_each_panel(self, |first, width, panel| {
            let packed = &mut packed[first * channels * taps..];
            for (index, row) in panel.chunks_exact(width).enumerate() {
                let place = index % taps * channels + index / taps;
                packed[place * width..][..width].copy_from_slice(row);
            }
        })
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::testing::{assert_close, bytes_of, cases, random};
    use crate::{Gemm, Left};

    pub fn slide(input: usize, kernel: usize, stride: usize, dilation: usize, pad: usize) -> Slide {
        let input = input + (kernel - 1) * dilation;
        let output = (input + 2 * pad - (kernel - 1) * dilation - 1) / stride + 1;
        Slide {
            input,
            output,
            kernel,
            stride,
            dilation,
            pad,
        }
    }

    /// One channels-last image against filters of `channels` each, in `groups` groups.
    pub fn reference(
        [high, wide]: [Slide; 2],
        input: &[f32],
        filters: &[f32],
        channels: usize,
        groups: usize,
    ) -> Vec<f64> {
        let taps = high.kernel * wide.kernel;
        let outputs = filters.len() / (channels * taps);
        let one = |at: usize| {
            let (y, x, output) = (
                at / outputs / wide.output,
                at / outputs % wide.output,
                at % outputs,
            );
            let terms = (0..channels * taps).filter_map(|i| {
                let pixel = high.source(y, i % taps / wide.kernel)? * wide.input
                    + wide.source(x, i % wide.kernel)?;
                let value =
                    input[(pixel * groups + output / (outputs / groups)) * channels + i / taps];
                Some(value as f64 * filters[output * channels * taps + i] as f64)
            });
            terms.sum()
        };
        (0..high.output * wide.output * outputs).map(one).collect()
    }

    #[test]
    fn a_product_over_patches_is_a_convolution() {
        cases(|kernels, rng| {
            let [high, wide] = [(); 2].map(|()| {
                slide(
                    rng.usize(1..7),
                    rng.usize(1..4),
                    rng.usize(1..3),
                    rng.usize(1..3),
                    rng.usize(0..3),
                )
            });
            let (channels, outputs, rows) =
                (rng.usize(1..9), rng.usize(1..80), high.output * wide.output);
            let strides = [0, 0, (wide.input * channels) as isize, channels as isize];
            let patches = Patches {
                slides: [Slide::NONE, high, wide],
                strides,
            };
            let (taps, zeros) = (patches.taps(), vec![0.0; channels]);
            let (input, filters) = (
                random(high.input * wide.input * channels, 1),
                random(outputs * channels * taps, 2),
            );
            let mut packed = vec![0.0; kernels.packed_len(channels * taps, outputs)];
            kernels.pack_filters(
                Filters {
                    bytes: &bytes_of(&filters),
                    scales: None,
                    outputs,
                    channels,
                    taps,
                },
                &mut packed,
            );
            let (mut table, mut output) = (
                vec![std::ptr::null(); taps * rows],
                vec![0.0; rows * outputs],
            );
            patches.locate(input.as_ptr(), zeros.as_ptr(), 0..rows, &mut table);
            let (left, to) = (
                Left::Taps(table.as_ptr(), taps),
                (output.as_mut_ptr(), outputs as isize),
            );
            // SAFETY: every vector has the size that it is given with.
            unsafe {
                kernels.gemm(&Gemm::plain(
                    (rows, channels * taps, outputs),
                    left,
                    packed.as_ptr(),
                    to,
                ))
            };
            assert_close(
                &output,
                reference([high, wide], &input, &filters, channels, 1),
                1e-5,
            );
        });
    }
}
