//! The shapes of operators that only move elements about.

use super::expr::Expr;
use super::facts::{Call, Scalar, Shape, axes, axes_or_all, axis, broadcast, unknown_shape};

pub(super) fn output(call: Call) -> Option<Shape> {
    let shape = match call.op() {
        "Reshape" => return reshape(call),
        _ => call.shape(0)?,
    };
    match call.op() {
        "Shape" => Some(vec![Expr::of_size(shape_part(call)?.len())]),
        "Flatten" => {
            let at = call.attr("axis", 1)?;
            let at = if at < 0 {
                axis(at, shape.len())?
            } else {
                at.try_into().ok()?
            };
            let (outer, inner) = shape.split_at_checked(at)?;
            Some(vec![Expr::product(outer), Expr::product(inner)])
        }
        "Transpose" => Some(
            permutation(call)?
                .iter()
                .map(|&axis| shape[axis].clone())
                .collect(),
        ),
        "Squeeze" => squeeze(call, shape),
        "Unsqueeze" => unsqueeze(call, shape),
        "Concat" => concat(call),
        "Slice" => Some(slice(call).map_or_else(
            || unknown_shape(shape.len()),
            |spans| spans.into_iter().map(|span| span.len).collect(),
        )),
        "Pad" => Some(pads(call).map_or_else(
            || unknown_shape(shape.len()),
            |pads| {
                (shape.iter().zip(pads))
                    .map(|(dim, [before, after])| dim.clone() + before + after)
                    .collect()
            },
        )),
        "Expand" => broadcast(&[shape, &call.sizes(1)?]),
        "Tile" => {
            let repeats = call
                .sizes(1)
                .filter(|repeats| repeats.len() == shape.len())?;
            Some(
                (shape.iter().zip(repeats))
                    .map(|(dim, times)| dim.clone() * times)
                    .collect(),
            )
        }
        "Gather" => {
            let axis = call.axis(0)?;
            Some([&shape[..axis], call.shape(1)?, &shape[axis + 1..]].concat())
        }
        "GatherElements" => call.shape(1).map(Shape::from),
        "GatherND" => {
            let (depth, outer) = call.shape(1)?.split_last()?;
            let consumed = (depth.clone() + call.attr("batch_dims", 0)?).size()?;
            Some([outer, shape.get(consumed..)?].concat())
        }
        "Compress" if call.node.attributes.contains_key("axis") => {
            let mut shape = Shape::from(shape);
            shape[call.axis(0)?] = Expr::unknown();
            Some(shape)
        }
        "Compress" => Some(unknown_shape(1)),
        "OneHot" => {
            let depth = call
                .scalar(1)
                .map_or_else(Expr::unknown, |depth| depth.to_size());
            let (before, after) = shape.split_at(axis(call.attr("axis", -1)?, shape.len() + 1)?);
            Some([before, &[depth], after].concat())
        }
        "DepthToSpace" | "SpaceToDepth" => rearrange_blocks(call, shape),
        _ => None,
    }
}

/// The dimensions that a `Shape` node reports.
pub(super) fn shape_part<'a>(call: Call<'a>) -> Option<&'a [Expr]> {
    let shape = call.shape(0)?;
    let rank = shape.len() as i64;
    let clamp = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
    let range = clamp(call.attr("start", 0)?)..clamp(call.attr("end", rank)?);
    Some(shape.get(range).unwrap_or_default())
}

pub(super) fn permutation(call: Call) -> Option<Vec<usize>> {
    let rank = call.shape(0)?.len();
    match call.attr_ints("perm") {
        Some(perm) => axes(perm, rank).filter(|perm| perm.len() == rank),
        None => Some((0..rank).rev().collect()),
    }
}

