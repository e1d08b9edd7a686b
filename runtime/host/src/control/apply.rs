//! Carrying out a plan. All that can fail comes first, and changes nothing that requests see.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, Weak};
use std::time::{Duration, Instant};

use coreloom_abi::Tensor;

use super::budget::Budget;
use super::layouts::Layouts;
use super::yard::Yard;
use super::{Control, Current, Workshop, warm};
use crate::execution::Deployment;
use crate::loops::LoopPlace;
use crate::serving::Station;
use crate::{Error, ErrorKind, Plan, Result};

/// A model that is compiled, and does not serve yet.
struct Prepared {
    station: Arc<Station>,
    deployment: Arc<Deployment>,
    load_time: Duration,
    warm_up: Vec<Vec<Tensor<'static>>>,
    is_new: bool,
}

impl Control {
    /// `reading_time` is `None` if the config and its files are the same.
    pub(super) fn apply(
        &self,
        workshop: &mut Workshop,
        plan: Plan,
        reading_time: Option<Duration>,
    ) -> Result<()> {
        let before = self.current().plan.clone();
        self.claims.hold(&[&plan.placement, &before.placement])?;
        // Weights are admitted under the new limit, and must not push requests out under the old.
        let limits = before.memory_bytes.zip(plan.memory_bytes);
        self.ledger.set_limit(limits.map(|(old, new)| old.max(new)));
        let applied = self.switch(workshop, Arc::new(plan), reading_time);
        self.ledger.set_limit(self.current().plan.memory_bytes);
        workshop.compiler.sweep();
        workshop.stations.retain(|_, it| it.strong_count() > 0);
        workshop.pools.retain(|_, it| it.strong_count() > 0);
        self.claims.hold(&[&self.current().plan.placement])?;
        applied
    }

    fn switch(
        &self,
        workshop: &mut Workshop,
        plan: Arc<Plan>,
        reading_time: Option<Duration>,
    ) -> Result<()> {
        let layouts = Layouts::new(&plan, workshop.planner.is_live);
        let budget = reading_time.and_then(|_| Budget::new(&plan));
        let check_budget = |workshop: &Workshop| match &budget {
            Some(budget) => budget.check(&workshop.compiler, &layouts, self.ledger.usage().weights),
            None => Ok(()),
        };
        // First by the estimates, so that a load which is refused takes nobody's room meanwhile.
        check_budget(workshop)?;
        let mut names: Vec<&String> = plan.models.keys().collect();
        names.sort_by_key(|&name| Reverse(plan.models[name].config.priority));
        let mut models = Vec::new();
        for name in names {
            let prepared = self.prepare(workshop, &plan, &layouts, name, reading_time);
            models.push(prepared.map_err(|error| blame(&plan, name, error))?);
        }
        check_budget(workshop)?;
        let pools = plan.config.pools.keys();
        let pools = pools.map(|name| {
            Ok((
                name.clone(),
                self.place_for_loops(workshop, &layouts, name)?,
            ))
        });
        let pools: BTreeMap<_, _> = pools.collect::<Result<_>>()?;
        self.move_everyone(workshop, &plan, &layouts)?;

        let deployments: Vec<_> = models.iter().map(|it| it.deployment.clone()).collect();
        let stations = models.into_iter().map(Prepared::serve).collect();
        // Only now, so that no model warms up while another's better device is compiled.
        for deployment in deployments {
            if let Some((fleet, auto)) = deployment.fleet.as_ref().zip(deployment.auto.as_ref()) {
                fleet.start(auto);
            }
        }
        self.publish(Current {
            plan,
            stations,
            pools,
        });
        Ok(())
    }

