//! Which function builds each standard operator, other than the products and convolutions.

use coreloom_abi::{Error, Result};
use coreloom_kernels::Binary;

use super::args::refuse_if;
use super::{
    Site, arithmetic, concat, einsum, gather, generate, linear, maths, norm, pool, recurrent,
    reduce, reshape, resize, rotary, scan, scatter, search, softmax,
};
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
        "SwiGLU" | "GeGLU" => maths::gated(site),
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
        "Tile" => concat::tile(site),
        "Pad" => concat::pad(site),
        "DepthToSpace" | "SpaceToDepth" => concat::move_blocks(site),
        "Resize" | "Upsample" => resize::resize(site),

        "Shape" => generate::shape(site),
        "Size" => generate::size(site),
        "ConstantOfShape" => generate::constant_of_shape(site),
        "Range" => generate::range(site),
        "OneHot" => generate::one_hot(site),
        "Trilu" => generate::trilu(site),

        "Gather" => gather::gather(site),
        "GatherElements" => gather::gather_elements(site),
        "GatherND" => gather::gather_nd(site),
        "Scatter" | "ScatterElements" | "ScatterND" => scatter::scatter(site),

        "ArgMax" | "ArgMin" => search::arg_extreme(site),
        "TopK" => search::top_k(site),
        "NonZero" => search::non_zero(site),
        "Compress" => search::compress(site),
        "CumSum" | "CumProd" => scan::cumulative(site),

        "MaxPool" | "AveragePool" | "LpPool" => pool::pool(site),
        "GlobalAveragePool" | "GlobalMaxPool" | "GlobalLpPool" => reduce::global_pool(site),
        _ if op.starts_with("Reduce") => reduce::operator(site, &op["Reduce".len()..]),

        "LayerNormalization" | "RMSNormalization" => norm::layer(site),
        "BatchNormalization" => norm::batch(site),
        "InstanceNormalization" | "GroupNormalization" => norm::group(site),
        "LpNormalization" => norm::lp(site),
        "LRN" => pool::local_response(site),
        "Softmax" | "LogSoftmax" => softmax::softmax(site),

        "QuantizeLinear" => linear::quantize(site),
        "DequantizeLinear" => linear::dequantize(site),
        "Einsum" => einsum::einsum(site),
        "LSTM" | "GRU" | "RNN" => recurrent::recurrent(site),
        "RotaryEmbedding" => rotary::rotary_embedding(site),

        _ => maths::build(site)?.ok_or_else(not_implemented),
    }
}

pub fn not_implemented() -> Error {
    Error::new("the operator is not implemented")
}
