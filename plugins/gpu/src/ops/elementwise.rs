//! The operators that are one formula.

use coreloom_abi::DType::{Bool, F32, I32, I64};
use coreloom_abi::{DType, Result, Tensor};
use coreloom_cpu::shared::{View, unary_function};
use coreloom_graph::{Graph, Node, ValueId};

use super::formula::{Formula, reshape};
use super::{Operator, not_for, not_implemented, single};

pub fn build(graph: &Graph, node: &Node) -> Result<Operator> {
    let dtype = |id: Option<ValueId>| id.and_then(|id| graph[id].dtype());
    let types = dtype(node.input(0)).zip(dtype(node.output(0)));
    let (input, output) = types.ok_or_else(not_implemented)?;
    if let Some(function) = unary_function(graph, node) {
        return of_first(Formula::of(function)?, output);
    }
    let formula = match (node.op.as_str(), input) {
        ("Cast" | "CastLike", _) => return cast(input, output),
        ("Clip", F32) => return clip(),
        ("Sum" | "Mean" | "Max" | "Min", _) => return variadic(node, input),
        ("Pow", F32) if dtype(node.input(1)) != Some(F32) => return Err(not_for("such exponents")),
        (op, _) => Formula::new(expression(op, input)?),
    };
    single(move |planner, inputs| formula.apply(planner, &inputs.all(), output))
}

/// An `int64` is held in 32 bits, so only what cannot overflow is done with one.
fn expression(op: &str, dtype: DType) -> Result<&'static str> {
    let (expression, types): (_, &[DType]) = match op {
        "Add" => ("a + b", &[F32, I32]),
        "Sub" => ("a - b", &[F32, I32]),
        "Mul" => ("a * b", &[F32, I32]),
        "Neg" => ("-a", &[F32, I32]),
        "Abs" => ("abs(a)", &[F32, I32]),
        "Div" => ("quotient(a, b)", &[F32]),
        "Reciprocal" => ("1.0 / a", &[F32]),
        "Pow" => ("power(a, b)", &[F32]),
        "PRelu" => ("select(a, a * b, a < 0.0)", &[F32]),
        "Softsign" => ("a / (1.0 + abs(a))", &[F32]),
        "IsNaN" => ("i32(is_nan(a))", &[F32]),
        "Max" if dtype == F32 => ("greatest(a, b)", &[F32]),
        "Min" if dtype == F32 => ("-greatest(-a, -b)", &[F32]),
        "Max" => ("max(a, b)", &[I32, I64]),
        "Min" => ("min(a, b)", &[I32, I64]),
        "Equal" => ("i32(a == b)", &[F32, I32, I64, Bool]),
        "Less" => ("i32(a < b)", &[F32, I32, I64]),
        "LessOrEqual" => ("i32(a <= b)", &[F32, I32, I64]),
        "Greater" => ("i32(a > b)", &[F32, I32, I64]),
        "GreaterOrEqual" => ("i32(a >= b)", &[F32, I32, I64]),
        "And" => ("a & b", &[Bool]),
        "Or" => ("a | b", &[Bool]),
        "Xor" => ("a ^ b", &[Bool]),
        "Not" => ("1 - a", &[Bool]),
        "Where" => ("select(c, b, a != 0)", &[Bool]),
        _ => return Err(not_implemented()),
    };
    types
        .contains(&dtype)
        .then_some(expression)
        .ok_or_else(|| not_for(dtype))
}

fn of_first(formula: Formula, output: DType) -> Result<Operator> {
    single(move |planner, inputs| formula.apply(planner, &[inputs.at(0)?], output))
}

fn cast(from: DType, to: DType) -> Result<Operator> {
    let expression = match (from, to) {
        (F32, F32) | (Bool, Bool) | (I32 | I64 | Bool, I32 | I64) => {
            return single(move |_, inputs| {
                Ok(View {
                    dtype: to,
                    ..inputs.at(0)?.clone()
                })
            });
        }
        (F32, Bool) => "i32(magnitude_bits(a) != 0u)",
        (F32, I32) => "i32(a)",
        (_, Bool) => "i32(a != 0)",
        (_, F32) => "f32(a)",
        _ => return Err(not_for(format!("{from} to {to}"))),
    };
    of_first(Formula::new(expression), to)
}

/// With bounds that are not constant.
fn clip() -> Result<Operator> {
    single(|planner, inputs| {
        let mut bound = |position, absent: f32| match inputs.get(position) {
            Some(bound) => reshape(planner, bound, &[]),
            None => planner.known(&Tensor::scalar(absent)),
        };
        let (least, most) = (bound(1, f32::NEG_INFINITY)?, bound(2, f32::INFINITY)?);
        Formula::new("bounded(a, b, c)").apply(planner, &[inputs.at(0)?, &least, &most], F32)
    })
}

fn variadic(node: &Node, dtype: DType) -> Result<Operator> {
    let is_mean = node.is("Mean");
    let pair = Formula::new(match node.op.as_str() {
        "Sum" | "Mean" if dtype == F32 => "a + b",
        op => expression(op, dtype)?,
    });
    single(move |planner, inputs| {
        let (all, mut total) = (inputs.all(), inputs.at(0)?.clone());
        for next in &all[1..] {
            total = pair.apply(planner, &[&total, next], dtype)?;
        }
        let divide = Formula::with("a / p.alpha", [all.len() as f32, 0.0]);
        if is_mean {
            divide.apply(planner, &[&total], dtype)
        } else {
            Ok(total)
        }
    })
}

pub fn batch_norm(_: &Graph, node: &Node) -> Result<Operator> {
    let epsilon = node.float_or("epsilon", 1e-5)?;
    let formula = Formula::with("(a - d) * b * inverseSqrt(e + p.alpha) + c", [epsilon, 0.0]);
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        let mut views = vec![input.clone()];
        for position in 1..5 {
            views.push(super::epilogue::per_channel(
                planner,
                inputs.at(position)?,
                &input.shape,
            )?);
        }
        formula.apply(planner, &Vec::from_iter(&views), F32)
    })
}
