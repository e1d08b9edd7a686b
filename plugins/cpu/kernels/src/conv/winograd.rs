//! Winograd's minimal filtering for 3x3 convolutions of stride 1.
//!
//! An image is cut into tiles of outputs. The inputs under a tile and the filters are each turned
//! into a square of *points*. At each point, a matrix product sums over the channels, and the
//! square of sums is turned back into the tile. A 4x4 tile takes 36 multiplications for 144, and a
//! 2x2 tile 16 for 36. The polynomials are evaluated at 0, 1, -1, 2, -2 and infinity.

use super::Filters;
use crate::gemm::flush;
use crate::vector::{Kernel, Vector, for_vectors};
use crate::{Kernels, Unary};

/// The side of a tile of outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Winograd {
    Two = 2,
    Four = 4,
}

impl Winograd {
    pub const fn side(self) -> usize {
        self as usize
    }

    pub const fn points(self) -> usize {
        (self.side() + 2) * (self.side() + 2)
    }
}

/// A channels-last image.
#[derive(Clone, Copy)]
pub struct Image {
    pub start: *mut f32,
    /// Height and width, and the distances between lines and between pixels.
    pub size: [usize; 2],
    pub strides: [isize; 2],
    pub channels: usize,
}

impl Image {
    /// A pixel's address, unless it is outside.
    #[inline(always)]
    fn pixel(&self, y: isize, x: isize) -> Option<*mut f32> {
        let inside = (y as usize) < self.size[0] && (x as usize) < self.size[1];
        inside.then(|| {
            self.start
                .wrapping_offset(y * self.strides[0] + x * self.strides[1])
        })
    }
}

impl Kernels {
    /// Packs 3x3 filters as one right operand for each point.
    pub fn pack_winograd(self, tile: Winograd, filters: Filters<'_>, packed: &mut [f32]) -> usize {
        let matrix_len = self.packed_len(filters.channels, filters.outputs);
        assert!(filters.taps == 9 && packed.len() == tile.points() * matrix_len);
        filters.for_each_panel(self, |first, width, panel| {
            let to = (packed[first * filters.channels..].as_mut_ptr(), matrix_len);
            // SAFETY: each point's matrix has room for the panel.
            unsafe {
                match tile {
                    Winograd::Two => self.run(FilterPoints::<4> { panel, width, to }),
                    Winograd::Four => self.run(FilterPoints::<6> { panel, width, to }),
                }
            }
        })
    }

    /// Writes the points of the inputs from `corner`, which may be in the padding. `points` is the
    /// first point's channels and the distance to the next's.
    ///
    /// # Safety
    /// The image is valid, and each point has room for the channels rounded up to 16.
    pub unsafe fn winograd_input(
        self,
        tile: Winograd,
        image: &Image,
        corner: [isize; 2],
        points: (*mut f32, usize),
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match tile {
                Winograd::Two => self.run(InputPoints::<4> {
                    image,
                    corner,
                    points,
                }),
                Winograd::Four => self.run(InputPoints::<6> {
                    image,
                    corner,
                    points,
                }),
            }
        }
    }

    /// Turns points back into the outputs from `corner`, adds `bias` and `residual`, which is laid
    /// out like `image`, and applies `activation`. Either addend may be null.
    ///
    /// # Safety
    /// As for [`Kernels::winograd_input`], and nothing else uses the tile's outputs.
    pub unsafe fn winograd_output(
        self,
        tile: Winograd,
        points: (*const f32, usize),
        (bias, residual, activation): (*const f32, *const f32, Unary),
        image: &Image,
        corner: [isize; 2],
    ) {
        let (clamp, rest) = activation.split_clamp();
        let outputs = Outputs {
            points,
            bias,
            residual,
            clamp,
            image,
            corner,
        };
        // SAFETY: the caller's promise.
        unsafe {
            match tile {
                Winograd::Two => self.run(FromPoints::<4>(outputs)),
                Winograd::Four => self.run(FromPoints::<6>(outputs)),
            }
            let Some(function) = rest else { return };
            for at in 0..tile.side() * tile.side() {
                let (y, x) = ((at / tile.side()) as isize, (at % tile.side()) as isize);
                if let Some(pixel) = image.pixel(corner[0] + y, corner[1] + x) {
                    self.unary_in_place(
                        function,
                        std::slice::from_raw_parts_mut(pixel, image.channels),
                    );
                }
            }
        }
    }
}

// The transforms along one axis, for `N` points. Arrays are six long, and the rest is unused.

