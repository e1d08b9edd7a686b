//! Operators on two or more broadcast tensors: arithmetic, comparisons, logic and selection.

use coreloom_abi::{DType, Error, Result};
use coreloom_kernels::{Binary, Unary};

use super::args::{refuse_if, scalar, single};
use super::formula::{self, Formula};
use super::lanes::{Lane, with_lane};
use super::{Site, elementwise};
use crate::plan::{Operator, Planner, View};

/// A function of two tensors of the same type, whatever that is.
pub fn combine(planner: &mut Planner, function: Binary, left: &View, right: &View) -> Result<View> {
    fn formula<L: Lane>(function: Binary) -> Formula {
        match function {
            Binary::Add => Formula::binary(16, L::plus),
            Binary::Sub => Formula::binary(16, L::minus),
            Binary::Mul => Formula::binary(32, L::times),
            Binary::Div => Formula::checked(400, |a: L, b| Ok(a.over(divisor(b)?))),
            Binary::Min => Formula::binary(32, L::lesser),
            Binary::Max => Formula::binary(32, L::greater),
            Binary::PRelu => Formula::binary(
                64,
                |x: L, slope| if x < L::zero() { x.times(slope) } else { x },
            ),
        }
    }
    match left.dtype {
        DType::F32 => elementwise::binary(planner, function, left, right),
        dtype => {
            with_lane!(dtype, L => formula::<L>(function)).apply(planner, &[left, right], dtype)
        }
    }
}

fn divisor<L: Lane>(value: L) -> Result<L> {
    match L::DTYPE.is_float() || value.is_true() {
        true => Ok(value),
        false => Err(Error::invalid_input("an integer is divided by zero")),
    }
}

/// The type of a node's two inputs.
fn pair_type(site: &Site<'_>) -> Result<DType> {
    refuse_if!(site.node.inputs.len() != 2, "it does not have two inputs");
    site.common_type([0, 1])
}

fn of_pair(formula: Formula, output: DType) -> Result<Operator> {
    single(move |planner, inputs| formula.apply(planner, &[inputs.at(0)?, inputs.at(1)?], output))
}

pub fn binary(site: &mut Site<'_>, function: Binary) -> Result<Operator> {
    pair_type(site)?;
    variadic(site, function)
}

/// `Sum`, `Min` and `Max`.
pub fn variadic(site: &mut Site<'_>, function: Binary) -> Result<Operator> {
    site.common_type(0..site.node.inputs.len())?;
    single(move |planner, inputs| {
        let mut rest = inputs.iter().skip(1);
        rest.try_fold(inputs.at(0)?.clone(), |total, next| {
            combine(planner, function, &total, next)
        })
    })
}

pub fn mean(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(1, DType::F32)?;
    let sum = variadic(site, Binary::Add)?;
    single(move |planner, inputs| {
        let (sum, count) = (sum(planner, inputs)?, inputs.iter().count());
        let count = planner.constant(&[], &[count as f32])?;
        elementwise::binary(planner, Binary::Div, &sum[0], &count)
    })
}

pub fn pow(site: &mut Site<'_>) -> Result<Operator> {
    let (dtype, exponent_type) = (site.dtype(0)?, site.dtype(1)?);
    let constant = site
        .constant(1)
        .filter(|it| dtype == DType::F32 && it.len() == 1);
    let exponent = constant.and_then(|it| {
        it.to_f32s()
            .map(|x| x[0])
            .or(it.to_i64s().map(|x| x[0] as f32))
    });
    if let Some(exponent @ (0.5 | 1.0 | 2.0 | 3.0)) = exponent {
        return single(move |planner, inputs| {
            let mut x = inputs.at(0)?.clone();
            while x.rank() < inputs.at(1)?.rank() {
                x = x.insert_axis(0);
            }
            match exponent {
                0.5 => elementwise::unary(planner, Unary::Sqrt, &x),
                _ => (1..exponent as u8).try_fold(x.clone(), |power, _| {
                    elementwise::binary(planner, Binary::Mul, &power, &x)
                }),
            }
        });
    }
    let formula = match dtype {
        DType::F32 if exponent_type == dtype => Formula::binary(800, f32::powf),
        _ if dtype.is_float() || exponent_type.is_float() => Formula::binary(1600, f64::powf),
        _ => Formula::binary(400, integer_power),
    };
    of_pair(formula, dtype)
}

fn integer_power(base: i64, exponent: i64) -> i64 {
    // A negative power is a fraction, which rounds to 0, unless the base is 1 or -1.
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    let (mut power, mut square, mut bits) = (1i64, base, exponent.unsigned_abs());
    while bits > 0 {
        power = power.wrapping_mul(if bits & 1 == 1 { square } else { 1 });
        (square, bits) = (square.wrapping_mul(square), bits >> 1);
    }
    power
}

