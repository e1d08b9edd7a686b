//! Functions of one float, applied along slices.

use crate::vector::{Kernel, Vector, for_vectors};
use crate::{Kernels, math};

/// A function of one float. Any of them can be fused into a matrix product or a convolution.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unary {
    /// `x` kept between a floor and a ceiling, as in `Relu` and `Clip`.
    Clamp(f32, f32),
    /// The slope below zero.
    LeakyRelu(f32),
    /// `alpha * x + beta`, kept between 0 and 1.
    HardSigmoid(f32, f32),
    HardSwish,
    Sigmoid,
    /// `x * sigmoid(alpha * x)`.
    Swish(f32),
    Tanh,
    Gelu,
    GeluTanh,
    Erf,
    Exp,
    Log,
    Sqrt,
    /// `gamma * x`, with `alpha * (e^x - 1)` for `x` below zero.
    Elu {
        alpha: f32,
        gamma: f32,
    },
    Softplus,
    Mish,
    Sin,
    Cos,
    Floor,
    Ceil,
    /// To the nearest integer, ties to even.
    Round,
}

impl Unary {
    pub const IDENTITY: Self = Self::Clamp(f32::NEG_INFINITY, f32::INFINITY);
    pub const RELU: Self = Self::Clamp(0.0, f32::INFINITY);

    /// About what one element costs, in the operations of a matrix product that take as long.
    pub const fn flops(self) -> u64 {
        match self {
            Self::Clamp(..) | Self::LeakyRelu(_) | Self::Floor | Self::Ceil | Self::Round => 2,
            Self::HardSigmoid(..) | Self::HardSwish => 6,
            Self::Sqrt => 16,
            _ => 40,
        }
    }

    /// The bounds that a kernel applies in registers, and what is left for a second pass.
    pub(crate) fn split_clamp(self) -> ((f32, f32), Option<Self>) {
        match self {
            Self::Clamp(floor, ceiling) => ((floor, ceiling), None),
            other => ((f32::NEG_INFINITY, f32::INFINITY), Some(other)),
        }
    }
}

impl Kernels {
    pub fn unary(self, function: Unary, input: &[f32], output: &mut [f32]) {
        assert_eq!(input.len(), output.len());
        let map = Map::row(function, input.as_ptr(), output.as_mut_ptr(), input.len());
        // SAFETY: both slices have that length.
        unsafe { self.run(map) }
    }

    pub fn unary_in_place(self, function: Unary, values: &mut [f32]) {
        let start = values.as_mut_ptr();
        // SAFETY: the slice has that length.
        unsafe { self.run(Map::row(function, start, start, values.len())) }
    }
}

/// A [`Unary`] over `rows` runs of `len` floats that are `stride` apart. `input` may be `output`.
pub(crate) struct Map {
    pub function: Unary,
    pub input: *const f32,
    pub output: *mut f32,
    pub len: usize,
    pub rows: usize,
    pub stride: usize,
}

impl Map {
    pub fn row(function: Unary, input: *const f32, output: *mut f32, len: usize) -> Self {
        Self {
            function,
            input,
            output,
            len,
            rows: 1,
            stride: 0,
        }
    }
}

impl Kernel for Map {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // Each function gets a loop of its own, so that its constants stay in registers.
        macro_rules! each {
            (|$x:ident| $y:expr) => {
                for row in 0..self.rows {
                    // SAFETY: the caller's promise.
                    unsafe {
                        let from = self.input.add(row * self.stride);
                        let to = self.output.add(row * self.stride);
                        for_vectors!(V, self.len, |at, count| {
                            let $x = V::load_some(from.add(at), count);
                            $y.store_some(to.add(at), count)
                        });
                    }
                }
            };
        }
        match self.function {
            Unary::Clamp(low, high) => each!(|x| x.at_least(x.of(low)).at_most(x.of(high))),
            Unary::LeakyRelu(slope) => each!(|x| x.if_less(x.of(0.0), x.mul(x.of(slope)), x)),
            Unary::HardSigmoid(alpha, beta) => each!(|x| hard_sigmoid(x, alpha, beta)),
            Unary::HardSwish => each!(|x| x.mul(hard_sigmoid(x, 1.0 / 6.0, 0.5))),
            Unary::Sigmoid => each!(|x| math::sigmoid(x)),
            Unary::Swish(alpha) => each!(|x| x.mul(math::sigmoid(x.mul(x.of(alpha))))),
            Unary::Tanh => each!(|x| math::tanh(x)),
            Unary::Gelu => each!(|x| math::gelu(x)),
            Unary::GeluTanh => each!(|x| math::gelu_tanh(x)),
            Unary::Erf => each!(|x| math::erf(x)),
            Unary::Exp => each!(|x| math::exp(x)),
            Unary::Log => each!(|x| math::log(x)),
            Unary::Sqrt => each!(|x| x.sqrt()),
            Unary::Elu { alpha, gamma } => each!(|x| math::elu(x, alpha).mul(x.of(gamma))),
            Unary::Softplus => each!(|x| math::softplus(x)),
            Unary::Mish => each!(|x| math::mish(x)),
            Unary::Sin => each!(|x| math::sine::<V, false>(x)),
            Unary::Cos => each!(|x| math::sine::<V, true>(x)),
            Unary::Floor => each!(|x| x.if_less(x.round(), x.round().sub(x.of(1.0)), x.round())),
            Unary::Ceil => each!(|x| x.round().if_less(x, x.round().add(x.of(1.0)), x.round())),
            Unary::Round => each!(|x| x.round()),
        }
    }
}

