//! Scaled dot-product attention, a few queries at a time, so that the scores stay in cache.

use crate::gemm::TILE_ROWS;
use crate::rows::{exponentials, scale};
use crate::vector::{Kernel, Vector, for_vectors, prefetch_floats};
use crate::{Gemm, Kernels, Left};

const QUERIES: usize = Attention::QUERIES;

/// `softmax(queries * keys * scale + mask) * values`, for some queries of one head.
/// Pairs are a first element and the distance between rows.
#[derive(Clone, Copy)]
pub struct Attention {
    pub query_count: usize,
    pub key_count: usize,
    pub key_width: usize,
    pub value_width: usize,
    pub queries: (*const f32, isize),
    /// Packed, with a column for each key.
    pub keys: *const f32,
    /// Packed, with a row for each key.
    pub values: *const f32,
    pub scale: f32,
    /// May be null.
    pub mask: (*const f32, isize),
    /// Whether a query whose weights are NaN, as when all keys are masked, gives zeros.
    pub nan_is_zero: bool,
    pub output: (*mut f32, isize),
}

impl Attention {
    /// The queries whose scores exist at once.
    pub const QUERIES: usize = 2 * TILE_ROWS;

    pub const fn scratch_len(key_count: usize) -> usize {
        QUERIES * Self::score_stride(key_count)
    }

    /// The spare line keeps rows out of each other's cache sets.
    const fn score_stride(key_count: usize) -> usize {
        key_count.next_multiple_of(16) + 16
    }
}

impl Kernels {
    /// # Safety
    /// The pointers are valid for the sizes, nothing else uses the output, and these kernels
    /// packed the keys and values.
    pub unsafe fn attention(self, head: &Attention, scratch: &mut [f32]) {
        assert!(scratch.len() >= Attention::scratch_len(head.key_count));
        let (scores, stride) = (
            scratch.as_mut_ptr(),
            Attention::score_stride(head.key_count) as isize,
        );
        for first in (0..head.query_count).step_by(QUERIES) {
            let (rows, mut sums) = (QUERIES.min(head.query_count - first), [0.0; QUERIES]);
            let skip = |stride: isize| first as isize * stride;
            let queries = Left::Matrix(
                head.queries.0.wrapping_offset(skip(head.queries.1)),
                head.queries.1,
            );
            let output = (
                head.output.0.wrapping_offset(skip(head.output.1)),
                head.output.1,
            );
            // Rows of one head lie far apart, which the CPU's own prefetcher does not follow.
            for row in 0..rows as isize {
                let next = head.queries.0.wrapping_offset(
                    skip(head.queries.1) + (row + QUERIES as isize) * head.queries.1,
                );
                prefetch_floats(next, head.key_width);
                prefetch_floats(output.0.wrapping_offset(row * output.1), head.value_width);
            }
            let (sums, weights) = (&mut sums[..rows], Left::Matrix(scores, stride));
            // SAFETY: the caller's promise, and the scratch holds these queries' scores.
            unsafe {
                self.gemm(&Gemm::plain(
                    (rows, head.key_width, head.key_count),
                    queries,
                    head.keys,
                    (scores, stride),
                ));
                self.run(Weigh {
                    head,
                    first,
                    scores: (scores, stride),
                    sums,
                });
                self.gemm(&Gemm::plain(
                    (rows, head.key_count, head.value_width),
                    weights,
                    head.values,
                    output,
                ));
                self.run(Divide { head, output, sums });
            }
        }
    }
}

/// Turns scores into weights that are not yet divided by their sums.
struct Weigh<'a> {
    head: &'a Attention,
    first: usize,
    scores: (*mut f32, isize),
    sums: &'a mut [f32],
}

