//! Operators that rten has. Some it reads otherwise than ONNX means, and some of their forms it
//! would turn down only once a request runs.

use coreloom_abi::{DType, Result};

use super::emit::Val;
use super::site::Site;
use super::{refuse_if, types};

pub fn lower<'e>(site: &mut Site<'e>) -> Result<Vec<Val<'e>>> {
    let node = site.original;
    let has = |position| node.input(position).is_some();
    let wants_from = |position| node.outputs.iter().skip(position).any(Option::is_some);
    let is_float = site.dtype(0).is_some_and(DType::is_float);
    match node.qualified_op().as_str() {
        "Dropout" => return dropout(site),
        "Softmax" | "LogSoftmax" if node.opset < 13 => return old_softmax(site),
        "Div" if is_float && !site.has_several(1) => return divide_exactly(site),
        "Pad" => check_pad(site)?,
        "ConstantOfShape" => {
            node.tensor("value")?.map(types::in_range).transpose()?;
        }
        "QuantizeLinear" | "DequantizeLinear" => {
            refuse_if(site.rank(1) > Some(1), "quantisation in blocks")?;
            site.set("axis", node.int_or("axis", 1)?);
        }
        "DFT" if node.opset < 20 => site.set("axis", node.int_or("axis", 1)?),
        "GridSample" => refuse_if(site.rank(0).is_some_and(|it| it != 4), "a grid in 3-D")?,
        "Attention" => refuse_if(wants_from(3), "the output `qk_matmul_output`")?,
        "LayerNormalization" => refuse_if(wants_from(1), "a mean or a deviation as output")?,
        "LpNormalization" => refuse_if(node.int_or("p", 2)? > 2, "`p` over 2")?,
        "BitCast" => {
            let exact = |dtype| matches!(dtype, Some(DType::F32 | DType::I32));
            let both = exact(site.dtype(0)) && exact(site.output_dtype());
            refuse_if(!both, "a type other than float32 and int32")?;
        }
        "com.microsoft.MatMulNBits" => {
            refuse_if(has(3) || has(4) || has(5), "an input after `scales`")?;
        }
        _ => {}
    }
    site.keep()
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

/// rten multiplies by the reciprocal of a lone divisor, so that 41 / 41 would be under 1. It
/// really divides by a pair.
fn divide_exactly<'e>(site: &Site<'e>) -> Result<Vec<Val<'e>>> {
    let (dividend, divisor) = (site.input(0)?, site.input(1)?);
    if site.has_several(0) {
        return Ok(vec![
            dividend / divisor.zip("Expand", dividend.map("Shape")),
        ]);
    }
    let [dividend, divisor] = [dividend, divisor].map(|it| it.zip("Unsqueeze", [-1]));
    Ok(vec![(dividend / divisor.zip("Expand", [2])).gather(-1, 0)])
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
