//! Running a model under `Auto`: on the best of its routes that works at the time.
//!
//! Such a model's [`Deployment`] has a `Fleet` in place of stages. The fleet drives a
//! [`Dispatcher`] with the real clock, and makes a flight on one route's deployment for each
//! attempt. `turn` does what the dispatcher says, and `agreement` checks a new device.

mod agreement;
mod turn;

use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use coreloom_abi::Tensor;

use super::{Blueprint, Deployment, Flight};
use crate::auto::{self, AttemptId, Dispatcher, Readiness};
use crate::plan::{AutoPlan, Device, Scout};
use crate::queue::Capacity;
use crate::threads::{self, lock};
use crate::timer::{Alarm, Timer};
use crate::{Error, Result};
use turn::Turn;

type Tensors = Vec<Tensor<'static>>;

/// A flight on the fleet, and its inputs.
type Request = (Arc<Flight>, Tensors);

/// One candidate that can run the model.
pub struct Route {
    pub device: Arc<Device>,
    pub blueprint: Blueprint,
}

pub struct Fleet {
    model: String,
    /// Best first. A thread that compiles one keeps no more than that.
    routes: Vec<Arc<Route>>,
    timer: Timer,
    /// What the dispatcher's times count from. An heir has the same.
    epoch: Instant,
    /// Rung when `capacity` has changed.
    queue: Weak<dyn Alarm>,
    /// The last that there was. It has a lock of its own, which the queue takes under its own.
    capacity: Mutex<Capacity>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    dispatcher: Dispatcher<Request>,
    /// By route.
    deployments: Vec<Option<Arc<Deployment>>>,
    attempts: Vec<Attempt>,
    /// The inputs and outputs of a request, kept for a route that is coming to agree with.
    witness: Option<(Tensors, Tensors)>,
    /// The fleet that takes over, and may need a witness that comes only now.
    heir: Weak<Fleet>,
    /// The routes that are to be compiled, and the devices that are to be opened.
    due: Vec<usize>,
    unopened: Vec<Arc<Scout>>,
    is_warming_up: bool,
    is_retired: bool,
    /// When the timer will next ring.
    alarm: Option<Duration>,
    /// How many threads are in [`Fleet::wait`].
    watchers: usize,
}

/// A flight on one route.
struct Attempt {
    id: AttemptId,
    route: usize,
    flight: Arc<Flight>,
    purpose: Purpose,
}

enum Purpose {
    /// To answer this flight on the fleet.
    Request(Arc<Flight>),
    /// To see whether it gives these outputs.
    Check(Tensors),
}

impl Route {
    fn is_like(&self, other: &Self) -> bool {
        self.device.name == other.device.name && self.blueprint.is_like(&other.blueprint)
    }

    fn build(&self) -> Result<Deployment> {
        auto::admit(self.device.scout.stuck_copies())?;
        self.blueprint.build()
    }
}

impl Fleet {
    /// Compiles what the first requests will run on. The rest waits for [`Fleet::start`]. The
    /// routes that the fleet `before` has too stay as they are.
    pub fn load(
        model: &str,
        (plan, routes): (&AutoPlan, Vec<Route>),
        before: Option<&Fleet>,
        timer: &Timer,
        queue: Weak<dyn Alarm>,
    ) -> Result<Arc<Self>> {
        let state = State {
            dispatcher: Dispatcher::new(&routes[0].blueprint.model.config, plan),
            deployments: vec![None; routes.len()],
            attempts: Vec::new(),
            witness: None,
            heir: Weak::new(),
            due: Vec::new(),
            unopened: Vec::new(),
            is_warming_up: false,
            is_retired: false,
            alarm: None,
            watchers: 0,
        };
        let fleet = Arc::new(Self {
            model: model.to_owned(),
            routes: routes.into_iter().map(Arc::new).collect(),
            timer: timer.clone(),
            epoch: before.map_or_else(Instant::now, |it| it.epoch),
            queue,
            capacity: Mutex::default(),
            state: Mutex::new(state),
            changed: Condvar::new(),
        });
        before.inspect(|before| fleet.inherit(before));
        fleet.compile_first().map(|()| fleet)
    }

    fn inherit(self: &Arc<Self>, before: &Self) {
        let (mut old, mut new) = (lock(&before.state), lock(&self.state));
        for (index, route) in self.routes.iter().enumerate() {
            let Some(same) = before.routes.iter().position(|it| it.is_like(route)) else {
                continue;
            };
            if new.dispatcher.inherit(index, &old.dispatcher, same) {
                new.deployments[index] = old.deployments[same].clone();
            }
            (new.witness, old.heir) = (old.witness.clone(), Arc::downgrade(self));
        }
    }

    /// No request knows the fleet yet, so this may compile under its lock.
    fn compile_first(self: &Arc<Self>) -> Result<()> {
        let mut turn = Turn::new(self);
        let state = &mut *turn.state;
        let is_compiled = |route: usize| self.routes[route].blueprint.is_compiled();
        let build = |route: usize| {
            let built = self.routes[route].build();
            keep(&mut state.deployments[route], built)
        };
        (state.dispatcher).load(is_compiled, build, || self.epoch.elapsed())?;
        turn.end(None);
        Ok(())
    }

