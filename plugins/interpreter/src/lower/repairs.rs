//! Operators that rten has. Some it reads otherwise than ONNX means, and some of their forms it
//! would turn down only once a request runs.

use coreloom_abi::{DType, Result};
use coreloom_graph::Value;

use super::emit::Val;
use super::site::Site;
use super::{formulas, refuse_if, types};

pub fn lower<'e>(site: &mut Site<'e>) -> Result<Vec<Val<'e>>> {
    check(site)?;
    let node = site.original;
    let is_float = site.dtype(0).is_some_and(DType::is_float);
    match node.qualified_op().as_str() {
        "Dropout" => dropout(site),
        "Softmax" | "LogSoftmax" if node.opset < 13 => old_softmax(site),
        "Div" if is_float && !site.has_several(1) => divide(site),
        "Gemm" if node.opset >= 29 && site.rank(0) != Some(2) => gemm_of_any_rank(site),
        "MatMul" if site.rank(1) == Some(1) => times_vector(site),
        "Pad" if node.opset >= 11 && node.string_or("mode", "constant")? == "constant" => {
            pad_then_crop(site)
        }
        // Over no elements, rten gives int32's extremes.
        "ReduceMax" | "ReduceMin" if site.dtype(0) == Some(DType::Bool) => {
            Ok(site.keep()?.iter().map(|it| it.zip("Greater", 0)).collect())
        }
        _ => adjust(site).and_then(|()| site.keep()),
    }
}

/// Refuses what rten would load, and then fail on or get wrong.
fn check(site: &Site) -> Result<()> {
    let node = site.original;
    let has = |position| node.input(position).is_some();
    let outputs = site.node.outputs.len();
    match node.qualified_op().as_str() {
        "Pad" => check_pad(site),
        "ConstantOfShape" => node.tensor("value")?.map_or(Ok(()), types::check_range),
        "QuantizeLinear" | "DequantizeLinear" => refuse_if(site.rank(1) > Some(1), "`block_size`"),
        "Attention" => {
            refuse_if(outputs > 3, "the output `qk_matmul_output`")?;
            refuse_if(has(3) && has(6), "a mask together with `nonpad_kv_seqlen`")
        }
        "LayerNormalization" => refuse_if(outputs > 1, "a mean or a deviation as output"),
        "LpNormalization" => refuse_if(node.int_or("p", 2)? > 2, "`p` over 2"),
        "BitCast" => {
            let exact = |dtype| matches!(dtype, Some(DType::F32 | DType::I32));
            let both = exact(site.dtype(0)) && exact(site.output_dtype());
            refuse_if(!both, "a type other than float32 and int32")
        }
        "com.microsoft.MatMulNBits" => refuse_if(site.inputs.len() > 3, "an input after `scales`"),
        _ => Ok(()),
    }
}

/// States defaults that rten has otherwise, and gives inputs the types and ranks that it expects.
fn adjust(site: &mut Site) -> Result<()> {
    let node = site.original;
    match node.qualified_op().as_str() {
        "Pow" if site.dtype(0).is_some_and(DType::is_float) => {
            site.alter(1, |it| it.cast(DType::F32))
        }
        "OneHot" => (0..2).for_each(|position| site.alter(position, |it| it.cast(DType::I32))),
        "Squeeze" | "Unsqueeze" if site.rank(1) == Some(0) => {
            site.alter(1, |axis| axis.zip("Unsqueeze", [0]));
        }
        "Slice" if node.opset >= 10 && node.input(3).is_none() => {
            site.inputs.resize(site.inputs.len().max(4), None);
            site.inputs[3] = Some(site.input(1)?.map("Size").range());
        }
        "Slice" if node.opset < 10 && node.ints("axes")?.is_none() => {
            let count = node.ints("starts")?.map_or(0, <[i64]>::len);
            site.set("axes", Vec::from_iter(0..count as i64));
        }
        // Over no axes, rten returns its input.
        "ReduceL2" if node.flag_or("noop_with_empty_axes", false)? => {
            site.alter(0, |it| it.map("Abs"))
        }
        "MatMulInteger" => {
            for position in [2, 3] {
                if site.facts(position).and_then(Value::fixed_shape) == Some(vec![1]) {
                    site.alter(position, Val::scalar);
                }
            }
        }
        "QuantizeLinear" => {
            site.set("axis", node.int_or("axis", 1)?);
            divide_by_scale(site)?;
        }
        "DFT" if node.opset < 20 => site.set("axis", node.int_or("axis", 1)?),
        _ => {}
    }
    Ok(())
}

