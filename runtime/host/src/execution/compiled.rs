//! Compiling partitions, once for all the models, streams and reloads that can share the result.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Weak};

use coreloom_abi::import::Program;
use coreloom_abi::{CpuSet, Priority, Setting};
use coreloom_graph::{Graph, ValueId};

use super::Ledger;
use super::door::Doors;
use super::engine::Engine;
use super::memory::Booking;
use crate::config::PluginChoice;
use crate::plan::{Device, PartitionPlan, Plan, blame};
use crate::{Result, threads};

/// For how many calls of [`Compiled::has_gone_cold`] a use keeps a partition warm.
const WARMTH: u8 = 4;

/// One partition on one device.
pub struct Compiled {
    pub(super) form: Form,
    /// After `form`, so that it is given back when the weights have been freed.
    weights: Booking,
    kept: AtomicU64,
    warmth: AtomicU8,
    /// Its address is part of the recipe, so no other graph may get that.
    _graph: Arc<Graph>,
}

pub(super) enum Form {
    Steps(Program),
    Engine(Engine),
}

impl Compiled {
    /// How many runs it takes at once.
    pub fn concurrency(&self) -> usize {
        match &self.form {
            Form::Steps(_) => usize::MAX,
            Form::Engine(engine) => engine.concurrency(),
        }
    }

    pub(super) fn note_use(&self) {
        self.warmth.store(WARMTH, Relaxed);
        self.count_kept();
    }

    pub(super) fn has_gone_cold(&self) -> bool {
        let cool = |warmth: u8| warmth.checked_sub(1);
        self.warmth.fetch_update(Relaxed, Relaxed, cool) == Ok(1)
    }

    pub(super) fn trim(&self) {
        if let Form::Steps(program) = &self.form {
            program.trim();
            self.count_kept();
        }
    }

    pub(super) fn count_kept(&self) {
        if let Form::Steps(program) = &self.form {
            let after = program.idle_bytes();
            (self.weights.ledger()).keep(self.kept.swap(after, Relaxed), after);
        }
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        self.weights.ledger().keep(*self.kept.get_mut(), 0);
    }
}

/// All that a compiled partition depends on.
#[derive(PartialEq, Eq, Hash)]
pub struct Recipe {
    graph: usize,
    nodes: Vec<usize>,
    outputs: Vec<ValueId>,
    device: String,
    driver: PluginChoice,
    /// An engine's CPUs, threads, priority and scheduling class.
    threads: Option<(CpuSet, usize, Priority, Priority)>,
}

impl Recipe {
    fn new(
        plan: &Plan,
        model: &str,
        part: &PartitionPlan,
        device: &Device,
        class: Priority,
    ) -> Self {
        let threads = || {
            let setting = plan.setting(model, device);
            (setting.cpus, setting.threads, setting.priority, class)
        };
        Self {
            graph: Arc::as_ptr(&plan.models[model].graph).addr(),
            nodes: part.nodes.clone(),
            outputs: part.outputs.clone(),
            device: device.name.clone(),
            driver: device.config.driver.clone(),
            threads: device.is_engine().then(threads),
        }
    }
}

pub struct Compiler {
    ledger: Arc<Ledger>,
    made: HashMap<Recipe, Weak<Compiled>>,
    doors: Doors,
}

impl Compiler {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        Self {
            ledger,
            made: HashMap::new(),
            doors: Doors::new(),
        }
    }

    /// One of `model`'s partitions on one of its devices. An engine's threads get the scheduling
    /// `class` of that priority.
    pub fn compile(
        &mut self,
        plan: &Plan,
        model: &str,
        part: &PartitionPlan,
        device: &Device,
        class: Priority,
    ) -> Result<Arc<Compiled>> {
        let (graph, setting) = (&plan.models[model].graph, plan.setting(model, device));
        let recipe = Recipe::new(plan, model, part, device, class);
        if let Some(compiled) = self.made.get(&recipe).and_then(Weak::upgrade) {
            return Ok(compiled);
        }
        let mut weights = self.ledger.booking();
        weights.resize(part.memory_bytes, setting.priority, plan.memory_bytes)?;
        let (form, bytes) = match device.is_engine() {
            true => self.on_engine(part, device, &setting, class)?,
            false => on_step_device(plan, part, device, &setting)?,
        };
        weights.resize(bytes, setting.priority, plan.memory_bytes)?;
        let compiled = Arc::new(Compiled {
            form,
            weights,
            kept: AtomicU64::new(0),
            warmth: AtomicU8::new(WARMTH),
            _graph: graph.clone(),
        });
        self.ledger.watch(&compiled);
        self.made.insert(recipe, Arc::downgrade(&compiled));
        Ok(compiled)
    }

    /// The bytes of `model`'s weights that are compiled, and the estimate for the rest. It leaves
    /// out what has been `counted`, and adds its own to that. `class` is by device.
    pub fn weigh(
        &self,
        plan: &Plan,
        model: &str,
        class: impl Fn(&str) -> Priority,
        counted: &mut HashSet<Recipe>,
    ) -> (u64, u64) {
        let (mut compiled, mut to_come) = (0, 0u64);
        for part in plan.models[model].partitions.iter() {
            for device in &part.devices {
                let recipe = Recipe::new(plan, model, part, device, class(&device.name));
                let made = self.made.get(&recipe).and_then(Weak::upgrade);
                match (counted.insert(recipe), made) {
                    (true, Some(made)) => compiled += made.weights.bytes(),
                    (true, None) => to_come = to_come.saturating_add(part.memory_bytes),
                    (false, _) => {}
                }
            }
        }
        (compiled, to_come)
    }

    fn on_engine(
        &mut self,
        part: &PartitionPlan,
        device: &Device,
        setting: &Setting,
        class: Priority,
    ) -> Result<(Form, u64)> {
        let door = self.doors.open(&setting.cpus, class)?;
        let (instance, model) = (device.instance.clone(), part.graph.to_model());
        let setting = setting.clone();
        let session = door.call(move || instance.compile_session(model, &setting));
        let session = session.map_err(blame(device))?;
        let bytes = session.weight_bytes();
        Ok((Form::Engine(Engine::new(session, door)), bytes))
    }

    /// Forgets what nobody uses any more.
    pub fn sweep(&mut self) {
        self.made.retain(|_, compiled| compiled.strong_count() > 0);
    }

    /// Makes engines start afresh, since a change of cpuset resets the masks of their threads.
    pub fn forget_engines(&mut self) {
        self.made.retain(|recipe, _| recipe.threads.is_none());
        self.doors.forget();
    }

    /// Gives engines a moment to be released, so that none is at work when the process exits.
    pub fn close(&mut self) {
        std::mem::replace(&mut self.doors, Doors::new()).wait_until_closed();
    }
}

fn on_step_device(
    plan: &Plan,
    part: &PartitionPlan,
    device: &Device,
    setting: &Setting,
) -> Result<(Form, u64)> {
    // We are on `host_cpus`, and memory lands on the node of the thread that first writes it.
    let (placement, machine) = (&plan.placement, &setting.machine);
    let nodes = machine.group_by(&setting.cpus, |cpu| cpu.node);
    let near = &machine.select(|cpu| nodes.contains_key(&cpu.node)) & &placement.host_cpus;
    let compile = || {
        let model = part.graph.to_model();
        let program = device.instance.compile_program(model, setting);
        let program = program.map_err(blame(device))?;
        let bytes = program.weight_bytes();
        Ok((Form::Steps(program), bytes))
    };
    match near.is_empty() || near == placement.host_cpus {
        true => compile(),
        false => threads::on_cpus(&near, compile),
    }
}
