//! From a request's bytes to tensors, and from outputs to bytes, as pure functions.
//!
//! Nothing here allocates by what a request claims. A request is its tensors' elements and a
//! *description*, which is all the rest. Parsing a description can take a hundred times its size,
//! so it is measured first.

pub mod grpc;
pub mod json;

use std::time::Duration;

use coreloom_abi::{DType, Priority, Tensor, byte_len};
use coreloom_host::config::ByteSize;

use crate::fault::invalid;
pub use crate::fault::{Cause, Fault, Result};

const _: () = assert!(cfg!(target_endian = "little"), "as tensors on the wire are");

const MAX_DESCRIPTION_BYTES: usize = 256 << 10;

/// Triton's parameters that would change the answer, so that they cannot be ignored.
const UNSUPPORTED_PARAMETERS: [&str; 3] = ["classification", "sequence_id", "shared_memory_region"];

/// What a client asks of a model.
#[derive(Debug, PartialEq)]
pub struct Inference {
    pub inputs: Vec<(String, Tensor<'static>)>,
    /// Empty for all.
    pub outputs: Vec<String>,
    pub priority: Option<Priority>,
    pub timeout: Option<Duration>,
}

impl Inference {
    /// `parameter` looks one up by name. Its inner `None` is for one that is no natural number.
    fn new(
        inputs: Vec<(String, Tensor<'static>)>,
        outputs: Vec<String>,
        parameter: impl Fn(&str) -> Option<Option<u64>>,
    ) -> Result<Self> {
        let [priority, timeout] = ["priority", "timeout"].map(|name| {
            let wrong = || {
                invalid(format!(
                    "the parameter {name:?} must be an integer from 0 up"
                ))
            };
            parameter(name).unwrap_or(Some(0)).ok_or_else(wrong)
        });
        let mut seen = std::collections::HashSet::new();
        if let Some(name) = outputs.iter().find(|&name| !seen.insert(name)) {
            return Err(invalid(format!("the output {name:?} is asked for twice")));
        }
        Ok(Self {
            inputs,
            outputs,
            priority: match priority? {
                0 => None,
                1 => Some(Priority::High),
                2 => Some(Priority::Medium),
                _ => Some(Priority::Low),
            },
            timeout: Some(Duration::from_micros(timeout?)).filter(|time| !time.is_zero()),
        })
    }
}

/// Whether so much text, and so many bytes to copy, take well under a millisecond.
pub(crate) fn is_brief(text_bytes: usize, bytes: usize) -> bool {
    text_bytes <= 32 << 10 && bytes <= 1 << 20
}

pub(crate) fn check_description(bytes: usize) -> Result<()> {
    if bytes <= MAX_DESCRIPTION_BYTES {
        return Ok(());
    }
    Err(Cause::TooLarge.because(format_args!(
        "without its tensors' elements, a request may have at most {}",
        ByteSize(MAX_DESCRIPTION_BYTES as u64)
    )))
}

fn check_parameters<'a>(names: impl IntoIterator<Item = &'a String>) -> Result<()> {
    let is_unsupported = |name: &&String| UNSUPPORTED_PARAMETERS.contains(&name.as_str());
    match names.into_iter().find(is_unsupported) {
        Some(name) => Err(invalid(format!("the parameter {name:?} is not supported"))),
        None => Ok(()),
    }
}

/// The protocol's name for a type.
pub(crate) fn datatype(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "BOOL",
        DType::U8 => "UINT8",
        DType::U16 => "UINT16",
        DType::U32 => "UINT32",
        DType::U64 => "UINT64",
        DType::I8 => "INT8",
        DType::I16 => "INT16",
        DType::I32 => "INT32",
        DType::I64 => "INT64",
        DType::F16 => "FP16",
        DType::BF16 => "BF16",
        DType::F32 => "FP32",
        DType::F64 => "FP64",
        _ => "INVALID",
    }
}

/// The type and shape that a request states for an input, once they are known to be possible.
struct Claim {
    dtype: DType,
    shape: Vec<usize>,
    bytes: usize,
}

impl Claim {
    /// Takes its size from `room`, which is what the request's tensors may still add up to.
    fn new(name_of_type: &str, shape: &[i64], room: &mut usize) -> Result<Self> {
        let types = DType::ALL.iter().copied();
        let Some(dtype) = types.clone().find(|&it| datatype(it) == name_of_type) else {
            let known = Vec::from_iter(types.map(datatype)).join(", ");
            let message = format!("the datatype {name_of_type:?} is not one of {known}");
            return Err(invalid(message));
        };
        let sizes: Result<Vec<usize>, _> = shape.iter().map(|&size| size.try_into()).collect();
        let shape =
            sizes.map_err(|_| invalid(format!("the shape {shape:?} has a negative size")))?;
        let bytes = byte_len(dtype, &shape)?;
        *room = room.checked_sub(bytes).ok_or_else(|| {
            Cause::TooLarge.because(format_args!(
                "{name_of_type} of shape {shape:?} is {}, which takes the request past its limit \
                 (--max-body)",
                ByteSize(bytes as u64)
            ))
        })?;
        Ok(Self {
            dtype,
            shape,
            bytes,
        })
    }

    fn fill(self, bytes: &[u8]) -> Result<Tensor<'static>> {
        let tensor = Tensor::from_bytes(self.dtype, self.shape, bytes)?;
        if self.dtype == DType::Bool {
            tensor.as_slice::<bool>()?;
        }
        Ok(tensor)
    }

    fn too_many(&self) -> Fault {
        let (shape, count) = (&self.shape, self.bytes / self.dtype.size());
        invalid(format!(
            "the shape {shape:?} has {count} elements, but more were given"
        ))
    }

    /// Appends an integer or a truth value.
    fn push(&self, value: i128, bytes: &mut Vec<u8>) -> Result<()> {
        let bits = 8 * self.dtype.size();
        let range = match self.dtype {
            DType::Bool => 0..2,
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => -1 << (bits - 1)..1 << (bits - 1),
            _ => 0..1 << bits,
        };
        if !range.contains(&value) {
            return Err(self.misfit(&value));
        }
        bytes.extend_from_slice(&value.to_le_bytes()[..self.dtype.size()]);
        Ok(())
    }

    fn misfit(&self, value: &dyn std::fmt::Display) -> Fault {
        invalid(format!("`{value}` is no {}", datatype(self.dtype)))
    }
}

/// A tensor's elements, not copied.
fn share(tensor: &Tensor<'static>) -> bytes::Bytes {
    struct Owner(Tensor<'static>);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }
    bytes::Bytes::from_owner(Owner(tensor.clone()))
}
