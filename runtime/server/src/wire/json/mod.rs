//! Inference requests and responses as JSON, with or without binary tensors after it.

mod data;
mod reply;

use std::collections::BTreeMap;

use coreloom_abi::Tensor;
use coreloom_graph::Value;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Claim, Inference, Result, check_parameters, is_brief};
use crate::fault::invalid;
pub use reply::{Form, Reply};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Deserialize)]
#[serde(expecting = "an object with `inputs`")]
struct Request {
    id: Option<String>,
    #[serde(default)]
    parameters: Parameters,
    inputs: Vec<Input>,
    outputs: Option<Vec<Output>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name`, `shape`, `datatype` and `data`")]
struct Input {
    name: String,
    shape: Vec<i64>,
    datatype: String,
    #[serde(default)]
    parameters: Parameters,
    /// Which of the texts that [`data::cut_out`] took.
    data: Option<usize>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `name`")]
struct Output {
    name: String,
    #[serde(default)]
    parameters: Parameters,
}

#[derive(Default, Deserialize)]
struct Parameters(Option<BTreeMap<String, serde_json::Value>>);

impl Parameters {
    fn get(&self, name: &str) -> Option<&serde_json::Value> {
        self.0.as_ref()?.get(name).filter(|value| !value.is_null())
    }

    fn check(&self) -> Result<()> {
        check_parameters(self.0.iter().flat_map(BTreeMap::keys))
    }

    fn flag(&self, name: &str) -> Result<Option<bool>> {
        let wrong = || invalid(format!("the parameter {name:?} must be true or false"));
        let flag = self.get(name).map(|it| it.as_bool().ok_or_else(wrong));
        flag.transpose()
    }
}

/// Reads a body whose first `json_length` bytes are JSON, or else all. Its tensors may add up to
/// `limit` bytes.
pub fn decode(body: &[u8], json_length: Option<usize>, limit: usize) -> Result<(Inference, Form)> {
    let Some((text, mut binary)) = body.split_at_checked(json_length.unwrap_or(body.len())) else {
        return Err(invalid(format_args!(
            "Inference-Header-Content-Length is more than the body's {} bytes",
            body.len()
        )));
    };
    let (description, data) = data::cut_out(text)?;
    let request: Request = parse(&description)?;
    request.parameters.check()?;

    let (mut inputs, mut room) = (Vec::new(), limit);
    for input in request.inputs {
        let tensor = input.tensor(&data, &mut binary, &mut room);
        let tensor = tensor.map_err(|fault| fault.of_input(&input.name))?;
        inputs.push((input.name, tensor));
    }
    if !binary.is_empty() {
        let message = format!("{} bytes after the JSON belong to no input", binary.len());
        return Err(invalid(message));
    }

    let mut form = Form {
        id: request.id,
        is_binary: request.parameters.flag("binary_data_output")? == Some(true),
        exceptions: BTreeMap::new(),
    };
    let mut outputs = Vec::new();
    for Output { name, parameters } in request.outputs.unwrap_or_default() {
        parameters.check()?;
        let is_binary = parameters.flag("binary_data")?;
        (form.exceptions).extend(is_binary.map(|it| (name.clone(), it)));
        outputs.push(name);
    }
    let number = |name: &str| request.parameters.get(name).map(|it| it.as_u64());
    Ok((Inference::new(inputs, outputs, number)?, form))
}

/// Only the priority and the timeout, if `text` is JSON that is quick to read.
pub(crate) fn preview(text: &[u8]) -> Option<Inference> {
    #[derive(Deserialize)]
    struct Preview {
        parameters: Parameters,
    }
    let text = is_brief(text.len(), 0).then_some(text)?;
    let Preview { parameters } = parse(text).ok()?;
    let number = |name: &str| parameters.get(name).map(|it| it.as_u64());
    Inference::new(Vec::new(), Vec::new(), number).ok()
}

/// Reads a body that is nothing but the elements of a model's only input.
pub fn decode_raw(body: &[u8], declared: &[Value]) -> Result<(Inference, Form)> {
    let is_open = |dim: &&coreloom_graph::Dim| dim.fixed().is_none();
    let known = match declared {
        [only] => only.dtype().zip(only.shape.as_ref()),
        _ => None,
    };
    let Some((dtype, dims)) = known.filter(|(_, dims)| dims.iter().filter(is_open).count() < 2)
    else {
        let message = "a body without JSON needs a model of one input, with at most one open size";
        return Err(invalid(message));
    };
    let fixed = dims.iter().filter_map(|dim| dim.fixed());
    let open = body.len() / fixed.fold(dtype.size(), usize::saturating_mul).max(1);
    let claim = Claim {
        dtype,
        shape: dims.iter().map(|dim| dim.fixed().unwrap_or(open)).collect(),
        bytes: body.len(),
    };
    let name = &declared[0].name;
    let tensor = claim.fill(body).map_err(|fault| fault.of_input(name))?;
    let form = Form {
        id: None,
        is_binary: true,
        exceptions: BTreeMap::new(),
    };
    let inference = Inference::new(vec![(name.clone(), tensor)], Vec::new(), |_| None)?;
    Ok((inference, form))
}

pub(crate) fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    serde_json::from_slice(text).map_err(|error| invalid(format!("the request's JSON: {error}")))
}

impl Input {
    fn tensor(
        &self,
        data: &[&[u8]],
        binary: &mut &[u8],
        room: &mut usize,
    ) -> Result<Tensor<'static>> {
        self.parameters.check()?;
        let claim = Claim::new(&self.datatype, &self.shape, room)?;
        let text = self.data.and_then(|index| data.get(index));
        match (text, self.parameters.get("binary_data_size")) {
            (Some(text), None) => {
                let bytes = data::elements(text, &claim)?;
                claim.fill(&bytes)
            }
            (None, Some(size)) => {
                let own = size.as_u64().and_then(|it| binary.split_off(..it as usize));
                claim.fill(own.ok_or_else(|| {
                    invalid(format_args!(
                        "its binary_data_size is {size}, but {} bytes are left after the JSON, \
                         whose length is Inference-Header-Content-Length",
                        binary.len()
                    ))
                })?)
            }
            _ => Err(invalid(
                "it needs either `data` or the parameter `binary_data_size`",
            )),
        }
    }
}
