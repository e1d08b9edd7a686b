//! Operators that apply a function to each element of one tensor.

use coreloom_abi::{DType, Error, Result};
use coreloom_graph::Node;
use coreloom_kernels::Binary;

use super::args::{refuse_if, single};
use super::formula::Formula;
use super::lanes::{Lane, with_lane};
use super::{Site, arithmetic, elementwise};
use crate::plan::Operator;

/// `None` if the node is no such operator.
pub fn build(site: &mut Site<'_>) -> Result<Option<Operator>> {
    if let Some(function) = elementwise::activation(site.graph, site.node) {
        return single(move |planner, inputs| elementwise::unary(planner, function, inputs.at(0)?))
            .map(Some);
    }
    let node = site.node;
    let (formula, output) = match node.op.as_str() {
        "Clip" => return arithmetic::clip(site).map(Some),
        "Elu" | "Gelu" | "HardSigmoid" | "HardSwish" | "LeakyRelu" | "Mish" | "Selu"
        | "Softplus" | "Swish" | "Erf" => {
            site.require_all(1, DType::F32)?;
            return Err(invalid_attribute());
        }
        "Abs" | "Neg" | "Sign" | "Relu" => {
            let dtype = site.dtype(0)?;
            (with_lane!(dtype, L => of_any_number::<L>(&node.op)), dtype)
        }
        "Not" | "BitwiseNot" => {
            let dtype = site.dtype(0)?;
            refuse_if!(dtype.is_float(), "input 0 is {dtype}");
            let bits = if dtype == DType::Bool { 1 } else { -1 };
            (Formula::unary(16, move |x: i64| x ^ bits), dtype)
        }
        "IsNaN" | "IsInf" => (
            with_lane!(site.dtype(0)?, L => classify::<L>(node)?),
            DType::Bool,
        ),
        "Reciprocal" if site.dtype(0)? == DType::F32 => {
            (Formula::unary(40, f32::recip), DType::F32)
        }
        _ => {
            let Some(formula) = of_floats(node)? else {
                return Ok(None);
            };
            let dtype = site.dtype(0)?;
            refuse_if!(!dtype.is_float(), "input 0 is {dtype}");
            (formula, dtype)
        }
    };
    single(move |planner, inputs| formula.apply(planner, &[inputs.at(0)?], output)).map(Some)
}

/// `SwiGLU` and `GeGLU`: an activation of the first input, times the second.
pub fn gated(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(2, DType::F32)?;
    let mut gate = site.node.clone();
    gate.op = if gate.is("SwiGLU") { "Swish" } else { "Gelu" }.into();
    let function = elementwise::activation(site.graph, &gate).ok_or_else(invalid_attribute)?;
    single(move |planner, inputs| {
        let gate = elementwise::unary(planner, function, inputs.at(0)?)?;
        elementwise::binary(planner, Binary::Mul, &gate, inputs.at(1)?)
    })
}

fn invalid_attribute() -> Error {
    Error::new("an attribute is not valid")
}

fn of_any_number<L: Lane>(op: &str) -> Formula {
    let zero = L::zero();
    match op {
        "Abs" => Formula::unary(16, L::magnitude),
        "Neg" => Formula::unary(16, |x: L| x.times(L::from_i64(-1))),
        "Relu" => Formula::unary(16, move |x: L| x.greater(zero)),
        _ => Formula::unary(64, move |x: L| match x.is_nan() {
            true => x,
            false => L::from_bool(x > zero).minus(L::from_bool(x < zero)),
        }),
    }
}

fn classify<L: Lane>(node: &Node) -> Result<Formula> {
    refuse_if!(!L::DTYPE.is_float(), "input 0 is not a float");
    if node.is("IsNaN") {
        return Ok(Formula::unary(8, |x: L| L::from_bool(x.is_nan())));
    }
    let (negative, positive) = (
        node.flag_or("detect_negative", true)?,
        node.flag_or("detect_positive", true)?,
    );
    Ok(Formula::unary(16, move |x: L| {
        L::from_bool(negative && x == L::LEAST || positive && x == L::GREATEST)
    }))
}

/// The functions that have no vector kernel, or none for this type. They are computed in `f64`.
fn of_floats(node: &Node) -> Result<Option<Formula>> {
    let float = |name, default| node.float_or(name, default).map(f64::from);
    let function: Box<dyn Fn(f64) -> f64 + Send + Sync> = match node.op.as_str() {
        "Acos" => Box::new(f64::acos),
        "Acosh" => Box::new(f64::acosh),
        "Asin" => Box::new(f64::asin),
        "Asinh" => Box::new(f64::asinh),
        "Atan" => Box::new(f64::atan),
        "Atanh" => Box::new(f64::atanh),
        "Ceil" => Box::new(f64::ceil),
        "Cos" => Box::new(f64::cos),
        "Cosh" => Box::new(f64::cosh),
        "Exp" => Box::new(f64::exp),
        "Expm1" => Box::new(f64::exp_m1),
        "Floor" => Box::new(f64::floor),
        "Log" => Box::new(f64::ln),
        "Log1p" => Box::new(f64::ln_1p),
        "Reciprocal" => Box::new(f64::recip),
        "Round" => Box::new(f64::round_ties_even),
        "Sigmoid" => Box::new(|x| 1.0 / (1.0 + (-x).exp())),
        "Sin" => Box::new(f64::sin),
        "Sinh" => Box::new(f64::sinh),
        "Softsign" => Box::new(|x| x / (1.0 + x.abs())),
        "Sqrt" => Box::new(f64::sqrt),
        "Tan" => Box::new(f64::tan),
        "Tanh" => Box::new(f64::tanh),
        "Celu" => {
            let alpha = float("alpha", 1.0)?;
            Box::new(move |x| {
                if x < 0.0 {
                    alpha * (x / alpha).exp_m1()
                } else {
                    x
                }
            })
        }
        "ThresholdedRelu" => {
            let alpha = float("alpha", 1.0)?;
            Box::new(move |x| if x > alpha { x } else { 0.0 })
        }
        "Shrink" => {
            let (bias, limit) = (float("bias", 0.0)?, float("lambd", 0.5)?);
            Box::new(move |x| match x {
                _ if x < -limit => x + bias,
                _ if x > limit => x - bias,
                _ => 0.0,
            })
        }
        _ => return Ok(None),
    };
    Ok(Some(Formula::unary(800, function)))
}
