//! Running a model under `Auto`: on the best of its routes that works at the time.
//!
//! Such a model's [`Deployment`] has a `Fleet` in place of stages. Each flight on it is a *trip*,
//! which makes one *attempt* after another, each a flight of its own on one route's deployment.
//! `roster` knows where the routes stand, `turn` acts on that, and `agreement` checks a new device.

mod agreement;
mod roster;
mod turn;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use coreloom_abi::Tensor;

use super::{Blueprint, Deployment, Flight};
use crate::threads::{self, lock};
use crate::timer::{Alarm, Timer};
use crate::{Error, ErrorKind, Result};
use roster::{Phase, Roster};
use turn::{Attempt, Trip, Turn};

type Tensors = Vec<Tensor<'static>>;

/// One candidate that can run the model.
pub struct Route {
    pub device: String,
    pub is_engine: bool,
    pub blueprint: Blueprint,
}

pub struct Fleet {
    model: String,
    /// Best first. A thread that compiles one keeps no more than that.
    routes: Vec<Arc<Route>>,
    timer: Timer,
    /// Rung when `lanes` has changed.
    queue: Weak<dyn Alarm>,
    lanes: AtomicUsize,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    roster: Roster,
    /// Trips for which no route is ready.
    waiting: Vec<Trip>,
    attempts: Vec<Attempt>,
    /// The inputs and outputs of a request, kept for a route that is coming to agree with.
    witness: Option<(Tensors, Tensors)>,
    /// Until then, only what a trip needs is compiled.
    is_started: bool,
    /// When the timer will next ring.
    alarm: Option<Instant>,
    /// How many threads are in [`Fleet::wait`].
    watchers: usize,
}

/// How far a fleet is from serving on the best route that works.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    /// A device is compiled, and no request has come to check it with.
    NeedsInput,
    Coming,
}

impl Fleet {
    /// Compiles what the first requests will run on. The rest waits for [`Fleet::start`].
    pub fn load(
        model: &str,
        routes: Vec<Route>,
        timer: &Timer,
        queue: Weak<dyn Alarm>,
    ) -> Result<Arc<Self>> {
        let are_engines = routes.iter().map(|route| route.is_engine);
        let state = State {
            roster: Roster::new(&routes[0].blueprint.model.config, are_engines),
            waiting: Vec::new(),
            attempts: Vec::new(),
            witness: None,
            is_started: false,
            alarm: None,
            watchers: 0,
        };
        let fleet = Arc::new(Self {
            model: model.to_owned(),
            routes: routes.into_iter().map(Arc::new).collect(),
            timer: timer.clone(),
            queue,
            lanes: AtomicUsize::new(1),
            state: Mutex::new(state),
            changed: Condvar::new(),
        });
        fleet.compile_first().map(|()| fleet)
    }

    /// Nobody else knows the fleet yet, so this may compile under its lock.
    fn compile_first(self: &Arc<Self>) -> Result<()> {
        let mut turn = Turn::new(self);
        let (stand_in, is_cumulative) = (turn.roster().stand_in, turn.roster().is_cumulative);
        let others = (0..self.routes.len()).filter(|&route| Some(route) != stand_in);
        let mut kind = ErrorKind::Failed;
        for route in stand_in.into_iter().chain(others) {
            let blueprint = &self.routes[route].blueprint;
            let is_served = turn.roster().serving().next().is_some();
            let phase = match !is_served || (is_cumulative && stand_in.is_none()) {
                true => Phase::Ready,
                false if blueprint.is_compiled() => Phase::Unproven,
                false => continue,
            };
            let built = blueprint.build().inspect_err(|error| kind = error.kind());
            turn.compiled(route, built, phase);
        }
        if turn.roster().serving().next().is_none() {
            return Err(Error::new(kind, turn.why_none_works()));
        }
        turn.end(None);
        Ok(())
    }

    /// Begins to compile the better routes. Call it after warming up.
    pub fn start(self: &Arc<Self>) {
        let mut turn = Turn::new(self);
        // Generated inputs are poor evidence: on noise, a detector finds nothing on any device.
        if !turn.state.is_started && self.routes[0].blueprint.model.config.samples.is_empty() {
            turn.state.witness = None;
        }
        turn.state.is_started = true;
        turn.end(None);
    }

