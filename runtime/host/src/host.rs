//! The handle on a running host.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use coreloom_abi::{CpuId, CpuSet, options};
use coreloom_topology::{LimitsReader, Topology};

use crate::config::{Environment, ModelConfig};
use crate::control::{Control, Reread};
use crate::plugins::Plugins;
use crate::threads::Thread;
use crate::{Config, Error, ErrorKind, MemoryUse, Model, Plan, Pool, Result};

/// All that a host depends on besides its config.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    pub plugins: Plugins,
    /// By default, the process's variables.
    pub environment: Option<Environment>,
    /// A machine to assume in place of this one. Workers for CPUs that are not there run
    /// unpinned, and its reservations do not conflict with those of other hosts.
    pub topology: Option<Topology>,
    /// Where changes of cpuset, quota and memory limit are looked for. By default in this
    /// process's cgroups, unless `topology` is given.
    #[doc(hidden)]
    pub limits: Option<LimitsReader>,
}

impl Setup {
    pub fn new(plugins: Plugins) -> Self {
        Self {
            plugins,
            environment: None,
            topology: None,
            limits: None,
        }
    }
}

/// Models, pools and the workers that they share. Cloning is cheap.
///
/// It stops when its last handle is dropped, and its models, pools and requests are handles too.
#[derive(Clone)]
pub struct Host(Arc<Owner>);

struct Owner {
    control: Arc<Control>,
    threads: Vec<Thread>,
}

impl Host {
    /// Returns when every model is ready.
    #[doc(hidden)]
    pub fn start(config: Config, setup: Setup) -> Result<Self> {
        let mut threads = Vec::new();
        let (control, plan) = Control::new(&config, setup, &mut threads)?;
        let host = Self(Arc::new(Owner { control, threads }));
        host.0.control.open(plan)?;
        Ok(host)
    }

    /// Who has what at present, and why.
    pub fn plan(&self) -> Arc<Plan> {
        self.0.control.current().plan.clone()
    }

    pub fn model(&self, name: &str) -> Result<Model> {
        let current = self.control()?.current();
        let station = find("model", name, &current.stations)?;
        Ok(Model::new(self.clone(), station))
    }

    /// Every model, by name.
    pub fn models(&self) -> Vec<Model> {
        let current = self.0.control.current();
        let stations = current.stations.values().cloned();
        stations
            .map(|station| Model::new(self.clone(), station))
            .collect()
    }

    pub fn pool(&self, name: &str) -> Result<Pool> {
        let place = find("pool", name, &self.control()?.current().pools)?;
        let host = self.clone();
        Ok(Pool { place, host })
    }

    /// The CPUs that no model or pool holds, where the application's own threads belong.
    pub fn unreserved_cpus(&self) -> CpuSet {
        self.plan().placement.unreserved.clone()
    }

    /// Changes to another config, and reads again the files that have changed. Accepted requests
    /// finish. After an error, the old config still serves.
    pub fn reload(&self, config: Config) -> Result<()> {
        self.control()?.change(Reread::Changed, |_| Ok(config))
    }

    /// Reloads with one more model, or with another in the place of the one of that name.
    pub fn load(&self, name: &str, model: ModelConfig) -> Result<()> {
        let add = |config: &Config| Ok(config.clone().with_model(name, model));
        self.control()?.change(Reread::Only(name), add)
    }

    /// Reloads without a model. Its memory is freed when its accepted requests have finished.
    pub fn unload(&self, name: &str) -> Result<()> {
        self.control()?.change(Reread::Only(name), |config| {
            find("model", name, &config.models)?;
            let mut config = config.clone();
            config.models.remove(name);
            Ok(config)
        })
    }

    pub fn memory(&self) -> MemoryUse {
        let usage = self.control().map(|control| control.ledger.usage());
        usage.unwrap_or_default()
    }

    /// Gives working memory back to the system now, as it would after a few idle seconds.
    pub fn trim(&self) {
        _ = self.control().map(|control| control.trim(false));
    }

    /// The time that each worker has spent computing since the host started.
    pub fn busy_time(&self) -> BTreeMap<CpuId, Duration> {
        self.0.control.busy_time()
    }

    /// Fails in a forked child, where a lock may be held by a thread that is not there.
    pub(crate) fn control(&self) -> Result<&Control> {
        if !self.0.control.pool.has_forked() {
            return Ok(&self.0.control);
        }
        let message = "the host's threads are in the process that this one was forked from; \
                       make the host after forking";
        Err(Error::new(ErrorKind::Forked, message))
    }
}

fn find<T: Clone>(what: &str, name: &str, all: &BTreeMap<String, T>) -> Result<T> {
    all.get(name).cloned().ok_or_else(|| {
        let known: Vec<&str> = all.keys().map(String::as_str).collect();
        Error::new(ErrorKind::NotLoaded, options::unknown(what, name, &known))
    })
}

impl Drop for Owner {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut self.threads);
        if self.control.pool.has_forked() {
            return std::mem::forget((threads, self.control.clone()));
        }
        self.control.end_threads();
        // A callback that held the last handle may have run on one of them.
        threads.into_iter().for_each(Thread::join_or_leave);
        self.control.close();
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Host").field(&self.models()).finish()
    }
}
