//! All that is decided before anything runs: each model's partitions, devices, CPUs and streams.
//!
//! Making a plan reads the models' graphs, but packs no weights and starts no thread. It depends
//! on the given topology, and on the machine that it is made on only for `adapters`.

mod adapters;
mod auto;
mod devices;
mod models;
mod show;
mod steps;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use coreloom_abi::import::Instance;
use coreloom_abi::{CpuSet, Datasheet, Loop, Setting};
use coreloom_graph::Graph;
use coreloom_graph::partition::Partition;
use coreloom_pool::policy::Team;
use coreloom_topology::Topology;

use crate::config::{
    Config, ConfigError, DeviceConfig, Environment, Hint, ModelConfig, PluginChoice,
};
use crate::placement::{Allotment, Moment, Placement, Solver};
use crate::plugins::{Opened, Plugins, Registry, Role};

pub(crate) use adapters::{Adapters, Policy, Scout};
pub use auto::{AutoPlan, Route};
pub(crate) use models::blame;

/// Graphs that have been read, with their resolved files, by the `path` that a config gives.
pub(crate) type Graphs = BTreeMap<Source, (PathBuf, Arc<Graph>)>;

/// All that a graph depends on: a path, and the weights that are `overridable`.
pub(crate) type Source = (PathBuf, Vec<String>);

pub(crate) fn source(model: &ModelConfig) -> Source {
    (model.path.clone(), model.overridable.clone())
}

/// Who gets what, and why. Cloning shares the graphs and the plugins.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    pub config: Config,
    pub topology: Topology,
    /// The budget for weights and working memory: the config's, or else the cgroup's limit.
    pub memory_bytes: Option<u64>,
    #[doc(hidden)]
    pub models: BTreeMap<String, ModelPlan>,
    /// The splitter of each pool's own loops.
    #[doc(hidden)]
    pub pool_splitters: BTreeMap<String, Opened>,
    /// The CPUs and streams of every model and pool.
    #[doc(hidden)]
    pub placement: Placement,
    /// Makes later placements, when a placer asks for it or the machine changes.
    #[doc(hidden)]
    pub solver: Solver,
}

/// One model, but for its CPUs, which can change and are in [`Plan::placement`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelPlan {
    pub config: ModelConfig,
    /// The file with its links resolved, so that models of one file have one path.
    pub file: PathBuf,
    pub graph: Arc<Graph>,
    /// At least one, each after those that it depends on. Models that split one file in the same
    /// way over the same devices share this list, and so can share their compiled weights.
    pub partitions: Arc<[PartitionPlan]>,
    /// Under `Auto`. `partitions` are then those of its first route.
    pub auto: Option<AutoPlan>,
    pub splitter: Opened,
    /// One for each of the graph's inputs, from `shapes`. `None` if an input's rank is unknown.
    pub input_shapes: Option<Vec<Vec<usize>>>,
}

impl ModelPlan {
    /// Each way in which it may come to be split, the best first.
    pub fn splits(&self) -> impl Iterator<Item = &Arc<[PartitionPlan]>> {
        let others = self.auto.iter().flat_map(|auto| &auto.routes[1..]);
        std::iter::once(&self.partitions).chain(others.map(|route| &route.partitions))
    }

    /// Those of them that run side by side.
    fn splits_in_use(&self) -> impl Iterator<Item = &Arc<[PartitionPlan]>> {
        self.splits().take(match self.config.hint {
            Hint::CumulativeThroughput => usize::MAX,
            _ => 1,
        })
    }

    /// What `Auto` made of each candidate.
    fn auto_reasons(&self) -> Vec<String> {
        let reasons = self.auto.as_ref().map(|it| it.reasons(self.config.hint));
        reasons.unwrap_or_default()
    }
}

/// A piece of a model with its devices. The piece's own fields are reached through it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PartitionPlan {
    pub piece: Partition,
    /// Its device, and then that of each of its replicas.
    pub devices: Vec<Arc<Device>>,
}

impl PartitionPlan {
    /// The device that runs it, replicas apart.
    pub fn device(&self) -> &Arc<Device> {
        &self.devices[0]
    }
}

impl Deref for PartitionPlan {
    type Target = Partition;

    fn deref(&self) -> &Partition {
        &self.piece
    }
}

/// A device of the config, or a default one, with its driver opened.
#[derive(Debug)]
#[non_exhaustive]
pub struct Device {
    pub name: String,
    pub config: DeviceConfig,
    pub instance: Instance,
    pub datasheet: Datasheet,
    pub(crate) scout: Arc<Scout>,
}

impl Device {
    /// Whether it has threads or hardware of its own, and no steps for the host's workers.
    pub fn is_engine(&self) -> bool {
        !self.instance.library().is_step_device()
    }

    /// Whether all its models compete for one thing, real or not, and not each for its own CPUs.
    pub fn is_accelerator(&self) -> bool {
        self.instance.link().is_some() || self.datasheet.streams.is_some()
    }

    /// Whether it computes on hardware of its own, so that its runs need none of their CPUs.
    pub fn has_hardware(&self) -> bool {
        self.instance.link().is_some() && self.scout.look().is_ok_and(|it| !it.is_software)
    }
}

