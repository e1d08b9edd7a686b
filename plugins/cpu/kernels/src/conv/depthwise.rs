//! Depthwise convolution, vectorised across channels.

use super::{Filters, Slide};
use crate::elementwise::Map;
use crate::gemm::flush;
use crate::vector::{Kernel, Vector, for_vectors};
use crate::{Kernels, Unary};

const PIXELS: usize = Depthwise::PIXELS;

/// One line of outputs of a convolution in which each channel has a filter of its own.
#[derive(Clone, Copy)]
pub struct Depthwise {
    /// Height and width.
    pub slides: [Slide; 2],
    pub channels: usize,
    /// The image's first element, and the distances between its lines and its pixels.
    pub input: (*const f32, [isize; 2]),
    /// From [`Kernels::pack_depthwise`].
    pub filters: *const f32,
    /// One for each channel, or null.
    pub bias: *const f32,
    pub activation: Unary,
    pub line: usize,
    /// The start and end of the outputs to do. The start is a multiple of [`Depthwise::PIXELS`].
    pub pixels: (usize, usize),
    /// The whole line, dense.
    pub output: *mut f32,
}

impl Depthwise {
    /// The outputs along a line that are summed together. With seven weights they fit 16 registers.
    pub const PIXELS: usize = 7;
}

impl Kernels {
    /// Packs one filter for each channel into `packed_len(taps, outputs)` floats: for each vector
    /// of channels, its taps.
    pub fn pack_depthwise(self, filters: Filters<'_>, packed: &mut [f32]) -> usize {
        let lanes = self.isa().lanes();
        filters.for_each_panel(self, |first, width, panel| {
            for (index, vector) in panel.chunks_exact(lanes).enumerate() {
                let (tap, channel) = (index * lanes / width, first + index * lanes % width);
                packed[channel * filters.taps + tap * lanes..][..lanes].copy_from_slice(vector);
            }
        })
    }

    /// # Safety
    /// The pointers are valid for the sizes, and nothing else uses the output.
    pub unsafe fn depthwise(self, line: &Depthwise) {
        let [_, wide] = line.slides;
        // SAFETY: the caller's promise.
        unsafe {
            match (wide.kernel, wide.stride, wide.dilation) {
                (3, 1, 1) => self.run(Window::<3, 1>(line)),
                (3, 2, 1) => self.run(Window::<3, 2>(line)),
                (5, 1, 1) => self.run(Window::<5, 1>(line)),
                (5, 2, 1) => self.run(Window::<5, 2>(line)),
                (7, 1, 1) => self.run(Window::<7, 1>(line)),
                _ => self.run(Window::<1, 1>(line)),
            }
            if let (_, Some(function)) = line.activation.split_clamp() {
                let (first, end) = line.pixels;
                let start = line.output.add(first * line.channels);
                self.run(Map::row(
                    function,
                    start,
                    start,
                    (end - first) * line.channels,
                ));
            }
        }
    }
}

/// Takes `TAPS` neighbouring taps at a time, so that an input is loaded once for all of them.
/// `Window<1, 1>` serves any stride and dilation.
struct Window<'a, const TAPS: usize, const STRIDE: usize>(&'a Depthwise);

