//! Pooling over sliding windows, of channels-last images or of single planes.

use std::ops::Range;

use crate::vector::{Kernel, Vector, for_vectors};
use crate::{Kernels, Slide};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Max,
    Sum,
    /// Of the taps that lie on the input.
    Mean,
    /// Of the taps that lie on the input or its padding, given the padding at each axis's end.
    PaddedMean([usize; 3]),
}

/// Dense images of depth, height, width and channels.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    pub pooling: Pooling,
    pub slides: [Slide; 3],
    pub channels: usize,
}

impl Kernels {
    /// Computes some pixels, numbered through all images.
    pub fn pool(self, pool: &Pool, input: &[f32], pixels: Range<usize>, output: &mut [f32]) {
        let per_image = |size: fn(&Slide) -> usize| pool.slides.iter().map(size).product::<usize>();
        let images = pixels.end.div_ceil(per_image(|slide| slide.output));
        assert!(images * per_image(|slide| slide.input) * pool.channels <= input.len());
        assert_eq!(output.len(), pixels.len() * pool.channels);
        // SAFETY: the input has those pixels' images.
        unsafe {
            self.run(Pixels {
                pool,
                input,
                pixels,
                output,
            })
        }
    }
}

/// The taps of an output's window that land within `bounds`, which count from the padding's start.
#[inline(always)]
fn taps(slide: &Slide, output: usize, bounds: Range<usize>) -> Range<usize> {
    let before = |bound: usize| match (bound.saturating_sub(output * slide.stride), slide.dilation)
    {
        (distance, 1) => distance.min(slide.kernel),
        (distance, dilation) => distance.div_ceil(dilation).min(slide.kernel),
    };
    before(bounds.start)..before(bounds.end)
}

/// Where a window lies on the input along one axis.
#[derive(Clone, Copy)]
struct Span {
    /// In floats. `start` means nothing if `count` is 0.
    start: usize,
    step: usize,
    count: usize,
    /// This axis's factor of what the total is divided by.
    divisor: f32,
}

impl Pool {
    #[inline(always)]
    fn span(&self, axis: usize, output: usize, stride: usize) -> Span {
        let slide = &self.slides[axis];
        let end = slide.pad + slide.input;
        let on_input = taps(slide, output, slide.pad..end);
        Span {
            start: slide.source(output, on_input.start).unwrap_or(0) * stride,
            step: slide.dilation.min(slide.input) * stride,
            count: on_input.len(),
            divisor: match self.pooling {
                Pooling::Mean => on_input.len().max(1) as f32,
                Pooling::PaddedMean(pads) => {
                    taps(slide, output, 0..end + pads[axis]).len().max(1) as f32
                }
                _ => 1.0,
            },
        }
    }
}

struct Pixels<'a> {
    pool: &'a Pool,
    input: &'a [f32],
    pixels: Range<usize>,
    output: &'a mut [f32],
}

impl Kernel for Pixels<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.pool.pooling {
                Pooling::Max => self.lines::<V, true>(),
                _ => self.lines::<V, false>(),
            }
        }
    }
}

impl Pixels<'_> {
    #[inline(always)]
    unsafe fn lines<V: Vector, const MAX: bool>(self) {
        let Self {
            pool,
            input,
            mut pixels,
            mut output,
        } = self;
        let ([deep, high, wide], channels) = (pool.slides, pool.channels);
        let line_len = wide.input * channels;
        while !pixels.is_empty() {
            let (line, x) = (pixels.start / wide.output, pixels.start % wide.output);
            let (plane, columns) = (line / high.output, x..wide.output.min(x + pixels.len()));
            let image = &input[plane / deep.output * deep.input * high.input * line_len..];
            let z = pool.span(0, plane % deep.output, high.input * line_len);
            let y = pool.span(1, line % high.output, line_len);
            let part;
            (part, output) = output.split_at_mut(columns.len() * channels);
            pixels.start += columns.len();
            if channels == 1 {
                plane_line::<MAX>(pool, image, [z, y], columns, part);
                continue;
            }
            for (x, pixel) in columns.zip(part.chunks_exact_mut(channels)) {
                let (spans, blocks) = (
                    [z, y, pool.span(2, x, channels)],
                    channels - channels % (4 * V::LANES),
                );
                let (from, to) = (image.as_ptr(), pixel.as_mut_ptr());
                // SAFETY: the spans lie on the image, and these are among each pixel's channels.
                unsafe {
                    for at in (0..blocks).step_by(4 * V::LANES) {
                        window::<V, MAX, 4>(from.wrapping_add(at), spans, V::LANES, to.add(at));
                    }
                    for_vectors!(V, channels - blocks, |at, count| {
                        window::<V, MAX, 1>(
                            from.wrapping_add(blocks + at),
                            spans,
                            count,
                            to.add(blocks + at),
                        )
                    });
                }
            }
        }
    }
}

