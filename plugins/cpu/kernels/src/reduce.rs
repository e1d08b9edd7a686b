//! Combining many floats into one: along rows, down columns, and as weighted sums of rows.

use crate::Kernels;
use crate::vector::{Kernel, Vector, for_vectors};
use crate::zip::unless_nan;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    SumAbs,
    /// Of each entry less its line's centre, if there are any.
    SumSquares,
    Product,
    /// NaN if any entry is, as is `Min`.
    Max,
    Min,
}

impl Reduction {
    /// What combines the results of parts.
    pub const fn of_parts(self) -> Self {
        match self {
            Self::SumAbs | Self::SumSquares => Self::Sum,
            other => other,
        }
    }

    const fn of_nothing(self) -> f32 {
        match self {
            Self::Product => 1.0,
            Self::Max => f32::NEG_INFINITY,
            Self::Min => f32::INFINITY,
            _ => 0.0,
        }
    }

    #[inline(always)]
    fn term<V: Vector>(self, x: V, centre: V) -> V {
        match self {
            Self::SumAbs => x.abs(),
            Self::SumSquares => x.sub(centre).mul(x.sub(centre)),
            _ => x,
        }
    }

    #[inline(always)]
    fn merge<V: Vector>(self, a: V, b: V) -> V {
        match self {
            Self::Product => a.mul(b),
            Self::Max => unless_nan(b, a.at_least(b)),
            Self::Min => unless_nan(b, a.at_most(b)),
            _ => a.add(b),
        }
    }
}

/// Lines of `len` entries, one for each output. Either `step` or `stride` is 1.
#[derive(Clone, Copy, Debug)]
pub struct Lines<'a, T = f32> {
    pub values: &'a [T],
    pub len: usize,
    /// From one entry to the next.
    pub step: usize,
    /// From one line to the next.
    pub stride: usize,
    pub centres: Option<&'a [T]>,
}

/// Rows that are each a weighted sum of `taps` rows of `values`.
#[derive(Clone, Copy, Debug)]
pub struct Blend<'a> {
    pub values: &'a [f32],
    /// From one row of `values` to the next.
    pub stride: usize,
    pub taps: usize,
    /// For each output row, the numbers of its rows, and their weights.
    pub sources: &'a [u32],
    pub weights: &'a [f32],
}

impl Kernels {
    pub fn reduce(self, reduction: Reduction, lines: Lines<'_>, output: &mut [f32]) {
        if output.is_empty() || lines.len == 0 {
            return output.fill(reduction.of_nothing());
        }
        assert!(lines.step == 1 || lines.stride == 1);
        assert!(
            (output.len() - 1) * lines.stride + (lines.len - 1) * lines.step < lines.values.len()
        );
        assert!(
            lines
                .centres
                .is_none_or(|centres| centres.len() >= output.len())
        );
        // SAFETY: there is a line, and a centre, for each output.
        unsafe {
            self.run(Reduce {
                reduction,
                lines,
                output,
            })
        }
    }

    /// Fills `output`, which is rows of `len` floats.
    pub fn blend(self, blend: Blend<'_>, len: usize, output: &mut [f32]) {
        assert!(
            blend.sources.len() == blend.weights.len()
                && blend.sources.len() * len == output.len() * blend.taps
        );
        let last = blend.sources.iter().max().copied().unwrap_or(0) as usize;
        assert!(last * blend.stride + len <= blend.values.len());
        // SAFETY: every source is a row of the values.
        unsafe { self.run((blend, len, output)) }
    }
}

struct Reduce<'a> {
    reduction: Reduction,
    lines: Lines<'a>,
    output: &'a mut [f32],
}

impl Kernel for Reduce<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // Each reduction gets loops of its own.
        macro_rules! each {
            ($($name:ident),*) => {
                match self.reduction {
                    // SAFETY: the caller's promise.
                    $(Reduction::$name => unsafe { self.apply::<V>(Reduction::$name) },)*
                }
            };
        }
        each!(Sum, SumAbs, SumSquares, Product, Max, Min)
    }
}

impl Reduce<'_> {
    #[inline(always)]
    unsafe fn apply<V: Vector>(self, reduction: Reduction) {
        let Lines {
            values,
            len,
            step,
            stride,
            centres,
        } = self.lines;
        // SAFETY: every access is to an entry of one of the lines, or to its centre or output.
        unsafe {
            if step != 1 {
                return for_vectors!(V, self.output.len(), |at, count| {
                    let centre = match centres {
                        Some(centres) => V::load_some(centres.as_ptr().add(at), count),
                        None => V::splat(0.0),
                    };
                    let total = fold(reduction, values.as_ptr().add(at), len, step, count, centre);
                    total.store_some(self.output.as_mut_ptr().add(at), count)
                });
            }
            let (whole, rest) = (len / V::LANES, len % V::LANES);
            for (line, output) in self.output.iter_mut().enumerate() {
                let start = values.as_ptr().add(line * stride);
                let centre = V::splat(centres.map_or(0.0, |centres| centres[line]));
                let mut total = fold(reduction, start, whole, V::LANES, V::LANES, centre);
                if rest > 0 {
                    let tail = reduction.term(V::load_first(start.add(len - rest), rest), centre);
                    total = reduction.merge(total, tail.keep_first(rest, reduction.of_nothing()));
                }
                *output = across_lanes(reduction, total);
            }
        }
    }
}

