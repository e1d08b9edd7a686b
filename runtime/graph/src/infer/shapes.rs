//! The shapes of the standard operators' outputs: the dispatch, and the rules for arithmetic.

use std::collections::BTreeMap;

use super::expr::Expr;
use super::facts::{Call, Scalar, Shape, axes_or_all, axis, broadcast, unknown_shape};
use super::{movement, windows};

/// Operators that work on each element of their first input by itself.
#[rustfmt::skip]
pub(super) const UNARY: &[&str] = &[
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitCast", "BitwiseNot", "Cast",
    "CastLike", "Ceil", "Celu", "Clip", "Cos", "Cosh", "DequantizeLinear", "Elu", "Erf", "Exp",
    "Expm1", "Floor", "Gelu", "HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu",
    "Log", "Log1p", "Mish", "Neg", "Not", "QuantizeLinear", "Reciprocal", "Relu", "Round", "Selu",
    "Shrink", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Swish", "Tan",
    "Tanh", "ThresholdedRelu",
];

/// Operators that work element by element on inputs broadcast together.
#[rustfmt::skip]
pub(super) const BROADCASTING: &[&str] = &[
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater",
    "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "PRelu",
    "Pow", "Sub", "Sum", "Where", "Xor",
];

/// Other operators whose first output is shaped like their first input.
#[rustfmt::skip]
const SAME_SHAPE: &[&str] = &[
    "BatchNormalization", "Bernoulli", "CumProd", "CumSum", "EyeLike", "GroupNormalization",
    "Hardmax", "InstanceNormalization", "LRN", "LogCumSumExp", "LogSoftmax", "LpNormalization",
    "MeanVarianceNormalization", "RMSNormalization", "RandomNormalLike", "RandomUniformLike",
    "ReverseSequence", "RotaryEmbedding", "Scatter", "ScatterElements", "ScatterND", "Softmax",
    "TensorScatter", "Trilu",
];

/// The shapes of the first outputs, as many as are known.
pub(super) fn outputs(call: Call) -> Option<Vec<Shape>> {
    let same = || call.shape(0).map(Shape::from);
    Some(match call.op() {
        "Dropout" => vec![same()?; 2],
        "MaxPool" => vec![windows::pool(call)?; 2],
        "DynamicQuantizeLinear" => vec![same()?, Vec::new(), Vec::new()],
        "LayerNormalization" => {
            let mut statistics = same()?;
            statistics[call.axis(-1)?..].fill(1.into());
            vec![same()?, statistics.clone(), statistics]
        }
        "TopK" => {
            let mut shape = same()?;
            shape[call.axis(-1)?] = match call.has(1) {
                true => call.scalar(1)?.to_size(),
                false => call.attr("k", -1)?.into(),
            };
            vec![shape; 2]
        }
        "SoftmaxCrossEntropyLoss" => vec![loss(call)?, same()?],
        "Split" => movement::split(call)?,
        "LSTM" | "GRU" | "RNN" => recurrent(call)?,
        _ => vec![output(call)?],
    })
}

/// Likewise for ONNX Runtime's own operators. Devices need at least the ranks of what follows.
pub(super) fn contributed(call: Call) -> Option<Vec<Shape>> {
    let same = || call.shape(0).map(Shape::from);
    let op = call.node.qualified_op();
    Some(vec![match op.strip_prefix("com.microsoft.") {
        None if op == "SimplifiedLayerNormalization" => same()?,
        Some("Gelu" | "BiasGelu" | "FastGelu" | "QuickGelu" | "RotaryEmbedding") => same()?,
        Some("QLinearSigmoid" | "QLinearLeakyRelu" | "QLinearSoftmax") => same()?,
        Some("SkipLayerNormalization" | "SkipSimplifiedLayerNormalization") => same()?,
        Some("MatMulNBits" | "QLinearAveragePool" | "QLinearGlobalAveragePool") => {
            unknown_shape(same()?.len())
        }
        Some("QLinearAdd" | "QLinearMul") => broadcast(&[call.shape(0)?, call.shape(3)?])?,
        Some("FusedMatMul" | "DynamicQuantizeMatMul" | "MatMulIntegerToFloat") => {
            let ranks = [same()?.len(), call.shape(1)?.len()];
            (!ranks.contains(&1)).then(|| unknown_shape(ranks[0].max(ranks[1])))?
        }
        Some("QGemm") => unknown_shape(2),
        Some("Attention" | "EmbedLayerNormalization") => unknown_shape(3),
        Some("MultiHeadAttention" | "GroupQueryAttention") => unknown_shape(3),
        Some("DynamicQuantizeLSTM") => unknown_shape(4),
        _ => return None,
    }])
}

