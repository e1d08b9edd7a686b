//! A stage on a device that has threads or hardware of its own.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use coreloom_abi::import::Session;
use coreloom_abi::{Error, ErrorKind, Loop, Priority, Tensor};
use coreloom_pool::os;
use coreloom_pool::policy::{Nanos, Terms};

use super::Compiled;
use super::compiled::Form;
use super::door::Door;
use super::flight::Leg;
use crate::threads::lock;

/// A session, and the runs that wait until it takes more.
pub struct Engine {
    session: Session,
    door: Arc<Door>,
    gate: Mutex<Gate>,
}

#[derive(Default)]
struct Gate {
    running: usize,
    waiting: BTreeMap<RunKey, Leg>,
}

/// Names a run. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunKey {
    priority: Reverse<Priority>,
    deadline: Nanos,
    id: u64,
}

impl RunKey {
    fn new(terms: &Terms) -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        Self {
            priority: Reverse(terms.priority),
            deadline: terms.deadline.unwrap_or(Nanos::MAX),
            id: LAST.fetch_add(1, Relaxed),
        }
    }
}

impl Engine {
    pub fn new(session: Session, door: Arc<Door>) -> Self {
        let gate = Mutex::default();
        Self {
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
        let key = RunKey::new(&leg.terms());
        let mut gate = lock(&self.gate);
        if gate.running < self.concurrency() {
            gate.running += 1;
            self.door.send(move || enter(key, leg));
        } else {
            gate.waiting.insert(key, leg);
        }
        key
    }

    pub fn cancel(&self, key: RunKey) {
        let waiting = lock(&self.gate).waiting.remove(&key);
        match waiting {
            Some(leg) => leg.end(Err(cancelled()), None),
            None => self.session.cancel(key.id),
        }
    }

    /// Gives the place of a run that has ended to the most urgent that waits.
    fn pass_on(&self) {
        let mut gate = lock(&self.gate);
        match gate.waiting.pop_first() {
            Some((key, leg)) => self.door.send(move || enter(key, leg)),
            None => gate.running -= 1,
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

/// Runs on a door's thread.
fn enter(key: RunKey, mut leg: Leg) {
    let compiled = leg.site().compiled.clone();
    // First, so that a flight which is abandoned meanwhile either drops the hold or ends here.
    if !leg.site().device.has_hardware() {
        leg.hold();
    }
    if leg.flight.is_stopped() {
        return leave(leg, Err(cancelled()));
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
        leave(leg, outputs);
    };
    engine_of(&compiled).session.start(key.id, &inputs, done);
}

/// Runs on whichever thread the engine answers from.
fn leave(leg: Leg, outputs: Result<Vec<Tensor<'static>>, Error>) {
    let compiled = leg.site().compiled.clone();
    leg.let_go();
    engine_of(&compiled).pass_on();
    leg.end(outputs, None);
    // Releasing an engine may join its threads, and this may be one of them.
    if let Some(last) = Arc::into_inner(compiled) {
        let door = engine_of(&last).door.clone();
        door.send(move || drop(last));
    }
}