    fn prepare(
        &self,
        workshop: &mut Workshop,
        plan: &Plan,
        layouts: &Layouts,
        name: &str,
        reading_time: Option<Duration>,
    ) -> Result<Prepared> {
        let start = Instant::now();
        let station = workshop.stations.get(name).and_then(Weak::upgrade);
        let station = station.unwrap_or_else(|| Station::new(name, &self.pool, &self.timer));
        (workshop.stations).insert(name.to_owned(), Arc::downgrade(&station));

        let before = station.current().ok();
        let mut yard = Yard {
            compiler: &mut workshop.compiler,
            control: self,
            plan,
            layouts,
            station: &station,
        };
        let deployment = Arc::new(yard.deploy(before.as_ref().map(|(old, _)| &**old))?);
        let is_new = before.is_none();
        let kept = before.filter(|(old, _)| reading_time.is_none() || is_same(old, &deployment));
        let (load_time, warm_up) = match kept {
            Some((_, load_time)) => (load_time, Vec::new()),
            None => {
                let time = reading_time.unwrap_or_default() + start.elapsed();
                (time, warm::inputs(&deployment)?)
            }
        };
        Ok(Prepared {
            station,
            deployment,
            load_time,
            warm_up,
            is_new,
        })
    }

    fn place_for_loops(
        &self,
        workshop: &mut Workshop,
        layouts: &Layouts,
        name: &str,
    ) -> Result<Arc<LoopPlace>> {
        if let Some(place) = workshop.pools.get(name).and_then(Weak::upgrade) {
            return Ok(place);
        }
        let place = Arc::new(LoopPlace {
            name: name.to_owned(),
            tenant: self.pool.tenant(layouts.of_pool(name))?,
            is_loaded: AtomicBool::new(false),
        });
        workshop
            .pools
            .insert(name.to_owned(), Arc::downgrade(&place));
        Ok(place)
    }

    /// Gives every tenant its new workers, all at once.
    fn move_everyone(&self, workshop: &Workshop, plan: &Plan, layouts: &Layouts) -> Result<()> {
        let mut moves = Vec::new();
        for station in workshop.stations.values().filter_map(Weak::upgrade) {
            for (device, tenant) in station.tenancy.tenants() {
                let layout = match plan.models.contains_key(&station.name) {
                    true => layouts.of_model(&station.name, &device),
                    false => layouts.of_leaver(tenant.layout()),
                };
                moves.push((tenant, layout));
            }
        }
        for place in workshop.pools.values().filter_map(Weak::upgrade) {
            let layout = match plan.config.pools.contains_key(&place.name) {
                true => layouts.of_pool(&place.name),
                false => layouts.of_leaver(place.tenant.layout()),
            };
            moves.push((place.tenant.clone(), layout));
        }
        Ok(self.pool.rearrange(&layouts.limits(), &moves)?)
    }

    fn publish(&self, next: Current) {
        let next = Arc::new(next);
        for place in next.pools.values() {
            place.is_loaded.store(true, Relaxed);
        }
        let mut current = self.current.write().unwrap_or_else(PoisonError::into_inner);
        let before = std::mem::replace(&mut *current, next.clone());
        drop(current);
        for (name, place) in &before.pools {
            place
                .is_loaded
                .store(next.pools.contains_key(name), Relaxed);
        }
        for (name, station) in &before.stations {
            if !next.stations.contains_key(name) {
                station.deploy(None);
            }
        }
    }
}

impl Prepared {
    fn serve(self) -> (String, Arc<Station>) {
        let (station, mut load_time) = (self.station, self.load_time);
        if !self.warm_up.is_empty() {
            let start = Instant::now();
            let fleet = self.deployment.fleet.as_ref();
            fleet.inspect(|fleet| fleet.set_warming_up(true));
            warm::up(&station, &self.deployment, self.warm_up);
            fleet.inspect(|fleet| fleet.set_warming_up(false));
            load_time += start.elapsed();
        }
        if self.is_new {
            station.reset_statistics();
        }
        station.deploy(Some((self.deployment, load_time)));
        (station.name.clone(), station)
    }
}

/// Whether the new one needs no warming up, since the old one has done that.
fn is_same(old: &Deployment, new: &Deployment) -> bool {
    let (was, is) = (&old.config, &new.config);
    old.has_parts_of(new) && (&was.shapes, &was.samples) == (&is.shapes, &is.samples)
}

/// Points at the model in the config, unless the error already does.
pub(super) fn blame(plan: &Plan, name: &str, error: Error) -> Error {
    match error.kind() {
        ErrorKind::Config => error,
        kind => Error::new(
            kind,
            plan.config
                .error_at(&["models", name], error.of_model(name)),
        ),
    }
}
