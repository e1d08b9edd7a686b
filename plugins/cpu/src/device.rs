//! The device's entries.

use coreloom_abi::{
    Datasheet, Description, Device, Error, Machine, OnnxModel, Plugin, Refusal, Result, Setting,
    StepDevice,
};
use coreloom_graph::Graph;
use coreloom_kernels::{Isa, Kernels};
use serde::Deserialize;

use crate::compile::{self, Purpose};
use crate::plan::Target;
use crate::program::Program;
use crate::request::INLINE_NANOSECONDS;

/// `Cpu()`: the device that runs on the host's own workers.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cpu {
    winograd: bool,
}

impl Default for Cpu {
    fn default() -> Self {
        Self { winograd: true }
    }
}

impl Cpu {
    fn program(&self, model: OnnxModel, setting: &Setting, purpose: Purpose) -> Result<Program> {
        let (graph, target) = (Graph::from_model(model)?, target(&setting.machine)?);
        compile::program(graph, target, purpose, setting.memory_bytes, self.winograd)
    }
}

impl Plugin for Cpu {
    const NAME: &str = "Cpu";
    const SUMMARY: &str = "vector kernels on the host's workers";
    const OPTIONS: &str =
        "winograd: whether 3x3 convolutions may trade a little accuracy for speed (true)";
}

impl Device for Cpu {
    fn query(&self, model: OnnxModel) -> Result<Vec<Refusal>> {
        Ok(compile::refusals(
            Graph::from_model(model)?,
            target(&Machine::default())?,
        ))
    }

    fn datasheet(&self) -> Datasheet {
        let mut sheet = Datasheet::default();
        sheet.widens_halves = true;
        sheet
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
        Ok(Box::new(self.program(model, setting, Purpose::Run)?))
    }

    fn describe(
        &self,
        model: OnnxModel,
        setting: &Setting,
        shapes: &[Vec<usize>],
    ) -> Result<Description> {
        let isa = match setting.machine.isa {
            coreloom_abi::Isa::Avx512 => Isa::Avx512,
            coreloom_abi::Isa::Avx2 => Isa::Avx2,
            coreloom_abi::Isa::Neon => Isa::Neon,
            _ => Isa::Portable,
        };
        let isa = match (isa, max_isa()?) {
            (Isa::Avx2 | Isa::Avx512, Isa::Neon) => Isa::Portable,
            (isa, max) => isa.min(max),
        };
        let program = self.program(model, setting, Purpose::Describe(isa))?;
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
        description.working_bytes = stage.working_bytes();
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
pub fn target(machine: &Machine) -> Result<Target> {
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
