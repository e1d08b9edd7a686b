//! The device's options and entries.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use coreloom_abi::{
    Adapter, Device, EngineDevice, Error, Link, OnnxModel, Plugin, Refusal, Result, Session,
    Setting,
};
use coreloom_graph::Graph;
use serde::Deserialize;

use crate::api::Runtime;
use crate::providers::{self, Provider, Settings};
use crate::{query, session};

/// `OnnxRuntime(library, providers)`: the device that runs on the user's own ONNX Runtime.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OnnxRuntime {
    library: PathBuf,
    providers: Vec<String>,
    provider_options: BTreeMap<String, Settings>,
}

impl Default for OnnxRuntime {
    fn default() -> Self {
        Self {
            library: libloading::library_filename("onnxruntime").into(),
            providers: Vec::new(),
            provider_options: BTreeMap::new(),
        }
    }
}

impl Plugin for OnnxRuntime {
    const NAME: &str = "OnnxRuntime";
    const SUMMARY: &str = "your own ONNX Runtime, with its execution providers";
    const OPTIONS: &str = "\
        library: its file, or a name for the system to find (default \"libonnxruntime.so\")\n\
        providers: execution providers to try before its CPU one, as in [\"CUDA\"]\n\
        provider_options: their settings, as in {\"CUDA\": {\"device_id\": \"1\"}}";

    fn open(&mut self, folder: &Path) -> Result<()> {
        // The loader searches for a bare name, and never beside the config.
        let beside = folder.join(&self.library);
        if self.library.components().count() > 1 || beside.is_file() {
            self.library = std::path::absolute(beside).map_err(Error::new)?;
        }
        let is_stray = |name: &&String| !self.providers.contains(name);
        match self.provider_options.keys().find(is_stray) {
            Some(name) => Err(Error::new(format!(
                "`provider_options` names {name:?}, which `providers` does not list"
            ))),
            None => Ok(()),
        }
    }
}

impl OnnxRuntime {
    fn connect(&self) -> Result<(Runtime, Vec<Provider>)> {
        let runtime = Runtime::get(&self.library)?;
        let chosen = providers::choose(runtime, &self.providers, &self.provider_options)?;
        Ok((runtime, chosen))
    }
}

impl Device for OnnxRuntime {
    fn query(&self, model: OnnxModel) -> Result<Vec<Refusal>> {
        let runtime = Runtime::get(&self.library)?;
        Ok(query::refusals(runtime, &Graph::from_model(model)?))
    }

    fn estimate(&self, model: OnnxModel) -> Result<u64> {
        Ok(Graph::from_model(model)?.weight_bytes())
    }

    fn link(&self) -> Option<Link> {
        providers::link(self.providers.first()?)
    }

    fn probe(&self) -> Result<Adapter> {
        self.connect().map(|_| Adapter::default())
    }
}

impl EngineDevice for OnnxRuntime {
    fn compile(&self, model: OnnxModel, setting: &Setting) -> Result<Box<dyn Session>> {
        let (runtime, providers) = self.connect()?;
        let graph = Graph::from_model(model)?;
        let loaded = session::Loaded::new(runtime, graph, &providers, setting.threads)?;
        Ok(Box::new(loaded))
    }
}
