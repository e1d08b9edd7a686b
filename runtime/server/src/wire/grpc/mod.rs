//! `ModelInfer`'s request and response.

mod contents;
mod fields;
pub(crate) mod messages;

use bytes::Bytes;
use coreloom_abi::Tensor;
use coreloom_host::Outputs;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::{Claim, Inference, Result, check_description, check_parameters, datatype, share};
use crate::catalog::VERSION;
use crate::fault::invalid;
use fields::{Field, next_field};
use messages::{InferRequest, InferResponse, Input, Integer, Parameter, TensorMetadata};

/// The field of a response that holds an output's elements.
const RAW_OUTPUT_CONTENTS: u32 = 6;

/// Whom a request is for, and what its answer must be called.
#[derive(Debug, PartialEq)]
pub struct Address {
    pub model: String,
    pub version: String,
    pub id: String,
}

/// Reads a `ModelInferRequest`, whose tensors may add up to `limit` bytes.
pub fn decode(message: Bytes, limit: usize) -> Result<(Address, Inference)> {
    measure(&message)?;
    let request: InferRequest = parse(message)?;
    check_parameters(request.parameters.keys())?;
    let (raw, count) = (&request.raw_contents, request.inputs.len());
    if !raw.is_empty() && raw.len() != count {
        let message = format!("{count} inputs have {} raw_input_contents", raw.len());
        return Err(invalid(message));
    }

    let (mut inputs, mut room) = (Vec::new(), limit);
    for (index, input) in request.inputs.into_iter().enumerate() {
        let tensor = tensor(&input, raw.get(index), &mut room);
        let tensor = tensor.map_err(|fault| fault.of_input(&input.name))?;
        inputs.push((input.name, tensor));
    }
    let mut outputs = Vec::new();
    for output in request.outputs {
        check_parameters(output.parameters.keys())?;
        outputs.push(output.name);
    }
    let number = |name: &str| request.parameters.get(name).map(natural_number);
    let address = Address {
        model: request.model,
        version: request.version,
        id: request.id,
    };
    Ok((address, Inference::new(inputs, outputs, number)?))
}

/// Only the model's name, the priority and the timeout, which are quick to read at any size.
pub(crate) fn preview(message: Bytes) -> Result<(String, Inference)> {
    measure(&message)?;
    let request: InferRequest = parse(message)?;
    let number = |name: &str| request.parameters.get(name).map(natural_number);
    let inference = Inference::new(Vec::new(), Vec::new(), number)?;
    Ok((request.model, inference))
}

pub(crate) fn parse<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(invalid)
}

/// Checks the size of the description, by what lies between the tensors' elements.
fn measure(message: &[u8]) -> Result<()> {
    let (mut rest, mut elements) = (message, 0);
    while let Some(field) = next_field(&mut rest)? {
        match field {
            (7, Field::Bytes(raw)) => elements += raw.len(),
            (5, Field::Bytes(mut input)) => {
                while let Some(field) = next_field(&mut input)? {
                    if let (5, Field::Bytes(contents)) = field {
                        elements += contents.len();
                    }
                    check_description(message.len() - rest.len() - input.len() - elements)?;
                }
            }
            _ => {}
        }
        check_description(message.len() - rest.len() - elements)?;
    }
    Ok(())
}

fn natural_number(parameter: &Parameter) -> Option<u64> {
    match *parameter.integer.as_ref()? {
        Integer::Signed(number) => number.try_into().ok(),
        Integer::Unsigned(number) => Some(number),
    }
}

fn tensor(input: &Input, raw: Option<&Bytes>, room: &mut usize) -> Result<Tensor<'static>> {
    check_parameters(input.parameters.keys())?;
    let claim = Claim::new(&input.datatype, &input.shape, room)?;
    match raw {
        Some(_) if input.contents.iter().any(|part| !part.is_empty()) => {
            Err(invalid("it has both contents and raw_input_contents"))
        }
        Some(raw) => claim.fill(raw),
        None => {
            let bytes = contents::elements(&input.contents, &claim)?;
            claim.fill(&bytes)
        }
    }
}

impl Address {
    /// The pieces of a `ModelInferResponse`. The outputs' elements are not copied.
    pub(crate) fn reply(self, outputs: &Outputs) -> Vec<Bytes> {
        let describe = |(name, tensor): (&str, &Tensor)| TensorMetadata {
            name: name.to_owned(),
            datatype: datatype(tensor.dtype()).to_owned(),
            shape: tensor.shape().iter().map(|&size| size as i64).collect(),
        };
        let response = InferResponse {
            model: self.model,
            version: VERSION.to_owned(),
            id: self.id,
            outputs: outputs.iter().map(describe).collect(),
        };
        let (mut pieces, mut between) = (Vec::new(), response.encode_to_vec());
        for (_, tensor) in outputs.iter() {
            encode_key(RAW_OUTPUT_CONTENTS, WireType::LengthDelimited, &mut between);
            encode_varint(tensor.as_bytes().len() as u64, &mut between);
            pieces.extend([std::mem::take(&mut between).into(), share(tensor)]);
        }
        pieces.push(between.into());
        pieces.retain(|piece| !piece.is_empty());
        pieces
    }
}
