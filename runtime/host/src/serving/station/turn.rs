//! One hold of a station's lock: settling requests under it, and acting once it is released.

use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use coreloom_pool::Signal;
use coreloom_pool::policy::{Nanos, Terms};

use super::{Running, State, Station, Tensors, cancelled};
use crate::execution::Flight;
use crate::queue::{Action, Entry, Seat};
use crate::serving::Outputs;
use crate::serving::answer::Call;
use crate::serving::waiting::{Waiting, unstack};
use crate::threads::lock;
use crate::{Error, ErrorKind, Result};

/// The locked state, and what is to be done when it is released.
pub(super) struct Turn<'a> {
    station: &'a Arc<Station>,
    pub state: MutexGuard<'a, State>,
    now: Instant,
    answers: Vec<(Arc<Call>, Result<Outputs>)>,
    /// Dropping these may free a model or the caller's memory, so it waits too.
    spent: Vec<Entry<Waiting>>,
}

impl<'a> Turn<'a> {
    pub fn new(station: &'a Arc<Station>) -> Self {
        Self {
            station,
            state: lock(&station.state),
            now: Instant::now(),
            answers: Vec::new(),
            spent: Vec::new(),
        }
    }

    pub fn nanos(&self) -> Nanos {
        self.station.tenancy.pool.time_of(self.now)
    }

    pub fn fail(&mut self, mut entry: Entry<Waiting>, error: Error) {
        self.answer_with_error(entry.item.call.take(), entry.item.explain(error));
        self.spent.push(entry);
    }

    pub fn answer_with_error(&mut self, call: Option<Arc<Call>>, error: Error) {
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
    pub fn settle(&mut self, mut running: Running, outputs: Result<Tensors>) {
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
        if self.state.current.is_none() {
            flight.standing.waive();
        }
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
    pub fn end(mut self, own: Option<&Arc<Call>>) {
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
