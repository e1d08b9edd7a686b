//! The operators. Each has a function that checks a node and builds its [`Operator`].
//!
//! That function's error is the device's reason for refusing the node, so it refuses every type
//! and attribute that the operator would get wrong. Errors in shapes come later, when planning.

mod along;
pub mod args;
mod arithmetic;
mod concat;
mod conv;
mod einsum;
pub mod elementwise;
mod formula;
pub mod fused;
mod gather;
mod generate;
mod integer;
mod lanes;
mod linear;
#[allow(unsafe_code)]
mod loops;
mod maths;
pub mod matmul;
mod norm;
mod pool;
mod rearrange;
mod recurrent;
mod reduce;
mod reshape;
mod resize;
mod rotary;
mod scan;
mod scatter;
mod search;
mod site;
mod softmax;
mod standard;
#[cfg(test)]
mod tests;
pub mod window;

use coreloom_abi::{Error, Result};

pub use conv::is_depthwise;
pub use site::{Site, Weights};

use crate::plan::{Operator, checked_bytes};
use crate::rewrite::DOMAIN;

pub fn build(site: &mut Site<'_>) -> Result<Operator> {
    for constant in (0..site.node.inputs.len()).filter_map(|position| site.constant(position)) {
        if let Some(dtype) = constant.dtype() {
            checked_bytes(dtype, &constant.shape)?;
        }
    }
    match (site.node.domain.as_str(), site.node.op.as_str()) {
        ("" | DOMAIN, "MatMul") => matmul::matmul(site),
        ("" | DOMAIN, "Gemm") => matmul::gemm(site),
        ("" | DOMAIN, "Conv") => conv::conv(site),
        ("" | DOMAIN, "ConvTranspose") => conv::conv_transpose(site),
        ("", "DynamicQuantizeLinear") => integer::dynamic_quantize_linear(site),
        ("", "MatMulInteger") => integer::matmul_integer(site),
        (DOMAIN, "Attention") => matmul::attention(site),
        (DOMAIN, "Projections") => matmul::projections(site),
        (DOMAIN, "DynamicMatMul" | "DynamicProjections") => integer::dynamic_matmul(site),
        ("", _) => standard::build(site),
        _ => Err(standard::not_implemented()),
    }
}

/// An axis that may count from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let resolved = if axis < 0 { axis + rank as i64 } else { axis };
    let within = usize::try_from(resolved).ok().filter(|&axis| axis < rank);
    within.ok_or_else(|| {
        Error::invalid_input(format!("there is no axis {axis} in {rank} dimensions"))
    })
}