pub fn modulo(site: &mut Site<'_>) -> Result<Operator> {
    fn formula<L: Lane>(truncates: bool) -> Formula {
        Formula::checked(800, move |a: L, b: L| {
            let (rest, zero) = (a.remainder(divisor(b)?), L::zero());
            // Otherwise the result has the sign of the divisor, even if it is 0.
            Ok(match rest.is_true() {
                _ if truncates => rest,
                true if (rest < zero) != (b < zero) => rest.plus(b),
                true => rest,
                false => zero.times(b.greater(L::from_i64(-1)).lesser(L::from_i64(1))),
            })
        })
    }
    let (dtype, truncates) = (pair_type(site)?, site.node.flag_or("fmod", false)?);
    of_pair(with_lane!(dtype, L => formula::<L>(truncates)), dtype)
}

pub fn compare(site: &mut Site<'_>) -> Result<Operator> {
    fn formula<L: Lane>(op: &str) -> Formula {
        match op {
            "Equal" => Formula::binary(16, |a: L, b| L::from_bool(a == b)),
            "Less" | "Greater" => Formula::binary(16, |a: L, b| L::from_bool(a < b)),
            _ => Formula::binary(16, |a: L, b| L::from_bool(a <= b)),
        }
    }
    let formula = with_lane!(pair_type(site)?, L => formula::<L>(&site.node.op));
    let first = usize::from(site.node.op.starts_with("Greater"));
    single(move |planner, inputs| {
        formula.apply(
            planner,
            &[inputs.at(first)?, inputs.at(1 - first)?],
            DType::Bool,
        )
    })
}

/// The logical and the bitwise operators of two inputs.
pub fn bitwise(site: &mut Site<'_>) -> Result<Operator> {
    let (dtype, op) = (pair_type(site)?, site.node.op.as_str());
    refuse_if!(
        dtype.is_float() || op.starts_with("Bit") == (dtype == DType::Bool),
        "its inputs are {dtype}"
    );
    let formula = match op.trim_start_matches("Bitwise") {
        "And" => Formula::binary(16, |a: i64, b| a & b),
        "Or" => Formula::binary(16, |a: i64, b| a | b),
        "Xor" => Formula::binary(16, |a: i64, b| a ^ b),
        _ => {
            // A negative count is as good as one past the width.
            let count = |count: i64| (count as u64).min(64) as u32;
            match site.node.string_or("direction", "")? {
                "LEFT" => Formula::binary(64, move |a: i64, b| a.unbounded_shl(count(b))),
                "RIGHT" if dtype == DType::U64 => {
                    Formula::binary(64, move |a: u64, b| a.unbounded_shr(count(b as i64)))
                }
                "RIGHT" => Formula::binary(64, move |a: i64, b| a.unbounded_shr(count(b))),
                other => return Err(Error::new(format!("`direction` is {other:?}"))),
            }
        }
    };
    of_pair(formula, dtype)
}

/// `yes` where `condition` is not 0, and `no` elsewhere.
pub fn select(planner: &mut Planner, condition: &View, yes: &View, no: &View) -> Result<View> {
    let formula = with_lane!(yes.dtype, L => Formula::ternary(16, |c: L, a, b| if c.is_true() { a } else { b }));
    formula.apply(planner, &[condition, yes, no], yes.dtype)
}

pub fn r#where(site: &mut Site<'_>) -> Result<Operator> {
    refuse_if!(site.dtype(0)? != DType::Bool, "the condition is not bool");
    site.require_inputs(3)?;
    site.common_type([1, 2])?;
    single(|planner, inputs| select(planner, inputs.at(0)?, inputs.at(1)?, inputs.at(2)?))
}

/// `Clip` where it is no [activation](elementwise::activation).
pub fn clip(site: &mut Site<'_>) -> Result<Operator> {
    let dtype = site.common_type(0..3)?;
    refuse_if!(site.node.opset < 11, "input 0 is {dtype}, not float32");
    single(|planner, inputs| {
        let mut x = inputs.at(0)?.clone();
        for (position, function) in [(1, Binary::Max), (2, Binary::Min)] {
            if let Some(bound) = inputs.get(position) {
                x = combine(planner, function, &x, &scalar(bound)?)?;
            }
        }
        Ok(x)
    })
}

/// `Cast` and `CastLike`.
pub fn cast(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let to = match site.node.is("CastLike") {
        true => site.dtype(1)?,
        false => site
            .type_attribute("to")?
            .ok_or_else(|| Error::new("`to` is missing"))?,
    };
    single(move |planner, inputs| formula::cast(planner, inputs.at(0)?, to))
}
