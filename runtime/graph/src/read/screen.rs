//! Looks a file over before it is decoded: says what it is if it is not ONNX, and enforces the
//! limits while nothing has been allocated. Two bytes of protobuf can decode to hundreds.

use coreloom_abi::{Error, Result};
use prost::encoding::{WireType, decode_key, decode_varint};

use crate::limits::{MAX_DECODED_BYTES, MAX_FILE_BYTES, MAX_NESTING, MAX_NODES};
use crate::proto;

/// How the small text file starts that Git leaves in place of a large one.
pub(super) const LFS_POINTER: &[u8] = b"version https://git-lfs";

pub(super) fn check(bytes: &[u8]) -> Result<()> {
    if let Some(what) = other_format(bytes) {
        return Err(Error::new(format!("not an ONNX model: {what}")));
    }
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Error::new(
            "an ONNX file cannot exceed 2 GiB; save the model with external data",
        ));
    }
    Tally::default().message(Kind::Model, bytes, 0)
}

fn other_format(bytes: &[u8]) -> Option<&'static str> {
    let at =
        |offset: usize, magic: &[u8]| bytes.get(offset..).is_some_and(|it| it.starts_with(magic));
    Some(match () {
        () if bytes.is_empty() => "the file is empty",
        () if at(0, LFS_POINTER) => {
            "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
        }
        () if at(4, b"\0\0\0\0{") => {
            "it is a safetensors file, which holds weights but no graph; export the model to ONNX"
        }
        () if at(0, b"GGUF") => "it is a GGUF file",
        () if at(0, b"PK\x03\x04") => {
            "it is a zip archive, as PyTorch checkpoints are; unpack it or export the model to ONNX"
        }
        () if at(0, b"\x1f\x8b") => "it is compressed with gzip; unpack it",
        () if at(4, b"TFL3") => "it is a TensorFlow Lite model",
        () if at(4, b"ORTM") => {
            "it is in ONNX Runtime's own format; use the `.onnx` file that it was made from"
        }
        () if at(0, b"<") || at(0, b"\n<!") => {
            "it is a web page or XML; if it was downloaded, fetch the raw file"
        }
        _ => return None,
    })
}

/// What a field holds, as far as memory and nesting go.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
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

#[derive(Default)]
struct Tally {
    nodes: usize,
    bytes: usize,
}

impl Tally {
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
                _ => self.add(size_of::<u64>())?,
            }
        }
        Ok(())
    }

    fn field(&mut self, kind: Kind, content: &[u8], depth: usize) -> Result<()> {
        self.add(kind.cost(content.len()))?;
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

    fn add(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        match self.bytes <= MAX_DECODED_BYTES {
            true => Ok(()),
            false => Err(Error::new(format!(
                "apart from raw weights, it would decode to more than the limit of {} GiB",
                MAX_DECODED_BYTES >> 30
            ))),
        }
    }
}
