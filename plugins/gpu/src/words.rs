//! Elements as the GPU holds them: 32 bits each, with `int64` narrowed and `bool` widened.

use std::borrow::Cow;

use coreloom_abi::{DType, Error, Result, Tensor};

/// The bytes of one element.
pub const WORD: usize = 4;

pub const TYPES: &[DType] = &[DType::F32, DType::I32, DType::I64, DType::Bool];

/// The shader's type for one element.
pub fn shader_type(dtype: DType) -> &'static str {
    if dtype == DType::F32 { "f32" } else { "i32" }
}

pub fn encode(dtype: DType, bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    let narrow = |&long: &[u8; 8]| {
        let long = i64::from_le_bytes(long);
        i32::try_from(long).map(i32::to_le_bytes).map_err(|_| {
            Error::new(format!(
                "the int64 {long} does not fit in the 32 bits that the GPU computes with"
            ))
        })
    };
    let widen = |&byte: &u8| i32::from(byte != 0).to_le_bytes();
    let words: Vec<[u8; WORD]> = match dtype {
        DType::F32 | DType::I32 => return Ok(bytes.into()),
        DType::I64 => (bytes.as_chunks().0.iter().map(narrow)).collect::<Result<_>>()?,
        DType::Bool => bytes.iter().map(widen).collect(),
        _ => return Err(Error::invalid_input(format!("the GPU cannot hold {dtype}"))),
    };
    Ok(words.into_flattened().into())
}

pub fn decode(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor<'static>> {
    let ints = bytes.as_chunks().0.iter().copied().map(i32::from_le_bytes);
    match dtype {
        DType::I64 => Tensor::new(shape, ints.map(i64::from).collect()),
        DType::Bool => Tensor::new(shape, ints.map(|int| int != 0).collect()),
        _ => Tensor::from_bytes(dtype, shape, bytes),
    }
}
