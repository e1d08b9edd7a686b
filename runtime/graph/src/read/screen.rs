//! Looks a file over before it is decoded, and enforces the limits while nothing has been allocated.

use coreloom_abi::{Error, Result};
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};

use super::lookalike::other_format;
use super::price::{Field, Kind};
use crate::limits::{Allowance, MAX_FILE_BYTES, MAX_NESTING, MAX_NODES, decoded};

pub(super) fn check(bytes: &[u8], allowance: Allowance) -> Result<()> {
    if let Some(what) = other_format(bytes) {
        return Err(Error::new(format!("not an ONNX model: {what}")));
    }
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Error::new(
            "an ONNX file cannot exceed 2 GiB; save the model with external data",
        ));
    }
    Tally::new(allowance).message(Kind::Model, bytes, 0)
}

/// About the memory that a clone of `message` takes, and its raw weights besides.
pub(super) fn weigh(kind: Kind, message: &impl Message) -> Result<usize> {
    let (bytes, mut tally) = (message.encode_to_vec(), Tally::new(decoded(MAX_FILE_BYTES)));
    tally.field(kind, &bytes, 0)?;
    Ok(kind.size() + tally.bytes.spent() + bytes.len())
}

struct Tally {
    nodes: usize,
    bytes: Allowance,
}

impl Tally {
    fn new(bytes: Allowance) -> Self {
        Self { nodes: 0, bytes }
    }

    /// `depth` counts the graphs around the message.
    fn message(&mut self, kind: Kind, mut bytes: &[u8], depth: usize) -> Result<()> {
        let (whole, malformed) = (bytes.len(), || {
            Error::new("not an ONNX model, or a damaged one")
        });
        // By field number, the length of each list so far.
        let mut lengths = [0; Field::NUMBERS];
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
            let (field, slots) = match kind.field(number) {
                Field::One(field) => (field, 1),
                Field::List(field) => (field, grow(&mut lengths[number as usize])),
            };
            let Some(content) = bytes.split_off(..len) else {
                return Err(match (kind, field) {
                    (Kind::Model, Kind::Graph | Kind::Function) => Error::new(format!(
                        "the file is truncated: it has {whole} bytes of at least {}; download or copy it again",
                        (whole - bytes.len()).saturating_add(len)
                    )),
                    _ => malformed(),
                });
            };
            self.bytes.spend(slots * field.size())?;
            if wire == WireType::LengthDelimited {
                self.field(field, content, depth)?;
            }
        }
        Ok(())
    }

    fn field(&mut self, kind: Kind, content: &[u8], depth: usize) -> Result<()> {
        self.bytes.spend(kind.cost(content))?;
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
            _ if !kind.has_fields() => Ok(()),
            _ => self.message(kind, content, depth + usize::from(kind == Kind::Graph)),
        }
    }
}

/// Adds an item to a list of this `length`, and gives the slots that a `Vec` would add for it.
fn grow(length: &mut u32) -> usize {
    *length += 1;
    match *length - 1 {
        0 => 4,
        full @ 4.. if full.is_power_of_two() => full as usize,
        _ => 0,
    }
}
