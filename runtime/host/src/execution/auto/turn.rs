//! One event in a fleet's life. Its consequences are decided under the fleet's lock, and carried
//! out when that has been released.

use std::sync::{Arc, MutexGuard, Weak};
use std::time::Duration;

use coreloom_abi::Tensor;
use coreloom_pool::policy::Terms;

use super::{Attempt, Fleet, Purpose, Request, State, Tensors, agreement, keep};
use crate::auto::{Action, AttemptId};
use crate::execution::{Deployment, Flight};
use crate::plan::Scout;
use crate::threads::lock;
use crate::{Error, Result};

pub struct Turn<'a> {
    fleet: &'a Arc<Fleet>,
    pub(super) state: MutexGuard<'a, State>,
    /// Each with the flight on the fleet that it is for, if any.
    starts: Vec<(Arc<Flight>, Tensors, Option<Arc<Flight>>)>,
    stuck: Vec<(Arc<Flight>, Error)>,
    answers: Vec<(Arc<Flight>, Result<Tensors>)>,
    warnings: Vec<String>,
    spent: Vec<Arc<Deployment>>,
    /// A new witness, and the heir that is to have it too.
    bequest: Option<(Weak<Fleet>, (Tensors, Tensors))>,
}

impl<'a> Turn<'a> {
    pub fn new(fleet: &'a Arc<Fleet>) -> Self {
        Self {
            fleet,
            state: lock(&fleet.state),
            starts: Vec::new(),
            stuck: Vec::new(),
            answers: Vec::new(),
            warnings: Vec::new(),
            spent: Vec::new(),
            bequest: None,
        }
    }

    pub fn now(&self) -> Duration {
        self.fleet.epoch.elapsed()
    }

    pub fn compiled(&mut self, route: usize, built: Result<Deployment>) {
        let (built, now) = (keep(&mut self.state.deployments[route], built), self.now());
        self.state.dispatcher.compiled(route, built, now);
    }

    fn take_attempt(&mut self, id: AttemptId) -> Option<Attempt> {
        let index = self.state.attempts.iter().position(|it| it.id == id)?;
        Some(self.state.attempts.swap_remove(index))
    }

    fn landed(&mut self, id: AttemptId, outputs: Result<Tensors>) {
        // It is not there if it has been abandoned.
        let Some(attempt) = self.take_attempt(id) else {
            return;
        };
        let now = self.now();
        match (attempt.purpose, outputs) {
            (_, Err(error)) => self.state.dispatcher.failed(id, error, now),
            (Purpose::Check(expected), Ok(outputs)) => {
                let verdict = self.judge(&expected, &outputs);
                self.state.dispatcher.checked(id, verdict);
            }
            (Purpose::Request(flight), Ok(outputs)) => {
                if let Some((_, inputs)) = self.state.dispatcher.answered(id, now) {
                    self.note_witness(inputs, &outputs);
                }
                flight.set_devices(attempt.flight.devices());
                self.answers.push((flight, Ok(outputs)));
            }
        }
    }

    fn judge(&self, expected: &Tensors, outputs: &Tensors) -> Result<(), String> {
        let model = &self.fleet.blueprint().model;
        let tolerance = model.config.auto.unwrap_or_default().tolerance;
        let mut triples = model.graph.outputs.iter().zip(expected).zip(outputs);
        triples.try_for_each(|((&id, expected), got)| {
            let compared = agreement::compare(expected, got, tolerance);
            compared.map_err(|how| format!("its output {:?} {how}", model.graph[id].name))
        })
    }

    fn note_witness(&mut self, inputs: Tensors, outputs: &Tensors) {
        let state = &mut *self.state;
        // Generated inputs are poor evidence: on noise, a detector finds nothing on any device.
        let is_real =
            !state.is_warming_up || !self.fleet.blueprint().model.config.samples.is_empty();
        if is_real && state.witness.is_none() && state.dispatcher.wants_witness() {
            let inputs = inputs.into_iter().map(Tensor::into_owned).collect();
            let witness = state.witness.insert((inputs, outputs.clone()));
            self.bequest = Some((state.heir.clone(), witness.clone()));
        }
    }