fn output(call: Call) -> Option<Shape> {
    let op = call.op();
    match op {
        _ if UNARY.contains(&op) || SAME_SHAPE.contains(&op) => call.shape(0).map(Shape::from),
        _ if BROADCASTING.contains(&op) => broadcast(&call.shapes()?),
        _ if op.starts_with("Reduce") => reduce(call),
        "ArgMax" | "ArgMin" => reduced(call, &[call.axis(0)?]),
        "MatMul" | "MatMulInteger" => matmul(call.shape(0)?, call.shape(1)?),
        "QLinearMatMul" => matmul(call.shape(0)?, call.shape(3)?),
        "Gemm" => gemm(call),
        "Einsum" => einsum(call),
        "Attention" => attention(call),
        "Det" => Some(call.shape(0)?.split_last_chunk::<2>()?.0.into()),
        "NegativeLogLikelihoodLoss" => loss(call),
        "Size" | "SequenceLength" | "OptionalHasElement" => Some(Vec::new()),
        "ConstantOfShape" => call.sizes(0),
        "RandomNormal" | "RandomUniform" => Some(
            call.attr_ints("shape")?
                .iter()
                .map(|&it| it.into())
                .collect(),
        ),
        "Range" => Some(vec![range_len(call).unwrap_or_else(Expr::unknown)]),
        "BlackmanWindow" | "HammingWindow" | "HannWindow" => Some(vec![call.scalar(0)?.to_size()]),
        "NonZero" => {
            let rank = Some(call.shape(0)?.len()).filter(|&rank| rank > 0)?;
            Some(vec![Expr::of_size(rank), Expr::unknown()])
        }
        "NonMaxSuppression" => Some(vec![Expr::unknown(), 3.into()]),
        _ => movement::output(call).or_else(|| windows::output(call)),
    }
}

fn reduce(call: Call) -> Option<Shape> {
    let shape = call.shape(0)?;
    match call.list("axes", 1) {
        Some(list) if list.is_empty() && call.attr("noop_with_empty_axes", 0)? != 0 => {
            Some(shape.into())
        }
        Some(list) => reduced(call, &axes_or_all(&list, shape.len())?),
        None => (call.attr("keepdims", 1)? != 0).then(|| unknown_shape(shape.len())),
    }
}

fn reduced(call: Call, axes: &[usize]) -> Option<Shape> {
    let keep = call.attr("keepdims", 1)? != 0;
    let dim = |(axis, dim): (usize, &Expr)| match axes.contains(&axis) {
        true => keep.then(|| 1.into()),
        false => Some(dim.clone()),
    };
    Some(call.shape(0)?.iter().enumerate().filter_map(dim).collect())
}

fn matmul(a: &[Expr], b: &[Expr]) -> Option<Shape> {
    let (a_batch, a_matrix) = a.split_at(a.len().saturating_sub(2));
    let (b_batch, b_matrix) = b.split_at(b.len().saturating_sub(2));
    let mut shape = broadcast(&[a_batch, b_batch])?;
    shape.extend_from_slice(a_matrix.split_last()?.1);
    shape.extend_from_slice(b_matrix.split_first()?.1);
    Some(shape)
}

/// From opset 29, A may have any rank, and is a stack of rows.
fn gemm(call: Call) -> Option<Shape> {
    let mut shape = Shape::from(call.shape(0)?);
    let rank = shape.len();
    if call.attr("transA", 0)? != 0 && rank >= 2 {
        shape.swap(rank - 2, rank - 1);
    }
    *shape.last_mut()? = call.dim(1, usize::from(call.attr("transB", 0)? == 0))?;
    Some(shape)
}

