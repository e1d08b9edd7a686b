//! The element types that rten lacks.
//!
//! | In the model | In rten | So |
//! |---|---|---|
//! | float16 | float32 | only a `Cast` rounds |
//! | bool | int32 | a `Cast` compares with zero |
//! | int64 | int32 | constants and inputs are checked, and arithmetic is guarded |
//! | int8, uint8 | the same, for few operators | the others get wider copies |

use coreloom_abi::{DType, Result};
use coreloom_graph::{Constant, Graph, Node, Type};

use super::emit::Val;
use super::site::Site;
use super::{operator, refuse, refuse_if};
use crate::tensors::{narrow, too_wide};

/// Ends the name of a node whose failure means that an int64 overflowed.
pub const OVERFLOW: &str = " overflowed";

/// Under 2^31 by more than float32's rounding.
const LARGEST_GUARDED: f32 = 2.147e9;

/// Operators that take any of rten's types for their first input.
const ANY_TYPE: &str = "Cast CastLike ConvInteger DequantizeLinear Flatten Gather Identity If Loop \
    MatMulInteger RandomNormalLike RandomUniformLike Reshape Scan Shape Size Squeeze Transpose \
    Unsqueeze";

/// Operators that take int32 as well as float32.
const INTEGER: &str = "\
    Abs Add And ArgMax ArgMin BitCast BlackmanWindow CenterCropPad Clip Compress Concat \
    ConstantOfShape CumSum Div Equal Expand EyeLike GatherElements GatherND Greater \
    GreaterOrEqual HammingWindow HannWindow Less LessOrEqual Max Min Mod Mul Neg NonZero Not \
    OneHot Or Pad Pow Range ReduceL1 ReduceMax ReduceMin ReduceProd ReduceSum ReduceSumSquare \
    ReverseSequence Scatter ScatterElements ScatterND Sign Slice SpaceToDepth Split Sub Sum Tile \
    TopK Trilu Where Xor";

/// Operators that take only float32, and merely select among their input's elements.
const SELECTING: &str = "DepthToSpace MaxPool Relu";

fn listed(list: &str, node: &Node) -> bool {
    list.split(' ').any(|op| node.is(op))
}

/// Refuses a type that rten would hold with fewer bits than it has, or not at all.
pub fn check(ty: Type) -> Result<()> {
    use DType::{Bool, F16, F32, I8, I32, I64, U8};
    match ty {
        Type::Unknown | Type::Tensor(F32 | F16 | I32 | I64 | I8 | U8 | Bool) => Ok(()),
        Type::Sequence(element) => check(Type::from_onnx(element)),
        other => refuse(format!("{other} is not supported")),
    }
}

/// Refuses a constant that holds an int64 which rten would alter.
pub fn check_range(constant: &Constant) -> Result<()> {
    if constant.dtype() == Some(DType::I64) {
        let mut elements = constant.to_i64s().into_iter().flatten();
        if let Some(wide) = elements.find(|&wide| narrow(wide).is_none()) {
            return refuse(too_wide(wide));
        }
    }
    Ok(())
}

/// For each value, whether it only ever bounds a range. There a huge int64 means "no bound", and
/// so does the int32 that it saturates to.
pub fn bounds(graph: &Graph) -> Vec<bool> {
    let mut only_bounds = vec![true; graph.values.len()];
    (graph.outputs.iter()).for_each(|id| only_bounds[id.0] = false);
    for node in graph.nodes.iter().rev() {
        let passes_on = node.writes().all(|id| only_bounds[id.0]);
        let stays_int64 = node
            .writes()
            .all(|id| graph[id].dtype() == Some(DType::I64));
        for (position, id) in node.inputs.iter().enumerate() {
            let is_bound = match (node.op.as_str(), position) {
                ("Slice", 1 | 2) | ("Loop", 0) | ("NonMaxSuppression" | "Clip", 2) => true,
                ("Concat", _) | ("Cast" | "Identity" | "Reshape" | "Squeeze" | "Unsqueeze", 0) => {
                    passes_on && stays_int64
                }
                _ => false,
            };
            id.inspect(|id| only_bounds[id.0] &= is_bound);
        }
        for body in node.subgraphs() {
            let inner = bounds(body);
            for (outer, own) in node.captures.iter().zip(&body.captures) {
                only_bounds[outer.0] &= inner[own.0];
            }
        }
    }
    only_bounds
}

