//! A request's way from route to route, and what its failures mean for those.

use std::time::Duration;

use super::roster::Phase;
use super::{Action, AttemptId, Dispatcher};
use crate::{Error, ErrorKind};

/// A request until it has its answer.
pub(super) struct Trip<T> {
    request: T,
    /// The routes that it has failed on, and how.
    tried: Vec<usize>,
    failures: Vec<Failure>,
}

struct Failure {
    generation: u64,
    error: Error,
}

pub(super) struct Attempt<T> {
    id: AttemptId,
    /// `None` for a check.
    trip: Option<Trip<T>>,
    route: usize,
    generation: u64,
    /// `None` if it had to share a lane, so that its time says little.
    started: Option<Duration>,
    /// Only engines are watched.
    pub stuck_at: Option<Duration>,
}

impl<T: Clone> Dispatcher<T> {
    pub fn submit(&mut self, request: T) {
        self.waiting.push(Trip {
            request,
            tried: Vec::new(),
            failures: Vec::new(),
        });
    }

    /// Gives up on those of the waiting requests that `is_cancelled`.
    pub(crate) fn withdraw(&mut self, is_cancelled: impl Fn(&T) -> bool) {
        let cancelled = (self.waiting).extract_if(.., |trip| is_cancelled(&trip.request));
        let error = || Error::new(ErrorKind::Cancelled, "the request was cancelled");
        (self.actions).extend(cancelled.map(|trip| Action::Fail(trip.request, error())));
    }

    /// The request that now has its answer. `None` if the attempt was abandoned.
    pub fn answered(&mut self, id: AttemptId, now: Duration) -> Option<T> {
        let attempt = self.conclude(id)?;
        let (trip, time) = (attempt.trip?, attempt.started.map(|started| now - started));
        self.roster.members[attempt.route].answered(time, now);
        // Only now is it known that the devices were at fault, and not the request.
        for (&route, failure) in trip.tried.iter().zip(&trip.failures) {
            self.blame(route, failure, now);
        }
        self.note_answer(now);
        Some(trip.request)
    }

    /// A route has run the witness. The `verdict` says how it disagrees.
    pub fn checked(&mut self, id: AttemptId, verdict: Result<(), String>) {
        match (self.conclude(id), verdict) {
            (Some(it), Ok(())) => self.roster.members[it.route].phase = Phase::Ready,
            (Some(it), Err(how)) => self.set_aside(it.route, format!("it disagrees: {how}"), None),
            (None, _) => {}
        }
    }

    pub fn failed(&mut self, id: AttemptId, error: Error, now: Duration) {
        let Some(attempt) = self.conclude(id) else {
            return;
        };
        let (route, generation) = (attempt.route, attempt.generation);
        let failure = Failure { generation, error };
        let Some(mut trip) = attempt.trip else {
            return self.blame(route, &failure, now);
        };
        let kind = failure.error.kind();
        trip.tried.push(route);
        let has_way = matches!(kind, ErrorKind::Failed | ErrorKind::OutOfMemory)
            && self.roster.has_way(&trip.tried);
        if has_way && !self.roster.options.retry {
            self.blame(route, &failure, now);
        }
        trip.failures.push(failure);
        match has_way && self.roster.options.retry {
            true => self.waiting.push(trip),
            false => self.give_up(trip, now),
        }
    }

    /// An attempt has waited for more urgent runs `until` then, which is no fault of its device.
    pub fn excuse(&mut self, id: AttemptId, until: Duration) {
        for attempt in self.attempts.iter_mut().filter(|it| it.id == id) {
            attempt.stuck_at = Some(until + self.roster.options.stuck);
        }
    }

