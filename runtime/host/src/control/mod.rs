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
mod warm;
mod yard;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use coreloom_abi::{CpuId, CpuSet};
use coreloom_pool::{Pool, os};
use coreloom_topology::{LimitsReader, Topology};
use crossbeam_channel::{Sender, unbounded};

use crate::config::Environment;
use crate::execution::{Compiler, Ledger};
use crate::loops::LoopPlace;
use crate::plan::{Adapters, Policy};
use crate::plugins::Plugins;
use crate::serving::Station;
use crate::threads::{self, lock};
use crate::timer::Timer;
use crate::{Config, Plan, Result, Setup};
use claims::Claims;
use files::Files;
pub use files::Reread;
use keeper::Order;

/// A mask is suspect if it allows at most one in so many CPUs.
const NARROW: usize = 4;

pub struct Control {
    pub pool: Pool,
    pub ledger: Arc<Ledger>,
    timer: Timer,
    keeper: Sender<Order>,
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
    claims: Claims,
    /// Unloaded ones too, for as long as a handle or a request keeps them.
    stations: BTreeMap<String, Weak<Station>>,
    pools: BTreeMap<String, Weak<LoopPlace>>,
}

/// Makes plans for the machine as it is now.
struct Planner {
    plugins: Plugins,
    environment: Environment,
    topology: Topology,
    /// False if the topology is assumed.
    is_live: bool,
    files: Files,
    adapters: Adapters,
}

/// A plan, and how long its models took to read.
pub struct Draft {
    plan: Plan,
    reading_time: Duration,
}

impl Control {
    /// Plans `config` and starts the host's threads. Nothing is loaded until [`Control::open`].
    pub fn new(
        config: &Config,
        setup: Setup,
        handles: &mut Vec<JoinHandle<()>>,
    ) -> Result<(Arc<Self>, Draft)> {
        let is_live = setup.topology.is_none();
        let limits = setup.limits.or_else(|| is_live.then(LimitsReader::live));
        let (keeper, orders) = unbounded();
        let told = keeper.clone();
        let report = Arc::new(move || _ = told.send(Order::Replan));
        let mut planner = Planner {
            plugins: setup.plugins,
            environment: setup
                .environment
                .map_or_else(Environment::from_process, Ok)?,
            topology: setup.topology.unwrap_or_else(Topology::live),
            is_live,
            files: Files::default(),
            adapters: Adapters::new(Policy::Defer(report)),
        };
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
            workshop: Mutex::new(Workshop {
                compiler: Compiler::new(ledger.clone(), timer.clone()),
                claims: Claims::new(planner.is_live),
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
        // The keeper's own thread may be the one that drops the host, in the middle of a change.
        let Ok(mut workshop) = self.workshop.try_lock() else {
            return self.current().stations.values().for_each(Station::close);
        };
        let stations = workshop.stations.values().filter_map(Weak::upgrade);
        stations.for_each(|station| station.close());
        workshop.planner.adapters.close();
        workshop.compiler.close();
        workshop.claims.release();
    }
}

impl Planner {
    /// Reads and plans `config` on the CPUs that loading may use.
    fn draft(&mut self, config: &Config, reread: Reread, before: Option<&Plan>) -> Result<Draft> {
        let start = Instant::now();
        let mut environment = self.environment.clone();
        if before.is_some() || config.models.is_empty() {
            // A variable that named a model at the start is no mistake once that is unloaded, and
            // a host that starts with none has yet to learn their names.
            let names = config.models.keys();
            let variables: Vec<String> = names.map(|n| Environment::model_variable(n)).collect();
            (environment.model_cpus).retain(|variable, _| variables.contains(variable));
        }
        if matches!(reread, Reread::Changed) {
            self.adapters.forget_failures();
        }
        // One model can come or go even while the others' demands cannot be met.
        let reduced = before.filter(|plan| {
            !matches!(reread, Reread::Changed)
                && plan.solver.place(&self.topology.machine()).is_err()
        });
        let reduced = reduced.map(|plan| &plan.placement);
        let plan = threads::on_cpus(&self.loading_cpus(config, before), || {
            let (known, stamps) = self.files.survey(config, reread);
            let plan = Plan::revised(
                config,
                &self.plugins,
                &environment,
                &self.topology,
                (&known, &mut self.adapters),
                reduced,
            )?;
            self.files.remember(&plan, stamps);
            Ok(plan)
        })?;
        let reading_time = start.elapsed();
        Ok(Draft { plan, reading_time })
    }

    /// OpenMP can bind the main thread before we start, and its mask then looks like the machine.
    fn warn_of_a_narrow_mask(&self, config: &Config, limits: &LimitsReader) {
        let (allowed, offered) = (self.topology.machine().allowed(), limits.without_mask());
        let is_meant = config.cpus.is_some() || self.environment.cpus.is_some();
        if !is_meant && allowed.len() * NARROW <= offered.len() {
            tracing::warn!(
                "the process's affinity mask allows only the CPUs {allowed} of {offered}. If that \
                 is meant, say so with `cpus`; if a library bound the main thread, as OpenMP does \
                 under OMP_PROC_BIND, start the host before it"
            );
        }
    }

    /// The best guess at `host_cpus` before the placement is known.
    fn loading_cpus(&self, config: &Config, before: Option<&Plan>) -> CpuSet {
        let limits = [
            self.environment.cpus.as_ref().or(config.cpus.as_ref()),
            config.host_cpus.as_ref(),
            before.map(|plan| &plan.placement.host_cpus),
        ];
        let narrow = |cpus: CpuSet, limit: &CpuSet| match cpus.is_disjoint(limit) {
            true => cpus,
            false => &cpus & limit,
        };
        let allowed = self.topology.machine().allowed();
        limits.into_iter().flatten().fold(allowed, narrow)
    }
}
