//! Turns each way that ONNX has of writing a tensor into a [`Constant`].

use coreloom_abi::{Bytes, DType, Error, Result};

use super::external::{Weights, is_external};
use crate::limits::{Allowance, MAX_RANK, MAX_TENSOR_BYTES};
use crate::proto::tensor_proto::DataType;
use crate::proto::{SparseTensorProto, TensorProto};
use crate::{Constant, Type};

pub(super) fn dense(tensor: &TensorProto, weights: &mut Weights) -> Result<Constant> {
    let kind = DataType::try_from(tensor.data_type()).unwrap_or(DataType::Undefined);
    let Some(bits) = bits(kind) else {
        let code = tensor.data_type();
        return Err(Error::new(format!("its element type, {code}, is unknown")));
    };
    let (shape, len) = measure(&tensor.dims, bits)?;
    let ty = Type::from_onnx(kind as i32);
    if kind == DataType::String {
        return match tensor.string_data.len() {
            count if count == len => Ok(Constant::from_strings(shape, &tensor.string_data)),
            count => Err(Error::new(format!("it has {count} of its {len} strings"))),
        };
    }
    let (bytes, mapping) = match &tensor.raw_data {
        _ if is_external(tensor) => weights.read(tensor, len)?,
        Some(raw) if !raw.is_empty() => (raw.clone(), weights.model_file()),
        _ => (typed_fields(tensor, kind, bits).into(), None),
    };
    if bytes.len() != len {
        return Err(Error::new(format!(
            "{ty}{shape:?} needs {len} bytes, but the file gives {}",
            bytes.len()
        )));
    }
    Ok(Constant {
        ty,
        shape,
        bytes,
        is_external: is_external(tensor) && weights.is_users_file(tensor),
        mapping,
    })
}

/// Makes the tensor dense.
pub(super) fn sparse(
    tensor: &SparseTensorProto,
    weights: &mut Weights,
    expanded: &mut Allowance,
) -> Result<Constant> {
    let malformed = || Error::new("its sparse indices do not match its values and shape");
    let values = dense(tensor.values.as_ref().ok_or_else(malformed)?, weights)?;
    let indices = dense(tensor.indices.as_ref().ok_or_else(malformed)?, weights)?;
    let unsupported = || Error::new(format!("sparse {} is not supported", values.ty));
    let size = values.dtype().map(DType::size).ok_or_else(unsupported)?;
    let (shape, len) = measure(&tensor.dims, size * 8)?;
    expanded.spend(len + indices.len() * size_of::<i64>())?;

    // An index is either one position in the flattened tensor, or one per axis.
    let extents = match indices.shape[..] {
        [count] if count == values.len() => vec![len / size],
        [count, rank] if count == values.len() && rank == shape.len() && rank > 0 => shape.clone(),
        _ => return Err(malformed()),
    };
    let indices = indices.to_i64s().ok_or_else(malformed)?;
    let mut bytes = vec![0; len];
    for (index, value) in indices.chunks(extents.len()).zip(values.bytes.chunks(size)) {
        let position = index.iter().zip(&extents).try_fold(0, |flat, (&i, &n)| {
            Some(flat * n + usize::try_from(i).ok().filter(|&i| i < n)?)
        });
        bytes[position.ok_or_else(malformed)? * size..][..size].copy_from_slice(value);
    }
    Ok(Constant::new(values.ty, shape, Bytes::from(bytes)))
}

/// The shape and the size in bytes, if both are within the limits.
fn measure(dims: &[i64], bits: usize) -> Result<(Vec<usize>, usize)> {
    if dims.len() > MAX_RANK {
        let rank = dims.len();
        return Err(Error::new(format!(
            "it has {rank} dimensions; the limit is {MAX_RANK}"
        )));
    }
    let shape: Vec<usize> = (dims.iter().map(|&dim| dim.try_into()))
        .collect::<Result<_, _>>()
        .map_err(|_| Error::new(format!("its shape {dims:?} has a negative dimension")))?;
    // Zeros count as ones here, so that no product of some of the dimensions can overflow.
    let span = (shape.iter()).try_fold(bits, |bits, &dim| bits.checked_mul(dim.max(1)));
    match span.map(|bits| bits.div_ceil(8)) {
        Some(_) if shape.contains(&0) => Ok((shape, 0)),
        Some(len) if len <= MAX_TENSOR_BYTES => Ok((shape, len)),
        _ => Err(Error::new(format!(
            "its shape {dims:?} is past the limit of {} GiB for a tensor",
            MAX_TENSOR_BYTES >> 30
        ))),
    }
}

/// The size of one element. A string counts as a byte.
fn bits(kind: DataType) -> Option<usize> {
    use DataType::*;
    Some(match kind {
        Undefined => return None,
        Uint2 | Int2 => 2,
        Uint4 | Int4 | Float4e2m1 => 4,
        Float6e2m3 | Float6e3m2 => 6,
        Uint8 | Int8 | Bool | String => 8,
        Float8e4m3fn | Float8e4m3fnuz | Float8e5m2 | Float8e5m2fnuz | Float8e8m0 => 8,
        Uint16 | Int16 | Float16 | Bfloat16 => 16,
        Float | Int32 | Uint32 => 32,
        Double | Int64 | Uint64 | Complex64 => 64,
        Complex128 => 128,
    })
}

/// What `raw_data` would hold for a tensor that uses `float_data` or one of its siblings.
fn typed_fields(tensor: &TensorProto, kind: DataType, bits: usize) -> Vec<u8> {
    fn pack<T: Copy, const N: usize>(items: &[T], bytes: impl Fn(T) -> [u8; N]) -> Vec<u8> {
        let elements: Vec<[u8; N]> = items.iter().copied().map(bytes).collect();
        elements.into_flattened()
    }
    match (kind, bits) {
        (DataType::Float | DataType::Complex64, _) => pack(&tensor.float_data, f32::to_le_bytes),
        (DataType::Double | DataType::Complex128, _) => pack(&tensor.double_data, f64::to_le_bytes),
        (DataType::Int64, _) => pack(&tensor.int64_data, i64::to_le_bytes),
        (DataType::Uint64, _) => pack(&tensor.uint64_data, u64::to_le_bytes),
        (DataType::Uint32, _) => pack(&tensor.uint64_data, |n| (n as u32).to_le_bytes()),
        (DataType::Bool, _) => pack(&tensor.int32_data, |n| [u8::from(n != 0)]),
        (_, 32) => pack(&tensor.int32_data, i32::to_le_bytes),
        (_, 16) => pack(&tensor.int32_data, |n| (n as u16).to_le_bytes()),
        _ => pack(&tensor.int32_data, |n| [n as u8]),
    }
}
