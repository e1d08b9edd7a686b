//! Functions of two or three floats, applied along rows whose operands may repeat.

use crate::Kernels;
use crate::vector::{Kernel, Vector, for_vectors};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    /// NaN if either side is, as is `Max`.
    Min,
    Max,
    /// The left side, times the right where it is negative.
    PRelu,
}

/// The rows of one input.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub values: &'a [f32],
    /// From one row to the next. With 0, all rows are the same.
    pub stride: usize,
    /// Whether each row is one value, repeated.
    pub repeats: bool,
}

impl<'a> Operand<'a> {
    pub fn row(values: &'a [f32]) -> Self {
        Self {
            values,
            stride: 0,
            repeats: false,
        }
    }
}

impl Kernels {
    /// Fills `output`, which is rows of `len` floats.
    pub fn binary(
        self,
        function: Binary,
        operands: [Operand<'_>; 2],
        len: usize,
        output: &mut [f32],
    ) {
        let [left, right] = operands;
        self.zip(Some(function), [left, right, right], len, output);
    }

    /// As [`Kernels::binary`], for `a * b + c`.
    pub fn mul_add(self, operands: [Operand<'_>; 3], len: usize, output: &mut [f32]) {
        self.zip(None, operands, len, output);
    }

    fn zip(
        self,
        function: Option<Binary>,
        operands: [Operand<'_>; 3],
        len: usize,
        output: &mut [f32],
    ) {
        if output.is_empty() {
            return;
        }
        let rows = output.len() / len;
        assert_eq!(rows * len, output.len());
        for operand in operands {
            let row = if operand.repeats { 1 } else { len };
            assert!((rows - 1) * operand.stride + row <= operand.values.len());
        }
        // SAFETY: every operand has the output's rows.
        unsafe {
            self.run(Zip {
                function,
                operands,
                rows,
                len,
                output,
            })
        }
    }
}

struct Zip<'a> {
    /// `None` multiplies and adds.
    function: Option<Binary>,
    operands: [Operand<'a>; 3],
    rows: usize,
    len: usize,
    output: &'a mut [f32],
}

impl Operand<'_> {
    /// Where a row's vectors are, and a mask for their offsets. A repeated value goes to `spare`
    /// under a mask of 0, so that the loop over the row has no branch.
    #[inline(always)]
    unsafe fn locate<V: Vector>(self, row: usize, spare: &mut [f32; 16]) -> (*const f32, usize) {
        // SAFETY: the caller names one of the rows, and no vector has more than 16 lanes.
        unsafe {
            let start = self.values.as_ptr().add(row * self.stride);
            if !self.repeats {
                return (start, usize::MAX);
            }
            V::splat(*start).store(spare.as_mut_ptr());
            (spare.as_ptr(), 0)
        }
    }
}

impl Kernel for Zip<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        macro_rules! each {
            (|$($x:ident: $index:literal),*| $y:expr) => {{
                let mut spare = ([0.0; 16], [0.0; 16], [0.0; 16]);
                let spare = [&mut spare.0, &mut spare.1, &mut spare.2];
                for row in 0..self.rows {
                    // SAFETY: the caller's promise.
                    unsafe {
                        $(let $x = self.operands[$index].locate::<V>(row, spare[$index]);)*
                        let to = self.output.as_mut_ptr().add(row * self.len);
                        for_vectors!(V, self.len, |at, count| {
                            $(let $x = V::load_some($x.0.add(at & $x.1), count);)*
                            $y.store_some(to.add(at), count)
                        });
                    }
                }
            }};
        }
        match self.function {
            Some(Binary::Add) => each!(|a: 0, b: 1| a.add(b)),
            Some(Binary::Sub) => each!(|a: 0, b: 1| a.sub(b)),
            Some(Binary::Mul) => each!(|a: 0, b: 1| a.mul(b)),
            Some(Binary::Div) => each!(|a: 0, b: 1| a.div(b)),
            Some(Binary::Min) => each!(|a: 0, b: 1| unless_nan(b, a.at_most(b))),
            Some(Binary::Max) => each!(|a: 0, b: 1| unless_nan(b, a.at_least(b))),
            Some(Binary::PRelu) => each!(|a: 0, b: 1| a.if_less(a.of(0.0), a.mul(b), a)),
            None => each!(|a: 0, b: 1, c: 2| a.mul_add(b, c)),
        }
    }
}

/// `result`, except where `x` is NaN.
#[inline(always)]
pub(crate) fn unless_nan<V: Vector>(x: V, result: V) -> V {
    x.at_most(x.of(0.0)).if_less(x.of(1.0), result, x)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, cases, random};

    #[test]
    fn functions_match_their_definitions_however_operands_repeat() {
        cases(|kernels, rng| {
            let (rows, len) = (rng.usize(1..4), rng.usize(1..40));
            let values = [1, 2, 3].map(|seed| random(200, seed));
            let operands = values.each_ref().map(|values| Operand {
                values,
                stride: rng.usize(0..3) * 21,
                repeats: rng.bool(),
            });
            let expected = |f: fn(f32, f32, f32) -> f32| {
                (0..rows * len).map(move |i| {
                    let [a, b, c] = operands
                        .map(|x| x.values[i / len * x.stride + i % len * !x.repeats as usize]);
                    f(a, b, c).into()
                })
            };
            let mut output = vec![0.0; rows * len];
            let mut check = |function, f| {
                kernels.binary(function, [operands[0], operands[1]], len, &mut output);
                assert_close(&output, expected(f), 0.0);
            };
            check(Binary::Add, |a, b, _| a + b);
            check(Binary::Sub, |a, b, _| a - b);
            check(Binary::Mul, |a, b, _| a * b);
            check(Binary::Div, |a, b, _| a / b);
            check(Binary::Min, |a, b, _| a.min(b));
            check(Binary::Max, |a, b, _| a.max(b));
            check(Binary::PRelu, |a, b, _| if a < 0.0 { a * b } else { a });
            kernels.mul_add(operands, len, &mut output);
            assert_close(&output, expected(|a, b, c| a * b + c), 2e-7);
        });
    }

    #[test]
    fn extremes_keep_a_nan_from_either_side() {
        let operands = [&[f32::NAN, f32::INFINITY], &[1.0, f32::NAN]].map(|row| Operand::row(row));
        for kernels in Kernels::available() {
            for function in [Binary::Min, Binary::Max] {
                let mut output = [0.0; 2];
                kernels.binary(function, operands, 2, &mut output);
                assert!(
                    output.iter().all(|x| x.is_nan()),
                    "{kernels:?} {function:?}"
                );
            }
        }
    }
}
