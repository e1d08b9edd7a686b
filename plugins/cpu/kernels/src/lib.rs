//! Single-threaded kernels, each written once over a [vector type](vector::Vector) and compiled
//! for AVX-512, AVX2, NEON and plain Rust. A [`Kernels`] value picks among those at run time.
//!
//! The crate knows nothing of graphs or threads. Its public functions are not generic, so they
//! are compiled here, with optimisation, even in a debug build. No result depends on how a caller
//! cuts its work into calls.

mod attention;
mod conv;
mod dispatch;
mod elementwise;
mod gemm;
mod integer;
mod math;
mod pool;
mod reduce;
mod rows;
#[cfg(test)]
mod testing;
mod transpose;
mod vector;
mod zip;

pub use attention::Attention;
pub use conv::{Depthwise, Filters, Image, Patches, Slide, Winograd};
pub use dispatch::{Isa, Kernels};
pub use elementwise::Unary;
pub use gemm::{COLUMN_GROUP, Gemm, Left, Region, Strided, TILE_ROWS};
pub use integer::{Columns, IntegerGemm, Integers, Quantization};
pub use pool::{Pool, Pooling};
pub use reduce::{Blend, Lines, Reduction};
pub use rows::Normalization;
pub use transpose::transpose;
pub use zip::{Binary, Operand};
