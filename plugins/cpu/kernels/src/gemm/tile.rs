//! The inner loops of a product: tiles of outputs that stay in registers.

use std::ops::Range;

use super::ahead::Ahead;
use super::{Chunk, Gemm, Left, flush};
use crate::Unary;
use crate::elementwise::Map;
use crate::vector::{Kernel, Vector, prefetch};

/// With four vectors across, 24 of 32 registers accumulate; with two, 12 of 16.
pub const ROWS: usize = 6;

/// The steps of depth in one round, which reads four cache lines of a full panel.
pub const fn unroll<V: Vector>() -> usize {
    if V::LANES == 16 { 1 } else { 4 }
}

/// The lines that a round may prefetch. In a round of one step, a second would cost 2%.
pub const fn prefetches<V: Vector>() -> usize {
    if V::LANES == 16 { 1 } else { 2 }
}

/// One chunk of one panel, against all the rows.
pub struct Pass<'a> {
    pub gemm: &'a Gemm,
    pub chunk: Chunk,
    pub column: usize,
    pub columns: usize,
    pub right: *const f32,
    /// Whether the chunk starts the depth, and whether it ends it.
    pub first: bool,
    pub last: bool,
}

impl Pass<'_> {
    /// Runs tiles of nearly equal height.
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self, ahead: &mut Ahead) {
        let (rows, tiles) = (self.gemm.rows, self.gemm.rows.div_ceil(ROWS).max(1));
        let (height, taller) = match tiles * ROWS - rows {
            missing if missing < tiles => (ROWS - 1, tiles - missing),
            _ => (rows / tiles, rows % tiles),
        };
        let middle = taller * (height + 1);
        for (height, rows) in [(height + 1, 0..middle), (height, middle..rows)] {
            // SAFETY: the caller's promise.
            unsafe {
                match height {
                    _ if rows.is_empty() => {}
                    1 => self.run_across::<V, 1>(rows, ahead),
                    2 => self.run_across::<V, 2>(rows, ahead),
                    3 => self.run_across::<V, 3>(rows, ahead),
                    4 => self.run_across::<V, 4>(rows, ahead),
                    5 => self.run_across::<V, 5>(rows, ahead),
                    _ => self.run_across::<V, ROWS>(rows, ahead),
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn run_across<V: Vector, const R: usize>(&self, rows: Range<usize>, ahead: &mut Ahead) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.columns.div_ceil(V::LANES) {
                4 if const { V::TILE_VECTORS >= 4 } => V::enter(Tiles::<R, 4>(self, rows, ahead)),
                3 if const { V::TILE_VECTORS >= 3 } => V::enter(Tiles::<R, 3>(self, rows, ahead)),
                2 => V::enter(Tiles::<R, 2>(self, rows, ahead)),
                _ => V::enter(Tiles::<R, 1>(self, rows, ahead)),
            }
        }
    }

    /// The pass's part of a row of a matrix that is shaped like the output.
    #[inline(always)]
    fn corner(&self, (start, stride): (*const f32, isize), row: usize) -> (*const f32, isize) {
        (
            start
                .wrapping_offset(row as isize * stride)
                .wrapping_add(self.column),
            stride,
        )
    }
}

/// Tiles of `R` rows and `C` vectors, down some rows.
struct Tiles<'a, const R: usize, const C: usize>(&'a Pass<'a>, Range<usize>, &'a mut Ahead);

impl<const R: usize, const C: usize> Kernel for Tiles<'_, R, C> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self(
            pass,
            Range {
                start: mut row,
                end,
            },
            ahead,
        ) = self;
        let (gemm, chunk) = (pass.gemm, &pass.chunk);
        let activation = if pass.last {
            gemm.activation
        } else {
            Unary::IDENTITY
        };
        let has_residual = pass.last && !gemm.residual.0.is_null();
        // SAFETY: the caller's promise.
        let zero = unsafe { V::splat(0.0) };
        let mut bias = Tile::<V, 1, C> {
            sums: [[zero; C]],
            columns: pass.columns,
        };
        if pass.first && !gemm.bias.is_null() {
            // SAFETY: the caller's promise.
            unsafe { bias.load(pass.corner((gemm.bias, 0), 0)) };
            // A dead filter's sum stays at its bias, so a subnormal one would slow every step.
            for sum in &mut bias.sums[0] {
                *sum = flush(*sum);
            }
        }
        while row < end {
            let output = pass.corner((gemm.output.0, gemm.output.1), row);
            // SAFETY: the caller's promise, and the tile lies within the operands.
            unsafe {
                let mut tile = Tile::<V, R, C> {
                    sums: [bias.sums[0]; R],
                    columns: pass.columns,
                };
                if !gemm.knows_upcoming() {
                    tile.prefetch(output);
                    if has_residual {
                        tile.prefetch(pass.corner(gemm.residual, row));
                    }
                }
                if !pass.first {
                    tile.load(output);
                }
                let lines = chunk.taps * (chunk.depth / unroll::<V>()) * prefetches::<V>();
                tile.multiply(pass, row, (ahead.take(lines), ahead.step));
                if has_residual {
                    tile.add(pass.corner(gemm.residual, row));
                }
                let (clamp, rest) = activation.split_clamp();
                if activation != Unary::IDENTITY {
                    tile.clamp(clamp);
                }
                tile.store(output);
                if let Some(function) = rest {
                    let map = Map::row(function, output.0, output.0.cast_mut(), pass.columns);
                    V::enter(Map {
                        rows: R,
                        stride: output.1 as usize,
                        ..map
                    });
                }
            }
            row += R;
        }
    }
}