impl Plan {
    /// Plans `config` for `topology`, which is taken to have every device's adapter. Models named
    /// by `hf://` are downloaded if they must be.
    pub fn new(
        config: &Config,
        plugins: &Plugins,
        environment: &Environment,
        topology: &Topology,
    ) -> Result<Self, ConfigError> {
        let known = (&Graphs::new(), &mut Adapters::new(Policy::Assume));
        Self::revised(config, plugins, environment, topology, known, None)
    }

    /// Like [`Plan::new`], for a `topology` that is this machine's: devices look for their adapters.
    #[doc(hidden)]
    pub fn with_local_adapters(
        config: &Config,
        plugins: &Plugins,
        environment: &Environment,
        topology: &Topology,
    ) -> Result<Self, ConfigError> {
        let known = (&Graphs::new(), &mut Adapters::new(Policy::Wait));
        Self::revised(config, plugins, environment, topology, known, None)
    }

    /// Like [`Plan::new`], but takes the `known` graphs in place of their files. A host that has
    /// lost CPUs gives its `reduced` placement, and is placed on what is left again.
    pub(crate) fn revised(
        config: &Config,
        plugins: &Plugins,
        environment: &Environment,
        topology: &Topology,
        (known, adapters): (&Graphs, &mut Adapters),
        reduced: Option<&Placement>,
    ) -> Result<Self, ConfigError> {
        // Every mistake that the text alone shows comes before the first download.
        config.check_numbers()?;
        let mut registry = Registry::new(config, plugins, environment)?;
        let mut solver = Solver::new(config, &mut registry, environment)?;
        let devices = devices::Devices::open(config, &mut registry, adapters)?;
        let mut splitter = |section, name: &String, choice: &Option<PluginChoice>| {
            let choice = choice.as_ref().unwrap_or(&plugins.defaults.split);
            let opened = registry.open(choice, Role::Splitter, &[section, name, "split"])?;
            Ok::<_, ConfigError>((name.clone(), opened))
        };
        let pools = config.pools.iter();
        let pool_splitters = pools.map(|(name, pool)| splitter("pools", name, &pool.split));
        let pool_splitters = pool_splitters.collect::<Result<_, _>>()?;
        let mut wanted = Vec::new();
        for (name, model) in &config.models {
            let (name, splitter) = splitter("models", name, &model.split)?;
            wanted.push((devices.of_model(&name, model)?, name, splitter));
        }

        let models = models::load_all(config, wanted, known)?;
        for (name, model) in &models {
            let parts = model.splits().flat_map(|split| split.iter());
            let unopened = model.auto.iter().flat_map(|auto| &auto.unopened);
            let used = parts.flat_map(|part| &part.devices).chain(unopened);
            let cpus = used.map(|device| (device.name.clone(), device.config.cpus.clone()));
            solver.set_devices(name, cpus.collect());
        }
        let machine = topology.machine();
        let placement = match reduced {
            Some(before) => solver.place_on_what_is_left(&machine, before, &Moment::default())?,
            None => solver.place(&machine)?,
        };
        let plan = Self {
            config: config.clone(),
            topology: topology.clone(),
            memory_bytes: config.memory.map(|m| m.0).or(topology.memory_limit_bytes),
            models,
            pool_splitters,
            placement,
            solver,
        };
        plan.try_splitters()?;
        Ok(plan)
    }

    /// The CPUs that a model gets, if the config has one of that name.
    pub fn cpus(&self, model: &str) -> Option<&CpuSet> {
        (self.placement.models.get(model)).map(|allotment| &allotment.team.cpus)
    }

    /// What `device` is told when it compiles or describes a partition of `model`, which must be
    /// one of the plan's.
    #[doc(hidden)]
    pub fn setting(&self, model: &str, device: &Device) -> Setting {
        let team = self.placement.models[model].on(&device.name);
        let mut setting = Setting::new(self.placement.machine.clone());
        let limits = device.config.memory.map(|size| size.0).into_iter();
        setting.memory_bytes = limits.chain(self.memory_bytes).min();
        (setting.cpus, setting.threads) = (team.cpus.clone(), team.threads());
        setting.priority = self.models[model].config.priority;
        setting
    }

    /// About what all the partitions take once compiled. Those that models share count once.
    fn weight_bytes(&self) -> u64 {
        let lists = self.models.values().flat_map(ModelPlan::splits_in_use);
        let distinct: BTreeMap<_, _> = lists.map(|list| (list.as_ptr(), list)).collect();
        let parts = distinct.into_values().flat_map(|list| list.iter());
        let copies = parts.flat_map(|part| part.devices.iter().map(|_| part.memory_bytes));
        copies.fold(0, u64::saturating_add)
    }

    /// Puts one loop to every splitter, so that a broken one fails here and not in each request.
    fn try_splitters(&self) -> Result<(), ConfigError> {
        const LOOP: Loop = Loop::new(1024, 1 << 28, 1 << 22);
        let try_one = |section, name: &str, splitter: &Opened, got: &Allotment| {
            let team = Team::new(&self.placement.machine, &got.team.streams[0]);
            let (keys, choice) = ([section, name, "split"], &splitter.choice);
            let answer = splitter.split(&LOOP, team.tiers()).map(drop);
            answer.map_err(|error| self.config.error_in_choice(&keys, choice, None, error))
        };
        for (name, model) in &self.models {
            try_one(
                "models",
                name,
                &model.splitter,
                &self.placement.models[name],
            )?;
        }
        for (name, splitter) in &self.pool_splitters {
            try_one("pools", name, splitter, &self.placement.pools[name])?;
        }
        Ok(())
    }
}
