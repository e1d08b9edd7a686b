//! Operators on quantised tensors that rten lacks. They are computed in float32, whose integers
//! are exact up to 2^24.

use coreloom_abi::{DType, Result};

use super::emit::Val;
use super::formulas::Formula;
use super::site::Site;
use super::{refuse, refuse_if, windows};

pub fn find(op: &str) -> Option<Formula> {
    Some(match op {
        "QLinearConv" => convolution,
        "QLinearMatMul" => matmul,
        "com.microsoft.QLinearAdd" | "com.microsoft.QLinearMul" => binary,
        "com.microsoft.QLinearSigmoid" | "com.microsoft.QLinearLeakyRelu" => unary,
        "com.microsoft.QLinearGlobalAveragePool" | "com.microsoft.QLinearAveragePool" => unary,
        "com.microsoft.QLinearConcat" => concat,
        "com.microsoft.QGemm" => gemm,
        "com.microsoft.DynamicQuantizeMatMul" => dynamic_matmul,
        "com.microsoft.MatMulIntegerToFloat" => matmul_to_float,
        _ => return None,
    })
}

/// Integers less their zero point.
fn centred<'e>(integers: Val<'e>, zero: Option<Val<'e>>) -> Val<'e> {
    let floats = integers.cast(DType::F32);
    zero.map_or(floats, |zero| floats - zero.cast(DType::F32))
}

/// The input at `position` less its zero point, which is two inputs later.
fn operand<'e>(site: &Site<'e>, position: usize) -> Result<Val<'e>> {
    Ok(centred(site.input(position)?, site.optional(position + 2)))
}

/// The real numbers of the input at `position`, which its scale and its zero point follow.
fn real<'e>(site: &Site<'e>, position: usize) -> Result<Val<'e>> {
    Ok(operand(site, position)? * site.input(position + 1)?)
}

/// Rounds numbers that are in units of the output's scale, and adds the zero point at `zero`.
fn quantise<'e>(site: &Site<'e>, units: Val<'e>, zero: usize) -> Result<Val<'e>> {
    let (dtype, least, most) = match site.dtype(zero).or(site.dtype(0)) {
        Some(DType::U8) => (DType::U8, 0.0, 255.0),
        Some(DType::I8) => (DType::I8, -128.0, 127.0),
        _ => return refuse("its output must be int8 or uint8"),
    };
    let rounded = units.map("Round");
    let shifted = (site.optional(zero)).map_or(rounded, |it| rounded + it.cast(DType::F32));
    Ok(shifted.clip(least, most).cast(dtype))
}

fn convolution<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    windows::spell_out(site, 3)?;
    let axes = site.node.ints("kernel_shape")?.map_or(0, <[i64]>::len);
    // Scales and zero points may be per filter, which is axis 0 of the weights.
    let column = |x: Val<'e>, ones| x.zip("Reshape", [vec![-1], vec![1; ones]].concat());
    let weights = centred(site.input(3)?, Some(column(site.input(5)?, axes + 1)));
    let scale = column(site.input(1)? * site.input(4)? / site.input(6)?, axes);
    let bias = site.optional(8).map(|bias| bias.cast(DType::F32));
    let sums = site.keep_as("Conv", vec![Some(operand(site, 0)?), Some(weights), bias])?;
    quantise(site, sums * scale, 7)
}

fn matmul<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let is_per_row = site.has_several(1) || site.has_several(6);
    refuse_if(is_per_row, "a scale for each row")?;
    let sums = operand(site, 0)?.zip("MatMul", operand(site, 3)?);
    let scale = site.input(1)? * site.input(4)? / site.input(6)?;
    quantise(site, sums * scale, 7)
}

fn binary<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let result = real(site, 0)?.zip(&site.node.op["QLinear".len()..], real(site, 3)?);
    quantise(site, result / site.input(6)?, 7)
}

fn unary<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let channels_last = site.node.flag_or("channels_last", false)?;
    refuse_if(channels_last, "`channels_last`")?;
    site.node.attributes.remove("channels_last");
    let op = &site.original.op["QLinear".len()..];
    if op == "AveragePool" {
        windows::spell_out(site, 0)?;
    }
    let result = site.keep_as(op, vec![Some(real(site, 0)?)])?;
    quantise(site, result / site.input(3)?, 4)
}

fn concat<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let positions = (2..site.inputs.len()).step_by(3);
    let parts = positions.map(|position| real(site, position).map(Some));
    let joined = site.keep_as("Concat", parts.collect::<Result<_>>()?)?;
    quantise(site, joined / site.input(0)?, 1)
}

fn gemm<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let oriented = |x: Val<'e>, name| -> Result<Val<'e>> {
        let is_transposed = site.node.flag_or(name, false)?;
        Ok(if is_transposed {
            x.transpose([1, 0])
        } else {
            x
        })
    };
    let left = oriented(operand(site, 0)?, "transA")?;
    let right = centred(oriented(site.input(3)?, "transB")?, site.optional(5));
    let sums = left.zip("MatMul", right);
    let sums = (site.optional(6)).map_or(sums, |bias| sums + bias.cast(DType::F32));
    let scale = site.input(1)? * site.input(4)? * site.node.float_or("alpha", 1.0)?;
    match site.optional(7) {
        Some(unit) => quantise(site, sums * (scale / unit), 8),
        None => Ok(sums * scale),
    }
}

/// The integers, the scale and the zero point. rten's own rounds some halves wrongly, and has a
/// scale of 0 for an input of zeros.
pub fn quantise_dynamically(x: Val) -> Vec<Val> {
    let extreme = |op| x.node(op).attr("keepdims", 0).output();
    let (least, most) = (
        extreme("ReduceMin").zip("Min", 0.0),
        extreme("ReduceMax").zip("Max", 0.0),
    );
    let scale = most
        .zip("Equal", least)
        .select(1.0, (most - least).divide(255.0));
    let zero = least.map("Neg").divide(scale).clip(0.0, 255.0).map("Round");
    let integers = (x.divide_all(scale).map("Round") + zero).clip(0.0, 255.0);
    vec![integers.cast(DType::U8), scale, zero.cast(DType::U8)]
}

fn dynamic_matmul<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let left = quantise_dynamically(site.input(0)?);
    let sums = centred(left[0], Some(left[2])).zip("MatMul", operand(site, 1)?);
    let product = sums * (left[1] * site.input(2)?);
    Ok(site.optional(4).map_or(product, |bias| product + bias))
}

fn matmul_to_float<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let left = centred(site.input(0)?, site.optional(4));
    let sums = left.zip("MatMul", centred(site.input(1)?, site.optional(5)));
    let product = sums * (site.input(2)? * site.input(3)?);
    Ok(site.optional(6).map_or(product, |bias| product + bias))
}
