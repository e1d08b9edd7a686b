//! The device's options and entries.

use std::sync::{Arc, Mutex};

use coreloom_abi::{
    Adapter, Datasheet, Device, EngineDevice, Link, OnnxModel, Plugin, Refusal, Result, Session,
    Setting,
};
use coreloom_graph::Graph;
use serde::Deserialize;

use crate::hardware::{Context, Kind, lock};
use crate::{query, session};

/// `Gpu(kind, index)`: the device that runs on a graphics processor.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpu {
    kind: Option<Kind>,
    index: usize,
    /// Shared by all its models, from when the first needs it.
    #[serde(skip)]
    context: Mutex<Option<Arc<Context>>>,
}

impl Plugin for Gpu {
    const NAME: &str = "Gpu";
    const SUMMARY: &str = "any graphics processor with a Vulkan driver, through wgpu";
    const OPTIONS: &str = "\
        kind: Discrete, Integrated, Virtual or Software; by default any, in that order\n\
        index: which of those, from 0 (default 0)";
}

impl Gpu {
    /// Opens the adapter, unless it is open and has not been lost.
    pub(crate) fn context(&self) -> Result<Arc<Context>> {
        let mut kept = lock(&self.context);
        let context = match kept.take().filter(|context| context.check().is_ok()) {
            Some(context) => context,
            None => Arc::new(Context::open(self.kind, self.index)?),
        };
        Ok(kept.insert(context).clone())
    }
}

impl Device for Gpu {
    fn query(&self, model: OnnxModel) -> Result<Vec<Refusal>> {
        query::refusals(&Graph::from_model(model)?)
    }

    fn estimate(&self, model: OnnxModel) -> Result<u64> {
        Ok(query::estimate(&Graph::from_model(model)?))
    }

    /// Orders of magnitude for each kind, and not measurements.
    fn link(&self) -> Option<Link> {
        let flops_per_second = match self.kind {
            Some(Kind::Discrete) => 5e12,
            Some(Kind::Software) => 1e9,
            _ => 1e12,
        };
        Some(Link {
            flops_per_second,
            bytes_per_second: 1e10,
            latency_seconds: 200e-6,
        })
    }

    fn datasheet(&self) -> Datasheet {
        let mut datasheet = Datasheet::default();
        datasheet.streams = Some(1..=session::RUNS_AT_ONCE);
        datasheet.best_batch = Some(match self.kind {
            Some(Kind::Software) => 1,
            Some(Kind::Integrated) => 8,
            _ => 32,
        });
        datasheet
    }

    fn probe(&self) -> Result<Adapter> {
        let context = self.context()?;
        Ok(Adapter::new(&context.name, context.kind == Kind::Software))
    }
}

impl EngineDevice for Gpu {
    fn compile(&self, model: OnnxModel, setting: &Setting) -> Result<Box<dyn Session>> {
        let (context, graph) = (self.context()?, Graph::from_model(model)?);
        Ok(Box::new(session::Loaded::new(
            context,
            graph,
            setting.memory_bytes,
        )?))
    }
}
