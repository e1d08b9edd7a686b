//! The thread that follows the cgroup's limits, asks placers again, takes in the devices that
//! have been opened, and frees idle memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coreloom_abi::CpuId;
use coreloom_topology::{LimitsReader, Topology};
use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::{Control, Workshop};
use crate::placement::{Moment, Placement};
use crate::threads::{self, Thread, lock};
use crate::{Plan, Result};

/// How often the limits are read.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Fewer than these are no cause for a warning.
const THROTTLED_PERIODS: u64 = 10;
/// A placer that asks to be called later is called after this long.
const MOST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

pub enum Order {
    /// A config has been loaded.
    Resume,
    /// A device has been opened, or found missing.
    Replan,
    End,
}

struct Keeper {
    control: Arc<Control>,
    limits: Option<LimitsReader>,
    started: Instant,
    /// When the placers were last told the load, and the workers' time by then.
    told: (Instant, BTreeMap<CpuId, Duration>),
    /// The limits have changed since the config was loaded, so its demands may have to give.
    has_new_limits: bool,
    /// The host has not yet followed them.
    is_behind: bool,
    /// The kernel's count of throttled periods at the start, until more have been warned of.
    throttled: Option<u64>,
    /// The last complaint, which is not repeated.
    complaint: Option<String>,
}

pub fn start(
    control: Arc<Control>,
    limits: Option<LimitsReader>,
    orders: Receiver<Order>,
) -> Result<Thread> {
    let keeper = Keeper {
        control,
        throttled: limits.as_ref().map(LimitsReader::throttled_periods),
        limits,
        started: Instant::now(),
        told: (Instant::now(), BTreeMap::new()),
        has_new_limits: false,
        is_behind: false,
        complaint: None,
    };
    threads::spawn("coreloom-keeper", move || keeper.serve(&orders))
}

impl Keeper {
    fn serve(mut self, orders: &Receiver<Order>) {
        let mut order = orders.recv().map_err(RecvTimeoutError::from);
        let (mut look_at, mut ask_at) = (Instant::now() + LOOK_EVERY, None);
        loop {
            match order {
                Ok(Order::End) | Err(RecvTimeoutError::Disconnected) => return,
                Ok(Order::Resume) => {
                    self.move_house();
                    ask_at = self.next_question();
                    // The first figures that placers see start here.
                    ask_at.inspect(|_| _ = self.moment());
                }
                Ok(Order::Replan) => match self.control.replan() {
                    Ok(()) => self.move_house(),
                    Err(error) => tracing::warn!("the devices stay as they are: {error}"),
                },
                Err(RecvTimeoutError::Timeout) => {}
            }
            if Instant::now() >= look_at {
                self.follow_limits();
                self.watch_throttling();
                self.control.trim(true);
                look_at = Instant::now() + LOOK_EVERY;
                ask_at = ask_at.or_else(|| self.next_question());
            }
            if ask_at.is_some_and(|at| Instant::now() >= at) {
                let control = self.control.clone();
                self.place_again(&mut lock(&control.workshop));
                ask_at = self.next_question();
            }
            order = orders.recv_deadline(ask_at.map_or(look_at, |at| at.min(look_at)));
        }
    }

    fn next_question(&self) -> Option<Instant> {
        let wait = self.control.current().plan.placement.again_after?;
        Some(Instant::now() + wait.min(MOST_WAIT))
    }

    /// Takes the host's own threads to where they now belong.
    fn move_house(&self) {
        let cpus = self.control.current().plan.placement.host_cpus.clone();
        threads::confine(&cpus);
        self.control.timer.move_to(cpus);
    }

    /// Our own threads keep within a quota, but the application's and other processes' may not.
    fn watch_throttling(&mut self) {
        let has_quota = self.control.current().plan.topology.quota_cpus.is_some();
        let (Some(limits), Some(before), true) = (&self.limits, self.throttled, has_quota) else {
            return;
        };
        let periods = limits.throttled_periods().saturating_sub(before);
        if periods >= THROTTLED_PERIODS {
            tracing::warn!(
                "the kernel has throttled the process in {periods} periods of its CPU quota"
            );
            self.throttled = None;
        }
    }

    fn follow_limits(&mut self) {
        let Some(limits) = self.limits.as_ref().map(LimitsReader::read) else {
            return;
        };
        let control = self.control.clone();
        let workshop = &mut *lock(&control.workshop);
        let topology = &mut workshop.planner.topology;
        let bounds = |it: &Topology| (it.allowed.clone(), it.quota_cpus, it.memory_limit_bytes);
        let before = bounds(topology);
        topology.set_limits(&limits);
        if topology.allowed != before.0 {
            workshop.compiler.forget_engines();
        }
        if bounds(topology) != before {
            let cpus = topology
                .allowed
                .clone()
                .unwrap_or_else(|| topology.online());
            let quota = topology
                .quota_cpus
                .map_or("none".into(), |it| it.to_string());
            tracing::warn!(
                "the process's limits have changed (CPUs {cpus}, quota {quota}); placing again"
            );
            (self.has_new_limits, self.is_behind) = (true, true);
        }
        if self.is_behind {
            self.place_again(workshop);
        }
    }

    /// An answer that cannot be carried out leaves the old plan.
    fn place_again(&mut self, workshop: &mut Workshop) {
        match self.try_placing_again(workshop) {
            Ok(()) => (self.is_behind, self.complaint) = (false, None),
            Err(error) if self.complaint == Some(error.to_string()) => {}
            Err(error) => {
                tracing::warn!("the placement stays as it is: {error}");
                self.complaint = Some(error.to_string());
            }
        }
    }

    fn try_placing_again(&mut self, workshop: &mut Workshop) -> Result<()> {
        let (before, topology) = (
            self.control.current().plan.clone(),
            &workshop.planner.topology,
        );
        let placement = self.solve(&before, &topology.machine())?;
        if placement == before.placement && !self.is_behind {
            return Ok(());
        }
        let mut plan = Plan::clone(&before);
        let budget = plan.config.memory.map(|size| size.0);
        plan.memory_bytes = budget.or(topology.memory_limit_bytes);
        (plan.topology, plan.placement) = (topology.clone(), placement);
        self.control.apply(workshop, plan, None)?;
        self.move_house();
        Ok(())
    }

    fn solve(&mut self, plan: &Plan, machine: &coreloom_abi::Machine) -> Result<Placement> {
        let (solver, moment) = (&plan.solver, self.moment());
        // An ordinary round's illegal answer must not send a model to a last resort.
        let has_lost = self.has_new_limits && (self.is_behind || solver.place(machine).is_err());
        Ok(match has_lost {
            true => solver.place_on_what_is_left(machine, &plan.placement, &moment)?,
            false => solver.rebalance(machine, &plan.placement, &moment)?,
        })
    }

    /// How the host has fared since the last call.
    fn moment(&mut self) -> Moment {
        let now = (Instant::now(), self.control.busy_time());
        let (then, busy_then) = std::mem::replace(&mut self.told, now);
        let (now, busy) = &self.told;
        let mut moment = Moment::new(*now - self.started);
        for (cpu, &time) in busy {
            let time = time.saturating_sub(busy_then.get(cpu).copied().unwrap_or(time));
            let share = time.div_duration_f64((*now - then).max(Duration::from_nanos(1)));
            moment.cpu_use.push((*cpu, share.min(1.0)));
        }
        for (name, station) in &self.control.current().stations {
            moment.loads.insert(name.clone(), station.take_load());
        }
        moment
    }
}
