//! Writing outputs as JSON, and after it.

use std::collections::BTreeMap;

use bytes::Bytes;
use coreloom_abi::{DType, Element, Tensor, bf16, f16};
use coreloom_host::Outputs;
use serde::Serialize;

use crate::catalog::VERSION;
use crate::wire::{Result, datatype, share};

/// About as long as a float is written.
const BYTES_PER_NUMBER: usize = 12;
/// Enough to describe a few binary outputs.
const USUAL_TEXT_BYTES: usize = 512;

/// How a client wants its answer.
#[derive(Debug, PartialEq)]
pub struct Form {
    pub(super) id: Option<String>,
    pub(super) is_binary: bool,
    /// The outputs that have their own say in that.
    pub(super) exceptions: BTreeMap<String, bool>,
}

pub struct Reply {
    pub json: Vec<u8>,
    /// One for each binary output.
    pub binary: Vec<Bytes>,
}

/// A response, but for its `outputs`.
#[derive(Serialize)]
struct Head<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    model_name: &'a str,
    model_version: &'a str,
}

/// An output, but for its `data`.
#[derive(Serialize)]
struct Output<'a> {
    datatype: &'a str,
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<Parameters>,
    shape: &'a [usize],
}

#[derive(Serialize)]
struct Parameters {
    binary_data_size: usize,
}

impl Form {
    fn is_binary(&self, output: &str) -> bool {
        *self.exceptions.get(output).unwrap_or(&self.is_binary)
    }

    /// Roughly how much text the answer has.
    pub(crate) fn text_bytes(&self, outputs: &Outputs) -> usize {
        let as_text = outputs.iter().filter(|(name, _)| !self.is_binary(name));
        as_text.map(|(_, it)| it.len() * BYTES_PER_NUMBER).sum()
    }

    pub(crate) fn encode(&self, model: &str, outputs: &Outputs) -> Result<Reply> {
        let (mut text, mut binary) = (Vec::with_capacity(USUAL_TEXT_BYTES), Vec::new());
        let head = Head {
            id: self.id.as_deref(),
            model_name: model,
            model_version: VERSION,
        };
        write_with_list(&mut text, &head, "outputs");
        for (name, tensor) in outputs.iter() {
            let binary_data_size = tensor.as_bytes().len();
            let head = Output {
                datatype: datatype(tensor.dtype()),
                name,
                parameters: (self.is_binary(name)).then_some(Parameters { binary_data_size }),
                shape: tensor.shape(),
            };
            if head.parameters.is_some() {
                write(&mut text, &head);
                binary.push(share(tensor));
            } else {
                write_with_list(&mut text, &head, "data");
                write_elements(&mut text, tensor)?;
                close_list(&mut text);
            }
            text.push(b',');
        }
        close_list(&mut text);
        Ok(Reply { json: text, binary })
    }
}

fn write(text: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(text, value).expect("writing to memory cannot fail");
}

/// Writes an object, and leaves it open in a list that is its last field.
fn write_with_list(text: &mut Vec<u8>, object: &impl Serialize, field: &str) {
    write(text, object);
    text.pop();
    for part in [",\"", field, "\":["] {
        text.extend(part.as_bytes());
    }
}

/// Each of its items is followed by a comma.
fn close_list(text: &mut Vec<u8>) {
    text.pop_if(|last| *last == b',');
    text.extend(b"]}");
}

fn write_elements(text: &mut Vec<u8>, tensor: &Tensor) -> Result<()> {
    match tensor.dtype() {
        DType::F16 => write_each(text, tensor, |text, it: f16| float(text, it.to_f32())),
        DType::BF16 => write_each(text, tensor, |text, it: bf16| float(text, it.to_f32())),
        DType::F32 => write_each(text, tensor, float::<f32>),
        DType::F64 => write_each(text, tensor, float::<f64>),
        DType::I8 => write_plain::<i8>(text, tensor),
        DType::I16 => write_plain::<i16>(text, tensor),
        DType::I32 => write_plain::<i32>(text, tensor),
        DType::I64 => write_plain::<i64>(text, tensor),
        DType::U8 => write_plain::<u8>(text, tensor),
        DType::U16 => write_plain::<u16>(text, tensor),
        DType::U32 => write_plain::<u32>(text, tensor),
        DType::U64 => write_plain::<u64>(text, tensor),
        _ => write_plain::<bool>(text, tensor),
    }
}

fn write_plain<T: Element + Serialize>(text: &mut Vec<u8>, tensor: &Tensor) -> Result<()> {
    write_each(text, tensor, |text, element: T| write(text, &element))
}

fn write_each<T: Element>(
    text: &mut Vec<u8>,
    tensor: &Tensor,
    write: impl Fn(&mut Vec<u8>, T),
) -> Result<()> {
    for &element in tensor.as_slice()? {
        write(text, element);
        text.push(b',');
    }
    Ok(())
}

/// JSON has no numbers that are not finite. These strings are what protobuf's JSON has for them.
fn float<T: Serialize + Copy + Into<f64>>(text: &mut Vec<u8>, value: T) {
    match value.into() {
        wide if wide.is_finite() => write(text, &value),
        f64::INFINITY => write(text, &"Infinity"),
        f64::NEG_INFINITY => write(text, &"-Infinity"),
        _ => write(text, &"NaN"),
    }
}
