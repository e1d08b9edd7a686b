//! Reads ONNX: decodes the file, inlines functions, finds the weights and builds the graph.

mod external;
mod import;
mod inline;
mod lookalike;
mod order;
mod price;
mod screen;
mod tensor;
#[cfg(test)]
mod tests;

use std::path::Path;

use coreloom_abi::{Bytes, Error, OnnxModel, Result};
use prost::Message;

use crate::Graph;
use crate::limits::{Allowance, MAX_FILE_BYTES, OPSETS, decoded};
use crate::mapping::Mapping;
use crate::proto::ModelProto;
pub use external::Resolver;
use external::Weights;
pub(crate) use import::value_type;

impl Graph {
    /// Reads an `.onnx` file and infers types and shapes. Weights are mapped, not read.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path.as_ref(), &[])
    }

    /// The same, with the `overridable` weights as inputs that have [defaults](Self::defaults).
    pub fn load_with(path: &Path, overridable: &[String]) -> Result<Self> {
        let load = || {
            let file = Mapping::open(path).map_err(Error::new)?;
            read(file.bytes(), Weights::beside(path, file), overridable)
        };
        load().map_err(|error| error.context(path.display()))
    }

    /// Like [`load`](Self::load), from the contents of a file that has no external data.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        read(bytes.into(), Weights::given(Vec::new()), &[])
    }

    /// Like [`load_with`](Self::load_with), from the contents of a file.
    pub fn from_bytes_with(bytes: Bytes, data: Resolver, overridable: &[String]) -> Result<Self> {
        read(bytes, Weights::resolved_by(data), overridable)
    }

    /// Undoes [`to_model`](Self::to_model). Types and shapes are taken as stated, and each weight
    /// is held by its constant alone.
    pub fn from_model(model: OnnxModel) -> Result<Self> {
        // Its own size says nothing: the host made it from a file that was within the limits.
        let proto = decode_within(model.proto, decoded(MAX_FILE_BYTES))?;
        import::model(proto, Weights::given(model.weights), &[])
    }
}

/// The external data files that the model at `path` names, relative to its folder, sorted and
/// once each. They need not exist. A name that leads out of the folder is an error.
pub fn external_files(path: impl AsRef<Path>) -> Result<Vec<String>> {
    let path = path.as_ref();
    let list = || {
        let file = Mapping::open(path).map_err(Error::new)?;
        external::locations(&decode(file.bytes())?)
    };
    list().map_err(|error| error.context(path.display()))
}

fn read(bytes: Bytes, weights: Weights, overridable: &[String]) -> Result<Graph> {
    let mut model = decode(bytes)?;
    check_opset(&model)?;
    inline::functions(&mut model)?;
    let mut graph = import::model(model, weights, overridable)?;
    graph.infer()?;
    Ok(graph)
}

fn decode(bytes: Bytes) -> Result<ModelProto> {
    let allowance = decoded(bytes.len());
    decode_within(bytes, allowance)
}

fn decode_within(bytes: Bytes, allowance: Allowance) -> Result<ModelProto> {
    screen::check(&bytes, allowance)?;
    let damaged = |error| Error::new(format!("not an ONNX model, or a damaged one: {error}"));
    ModelProto::decode(bytes).map_err(damaged)
}

/// Old opsets are judged later, node by node, since many operators have not changed since.
fn check_opset(model: &ModelProto) -> Result<()> {
    let newest = *OPSETS.end();
    let mut standard = model
        .opset_import
        .iter()
        .filter(|it| import::domain(it.domain()).is_empty());
    match standard.find(|import| import.version() > newest) {
        Some(import) => Err(Error::new(format!(
            "its opset is {}, and the newest that is understood is {newest}; export it with an older one",
            import.version()
        ))),
        None => Ok(()),
    }
}
