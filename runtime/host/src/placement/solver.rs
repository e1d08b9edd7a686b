//! The solver's public face: read a config once, then place it on any machine, any number of times.

use std::sync::Arc;

use coreloom_abi::{CpuSet, Machine};

use super::ceiling::{Ceiling, Missing};
use super::round::Question;
use super::tenant::{self, Alternative, DeviceCpus, Tenant};
use super::{Moment, Placement, assemble, search};
use crate::config::{Config, ConfigError, Environment};
use crate::plugins::{Opened, Registry, Role};

/// A config's demands, with its placers opened. It holds no state between calls.
#[derive(Clone, Debug)]
pub struct Solver {
    config: Arc<Config>,
    cpus_from_environment: Option<CpuSet>,
    tenants: Vec<Tenant>,
    /// Where a model goes whose CPUs were taken from the process.
    refuge: Option<Opened>,
    mask_placer: Option<Opened>,
}

impl Solver {
    /// Reads every placer's options, those of alternatives that may never be needed included.
    pub fn new(
        config: &Config,
        registry: &mut Registry,
        environment: &Environment,
    ) -> Result<Self, ConfigError> {
        let defaults = registry.defaults();
        let any_mask = format!("{}(cpus: \"0\")", defaults.mask_placer).parse()?;
        Ok(Self {
            config: Arc::new(config.clone()),
            cpus_from_environment: environment.cpus.clone(),
            tenants: tenant::read_all(config, registry, environment)?,
            refuge: registry.open(&defaults.place, Role::Placer, &[]).ok(),
            mask_placer: registry.open(&any_mask, Role::Placer, &[]).ok(),
        })
    }

    /// Says which devices a model runs on, so that their `cpus` count.
    pub fn set_devices(&mut self, model: &str, devices: DeviceCpus) {
        let mut models = self.tenants.iter_mut().filter(|tenant| !tenant.is_pool);
        if let Some(tenant) = models.find(|tenant| tenant.name == model) {
            tenant.devices = devices;
        }
    }

    /// The first placement on `machine`.
    pub fn place(&self, machine: &Machine) -> Result<Placement, ConfigError> {
        self.rebalance(machine, &Placement::default(), &Moment::default())
    }

    /// Asks the placers again, showing them their last answers and the load.
    pub fn rebalance(
        &self,
        machine: &Machine,
        previous: &Placement,
        moment: &Moment,
    ) -> Result<Placement, ConfigError> {
        self.solve(&self.tenants, machine, previous, moment, Missing::Fail)
    }

    /// Like [`rebalance`](Self::rebalance), for a running host whose cpuset or quota has changed.
    /// Where no alternative of a model can be met any more, it keeps what is left of its mask, or
    /// else goes to the default placer. Its reasons say so.
    pub fn place_on_what_is_left(
        &self,
        machine: &Machine,
        previous: &Placement,
        moment: &Moment,
    ) -> Result<Placement, ConfigError> {
        let mut tenants = self.tenants.clone();
        for tenant in &mut tenants {
            let before = tenant.allotment_in(previous).filter(|before| before.exact);
            let left = before.and_then(|before| self.mask(&(&before.granted & &machine.allowed())));
            let last_resorts = left.into_iter().chain(self.refuge.clone());
            tenant
                .alternatives
                .extend(last_resorts.map(Alternative::Placer));
        }
        self.solve(&tenants, machine, previous, moment, Missing::Tolerate)
    }

    fn mask(&self, cpus: &CpuSet) -> Option<Opened> {
        let library = self.mask_placer.as_ref()?.instance.library();
        let choice = tenant::mask(library.name(), cpus).ok()?;
        let instance = library.open(choice.options(), self.config.folder()).ok()?;
        Some(Opened { choice, instance })
    }

    fn solve(
        &self,
        tenants: &[Tenant],
        machine: &Machine,
        previous: &Placement,
        moment: &Moment,
        missing: Missing,
    ) -> Result<Placement, ConfigError> {
        let cpus = self.cpus_from_environment.as_ref();
        let question = Question {
            config: &self.config,
            ceiling: &Ceiling::new(machine, &self.config, cpus, missing)?,
            tenants,
            previous,
            moment,
        };
        let solution = search::best(&question)?;
        Ok(assemble::placement(&question, &solution))
    }
}