    pub fn set_warming_up(&self, is_so: bool) {
        lock(&self.state).is_warming_up = is_so;
    }

    /// Lets the better devices of `plan` come on. Call it after all warming up.
    pub fn start(self: &Arc<Self>, plan: &AutoPlan) {
        let mut turn = Turn::new(self);
        let (config, now) = (&self.blueprint().model.config, turn.now());
        turn.state.dispatcher.start(config, plan, now);
        turn.state.unopened = plan.unopened.iter().map(|it| it.scout.clone()).collect();
        turn.end(None);
    }

    /// It gets no new requests.
    pub fn retire(self: &Arc<Self>) {
        let mut turn = Turn::new(self);
        turn.state.dispatcher.retire();
        turn.state.is_retired = true;
        turn.end(None);
    }

    /// Whether it is what `routes` would make, and so can serve on through a change.
    pub fn is_like(&self, routes: &[Route]) -> bool {
        let mut pairs = self.routes.iter().zip(routes);
        self.routes.len() == routes.len() && pairs.all(|(own, new)| own.is_like(new))
    }

    pub fn blueprint(&self) -> &Blueprint {
        &self.routes[0].blueprint
    }

    pub(super) fn capacity(&self) -> Capacity {
        *lock(&self.capacity)
    }

    pub(super) fn optimal_requests(&self) -> usize {
        let config = &self.blueprint().model.config;
        lock(&self.state).dispatcher.optimal_requests(config)
    }

    /// The deployments that take new requests, and whether they only stand in for a better one.
    pub(super) fn serving(&self) -> (Vec<Arc<Deployment>>, bool) {
        let state = lock(&self.state);
        let routes = state.dispatcher.serving();
        let deployments = routes.filter_map(|route| state.deployments[route].clone());
        (deployments.collect(), state.dispatcher.stands_in())
    }

    /// The best candidate that serves.
    pub(super) fn leader(&self) -> Option<&str> {
        let route = lock(&self.state).dispatcher.serving().next()?;
        Some(&self.routes[route].device.name)
    }

    /// The candidates that are set aside, and why.
    pub fn set_aside(&self) -> Vec<(String, String)> {
        lock(&self.state).dispatcher.causes()
    }

    /// Waits for at most `timeout` while a better route is coming by itself. `None` once the
    /// fleet has retired.
    pub fn wait(self: &Arc<Self>, timeout: Duration) -> Option<Readiness> {
        let mut turn = Turn::new(self);
        turn.state.dispatcher.hurry();
        turn.end(None);
        let mut state = lock(&self.state);
        state.watchers += 1;
        let is_coming = |state: &mut State| state.readiness() == Some(Readiness::Coming);
        let waited = self.changed.wait_timeout_while(state, timeout, is_coming);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.watchers -= 1;
        state.readiness()
    }

    pub(super) fn run(self: &Arc<Self>, flight: &Arc<Flight>, mut inputs: Tensors, may_help: bool) {
        // A stuck engine may read them after the caller has its answer.
        if self.routes.iter().any(|route| route.device.is_engine()) {
            inputs = inputs.into_iter().map(Tensor::into_owned).collect();
        }
        let mut turn = Turn::new(self);
        turn.state.dispatcher.submit((flight.clone(), inputs));
        turn.end(Some(flight).filter(|_| may_help));
    }

    /// Ends the attempts of a `flight` that has been stopped.
    pub(super) fn recall(self: &Arc<Self>, flight: &Flight, why: Error) {
        let attempt = self.attempt_for(flight);
        Turn::new(self).end(None);
        attempt.inspect(|attempt| attempt.stop(why));
    }

    /// The flight on a route that is to answer `flight`.
    pub(super) fn attempt_for(&self, flight: &Flight) -> Option<Arc<Flight>> {
        let state = lock(&self.state);
        let is_for_it = |it: &&Attempt| match &it.purpose {
            Purpose::Request(own) => std::ptr::eq(&**own, flight),
            Purpose::Check(_) => false,
        };
        Some(state.attempts.iter().find(is_for_it)?.flight.clone())
    }

    /// On a thread of its own, since a device may take any time, or never return.
    fn compile_later(self: &Arc<Self>, index: usize) -> Result<()> {
        let (fleet, route) = (Arc::downgrade(self), self.routes[index].clone());
        let compile = move || {
            let built = route.build();
            if let Some(fleet) = fleet.upgrade() {
                let mut turn = Turn::new(&fleet);
                turn.compiled(index, built);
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
        let now = turn.now();
        turn.state.alarm.take_if(|alarm| *alarm <= now);
        for route in std::mem::take(&mut turn.state.due) {
            if let Err(error) = self.compile_later(route) {
                turn.compiled(route, Err(error));
            }
        }
        turn.end(None);
    }
}

impl State {
    fn readiness(&self) -> Option<Readiness> {
        (!self.is_retired).then(|| self.dispatcher.readiness())
    }
}

/// Puts what was `built` into `place`.
fn keep(place: &mut Option<Arc<Deployment>>, built: Result<Deployment>) -> Result<Capacity> {
    Ok(place.insert(Arc::new(built?)).capacity())
}
