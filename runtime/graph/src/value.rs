//! A value that flows along a graph's edges, and what is known of its type and shape.

use std::fmt;
use std::sync::Arc;

use coreloom_abi::DType;

use crate::Constant;
use crate::proto::tensor_proto::DataType;

/// A position in [`Graph::values`](crate::Graph::values).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub usize);

/// A graph's input, a constant, or a node's output.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Value {
    pub name: String,
    #[doc(hidden)]
    pub ty: Type,
    /// `None` if even the rank is unknown.
    pub shape: Option<Vec<Dim>>,
    #[doc(hidden)]
    pub constant: Option<Constant>,
}

impl Value {
    /// A value of which only the name is known.
    #[doc(hidden)]
    pub fn named(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    #[doc(hidden)]
    pub fn from_constant(name: impl Into<String>, constant: Constant) -> Self {
        Self {
            name: name.into(),
            ty: constant.ty,
            shape: Some(constant.shape.iter().map(|&n| Dim::Fixed(n)).collect()),
            constant: Some(constant),
        }
    }

    /// The element type, if this is known to be something that a `Tensor` can hold.
    pub fn dtype(&self) -> Option<DType> {
        self.ty.dtype()
    }

    pub fn rank(&self) -> Option<usize> {
        self.shape.as_ref().map(Vec::len)
    }

    /// The shape, if every dimension is fixed.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.as_ref()?.iter().map(Dim::fixed).collect()
    }

    /// The size in bytes, taking each dimension that is not fixed as 1.
    #[doc(hidden)]
    pub fn least_bytes(&self) -> u64 {
        if let Some(constant) = &self.constant {
            return constant.bytes.len() as u64;
        }
        let dims = self.shape.iter().flatten().filter_map(Dim::fixed);
        let size = self.dtype().map_or(1, DType::size) as u64;
        dims.fold(size, |bytes, dim| bytes.saturating_mul(dim as u64))
    }
}

/// Prints the type and shape, as in `float32[batch, 3, ?]`.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(shape) = &self.shape else {
            return write!(f, "{}", self.ty);
        };
        let dims: Vec<_> = shape.iter().map(Dim::to_string).collect();
        write!(f, "{}[{}]", self.ty, dims.join(", "))
    }
}

/// What kind of thing a value is. Numbers are ONNX's `TensorProto.DataType`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Type {
    #[default]
    Unknown,
    Tensor(DType),
    /// A tensor of elements that [`DType`] lacks: strings, 4-bit integers, 8-bit floats and so on.
    OtherTensor(i32),
    Sequence(i32),
    Optional(i32),
    OptionalSequence(i32),
    /// A map, or anything else that is made of something other than tensors.
    Other,
}

impl Type {
    pub const STRING: Self = Self::OtherTensor(DataType::String as i32);

    /// A tensor whose elements have this ONNX number.
    pub fn from_onnx(code: i32) -> Self {
        match DType::from_onnx(code) {
            Some(dtype) => Self::Tensor(dtype),
            None if code == 0 => Self::Unknown,
            None => Self::OtherTensor(code),
        }
    }

    /// The ONNX number of the innermost elements, or 0.
    pub fn element_code(self) -> i32 {
        match self {
            Self::Unknown | Self::Other => 0,
            Self::Tensor(dtype) => dtype as i32,
            Self::OtherTensor(code)
            | Self::Sequence(code)
            | Self::Optional(code)
            | Self::OptionalSequence(code) => code,
        }
    }

    pub fn dtype(self) -> Option<DType> {
        match self {
            Self::Tensor(dtype) => Some(dtype),
            _ => None,
        }
    }

    /// The type of a sequence of these.
    pub(crate) fn in_sequence(self) -> Self {
        match self {
            Self::Unknown => Self::Unknown,
            Self::Tensor(_) | Self::OtherTensor(_) => Self::Sequence(self.element_code()),
            _ => Self::Other,
        }
    }

    /// The type of one of these or nothing.
    pub(crate) fn in_optional(self) -> Self {
        match self {
            Self::Unknown => Self::Unknown,
            Self::Tensor(_) | Self::OtherTensor(_) => Self::Optional(self.element_code()),
            Self::Sequence(code) => Self::OptionalSequence(code),
            _ => Self::Other,
        }
    }
}

impl From<DType> for Type {
    fn from(dtype: DType) -> Self {
        Self::Tensor(dtype)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = Self::from_onnx(self.element_code());
        match *self {
            Self::Unknown => f.write_str("unknown type"),
            Self::Tensor(dtype) => write!(f, "{dtype}"),
            Self::OtherTensor(code) => match DataType::try_from(code) {
                Ok(known) => f.write_str(&known.as_str_name().to_lowercase()),
                Err(_) => write!(f, "element type {code}"),
            },
            Self::Sequence(_) => write!(f, "sequence of {element}"),
            Self::Optional(_) => write!(f, "optional {element}"),
            Self::OptionalSequence(_) => write!(f, "optional sequence of {element}"),
            Self::Other => f.write_str("non-tensor value"),
        }
    }
}

/// One dimension of a shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dim {
    Fixed(usize),
    /// Dimensions of one name are equal. Derived ones are named as formulas: `12*batch`.
    Named(Arc<str>),
    Unknown,
}

impl Dim {
    pub fn fixed(&self) -> Option<usize> {
        match self {
            Self::Fixed(size) => Some(*size),
            _ => None,
        }
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

/// Exporters have several spellings for "anything", and do not mean that two of those are equal.
impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        match name {
            "" | "?" | "-1" | "None" | "none" | "*" => Self::Unknown,
            _ => Self::Named(name.into()),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => f.write_str(name),
            Self::Unknown => f.write_str("?"),
        }
    }
}

/// A `Vec<Dim>` from sizes and names: `dims!["batch", 3, "?"]`.
#[macro_export]
macro_rules! dims {
    ($($dim:expr),* $(,)?) => {
        ::std::vec::Vec::<$crate::Dim>::from([$($crate::Dim::from($dim)),*])
    };
}
