//! The operators. Each has a function that checks a node and builds its [`Operator`].
//!
//! That function's error is the device's reason for refusing the node, so it refuses every type
//! and attribute that the operator would get wrong. Errors in shapes come later, when planning.

mod along;
mod args;
mod arithmetic;
mod concat;
pub mod elementwise;
mod formula;
mod gather;
mod generate;
mod lanes;
mod maths;
mod reshape;
mod site;
mod softmax;
mod standard;
mod window;

use coreloom_abi::{Error, Result};

pub use site::{Site, Weights};

use crate::plan::Operator;

pub fn build(site: &mut Site<'_>) -> Result<Operator> {
    match (site.node.domain.as_str(), site.node.op.as_str()) {
        ("", _) => standard::build(site),
        _ => Err(Error::new("the operator is not implemented")),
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
