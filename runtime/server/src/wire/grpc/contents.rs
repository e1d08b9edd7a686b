//! An input's typed `contents`, read straight into its own type and no further than its shape.

use bytes::Bytes;
use coreloom_abi::DType;

use super::fields::{Field, malformed, next_field, varint};
use crate::fault::{Result, invalid};
use crate::wire::{Claim, datatype};

pub fn elements(parts: &[Bytes], claim: &Claim) -> Result<Vec<u8>> {
    let (home, name) = home(claim.dtype);
    let mut bytes = Vec::new();
    for mut part in parts.iter().map(|part| &part[..]) {
        while let Some((number, field)) = next_field(&mut part)? {
            if Some(number) != home {
                let datatype = datatype(claim.dtype);
                return Err(invalid(format!("{datatype} elements belong in {name}")));
            }
            push_field(field, claim, &mut bytes)?;
        }
    }
    Ok(bytes)
}

/// The number and name of the field that holds a type.
fn home(dtype: DType) -> (Option<u64>, &'static str) {
    match dtype {
        DType::Bool => (Some(1), "bool_contents"),
        DType::I8 | DType::I16 | DType::I32 => (Some(2), "int_contents"),
        DType::I64 => (Some(3), "int64_contents"),
        DType::U8 | DType::U16 | DType::U32 => (Some(4), "uint_contents"),
        DType::U64 => (Some(5), "uint64_contents"),
        DType::F32 => (Some(6), "fp32_contents"),
        DType::F64 => (Some(7), "fp64_contents"),
        _ => (None, "raw_input_contents"),
    }
}

/// A field is one element, or any number of them packed.
fn push_field(field: Field, claim: &Claim, bytes: &mut Vec<u8>) -> Result<()> {
    match (field, claim.dtype.is_float()) {
        (Field::Bytes(floats) | Field::Fixed(floats), true)
            if floats.len().is_multiple_of(claim.dtype.size()) =>
        {
            if bytes.len() + floats.len() > claim.bytes {
                return Err(claim.too_many());
            }
            bytes.extend_from_slice(floats);
        }
        (Field::Bytes(mut packed), false) => {
            while !packed.is_empty() {
                push_integer(varint(&mut packed)?, claim, bytes)?;
            }
        }
        (Field::Varint(bits), false) => push_integer(bits, claim, bytes)?,
        _ => return Err(malformed()),
    }
    Ok(())
}

fn push_integer(bits: u64, claim: &Claim, bytes: &mut Vec<u8>) -> Result<()> {
    if bytes.len() == claim.bytes {
        return Err(claim.too_many());
    }
    let value = match claim.dtype {
        DType::I8 | DType::I16 | DType::I32 => (bits as i32).into(),
        DType::I64 => (bits as i64).into(),
        _ => bits.into(),
    };
    claim.push(value, bytes)
}
