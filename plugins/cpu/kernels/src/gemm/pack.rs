//! Packing the right operand of a product.
//!
//! A matrix becomes panels of columns, one after another, each stored row by row. The last panel
//! is padded with zeros to whole vectors.

use crate::vector::{Kernel, Vector, for_vectors};
use crate::{Kernels, transpose};

/// A matrix anywhere in memory. It needs no alignment, as weights in a file have none.
#[derive(Clone, Copy)]
pub struct Strided {
    pub start: *const f32,
    /// From row to row, and from column to column.
    pub strides: [isize; 2],
}

impl Kernels {
    /// The floats in a packed matrix.
    pub fn packed_len(self, depth: usize, columns: usize) -> usize {
        depth * columns.next_multiple_of(self.isa().lanes())
    }

    /// The columns of a full panel.
    pub fn panel_width(self) -> usize {
        self.isa().tile_vectors() * self.isa().lanes()
    }

    /// Subnormal numbers become 0, because multiplying by them is very slow on some CPUs.
    ///
    /// # Safety
    /// `matrix` has `depth` rows of `columns` floats.
    pub unsafe fn pack(self, matrix: Strided, depth: usize, columns: usize, packed: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe { self.pack_and_count::<false>(matrix, depth, columns, packed) };
    }

    /// The same for a constant, and says how many subnormal numbers it had.
    ///
    /// # Safety
    /// As for [`Kernels::pack`].
    pub unsafe fn pack_weight(
        self,
        matrix: Strided,
        depth: usize,
        columns: usize,
        packed: &mut [f32],
    ) -> usize {
        // SAFETY: the caller's promise.
        unsafe { self.pack_and_count::<true>(matrix, depth, columns, packed) }
    }

    unsafe fn pack_and_count<const COUNTS: bool>(
        self,
        matrix: Strided,
        depth: usize,
        columns: usize,
        packed: &mut [f32],
    ) -> usize {
        assert_eq!(packed.len(), self.packed_len(depth, columns));
        // SAFETY: the caller's promise.
        unsafe {
            self.run(Pack::<COUNTS> {
                matrix,
                depth,
                columns,
                packed: packed.as_mut_ptr(),
            })
        }
    }
}

struct Pack<const COUNTS: bool> {
    matrix: Strided,
    depth: usize,
    columns: usize,
    packed: *mut f32,
}

impl<const COUNTS: bool> Kernel for Pack<COUNTS> {
    type Output = usize;

    #[inline(always)]
    unsafe fn run<V: Vector>(self) -> usize {
        let mut subnormals = 0;
        let (panel_width, [row_stride, column_stride]) =
            (V::TILE_VECTORS * V::LANES, self.matrix.strides);
        // A few rows at a time, so that both sides stay in cache.
        for first in (0..self.depth).step_by(32) {
            for column in (0..self.columns).step_by(panel_width) {
                let (rows, columns) = (
                    32.min(self.depth - first),
                    panel_width.min(self.columns - column),
                );
                let width = columns.next_multiple_of(V::LANES);
                // SAFETY: the caller's promise, and the block stays within both matrices.
                unsafe {
                    let corner = first as isize * row_stride + column as isize * column_stride;
                    let to = self.packed.add(column * self.depth + first * width);
                    let (mut from, mut stride) = (self.matrix.start.offset(corner), row_stride);
                    if column_stride != 1 {
                        gather(
                            Strided {
                                start: from,
                                ..self.matrix
                            },
                            (to, width),
                            rows,
                            columns,
                        );
                        (from, stride) = (to, width as isize);
                    }
                    let mut found = V::splat(0.0);
                    for row in 0..rows {
                        for_vectors!(V, columns, |at, count| {
                            let x = V::load_some(from.offset(row as isize * stride).add(at), count);
                            let kept = flush(x);
                            if COUNTS {
                                let lost = kept.abs().if_less(x.abs(), x.of(1.0), x.of(0.0));
                                found = found.add(lost);
                            }
                            kept.store(to.add(row * width + at))
                        });
                    }
                    subnormals += if COUNTS { found.sum() as usize } else { 0 };
                }
            }
        }
        subnormals
    }
}

/// 0 where `x` is subnormal.
#[inline(always)]
pub(crate) fn flush<V: Vector>(x: V) -> V {
    x.abs().if_less(x.of(f32::MIN_POSITIVE), x.of(0.0), x)
}

/// Copies a block whose rows are not contiguous.
unsafe fn gather(from: Strided, (to, width): (*mut f32, usize), rows: usize, columns: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if let [1, stride] = from.strides
            && stride >= 0
        {
            return transpose((from.start, stride as usize), (to, width), columns, rows);
        }
        for row in 0..rows {
            for column in 0..columns {
                let at = row as isize * from.strides[0] + column as isize * from.strides[1];
                *to.add(row * width + column) = from.start.offset(at).read_unaligned();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subnormal_weights_become_zero() {
        for kernels in Kernels::available() {
            let (weights, mut packed) = ([1e-40, -2.0, 1e-37], vec![9.0; kernels.packed_len(1, 3)]);
            let matrix = Strided {
                start: weights.as_ptr(),
                strides: [3, 1],
            };
            // SAFETY: the matrix is one row of three.
            assert_eq!(unsafe { kernels.pack_weight(matrix, 1, 3, &mut packed) }, 1);
            assert_eq!(packed[..4], [0.0, -2.0, 1e-37, 0.0]);
        }
    }
}
