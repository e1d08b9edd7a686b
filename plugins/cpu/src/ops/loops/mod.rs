//! The loops around the kernels that take pointers: products, convolutions and attention.
//!
//! Each entry takes views, and checks while planning that their types, shapes and strides are what
//! its kernel assumes. So the operators that call it need no unsafe code, and a mistake in one of
//! them cannot become an access out of bounds.

mod attention;
mod convolution;
mod cut;
mod depthwise;
mod integer;
mod packed;
mod product;
mod winograd;

use coreloom_abi::{DType, Error};

pub use attention::Heads;
pub use convolution::{Convolution, add};
pub use depthwise::Pointwise;
pub use integer::{IntegerMatrix, quantization};
pub use packed::{Packed, PackedWeight};
pub use product::{Product, Rows, multiply_within_rows};

use crate::plan::View;

pub fn mismatch(left: &View, depth: usize, columns: usize) -> Error {
    let shape = &left.shape;
    Error::invalid_input(format!(
        "cannot multiply {shape:?} by a {depth}x{columns} matrix"
    ))
}

/// Whether `view` is of `f32`, has the axes `outer` and then `last`, and has contiguous rows.
fn is_rows(view: &View, outer: &[usize], last: &[usize]) -> bool {
    view.dtype == DType::F32
        && view.shape.split_at_checked(outer.len()) == Some((outer, last))
        && view.has_dense_rows()
}
