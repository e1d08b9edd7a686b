//! Transcendental functions of vectors. The polynomials are minimax fits, highest power first.

use std::f32::consts::{FRAC_1_PI, FRAC_1_SQRT_2, LN_2, LOG2_E, SQRT_2};

use crate::vector::Vector;

#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = x.of(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, x.of(coefficient));
    }
    sum
}

/// Below this, `e^x` is subnormal or nearly so.
const SMALLEST: f32 = -87.0;

/// `2^x` from -0.5 to 0.5.
const EXP2: [f32; 6] = [
    0.0013407259,
    0.009671875,
    0.055503085,
    0.24022235,
    0.69314724,
    1.0,
];

/// A quicker [`exp_of_small`] for softmax, where `x` is at most 0. It is within 2e-7 of the truth,
/// but the relative error of a very small result is greater.
#[inline(always)]
pub fn exp_of_negative<V: Vector>(x: V) -> V {
    // Adding this rounds to an integer.
    let (rounder, bounded) = (x.of(12_582_912.0), x.at_least(x.of(SMALLEST)));
    let shifted = bounded.mul_add(x.of(LOG2_E), rounder);
    let rest = bounded.mul_add(x.of(LOG2_E), rounder.sub(shifted));
    let result = polynomial(rest, EXP2).times_power_of_two(shifted.sub(rounder));
    x.if_less(x.of(SMALLEST), x.of(0.0), result)
}

/// `e^x` for `x` up to 88. Results that would be subnormal are 0, since those are slow to use.
#[inline(always)]
pub fn exp_of_small<V: Vector>(x: V) -> V {
    // ln 2 in two parts, of which the first multiplies exactly.
    const PARTS: [f32; 2] = [355.0 / 512.0, -2.1219444e-4];
    const TAIL: [f32; 7] = [
        0.0013950488,
        0.008368888,
        0.041666206,
        0.16666518,
        0.5,
        1.0,
        1.0,
    ];
    let bounded = x.at_least(x.of(SMALLEST));
    let twos = bounded.mul(x.of(LOG2_E)).round();
    let rest = twos.mul_add(x.of(-PARTS[1]), twos.mul_add(x.of(-PARTS[0]), bounded));
    let result = polynomial(rest, TAIL).times_power_of_two(twos);
    x.if_less(x.of(SMALLEST), x.of(0.0), result)
}

#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    // Near the top, a factor of e^4 is taken out, so that only the last product can overflow.
    let (limit, x) = (x.of(88.0), x.at_most(x.of(90.0)));
    let reduced = limit.if_less(x, x.sub(x.of(4.0)), x);
    exp_of_small(reduced).mul(limit.if_less(x, x.of(54.59815), x.of(1.0)))
}

#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    let (zero, one) = (x.of(0.0), x.of(1.0));
    let small = exp_of_small(zero.sub(x.abs()));
    x.if_less(zero, small, one).div(one.add(small))
}

#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    const NEAR_ZERO: [f32; 6] = [
        -0.0057170447,
        0.020650586,
        -0.053743497,
        0.13331491,
        -0.33333284,
        1.0,
    ];
    let (size, one) = (x.abs(), x.of(1.0));
    let small = exp_of_small(size.mul(x.of(-2.0)));
    let far = with_sign_of(x, one.sub(small).div(one.add(small)));
    size.if_less(x.of(0.625), x.mul(polynomial(x.mul(x), NEAR_ZERO)), far)
}

/// `ln(1 + x)` for `x` from -0.5 to 1, by the series of `2 atanh(x / (2 + x))`.
#[inline(always)]
fn log_of_one_plus<V: Vector>(x: V) -> V {
    const SERIES: [f32; 7] = [
        2.0 / 13.0,
        2.0 / 11.0,
        2.0 / 9.0,
        2.0 / 7.0,
        2.0 / 5.0,
        2.0 / 3.0,
        2.0,
    ];
    let ratio = x.div(x.add(x.of(2.0)));
    ratio.mul(polynomial(ratio.mul(ratio), SERIES))
}

#[inline(always)]
pub fn log<V: Vector>(x: V) -> V {
    let (zero, least, infinity) = (x.of(0.0), x.of(f32::MIN_POSITIVE), x.of(f32::INFINITY));
    let normal = x.if_less(least, x.mul(x.of((1 << 23) as f32)), x);
    // Each lane is a power of two times a factor near 1. The compiler keeps these in registers.
    let (mut factors, mut twos) = ([0f32; 16], [0f32; 16]);
    // SAFETY: no vector has more than 16 lanes.
    let (factor, twos) = unsafe {
        normal.store(factors.as_mut_ptr());
        for (factor, twos) in factors.iter_mut().zip(&mut twos).take(V::LANES) {
            let power = factor.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
            (*factor, *twos) = (
                f32::from_bits(factor.to_bits().wrapping_sub((power << 23) as u32)),
                power as f32,
            );
        }
        (V::load(factors.as_ptr()), V::load(twos.as_ptr()))
    };
    let twos = twos.sub(x.if_less(least, x.of(23.0), zero));
    let finite = twos.mul_add(x.of(LN_2), log_of_one_plus(factor.sub(x.of(1.0))));
    let not_positive = x.if_less(zero, x.of(f32::NAN), x.sub(infinity));
    zero.if_less(x, x.if_less(infinity, finite, x), not_positive)
}