    /// Gives up on each route where an attempt is overdue, and on those that wait behind it.
    pub(super) fn abandon_stuck(&mut self, now: Duration) {
        let is_overdue = |it: &&Attempt<T>| it.stuck_at.is_some_and(|at| at <= now);
        while let Some(overdue) = self.attempts.iter().find(is_overdue) {
            let (route, generation) = (overdue.route, overdue.generation);
            let why = format!(
                "the device {:?} is stuck: it has not answered in {:?}",
                self.roster.members[route].device, self.roster.options.stuck
            );
            let error = Error::new(ErrorKind::Failed, why);
            let failure = Failure { generation, error };
            self.blame(route, &failure, now);
            let is_there = |it: &&Attempt<T>| (it.route, it.generation) == (route, generation);
            let there = self.attempts.iter().filter(is_there);
            for id in there.map(|it| it.id).collect::<Vec<_>>() {
                (self.actions).push(Action::Abandon(id, failure.error.clone()));
                self.failed(id, failure.error.clone(), now);
            }
        }
    }

    /// Sends each waiting request on its way, or has a route compiled for it.
    pub(super) fn dispatch(&mut self, now: Duration) {
        for trip in std::mem::take(&mut self.waiting) {
            if let Some(route) = self.roster.pick(&trip.tried, now) {
                let request = trip.request.clone();
                let id = self.attempt(route, Some(trip), now);
                self.actions.push(Action::Run(id, route, request));
            } else if self.roster.has_way(&trip.tried) {
                (self.roster.awaited(&trip.tried).into_iter()).for_each(|it| self.summon(it));
                self.waiting.push(trip);
            } else {
                self.give_up(trip, now);
            }
        }
    }

    pub(super) fn attempt(
        &mut self,
        route: usize,
        trip: Option<Trip<T>>,
        now: Duration,
    ) -> AttemptId {
        let member = &mut self.roster.members[route];
        self.last_attempt += 1;
        self.attempts.push(Attempt {
            id: self.last_attempt,
            trip,
            route,
            generation: member.generation,
            started: member.has_free_lane().then_some(now),
            stuck_at: member.is_engine.then(|| now + self.roster.options.stuck),
        });
        member.running += 1;
        self.last_attempt
    }

    fn conclude(&mut self, id: AttemptId) -> Option<Attempt<T>> {
        let index = self.attempts.iter().position(|it| it.id == id)?;
        let attempt = self.attempts.remove(index);
        self.roster.members[attempt.route].running -= 1;
        Some(attempt)
    }

    /// Fails a request with all that went wrong, as an error of the last one's kind.
    fn give_up(&mut self, trip: Trip<T>, now: Duration) {
        for (&route, failure) in trip.tried.iter().zip(&trip.failures) {
            self.suspect(route, failure, now);
        }
        let causes = trip.failures.iter().map(|it| it.error.to_string());
        let error = match trip.failures.last() {
            Some(last) => Error::new(last.error.kind(), Vec::from_iter(causes).join("; then ")),
            None => Error::new(ErrorKind::Failed, self.why_none_works()),
        };
        self.actions.push(Action::Fail(trip.request, error));
    }

    /// Sets a route aside for `failure`, unless that was long ago or one request was too large.
    fn blame(&mut self, route: usize, failure: &Failure, now: Duration) {
        let member = &self.roster.members[route];
        let is_at_fault = failure.error.kind() == ErrorKind::Failed;
        if member.is_still(failure.generation) && (is_at_fault || member.phase == Phase::OnTrial) {
            self.actions.push(Action::Distrust(route));
            self.set_aside(route, failure.error.to_string(), Some(now));
        }
    }

    /// No other route has answered, so the request may be at fault, and the route stays in use.
    /// An engine that does nothing but fail may have lost its hardware, and is compiled anew.
    fn suspect(&mut self, route: usize, failure: &Failure, now: Duration) {
        let member = &mut self.roster.members[route];
        let is_at_fault = failure.error.kind() == ErrorKind::Failed && member.is_engine;
        if is_at_fault
            && member.is_still(failure.generation)
            && now - *member.failing_since.get_or_insert(now) >= self.roster.options.try_again
        {
            member.release(Phase::Cold);
            (self.actions).extend([Action::Distrust(route), Action::Free(route)]);
        }
    }
}