/// Matrices are given as a first element and the distance between rows.
struct Tile<V, const R: usize, const C: usize> {
    sums: [[V; C]; R],
    columns: usize,
}

/// Runs a body for each sum of a tile, with its address in a matrix and its number of real lanes.
macro_rules! for_sums {
    ($tile:ident, $matrix:ident, |$sum:ident, $at:ident, $lanes:ident| $body:expr) => {
        for r in 0..R {
            for c in 0..C {
                let $lanes = if c + 1 < C {
                    V::LANES
                } else {
                    $tile.columns - c * V::LANES
                };
                let $at = $matrix
                    .0
                    .wrapping_offset(r as isize * $matrix.1)
                    .wrapping_add(c * V::LANES);
                let $sum = &mut $tile.sums[r][c];
                // SAFETY: the caller's promise.
                unsafe { $body };
            }
        }
    };
}

#[expect(
    clippy::needless_range_loop,
    reason = "indexed loops unroll into registers"
)]
impl<V: Vector, const R: usize, const C: usize> Tile<V, R, C> {
    #[inline(always)]
    unsafe fn load(&mut self, matrix: (*const f32, isize)) {
        for_sums!(self, matrix, |sum, at, lanes| *sum =
            V::load_some(at, lanes));
    }

    #[inline(always)]
    unsafe fn add(&mut self, matrix: (*const f32, isize)) {
        for_sums!(self, matrix, |sum, at, lanes| *sum =
            sum.add(V::load_some(at, lanes)));
    }

    #[inline(always)]
    unsafe fn store(&mut self, matrix: (*const f32, isize)) {
        for_sums!(self, matrix, |sum, at, lanes| sum
            .store_some(at.cast_mut(), lanes));
    }

    #[inline(always)]
    fn clamp(&mut self, (floor, ceiling): (f32, f32)) {
        for r in 0..R {
            for c in 0..C {
                let sum = self.sums[r][c];
                self.sums[r][c] = sum.at_least(sum.of(floor)).at_most(sum.of(ceiling));
            }
        }
    }

    /// Has the lines that the end of the tile touches fetched while it computes.
    #[inline(always)]
    fn prefetch(&self, (start, stride): (*const f32, isize)) {
        for r in 0..R {
            for line in 0..(C * V::LANES).div_ceil(16) {
                prefetch(
                    start
                        .wrapping_offset(r as isize * stride)
                        .wrapping_add(16 * line)
                        .cast(),
                );
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply(
        &mut self,
        pass: &Pass<'_>,
        row: usize,
        (mut ahead, step): (*const u8, usize),
    ) {
        let (chunk, mut right) = (&pass.chunk, pass.right);
        // SAFETY: the caller's promise.
        unsafe {
            for tap in chunk.first_tap..chunk.first_tap + chunk.taps {
                let mut rows = [std::ptr::null(); R];
                for r in 0..R {
                    let start = match pass.gemm.left {
                        Left::Matrix(start, stride) => {
                            start.wrapping_offset((row + r) as isize * stride)
                        }
                        Left::Taps(table, _) => *table.add(tap * pass.gemm.rows + row + r),
                    };
                    rows[r] = start.wrapping_add(chunk.offset);
                }
                let rounds = chunk.depth / unroll::<V>();
                for round in 0..rounds {
                    for _ in 0..prefetches::<V>() {
                        prefetch(ahead);
                        ahead = ahead.wrapping_add(step);
                    }
                    for i in 0..unroll::<V>() {
                        self.step(&rows, round * unroll::<V>() + i, &mut right);
                    }
                }
                for at in rounds * unroll::<V>()..chunk.depth {
                    self.step(&rows, at, &mut right);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn step(&mut self, rows: &[*const f32; R], at: usize, right: &mut *const f32) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut weights = [V::splat(0.0); C];
            for c in 0..C {
                weights[c] = V::load(right.add(c * V::LANES));
            }
            *right = right.add(C * V::LANES);
            for r in 0..R {
                let input = V::splat(*rows[r].add(at));
                for c in 0..C {
                    self.sums[r][c] = input.mul_add(weights[c], self.sums[r][c]);
                }
            }
        }
    }
}
