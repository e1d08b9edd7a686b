//! Follows the elements of small tensors, which is how models compute shapes.

use coreloom_abi::DType;

use super::expr::Expr;
use super::facts::{Call, Facts, Scalar};
use super::movement::{permutation, shape_part, slice};
use super::shapes::BROADCASTING;
use crate::Value;

/// The elements of a node's first output, of which `result` gives the type and shape.
pub(super) fn output(call: Call, result: &Facts) -> Option<Vec<Scalar>> {
    let (len, dtype) = (result.small_len()?, result.ty.dtype()?);
    let shape = result.fixed_shape()?;
    let elements = match call.op() {
        "Shape" => shape_part(call)?.iter().cloned().map(Scalar::Int).collect(),
        "Size" => vec![Scalar::Int(Expr::product(call.shape(0)?))],
        "Identity" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" => call.elements(0)?,
        "Cast" | "CastLike" => call.elements(0)?.iter().map(|it| cast(it, dtype)).collect(),
        "Neg" | "Not" | "Abs" | "Floor" | "Ceil" => {
            let apply = |x| unary(call.op(), x).unwrap_or(Scalar::Unknown);
            call.elements(0)?.into_iter().map(apply).collect()
        }
        "ConstantOfShape" => {
            let fill = Value::from_constant("", call.node.tensor("value").ok()??.clone());
            vec![Facts::of(&fill).elements?.first()?.clone(); len]
        }
        "ReduceProd" if len == 1 => {
            let multiply = |product, x| binary("Mul", &product, &x).unwrap_or(Scalar::Unknown);
            vec![call.elements(0)?.into_iter().reduce(multiply)?]
        }
        _ => {
            let element = |index: Vec<usize>| element(call, &index).unwrap_or(Scalar::Unknown);
            (0..len)
                .map(|flat| unflatten(flat, &shape))
                .map(element)
                .collect()
        }
    };
    let checked = |element| {
        if fits(&element, dtype) {
            element
        } else {
            Scalar::Unknown
        }
    };
    let elements: Vec<Scalar> = elements.into_iter().map(checked).collect();
    (elements.len() == len && elements.iter().any(|it| *it != Scalar::Unknown)).then_some(elements)
}

/// The output's element at `index`.
fn element(call: Call, index: &[usize]) -> Option<Scalar> {
    let operand = |position| broadcast_element(call.input(position)?, index);
    let mut source = index.to_vec();
    match call.op() {
        "Expand" => return operand(0),
        "Where" => return operand(if operand(0)?.int()? != 0 { 1 } else { 2 }),
        op if BROADCASTING.contains(&op) => {
            let mut rest = 1..call.node.inputs.len();
            return rest.try_fold(operand(0)?, |a, position| {
                binary(op, &a, &operand(position)?)
            });
        }
        "Range" => {
            let steps = Scalar::Int(Expr::of_size(index[0]));
            return binary(
                "Add",
                &call.scalar(0)?,
                &binary("Mul", &steps, &call.scalar(2)?)?,
            );
        }
        "Concat" => {
            let axis = call.axis(0)?;
            for position in 0..call.node.inputs.len() {
                match source[axis].checked_sub(call.dim(position, axis)?.size()?) {
                    Some(rest) => source[axis] = rest,
                    None => return at(call.input(position)?, &source),
                }
            }
            return None;
        }
        "Transpose" => {
            (permutation(call)?.iter().zip(index)).for_each(|(&axis, &i)| source[axis] = i)
        }
        "Slice" => {
            for (i, span) in source.iter_mut().zip(slice(call)?) {
                *i = (Expr::of_size(*i) * span.step + span.start).size()?;
            }
        }
        "Gather" => {
            let axis = call.axis(0)?;
            let picker = axis..axis + call.shape(1)?.len();
            let pick = at(call.input(1)?, &index[picker.clone()])?.int()?;
            let pick = super::facts::axis(pick, call.dim(0, axis)?.size()?)?;
            source.splice(picker, [pick]);
        }
        _ => return None,
    }
    at(call.input(0)?, &source)
}

fn unflatten(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (i, dim) in index.iter_mut().zip(shape).rev() {
        (*i, flat) = (flat % dim, flat / dim);
    }
    index
}

fn at(facts: &Facts, index: &[usize]) -> Option<Scalar> {
    let elements = facts.elements.as_ref()?;
    let step = |flat, (&i, dim): (&usize, usize)| (i < dim).then(|| flat * dim + i);
    let flat = index.iter().zip(facts.fixed_shape()?).try_fold(0, step)?;
    elements.get(flat).cloned()
}

