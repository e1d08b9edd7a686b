//! A model or a pool as the solver sees it, with its placers' options read.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;

use coreloom_abi::{CpuSet, Hint, Priority, options};

use super::{Allotment, Placement, union};
use crate::config::{Config, ConfigError, Environment, ModelConfig, Place, PluginChoice};
use crate::plugins::{Opened, Registry, Role};

/// More would only be a slip of the keyboard.
const MAX_STREAMS: usize = 4096;

/// The devices that a model runs on, each with its `cpus`.
pub type DeviceCpus = BTreeMap<String, Option<CpuSet>>;

#[derive(Clone, Debug, Default)]
pub struct Tenant {
    pub name: String,
    pub is_pool: bool,
    pub priority: Priority,
    pub hint: Hint,
    pub streams: Option<usize>,
    pub requests: Option<usize>,
    /// Best first, and never empty.
    pub alternatives: Vec<Alternative>,
    /// The variable that took the place of the config's alternatives.
    pub overridden_by: Option<String>,
    pub devices: DeviceCpus,
}

#[derive(Clone, Debug)]
pub enum Alternative {
    Placer(Opened),
    Pool(String),
}

impl fmt::Display for Alternative {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Placer(opened) => opened.choice.fmt(f),
            Self::Pool(name) => Place::Pool(name.clone()).fmt(f),
        }
    }
}

impl Tenant {
    /// Its name for placers. A pool and a model may have the same one in the config.
    pub fn label(&self) -> String {
        match self.is_pool {
            true => format!("pool {}", self.name),
            false => self.name.clone(),
        }
    }

    /// Where its `place` is in the config.
    pub fn keys(&self) -> [&str; 3] {
        [
            if self.is_pool { "pools" } else { "models" },
            &self.name,
            "place",
        ]
    }

    /// Those of `allowed` that some device of its can run on.
    pub fn usable(&self, allowed: &CpuSet) -> CpuSet {
        let limits: Option<Vec<_>> = self.devices.values().map(Option::as_ref).collect();
        match limits.filter(|limits| !limits.is_empty()) {
            Some(limits) => allowed & &union(limits),
            None => allowed.clone(),
        }
    }

    /// Its devices that have `cpus`.
    pub fn limited_devices(&self) -> impl Iterator<Item = (&String, &CpuSet)> {
        let devices = self.devices.iter();
        devices.filter_map(|(name, cpus)| Some((name, cpus.as_ref()?)))
    }

    pub fn allotment_in<'p>(&self, placement: &'p Placement) -> Option<&'p Allotment> {
        match self.is_pool {
            true => placement.pools.get(&self.name),
            false => placement.models.get(&self.name),
        }
    }
}

impl fmt::Display for Tenant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_pool { "pool" } else { "model" };
        write!(f, "{kind} {:?}", self.name)
    }
}

/// Every model and pool of `config`, by falling priority and then by name.
pub fn read_all(
    config: &Config,
    registry: &mut Registry,
    environment: &Environment,
) -> Result<Vec<Tenant>, ConfigError> {
    let mut tenants = Vec::new();
    for (name, pool) in &config.pools {
        let mut tenant = Tenant {
            name: name.clone(),
            is_pool: true,
            priority: pool.priority,
            ..Tenant::default()
        };
        tenant.alternatives = alternatives(config, registry, &tenant, &pool.place)?;
        tenants.push(tenant);
    }
    for (name, model) in &config.models {
        tenants.push(read_model(config, registry, name, model)?);
    }
    for (variable, cpus) in &environment.model_cpus {
        let tenant = overridden(&mut tenants, variable)?;
        let mask = mask(&registry.defaults().mask_placer, cpus)?;
        let named =
            |error: ConfigError| ConfigError::new(format!("{variable}: {}", error.message()));
        let opened = registry.open(&mask, Role::Placer, &[]).map_err(named)?;
        tenant.alternatives = vec![Alternative::Placer(opened)];
        tenant.overridden_by = Some(variable.clone());
    }
    tenants.sort_by_cached_key(|tenant| (Reverse(tenant.priority), tenant.name.clone()));
    Ok(tenants)
}

pub fn mask(placer: &str, cpus: &CpuSet) -> Result<PluginChoice, ConfigError> {
    format!("{placer}(cpus: \"{cpus}\")").parse()
}

fn read_model(
    config: &Config,
    registry: &mut Registry,
    name: &str,
    model: &ModelConfig,
) -> Result<Tenant, ConfigError> {
    let mut tenant = Tenant {
        name: name.to_owned(),
        priority: model.priority,
        hint: model.hint.into(),
        streams: model.streams.map(NonZeroUsize::get),
        requests: model.requests.map(NonZeroUsize::get),
        ..Tenant::default()
    };
    if tenant.streams > Some(MAX_STREAMS) {
        let message = format!("a model may have at most {MAX_STREAMS} streams");
        return Err(config.error_at(&["models", name, "streams"], message));
    }
    tenant.alternatives = alternatives(config, registry, &tenant, &model.place)?;
    Ok(tenant)
}

fn alternatives(
    config: &Config,
    registry: &mut Registry,
    tenant: &Tenant,
    places: &[Place],
) -> Result<Vec<Alternative>, ConfigError> {
    let default = [Place::Placer(registry.defaults().place.clone())];
    let places = if places.is_empty() { &default } else { places };
    let keys = tenant.keys();
    let open = |place: &Place| match place {
        Place::Placer(choice) => {
            let opened = registry.open(choice, Role::Placer, &keys)?;
            Ok(Alternative::Placer(opened))
        }
        Place::Pool(name) if tenant.is_pool => {
            Err(config.error_at_name(&keys, name, "a pool cannot be placed in a pool"))
        }
        Place::Pool(name) if !config.pools.contains_key(name) => {
            let known: Vec<&str> = config.pools.keys().map(String::as_str).collect();
            Err(config.error_at_name(&keys, name, options::unknown("pool", name, &known)))
        }
        Place::Pool(name) => Ok(Alternative::Pool(name.clone())),
    };
    places.iter().map(open).collect()
}

/// The one model that `variable` is about.
fn overridden<'t>(
    tenants: &'t mut [Tenant],
    variable: &str,
) -> Result<&'t mut Tenant, ConfigError> {
    let models = tenants.iter_mut().filter(|tenant| !tenant.is_pool);
    let (mut meant, others): (Vec<_>, Vec<_>) =
        models.partition(|model| Environment::model_variable(&model.name) == variable);
    match (meant.pop(), meant.pop()) {
        (Some(model), None) => Ok(model),
        (Some(one), Some(other)) => Err(ConfigError::new(format!(
            "{variable} could mean {other} or {one}; rename one of them"
        ))),
        (None, _) => {
            let known = others
                .iter()
                .map(|model| Environment::model_variable(&model.name));
            let known: Vec<String> = known.collect();
            let known: Vec<&str> = known.iter().map(String::as_str).collect();
            let unknown = options::unknown("variable", variable, &known);
            Err(ConfigError::new(format!(
                "the environment names a model that the config lacks: {unknown}"
            )))
        }
    }
}