/// Lowers a node, whatever its types.
pub fn lower<'e>(site: &mut Site<'e>) -> Result<Vec<Val<'e>>> {
    let node = site.original;
    if node.is("Cast") || node.is("CastLike") {
        return Ok(vec![cast(site)?]);
    }
    let data = usize::from(node.is("Where"));
    let is_special = node.op.contains("Sequence") && !node.is("ReverseSequence")
        || node.op.starts_with("QLinear")
        || !node.domain.is_empty();
    let dtype = site.dtype(data).filter(|dtype| !dtype.is_float());
    let Some(dtype) = dtype.filter(|_| !is_special && !listed(ANY_TYPE, node)) else {
        return operator(site);
    };
    match (dtype.size(), listed(INTEGER, node)) {
        (1, true) if dtype != DType::Bool => widened(site, dtype, DType::I32),
        (1, false) if listed(SELECTING, node) => widened(site, dtype, DType::F32),
        (_, false) if node.version().is_some() => {
            refuse(format!("the operator is not implemented for {dtype}"))
        }
        _ => {
            if dtype == DType::I64 {
                guard_arithmetic(site)?;
            }
            operator(site)
        }
    }
}

/// Computes in `wide` what the model computes in `narrow`. Casting back wraps, as ONNX does.
fn widened<'e>(site: &mut Site<'e>, narrow: DType, wide: DType) -> Result<Vec<Val<'e>>> {
    for position in 0..site.inputs.len() {
        if site.dtype(position) == Some(narrow) {
            site.inputs[position] = Some(site.input(position)?.cast(wide));
        }
    }
    let mut outputs = operator(site)?;
    for (output, id) in outputs.iter_mut().zip(&site.node.outputs) {
        if id.is_some_and(|id| site.graph[id].dtype() == Some(narrow)) {
            *output = output.cast(narrow);
        }
    }
    Ok(outputs)
}

/// Has int64 arithmetic done in float32 first, so that the run fails if a result would wrap.
fn guard_arithmetic(site: &mut Site) -> Result<()> {
    let reduces = site.node.string_or("reduction", "none")?;
    let operands: Vec<usize> = match site.node.op.as_str() {
        "Add" | "Sub" | "Mul" | "Pow" | "Sum" => (0..site.inputs.len()).collect(),
        "CumSum" | "ReduceSum" | "ReduceProd" | "ReduceL1" | "ReduceSumSquare" => vec![0],
        "ScatterElements" | "ScatterND" if matches!(reduces, "add" | "mul") => vec![0, 2],
        _ => return Ok(()),
    };
    let (first, exact) = (site.input(0)?, site.inputs.clone());
    for position in operands {
        site.inputs[position] = Some(site.input(position)?.cast(DType::F32));
    }
    let rough = site.keep()?;
    site.inputs = exact;
    if let Some(&rough) = rough.first() {
        site.inputs[0] = Some(first + zero_unless_huge(site, rough));
    }
    Ok(())
}

/// An integer 0. rten has no assertion, so a huge element becomes an index out of range.
fn zero_unless_huge<'e>(site: &Site<'e>, floats: Val<'e>) -> Val<'e> {
    let huge = floats.map("Abs").zip("Greater", LARGEST_GUARDED);
    let count = huge.node("ReduceSum").attr("keepdims", 0).output();
    let mut check = site.emitter().val([0]).node("Gather").input(count);
    check.node.name.push_str(OVERFLOW);
    check.output()
}

fn cast<'e>(site: &Site<'e>) -> Result<Val<'e>> {
    let (x, from) = (site.input(0)?, site.dtype(0));
    let Some(to) = site.output_dtype() else {
        return refuse("the type that it casts to is unknown");
    };
    refuse_if(from.is_none() && to == DType::I64, "an unknown input type")?;
    Ok(match to {
        _ if from == Some(to) => x,
        DType::Bool => x.cast(DType::F32).zip("Equal", 0.0).map("Not"),
        DType::F16 => round_to_half(x.cast(DType::F32)),
        DType::I64 if from.is_some_and(DType::is_float) => x.cast(to) + zero_unless_huge(site, x),
        _ => x.cast(to),
    })
}

/// The nearest float16, as a float32.
fn round_to_half(x: Val) -> Val {
    // Veltkamp's splitting drops the last 13 bits. Floats near 0.75 are 2^-24 apart, as
    // subnormal halves are.
    let scaled = x * 8193.0;
    let (normal, subnormal) = (scaled - (scaled - x), (x + 0.75) - 0.75);
    let size = x.map("Abs");
    let finite = size.zip("Less", 2f32.powi(-14)).select(subnormal, normal);
    size.zip("Less", 65520.0).select(finite, x * f32::INFINITY)
}