fn reshape(call: Call) -> Option<Shape> {
    let targets = call.elements(1)?;
    let zero_copies = call.attr("allowzero", 0)? == 0;
    let size = |(axis, target): (usize, &Scalar)| match target.int() {
        Some(0) if zero_copies => call.dim(0, axis).unwrap_or_else(Expr::unknown),
        _ => target.to_size(),
    };
    let mut shape: Shape = targets.iter().enumerate().map(size).collect();
    if let Some(open) = targets.iter().position(|target| target.int() == Some(-1))
        && let Some(input) = call.shape(0)
    {
        // Equal factors cancel first, since only single terms can be divided by.
        let mut factors: Vec<&Expr> = input.iter().collect();
        let mut divisors = Vec::new();
        for dim in shape[..open].iter().chain(&shape[open + 1..]) {
            match factors
                .iter()
                .position(|&factor| factor == dim && !dim.is(0))
            {
                Some(position) => drop(factors.remove(position)),
                None => divisors.push(dim),
            }
        }
        shape[open] = Expr::product(factors).floor_div(Expr::product(divisors));
    }
    Some(shape)
}

fn squeeze(call: Call, shape: &[Expr]) -> Option<Shape> {
    let list = call.list("axes", 1)?;
    let axes = axes(&list, shape.len())?;
    let mut kept = Vec::new();
    for (axis, dim) in shape.iter().enumerate() {
        let goes = match list.is_empty() {
            // Engines disagree on a list that is there but empty.
            true if call.has(1) || call.attr_ints("axes").is_some() => return None,
            true => dim.int()? == 1,
            false => axes.contains(&axis),
        };
        kept.extend((!goes).then(|| dim.clone()));
    }
    Some(kept)
}

fn unsqueeze(call: Call, shape: &[Expr]) -> Option<Shape> {
    let list = call
        .list("axes", 1)
        .filter(|list| list.len() <= crate::limits::MAX_RANK)?;
    let mut axes = axes(&list, shape.len() + list.len())?;
    axes.sort_unstable();
    let mut shape = Shape::from(shape);
    axes.into_iter()
        .for_each(|axis| shape.insert(axis, 1.into()));
    Some(shape)
}

fn concat(call: Call) -> Option<Shape> {
    let along = call.axis(0)?;
    let mut shape = Shape::from(call.shape(0)?);
    for position in 1..call.node.inputs.len() {
        let Some(other) = call.shape(position) else {
            shape[along] = Expr::unknown();
            continue;
        };
        if other.len() != shape.len() {
            return None;
        }
        for (axis, (dim, other)) in shape.iter_mut().zip(other).enumerate() {
            match (dim.int(), other.int()) {
                _ if axis == along => *dim = dim.clone() + other.clone(),
                (Some(a), Some(b)) if a != b => return None,
                (None, Some(_)) => *dim = other.clone(),
                _ => {}
            }
        }
    }
    Some(shape)
}

pub(super) fn split(call: Call) -> Option<Vec<Shape>> {
    let (shape, axis) = (call.shape(0)?, call.axis(0)?);
    let count = call.node.outputs.len();
    let sizes = if call.has(1) {
        call.sizes(1).unwrap_or_else(|| unknown_shape(count))
    } else if let Some(sizes) = call.attr_ints("split") {
        sizes.iter().map(|&size| size.into()).collect()
    } else {
        let others = count.checked_sub(1)?;
        let part = shape[axis].exact_div(&Expr::of_size(count));
        let part = part.unwrap_or_else(|| shape[axis].clone().ceil_div(count as i64));
        let last = shape[axis].clone() - part.clone() * others as i64;
        [vec![part; others], vec![last]].concat()
    };
    let part = |size| [&shape[..axis], &[size], &shape[axis + 1..]].concat();
    (sizes.len() == count).then(|| sizes.into_iter().map(part).collect())
}

/// What a `Slice` takes of one axis.
pub(super) struct Span {
    pub start: Expr,
    pub step: i64,
    pub len: Expr,
}

