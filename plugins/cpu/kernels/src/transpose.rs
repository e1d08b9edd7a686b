//! Transposing matrices of 32-bit elements. Memory bounds it, so the baseline instructions do.

/// Writes element `(row, column)` of `from` to `(column, row)` of `to`. Strides count elements.
///
/// # Safety
/// Both matrices lie in valid memory and do not overlap. Neither needs any alignment.
pub unsafe fn transpose(
    (from, from_stride): (*const f32, usize),
    (to, to_stride): (*mut f32, usize),
    rows: usize,
    columns: usize,
) {
    // The colours of an image.
    if (rows, to_stride) == (3, 3) {
        for column in 0..columns {
            // SAFETY: the caller's promise.
            unsafe { one_by_one(from.add(column), from_stride, to.add(3 * column), 3, 3, 1) };
        }
        return;
    }
    // Sixteen rows at a time fill whole cache lines of `to`.
    for first in (0..rows).step_by(16) {
        let last = rows.min(first + 16);
        for column in (0..columns).step_by(4) {
            for row in (first..last).step_by(4) {
                // SAFETY: each block stays within the rows and columns.
                unsafe {
                    let from = from.add(row * from_stride + column);
                    let to = to.add(column * to_stride + row);
                    match (last - row, columns - column) {
                        (4.., 4..) => four_by_four(from, from_stride, to, to_stride),
                        (r, c) => one_by_one(from, from_stride, to, to_stride, r.min(4), c.min(4)),
                    }
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn one_by_one(
    from: *const f32,
    from_stride: usize,
    to: *mut f32,
    to_stride: usize,
    rows: usize,
    columns: usize,
) {
    for row in 0..rows {
        for column in 0..columns {
            // SAFETY: the caller's promise.
            unsafe {
                let element = from.add(row * from_stride + column).read_unaligned();
                to.add(column * to_stride + row).write_unaligned(element);
            }
        }
    }
}

#[inline(always)]
unsafe fn four_by_four(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise; every x86-64 CPU has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_TRANSPOSE4_PS, _mm_loadu_ps, _mm_storeu_ps};
        let [mut a, mut b, mut c, mut d] =
            [0, 1, 2, 3].map(|i| _mm_loadu_ps(from.add(i * from_stride)));
        _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
        for (i, column) in [a, b, c, d].into_iter().enumerate() {
            _mm_storeu_ps(to.add(i * to_stride), column);
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the caller's promise; every AArch64 CPU has NEON.
    unsafe {
        use std::arch::aarch64::{float32x4_t, vzipq_f32};
        let [a, b, c, d] = [0, 1, 2, 3].map(|i| {
            from.add(i * from_stride)
                .cast::<float32x4_t>()
                .read_unaligned()
        });
        let (ac, bd) = (vzipq_f32(a, c), vzipq_f32(b, d));
        let (low, high) = (vzipq_f32(ac.0, bd.0), vzipq_f32(ac.1, bd.1));
        for (i, column) in [low.0, low.1, high.0, high.1].into_iter().enumerate() {
            to.add(i * to_stride)
                .cast::<float32x4_t>()
                .write_unaligned(column);
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    // SAFETY: the caller's promise.
    unsafe {
        one_by_one(from, from_stride, to, to_stride, 4, 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{cases, random};

    #[test]
    fn moves_every_element_and_nothing_else() {
        cases(|_, rng| {
            let (rows, columns) = (rng.usize(0..40), rng.usize(0..40));
            let (from, mut to) = (random(40 * 41, 0), vec![9.0; 40 * 43]);
            // SAFETY: both vectors have room for 40 rows.
            unsafe { transpose((from.as_ptr(), 41), (to.as_mut_ptr(), 43), rows, columns) };
            for (index, &element) in to.iter().enumerate() {
                let (column, row) = (index / 43, index % 43);
                let moved = row < rows && column < columns;
                assert_eq!(element, if moved { from[row * 41 + column] } else { 9.0 });
            }
        });
    }
}