fn einsum(call: Call) -> Option<Shape> {
    let equation = call
        .attr_str("equation", "")?
        .replace(' ', "")
        .replace("...", ".");
    let (operands, result) = equation.split_once("->").unzip();
    let operands = operands.unwrap_or(&equation);
    let mut sizes = BTreeMap::<u8, Expr>::new();
    let mut ellipsis = Shape::new();
    for (position, labels) in operands.split(',').enumerate() {
        let shape = call.shape(position)?;
        let (head, tail) = labels.split_once('.').unwrap_or((labels, ""));
        let (first, rest) = shape.split_at_checked(head.len())?;
        let (middle, last) = rest.split_at(rest.len().checked_sub(tail.len())?);
        ellipsis = broadcast(&[&ellipsis, middle])?;
        for (label, dim) in head
            .bytes()
            .chain(tail.bytes())
            .zip(first.iter().chain(last))
        {
            let size = sizes.remove(&label).unwrap_or(1.into());
            sizes.insert(label, size.broadcast(dim.clone()));
        }
    }
    let used_once = |label: &u8| operands.bytes().filter(|it| it == label).count() == 1;
    let implicit = || {
        b".".iter()
            .copied()
            .chain(sizes.keys().copied().filter(used_once))
            .collect()
    };
    let labels: Vec<u8> = result.map_or_else(implicit, Vec::from);
    if labels.len() > crate::limits::MAX_RANK {
        return None;
    }
    let dims = labels.iter().map(|label| match label {
        b'.' => Some(ellipsis.clone()),
        _ => Some(vec![sizes.get(label)?.clone()]),
    });
    Some(dims.collect::<Option<Vec<_>>>()?.concat())
}

fn attention(call: Call) -> Option<Shape> {
    let mut shape = Shape::from(call.shape(0)?);
    *shape.last_mut()? = match call.shape(2)? {
        [_, _, _, head] => head.clone(),
        [_, _, hidden] => {
            let head = hidden.exact_div(&call.attr("kv_num_heads", 0)?.into())?;
            head * call.node.int("q_num_heads").ok()??
        }
        _ => return None,
    };
    Some(shape)
}

fn recurrent(call: Call) -> Option<Vec<Shape>> {
    let (first, second) = (call.dim(0, 0)?, call.dim(0, 1)?);
    let hidden = call
        .dim(2, 2)
        .or_else(|| Some(call.node.int("hidden_size").ok()??.into()))?;
    let directions = Expr::from(1 + i64::from(call.attr_str("direction", "")? == "bidirectional"));
    let (all, last) = match call.attr("layout", 0)? {
        0 => (
            vec![first, directions.clone(), second.clone(), hidden.clone()],
            vec![directions, second, hidden],
        ),
        _ => (
            vec![first.clone(), second, directions.clone(), hidden.clone()],
            vec![first, directions, hidden],
        ),
    };
    Some(vec![all, last.clone(), last])
}

fn loss(call: Call) -> Option<Shape> {
    match call.attr_str("reduction", "mean")? {
        "none" => call.shape(1).map(Shape::from),
        _ => Some(Vec::new()),
    }
}

fn range_len(call: Call) -> Option<Expr> {
    let (span, step) = match [call.scalar(0)?, call.scalar(1)?, call.scalar(2)?] {
        [Scalar::Int(start), Scalar::Int(limit), Scalar::Int(step)] => {
            (limit.checked_sub(&start)?, step.int()?)
        }
        // Engines round differently, except where all is whole and small.
        [
            Scalar::Float(start),
            Scalar::Float(limit),
            Scalar::Float(step),
        ] => {
            let whole = |x: f32| (x.fract() == 0.0 && x.abs() < 1e6).then_some(x as i64);
            ((whole(limit)? - whole(start)?).into(), whole(step)?)
        }
        _ => return None,
    };
    let span = span.checked_mul(&step.signum().into())?.greatest(0.into());
    Some(span.ceil_div(step.checked_abs()?))
}

/// The axes over which a softmax or a normalisation gathers values, if the node is one.
pub(super) fn normalised_axes(call: Call) -> Option<std::ops::Range<usize>> {
    let rank = call.shape(0)?.len();
    let only = |axis: usize| axis..axis + 1;
    Some(match call.op() {
        "Softmax" | "LogSoftmax" | "Hardmax" if call.node.opset < 13 => call.axis(1)?..rank,
        "Softmax" | "LogSoftmax" | "Hardmax" | "LpNormalization" | "TopK" => only(call.axis(-1)?),
        "LayerNormalization" | "RMSNormalization" => call.axis(-1)?..rank,
        "CumSum" | "CumProd" => only(axis(call.scalar(1)?.int()?, rank)?),
        "Trilu" => rank.checked_sub(2)?..rank,
        _ => return None,
    })
}
