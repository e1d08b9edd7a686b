//! What the user asks for: the RON file as plain data, which code can build too.

mod choice;
mod environment;
mod error;
mod memory;
mod model;
mod read;
mod source;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;

use coreloom_abi::CpuSet;
use serde::Deserialize;

pub use choice::{Place, PluginChoice};
pub use coreloom_abi::Priority;
pub use environment::Environment;
pub use error::{ConfigError, Location};
pub use model::{AutoOptions, Batch, Hint, ModelConfig, Queue, RunOn, Traffic, WhenFull, WhenLate};
pub use values::ByteSize;

/// Everything that one host is asked to do.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename = "Host", default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Plugin libraries to load: paths, or names to search for.
    pub plugins: Vec<PathBuf>,
    /// A ceiling for the whole host.
    pub cpus: Option<CpuSet>,
    /// Where loading, compiling and serving run.
    pub host_cpus: Option<CpuSet>,
    /// The budget for weights and working memory. By default, the cgroup's limit.
    pub memory: Option<ByteSize>,
    /// Devices beside the default ones, or in their place.
    #[serde(deserialize_with = "values::named")]
    pub devices: BTreeMap<String, DeviceConfig>,
    #[serde(deserialize_with = "values::named")]
    pub models: BTreeMap<String, ModelConfig>,
    #[serde(deserialize_with = "values::named")]
    pub pools: BTreeMap<String, PoolConfig>,
    #[serde(skip)]
    source: source::Source,
}

impl Config {
    /// The name of the only model of a host that a bare model path stands for.
    const SOLE_MODEL: &str = "model";

    /// A host with no models.
    pub fn new() -> Self {
        Self::default()
    }

    pub fn with_model(mut self, name: impl Into<String>, model: ModelConfig) -> Self {
        self.models.insert(name.into(), model);
        self
    }

    pub fn with_device(mut self, name: impl Into<String>, device: DeviceConfig) -> Self {
        self.devices.insert(name.into(), device);
        self
    }

    pub fn with_pool(mut self, name: impl Into<String>, pool: PoolConfig) -> Self {
        self.pools.insert(name.into(), pool);
        self
    }

    pub(crate) fn check_numbers(&self) -> Result<(), ConfigError> {
        self.models.iter().try_for_each(|(name, model)| {
            let fail = |fault| ConfigError::new(format!("model {name:?}: {fault}"));
            model.check_numbers().map_err(fail)
        })
    }
}

/// One device: a driver, and the limits that the user puts on it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename = "Device", deny_unknown_fields)]
#[non_exhaustive]
pub struct DeviceConfig {
    pub driver: PluginChoice,
    /// A model that needs more is cut to fit.
    pub memory: Option<ByteSize>,
    /// Intersected with the CPUs of each model that runs here.
    pub cpus: Option<CpuSet>,
    /// If not empty, the only operators that the device may take.
    #[serde(default)]
    pub supported_ops: Vec<String>,
    #[serde(default)]
    pub unsupported_ops: Vec<String>,
}

impl DeviceConfig {
    pub fn new(driver: PluginChoice) -> Self {
        Self {
            driver,
            memory: None,
            cpus: None,
            supported_ops: Vec::new(),
            unsupported_ops: Vec::new(),
        }
    }
}

/// A place of its own, for the application's loops or for several models.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename = "Pool", default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PoolConfig {
    /// Alternatives, best first. Empty means the default placer.
    #[serde(deserialize_with = "choice::one_or_many")]
    pub place: Vec<Place>,
    /// `None` means the default splitter.
    pub split: Option<PluginChoice>,
    pub priority: Priority,
}
