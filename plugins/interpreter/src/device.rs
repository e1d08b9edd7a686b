//! The device's entries.

use coreloom_abi::{
    DType, Datasheet, Device, EngineDevice, OnnxModel, Plugin, Refusal, Result, Session, Setting,
};
use coreloom_graph::{Graph, Node, ValueId};
use serde::Deserialize;

use crate::{lower, session};

/// `Interpreter()`: the device for operators that others lack.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Interpreter {}

impl Plugin for Interpreter {
    const NAME: &str = "Interpreter";
    const SUMMARY: &str = "the long tail of operators and control flow, on rten";
}

impl Device for Interpreter {
    fn query(&self, model: OnnxModel) -> Result<Vec<Refusal>> {
        Ok(lower::refusals(&Graph::from_model(model)?))
    }

    fn datasheet(&self) -> Datasheet {
        let mut sheet = Datasheet::default();
        sheet.widens_halves = true;
        sheet
    }

    fn estimate(&self, model: OnnxModel) -> Result<u64> {
        Ok(held_bytes(&Graph::from_model(model)?))
    }
}

impl EngineDevice for Interpreter {
    fn compile(&self, model: OnnxModel, setting: &Setting) -> Result<Box<dyn Session>> {
        let graph = Graph::from_model(model)?;
        Ok(Box::new(session::Loaded::new(graph, setting)?))
    }
}

/// The weights as rten holds them, which for float16 is at twice the size.
pub fn held_bytes(graph: &Graph) -> u64 {
    let mut halves = std::collections::HashMap::new();
    graph.walk(&mut |graph: &Graph, node: &Node| {
        let constant = |id: ValueId| graph[id].constant.as_ref();
        for constant in node.reads().filter_map(constant) {
            if constant.dtype() == Some(DType::F16) {
                halves.insert(constant.bytes.as_ptr(), constant.bytes.len() as u64);
            }
        }
    });
    graph.weight_bytes() + halves.values().sum::<u64>()
}
