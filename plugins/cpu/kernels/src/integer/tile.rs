//! The loops of an integer product.

use super::IntegerGemm;
use super::dot::{Dot, DotKernel};
use crate::TILE_ROWS;
use crate::elementwise::Map;
use crate::vector::{Vector, prefetch};

impl DotKernel for &IntegerGemm {
    unsafe fn run<D: Dot>(self) {
        let (lanes, panel_width) = (D::V::LANES, D::V::TILE_VECTORS * D::V::LANES);
        let tiles = self.rows.div_ceil(TILE_ROWS);
        for column in (0..self.columns).step_by(panel_width) {
            let columns = panel_width.min(self.columns - column);
            let next = self
                .right
                .wrapping_add((column + columns) * self.words)
                .cast::<u8>();
            // The tiles share the prefetching of the next panel.
            let step = (4 * panel_width).div_ceil(tiles.max(1)).min(64);
            for (index, row) in (0..self.rows).step_by(TILE_ROWS).enumerate() {
                let ahead = (next.wrapping_add(index * step * self.words), step);
                let tile = Tile {
                    gemm: self,
                    row,
                    rows: TILE_ROWS.min(self.rows - row),
                    column,
                    columns,
                    ahead,
                };
                // SAFETY: the caller's promise, and the tile lies within the operands.
                unsafe {
                    match tile.rows {
                        1 => tile.run_across::<D, 1>(columns.div_ceil(lanes)),
                        2 | 3 => tile.run_across::<D, 3>(columns.div_ceil(lanes)),
                        _ => tile.run_across::<D, TILE_ROWS>(columns.div_ceil(lanes)),
                    }
                    if let (_, Some(function)) = self.activation.split_clamp() {
                        let (start, stride) = (
                            tile.corner(self.output.0, self.output.1).cast_mut(),
                            self.output.1 as usize,
                        );
                        D::V::enter(Map {
                            rows: tile.rows,
                            stride,
                            ..Map::row(function, start, start, columns)
                        });
                    }
                }
            }
        }
    }
}

struct Tile<'a> {
    gemm: &'a IntegerGemm,
    row: usize,
    rows: usize,
    column: usize,
    columns: usize,
    /// The address to prefetch from, and the bytes between prefetches.
    ahead: (*const u8, usize),
}

impl Tile<'_> {
    unsafe fn run_across<D: Dot, const R: usize>(&self, vectors: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match vectors {
                4 if const { D::V::TILE_VECTORS >= 4 } => D::enter(Sized::<R, 4>(self)),
                3 if const { D::V::TILE_VECTORS >= 3 } => D::enter(Sized::<R, 3>(self)),
                2 => D::enter(Sized::<R, 2>(self)),
                _ => D::enter(Sized::<R, 1>(self)),
            }
        }
    }

    #[inline(always)]
    fn corner(&self, start: *const f32, stride: isize) -> *const f32 {
        start
            .wrapping_offset(self.row as isize * stride)
            .wrapping_add(self.column)
    }

    /// Finishes the vector of columns from `at`, given each row's raw sums.
    #[inline(always)]
    unsafe fn finish<D: Dot, const R: usize>(
        &self,
        sums: [D::V; R],
        rows: &[*const f32; R],
        at: usize,
    ) {
        let (gemm, count) = (self.gemm, D::V::LANES.min(self.columns - at));
        // SAFETY: the caller's promise.
        unsafe {
            macro_rules! column_of {
                ($each:expr) => {
                    match $each.is_null() {
                        true => D::V::splat(0.0),
                        false => D::V::load_some($each.add(self.column + at).cast(), count),
                    }
                };
            }
            let minus_zero = D::V::splat(f32::from_bits(-gemm.input.zero as u32));
            let (column_sums, offsets) = (
                column_of!(gemm.column_sums),
                column_of!(gemm.column_offsets),
            );
            let (scales, bias) = (
                column_of!(gemm.scales).mul(minus_zero.of(gemm.input.step)),
                column_of!(gemm.bias),
            );
            let ((floor, ceiling), _) = gemm.activation.split_clamp();
            let (output, residual) = (
                self.corner(gemm.output.0, gemm.output.1),
                self.corner(gemm.residual.0, gemm.residual.1),
            );
            for r in 0..R {
                if r >= self.rows {
                    break;
                }
                let mut sum = D::mul_add(minus_zero, column_sums, sums[r]);
                if !gemm.column_offsets.is_null() {
                    sum = D::mul_add(D::V::splat(*rows[r].add(gemm.words)), offsets, sum);
                }
                if !gemm.scales.is_null() {
                    sum = D::to_float(sum).mul(scales).add(bias);
                    if !gemm.residual.0.is_null() {
                        sum = sum.add(D::V::load_some(
                            residual.offset(r as isize * gemm.residual.1).add(at),
                            count,
                        ));
                    }
                    sum = sum.at_least(sum.of(floor)).at_most(sum.of(ceiling));
                }
                sum.store_some(
                    output.offset(r as isize * gemm.output.1).add(at).cast_mut(),
                    count,
                );
            }
        }
    }
}

/// A tile of up to `R` rows, and `C` vectors. Missing rows repeat the last.
struct Sized<'a, const R: usize, const C: usize>(&'a Tile<'a>);

impl<const R: usize, const C: usize> DotKernel for Sized<'_, R, C> {
    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "indexed loops unroll into registers"
    )]
    unsafe fn run<D: Dot>(self) {
        let (tile, gemm) = (self.0, self.0.gemm);
        let (mut ahead, step) = tile.ahead;
        // SAFETY: the caller's promise.
        unsafe {
            let mut rows = [std::ptr::null::<f32>(); R];
            for r in 0..R {
                rows[r] = gemm
                    .left
                    .0
                    .add((tile.row + r.min(tile.rows - 1)) * gemm.left.1)
                    .cast();
            }
            let mut right = gemm.right.add(tile.column * gemm.words).cast::<f32>();
            let mut sums = [[D::V::splat(0.0); R]; C];
            for word in 0..gemm.words {
                prefetch(ahead);
                ahead = ahead.wrapping_add(step);
                let mut weights = [D::V::splat(0.0); C];
                for c in 0..C {
                    weights[c] = D::V::load(right.add(c * D::V::LANES));
                }
                right = right.add(C * D::V::LANES);
                for r in 0..R {
                    let inputs = D::V::splat(*rows[r].add(word));
                    for c in 0..C {
                        sums[c][r] = D::dot(sums[c][r], inputs, weights[c]);
                    }
                }
            }
            for sums in sums.into_iter().enumerate() {
                tile.finish::<D, R>(sums.1, &rows, sums.0 * D::V::LANES);
            }
        }
    }
}