pub(super) fn slice(call: Call) -> Option<Vec<Span>> {
    let shape = call.shape(0)?;
    let bounds = |name, position| match call.attr_ints(name) {
        Some(ints) => Some(ints.iter().map(|&int| Scalar::Int(int.into())).collect()),
        None => call.elements(position),
    };
    let (starts, ends) = (bounds("starts", 1)?, bounds("ends", 2)?);
    let axes = axes_or_all(&call.list("axes", 3)?, shape.len())?;
    let steps = if call.has(4) {
        call.ints(4)?
    } else {
        vec![1; starts.len()]
    };
    let whole = |dim: &Expr| Span {
        start: 0.into(),
        step: 1,
        len: dim.clone(),
    };
    let mut spans: Vec<Span> = shape.iter().map(whole).collect();
    for (entry, start) in starts.iter().enumerate() {
        let (axis, end, step) = (*axes.get(entry)?, ends.get(entry)?, *steps.get(entry)?);
        let found = match step {
            1.. => forwards(&shape[axis], start, end, step),
            _ => backwards(&shape[axis], start, end, step),
        };
        let (start, len) = found.unwrap_or_else(|| (Expr::unknown(), Expr::unknown()));
        spans[axis] = Span { start, step, len };
    }
    Some(spans)
}

/// Exporters write "to the end" as some huge number.
const ENDLESS: i64 = i32::MAX as i64;

fn forwards(dim: &Expr, start: &Scalar, end: &Scalar, step: i64) -> Option<(Expr, Expr)> {
    let clamp = |at: &Expr| match (at.int(), dim.int()) {
        (Some(ENDLESS..), None) => Some(dim.clone()),
        (Some(..0), _) => Some(dim.checked_add(at)?.greatest(0.into())),
        _ => at.at_least(0).then(|| at.clone().least(dim.clone())),
    };
    let (start, end) = (clamp(start.expr()?)?, clamp(end.expr()?)?);
    let span = match start.is(0) {
        true => end,
        false => end.checked_sub(&start)?.greatest(0.into()),
    };
    Some((start, span.ceil_div(step)))
}

fn backwards(dim: &Expr, start: &Scalar, end: &Scalar, step: i64) -> Option<(Expr, Expr)> {
    let (start, end, stride) = (start.int()?, end.int()?, step.checked_neg()?);
    let Some(dim) = dim.int().filter(|&dim| dim > 0) else {
        let is_whole = start == -1 && end <= -ENDLESS;
        return is_whole.then(|| (dim.clone() - 1, dim.clone().ceil_div(stride)));
    };
    // ONNX Runtime reads a huge end as "to the start", where the standard takes nothing.
    if end >= ENDLESS || start < -dim {
        return None;
    }
    let clamp = |at: i64| (if at < 0 { at + dim } else { at }).clamp(-1, dim - 1);
    let span = Expr::from((clamp(start) - clamp(end)).max(0));
    Some((clamp(start).into(), span.ceil_div(stride)))
}

/// What a `Pad` adds before and after each axis.
pub(super) fn pads(call: Call) -> Option<Vec<[Expr; 2]>> {
    let rank = call.shape(0)?.len();
    let amounts: Vec<Expr> = match call.attr_ints("pads") {
        Some(ints) => ints.iter().map(|&int| int.into()).collect(),
        None => (call.elements(1)?.iter())
            .map(|it| it.expr().cloned())
            .collect::<Option<_>>()?,
    };
    let axes =
        axes_or_all(&call.list("axes", 3)?, rank).filter(|it| 2 * it.len() == amounts.len())?;
    let mut pads = vec![[Expr::default(), Expr::default()]; rank];
    for (entry, &axis) in axes.iter().enumerate() {
        pads[axis] = [amounts[entry].clone(), amounts[entry + axes.len()].clone()];
    }
    Some(pads)
}

fn rearrange_blocks(call: Call, shape: &[Expr]) -> Option<Shape> {
    let [batch, channels, height, width] = <&[Expr; 4]>::try_from(shape).ok()?.clone();
    let side = call.node.int("blocksize").ok()??;
    let area = Expr::from(side) * side;
    Some(match call.op() {
        "DepthToSpace" => vec![batch, channels.floor_div(area), height * side, width * side],
        _ => vec![
            batch,
            channels * area,
            height.floor_div(side.into()),
            width.floor_div(side.into()),
        ],
    })
}