#[inline(always)]
fn hard_sigmoid<V: Vector>(x: V, alpha: f32, beta: f32) -> V {
    let line = x.mul_add(x.of(alpha), x.of(beta));
    line.at_least(x.of(0.0)).at_most(x.of(1.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_close;

    /// By its Taylor series, which is exact enough in `f64` where the result is not yet 1.
    fn erf(x: f64) -> f64 {
        let x = x.clamp(-4.5, 4.5);
        let (mut term, mut sum) = (x, x);
        for n in 1..150 {
            term *= -x * x / n as f64;
            sum += term / (2 * n + 1) as f64;
        }
        sum * std::f64::consts::FRAC_2_SQRT_PI
    }

    fn reference(function: Unary, x: f64) -> f64 {
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        match function {
            Unary::Clamp(low, high) => x.clamp(low.into(), high.into()),
            Unary::LeakyRelu(slope) => x.max(0.0) + x.min(0.0) * slope as f64,
            Unary::HardSigmoid(a, b) => (x * a as f64 + b as f64).clamp(0.0, 1.0),
            Unary::HardSwish => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
            Unary::Sigmoid => sigmoid(x),
            Unary::Swish(alpha) => x * sigmoid(x * alpha as f64),
            Unary::Tanh => x.tanh(),
            Unary::Gelu => x * (1.0 + erf(x / 2f64.sqrt())) / 2.0,
            Unary::GeluTanh => {
                let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
                x * (1.0 + inner.tanh()) / 2.0
            }
            Unary::Erf => erf(x),
            Unary::Exp => x.exp(),
            Unary::Log => x.ln(),
            Unary::Sqrt => x.sqrt(),
            Unary::Elu { alpha, gamma } => {
                gamma as f64 * (x.max(0.0) + alpha as f64 * x.min(0.0).exp_m1())
            }
            Unary::Softplus => x.exp().ln_1p(),
            Unary::Mish => x * x.exp().ln_1p().tanh(),
            Unary::Sin => x.sin(),
            Unary::Cos => x.cos(),
            Unary::Floor => x.floor(),
            Unary::Ceil => x.ceil(),
            Unary::Round => x.round_ties_even(),
        }
    }

    const ALL: [Unary; 21] = {
        use Unary::*;
        [
            Clamp(-1.0, 2.0),
            LeakyRelu(0.1),
            HardSigmoid(0.2, 0.5),
            HardSwish,
            Sigmoid,
            Swish(1.702),
            Tanh,
            Gelu,
            GeluTanh,
            Erf,
            Exp,
            Log,
            Sqrt,
            Elu {
                alpha: 1.7,
                gamma: 1.1,
            },
            Softplus,
            Mish,
            Sin,
            Cos,
            Floor,
            Ceil,
            Round,
        ]
    };

    #[test]
    fn unary_functions_match_their_definitions() {
        let mut inputs: Vec<f32> = (-1500..=1500).map(|i| i as f32 / 173.0).collect();
        inputs.extend([-100.0, -87.5, -40.0, 1e-42, 1e-20, 30.0, 87.9, 88.7]);
        for (kernels, function) in Kernels::available().flat_map(|k| ALL.map(|f| (k, f))) {
            let mut outputs = vec![0.0; inputs.len()];
            kernels.unary(function, &inputs, &mut outputs);
            for (&x, &y) in inputs.iter().zip(&outputs) {
                let expected = reference(function, x.into());
                let close = (y as f64 - expected).abs() <= 5e-7 * expected.abs().max(1.0);
                assert!(
                    close || y as f64 == expected || y.is_nan() && expected.is_nan(),
                    "{kernels:?} {function:?}({x}) = {y}"
                );
            }
        }
    }

    #[test]
    fn sines_of_large_angles_are_accurate() {
        let angles: Vec<f32> = (0..400).map(|n| (-1.1f32).powi(n)).collect();
        for kernels in Kernels::available() {
            for function in [Unary::Sin, Unary::Cos] {
                let mut values = angles.clone();
                kernels.unary_in_place(function, &mut values);
                assert_close(
                    &values,
                    angles.iter().map(|&x| reference(function, x.into())),
                    5e-7,
                );
            }
        }
    }

    #[test]
    fn nan_stays_and_exp_reaches_its_limits() {
        for kernels in Kernels::available() {
            for function in ALL {
                let mut values = [f32::NAN];
                kernels.unary_in_place(function, &mut values);
                assert!(values[0].is_nan(), "{kernels:?} {function:?}");
            }
            let mut values = [f32::NEG_INFINITY, 0.0, 88.8, f32::INFINITY];
            kernels.unary_in_place(Unary::Exp, &mut values);
            assert_eq!(values, [0.0, 1.0, f32::INFINITY, f32::INFINITY]);
        }
    }
}