fn broadcast_element(facts: &Facts, index: &[usize]) -> Option<Scalar> {
    let shape = facts.shape.as_ref()?;
    let own = index[index.len().checked_sub(shape.len())?..]
        .iter()
        .zip(shape);
    at(
        facts,
        &own.map(|(&i, dim)| if dim.is(1) { 0 } else { i })
            .collect::<Vec<_>>(),
    )
}

/// Whether a tensor of `dtype` would hold exactly this. Sizes are taken to fit 32 bits.
fn fits(element: &Scalar, dtype: DType) -> bool {
    match (element, dtype) {
        (Scalar::Int(_), DType::I64) | (Scalar::Float(_), DType::F32) => true,
        (Scalar::Int(expr), DType::I32) => expr.int().is_none_or(|int| i32::try_from(int).is_ok()),
        (Scalar::Int(expr), DType::Bool) => expr.is(0) || expr.is(1),
        _ => false,
    }
}

fn cast(element: &Scalar, to: DType) -> Scalar {
    let result = match (element, to) {
        (Scalar::Int(_), DType::Bool) => {
            binary("Equal", element, &Scalar::Int(0.into())).and_then(|it| unary("Not", it))
        }
        (Scalar::Int(expr), DType::F32) => expr.int().map(|int| Scalar::Float(int as f32)),
        (Scalar::Float(x), DType::I64 | DType::I32) => {
            (x.abs() < 1e18).then(|| Scalar::Int((*x as i64).into()))
        }
        _ => Some(element.clone()),
    };
    result.unwrap_or(Scalar::Unknown)
}

fn unary(op: &str, x: Scalar) -> Option<Scalar> {
    Some(match (op, x) {
        ("Neg", Scalar::Int(x)) => Scalar::Int(Expr::default().checked_sub(&x)?),
        ("Not", Scalar::Int(x)) => Scalar::Int(i64::from(x.int()? == 0).into()),
        ("Abs", Scalar::Int(x)) if x.at_least(0) => Scalar::Int(x),
        ("Floor", Scalar::Float(x)) => Scalar::Float(x.floor()),
        ("Ceil", Scalar::Float(x)) => Scalar::Float(x.ceil()),
        _ => return None,
    })
}

fn binary(op: &str, a: &Scalar, b: &Scalar) -> Option<Scalar> {
    match (a, b) {
        (Scalar::Int(a), Scalar::Int(b)) => integers(op, a, b).map(Scalar::Int),
        (Scalar::Float(a), Scalar::Float(b)) => Some(Scalar::Float(match op {
            "Add" => a + b,
            "Sub" => a - b,
            "Mul" => a * b,
            "Div" => a / b,
            _ => return None,
        })),
        _ => None,
    }
}

fn integers(op: &str, a: &Expr, b: &Expr) -> Option<Expr> {
    let less = |a: &Expr, b: &Expr| match b.checked_sub(a)?.at_least(1) {
        true => Some(true),
        false => a.checked_sub(b)?.at_least(0).then_some(false),
    };
    let truth = |holds: bool| Some(i64::from(holds).into());
    let are_sizes = a.at_least(0) && b.at_least(0);
    match op {
        "Add" | "Sum" => a.checked_add(b),
        "Sub" => a.checked_sub(b),
        "Mul" => a.checked_mul(b),
        "Div" if are_sizes => Some(a.clone().floor_div(b.clone())),
        "Div" => Some(a.int()?.checked_div(b.int()?)?.into()),
        "Mod" if are_sizes => Some(a.int()?.checked_rem(b.int()?)?.into()),
        "Min" if are_sizes => Some(a.clone().least(b.clone())),
        "Max" if a.at_least(0) || b.at_least(0) => Some(a.clone().greatest(b.clone())),
        "Equal" if a == b => truth(true),
        "Equal" if less(a, b) == Some(true) || less(b, a) == Some(true) => truth(false),
        "Less" => truth(less(a, b)?),
        "Greater" => truth(less(b, a)?),
        "LessOrEqual" => truth(!less(b, a)?),
        "GreaterOrEqual" => truth(!less(a, b)?),
        "And" => truth(a.int()? != 0 && b.int()? != 0),
        "Or" => truth(a.int()? != 0 || b.int()? != 0),
        _ => None,
    }
}
