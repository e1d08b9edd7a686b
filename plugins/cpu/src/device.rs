//! The device's entries.

use coreloom_abi::{
    Description, Device, Error, Machine, OnnxModel, Plugin, Refusal, Result, Setting, StepDevice,
};
use coreloom_graph::Graph;
use coreloom_kernels::{Isa, Kernels};
use serde::Deserialize;

use crate::compile::{self, Purpose};
use crate::plan::Target;
use crate::request::INLINE_NANOSECONDS;

/// `Cpu()`: the device that runs on the host's own workers.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Cpu {}

impl Plugin for Cpu {
    const NAME: &str = "Cpu";
    const SUMMARY: &str = "vector kernels on the host's workers";
}

impl Device for Cpu {
    fn query(&self, model: OnnxModel) -> Result<Vec<Refusal>> {
        Ok(compile::refusals(
            Graph::from_model(model)?,
            target(&Machine::default())?,
        ))
    }

    fn estimate(&self, model: OnnxModel) -> Result<u64> {
        Ok(compile::estimate(&Graph::from_model(model)?))
    }
}

impl StepDevice for Cpu {
    fn compile(
        &self,
        model: OnnxModel,
        setting: &Setting,
    ) -> Result<Box<dyn coreloom_abi::Program>> {
        let (graph, target) = (Graph::from_model(model)?, target(&setting.machine)?);
        Ok(Box::new(compile::program(
            graph,
            target,
            Purpose::Run,
            setting.memory_bytes,
        )?))
    }

    fn describe(
        &self,
        model: OnnxModel,
        setting: &Setting,
        shapes: &[Vec<usize>],
    ) -> Result<Description> {
        let (graph, target) = (Graph::from_model(model)?, target(&setting.machine)?);
        let program = compile::program(graph, target, Purpose::Describe, setting.memory_bytes)?;
        let stage = program.plan(shapes)?;
        if let Some(node) = program.flow.waiting_node(&stage) {
            return Err(Error::new(format!(
                "the steps from {node} on depend on the inputs' values"
            )));
        }
        let steps = stage
            .tasks
            .iter()
            .filter(|task| task.nanoseconds() > INLINE_NANOSECONDS);
        let mut description = Description::default();
        description.steps = steps.map(|task| (task.label.clone(), task.work)).collect();
        description.working_bytes = stage
            .output_bytes()
            .saturating_add(stage.arena_bytes as u64);
        Ok(description)
    }
}

fn max_isa() -> Result<Isa> {
    let name = std::env::var("CORELOOM_MAX_ISA").unwrap_or_default();
    let name = name.trim().to_lowercase();
    let named = Isa::ALL.into_iter().find(|isa| isa.name() == name);
    named
        .or(name.is_empty().then_some(Isa::Avx512))
        .ok_or_else(|| {
            let known = Isa::ALL.map(Isa::name);
            Error::new(coreloom_abi::options::unknown(
                "instruction set",
                &name,
                &known,
            ))
            .context("CORELOOM_MAX_ISA")
        })
}

/// Looks at the whole machine and not at the model's CPUs, so that results are the same on any.
fn target(machine: &Machine) -> Result<Target> {
    let all = machine.select(|_| true);
    let l2_share = machine
        .cpus
        .iter()
        .filter(|cpu| cpu.l2_bytes > 0 && !cpu.straggler)
        .map(|cpu| {
            let sharers = machine.select(|other| other.l2 == cpu.l2 && cpu.l2.is_some());
            cpu.l2_bytes as usize / machine.one_per_core(&sharers).len().max(1)
        });
    Ok(Target {
        kernels: Kernels::up_to(max_isa()?),
        l2_bytes: l2_share.min().unwrap_or(512 << 10),
        cores: machine.one_per_core(&all).len().max(1),
    })
}
