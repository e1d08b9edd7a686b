//! Functions of whole rows: softmax and normalisation.

use crate::vector::{Kernel, Vector, for_vectors};
use crate::{Kernels, math};

impl Kernels {
    /// The softmax of each row of `len` floats.
    pub fn softmax(self, len: usize, input: &[f32], output: &mut [f32]) {
        assert!(input.len() == output.len() && input.len().is_multiple_of(len));
        // SAFETY: both slices are whole rows.
        unsafe { self.run(Softmax::<false> { len, input, output }) }
    }

    /// The logarithm of [`Kernels::softmax`], which does not underflow.
    pub fn log_softmax(self, len: usize, input: &[f32], output: &mut [f32]) {
        assert!(input.len() == output.len() && input.len().is_multiple_of(len));
        // SAFETY: both slices are whole rows.
        unsafe { self.run(Softmax::<true> { len, input, output }) }
    }

    /// Gives each row, which is as long as `scale`, a mean of 0 and a variance of 1, and then
    /// scales and shifts it. Without `centre` the mean is taken as 0, which is RMS normalisation.
    pub fn normalize(self, norm: Normalization<'_>, input: &[f32], output: &mut [f32]) {
        let len = norm.scale.len();
        assert!(input.len() == output.len() && input.len().is_multiple_of(len));
        assert!(norm.bias.is_none_or(|bias| bias.len() == len));
        // SAFETY: both slices are whole rows.
        unsafe {
            self.run(Normalize {
                norm,
                input,
                output,
            })
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Normalization<'a> {
    pub scale: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub epsilon: f32,
    pub centre: bool,
}

/// The greatest of `len` floats.
#[inline(always)]
pub(crate) unsafe fn maximum<V: Vector>(row: *const f32, len: usize) -> f32 {
    // SAFETY: the caller's promise.
    unsafe {
        let mut top = V::splat(f32::NEG_INFINITY);
        for_vectors!(V, len, |at, count| {
            top =
                top.at_least(V::load_some(row.add(at), count).keep_first(count, f32::NEG_INFINITY))
        });
        top.maximum()
    }
}

/// Writes `e^(x - top)` for `len` floats, and gives the sum. `from` may be `to`.
#[inline(always)]
pub(crate) unsafe fn exponentials<V: Vector>(
    from: *const f32,
    to: *mut f32,
    len: usize,
    top: f32,
) -> f32 {
    // SAFETY: the caller's promise.
    unsafe {
        let (top, mut sum) = (V::splat(top), V::splat(0.0));
        for_vectors!(V, len, |at, count| {
            let power = math::exp_of_negative(V::load_some(from.add(at), count).sub(top));
            power.store_some(to.add(at), count);
            sum = sum.add(power.keep_first(count, 0.0))
        });
        sum.sum()
    }
}

/// Multiplies `len` floats by `factor`.
#[inline(always)]
pub(crate) unsafe fn scale<V: Vector>(row: *mut f32, len: usize, factor: f32) {
    // SAFETY: the caller's promise.
    unsafe {
        for_vectors!(V, len, |at, count| {
            let x = V::load_some(row.add(at), count);
            x.mul(x.of(factor)).store_some(row.add(at), count)
        });
    }
}

struct Softmax<'a, const LOG: bool> {
    len: usize,
    input: &'a [f32],
    output: &'a mut [f32],
}

impl<const LOG: bool> Kernel for Softmax<'_, LOG> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let len = self.len;
        for start in (0..self.input.len()).step_by(len.max(1)) {
            // SAFETY: a whole row starts here in both slices.
            unsafe {
                let (from, to) = (
                    self.input.as_ptr().add(start),
                    self.output.as_mut_ptr().add(start),
                );
                let top = maximum::<V>(from, len);
                let sum = exponentials::<V>(from, to, len, top);
                if !LOG {
                    scale::<V>(to, len, 1.0 / sum);
                    continue;
                }
                let (top, log) = (V::splat(top), V::splat(sum.ln()));
                for_vectors!(V, len, |at, count| {
                    V::load_some(from.add(at), count)
                        .sub(top)
                        .sub(log)
                        .store_some(to.add(at), count)
                });
            }
        }
    }
}