#[inline(always)]
pub fn elu<V: Vector>(x: V, alpha: f32) -> V {
    // This form of `e^x - 1` does not cancel near zero.
    let half = tanh(x.mul(x.of(0.5)));
    x.if_less(
        x.of(0.0),
        half.mul(x.of(2.0 * alpha)).div(x.of(1.0).sub(half)),
        x,
    )
}

#[inline(always)]
pub fn softplus<V: Vector>(x: V) -> V {
    let zero = x.of(0.0);
    x.at_least(zero)
        .add(log_of_one_plus(exp_of_small(zero.sub(x.abs()))))
}

/// `x * tanh(softplus(x))`, which is a ratio of polynomials in `e^x`.
#[inline(always)]
pub fn mish<V: Vector>(x: V) -> V {
    let (power, two) = (exp_of_small(x.at_most(x.of(20.0))), x.of(2.0));
    let top = power.mul(power.add(two));
    x.mul(top.div(top.add(two)))
}

/// The sine, or the cosine.
#[inline(always)]
pub fn sine<V: Vector, const COSINE: bool>(x: V) -> V {
    // Pi in three parts, of which the first two multiply exactly for angles up to the limit.
    const PARTS: [f32; 3] = [201.0 / 64.0, 2029.0 / 2_097_152.0, 1.509_958e-7];
    const LIMIT: f32 = 8192.0;
    const SERIES: [f32; 6] = [
        -1.0 / 39_916_800.0,
        1.0 / 362_880.0,
        -1.0 / 5040.0,
        1.0 / 120.0,
        -1.0 / 6.0,
        1.0,
    ];
    let shift = x.of(if COSINE { 0.5 } else { 0.0 });
    let half_turns = x.mul_add(x.of(FRAC_1_PI), shift).round();
    let mut rest = x;
    for part in PARTS {
        rest = half_turns.sub(shift).mul_add(x.of(-part), rest);
    }
    let turns = half_turns.mul(x.of(0.5));
    let sign = turns
        .sub(turns.round())
        .abs()
        .mul_add(x.of(-4.0), x.of(1.0));
    let result = rest.mul(sign).mul(polynomial(rest.mul(rest), SERIES));
    if x.of(LIMIT).if_less(x.abs(), x.of(1.0), x.of(0.0)).sum() == 0.0 {
        return result;
    }
    let mut lanes = [0f32; 16];
    // SAFETY: no vector has more than 16 lanes.
    let slow = unsafe {
        x.store(lanes.as_mut_ptr());
        for lane in &mut lanes[..V::LANES] {
            *lane = if COSINE { lane.cos() } else { lane.sin() };
        }
        V::load(lanes.as_ptr())
    };
    x.of(LIMIT).if_less(x.abs(), slow, result)
}

/// Past this, the normal distribution's tail is below 1e-9.
const TAIL_END: f32 = 6.0;

/// The chance that a standard normal variable exceeds `x`, from 0 to `TAIL_END`, within 2e-7.
#[inline(always)]
fn normal_tail<V: Vector>(x: V) -> V {
    const LOG2: [f32; 8] = [
        4.073918e-6,
        -1.4697536e-5,
        -0.0005520951,
        0.0075933333,
        -0.052841857,
        -0.4591066,
        -1.1511147,
        -1.0,
    ];
    let log = polynomial(x, LOG2);
    let twos = log.round();
    polynomial(log.sub(twos), EXP2).times_power_of_two(twos)
}

#[inline(always)]
pub fn erf<V: Vector>(x: V) -> V {
    const NEAR_ZERO: [f32; 5] = [
        0.0047199284,
        -0.026758155,
        0.11282838,
        -0.37612608,
        std::f32::consts::FRAC_2_SQRT_PI,
    ];
    let size = x.abs();
    let tail = normal_tail(size.mul(x.of(SQRT_2)).at_most(x.of(TAIL_END)));
    let far = with_sign_of(x, tail.mul_add(x.of(-2.0), x.of(1.0)));
    size.if_less(x.of(0.5), x.mul(polynomial(x.mul(x), NEAR_ZERO)), far)
}

#[inline(always)]
pub fn gelu<V: Vector>(x: V) -> V {
    let (zero, size) = (x.of(0.0), x.abs().at_most(x.of(TAIL_END)));
    zero.sub(size).mul_add(normal_tail(size), x.at_least(zero))
}

/// GELU in its approximation by `tanh`, which is a sigmoid of twice the argument.
#[inline(always)]
pub fn gelu_tanh<V: Vector>(x: V) -> V {
    const SLOPE: f32 = 1.595769;
    let inner = x.mul(x).mul_add(x.of(SLOPE * 0.044715), x.of(SLOPE));
    x.mul(sigmoid(x.mul(inner)))
}

#[inline(always)]
fn with_sign_of<V: Vector>(sign: V, size: V) -> V {
    let zero = sign.of(0.0);
    sign.if_less(zero, zero.sub(size), size)
}
