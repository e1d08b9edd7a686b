//! What a placement means for the workers, and for the threads of engines.

use std::sync::Arc;

use coreloom_abi::{CpuSet, Priority};
use coreloom_pool::{Layout, Limits};

use crate::Plan;
use crate::placement::{Allotment, Stream, Team};
use crate::plugins::Opened;

pub struct Layouts<'a> {
    plan: &'a Plan,
    /// By priority, the CPUs of all the models and pools that have it.
    cpus: [CpuSet; 3],
    /// Whether the CPUs are really there to be pinned to.
    is_live: bool,
}

impl<'a> Layouts<'a> {
    pub fn new(plan: &'a Plan, is_live: bool) -> Self {
        let (config, placement) = (&plan.config, &plan.placement);
        let mut cpus: [CpuSet; 3] = Default::default();
        for (name, allotment) in &placement.models {
            cpus[config.models[name].priority as usize] |= &allotment.team.cpus;
        }
        for (name, allotment) in &placement.pools {
            cpus[config.pools[name].priority as usize] |= &allotment.team.cpus;
        }
        Self {
            plan,
            cpus,
            is_live,
        }
    }

    pub fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        limits.slots = self.plan.placement.slots;
        limits.masks = self.plan.placement.workers.clone();
        limits
    }

    pub fn of_model(&self, name: &str, device: &str) -> Layout {
        let (model, allotment) = (&self.plan.models[name], &self.plan.placement.models[name]);
        let priority = model.config.priority;
        self.layout(allotment, allotment.on(device), &model.splitter, priority)
    }

    pub fn of_pool(&self, name: &str) -> Layout {
        let (allotment, splitter) = (
            &self.plan.placement.pools[name],
            &self.plan.pool_splitters[name],
        );
        let priority = self.plan.config.pools[name].priority;
        self.layout(allotment, &allotment.team, splitter, priority)
    }

    /// Where the last work of something unloaded ends, which ran on `before`: on CPUs that nobody
    /// holds or, if there are none, in the time that their holders leave.
    pub fn of_leaver(&self, mut before: Layout) -> Layout {
        let placement = &self.plan.placement;
        let own: CpuSet = before.streams.iter().flat_map(|s| s.cpus.clone()).collect();
        let workers: CpuSet = placement.workers.keys().copied().collect();
        let choices = [
            &own & &placement.unreserved,
            &workers & &placement.unreserved,
        ];
        let cpus = choices
            .into_iter()
            .chain([placement.unreserved.clone(), workers]);
        let mut cpus = cpus.chain([placement.machine.allowed()]);
        let cpus = cpus.find(|cpus| !cpus.is_empty()).unwrap_or(own);
        let mut stream = Stream::new(cpus.iter());
        stream.borrowed = &cpus - &placement.unreserved;
        (before.streams, before.caller_cpus) = (vec![stream], cpus);
        (before.gives_way, before.must_pin) = (true, false);
        before
    }

    /// The priority whose scheduling class a model's engine gets. Lowering a thread slows it
    /// against other processes too, so that is done only where somebody here needs it.
    pub fn engine_class(&self, name: &str, device: &str) -> Priority {
        let team = self.plan.placement.models[name].on(device);
        let priority = self.plan.models[name].config.priority;
        let mut above = self.cpus[priority as usize + 1..].iter();
        if borrows(team) {
            Priority::Low
        } else if above.any(|cpus| !cpus.is_disjoint(&team.cpus)) {
            priority
        } else {
            Priority::High
        }
    }

    fn layout(
        &self,
        allotment: &Allotment,
        team: &Team,
        splitter: &Opened,
        priority: Priority,
    ) -> Layout {
        let splitter = splitter.clone();
        let split = move |work: &_, tiers: &_| splitter.split(work, tiers);
        let mut layout = Layout::new(team.streams.clone(), Arc::new(split));
        let mut above = self.cpus[priority as usize + 1..].iter();
        layout.priority = priority;
        layout.caller_cpus = team.cpus.clone();
        layout.gives_way = borrows(team) || above.any(|cpus| !cpus.is_empty());
        layout.must_pin = allotment.exact && self.is_live;
        layout
    }
}

fn borrows(team: &Team) -> bool {
    team.streams
        .iter()
        .any(|stream| !stream.borrowed.is_empty())
}