impl Kernel for Weigh<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Attention {
            key_count,
            scale,
            mask,
            ..
        } = *self.head;
        // Two loops over the rows, so that one row's maximum is found while the next is read.
        for (row, greatest) in (0..).zip(&mut *self.sums) {
            // SAFETY: the caller's promise.
            unsafe {
                let scores = self.scores.0.offset(row * self.scores.1);
                // Two maxima by turns, so that a comparison need not wait for the last.
                let ([mut top, mut other], scale) =
                    ([V::splat(f32::NEG_INFINITY); 2], V::splat(scale));
                let mask = (!mask.0.is_null())
                    .then(|| mask.0.offset((self.first as isize + row) * mask.1));
                for_vectors!(V, key_count, |at, count| {
                    let shift = match mask {
                        Some(mask) => V::load_some(mask.add(at), count),
                        None => top.of(0.0),
                    };
                    let score = V::load(scores.add(at)).mul_add(scale, shift);
                    score.store(scores.add(at));
                    (top, other) = (
                        other,
                        top.at_least(score.keep_first(count, f32::NEG_INFINITY)),
                    )
                });
                *greatest = top.at_least(other).maximum();
            }
        }
        for (row, sum) in (0..).zip(self.sums) {
            // SAFETY: the caller's promise.
            unsafe {
                let scores = self.scores.0.offset(row * self.scores.1);
                *sum = exponentials::<V>(scores, scores, key_count, *sum);
            }
        }
    }
}

/// Dividing the outputs is less work than dividing the weights.
struct Divide<'a> {
    head: &'a Attention,
    output: (*mut f32, isize),
    sums: &'a [f32],
}

impl Kernel for Divide<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        for (row, &sum) in (0..).zip(self.sums) {
            // SAFETY: the caller's promise.
            unsafe {
                let output = self.output.0.offset(row * self.output.1);
                match sum == 0.0 || sum.is_nan() && self.head.nan_is_zero {
                    true => output.write_bytes(0, self.head.value_width),
                    false => scale::<V>(output, self.head.value_width, 1.0 / sum),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Strided;
    use crate::testing::{assert_close, cases, random};

    #[test]
    fn a_head_matches_its_definition() {
        cases(|kernels, rng| {
            let [n, m, d, w] = [60, 90, 40, 70].map(|most| rng.usize(1..most));
            let (q, k, v) = (random(n * d, 1), random(d * m, 2), random(m * w, 3));
            let mut mask = random(n * m, 4);
            mask[..m].fill(f32::NEG_INFINITY);
            let [keys, values] = [(&k, d, m), (&v, m, w)].map(|(matrix, depth, columns)| {
                let mut packed = vec![0.0; kernels.packed_len(depth, columns)];
                let matrix = Strided {
                    start: matrix.as_ptr(),
                    strides: [columns as isize, 1],
                };
                // SAFETY: the matrix has that size.
                unsafe { kernels.pack(matrix, depth, columns, &mut packed) };
                packed
            });
            let mut output = vec![f32::NAN; n * w];
            let head = Attention {
                query_count: n,
                key_count: m,
                key_width: d,
                value_width: w,
                queries: (q.as_ptr(), d as isize),
                keys: keys.as_ptr(),
                values: values.as_ptr(),
                scale: 0.7,
                mask: (mask.as_ptr(), m as isize),
                nan_is_zero: true,
                output: (output.as_mut_ptr(), w as isize),
            };
            // SAFETY: every vector has the size that it is given with.
            unsafe { kernels.attention(&head, &mut vec![f32::NAN; Attention::scratch_len(m)]) };
            let expected = (0..n).flat_map(|i| {
                let score = |j: usize| {
                    (0..d)
                        .map(|x| (q[i * d + x] * k[x * m + j]) as f64)
                        .sum::<f64>()
                };
                let weights: Vec<_> = (0..m)
                    .map(|j| (score(j) * 0.7 + mask[i * m + j] as f64).exp())
                    .collect();
                let sum = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
                let mix = |x: usize| (0..m).map(|j| weights[j] / sum * v[j * w + x] as f64).sum();
                (0..w).map(mix).collect::<Vec<f64>>()
            });
            assert_close(&output, expected, 1e-5);
        });
    }
}
