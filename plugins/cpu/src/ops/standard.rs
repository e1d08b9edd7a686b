//! Which function builds each standard operator, other than the products and convolutions.

use coreloom_abi::{Error, Result};
use coreloom_kernels::Binary;

use super::args::refuse_if;
use super::{Site, arithmetic, concat, gather, generate, maths, reshape, softmax};
use crate::plan::Operator;

/// Operators that meant something else before opset 7, most by another way of broadcasting.
const CHANGED_IN_7: &[&str] = &[
    "Add",
    "And",
    "BatchNormalization",
    "Div",
    "Dropout",
    "Equal",
    "GRU",
    "Greater",
    "LSTM",
    "Less",
    "Mul",
    "Or",
    "PRelu",
    "Pow",
    "RNN",
    "Sub",
    "Upsample",
    "Xor",
];

pub fn build(site: &mut Site<'_>) -> Result<Operator> {
    let op = site.node.op.as_str();
    refuse_if!(
        site.node.opset < 7 && CHANGED_IN_7.contains(&op),
        "its form before opset 7 is not implemented"
    );
    match op {
        "Add" => arithmetic::binary(site, Binary::Add),
        "Sub" => arithmetic::binary(site, Binary::Sub),
        "Mul" => arithmetic::binary(site, Binary::Mul),
        "Div" => arithmetic::binary(site, Binary::Div),
        "PRelu" => arithmetic::binary(site, Binary::PRelu),
        "Sum" => arithmetic::variadic(site, Binary::Add),
        "Min" => arithmetic::variadic(site, Binary::Min),
        "Max" => arithmetic::variadic(site, Binary::Max),
        "Mean" => arithmetic::mean(site),
        "Pow" => arithmetic::pow(site),
        "Mod" => arithmetic::modulo(site),
        "Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual" => {
            arithmetic::compare(site)
        }
        "And" | "Or" | "Xor" | "BitwiseAnd" | "BitwiseOr" | "BitwiseXor" | "BitShift" => {
            arithmetic::bitwise(site)
        }
        "Where" => arithmetic::r#where(site),
        "Cast" | "CastLike" => arithmetic::cast(site),

        "Identity" => reshape::identity(site),
        "Dropout" => reshape::dropout(site),
        "Reshape" => reshape::reshape(site),
        "Flatten" => reshape::flatten(site),
        "Squeeze" => reshape::squeeze(site),
        "Unsqueeze" => reshape::unsqueeze(site),
        "Transpose" => reshape::transpose(site),
        "Expand" => reshape::expand(site),
        "Slice" => reshape::slice(site),
        "Split" => reshape::split(site),
        "Concat" => concat::concat(site),

        "Shape" => generate::shape(site),
        "Size" => generate::size(site),
        "ConstantOfShape" => generate::constant_of_shape(site),
        "Range" => generate::range(site),

        "Gather" => gather::gather(site),
        "GatherElements" => gather::gather_elements(site),
        "GatherND" => gather::gather_nd(site),

        "Softmax" => softmax::softmax(site),

        _ => maths::build(site)?.ok_or_else(|| Error::new("the operator is not implemented")),
    }
}
