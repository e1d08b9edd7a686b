//! A tensor whose elements are in the model.

use std::fmt;

use coreloom_abi::{Bytes, DType, Error, Result, Tensor, bf16, f16};

use crate::Type;
use crate::mapping::Mapping;

/// A weight, or any other tensor that the model spells out. Cloning shares the bytes.
#[derive(Clone)]
pub struct Constant {
    pub ty: Type,
    pub shape: Vec<usize>,
    /// The elements, laid out as ONNX's `raw_data`, and not always aligned. Each string is a
    /// 32-bit length and then its bytes.
    pub bytes: Bytes,
    /// Whether the user keeps it as external data, which a device may leave mapped.
    pub is_external: bool,
    /// The file that `bytes` lies in.
    pub(crate) mapping: Option<Mapping>,
}

impl Constant {
    pub fn new(ty: impl Into<Type>, shape: impl Into<Vec<usize>>, bytes: Bytes) -> Self {
        Self {
            ty: ty.into(),
            shape: shape.into(),
            bytes,
            is_external: false,
            mapping: None,
        }
    }

    /// The element type, if a `Tensor` can hold it.
    pub fn dtype(&self) -> Option<DType> {
        self.ty.dtype()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// A tensor with a copy of the elements, which no longer depends on the file.
    pub fn to_tensor(&self) -> Result<Tensor<'static>> {
        let unsupported = || Error::new(format!("tensors of {} are not supported", self.ty));
        Tensor::from_bytes(
            self.dtype().ok_or_else(unsupported)?,
            &*self.shape,
            &self.bytes,
        )
    }

    /// The elements of an integer or bool constant, unless one does not fit.
    pub fn to_i64s(&self) -> Option<Vec<i64>> {
        Some(match self.dtype()? {
            DType::I64 => self.decode(i64::from_le_bytes),
            DType::I32 => self.decode(|b| i32::from_le_bytes(b).into()),
            DType::I16 => self.decode(|b| i16::from_le_bytes(b).into()),
            DType::I8 => self.decode(|b| i8::from_le_bytes(b).into()),
            DType::U32 => self.decode(|b| u32::from_le_bytes(b).into()),
            DType::U16 => self.decode(|b| u16::from_le_bytes(b).into()),
            DType::U8 => self.decode(|[b]| b.into()),
            DType::Bool => self.decode(|[b]| (b != 0).into()),
            DType::U64 => {
                let signed = self.decode(i64::from_le_bytes);
                return signed.iter().all(|&n| n >= 0).then_some(signed);
            }
            _ => return None,
        })
    }

    /// The elements of a floating-point constant.
    pub fn to_f32s(&self) -> Option<Vec<f32>> {
        Some(match self.dtype()? {
            DType::F32 => self.decode(f32::from_le_bytes),
            DType::F64 => self.decode(|b| f64::from_le_bytes(b) as f32),
            DType::F16 => self.decode(|b| f16::from_le_bytes(b).to_f32()),
            DType::BF16 => self.decode(|b| bf16::from_le_bytes(b).to_f32()),
            _ => return None,
        })
    }

    fn decode<const N: usize, T>(&self, element: impl Fn([u8; N]) -> T) -> Vec<T> {
        let (elements, _) = self.bytes.as_chunks();
        elements.iter().copied().map(element).collect()
    }

    /// A handle to the bytes that gives their pages back when its last clone is dropped.
    pub(crate) fn lend(&self) -> Bytes {
        match &self.mapping {
            Some(mapping) => mapping.lend(self.bytes.clone()),
            None => self.bytes.clone(),
        }
    }

    pub(crate) fn from_strings(shape: Vec<usize>, strings: &[Bytes]) -> Self {
        let mut bytes = Vec::new();
        for string in strings {
            bytes.extend((string.len() as u32).to_le_bytes());
            bytes.extend(string);
        }
        Self::new(Type::STRING, shape, bytes.into())
    }

    pub(crate) fn strings(&self) -> Vec<Bytes> {
        let mut strings = Vec::new();
        let mut rest = &self.bytes[..];
        while let Some((len, tail)) = rest.split_first_chunk()
            && let Some((string, tail)) = tail.split_at_checked(u32::from_le_bytes(*len) as usize)
        {
            strings.push(Bytes::copy_from_slice(string));
            rest = tail;
        }
        strings
    }
}

impl From<Tensor<'_>> for Constant {
    fn from(tensor: Tensor<'_>) -> Self {
        struct Owner(Tensor<'static>);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0.as_bytes()
            }
        }
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        Self::new(dtype, shape, Bytes::from_owner(Owner(tensor.into_owned())))
    }
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        (self.ty, &self.shape, &self.bytes) == (other.ty, &other.shape, &other.bytes)
    }
}

impl fmt::Debug for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.ty, self.shape)
    }
}