    /// Whether it is what `routes` would make, and so can serve on through a change.
    pub fn is_like(&self, routes: &[Route]) -> bool {
        let mut pairs = self.routes.iter().zip(routes);
        self.routes.len() == routes.len()
            && pairs
                .all(|(own, new)| own.device == new.device && own.blueprint.is_like(&new.blueprint))
    }

    pub fn blueprint(&self) -> &Blueprint {
        &self.routes[0].blueprint
    }

    pub(super) fn lanes(&self) -> usize {
        self.lanes.load(Relaxed)
    }

    /// The deployments that take new requests, and whether they only stand in for a better one.
    pub(super) fn serving(&self) -> (Vec<Arc<Deployment>>, bool) {
        let roster = &lock(&self.state).roster;
        let deployments = roster.serving().filter_map(|it| it.deployment.clone());
        let stands_in = !roster.is_cumulative && roster.coming().next().is_some();
        (deployments.collect(), stands_in)
    }

    /// The candidates that are set aside, and why.
    pub fn set_aside(&self) -> Vec<(String, String)> {
        self.causes(&lock(&self.state).roster)
    }

    fn causes(&self, roster: &Roster) -> Vec<(String, String)> {
        let members = roster.members.iter().zip(&self.routes);
        let causes = members.filter_map(|(member, route)| match &member.phase {
            Phase::Aside { why, .. } => Some((route.device.clone(), why.clone())),
            _ => None,
        });
        causes.collect()
    }

    /// Waits for at most `timeout` while a better route is coming by itself.
    pub fn wait(&self, timeout: Duration) -> Readiness {
        let mut state = lock(&self.state);
        state.watchers += 1;
        let is_coming = |state: &mut State| state.readiness() == Readiness::Coming;
        let waited = self.changed.wait_timeout_while(state, timeout, is_coming);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.watchers -= 1;
        state.readiness()
    }

    pub(super) fn run(self: &Arc<Self>, flight: &Arc<Flight>, mut inputs: Tensors, may_help: bool) {
        // A stuck engine, or a check, may read them after the caller has its answer.
        if self.routes.len() > 1 && self.routes.iter().any(|route| route.is_engine) {
            inputs = inputs.into_iter().map(Tensor::into_owned).collect();
        }
        let mut turn = Turn::new(self);
        turn.state.waiting.push(Trip::new(flight.clone(), inputs));
        turn.end(Some(flight).filter(|_| may_help));
    }

    /// Ends the trip of a `flight` that has been stopped.
    pub(super) fn recall(self: &Arc<Self>, flight: &Flight, why: Error) {
        let turn = Turn::new(self);
        let mut attempts = turn.state.attempts.iter();
        let attempt = attempts.find(|attempt| attempt.is_for(flight));
        let attempt = attempt.map(|attempt| attempt.flight.clone());
        turn.end(None);
        attempt.inspect(|attempt| attempt.stop(why));
    }

    /// On a thread of its own, since a device may take any time, or never return.
    fn compile_later(self: &Arc<Self>, index: usize) -> Result<()> {
        let (fleet, route) = (Arc::downgrade(self), self.routes[index].clone());
        let compile = move || {
            let built = route.blueprint.build();
            if let Some(fleet) = fleet.upgrade() {
                let mut turn = Turn::new(&fleet);
                turn.compiled(index, built, Phase::Unproven);
                turn.end(None);
            }
        };
        threads::spawn("coreloom-load", compile).map(drop)
    }
}

/// Threads that compile are started here, so that they inherit the timer's `host_cpus`.
impl Alarm for Fleet {
    fn ring(self: Arc<Self>) {
        let mut turn = Turn::new(&self);
        let now = turn.now;
        turn.state.alarm.take_if(|alarm| *alarm <= now);
        turn.abandon_stuck();
        let due: Vec<usize> = turn.roster().all(Phase::Due).collect();
        for route in due {
            turn.roster().members[route].phase = Phase::Compiling;
            if let Err(error) = self.compile_later(route) {
                turn.compiled(route, Err(error), Phase::Unproven);
            }
        }
        turn.end(None);
    }
}

impl State {
    fn readiness(&self) -> Readiness {
        let is_unproven = |route: usize| self.roster.members[route].phase == Phase::Unproven;
        match self.roster.coming().next() {
            None => Readiness::Ready,
            Some(_) if self.roster.coming().any(is_unproven) => Readiness::NeedsInput,
            Some(_) => Readiness::Coming,
        }
    }
}
