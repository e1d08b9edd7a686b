//! One model's queue and running requests, under one lock.
//!
//! Every request's fate is decided under that lock, which is why it gets exactly one answer. What
//! follows from a decision, starting flights and waking callers, is done after it is released.

mod turn;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use coreloom_abi::{Load, Tensor};
use coreloom_pool::policy::Nanos;
use coreloom_pool::{Pool, Signal};

use super::Statistics;
use super::answer::Call;
use super::statistics::Counts;
use super::waiting::Waiting;
use crate::config::WhenFull;
use crate::execution::{Deployment, Flight, Meter};
use crate::queue::{Admission, Entry, Key, Line, Rules, Seat};
use crate::tenancy::Tenancy;
use crate::threads::lock;
use crate::timer::{Alarm, Timer};
use crate::{Error, ErrorKind, Result};
use turn::Turn;

type Tensors = Vec<Tensor<'static>>;

pub struct Station {
    pub name: String,
    pub tenancy: Tenancy,
    pub meter: Arc<Meter>,
    timer: Timer,
    state: Mutex<State>,
}

struct State {
    /// What new requests run on, and how long that took to load. `None` once it is unloaded.
    current: Option<(Arc<Deployment>, Duration)>,
    is_closed: bool,
    line: Line<Waiting>,
    running: Vec<Running>,
    /// Submitters that wait until the queue has room or their request has left it, under
    /// `when_full: Wait`. The earliest is first.
    held_up: Vec<(Key, Signal)>,
    /// When the timer will next ring.
    alarm: Option<Nanos>,
    counts: Counts,
    /// The engines' time when the figures were last reset.
    engine_time_before: Duration,
}

/// What a request's caller does next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Submitter {
    /// It blocks until the answer comes, and so may compute that itself.
    Waits,
    /// It sends no more until then, but its thread must stay free.
    Awaits,
    /// It may send more, so a full queue holds it up under `when_full: Wait`.
    GoesOn,
}

struct Running {
    flight: Arc<Flight>,
    seat: Seat,
    batch: Vec<Entry<Waiting>>,
    started: Instant,
}

impl Station {
    pub fn new(name: &str, pool: &Pool, timer: &Timer) -> Arc<Self> {
        let state = State {
            current: None,
            is_closed: false,
            line: Line::new(Rules::default()),
            running: Vec::new(),
            held_up: Vec::new(),
            alarm: None,
            counts: Counts::default(),
            engine_time_before: Duration::ZERO,
        };
        Arc::new(Self {
            name: name.to_owned(),
            tenancy: Tenancy::new(pool),
            meter: Arc::default(),
            timer: timer.clone(),
            state: Mutex::new(state),
        })
    }

    /// What new requests run on, and how long that took to load.
    pub fn current(&self) -> Result<(Arc<Deployment>, Duration)> {
        let current = lock(&self.state).current.clone();
        current.ok_or_else(|| self.error(ErrorKind::NotLoaded, "it has been unloaded"))
    }

    /// Changes that, or refuses new requests. Those already accepted are not affected.
    pub fn deploy(self: &Arc<Self>, mut next: Option<(Arc<Deployment>, Duration)>) {
        let mut turn = self.turn();
        if next.is_none() {
            // No company will come, and from now on only a flight is sure to keep the station.
            turn.state.line.stop_gathering();
        }
        std::mem::swap(&mut turn.state.current, &mut next);
        turn.state.follow_rules();
        let fleet = |it: &Option<(Arc<Deployment>, _)>| it.as_ref()?.0.fleet.clone();
        let (old, new) = (fleet(&next), fleet(&turn.state.current));
        let current = turn.state.current.clone();
        let flights = turn.state.flights();
        turn.end(None);
        if !(next.zip(current)).is_some_and(|((old, _), (new, _))| old.has_parts_of(&new)) {
            flights.iter().for_each(|flight| flight.step_back());
        }
        if let Some(old) = old.filter(|old| !new.is_some_and(|new| Arc::ptr_eq(old, &new))) {
            old.retire();
        }
    }

    /// Queues a request. If the submitter is to be held up, it gets the signal to wait for.
    pub(super) fn submit(
        self: &Arc<Self>,
        entry: Entry<Waiting>,
        submitter: Submitter,
    ) -> Result<Option<Signal>> {
        let (call, queue) = (entry.item.call.clone(), entry.item.deployment.config.queue);
        let full = |fate| {
            let message = format!("{} requests wait already, and this one {fate}", queue.max);
            Error::new(ErrorKind::QueueFull, message)
        };
        let mut turn = self.turn();
        let key = match turn.state.line.push(entry) {
            Admission::Accepted(key) => key,
            Admission::Displaced(key, dropped) => {
                turn.fail(dropped, full("was dropped for another"));
                key
            }
            Admission::Refused(_entry) => {
                drop(turn);
                return Err(self.reject(full("is refused")));
            }
        };
        call.iter().for_each(|call| *lock(&call.key) = Some(key));
        let must_wait = queue.when_full == WhenFull::Wait && turn.state.line.excess() > 0;
        let signal = (must_wait && submitter == Submitter::GoesOn).then(Signal::for_this_thread);
        turn.state
            .held_up
            .extend(signal.clone().map(|it| (key, it)));
        turn.end(call.as_ref().filter(|_| submitter == Submitter::Waits));
        Ok(signal)
    }

