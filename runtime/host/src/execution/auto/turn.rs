//! One event in a fleet's life. Its consequences are decided under the fleet's lock, and carried
//! out when that has been released.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, Weak};
use std::time::Instant;

use coreloom_pool::policy::Terms;

use super::roster::{Phase, Roster};
use super::{Fleet, State, Tensors, agreement};
use crate::execution::{Deployment, Flight};
use crate::threads::lock;
use crate::{Error, ErrorKind, Result};

/// A request, or a batch, until it has its answer.
pub struct Trip {
    flight: Arc<Flight>,
    inputs: Tensors,
    /// The routes that it has failed on, and how.
    tried: Vec<usize>,
    failures: Vec<Failure>,
}

struct Failure {
    generation: u64,
    error: Error,
}

/// A flight on one route.
pub struct Attempt {
    pub flight: Arc<Flight>,
    purpose: Purpose,
    route: usize,
    generation: u64,
    /// `None` if it had to share a lane, so that its time says little.
    started: Option<Instant>,
    /// `None` if there would be nowhere else to go.
    stuck_at: Option<Instant>,
}

enum Purpose {
    Trip(Trip),
    /// To see whether it gives these outputs.
    Trial(Tensors),
}

pub struct Turn<'a> {
    fleet: &'a Arc<Fleet>,
    pub(super) state: MutexGuard<'a, State>,
    pub now: Instant,
    starts: Vec<(Arc<Flight>, Tensors)>,
    stuck: Vec<(Arc<Flight>, Error)>,
    answers: Vec<(Arc<Flight>, Result<Tensors>)>,
    warnings: Vec<String>,
}

impl Trip {
    pub fn new(flight: Arc<Flight>, inputs: Tensors) -> Self {
        Self {
            flight,
            inputs,
            tried: Vec::new(),
            failures: Vec::new(),
        }
    }

    /// All that went wrong, as an error of the last one's kind.
    fn error(&self) -> Option<Error> {
        let causes = self.failures.iter().map(|it| it.error.to_string());
        let message = causes.collect::<Vec<_>>().join("; then ");
        Some(Error::new(self.failures.last()?.error.kind(), message))
    }
}

impl Attempt {
    pub fn is_for(&self, flight: &Flight) -> bool {
        matches!(&self.purpose, Purpose::Trip(trip) if std::ptr::eq(&*trip.flight, flight))
    }
}

