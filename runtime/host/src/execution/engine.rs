//! A stage on a device that has threads or hardware of its own.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use coreloom_abi::import::Session;
use coreloom_abi::{Error, ErrorKind, Loop, Tensor};
use coreloom_pool::os;

use super::Compiled;
use super::compiled::Form;
use super::door::Door;
use super::flight::Leg;
use super::gate::{Gate, RunKey, Waiter};
use crate::threads;

/// A session, and where its runs wait until they may start.
pub struct Engine {
    session: Session,
    door: Arc<Door>,
    pub(super) gate: Arc<Gate>,
    /// After `session`, so that it has the last clone.
    _release: Release,
}

/// Drops a session on another thread, since the release of a hung driver may never return.
struct Release(Option<Session>);

impl Drop for Release {
    fn drop(&mut self) {
        let session = self.0.take();
        // Not on the door's threads, which more urgent work may starve while this one waits.
        if let Ok(thread) = threads::spawn("coreloom-engine", move || drop(session)) {
            thread.join_or_leave();
        }
    }
}

impl Engine {
    pub fn new(session: Session, door: Arc<Door>, gate: Arc<Gate>) -> Self {
        Self {
            _release: Release(Some(session.clone())),
            session,
            door,
            gate,
        }
    }

    pub fn concurrency(&self) -> usize {
        self.session.concurrency()
    }

    pub fn upload(&self, tensor: Tensor<'static>) -> Result<Tensor<'static>, Error> {
        let session = self.session.clone();
        self.door.call(move || session.upload(tensor))
    }

    pub fn submit(&self, leg: Leg) -> RunKey {
        self.gate.submit(Waiter {
            leg,
            engine: std::ptr::from_ref(self).addr(),
            places: self.concurrency(),
            start,
        })
    }

    pub fn cancel(&self, key: RunKey) {
        if let Some(leg) = self.gate.withdraw(key) {
            leg.end(Err(cancelled()), None);
        } else if self.gate.is_running(key) {
            // A hung driver may never return from this either.
            let session = self.session.clone();
            self.door.send(move || session.cancel(key.id));
        }
    }
}

fn cancelled() -> Error {
    Error::of_kind(ErrorKind::Cancelled, "the request was cancelled")
}

fn engine_of(compiled: &Compiled) -> &Engine {
    match &compiled.form {
        Form::Engine(engine) => engine,
        Form::Steps(_) => unreachable!("only engines are given runs"),
    }
}

fn start(key: RunKey, leg: Leg) {
    let door = engine_of(&leg.site().compiled).door.clone();
    door.send(move || enter(key, leg));
}

/// Runs on a door's thread.
fn enter(key: RunKey, mut leg: Leg) {
    let compiled = leg.site().compiled.clone();
    // First, so that a flight which is abandoned meanwhile either drops the hold or ends here.
    if !leg.site().device.has_hardware() {
        leg.hold();
    }
    if leg.flight.is_stopped() {
        return leave(key, leg, Err(cancelled()));
    }
    leg.site().tenant.observe();
    let (entrant, cpu) = (thread::current().id(), os::current_cpu());
    let (start, time_used) = (Instant::now(), os::this_threads_time());
    let inputs = std::mem::take(&mut leg.inputs);
    let done = move |outputs| {
        let meter = &leg.flight.deployment.meter;
        if thread::current().id() == entrant {
            meter.add_engine_time(os::this_threads_time() - time_used);
        }
        if let Some(mut watch) = meter.stopwatch() {
            let label = format!("(engine) {}", leg.site().device.name);
            watch.start_step(&label, Loop::default(), start);
            watch.block(cpu, start..Instant::now());
        }
        leave(key, leg, outputs);
    };
    engine_of(&compiled).session.start(key.id, &inputs, done);
}

/// Runs on whichever thread the engine answers from.
fn leave(key: RunKey, leg: Leg, outputs: Result<Vec<Tensor<'static>>, Error>) {
    let compiled = leg.site().compiled.clone();
    leg.let_go();
    let gate = &engine_of(&compiled).gate;
    gate.leave(key, || leg.end(outputs, None));
    // Releasing an engine may join its threads, and this may be one of them.
    if let Some(last) = Arc::into_inner(compiled) {
        let door = engine_of(&last).door.clone();
        door.send(move || drop(last));
    }
}