    /// Counts a request that was never queued.
    pub(super) fn reject(&self, error: Error) -> Error {
        lock(&self.state).counts.failed(error.kind());
        error.of_model(&self.name)
    }

    /// Its inputs must be its own, for the answer comes before its flight has stopped.
    pub(super) fn cancel(self: &Arc<Self>, call: &Arc<Call>) {
        let mut turn = self.turn();
        let key = *lock(&call.key);
        if let Some(entry) = key.and_then(|key| turn.state.line.remove(key)) {
            turn.fail(entry, cancelled());
            return turn.end(None);
        }
        let mut abandoned = None;
        let found = turn.state.running.iter_mut().find_map(|running| {
            let mut calls = running.batch.iter_mut().map(|entry| &mut entry.item.call);
            let found = calls.find_map(|own| own.take_if(|own| Arc::ptr_eq(own, call)))?;
            abandoned = (running.calls().count() == 0).then(|| running.flight.clone());
            Some(found)
        });
        turn.answer_with_error(found, cancelled());
        turn.end(None);
        abandoned.inspect(|flight| flight.stop(cancelled()));
    }

    /// Cancels everything, because the host is going.
    pub fn close(self: &Arc<Self>) {
        let why = || Error::new(ErrorKind::Cancelled, "the host was dropped");
        let mut turn = self.turn();
        turn.state.is_closed = true;
        let current = turn.state.current.take();
        for entry in turn.state.line.drain() {
            turn.fail(entry, why());
        }
        let flights = turn.state.flights();
        turn.end(None);
        drop(current);
        flights.iter().for_each(|flight| flight.stop(why()));
    }

    fn landed(self: &Arc<Self>, flight: &Flight, outputs: Result<Tensors>) {
        let mut turn = self.turn();
        let running = &mut turn.state.running;
        let index = running
            .iter()
            .position(|it| std::ptr::eq(&*it.flight, flight));
        let running = running.swap_remove(index.expect("a flight lands once"));
        turn.state.line.finished(running.seat);
        turn.settle(running, outputs);
        turn.end(None);
    }

    pub fn statistics(&self) -> Statistics {
        let state = lock(&self.state);
        let mut statistics = state.counts.statistics();
        (statistics.queued, statistics.running) = state.backlog();
        statistics.cpu_time = self.meter.engine_time() - state.engine_time_before;
        drop(state);
        self.tenancy.add_usage(&mut statistics);
        statistics
    }

    pub fn reset_statistics(&self) {
        self.tenancy.reset_usage();
        let mut state = lock(&self.state);
        state.counts.reset();
        state.engine_time_before = self.meter.engine_time();
    }

    /// How it has fared since the placers were last told.
    pub fn take_load(&self) -> Load {
        let mut state = lock(&self.state);
        let mut load = state.counts.take_recent();
        (load.queued, load.running) = state.backlog();
        load
    }

    fn turn(self: &Arc<Self>) -> Turn<'_> {
        Turn::new(self)
    }

    fn error(&self, kind: ErrorKind, message: &str) -> Error {
        Error::new(kind, message).of_model(&self.name)
    }
}

impl Alarm for Station {
    fn ring(self: Arc<Self>) {
        let mut turn = self.turn();
        let now = turn.nanos();
        turn.state.alarm.take_if(|alarm| *alarm <= now);
        // Under `Auto`, the lanes change with the device.
        turn.state.follow_rules();
        turn.end(None);
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the request was cancelled")
}

impl State {
    fn follow_rules(&mut self) {
        if let Some((deployment, _)) = &self.current {
            (self.line).set_rules(Rules::new(&deployment.config, deployment.capacity()));
        }
    }

    fn flights(&self) -> Vec<Arc<Flight>> {
        self.running.iter().map(|it| it.flight.clone()).collect()
    }

    /// Takes out those that need be held up no longer.
    fn free_submitters(&mut self) -> Vec<Signal> {
        let has_left = |(key, _): &mut (Key, Signal)| !self.line.contains(*key);
        let mut freed: Vec<_> = self.held_up.extract_if(.., has_left).collect();
        let room = self.held_up.len().saturating_sub(self.line.excess());
        freed.extend(self.held_up.drain(..room));
        freed.into_iter().map(|(_, signal)| signal).collect()
    }

    /// How many requests wait, and how many run.
    fn backlog(&self) -> (u64, u64) {
        let running = self.running.iter().flat_map(Running::calls).count();
        (self.line.len() as u64, running as u64)
    }
}

impl Running {
    fn calls(&self) -> impl Iterator<Item = &Arc<Call>> {
        self.batch.iter().flat_map(|entry| &entry.item.call)
    }
}
