//! Matrix products of floats.
//!
//! The right operand is [packed](Kernels::pack) into panels as wide as a register tile. The left
//! one is read where it lies, through a pointer to each row. A convolution has several such
//! pointers for each row, one for each tap of its window, so it needs no unfolded copy.
//!
//! Each output is one chain of multiply-adds in the order of depth, however the work is cut up.

mod ahead;
mod pack;
mod tile;

use ahead::Ahead;
pub use ahead::Region;
pub use pack::Strided;
pub(crate) use pack::flush;
use tile::{Pass, ROWS, prefetches, unroll};

use crate::vector::{Kernel, Vector};
use crate::{Kernels, Unary};

/// A whole number of panels on every instruction set. Products are cut at multiples of it.
pub const COLUMN_GROUP: usize = 64;

/// The rows of a register tile. Blocks of a multiple of it are the quickest.
pub const TILE_ROWS: usize = ROWS;

/// The left operand of a product.
#[derive(Clone, Copy)]
pub enum Left {
    /// The first row, and the distance to the next.
    Matrix(*const f32, isize),
    /// For each tap in turn, a pointer for each row. Depth runs through the taps in equal parts.
    Taps(*const *const f32, usize),
}

/// `output = activation(bias + left * right + residual)`, for some rows and columns.
#[derive(Clone, Copy)]
pub struct Gemm {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// The start and end of the depth to do now. Past the start of the depth, the sums go on from
    /// `output`; before its end, they are left there unfinished.
    pub span: (usize, usize),
    pub left: Left,
    /// The packed panels, from the first of these columns.
    pub right: *const f32,
    /// One for each column, or null.
    pub bias: *const f32,
    /// The first element and the distance between rows. The residual may be null.
    pub residual: (*const f32, isize),
    pub output: (*mut f32, isize),
    pub activation: Unary,
    /// The packed panels that will be wanted next, to be prefetched. Any address is harmless.
    pub next: *const f32,
    /// What to prefetch in place of any panels, for a product whose panels are in cache.
    pub upcoming: [Region; 3],
}

impl Gemm {
    /// A product with nothing fused.
    pub fn plain(
        (rows, depth, columns): (usize, usize, usize),
        left: Left,
        right: *const f32,
        output: (*mut f32, isize),
    ) -> Self {
        Self {
            rows,
            depth,
            columns,
            span: (0, depth),
            left,
            right,
            bias: std::ptr::null(),
            residual: (std::ptr::null(), 0),
            output,
            activation: Unary::IDENTITY,
            next: right,
            upcoming: [Region::EMPTY; 3],
        }
    }

    #[inline(always)]
    fn knows_upcoming(&self) -> bool {
        self.upcoming[0].bytes > 0
    }
}

impl Kernels {
    /// # Safety
    /// The pointers are valid for the sizes, nothing else uses the output, and these kernels
    /// packed `right`.
    pub unsafe fn gemm(self, gemm: &Gemm) {
        // SAFETY: the caller's promise.
        unsafe { self.run(gemm) }
    }
}

/// A stretch of depth: some whole taps, or part of one.
struct Chunk {
    first_tap: usize,
    taps: usize,
    offset: usize,
    depth: usize,
}

impl Chunk {
    /// The chunk that starts at depth `done`, in an even cut up to `end` into pieces of at most
    /// `most`.
    fn at(done: usize, end: usize, tap_depth: usize, most: usize) -> Self {
        if done == 0 && end == tap_depth && end <= most {
            // The commonest case among small products, which divisions would slow down.
            return Self {
                first_tap: 0,
                taps: 1,
                offset: 0,
                depth: end,
            };
        }
        let even = |total: usize, most: usize| total.div_ceil(total.div_ceil(most).max(1));
        let (first_tap, offset, left) = (done / tap_depth, done % tap_depth, end - done);
        let (taps, depth) = match offset == 0 && tap_depth <= most.min(left) {
            true => (even(left / tap_depth, most / tap_depth), tap_depth),
            false => (1, even(left.min(tap_depth - offset), most)),
        };
        Self {
            first_tap,
            taps,
            offset,
            depth,
        }
    }
}