#[inline(always)]
fn filter_line<V: Vector, const N: usize>([a, b, c]: [V; 3]) -> [V; 6] {
    let (plus, minus) = (a.add(c).add(b), a.add(c).sub(b));
    if N == 4 {
        return [a, plus.mul(a.of(0.5)), minus.mul(a.of(0.5)), c, c, c];
    }
    let even = a.mul_add(a.of(1.0 / 24.0), c.mul(a.of(1.0 / 6.0)));
    let (sixth, odd) = (a.of(-1.0 / 6.0), b.mul(a.of(1.0 / 12.0)));
    [
        a.mul(a.of(0.25)),
        plus.mul(sixth),
        minus.mul(sixth),
        even.add(odd),
        even.sub(odd),
        c,
    ]
}

#[inline(always)]
fn input_line<V: Vector, const N: usize>([a, b, c, d, e, f]: [V; 6]) -> [V; 6] {
    if N == 4 {
        return [a.sub(c), b.add(c), c.sub(b), d.sub(b), e, f];
    }
    let (two, four, minus_four, minus_five) = (a.of(2.0), a.of(4.0), a.of(-4.0), a.of(-5.0));
    let (even_1, odd_1) = (c.mul_add(minus_four, e), b.mul_add(minus_four, d));
    let (even_2, odd_2) = (e.sub(c), d.sub(b).mul(two));
    [
        a.mul_add(four, c.mul_add(minus_five, e)),
        even_1.add(odd_1),
        even_1.sub(odd_1),
        even_2.add(odd_2),
        even_2.sub(odd_2),
        b.mul_add(four, d.mul_add(minus_five, f)),
    ]
}

#[inline(always)]
fn output_line<V: Vector, const N: usize>([a, b, c, d, e, f]: [V; 6]) -> [V; 4] {
    let (even_1, odd_1) = (b.add(c), b.sub(c));
    if N == 4 {
        return [a.add(even_1), odd_1.add(d), e, f];
    }
    let (even_2, odd_2) = (d.add(e), d.sub(e));
    [
        a.add(even_1).add(even_2),
        odd_2.mul_add(a.of(2.0), odd_1),
        even_2.mul_add(a.of(4.0), even_1),
        odd_2.mul_add(a.of(8.0), odd_1.add(f)),
    ]
}

#[inline(always)]
fn column<V: Vector, const W: usize>(lines: &[[V; W]; 6], x: usize) -> [V; 6] {
    [
        lines[0][x],
        lines[1][x],
        lines[2][x],
        lines[3][x],
        lines[4][x],
        lines[5][x],
    ]
}

struct FilterPoints<'a, const N: usize> {
    panel: &'a [f32],
    width: usize,
    /// The panel's place in the first point's matrix, and the distance to the next's.
    to: (*mut f32, usize),
}

impl<const N: usize> Kernel for FilterPoints<'_, N> {
    type Output = ();

    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "indexed loops unroll into registers"
    )]
    unsafe fn run<V: Vector>(self) {
        let width = self.width;
        for (channel, taps) in self.panel.chunks_exact(9 * width).enumerate() {
            for at in (0..width).step_by(V::LANES) {
                // SAFETY: the caller's promise.
                unsafe {
                    let mut lines = [[V::splat(0.0); 6]; 3];
                    for (y, line) in lines.iter_mut().enumerate() {
                        let from = taps.as_ptr().add(3 * y * width + at);
                        *line = filter_line::<V, N>([
                            V::load(from),
                            V::load(from.add(width)),
                            V::load(from.add(2 * width)),
                        ]);
                    }
                    for x in 0..N {
                        let points = filter_line::<V, N>([lines[0][x], lines[1][x], lines[2][x]]);
                        for (y, &point) in points[..N].iter().enumerate() {
                            flush(point).store(
                                self.to
                                    .0
                                    .add((y * N + x) * self.to.1 + channel * width + at),
                            );
                        }
                    }
                }
            }
        }
    }
}

struct InputPoints<'a, const N: usize> {
    image: &'a Image,
    corner: [isize; 2],
    points: (*mut f32, usize),
}

impl<const N: usize> Kernel for InputPoints<'_, N> {
    type Output = ();

    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "indexed loops unroll into registers"
    )]
    unsafe fn run<V: Vector>(self) {
        let (image, [top, left]) = (*self.image, self.corner);
        // SAFETY: the caller's promise, and only pixels within the image are read.
        unsafe {
            for_vectors!(V, image.channels, |at, count| {
                let mut lines = [[V::splat(0.0); 6]; 6];
                for y in 0..N {
                    let mut line = [V::splat(0.0); 6];
                    for x in 0..N {
                        if let Some(pixel) = image.pixel(top + y as isize, left + x as isize) {
                            line[x] = V::load_some(pixel.add(at), count);
                        }
                    }
                    lines[y] = input_line::<V, N>(line);
                }
                for x in 0..N {
                    let points = input_line::<V, N>(column(&lines, x));
                    for y in 0..N {
                        points[y].store(self.points.0.add((y * N + x) * self.points.1 + at));
                    }
                }
            });
        }
    }
}

