//! Compiling partitions, once for all the models, streams and reloads that can share the result.

use std::collections::{HashMap, HashSet};
use std::iter::repeat;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use coreloom_abi::import::Program;
use coreloom_abi::{CpuSet, Priority, Setting};
use coreloom_graph::{Graph, ValueId};

use super::Ledger;
use super::door::{Door, Doors};
use super::engine::Engine;
use super::gate::Gate;
use super::memory::Booking;
use crate::config::PluginChoice;
use crate::plan::{Device, PartitionPlan, Plan, blame};
use crate::threads::lock;
use crate::timer::Timer;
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
    made: HashMap<Recipe, Slot>,
    doors: Doors,
    /// Of the accelerators, by name and driver.
    gates: HashMap<(String, PluginChoice), Weak<Gate>>,
    timer: Timer,
}

/// What has been made of one recipe. Whoever is compiling that holds the lock.
type Slot = Arc<Mutex<Weak<Compiled>>>;

/// One partition for one device, to be compiled when it is needed.
pub struct Order {
    slot: Slot,
    graph: Arc<Graph>,
    partitions: Arc<[PartitionPlan]>,
    index: usize,
    device: Arc<Device>,
    setting: Setting,
    venue: Venue,
    ledger: Arc<Ledger>,
    budget: Option<u64>,
}

/// Where a partition is compiled.
enum Venue {
    Engine(Arc<Door>, Arc<Gate>),
    /// On these CPUs, or else on the thread that asks.
    Steps(Option<CpuSet>),
}

impl Compiler {
    pub fn new(ledger: Arc<Ledger>, timer: Timer) -> Self {
        Self {
            ledger,
            made: HashMap::new(),
            doors: Doors::new(),
            gates: HashMap::new(),
            timer,
        }
    }

    /// Orders one of `model`'s partitions on one of its devices. An engine's threads get the
    /// scheduling `class` of that priority.
    pub fn order(
        &mut self,
        plan: &Plan,
        model: &str,
        (partitions, index): (&Arc<[PartitionPlan]>, usize),
        device: &Arc<Device>,
        class: Priority,
    ) -> Result<Order> {
        let part = &partitions[index];
        let (graph, setting) = (&plan.models[model].graph, plan.setting(model, device));
        let recipe = Recipe::new(plan, model, part, device, class);
        let venue = match device.is_engine() {
            true => Venue::Engine(self.doors.open(&setting.cpus, class)?, self.gate(device)),
            false => Venue::Steps(near_cpus(plan, &setting)),
        };
        Ok(Order {
            slot: self.made.entry(recipe).or_default().clone(),
            graph: graph.clone(),
            partitions: partitions.clone(),
            index,
            device: device.clone(),
            setting,
            venue,
            ledger: self.ledger.clone(),
            budget: plan.memory_bytes,
        })
    }

    fn gate(&mut self, device: &Device) -> Arc<Gate> {
        if !device.is_accelerator() {
            return Gate::new(None);
        }
        let key = (device.name.clone(), device.config.driver.clone());
        let known = self.gates.entry(key).or_default();
        let gate = (known.upgrade()).unwrap_or_else(|| Gate::new(Some(self.timer.clone())));
        *known = Arc::downgrade(&gate);
        gate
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
        let (mut compiled, mut to_come, mut can_serve) = (0u64, 0u64, false);
        for (rank, split) in plan.models[model].splits().enumerate() {
            let mut is_whole = true;
            for (part, device) in split.iter().flat_map(|it| repeat(it).zip(&it.devices)) {
                let recipe = Recipe::new(plan, model, part, device, class(&device.name));
                let booked = self.booked(&recipe, part);
                is_whole &= booked.is_some();
                match booked {
                    None if rank > 0 => {}
                    _ if !counted.insert(recipe) => {}
                    Some(bytes) => compiled = compiled.saturating_add(bytes),
                    None => to_come = to_come.saturating_add(part.memory_bytes),
                }
            }
            can_serve |= is_whole;
        }
        // Under `Auto` one route is enough, and a better one that does not fit is set aside.
        (compiled, if can_serve { 0 } else { to_come })
    }

