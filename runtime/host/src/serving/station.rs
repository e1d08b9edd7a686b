//! One model's queue and running requests, under one lock.
//!
//! Every request's fate is decided under that lock, which is why it gets exactly one answer. What
//! follows from a decision, starting flights and waking callers, is done after it is released.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use coreloom_abi::{Load, Tensor};
use coreloom_pool::policy::{Nanos, Terms};
use coreloom_pool::{Pool, Signal};

use super::answer::Call;
use super::statistics::Counts;
use super::waiting::{Waiting, unstack};
use super::{Outputs, Statistics};
use crate::config::WhenFull;
use crate::execution::{Deployment, Flight, Meter};
use crate::queue::{Action, Admission, Entry, Key, Line, Rules, Seat};
use crate::tenancy::Tenancy;
use crate::threads::lock;
use crate::timer::{Alarm, Timer};
use crate::{Error, ErrorKind, Result};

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

struct Running {
    flight: Arc<Flight>,
    seat: Seat,
    batch: Vec<Entry<Waiting>>,
    started: Instant,
}

/// The locked state, and what is to be done when it is released.
struct Turn<'a> {
    station: &'a Arc<Station>,
    state: MutexGuard<'a, State>,
    now: Instant,
    answers: Vec<(Arc<Call>, Result<Outputs>)>,
    /// Dropping these may free a model or the caller's memory, so it waits too.
    spent: Vec<Entry<Waiting>>,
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
        turn.end(None);
        if let Some(old) = old.filter(|old| !new.is_some_and(|new| Arc::ptr_eq(old, &new))) {
            old.retire();
        }
    }

    /// Queues a request. A caller that `will_wait` for it may compute it before this returns.
    /// A full queue holds up neither that caller nor one whose request `is_awaited`.
    pub(super) fn submit(
        self: &Arc<Self>,
        entry: Entry<Waiting>,
        will_wait: bool,
        is_awaited: bool,
    ) -> Result<()> {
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
        let signal = (must_wait && !will_wait && !is_awaited).then(Signal::for_this_thread);
        turn.state
            .held_up
            .extend(signal.clone().map(|it| (key, it)));
        turn.end(call.as_ref().filter(|_| will_wait));
        if let Some(signal) = signal {
            self.tenancy.pool.wait(&signal, None);
        }
        Ok(())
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
        let flights: Vec<_> = turn
            .state
            .running
            .iter()
            .map(|r| r.flight.clone())
            .collect();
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
        Turn {
            station: self,
            state: lock(&self.state),
            now: Instant::now(),
            answers: Vec::new(),
            spent: Vec::new(),
        }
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

impl Turn<'_> {
    fn nanos(&self) -> Nanos {
        self.station.tenancy.pool.time_of(self.now)
    }

    fn fail(&mut self, mut entry: Entry<Waiting>, error: Error) {
        self.answer_with_error(entry.item.call.take(), entry.item.explain(error));
        self.spent.push(entry);
    }

    fn answer_with_error(&mut self, call: Option<Arc<Call>>, error: Error) {
        if let Some(call) = call {
            self.state.counts.failed(error.kind());
            let error = error.of_model(&self.station.name);
            self.answers.push((call, Err(error)));
        }
    }

    fn succeed(&mut self, entry: &mut Entry<Waiting>, outputs: Tensors, on: &Running) {
        if let Some(call) = entry.item.call.take() {
            let outputs = entry
                .item
                .outputs(outputs, on.started..self.now, on.flight.devices());
            let is_late = entry.deadline.is_some_and(|at| at < self.nanos());
            self.state.counts.answered(outputs.timing, is_late);
            self.station.meter.count_request();
            self.answers.push((call, Ok(outputs)));
        }
    }

    /// Answers the requests of a flight that has ended.
    fn settle(&mut self, mut running: Running, outputs: Result<Tensors>) {
        let mut batch = std::mem::take(&mut running.batch);
        match (&mut batch[..], outputs) {
            ([only], Ok(outputs)) => self.succeed(only, outputs, &running),
            ([_], Err(error)) => self.fail(batch.remove(0), error),
            (several, outputs) => match outputs.ok().and_then(|all| unstack(&all, several)) {
                Some(shares) => {
                    let pairs = several.iter_mut().zip(shares);
                    pairs.for_each(|(entry, share)| self.succeed(entry, share, &running));
                }
                None => batch.drain(..).for_each(|entry| self.retry_alone(entry)),
            },
        }
        batch.append(&mut self.spent);
        self.spent = batch;
    }

    /// After a batch has failed, so that only the request at fault does.
    fn retry_alone(&mut self, mut entry: Entry<Waiting>) {
        entry.rows = None;
        match entry.item.call.clone() {
            Some(call) if !self.state.is_closed => {
                *lock(&call.key) = Some(self.state.line.put_back(entry));
            }
            _ => self.fail(entry, cancelled()),
        }
    }

    /// Makes the flight for `batch`, and returns it with each request's inputs.
    fn board(&mut self, seat: Seat, mut batch: Vec<Entry<Waiting>>) -> (Arc<Flight>, Vec<Tensors>) {
        let inputs = match &mut batch[..] {
            [only] => vec![std::mem::take(&mut only.item.inputs)],
            several => several.iter().map(|it| it.item.inputs.clone()).collect(),
        };
        let (first, station) = (&batch[0], self.station.clone());
        let terms = Terms::new(seat.priority, first.deadline, seat.lane);
        let landed = move |flight: &Flight, outputs| station.landed(flight, outputs);
        let flight = Flight::new(first.item.deployment.clone(), terms, landed);
        self.state.running.push(Running {
            flight: flight.clone(),
            seat,
            batch,
            started: self.now,
        });
        (flight, inputs)
    }

    fn set_alarm(&mut self) {
        let alarm = self.state.alarm.unwrap_or(Nanos::MAX);
        if let Some(at) = self.state.line.wake_at().filter(|&at| at < alarm) {
            self.state.alarm = Some(at);
            let time = self.now + Duration::from_nanos(at - self.nanos());
            (self.station.timer).ring_at(time, Arc::<Station>::downgrade(self.station));
        }
    }

    /// Starts what can start, releases the lock, and acts. This thread will wait for `own`.
    fn end(mut self, own: Option<&Arc<Call>>) {
        let (now, mut starts, mut own_start) = (self.nanos(), Vec::new(), None);
        while let Some(action) = self.state.line.next(now) {
            match action {
                Action::Expire(entry) => {
                    let message = "the request's deadline passed before it could start";
                    self.fail(entry, Error::new(ErrorKind::Late, message));
                }
                Action::Start(seat, batch) => {
                    let mut calls = batch[0].item.call.iter().zip(own);
                    match calls.any(|(first, own)| Arc::ptr_eq(first, own)) {
                        true => own_start = Some(self.board(seat, batch)),
                        false => starts.push(self.board(seat, batch)),
                    }
                }
            }
        }
        self.set_alarm();
        let freed = self.state.free_submitters();
        drop(self.state);

        starts.into_iter().for_each(|start| begin(start, false));
        freed.iter().for_each(Signal::set);
        drop(self.spent);
        for (call, answer) in self.answers {
            call.answer(answer);
        }
        own_start.into_iter().for_each(|start| begin(start, true));
    }
}

fn begin((flight, mut inputs): (Arc<Flight>, Vec<Tensors>), may_help: bool) {
    match inputs.len() {
        1 => flight.begin(inputs.remove(0), may_help),
        _ => flight.begin_stacked(&inputs),
    }
}
