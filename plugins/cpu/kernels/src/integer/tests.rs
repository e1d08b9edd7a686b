use std::ptr::null;

use super::*;
use crate::testing::{cases, random};

#[test]
fn products_are_exact_even_at_the_extremes() {
    cases(|kernels, rng| {
        let (m, k, n) = (rng.usize(1..15), rng.usize(0..70), rng.usize(1..150));
        let (signed_left, signed_right, extreme) = (rng.bool(), rng.bool(), rng.bool());
        let mut bytes = |len: usize| -> Vec<u8> {
            let mut byte = || {
                if extreme {
                    [0, 127, 128, 255][rng.usize(..4)]
                } else {
                    rng.u8(..)
                }
            };
            (0..len).map(|_| byte()).collect()
        };
        let (a, b, a_zero, b_zeros) = (bytes(m * k), bytes(k * n), bytes(1)[0], bytes(n));
        let value = |byte: u8, signed: bool| {
            if signed {
                byte as i8 as i32
            } else {
                byte as i32
            }
        };
        let expected: Vec<i32> = (0..m * n)
            .map(|at| {
                let left = |d| value(a[at / n * k + d], signed_left) - value(a_zero, signed_left);
                let right = |d| {
                    value(b[d * n + at % n], signed_right) - value(b_zeros[at % n], signed_right)
                };
                (0..k).map(|d| left(d) * right(d)).sum()
            })
            .collect();

        for integers in [
            kernels.integers(),
            Integers {
                kernels,
                has_dot: false,
            },
        ] {
            let words = integers.words(k);
            let (mut packed, mut sums) = (vec![0; kernels.packed_len(words, n)], vec![0; n]);
            let mut offsets: Vec<_> = b_zeros
                .iter()
                .map(|&zero| value(zero, signed_right))
                .collect();
            integers.pack(
                &b,
                signed_right,
                Columns {
                    sums: &mut sums,
                    offsets: &mut offsets,
                },
                &mut packed,
            );
            let mut left = vec![u32::MAX; m * (words + 1)];
            for (i, row) in left.chunks_mut(words + 1).enumerate() {
                integers.widen(&a[i * k..][..k], signed_left, row);
            }
            let mut output = vec![0i32; m * n];
            let zero = value(a_zero, signed_left) + if signed_left { 128 } else { 0 };
            let gemm = IntegerGemm {
                rows: m,
                words,
                columns: n,
                left: (left.as_ptr(), words + 1),
                input: Quantization { step: 1.0, zero },
                right: packed.as_ptr(),
                column_sums: sums.as_ptr(),
                column_offsets: offsets.as_ptr(),
                scales: null(),
                bias: null(),
                residual: (null(), 0),
                activation: Unary::IDENTITY,
                output: (output.as_mut_ptr().cast(), n as isize),
            };
            // SAFETY: every vector has the size that it is given with.
            unsafe { integers.gemm(&gemm) };
            assert_eq!(output, expected, "{integers:?}");
        }
    });
}

#[test]
fn quantising_follows_its_definition() {
    cases(|kernels, rng| {
        let floats = random(rng.usize(1..200), rng.u64(..));
        let fold = |pick: fn(f32, f32) -> f32| floats.iter().copied().fold(0.0, pick);
        assert_eq!(kernels.range(&floats), [fold(f32::min), fold(f32::max)]);
        let quantization = Quantization {
            step: 0.005,
            zero: rng.i32(0..256),
        };
        let byte = |x: &f32| ((x / 0.005).round_ties_even() + quantization.zero as f32) as u8;
        let (integers, bytes): (_, Vec<_>) =
            (kernels.integers(), floats.iter().map(byte).collect());
        let [mut actual, mut expected] =
            [1, 2].map(|fill| vec![fill; integers.words(bytes.len()) + 1]);
        integers.quantize(&floats, quantization, &mut actual);
        integers.widen(&bytes, false, &mut expected);
        assert_eq!(actual, expected);
    });
}