struct Outputs<'a> {
    points: (*const f32, usize),
    bias: *const f32,
    residual: *const f32,
    clamp: (f32, f32),
    image: &'a Image,
    corner: [isize; 2],
}

struct FromPoints<'a, const N: usize>(Outputs<'a>);

impl<const N: usize> Kernel for FromPoints<'_, N> {
    type Output = ();

    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "indexed loops unroll into registers"
    )]
    unsafe fn run<V: Vector>(self) {
        let Outputs {
            points,
            bias,
            residual,
            clamp,
            corner: [top, left],
            ..
        } = self.0;
        let image = *self.0.image;
        // SAFETY: the caller's promise, and only pixels within the image are written.
        unsafe {
            let (zero, floor, ceiling) = (V::splat(0.0), V::splat(clamp.0), V::splat(clamp.1));
            for_vectors!(V, image.channels, |at, count| {
                let mut lines = [[zero; 4]; 6];
                for y in 0..N {
                    let mut line = [zero; 6];
                    for x in 0..N {
                        line[x] = V::load_some(points.0.add((y * N + x) * points.1 + at), count);
                    }
                    lines[y] = output_line::<V, N>(line);
                }
                let bias = if bias.is_null() {
                    zero
                } else {
                    V::load_some(bias.add(at), count)
                };
                for x in 0..N - 2 {
                    let sums = output_line::<V, N>(column(&lines, x));
                    for y in 0..N - 2 {
                        if let Some(pixel) = image.pixel(top + y as isize, left + x as isize) {
                            let mut sum = sums[y].add(bias);
                            if !residual.is_null() {
                                let from = residual.offset(pixel.offset_from(image.start)).add(at);
                                sum = sum.add(V::load_some(from, count));
                            }
                            sum.at_least(floor)
                                .at_most(ceiling)
                                .store_some(pixel.add(at), count);
                        }
                    }
                }
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{reference, slide};
    use super::*;
    use crate::testing::{assert_close, bytes_of, cases, random};
    use crate::{Gemm, Left};

    #[test]
    fn a_tile_matches_a_plain_loop() {
        cases(|kernels, rng| {
            let tile = [Winograd::Two, Winograd::Four][rng.usize(..2)];
            let pad = rng.usize(..tile.side() / 2);
            let slides =
                [(); 2].map(|()| slide(rng.usize(1..=tile.side() - 2 * pad), 3, 1, 1, pad));
            let (channels, outputs) = (rng.usize(1..40), rng.usize(1..80));
            let image = |data: &mut Vec<f32>, size: [usize; 2], channels: usize| {
                *data = random(size[0] * size[1] * channels, 1);
                let strides = [(size[1] * channels) as isize, channels as isize];
                Image {
                    start: data.as_mut_ptr(),
                    size,
                    strides,
                    channels,
                }
            };
            let (mut input, mut output) = (Vec::new(), Vec::new());
            let from = image(&mut input, slides.map(|s| s.input), channels);
            let to = image(&mut output, slides.map(|s| s.output), outputs);
            let (filters, bias, residual) = (
                random(outputs * channels * 9, 2),
                random(outputs, 3),
                random(output.len(), 4),
            );
            let matrix_len = kernels.packed_len(channels, outputs);
            let mut packed = vec![0.0; tile.points() * matrix_len];
            kernels.pack_winograd(
                tile,
                Filters {
                    bytes: &bytes_of(&filters),
                    scales: None,
                    outputs,
                    channels,
                    taps: 9,
                },
                &mut packed,
            );
            let (mut points, mut sums) = (vec![0.0; 36 * 48], vec![0.0; 36 * 80]);
            // SAFETY: every vector has the size that it is given with.
            unsafe {
                kernels.winograd_input(
                    tile,
                    &from,
                    [-(pad as isize); 2],
                    (points.as_mut_ptr(), 48),
                );
                for (point, right) in packed.chunks(matrix_len).enumerate() {
                    let (left, to) = (
                        Left::Matrix(points[48 * point..].as_ptr(), 0),
                        (sums[80 * point..].as_mut_ptr(), 0),
                    );
                    kernels.gemm(&Gemm::plain(
                        (1, channels, outputs),
                        left,
                        right.as_ptr(),
                        to,
                    ));
                }
                let fused = (bias.as_ptr(), residual.as_ptr(), Unary::LeakyRelu(0.5));
                kernels.winograd_output(tile, (sums.as_ptr(), 80), fused, &to, [0, 0]);
            }
            let sums = reference(slides, &input, &filters, channels, 1)
                .into_iter()
                .enumerate();
            let sums = sums.map(|(at, sum)| sum + (bias[at % outputs] + residual[at]) as f64);
            assert_close(&output, sums.map(|sum| sum.max(sum / 2.0)), 1e-4);
        });
    }
}
