//! Runs several ONNX models in one process, each on the cores and devices it should have.
//!
//! ```no_run
//! use coreloom::{Host, Tensor};
//!
//! let host = Host::from_file("host.ron")?;
//! let photos = host.model("photos")?;
//! let pixels = vec![0.5f32; 3 * 224 * 224];
//! let outputs = photos.run([("image", Tensor::from_slice([1, 3, 224, 224], &pixels)?)])?;
//! let logits: &[f32] = outputs[0].as_slice()?;
//! # Ok::<(), coreloom::Error>(())
//! ```

#![forbid(unsafe_code)]

mod built_in;

use std::ops::Deref;
use std::path::Path;

pub use built_in::built_in_plugins;
pub use coreloom_abi::{CpuId, CpuSet, DType, Element, Priority, Tensor, bf16, f16};
pub use coreloom_graph::{Dim, Value};
pub use coreloom_host::{
    Block, Config, ConfigError, Context, Cost, Detail, Error, ErrorKind, Input, MemoryUse, Model,
    Options, Outputs, Plan, Pool, Properties, Recording, Request, Result, Setup, Statistics,
    Timing,
};
pub use coreloom_host::{config, npy, plugins::Plugins, report::StepReport};
pub use coreloom_topology::Topology;

/// Files that `hf://` names stand for.
pub mod hub {
    pub use coreloom_hub::{Error, fetch_file, fetch_model, is_hub_name};
}

/// Models, pools and the workers that they share. Cloning is cheap.
///
/// It stops when its last handle is dropped, and its models, pools and requests are handles too.
#[derive(Clone, Debug)]
pub struct Host(coreloom_host::Host);

impl Host {
    /// Starts from a RON file, and returns when every model is ready. A bare `.onnx` path or
    /// `hf://` name stands for a host with one model, named `model`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::new(Config::from_file(path)?)
    }

    /// Starts from a config, and returns when every model is ready.
    pub fn new(config: Config) -> Result<Self> {
        Self::with_setup(config, Setup::new(built_in_plugins()))
    }

    /// The same with other plugins linked in, other variables, or another machine assumed.
    pub fn with_setup(config: Config, setup: Setup) -> Result<Self> {
        coreloom_host::Host::start(config, setup).map(Self)
    }
}

/// Only starting a host depends on which plugins are linked in.
impl Deref for Host {
    type Target = coreloom_host::Host;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
