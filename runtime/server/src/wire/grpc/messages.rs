//! The messages of `inference.GRPCInferenceService`, with the fields that are used. Those that
//! HTTP has as JSON too are `Serialize`.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::{Message, Oneof};
use serde::Serialize;

/// The answer of `ServerLive`, `ServerReady` and `ModelReady`.
#[derive(Message)]
pub struct Flag {
    #[prost(bool, tag = "1")]
    pub value: bool,
}

/// A `grpc.health.v1.HealthCheckResponse`.
#[derive(Message)]
pub struct Health {
    #[prost(int32, tag = "1")]
    status: i32,
}

impl Health {
    pub fn new(is_serving: bool) -> Self {
        let status = if is_serving { 1 } else { 2 };
        Self { status }
    }
}

/// The question of `ModelReady`, `ModelMetadata` and `ModelConfig`.
#[derive(Message)]
pub struct ModelQuery {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
}

#[derive(Message, Serialize)]
pub struct ServerMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(string, repeated, tag = "3")]
    pub extensions: Vec<String>,
}

#[derive(Message, Serialize)]
pub struct ModelMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "2")]
    pub versions: Vec<String>,
    #[prost(string, tag = "3")]
    pub platform: String,
    #[prost(message, repeated, tag = "4")]
    pub inputs: Vec<TensorMetadata>,
    #[prost(message, repeated, tag = "5")]
    pub outputs: Vec<TensorMetadata>,
}

/// Also an output of [`InferResponse`], whose elements are apart from it.
#[derive(Message, Serialize)]
pub struct TensorMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub datatype: String,
    #[prost(int64, repeated, tag = "3")]
    pub shape: Vec<i64>,
}

#[derive(Message)]
pub struct InferRequest {
    #[prost(string, tag = "1")]
    pub model: String,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(string, tag = "3")]
    pub id: String,
    #[prost(btree_map = "string, message", tag = "4")]
    pub parameters: BTreeMap<String, Parameter>,
    #[prost(message, repeated, tag = "5")]
    pub inputs: Vec<Input>,
    #[prost(message, repeated, tag = "6")]
    pub outputs: Vec<RequestedOutput>,
    #[prost(bytes = "bytes", repeated, tag = "7")]
    pub raw_contents: Vec<Bytes>,
}

#[derive(Message)]
pub struct Input {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub datatype: String,
    #[prost(int64, repeated, tag = "3")]
    pub shape: Vec<i64>,
    #[prost(btree_map = "string, message", tag = "4")]
    pub parameters: BTreeMap<String, Parameter>,
    /// An `InferTensorContents`, not yet parsed. Protobuf lets a message come in several parts.
    #[prost(bytes = "bytes", repeated, tag = "5")]
    pub contents: Vec<Bytes>,
}

#[derive(Message)]
pub struct RequestedOutput {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(btree_map = "string, message", tag = "2")]
    pub parameters: BTreeMap<String, Parameter>,
}

#[derive(PartialEq, Message)]
pub struct Parameter {
    /// `None` for a parameter of another type.
    #[prost(oneof = "Integer", tags = "2, 5")]
    pub integer: Option<Integer>,
}

#[derive(PartialEq, Oneof)]
pub enum Integer {
    #[prost(int64, tag = "2")]
    Signed(i64),
    #[prost(uint64, tag = "5")]
    Unsigned(u64),
}

/// Without `raw_output_contents`, which are sent after it.
#[derive(Message)]
pub struct InferResponse {
    #[prost(string, tag = "1")]
    pub model: String,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(string, tag = "3")]
    pub id: String,
    #[prost(message, repeated, tag = "5")]
    pub outputs: Vec<TensorMetadata>,
}

#[derive(Message)]
pub struct IndexQuery {
    #[prost(bool, tag = "2")]
    pub ready: bool,
}

#[derive(Message)]
pub struct Index {
    #[prost(message, repeated, tag = "1")]
    pub models: Vec<IndexEntry>,
}

#[derive(Message, Serialize)]
pub struct IndexEntry {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(string, tag = "3")]
    pub state: String,
    #[prost(string, tag = "4")]
    pub reason: String,
}

/// The question of `RepositoryModelLoad` and `RepositoryModelUnload`.
#[derive(Message)]
pub struct Control {
    #[prost(string, tag = "2")]
    pub model: String,
    #[prost(btree_map = "string, bytes", tag = "3")]
    pub parameters: BTreeMap<String, Vec<u8>>,
}

#[derive(Message)]
pub struct ConfigResponse {
    #[prost(message, optional, tag = "1")]
    pub config: Option<ModelConfig>,
}

/// As much of Triton's model configuration as its clients need to make a request.
#[derive(Message, Serialize)]
pub struct ModelConfig {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    platform: String,
    /// Always 0, which means that the `dims` are whole shapes.
    #[prost(int32, tag = "4")]
    max_batch_size: i32,
    #[prost(message, repeated, tag = "5")]
    input: Vec<ConfigInput>,
    #[prost(message, repeated, tag = "6")]
    output: Vec<ConfigOutput>,
}

#[derive(Message, Serialize)]
struct ConfigInput {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int32, tag = "2")]
    #[serde(serialize_with = "type_name")]
    data_type: i32,
    #[prost(int64, repeated, tag = "4")]
    dims: Vec<i64>,
}

#[derive(Message, Serialize)]
struct ConfigOutput {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int32, tag = "2")]
    #[serde(serialize_with = "type_name")]
    data_type: i32,
    #[prost(int64, repeated, tag = "3")]
    dims: Vec<i64>,
}

/// The configuration's types, by their numbers.
const TYPES: [&str; 15] = [
    "INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "STRING", "BF16",
];

fn type_name<S: serde::Serializer>(number: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("TYPE_{}", TYPES[*number as usize]))
}

impl From<ModelMetadata> for ModelConfig {
    fn from(model: ModelMetadata) -> Self {
        let number = |name: &str| TYPES.iter().position(|it| *it == name).unwrap_or(0) as i32;
        let input = |tensor: TensorMetadata| ConfigInput {
            name: tensor.name,
            data_type: number(&tensor.datatype),
            dims: tensor.shape,
        };
        let output = |tensor: TensorMetadata| ConfigOutput {
            name: tensor.name,
            data_type: number(&tensor.datatype),
            dims: tensor.shape,
        };
        Self {
            name: model.name,
            platform: model.platform,
            max_batch_size: 0,
            input: model.inputs.into_iter().map(input).collect(),
            output: model.outputs.into_iter().map(output).collect(),
        }
    }
}
