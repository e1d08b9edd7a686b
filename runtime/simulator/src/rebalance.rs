//! Asking the placers again, with the load, and carrying out their moves.

use std::collections::BTreeMap;
use std::time::Duration;

use coreloom_abi::{CpuId, Load, Machine, Result};
use coreloom_host::placement::{Moment, Placement};
use coreloom_host::report::Tally;
use coreloom_pool::policy::Nanos;

use crate::clock::{Event, nanos};
use crate::simulation::Simulation;

/// As in a host, a placer that asks to be called sooner is called after this long.
const LEAST_WAIT: Nanos = 1_000_000;

/// What the placers were last told, and what came of their answers.
pub(crate) struct Keeper {
    machine: Machine,
    told_at: Nanos,
    busy_then: BTreeMap<CpuId, Nanos>,
    /// How often a model's CPUs have changed.
    pub moves: u64,
    /// The first answer that could not be carried out.
    pub complaint: Option<String>,
}

impl Keeper {
    pub fn new(machine: Machine) -> Self {
        Self {
            machine,
            told_at: 0,
            busy_then: BTreeMap::new(),
            moves: 0,
            complaint: None,
        }
    }
}

impl Simulation<'_> {
    pub fn await_rebalance(&mut self) {
        if let Some(wait) = self.placement.again_after {
            self.clock
                .after(nanos(wait).max(LEAST_WAIT), Event::Rebalance);
            for model in &mut self.models {
                model.counts.recent = Some(Tally::default());
            }
        }
    }

    pub fn rebalance(&mut self) -> Result<()> {
        let moment = self.moment();
        match self
            .plan
            .solver
            .rebalance(&self.keeper.machine, &self.placement, &moment)
        {
            Ok(placement) if placement == self.placement => {}
            Ok(placement) => self.move_to(placement)?,
            Err(error) => {
                let complain = || {
                    format!(
                        "at {:?} the placement stayed as it was: {}",
                        moment.now,
                        error.message()
                    )
                };
                self.keeper.complaint.get_or_insert_with(complain);
            }
        }
        self.await_rebalance();
        Ok(())
    }

    fn move_to(&mut self, placement: Placement) -> Result<()> {
        let mut moves = Vec::new();
        for model in &mut self.models {
            let (before, allotment) = (
                &self.placement.models[model.name],
                &placement.models[model.name],
            );
            if (&before.team, &before.device_teams) != (&allotment.team, &allotment.device_teams) {
                self.keeper.moves += 1;
                model.follow(allotment);
                let devices = model.devices.iter();
                moves.extend(devices.map(|it| (it.tenant, allotment.on(it.name).streams.clone())));
            }
        }
        self.workers
            .policy
            .set_slots(placement.slots, self.clock.now());
        self.workers.policy.set_streams(moves, self.clock.now());
        self.placement = placement;
        (0..self.models.len()).try_for_each(|index| self.serve(index))
    }

    /// How the host has fared since the last call.
    fn moment(&mut self) -> Moment {
        let (now, busy) = (self.clock.now(), self.workers.record.busy());
        let mut moment = Moment::new(Duration::from_nanos(now));
        for &cpu in self.placement.workers.keys() {
            let time = busy[&cpu] - self.keeper.busy_then.get(&cpu).unwrap_or(&0);
            let share = time as f64 / (now - self.keeper.told_at) as f64;
            moment.cpu_use.push((cpu, share.min(1.0)));
        }
        (self.keeper.told_at, self.keeper.busy_then) = (now, busy);
        for model in &mut self.models {
            let recent = model
                .counts
                .recent
                .take()
                .unwrap_or_default()
                .report(moment.now);
            let time = |ms: Option<f64>| Duration::from_secs_f64(ms.unwrap_or(0.0) / 1e3);
            let mut load = Load::default();
            (load.queued, load.running) = (model.line.len() as u64, model.counts.running);
            (load.completed, load.p50, load.p99) =
                (recent.requests, time(recent.p50_ms), time(recent.p99_ms));
            moment.loads.insert(model.name.to_owned(), load);
        }
        moment
    }
}