impl<'a> Turn<'a> {
    pub fn new(fleet: &'a Arc<Fleet>) -> Self {
        Self {
            fleet,
            state: lock(&fleet.state),
            now: Instant::now(),
            starts: Vec::new(),
            stuck: Vec::new(),
            answers: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub fn roster(&mut self) -> &mut Roster {
        &mut self.state.roster
    }

    pub fn compiled(&mut self, route: usize, built: Result<Deployment>, phase: Phase) {
        // The turn may have begun before the compiling.
        self.now = Instant::now();
        match built {
            Ok(deployment) => self.roster().compiled(route, deployment, phase),
            Err(error) => self.set_aside(route, error.to_string(), Some(self.now)),
        }
    }

    pub fn why_none_works(&self) -> String {
        let causes = self.fleet.causes(&self.state.roster).into_iter();
        let lines: String = causes.map(|(it, why)| format!("\n{it:?}: {why}")).collect();
        format!("no candidate of `Auto` works{lines}")
    }

    /// Gives up on each route where a flight is overdue, and on the flights that wait behind it.
    pub fn abandon_stuck(&mut self) {
        let now = self.now;
        let is_overdue = |it: &&Attempt| it.stuck_at.is_some_and(|at| at <= now);
        while let Some(overdue) = self.state.attempts.iter().find(is_overdue) {
            let (route, generation) = (overdue.route, overdue.generation);
            let why = format!(
                "the device {:?} is stuck: it has not answered in {:?}",
                self.fleet.routes[route].device, self.state.roster.options.stuck
            );
            let error = Error::new(ErrorKind::Failed, why);
            self.blame(route, generation, &error);
            let is_there = |it: &mut Attempt| {
                (it.route, it.generation) == (route, generation) && it.stuck_at.is_some()
            };
            let abandoned: Vec<_> = self.state.attempts.extract_if(.., is_there).collect();
            for attempt in abandoned {
                self.stuck.push((attempt.flight.clone(), error.clone()));
                self.conclude(attempt, Err(error.clone()));
            }
        }
    }

    fn landed(&mut self, flight: &Flight, outputs: Result<Tensors>) {
        let mut attempts = self.state.attempts.iter();
        // It is not there if it has been abandoned.
        if let Some(index) = attempts.position(|it| std::ptr::eq(&*it.flight, flight)) {
            let attempt = self.state.attempts.swap_remove(index);
            self.conclude(attempt, outputs);
        }
    }

    fn conclude(&mut self, attempt: Attempt, outputs: Result<Tensors>) {
        let (route, generation, now) = (attempt.route, attempt.generation, self.now);
        match (attempt.purpose, outputs) {
            (Purpose::Trial(expected), Ok(outputs)) => self.judge(route, &expected, &outputs),
            (Purpose::Trial(_), Err(error)) => self.blame(route, generation, &error),
            (Purpose::Trip(trip), Ok(outputs)) => {
                let time = attempt.started.map(|started| now - started);
                self.roster().members[route].answered(time, now);
                trip.flight.set_devices(attempt.flight.devices());
                self.succeed(trip, outputs);
            }
            (Purpose::Trip(trip), Err(error)) => {
                self.fail(trip, route, Failure { generation, error });
            }
        }
        self.roster().members[route].running -= 1;
    }

    fn judge(&mut self, route: usize, expected: &Tensors, outputs: &Tensors) {
        let (graph, options) = (&self.fleet.blueprint().model.graph, self.roster().options);
        let mut triples = graph.outputs.iter().zip(expected).zip(outputs);
        let verdict = triples.try_for_each(|((&id, expected), got)| {
            let compared = agreement::compare(expected, got, options.tolerance);
            compared.map_err(|how| format!("it disagrees: its output {:?} {how}", graph[id].name))
        });
        match verdict {
            Ok(()) => self.roster().members[route].phase = Phase::Ready,
            Err(why) => self.set_aside(route, why, None),
        }
    }

    fn succeed(&mut self, trip: Trip, outputs: Tensors) {
        // Only now is it known that the devices were at fault, and not the request.
        for (&route, failure) in trip.tried.iter().zip(&trip.failures) {
            self.blame(route, failure.generation, &failure.error);
        }
        if self.state.witness.is_none() && self.wants_witness() {
            self.state.witness = Some((trip.inputs, outputs.clone()));
        }
        self.answers.push((trip.flight, Ok(outputs)));
    }

    fn fail(&mut self, mut trip: Trip, route: usize, failure: Failure) {
        let may_pass = matches!(
            failure.error.kind(),
            ErrorKind::Failed | ErrorKind::OutOfMemory
        );
        trip.tried.push(route);
        let has_way = may_pass && self.roster().has_way(&trip.tried);
        if has_way && !self.roster().options.retry {
            self.blame(route, failure.generation, &failure.error);
        }
        trip.failures.push(failure);
        match has_way && self.roster().options.retry {
            true => self.state.waiting.push(trip),
            false => self.give_up(trip),
        }
    }

    fn give_up(&mut self, trip: Trip) {
        let none_works = || Error::new(ErrorKind::Failed, self.why_none_works());
        let error = trip.error().unwrap_or_else(none_works);
        self.answers.push((trip.flight, Err(error)));
    }

    /// Sets a route aside for `error`, unless that was long ago or one request was too large.
    fn blame(&mut self, route: usize, generation: u64, error: &Error) {
        let member = &self.state.roster.members[route];
        let is_current = member.generation == generation && member.deployment.is_some();
        if is_current && (error.kind() == ErrorKind::Failed || member.phase == Phase::OnTrial) {
            let it = &self.fleet.routes[route];
            it.blueprint.distrust(&it.device);
            self.set_aside(route, error.to_string(), Some(self.now));
        }
    }

    fn set_aside(&mut self, route: usize, why: String, now: Option<Instant>) {
        let (model, device) = (&self.fleet.model, &self.fleet.routes[route].device);
        (self.warnings).push(format!("model {model:?}: {device:?} is set aside: {why}"));
        self.roster().set_aside(route, why, now);
    }

    fn wants_witness(&self) -> bool {
        let roster = &self.state.roster;
        roster.options.check && roster.coming().any(|it| roster.members[it].is_engine)
    }

    /// Makes a flight on `route`. Its device is watched if there is `another_way`.
    fn attempt(&mut self, route: usize, inputs: Tensors, purpose: Purpose, another_way: bool) {
        let (now, fleet) = (self.now, Arc::downgrade(self.fleet));
        let stuck_at = now + self.roster().options.stuck;
        let member = &mut self.state.roster.members[route];
        let deployment = member.deployment.clone().expect("the route is compiled");
        let terms = match &purpose {
            Purpose::Trip(trip) => trip.flight.terms,
            Purpose::Trial(_) => Terms::new(deployment.config.priority, None, 0),
        };
        let flight = Flight::new(deployment, terms, move |flight, outputs| {
            if let Some(fleet) = fleet.upgrade() {
                let mut turn = Turn::new(&fleet);
                turn.landed(flight, outputs);
                turn.end(None);
            }
        });
        let attempt = Attempt {
            flight: flight.clone(),
            purpose,
            route,
            generation: member.generation,
            started: member.has_free_lane().then_some(now),
            stuck_at: (member.is_engine && another_way).then_some(stuck_at),
        };
        member.running += 1;
        self.state.attempts.push(attempt);
        self.starts.push((flight, inputs));
    }

    /// Sends each waiting trip on its way, or has a route compiled for it.
    fn dispatch(&mut self) {
        for trip in std::mem::take(&mut self.state.waiting) {
            let roster = &mut self.state.roster;
            if trip.flight.is_stopped() {
                self.give_up(trip);
            } else if let Some(route) = roster.pick(&trip.tried, self.now) {
                let another_way = roster.has_way(&[&trip.tried[..], &[route]].concat());
                self.attempt(route, trip.inputs.clone(), Purpose::Trip(trip), another_way);
            } else if roster.has_way(&trip.tried) {
                (roster.awaited(&trip.tried).into_iter()).for_each(|route| roster.summon(route));
                self.state.waiting.push(trip);
            } else {
                self.give_up(trip);
            }
        }
    }

    /// Takes the routes that are coming one step further.
    fn bring_on(&mut self) {
        let coming: Vec<usize> = self.roster().coming().collect();
        for route in coming {
            self.roster().summon(route);
            if self.roster().members[route].phase == Phase::Unproven
                && let Some((inputs, outputs)) = self.state.witness.clone()
            {
                self.roster().members[route].phase = Phase::OnTrial;
                self.attempt(route, inputs, Purpose::Trial(outputs), true);
            }
        }
        if !self.wants_witness() {
            self.state.witness = None;
        }
    }

    fn set_alarms(&mut self) {
        let (fleet, state) = (self.fleet, &mut *self.state);
        let overdue = state.attempts.iter().filter_map(|it| it.stuck_at);
        let next = overdue.chain(state.roster.wake_at(self.now)).min();
        if let Some(at) = next.filter(|&at| state.alarm.is_none_or(|alarm| at < alarm)) {
            state.alarm = Some(at);
            let alarm: Weak<Fleet> = Arc::downgrade(fleet);
            fleet.timer.ring_at(at, alarm);
        }
        let lanes: usize = state.roster.serving().map(|member| member.lanes()).sum();
        if lanes > 0 && fleet.lanes.swap(lanes, Relaxed) != lanes {
            fleet.timer.ring_at(self.now, fleet.queue.clone());
        }
    }

    /// Decides what follows, releases the lock, and acts. This thread will wait for `own`.
    pub fn end(mut self, own: Option<&Arc<Flight>>) {
        let (may_need, now) = (!self.state.waiting.is_empty(), self.now);
        self.roster().tidy(may_need, now);
        self.dispatch();
        if self.state.is_started {
            self.bring_on();
        }
        self.set_alarms();
        let own = own.and_then(|own| self.state.attempts.iter().find(|it| it.is_for(own)));
        let own = own.map(|attempt| Arc::as_ptr(&attempt.flight));
        let spent = std::mem::take(&mut self.roster().spent);
        let is_watched = self.state.watchers > 0;
        drop(self.state);

        drop(spent);
        self.warnings.iter().for_each(|it| tracing::warn!("{it}"));
        if is_watched {
            self.fleet.changed.notify_all();
        }
        let is_own = |(flight, _): &mut (Arc<Flight>, _)| Some(Arc::as_ptr(flight)) == own;
        let own = self.starts.extract_if(.., is_own).next();
        (self.starts.into_iter()).for_each(|(flight, inputs)| flight.begin(inputs, false));
        (self.answers.into_iter()).for_each(|(flight, outputs)| flight.finish(outputs));
        (self.stuck.into_iter()).for_each(|(flight, why)| flight.abandon(why));
        (own.into_iter()).for_each(|(flight, inputs)| flight.begin(inputs, true));
    }
}