    /// What `part` takes of the budget, if it is compiled or being compiled by `recipe`.
    fn booked(&self, recipe: &Recipe, part: &PartitionPlan) -> Option<u64> {
        let made = match self.made.get(recipe)?.try_lock() {
            Ok(slot) => slot.upgrade(),
            Err(_) => return Some(part.memory_bytes),
        };
        Some(made?.weights.bytes())
    }

    /// Forgets what nobody uses any more.
    pub fn sweep(&mut self) {
        let is_used = |slot: &Slot| Arc::strong_count(slot) > 1 || lock(slot).strong_count() > 0;
        self.made.retain(|_, slot| is_used(slot));
        self.gates.retain(|_, gate| gate.strong_count() > 0);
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

/// Those of `host_cpus` that are on the model's nodes, if that is some and not all. Memory lands
/// on the node of the thread that first writes it.
fn near_cpus(plan: &Plan, setting: &Setting) -> Option<CpuSet> {
    let (host_cpus, machine) = (&plan.placement.host_cpus, &setting.machine);
    let nodes = machine.group_by(&setting.cpus, |cpu| cpu.node);
    let near = &machine.select(|cpu| nodes.contains_key(&cpu.node)) & host_cpus;
    (!near.is_empty() && near != *host_cpus).then_some(near)
}

impl Order {
    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// Compiles it, unless somebody has done or is doing that. Call it on `host_cpus`.
    pub(super) fn fill(&self) -> Result<Arc<Compiled>> {
        let mut slot = lock(&self.slot);
        if let Some(compiled) = slot.upgrade() {
            return Ok(compiled);
        }
        let (part, priority) = (&self.partitions[self.index], self.setting.priority);
        let mut weights = self.ledger.booking();
        weights.resize(part.memory_bytes, priority, self.budget)?;
        let (form, bytes) = match &self.venue {
            Venue::Engine(door, gate) => self.on_engine(part, door, gate)?,
            Venue::Steps(None) => self.on_step_device(part)?,
            Venue::Steps(Some(cpus)) => threads::on_cpus(cpus, || self.on_step_device(part))?,
        };
        weights.resize(bytes, priority, self.budget)?;
        let compiled = Arc::new(Compiled {
            form,
            weights,
            kept: AtomicU64::new(0),
            warmth: AtomicU8::new(WARMTH),
            _graph: self.graph.clone(),
        });
        self.ledger.watch(&compiled);
        *slot = Arc::downgrade(&compiled);
        Ok(compiled)
    }

    pub(super) fn is_filled(&self) -> bool {
        (self.slot.try_lock()).is_ok_and(|slot| slot.strong_count() > 0)
    }

    /// Has the next [`Order::fill`] compile anew. One that is under way does so already.
    pub(super) fn forget(&self) {
        if let Ok(mut slot) = self.slot.try_lock() {
            *slot = Weak::new();
        }
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.slot, &other.slot) && self.budget == other.budget
    }

    fn on_engine(
        &self,
        part: &PartitionPlan,
        door: &Arc<Door>,
        gate: &Arc<Gate>,
    ) -> Result<(Form, u64)> {
        let (instance, model) = (self.device.instance.clone(), part.graph.to_model());
        let setting = self.setting.clone();
        let session = door.call(move || instance.compile_session(model, &setting));
        let session = session.map_err(blame(&self.device))?;
        let bytes = session.weight_bytes();
        let engine = Engine::new(session, door.clone(), gate.clone());
        Ok((Form::Engine(engine), bytes))
    }

    fn on_step_device(&self, part: &PartitionPlan) -> Result<(Form, u64)> {
        let (instance, model) = (&self.device.instance, part.graph.to_model());
        let program = instance.compile_program(model, &self.setting);
        let program = program.map_err(blame(&self.device))?;
        let bytes = program.weight_bytes();
        Ok((Form::Steps(program), bytes))
    }
}