fn dropout<'e>(site: &Site<'e>) -> Result<Vec<Val<'e>>> {
    let training = site.constant(2).and_then(|flag| flag.to_i64s());
    let is_off = site.optional(2).is_none() || training.is_some_and(|flag| flag == [0]);
    refuse_if(!is_off, "training mode")?;
    let (x, emitter) = (site.input(0)?, site.emitter());
    let one = match site.node.opset {
        ..10 => emitter.val(1.0),
        _ => emitter.val(1),
    };
    Ok(vec![x, one.zip("Expand", x.map("Shape"))])
}

/// Before opset 13, all axes from `axis` on count as one.
fn old_softmax<'e>(site: &Site<'e>) -> Result<Vec<Val<'e>>> {
    let (x, axis) = (site.input(0)?, site.node.int_or("axis", 1)?);
    let rows = x.node("Flatten").attr("axis", axis).output();
    Ok(vec![rows.map(&site.node.op).shaped_like(x)])
}

fn divide<'e>(site: &Site<'e>) -> Result<Vec<Val<'e>>> {
    let (dividend, divisor) = (site.input(0)?, site.input(1)?);
    Ok(vec![match site.has_several(0) {
        true => dividend.divide_all(divisor),
        false => dividend.divide(divisor),
    }])
}

/// From opset 29 the first operand may have any rank.
fn gemm_of_any_rank<'e>(site: &mut Site<'e>) -> Result<Vec<Val<'e>>> {
    let (product, beta) = (
        formulas::fused_matmul(site)?,
        site.node.float_or("beta", 1.0)?,
    );
    let bias = site.optional(2).filter(|_| beta != 0.0);
    Ok(vec![bias.map_or(product, |bias| product + bias * beta)])
}

/// rten drops the wrong axis from the product of a batch and a vector.
fn times_vector<'e>(site: &Site<'e>) -> Result<Vec<Val<'e>>> {
    let column = site.input(1)?.zip("Unsqueeze", [1]);
    Ok(vec![
        site.input(0)?.zip("MatMul", column).zip("Squeeze", [-1]),
    ])
}

/// rten would also multiply by the reciprocal of the scale, and so round some halves wrongly.
fn divide_by_scale(site: &mut Site) -> Result<()> {
    let mut scale = site.input(1)?;
    if site.rank(1) != Some(0) {
        let rank = site.known_rank(0)?.max(1) as i64;
        let later = rank - 1 - site.node.int_or("axis", 1)?.rem_euclid(rank);
        scale = scale.zip("Reshape", [vec![-1], vec![1; later as usize]].concat());
    }
    let ones = site
        .emitter()
        .val(1.0)
        .zip("Expand", site.input(1)?.map("Shape"));
    site.inputs[0] = Some(site.input(0)?.divide_all(scale));
    site.inputs[1] = Some(ones);
    Ok(())
}

/// Grows first and crops after, since rten crops first and cannot crop more than there is.
fn pad_then_crop<'e>(site: &mut Site<'e>) -> Result<Vec<Val<'e>>> {
    let pads = site.input(1)?;
    site.inputs[1] = Some(pads.zip("Max", 0));
    site.inputs[0] = site.keep()?.first().copied();
    site.inputs[1] = Some(pads.zip("Min", 0));
    site.keep()
}

fn check_pad(site: &Site) -> Result<()> {
    refuse_if(site.optional(3).is_some(), "the input `axes`")?;
    if site.node.string_or("mode", "constant")? == "constant" || site.rank(0) <= Some(2) {
        return Ok(());
    }
    let listed = site.node.ints("pads")?.map(<[i64]>::to_vec);
    let pads = listed.or_else(|| site.constant(1)?.to_i64s());
    let pads = pads.unwrap_or_default();
    let rank = (pads.len() / 2).max(1);
    let early = |(position, &pad): (usize, &i64)| pad != 0 && position % rank + 2 < rank;
    let found = pads.iter().enumerate().any(early);
    refuse_if(found, "copying edges on any but the last two axes")
}