/// Combines `len` vectors that are `step` apart. Four totals hide the latency of each step.
#[inline(always)]
unsafe fn fold<V: Vector>(
    reduction: Reduction,
    start: *const f32,
    len: usize,
    step: usize,
    count: usize,
    centre: V,
) -> V {
    let mut totals = [centre.of(reduction.of_nothing()); 4];
    for first in (0..len).step_by(4) {
        for (entry, total) in (first..).zip(&mut totals) {
            if entry < len {
                // SAFETY: the caller's promise.
                let x = unsafe { V::load_some(start.add(entry * step), count) };
                *total = reduction.merge(*total, reduction.term(x, centre));
            }
        }
    }
    let [a, b, c, d] = totals;
    reduction.merge(reduction.merge(a, b), reduction.merge(c, d))
}

#[inline(always)]
fn across_lanes<V: Vector>(reduction: Reduction, x: V) -> f32 {
    let (zero, sign) = match reduction {
        Reduction::Max => (x.of(0.0), 1.0),
        Reduction::Min => (x.of(0.0), -1.0),
        Reduction::Product => {
            let mut lanes = [1.0; 16];
            // SAFETY: no vector has more than 16 lanes.
            unsafe { x.store(lanes.as_mut_ptr()) };
            return lanes.iter().product();
        }
        _ => return x.sum(),
    };
    // `maximum` may drop a NaN, which a sum keeps.
    sign * x.mul(x.of(sign)).maximum() + unless_nan(x, zero).sum()
}

impl Kernel for (Blend<'_>, usize, &mut [f32]) {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let (blend, len, output) = self;
        let taps = blend
            .sources
            .chunks_exact(blend.taps)
            .zip(blend.weights.chunks_exact(blend.taps));
        for (output, (sources, weights)) in output.chunks_exact_mut(len).zip(taps) {
            // Single floats are quicker without the vectors' masks.
            if blend.stride == 1 && len == 1 {
                let terms = sources.iter().zip(weights);
                output[0] = terms
                    .map(|(&source, weight)| blend.values[source as usize] * weight)
                    .sum();
                continue;
            }
            // SAFETY: the caller's promise.
            unsafe {
                for_vectors!(V, len, |at, count| {
                    let mut sum = V::splat(0.0);
                    for (&source, &weight) in sources.iter().zip(weights) {
                        let from = blend
                            .values
                            .as_ptr()
                            .add(source as usize * blend.stride + at);
                        sum = V::load_some(from, count).mul_add(V::splat(weight), sum);
                    }
                    sum.store_some(output.as_mut_ptr().add(at), count)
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
    fn reductions_match_their_definitions_both_ways() {
        use Reduction::*;
        cases(|kernels, rng| {
            let (count, len) = (rng.usize(1..40), rng.usize(1..90));
            let (step, stride) = if rng.bool() { (1, 91) } else { (41, 1) };
            let (mut values, centres) = (random(41 * 91, rng.u64(..)), random(count, 1));
            for reduction in [Sum, SumAbs, SumSquares, Product, Max, Min] {
                let reduce = |values: &[f32]| {
                    let (mut output, centres) = (vec![0.0; count], Some(&centres[..]));
                    kernels.reduce(
                        reduction,
                        Lines {
                            values,
                            len,
                            step,
                            stride,
                            centres,
                        },
                        &mut output,
                    );
                    output
                };
                let expected = (0..count).map(|line| {
                    let entries = (0..len).map(|entry| values[line * stride + entry * step] as f64);
                    match reduction {
                        Sum => entries.sum(),
                        SumAbs => entries.map(f64::abs).sum(),
                        SumSquares => entries.map(|x| (x - centres[line] as f64).powi(2)).sum(),
                        Product => entries.product(),
                        Max => entries.fold(-2.0, f64::max),
                        Min => entries.fold(2.0, f64::min),
                    }
                });
                assert_close(&reduce(&values), expected, 1e-5);
                let place = rng.usize(0..len) * step;
                let kept = std::mem::replace(&mut values[place], f32::NAN);
                assert!(reduce(&values)[0].is_nan(), "{reduction:?}");
                values[place] = kept;
            }
        });
    }

    #[test]
    fn blends_are_weighted_sums_of_rows() {
        cases(|kernels, rng| {
            let (taps, len) = (rng.usize(1..5), rng.usize(1..40));
            let (values, weights) = (&random(5 * 41, 1), &random(3 * taps, 2));
            let sources: &Vec<_> = &weights.iter().map(|_| rng.u32(0..5)).collect();
            let mut output = vec![0.0; 3 * len];
            kernels.blend(
                Blend {
                    values,
                    stride: 41,
                    taps,
                    sources,
                    weights,
                },
                len,
                &mut output,
            );
            let expected = (0..3 * len).map(|i| {
                let term = |tap: usize| {
                    weights[tap] as f64 * values[sources[tap] as usize * 41 + i % len] as f64
                };
                (i / len * taps..).take(taps).map(term).sum()
            });
            assert_close(&output, expected, 1e-6);
        });
    }
}
