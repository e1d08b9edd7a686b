//! Changing what a host runs and where: at the start, on a reload, and as its keeper sees fit.
//!
//! Every change makes a new [`Plan`] and hands it to `apply`, one at a time. Requests never wait
//! for a change, except for the moment in which their station takes its new deployment.

mod apply;
mod budget;
mod claims;
mod files;
mod keeper;
mod layouts;
mod planner;
mod warm;
mod yard;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::time::Duration;

use coreloom_abi::CpuId;
use coreloom_pool::{Pool, os};
use coreloom_topology::LimitsReader;
use crossbeam_channel::{Sender, unbounded};

use crate::execution::{Compiler, Ledger};
use crate::loops::LoopPlace;
use crate::plan::Policy;
use crate::serving::Station;
use crate::threads::{self, Thread, lock};
use crate::timer::Timer;
use crate::{Config, Plan, Result, Setup};
use claims::Claims;
pub use files::Reread;
use keeper::Order;
use planner::{Draft, Planner};

pub struct Control {
    pub pool: Pool,
    pub ledger: Arc<Ledger>,
    timer: Timer,
    keeper: Sender<Order>,
    claims: Claims,
    current: RwLock<Arc<Current>>,
    /// Held for the whole of a change.
    workshop: Mutex<Workshop>,
}

/// What is loaded.
pub struct Current {
    pub plan: Arc<Plan>,
    pub stations: BTreeMap<String, Arc<Station>>,
    pub pools: BTreeMap<String, Arc<LoopPlace>>,
}

/// What changes work with.
struct Workshop {
    planner: Planner,
    compiler: Compiler,
    /// Unloaded ones too, for as long as a handle or a request keeps them.
    stations: BTreeMap<String, Weak<Station>>,
    pools: BTreeMap<String, Weak<LoopPlace>>,
}

impl Control {
    /// Plans `config` and starts the host's threads. Nothing is loaded until [`Control::open`].
    pub fn new(
        config: &Config,
        setup: Setup,
        handles: &mut Vec<Thread>,
    ) -> Result<(Arc<Self>, Draft)> {
        let is_live = setup.topology.is_none();
        let limits = (setup.limits.clone()).or_else(|| is_live.then(LimitsReader::live));
        let (keeper, orders) = unbounded();
        let told = keeper.clone();
        let report = Arc::new(move || _ = told.send(Order::Replan));
        let mut planner = Planner::new(setup, Policy::Defer(report))?;
        if let Some(limits) = &limits {
            planner.topology.set_limits(&limits.read());
            planner.warn_of_a_narrow_mask(config, limits);
        }
        let draft = planner.draft(config, Reread::Changed, None)?;
        let control = threads::on_cpus(&draft.plan.placement.host_cpus, || {
            let (timer, timer_thread) = Timer::start()?;
            let control = Arc::new(Self::assemble(planner, &draft.plan, timer, keeper));
            handles.extend([
                timer_thread,
                keeper::start(control.clone(), limits, orders)?,
            ]);
            Ok(control)
        })?;
        Ok((control, draft))
    }

    fn assemble(planner: Planner, plan: &Plan, timer: Timer, keeper: Sender<Order>) -> Self {
        let ledger = Arc::new(Ledger::default());
        let current = Current {
            plan: Arc::new(plan.clone()),
            stations: BTreeMap::new(),
            pools: BTreeMap::new(),
        };
        Self {
            pool: Pool::new(planner.topology.machine()),
            claims: Claims::new(planner.is_live),
            workshop: Mutex::new(Workshop {
                compiler: Compiler::new(ledger.clone(), timer.clone()),
                planner,
                stations: BTreeMap::new(),
                pools: BTreeMap::new(),
            }),
            current: RwLock::new(Arc::new(current)),
            ledger,
            timer,
            keeper,
        }
    }

    pub fn current(&self) -> Arc<Current> {
        let current = self.current.read();
        current.unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn open(&self, draft: Draft) -> Result<()> {
        self.load(&mut lock(&self.workshop), draft)
    }

    /// Changes to the config that `edit` makes of the present one.
    pub fn change(
        &self,
        reread: Reread<'_>,
        edit: impl FnOnce(&Config) -> Result<Config>,
    ) -> Result<()> {
        let mut workshop = lock(&self.workshop);
        let before = self.current().plan.clone();
        let config = edit(&before.config)?;
        let draft = workshop.planner.draft(&config, reread, Some(&before));
        drop(before);
        let loaded = draft.and_then(|draft| self.load(&mut workshop, draft));
        let plan = &self.current().plan;
        workshop.planner.files.keep_only(plan);
        workshop.planner.adapters.keep_only(&plan.config);
        loaded
    }

    /// Plans the same config again, now that a device has been opened or found missing. If the
    /// plan with it cannot be carried out, the device loses.
    fn replan(&self) -> Result<()> {
        let workshop = &mut *lock(&self.workshop);
        let before = self.current().plan.clone();
        let autos = before.models.values().flat_map(|model| &model.auto);
        let scouts = autos.flat_map(|auto| &auto.unopened).map(|it| &it.scout);
        let back: Vec<_> = scouts.filter(|it| !it.can_report_later()).collect();
        if back.is_empty() {
            return Ok(());
        }
        let again = |workshop: &mut Workshop| {
            let draft = (workshop.planner).draft(&before.config, Reread::Nothing, Some(&before))?;
            self.apply(workshop, draft.plan, None)
        };
        again(workshop).or_else(|error| {
            (back.iter()).for_each(|scout| workshop.planner.adapters.reject(scout, &error));
            again(workshop)
        })
    }

    fn load(&self, workshop: &mut Workshop, draft: Draft) -> Result<()> {
        let cpus = draft.plan.placement.host_cpus.clone();
        let apply = || self.apply(workshop, draft.plan, Some(draft.reading_time));
        threads::on_cpus(&cpus, apply)?;
        // Loading leaves much behind in the allocator.
        os::release_free_memory();
        _ = self.keeper.send(Order::Resume);
        Ok(())
    }

    /// Gives back to the system what devices and workers keep between requests.
    pub fn trim(&self, only_idle: bool) {
        if self.ledger.trim(only_idle) || !only_idle {
            self.pool.trim();
            os::release_free_memory();
        }
    }

    pub fn busy_time(&self) -> BTreeMap<CpuId, Duration> {
        let current = self.current();
        let workers = current.plan.placement.workers.keys();
        workers
            .map(|&cpu| (cpu, self.pool.busy_time(cpu)))
            .collect()
    }

    pub fn end_threads(&self) {
        self.timer.end();
        _ = self.keeper.send(Order::End);
    }

    /// Cancels what is left, frees the models, and gives up the host's cores.
    pub fn close(&self) {
        if let Ok(mut workshop) = self.workshop.try_lock() {
            let stations = workshop.stations.values().filter_map(Weak::upgrade);
            stations.for_each(|station| station.close());
            workshop.planner.adapters.close();
            workshop.compiler.close();
        } else {
            // The keeper is in the middle of a change: left behind there, or dropping the host.
            self.current().stations.values().for_each(Station::close);
        }
        self.claims.release();
    }
}
