//! Which of the runs that wait for an engine may start.
//!
//! All the engines on one accelerator share a gate. There, a run does not start while one of higher
//! priority has a *claim*. A run has that from its start until its flight has moved on, or for at
//! most its model's `stuck_ms`. One that waits has it only behind a run with a claim, so every
//! wait is for a run that is under way, and none is for one that may never end.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use coreloom_abi::Priority;
use coreloom_pool::policy::{Nanos, Terms};

use super::flight::Leg;
use crate::threads::lock;
use crate::timer::{Alarm, Timer};

pub struct Gate {
    /// To end claims by. `None` for one engine's own gate, where there are no claims.
    timer: Option<Timer>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    waiting: BTreeMap<RunKey, Waiter>,
    started: Vec<Started>,
    /// When the timer will next ring.
    alarm: Option<Instant>,
}

pub struct Waiter {
    pub leg: Leg,
    /// Names its engine, which takes `places` runs at once.
    pub engine: usize,
    pub places: usize,
    /// Called under the gate's lock.
    pub start: fn(RunKey, Leg),
}

struct Started {
    key: RunKey,
    engine: usize,
    has_place: bool,
    stuck_at: Instant,
    standing: Arc<Standing>,
}

/// Names a run. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunKey {
    priority: Reverse<Priority>,
    deadline: Nanos,
    pub id: u64,
}

/// How a flight stands with gates.
#[derive(Default)]
pub struct Standing {
    has_waived: AtomicBool,
    is_held_up: AtomicBool,
    let_through_at: Mutex<Option<Instant>>,
}

impl Gate {
    pub fn new(timer: Option<Timer>) -> Arc<Self> {
        let state = Mutex::default();
        Arc::new(Self { timer, state })
    }

    pub(super) fn submit(self: &Arc<Self>, waiter: Waiter) -> RunKey {
        let key = RunKey::new(&waiter.leg.terms());
        self.change(|state| state.waiting.insert(key, waiter));
        key
    }

    /// Takes out a run that has not started.
    pub(super) fn withdraw(self: &Arc<Self>, key: RunKey) -> Option<Leg> {
        self.change(|state| Some(state.waiting.remove(&key)?.leg))
    }

    /// Whether a run has started and not ended.
    pub(super) fn is_running(&self, key: RunKey) -> bool {
        let state = lock(&self.state);
        state.started.iter().any(|it| it.key == key && it.has_place)
    }

    /// Passes on the place of a run that has ended. Its claim lasts through `move_on`, so that
    /// nothing less urgent slips in before its next partition, or its model's next request.
    pub(super) fn leave(self: &Arc<Self>, key: RunKey, move_on: impl FnOnce()) {
        self.change(|state| {
            let own = state.started.iter_mut().filter(|it| it.key == key);
            own.for_each(|it| it.has_place = false);
        });
        move_on();
        self.change(|state| state.started.retain(|it| it.key != key));
    }

    /// Call it when a flight has waived its claims.
    pub(super) fn look_again(self: &Arc<Self>) {
        self.change(|_| ());
    }

    /// Applies `change`, and starts all that then may.
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        if state.waiting.is_empty() {
            return result;
        }
        let now = Instant::now();
        state.admit(self.timer.is_some(), now);
        state.alarm.take_if(|alarm| *alarm <= now);
        let claims = state.started.iter().filter(|it| it.has_claim(now));
        if let Some((timer, at)) = self.timer.as_ref().zip(claims.map(|it| it.stuck_at).min())
            && !state.waiting.is_empty()
            && state.alarm.is_none_or(|alarm| at < alarm)
        {
            state.alarm = Some(at);
            timer.ring_at(at, Arc::<Self>::downgrade(self));
        }
        result
    }
}

impl Alarm for Gate {
    fn ring(self: Arc<Self>) {
        self.look_again();
    }
}

impl State {
    fn admit(&mut self, has_claims: bool, now: Instant) {
        let claims = self.started.iter().filter(|it| it.has_claim(now));
        let mut highest = claims.map(|it| it.key.priority.0).max();
        for key in Vec::from_iter(self.waiting.keys().copied()) {
            let (waiter, priority) = (&self.waiting[&key], Some(key.priority.0));
            let standing = &waiter.leg.flight.standing;
            let is_held_up = has_claims && priority < highest;
            standing.set_held_up(is_held_up, now);
            if is_held_up {
                continue;
            }
            let is_ahead = |it: &&Started| it.engine == waiter.engine && it.has_place;
            let mut ahead = self.started.iter().filter(is_ahead);
            let has_room = ahead.clone().count() < waiter.places;
            if !standing.has_waived() && (has_room || ahead.any(|it| it.has_claim(now))) {
                highest = highest.max(priority);
            }
            if has_room {
                self.start(key, now);
            }
        }
    }

    fn start(&mut self, key: RunKey, now: Instant) {
        let waiter = self.waiting.remove(&key).expect("it waits");
        let flight = &waiter.leg.flight;
        self.started.push(Started {
            key,
            engine: waiter.engine,
            has_place: true,
            stuck_at: now + flight.deployment.config.auto.unwrap_or_default().stuck,
            standing: flight.standing.clone(),
        });
        (waiter.start)(key, waiter.leg);
    }
}

impl Started {
    fn has_claim(&self, now: Instant) -> bool {
        now < self.stuck_at && !self.standing.has_waived()
    }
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

impl Standing {
    /// Gives up the flight's claims, for good.
    pub fn waive(&self) {
        self.has_waived.store(true, Relaxed);
    }

    pub fn has_waived(&self) -> bool {
        self.has_waived.load(Relaxed)
    }

    /// Whether it waits because of a more urgent run's claim.
    pub fn is_held_up(&self) -> bool {
        self.is_held_up.load(Relaxed)
    }

    /// When that was last so.
    pub fn last_held_up(&self) -> Option<Instant> {
        let let_through_at = lock(&self.let_through_at);
        self.is_held_up().then(Instant::now).or(*let_through_at)
    }

    fn set_held_up(&self, is_so: bool, now: Instant) {
        let mut let_through_at = lock(&self.let_through_at);
        if self.is_held_up.swap(is_so, Relaxed) && !is_so {
            *let_through_at = Some(now);
        }
    }
}