    fn obey(&mut self, action: Action<Request>) {
        match action {
            Action::Compile(route) => self.state.due.push(route),
            Action::Free(route) => self.spent.extend(self.state.deployments[route].take()),
            Action::Distrust(route) => {
                let route = &self.fleet.routes[route];
                route.blueprint.distrust(&route.device.name);
            }
            Action::Run(id, route, (flight, inputs)) => {
                self.attempt(id, route, inputs, Purpose::Request(flight));
            }
            Action::Check(id, route) => {
                let (inputs, outputs) = self.state.witness.clone().expect("it was said to be");
                self.attempt(id, route, inputs, Purpose::Check(outputs));
            }
            Action::Abandon(id, why) => {
                if let Some(Attempt { route, flight, .. }) = self.take_attempt(id) {
                    let copy = Arc::<Deployment>::downgrade(&flight.deployment);
                    self.fleet.routes[route].device.scout.note_stuck(copy);
                    self.stuck.push((flight, why));
                }
            }
            Action::Fail((flight, _), error) => self.answers.push((flight, Err(error))),
            Action::Warn(warning) => self.warnings.push(warning),
        }
    }

    fn attempt(&mut self, id: AttemptId, route: usize, inputs: Tensors, purpose: Purpose) {
        let deployment = self.state.deployments[route].clone();
        let deployment = deployment.expect("the route is compiled");
        let (terms, served) = match &purpose {
            Purpose::Request(flight) => (flight.terms, Some(flight.clone())),
            Purpose::Check(_) => (Terms::new(deployment.config.priority, None, 0), None),
        };
        let fleet = Arc::downgrade(self.fleet);
        let flight = Flight::new(deployment, terms, move |_, outputs| {
            if let Some(fleet) = fleet.upgrade() {
                let mut turn = Turn::new(&fleet);
                turn.landed(id, outputs);
                turn.end(None);
            }
        });
        if served.as_ref().is_some_and(|it| it.standing.has_waived()) {
            flight.standing.waive();
        }
        self.starts.push((flight.clone(), inputs, served));
        self.state.attempts.push(Attempt {
            id,
            route,
            flight,
            purpose,
        });
    }

    fn set_alarms(&mut self, now: Duration) {
        let (fleet, state) = (self.fleet, &mut *self.state);
        let ring_now = |alarm| fleet.timer.ring_at(fleet.epoch, alarm);
        let due = (!state.due.is_empty()).then_some(now);
        let next = due.or(state.dispatcher.wake_at());
        if let Some(at) = next.filter(|&at| state.alarm.is_none_or(|alarm| at < alarm)) {
            state.alarm = Some(at);
            (fleet.timer).ring_at(fleet.epoch + at, Arc::<Fleet>::downgrade(fleet));
        }
        if state.dispatcher.has_begun() {
            (state.unopened.drain(..)).for_each(|it| ring_now(Arc::<Scout>::downgrade(&it)));
        }
        if let Some(capacity) = state.dispatcher.capacity()
            && std::mem::replace(&mut *lock(&fleet.capacity), capacity) != capacity
        {
            ring_now(fleet.queue.clone());
        }
    }

    /// Decides what follows, releases the lock, and acts. This thread will wait for `own`.
    pub fn end(mut self, own: Option<&Arc<Flight>>) {
        let (now, state) = (self.now(), &mut *self.state);
        state.dispatcher.withdraw(|(flight, _)| flight.is_stopped());
        for attempt in &state.attempts {
            if let Some(at) = attempt.flight.standing.last_held_up() {
                state.dispatcher.excuse(attempt.id, at - self.fleet.epoch);
            }
        }
        let actions = state.dispatcher.decide(state.witness.is_some(), now);
        actions.into_iter().for_each(|action| self.obey(action));
        if !self.state.dispatcher.wants_witness() {
            self.state.witness = None;
        }
        self.set_alarms(now);
        let is_watched = self.state.watchers > 0;
        drop(self.state);

        drop(self.spent);
        let model = &self.fleet.model;
        (self.warnings.iter()).for_each(|it| tracing::warn!("model {model:?}: {it}"));
        if is_watched {
            self.fleet.changed.notify_all();
        }
        if let Some((heir, witness)) = self.bequest {
            bequeath(&heir, witness);
        }
        let is_own = |(.., served): &mut (_, _, Option<_>)| {
            (served.as_ref().zip(own)).is_some_and(|(served, own)| Arc::ptr_eq(served, own))
        };
        let own = self.starts.extract_if(.., is_own).next();
        (self.starts.into_iter()).for_each(|(flight, inputs, _)| flight.begin(inputs, false));
        (self.answers.into_iter()).for_each(|(flight, outputs)| flight.finish(outputs));
        (self.stuck.into_iter()).for_each(|(flight, why)| flight.abandon(why));
        (own.into_iter()).for_each(|(flight, inputs, _)| flight.begin(inputs, true));
    }
}

fn bequeath(heir: &Weak<Fleet>, witness: (Tensors, Tensors)) {
    if let Some(heir) = heir.upgrade() {
        let mut turn = Turn::new(&heir);
        turn.state.witness.get_or_insert(witness);
        turn.end(None);
    }
}