#[expect(
    clippy::needless_range_loop,
    reason = "indexed loops unroll into registers"
)]
impl<const TAPS: usize, const STRIDE: usize> Window<'_, TAPS, STRIDE> {
    /// `PIXELS` outputs from `x`, for `count` channels from `channel`.
    #[inline(always)]
    unsafe fn block<V: Vector>(&self, x: usize, channel: usize, count: usize) {
        let Depthwise {
            slides: [high, wide],
            input: (input, [line_stride, pixel_stride]),
            ..
        } = *self.0;
        let spacing = if TAPS == 1 { wide.stride } else { 1 };
        // SAFETY: the caller's promise, and only pixels within the image are read.
        unsafe {
            let zero = V::splat(0.0);
            let bias = if self.0.bias.is_null() {
                zero
            } else {
                flush(V::load_some(self.0.bias.add(channel), count))
            };
            let mut sums = [bias; PIXELS];
            for tap_y in 0..high.kernel {
                let Some(y) = high.source(self.0.line, tap_y) else {
                    continue;
                };
                let line = input.offset(y as isize * line_stride).add(channel);
                for tap_x in 0..if TAPS == 1 { wide.kernel } else { 1 } {
                    let filter = self.0.filters.add(
                        channel * high.kernel * wide.kernel
                            + (tap_y * wide.kernel + tap_x) * V::LANES,
                    );
                    let mut weights = [zero; TAPS];
                    for tap in 0..TAPS {
                        weights[tap] = V::load(filter.add(tap * V::LANES));
                    }
                    let first = (x * wide.stride + tap_x * wide.dilation).wrapping_sub(wide.pad);
                    // The compiler unrolls no loop this long by itself.
                    macro_rules! inputs {
                        ($($i:literal)*) => {$(
                            let at = first.wrapping_add($i * spacing);
                            if $i < (PIXELS - 1) * STRIDE + TAPS && at < wide.input {
                                let value = V::load_some(line.offset(at as isize * pixel_stride), count);
                                Self::spread::<V>(&mut sums, &weights, $i, value);
                            }
                        )*};
                    }
                    inputs!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
                }
            }
            let ((floor, ceiling), _) = self.0.activation.split_clamp();
            for pixel in 0..PIXELS {
                if x + pixel < self.0.pixels.1 {
                    let result = sums[pixel]
                        .at_least(zero.of(floor))
                        .at_most(zero.of(ceiling));
                    result.store_some(
                        self.0.output.add((x + pixel) * self.0.channels + channel),
                        count,
                    );
                }
            }
        }
    }

    /// Adds input `i` of a block to each output whose window holds it.
    #[inline(always)]
    fn spread<V: Vector>(sums: &mut [V; PIXELS], weights: &[V; TAPS], i: usize, value: V) {
        for pixel in 0..PIXELS {
            if let Some(&weight) = weights.get(i.wrapping_sub(pixel * STRIDE)) {
                sums[pixel] = value.mul_add(weight, sums[pixel]);
            }
        }
    }
}

impl<const TAPS: usize, const STRIDE: usize> Kernel for Window<'_, TAPS, STRIDE> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // A copy, which the compiler can see that no store changes.
        let line = *self.0;
        for x in (line.pixels.0..line.pixels.1).step_by(PIXELS) {
            // SAFETY: the caller's promise.
            unsafe {
                for_vectors!(V, line.channels, |at, count| Window::<TAPS, STRIDE>(&line)
                    .block::<V>(x, at, count));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{reference, slide};
    use super::*;
    use crate::testing::{assert_close, bytes_of, cases, random};

    #[test]
    fn lines_match_a_plain_loop() {
        cases(|kernels, rng| {
            let slides @ [high, wide] = [3, 20].map(|most| {
                let (kernel, dilation) = (
                    [2, 3, 5, 7][rng.usize(..4)],
                    rng.usize(2..6) / 4 + rng.usize(..9) / 8,
                );
                slide(
                    rng.usize(1..most),
                    kernel,
                    rng.usize(1..3),
                    dilation.max(1),
                    rng.usize(0..4),
                )
            });
            let (channels, taps) = (rng.usize(1..80), high.kernel * wide.kernel);
            let (input, filters) = (
                random(high.input * wide.input * channels, 1),
                random(channels * taps, 2),
            );
            let (bias, mut packed) = (
                random(channels, 3),
                vec![0.0; kernels.packed_len(taps, channels)],
            );
            kernels.pack_depthwise(
                Filters {
                    bytes: &bytes_of(&filters),
                    scales: None,
                    outputs: channels,
                    channels: 1,
                    taps,
                },
                &mut packed,
            );
            let mut output = vec![0.0; high.output * wide.output * channels];
            for (line, output) in output.chunks_mut(wide.output * channels).enumerate() {
                let input = (
                    input.as_ptr(),
                    [(wide.input * channels) as isize, channels as isize],
                );
                let (filters, bias, output) = (packed.as_ptr(), bias.as_ptr(), output.as_mut_ptr());
                let activation = Unary::RELU;
                // SAFETY: every vector has the size that it is given with.
                unsafe {
                    kernels.depthwise(&Depthwise {
                        slides,
                        channels,
                        input,
                        filters,
                        bias,
                        activation,
                        line,
                        pixels: (0, slides[1].output),
                        output,
                    })
                };
            }
            let sums = reference(slides, &input, &filters, 1, channels).into_iter();
            assert_close(
                &output,
                sums.zip(bias.iter().cycle())
                    .map(|(sum, &b)| (sum + b as f64).max(0.0)),
                1e-5,
            );
        });
    }
}