impl Kernel for &Gemm {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let panel_width = V::TILE_VECTORS * V::LANES;
        // A chunk of a narrow panel stays in L1. One of a wide panel cannot, and streams from L2.
        let most_depth = if panel_width > 16 { 384 } else { 256 };
        let taps = match self.left {
            Left::Matrix(..) => 1,
            Left::Taps(_, taps) => taps,
        };
        let ((start, end), tap_depth) = (self.span, (self.depth / taps).max(1));
        // Where a panel's row of this depth is.
        let locate = |column: usize, depth: usize| {
            let width = panel_width.min(self.columns - column);
            let offset = column * self.depth + depth * width.next_multiple_of(V::LANES);
            self.right.wrapping_add(offset)
        };
        let lines =
            |depth: usize| self.rows.div_ceil(ROWS) * (depth / unroll::<V>()) * prefetches::<V>();
        let mut ahead = Ahead::new(
            self.upcoming,
            self.columns.div_ceil(panel_width) * lines(end - start),
        );
        for column in (0..self.columns).step_by(panel_width) {
            let columns = panel_width.min(self.columns - column);
            let mut done = start;
            loop {
                let chunk = Chunk::at(done, end, tap_depth, most_depth);
                let (first, right) = (done == 0, locate(column, done));
                let len = chunk.taps * chunk.depth;
                done += len;
                let last = done == self.depth;
                let next = match (done < end, column + columns < self.columns) {
                    (true, _) => locate(column, done),
                    (false, true) => locate(column + columns, start),
                    (false, false) => self.next,
                };
                if !self.knows_upcoming() {
                    let next = Region::of(next, len * panel_width);
                    ahead = Ahead::new([Region::EMPTY, Region::EMPTY, next], lines(len));
                }
                let pass = Pass {
                    gemm: self,
                    chunk,
                    column,
                    columns,
                    right,
                    first,
                    last,
                };
                // SAFETY: the caller's promise, and the pass stays within the operands.
                unsafe { pass.run::<V>(&mut ahead) };
                if done == end {
                    break;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, cases, random};

    #[test]
    fn products_match_a_plain_loop() {
        cases(|kernels, rng| {
            let taps = rng.usize(1..4);
            let tap_depth =
                [rng.usize(0..9), rng.usize(100..200), rng.usize(400..500)][rng.usize(..3)];
            let (m, k, n) = (rng.usize(1..20), taps * tap_depth, rng.usize(1..150));
            let (a, b) = (random(m * k, 1), random(k * n, 2));
            let (bias, residual) = (random(n, 3), random(m * n, 4));
            let (row_stride, column_stride) = if rng.bool() { (n, 1) } else { (1, k) };
            let mut packed = vec![0.0; kernels.packed_len(k, n)];
            let table: Vec<_> = (0..taps * m)
                .map(|i| a[i % m * k + i / m * tap_depth..].as_ptr())
                .collect();
            let left = match taps {
                1 => Left::Matrix(a.as_ptr(), k as isize),
                _ => Left::Taps(table.as_ptr(), taps),
            };
            let mut output = vec![f32::NAN; m * n];
            let mut gemm = Gemm::plain(
                (m, k, n),
                left,
                packed.as_ptr(),
                (output.as_mut_ptr(), n as isize),
            );
            let slope = [1.0, 0.0, 0.5][rng.usize(..3)];
            if slope < 1.0 {
                (gemm.bias, gemm.residual) = (bias.as_ptr(), (residual.as_ptr(), n as isize));
                gemm.activation = if slope == 0.0 {
                    Unary::RELU
                } else {
                    Unary::LeakyRelu(slope)
                };
            }
            // SAFETY: every vector has the size that it is given with.
            unsafe {
                let strides = [row_stride as isize, column_stride as isize];
                kernels.pack(
                    Strided {
                        start: b.as_ptr(),
                        strides,
                    },
                    k,
                    n,
                    &mut packed,
                );
                gemm.right = packed.as_ptr();
                let middle = rng.usize(0..k.max(1));
                for span in [(0, middle), (middle, k)]
                    .into_iter()
                    .skip(usize::from(middle == 0))
                {
                    kernels.gemm(&Gemm { span, ..gemm });
                }
            }
            let expected = (0..m * n).map(|at| {
                let (i, j) = (at / n, at % n);
                let term =
                    |d: usize| a[i * k + d] as f64 * b[d * row_stride + j * column_stride] as f64;
                let extra = if slope < 1.0 {
                    bias[j] + residual[at]
                } else {
                    0.0
                };
                let sum = (0..k).map(term).sum::<f64>() + extra as f64;
                if sum < 0.0 { sum * slope as f64 } else { sum }
            });
            assert_close(&output, expected, 5e-5);
        });
    }
}
