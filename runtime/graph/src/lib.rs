//! ONNX models as plain data: reading and writing them, and what can be told without running them.
//!
//! A [`Graph`] comes from a file ([`Graph::load`]), from the host ([`Graph::from_model`]) or from a
//! [`GraphBuilder`]. Weights stay in the mapped file throughout.

#![deny(unsafe_code)]

mod builder;
mod constant;
mod extract;
mod graph;
mod infer;
mod limits;
#[allow(unsafe_code)]
mod mapping;
mod node;
mod operators;
pub mod partition;
#[doc(hidden)]
#[allow(clippy::all)]
#[rustfmt::skip]
pub mod proto;
mod read;
mod value;
mod write;

pub use builder::{GraphBuilder, NodeBuilder};
pub use constant::Constant;
pub use graph::Graph;
pub use infer::RowMixing;
pub use node::{Attribute, Node};
pub use operators::check_operator_name;
pub use read::{Resolver, external_files};
pub use value::{Dim, Type, Value, ValueId};
