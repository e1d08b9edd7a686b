//! Blocking clients of the Open Inference Protocol. They share no code with the server, and send
//! whatever they are given.

#![forbid(unsafe_code)]

pub mod grpc;
pub mod http;

/// An input as it is sent, right or wrong.
#[derive(Clone, serde::Deserialize)]
pub struct Input {
    pub name: String,
    pub datatype: String,
    pub shape: Vec<i64>,
    pub bytes: Vec<u8>,
}
