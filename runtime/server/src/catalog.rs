//! The config's models with their states, and the thread that makes every change to them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use coreloom_abi::{Priority, options};
use coreloom_host::{Config, Host, Model, Options, Setup};
use tokio::sync::{mpsc, oneshot};

use crate::fault::{Cause, Result};
use crate::home::Home;
use crate::lock;
use crate::metrics::Histogram;

/// The only version that a model has.
pub const VERSION: &str = "1";
/// More urgent work may leave a new model no worker to warm up on.
const WARM_UP_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Catalog {
    /// Set when every model is ready for the first time.
    pub host: OnceLock<Host>,
    pub home: Home,
    /// Whether the last reload failed.
    pub is_stale: Mutex<bool>,
    states: Mutex<BTreeMap<String, State>>,
}

#[derive(Clone)]
pub enum State {
    Loading,
    Ready(Served),
    /// With the reason.
    Unavailable(String),
}

/// A model that is loaded and warm.
#[derive(Clone)]
pub struct Served {
    pub model: Model,
    pub priority: Priority,
    pub deadline: Option<Duration>,
    pub latencies: Arc<Histogram>,
    /// The host measures this anew exactly when it replaces what the model runs on.
    load_time: Option<Duration>,
}

pub enum Order {
    Reload,
    Load(String),
    Unload(String),
}

pub type Orders = mpsc::Sender<(Order, oneshot::Sender<Result<()>>)>;

impl Catalog {
    pub fn new(config: &Config) -> Self {
        let loading = |name: &String| (name.clone(), State::Loading);
        Self {
            states: Mutex::new(config.models.keys().map(loading).collect()),
            ..Self::default()
        }
    }

    pub fn states(&self) -> BTreeMap<String, State> {
        lock(&self.states).clone()
    }

    pub fn has(&self, name: &str) -> bool {
        lock(&self.states).contains_key(name)
    }

    /// An empty `version` means any.
    pub fn state(&self, name: &str, version: &str) -> Result<State> {
        let states = lock(&self.states);
        let Some(state) = states.get(name) else {
            let known: Vec<&str> = states.keys().map(String::as_str).collect();
            return Err(Cause::NotFound.because(options::unknown("model", name, &known)));
        };
        if !["", VERSION].contains(&version) {
            let message = format!("model {name:?} has no version {version:?}, only {VERSION:?}");
            return Err(Cause::NotFound.because(message));
        }
        Ok(state.clone())
    }

    pub fn served(&self, name: &str, version: &str) -> Result<Served> {
        match self.state(name, version)? {
            State::Ready(served) => Ok(served),
            State::Loading => Err(Cause::NotReady.because(format!("model {name:?} is loading"))),
            State::Unavailable(why) => {
                Err(Cause::NotFound.because(format!("model {name:?} is not loaded: {why}")))
            }
        }
    }

    /// Takes the server's threads to where the plan now has them.
    pub fn follow_plan(&self) {
        if let Some(host) = self.host.get() {
            self.home.move_to(&host.plan().placement.host_cpus);
        }
    }

    fn set(&self, name: &str, state: State) {
        lock(&self.states).insert(name.to_owned(), state);
    }
}

/// Changes the host, one order at a time.
pub struct Steward {
    catalog: Arc<Catalog>,
    host: Host,
    file: PathBuf,
    /// As in the file, with the models that clients have unloaded.
    config: Config,
}

impl Steward {
    /// Returns when every model is ready.
    pub fn start(
        catalog: Arc<Catalog>,
        file: PathBuf,
        config: Config,
        setup: Setup,
    ) -> coreloom_host::Result<Self> {
        let host = Host::start(config.clone(), setup)?;
        catalog.home.move_to(&host.plan().placement.host_cpus);
        let steward = Self {
            catalog,
            host,
            file,
            config,
        };
        steward.publish();
        _ = steward.catalog.host.set(steward.host.clone());
        Ok(steward)
    }

    pub fn obey(&mut self, order: &Order) -> Result<()> {
        match order {
            Order::Reload => {
                let reloaded = self.reload();
                *lock(&self.catalog.is_stale) = reloaded.is_err();
                Ok(reloaded?)
            }
            Order::Load(name) => self.load(name),
            Order::Unload(name) => self.unload(name),
        }
    }

    /// What clients have unloaded stays so.
    fn reload(&mut self) -> coreloom_host::Result<()> {
        let config = Config::from_file(&self.file)?;
        let is_unloaded = |name| matches!(self.catalog.state(name, ""), Ok(State::Unavailable(_)));
        let mut loaded = config.clone();
        for name in config.models.keys().filter(|name| is_unloaded(name)) {
            loaded.models.remove(name);
        }
        self.host.reload(loaded)?;
        lock(&self.catalog.states).retain(|name, _| config.models.contains_key(name));
        self.config = config;
        self.publish();
        Ok(())
    }

    fn load(&self, name: &str) -> Result<()> {
        let is_new = !matches!(self.catalog.state(name, "")?, State::Ready(_));
        if is_new {
            self.catalog.set(name, State::Loading);
        }
        match self.host.load(name, self.config.models[name].clone()) {
            Ok(()) => self.publish(),
            Err(error) => {
                if is_new {
                    (self.catalog).set(name, State::Unavailable(error.to_string()));
                }
                return Err(error.into());
            }
        }
        Ok(())
    }

    fn unload(&self, name: &str) -> Result<()> {
        if let State::Ready(_) = self.catalog.state(name, "")? {
            self.host.unload(name)?;
            (self.catalog).set(name, State::Unavailable("unloaded".to_owned()));
            self.publish();
        }
        Ok(())
    }

    /// Offers all that the host has loaded, once it is warm.
    fn publish(&self) {
        self.catalog.follow_plan();
        let plan = self.host.plan();
        for model in self.host.models() {
            let name = model.name().to_owned();
            let config = &plan.config.models[&name];
            let before = self.catalog.served(&name, "").ok();
            let load_time = model.properties().ok().map(|it| it.load_time);
            let is_cold = before.as_ref().is_none_or(|it| it.load_time != load_time);
            // The host has warmed up those that have inputs in the config.
            if is_cold && config.shapes.is_empty() && config.samples.is_empty() {
                warm_up(&model);
                if before.is_none() {
                    model.reset_statistics();
                }
            }
            let served = Served {
                model,
                priority: config.priority,
                deadline: config.deadline,
                latencies: before.map(|it| it.latencies).unwrap_or_default(),
                load_time,
            };
            self.catalog.set(&name, State::Ready(served));
        }
    }
}

/// Runs one request of generated inputs. A model that cannot take them is served all the same.
fn warm_up(model: &Model) {
    let run = || {
        let mut request =
            model.submit_with(&model.sample_inputs()?[0], &Options::new().awaited())?;
        if !request.wait_timeout(WARM_UP_PATIENCE) {
            request.cancel();
        }
        request.wait()
    };
    if let Err(error) = run() {
        tracing::warn!("no warm-up, for which `shapes` or `samples` would do: {error}");
    }
}
