//! What is known of the hardware behind each driver. Finding out can take any time, so a running
//! host does it once, and where it can, after its first answer.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use coreloom_abi::import::Instance;
use coreloom_abi::{Adapter, Error, Result};
use crossbeam_channel::{Receiver, bounded};

use crate::config::{Config, PluginChoice};
use crate::threads::{self, CLOSING, lock};
use crate::timer::Alarm;

/// Told when a scout that was sent has its finding.
type Report = Arc<dyn Fn() + Send + Sync>;

/// A driver, with the folder and the libraries that give its text a meaning.
type Key = (PluginChoice, PathBuf, Vec<PathBuf>);

pub struct Adapters {
    policy: Policy,
    scouts: BTreeMap<Key, Arc<Scout>>,
}

#[derive(Clone)]
pub enum Policy {
    /// The plan is for another machine, which is taken to have every adapter.
    Assume,
    /// Planning waits for each adapter that it needs.
    Wait,
    /// Planning goes on without those that a model can start without.
    Defer(Report),
}

/// One driver, and what it has found.
pub struct Scout {
    /// It may keep the hardware open, so every plan uses this one.
    pub instance: Instance,
    finding: OnceLock<Result<Adapter>>,
    report: Option<Report>,
    /// Once it has been sent. Nothing comes, and it disconnects when the thread ends.
    errand: OnceLock<Receiver<()>>,
    /// The compiled models that only runs which were given up on keep alive.
    stuck: Mutex<Vec<Weak<dyn Send + Sync>>>,
}

impl Adapters {
    pub fn new(policy: Policy) -> Self {
        let scouts = BTreeMap::new();
        Self { policy, scouts }
    }

    /// That of `driver`, of which `instance` has just been opened.
    pub fn scout(
        &mut self,
        config: &Config,
        driver: &PluginChoice,
        instance: Instance,
    ) -> Arc<Scout> {
        let new = || Arc::new(Scout::new(instance, &self.policy));
        let known = self.scouts.entry(key(config, driver));
        known.or_insert_with(new).clone()
    }

    /// Forgets the drivers that `config` does not name, and that no plan uses.
    pub fn keep_only(&mut self, config: &Config) {
        let named = config.devices.values().map(|it| key(config, &it.driver));
        let named: Vec<Key> = named.collect();
        (self.scouts).retain(|key, scout| named.contains(key) || Arc::strong_count(scout) > 1);
    }

    /// Gives the drivers that are opening a moment, so that none is at work when the process exits.
    pub fn close(&self) {
        let deadline = Instant::now() + CLOSING;
        let errands = self.scouts.values().filter_map(|scout| scout.errand.get());
        errands.for_each(|ended| _ = ended.recv_deadline(deadline));
    }

    /// Has the drivers that found nothing look again.
    pub fn forget_failures(&mut self) {
        (self.scouts).retain(|_, scout| !matches!(scout.finding.get(), Some(Err(_))));
    }

    /// Takes it from now on that `rejected` found nothing, because of `why`.
    pub fn reject(&mut self, rejected: &Arc<Scout>, why: &dyn fmt::Display) {
        for scout in (self.scouts.values_mut()).filter(|it| Arc::ptr_eq(it, rejected)) {
            *scout = Arc::new(Scout::new(scout.instance.clone(), &self.policy));
            _ = scout.finding.set(Err(Error::new(why)));
        }
    }
}

fn key(config: &Config, driver: &PluginChoice) -> Key {
    let folder = config.folder().to_owned();
    (driver.clone(), folder, config.plugins.clone())
}

impl Scout {
    fn new(instance: Instance, policy: &Policy) -> Self {
        let (finding, report) = match policy {
            Policy::Assume => (OnceLock::from(Ok(Adapter::default())), None),
            Policy::Wait => (OnceLock::new(), None),
            Policy::Defer(report) => (OnceLock::new(), Some(report.clone())),
        };
        Self {
            instance,
            finding,
            report,
            errand: OnceLock::new(),
            stuck: Mutex::default(),
        }
    }

    /// Waits for the driver to find its hardware.
    pub fn look(&self) -> Result<&Adapter> {
        let finding = self.finding.get_or_init(|| self.instance.probe());
        finding.as_ref().map_err(Error::clone)
    }

    pub fn note_stuck(&self, copy: Weak<dyn Send + Sync>) {
        let mut stuck = lock(&self.stuck);
        stuck.retain(|it| it.strong_count() > 0 && !it.ptr_eq(&copy));
        stuck.push(copy);
    }

    pub fn stuck_copies(&self) -> usize {
        let stuck = lock(&self.stuck);
        stuck.iter().filter(|it| it.strong_count() > 0).count()
    }

    /// Whether it has no finding yet, and can be sent for one.
    pub fn can_report_later(&self) -> bool {
        self.report.is_some() && self.finding.get().is_none()
    }
}

/// Sends it, on a thread of its own that inherits the timer's `host_cpus`.
impl Alarm for Scout {
    fn ring(self: Arc<Self>) {
        let (presence, ended) = bounded(0);
        let unsent = |_: &Report| self.errand.set(ended).is_ok();
        let Some(report) = self.report.clone().filter(unsent) else {
            return;
        };
        let (scout, tell) = (self.clone(), report.clone());
        let errand = move || {
            _ = scout.look();
            tell();
            drop((scout, presence));
        };
        if let Err(error) = threads::spawn("coreloom-load", errand) {
            _ = self.finding.set(Err(Error::new(error)));
            report();
        }
    }
}

impl fmt::Debug for Scout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.finding.fmt(f)
    }
}
