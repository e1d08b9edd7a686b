//! Looks a file over before it is decoded, and enforces the limits while nothing has been allocated.

use coreloom_abi::{Error, Result};
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};

use super::lookalike::other_format;
use crate::limits::{Allowance, DECODED, MAX_FILE_BYTES, MAX_NESTING, MAX_NODES};
use crate::proto;

pub(super) fn check(bytes: &[u8]) -> Result<()> {
    if let Some(what) = other_format(bytes) {
        return Err(Error::new(format!("not an ONNX model: {what}")));
    }
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Error::new(
            "an ONNX file cannot exceed 2 GiB; save the model with external data",
        ));
    }
    Tally::new().message(Kind::Model, bytes, 0)
}

/// About the memory that a clone of `message` takes, and its raw weights besides.
pub(super) fn weigh(kind: Kind, message: &impl Message) -> Result<usize> {
    let (bytes, mut tally) = (message.encode_to_vec(), Tally::new());
    tally.field(kind, &bytes, 0)?;
    Ok(tally.bytes.spent() + bytes.len())
}

/// What a field holds, as far as memory and nesting go.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    SparseTensor,
    /// Any other message. Its own fields are priced by its length.
    Small,
    Text,
    /// Packed integers, where one byte can become eight.
    Integers,
    /// Left in the mapped file, or skipped.
    Raw,
    /// Copied as it is.
    Floats,
    /// Training information, which holds graphs but is never used.
    Training,
}

impl Kind {
    /// The numbers are those of `onnx-ml.proto`.
    fn field(self, number: u32) -> Self {
        match (self, number) {
            (Self::Model, 7) | (Self::Attribute, 6 | 11) | (Self::Training, 1 | 2) => Self::Graph,
            (Self::Model, 20) => Self::Training,
            (Self::Model, 25) => Self::Function,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Node, 5) | (Self::Function, 11) => Self::Attribute,
            (Self::Graph, 5) | (Self::Attribute, 5 | 10) | (Self::SparseTensor, 1 | 2) => {
                Self::Tensor
            }
            (Self::Graph, 15) | (Self::Attribute, 22 | 23) => Self::SparseTensor,
            (Self::Model, 26) | (Self::Graph, 11..=14) | (Self::Function, 12) => Self::Small,
            (Self::Node, 10) | (Self::Attribute, 14 | 15) => Self::Small,
            (Self::Tensor, 9) => Self::Raw,
            (Self::Tensor, 4 | 10) | (Self::Attribute, 7) => Self::Floats,
            (Self::Tensor, 1 | 5 | 7 | 11) | (Self::Attribute, 8) | (Self::SparseTensor, 3) => {
                Self::Integers
            }
            _ => Self::Text,
        }
    }

    /// About the most memory that a field of `len` bytes decodes to, without messages inside it.
    fn cost(self, len: usize) -> usize {
        match self {
            Self::Raw => 0,
            Self::Floats => len,
            Self::Integers => len * 8,
            Self::Text => len + size_of::<proto::StringStringEntryProto>(),
            Self::Small => size_of::<proto::ValueInfoProto>() + len * 32,
            Self::Node => size_of::<proto::NodeProto>(),
            _ => size_of::<proto::TensorProto>(),
        }
    }
}

struct Tally {
    nodes: usize,
    bytes: Allowance,
}

impl Tally {
    fn new() -> Self {
        let (nodes, bytes) = (0, DECODED);
        Self { nodes, bytes }
    }

    /// `depth` counts the graphs around the message.
    fn message(&mut self, kind: Kind, mut bytes: &[u8], depth: usize) -> Result<()> {
        let (whole, malformed) = (bytes.len(), || {
            Error::new("not an ONNX model, or a damaged one")
        });
        while !bytes.is_empty() {
            let (number, wire) = decode_key(&mut bytes).map_err(|_| malformed())?;
            let len = match wire {
                WireType::Varint => decode_varint(&mut bytes).map(|_| 0),
                WireType::LengthDelimited => decode_varint(&mut bytes),
                WireType::ThirtyTwoBit => Ok(4),
                WireType::SixtyFourBit => Ok(8),
                WireType::StartGroup | WireType::EndGroup => return Err(malformed()),
            };
            let len = usize::try_from(len.map_err(|_| malformed())?).map_err(|_| malformed())?;
            let field = kind.field(number);
            let Some(content) = bytes.split_off(..len) else {
                return Err(match (kind, field) {
                    (Kind::Model, Kind::Graph | Kind::Function) => Error::new(format!(
                        "the file is truncated: it has {whole} bytes of at least {}; download or copy it again",
                        (whole - bytes.len()).saturating_add(len)
                    )),
                    _ => malformed(),
                });
            };
            match wire {
                WireType::LengthDelimited => self.field(field, content, depth)?,
                _ => self.bytes.spend(size_of::<u64>())?,
            }
        }
        Ok(())
    }

    fn field(&mut self, kind: Kind, content: &[u8], depth: usize) -> Result<()> {
        self.bytes.spend(kind.cost(content.len()))?;
        self.nodes += usize::from(kind == Kind::Node);
        if self.nodes > MAX_NODES {
            return Err(Error::new(format!(
                "it has more than the limit of {MAX_NODES} nodes"
            )));
        }
        match kind {
            Kind::Graph if depth > MAX_NESTING => Err(Error::new(format!(
                "its subgraphs nest deeper than the limit of {MAX_NESTING}"
            ))),
            Kind::Small | Kind::Text | Kind::Integers | Kind::Raw | Kind::Floats => Ok(()),
            _ => self.message(kind, content, depth + usize::from(kind == Kind::Graph)),
        }
    }
}