/// Pools `N` vectors of one pixel's channels.
#[inline(always)]
unsafe fn window<V: Vector, const MAX: bool, const N: usize>(
    from: *const f32,
    [z, y, x]: [Span; 3],
    count: usize,
    to: *mut f32,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut totals = [V::splat(if MAX { f32::MIN } else { 0.0 }); N];
        for plane in 0..z.count {
            for line in 0..y.count {
                let start = z.start + plane * z.step + y.start + line * y.step + x.start;
                for tap in 0..x.count {
                    for (vector, total) in totals.iter_mut().enumerate() {
                        let value =
                            V::load_some(from.add(start + tap * x.step + vector * V::LANES), count);
                        *total = if MAX {
                            total.at_least(value)
                        } else {
                            total.add(value)
                        };
                    }
                }
            }
        }
        let factor = V::splat(1.0 / (z.divisor * y.divisor * x.divisor));
        for (vector, total) in totals.into_iter().enumerate() {
            let result = if MAX { total } else { total.mul(factor) };
            result.store_some(to.add(vector * V::LANES), count);
        }
    }
}

/// With one channel, each tap is applied to a whole line, which the compiler vectorises.
#[inline(always)]
fn plane_line<const MAX: bool>(
    pool: &Pool,
    image: &[f32],
    [z, y]: [Span; 2],
    columns: Range<usize>,
    output: &mut [f32],
) {
    let wide = &pool.slides[2];
    let inside = wide.pad..wide.pad + wide.input;
    output.fill(if MAX { f32::MIN } else { 0.0 });
    for tap in taps(wide, columns.end - 1, inside.clone()).start
        ..taps(wide, columns.start, inside.clone()).end
    {
        let first = |bound: usize| {
            bound
                .saturating_sub(tap * wide.dilation)
                .div_ceil(wide.stride)
                .clamp(columns.start, columns.end)
        };
        let (start, end) = (first(inside.start), first(inside.end));
        let Some(source) = wide.source(start, tap) else {
            continue;
        };
        let output = &mut output[start - columns.start..end - columns.start];
        for plane in 0..z.count {
            for line in 0..y.count {
                let from = &image[z.start + plane * z.step + y.start + line * y.step + source..];
                match wide.stride {
                    1 => accumulate::<MAX>(from, 1, output),
                    2 => accumulate::<MAX>(from, 2, output),
                    stride => accumulate::<MAX>(from, stride, output),
                }
            }
        }
    }
    if matches!(pool.pooling, Pooling::Mean | Pooling::PaddedMean(_)) {
        for (x, total) in columns.zip(output) {
            *total /= z.divisor * y.divisor * pool.span(2, x, 1).divisor;
        }
    }
}

#[inline(always)]
fn accumulate<const MAX: bool>(from: &[f32], stride: usize, totals: &mut [f32]) {
    assert!(totals.is_empty() || (totals.len() - 1) * stride < from.len());
    for (index, total) in totals.iter_mut().enumerate() {
        // SAFETY: just checked.
        let value = unsafe { *from.get_unchecked(index * stride) };
        *total = if MAX {
            total.max(value)
        } else {
            *total + value
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, cases, random};

    fn reference(pool: &Pool, input: &[f32], element: usize) -> f64 {
        let (mut rest, mut stride, mut padded) = (element / pool.channels, pool.channels, 1);
        let mut offsets = vec![element % pool.channels];
        for slide in pool.slides.iter().rev() {
            let (at, taps) = (rest % slide.output, 0..slide.kernel);
            let sources = taps.clone().filter_map(|tap| slide.source(at, tap));
            offsets = sources
                .flat_map(|source| offsets.iter().map(move |offset| offset + source * stride))
                .collect();
            padded *= taps
                .filter(|tap| at * slide.stride + tap * slide.dilation <= slide.pad + slide.input)
                .count();
            (rest, stride) = (rest / slide.output, stride * slide.input);
        }
        let values = offsets
            .iter()
            .map(|offset| input[rest * stride + offset] as f64);
        match pool.pooling {
            Pooling::Max => values.fold(f32::MIN.into(), f64::max),
            Pooling::Sum => values.sum(),
            Pooling::Mean => values.sum::<f64>() / offsets.len().max(1) as f64,
            Pooling::PaddedMean(_) => values.sum::<f64>() / padded.max(1) as f64,
        }
    }

    #[test]
    fn pooling_matches_its_definition() {
        cases(|kernels, rng| {
            let slides = [3, 5, 24].map(|most| {
                let [input, kernel, stride, dilation] =
                    [most, 4, 3, 2].map(|most| rng.usize(1..=most));
                Slide {
                    input,
                    output: input / stride + 1,
                    kernel,
                    stride,
                    dilation,
                    pad: rng.usize(0..3),
                }
            });
            let channels = if rng.bool() { 1 } else { rng.usize(2..80) };
            let [inputs, outputs] = slides
                .iter()
                .fold([2, 2], |[i, o], slide| [i * slide.input, o * slide.output]);
            let (input, first) = (random(inputs * channels, 1), rng.usize(0..outputs));
            for pooling in [
                Pooling::Max,
                Pooling::Sum,
                Pooling::Mean,
                Pooling::PaddedMean([1; 3]),
            ] {
                let (pool, mut output) = (
                    Pool {
                        pooling,
                        slides,
                        channels,
                    },
                    vec![0.0; (outputs - first) * channels],
                );
                kernels.pool(&pool, &input, first..outputs, &mut output);
                let expected =
                    (first * channels..outputs * channels).map(|i| reference(&pool, &input, i));
                assert_close(&output, expected, 1e-5);
            }
        });
    }
}