/// The sum of `len` floats less `mean`, or of the squares of those.
#[inline(always)]
unsafe fn moment<V: Vector, const SQUARES: bool>(row: *const f32, len: usize, mean: V) -> f32 {
    // Four sums, so that each addition need not wait for the last.
    let (mut sums, whole) = ([mean.of(0.0); 4], len - len % (4 * V::LANES));
    // SAFETY: the caller's promise.
    unsafe {
        for at in (0..whole).step_by(4 * V::LANES) {
            for (i, sum) in sums.iter_mut().enumerate() {
                let x = V::load(row.add(at + i * V::LANES)).sub(mean);
                *sum = if SQUARES {
                    x.mul_add(x, *sum)
                } else {
                    sum.add(x)
                };
            }
        }
        let mut sum = sums[0].add(sums[1]).add(sums[2].add(sums[3]));
        for_vectors!(V, len - whole, |at, count| {
            let x = V::load_some(row.add(whole + at), count)
                .sub(mean)
                .keep_first(count, 0.0);
            sum = if SQUARES {
                x.mul_add(x, sum)
            } else {
                sum.add(x)
            };
        });
        sum.sum()
    }
}

struct Normalize<'a> {
    norm: Normalization<'a>,
    input: &'a [f32],
    output: &'a mut [f32],
}

impl Kernel for Normalize<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Normalization {
            scale,
            bias,
            epsilon,
            centre,
        } = self.norm;
        let len = scale.len();
        for start in (0..self.input.len()).step_by(len.max(1)) {
            // SAFETY: a whole row starts here in both slices, and `scale` and `bias` are one long.
            unsafe {
                let (from, to) = (
                    self.input.as_ptr().add(start),
                    self.output.as_mut_ptr().add(start),
                );
                let zero = V::splat(0.0);
                let sum = if centre {
                    moment::<V, false>(from, len, zero)
                } else {
                    0.0
                };
                let mean = V::splat(sum / len as f32);
                // A second pass, because the mean of squares less the squared mean cancels badly.
                let squares = moment::<V, true>(from, len, mean);
                let factor = V::splat(1.0 / (squares / len as f32 + epsilon).sqrt());
                for_vectors!(V, len, |at, count| {
                    let x = V::load_some(from.add(at), count).sub(mean).mul(factor);
                    let shift = match bias {
                        Some(bias) => V::load_some(bias.as_ptr().add(at), count),
                        None => x.of(0.0),
                    };
                    let y = x.mul_add(V::load_some(scale.as_ptr().add(at), count), shift);
                    y.store_some(to.add(at), count)
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, cases, random};

    #[test]
    fn softmax_matches_its_definition() {
        cases(|kernels, rng| {
            let len = rng.usize(1..70);
            let input: Vec<_> = random(3 * len, rng.u64(..))
                .iter()
                .map(|x| 9.0 * x - 200.0)
                .collect();
            let mut output = vec![0.0; input.len()];
            kernels.softmax(len, &input, &mut output);
            let expected = input.chunks(len).flat_map(|row| {
                let sum: f64 = row.iter().map(|&x| (x as f64).exp()).sum();
                row.iter().map(move |&x| (x as f64).exp() / sum)
            });
            assert_close(&output, expected.clone(), 1e-6);
            kernels.log_softmax(len, &input, &mut output);
            assert_close(&output, expected.map(f64::ln), 1e-6);
        });
    }

    #[test]
    fn normalization_matches_its_definition() {
        cases(|kernels, rng| {
            let (len, centre) = (rng.usize(4..70), rng.bool());
            let input: Vec<_> = random(2 * len, rng.u64(..))
                .iter()
                .map(|x| x + 3.0)
                .collect();
            let (scale, bias, mut output) = (&random(len, 1), &random(len, 2), vec![0.0; 2 * len]);
            let norm = Normalization {
                scale,
                bias: Some(bias),
                epsilon: 1e-3,
                centre,
            };
            kernels.normalize(norm, &input, &mut output);
            let expected = input.chunks(len).flat_map(|row| {
                let values = || row.iter().map(|&x| x as f64);
                let mean = if centre {
                    values().sum::<f64>() / len as f64
                } else {
                    0.0
                };
                let variance = values().map(|x| (x - mean).powi(2)).sum::<f64>() / len as f64;
                let scaled = values().map(move |x| (x - mean) / (variance + 1e-3).sqrt());
                scaled
                    .enumerate()
                    .map(|(i, x)| x * scale[i] as f64 + bias[i] as f64)
            });
            assert_close(&output, expected, 1e-5);
        });
    }
}
