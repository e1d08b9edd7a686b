//! Priority on an accelerator: a run does not start there while one of higher priority has a claim.
//!
//! As at the host's gate, a run has that from its start until its flight has moved on, or for at
//! most its model's `stuck_ms`.

use std::cmp::Reverse;
use std::mem::take;

use coreloom_abi::Priority;
use coreloom_host::auto::AttemptId;
use coreloom_pool::policy::{Nanos, Terms};

use crate::clock::{Event, nanos};
use crate::simulation::Simulation;

/// The gates of all the accelerators.
#[derive(Default)]
pub(crate) struct Gates<'a> {
    waiting: Vec<Waiter<'a>>,
    claims: Vec<Claim<'a>>,
    /// When the clock is set to end a claim.
    alarm: Option<Nanos>,
}

struct Waiter<'a> {
    device: &'a str,
    leg: usize,
    flight: usize,
    terms: Terms,
    since: Nanos,
}

struct Claim<'a> {
    device: &'a str,
    flight: usize,
    partition: usize,
    priority: Priority,
    until: Nanos,
}

impl Gates<'_> {
    /// The flight has moved on from this partition to others.
    pub fn leave(&mut self, flight: usize, partition: usize) {
        (self.claims).retain(|it| (it.flight, it.partition) != (flight, partition));
    }

    /// The flight has landed, or has been given up.
    pub fn withdraw(&mut self, flight: usize) {
        self.claims.retain(|it| it.flight != flight);
        self.waiting.retain(|it| it.flight != flight);
    }
}

impl<'a> Simulation<'a> {
    /// A leg on an accelerator waits for [`open_gates`](Self::open_gates), and any other enters.
    pub fn approach_engine(&mut self, number: usize, terms: Terms) {
        let leg = &mut self.legs[number];
        let device = &self.models[self.flights[leg.flight].model].devices[leg.device];
        leg.will_end = false;
        if !device.plan.is_accelerator() {
            return self.enter_engine(number, terms);
        }
        self.gates.waiting.push(Waiter {
            device: device.name,
            leg: number,
            flight: leg.flight,
            terms,
            since: self.clock.now(),
        });
    }

    /// Lets in every leg that no claim holds up, the most urgent first.
    pub fn open_gates(&mut self) {
        if self.gates.waiting.is_empty() {
            return;
        }
        let now = self.clock.now();
        self.gates.claims.retain(|claim| now < claim.until);
        self.gates.alarm.take_if(|alarm| *alarm <= now);
        let mut waiting = take(&mut self.gates.waiting);
        waiting.sort_by_key(|it| Reverse(it.terms.priority));
        for waiter in waiting {
            let outranks =
                |it: &&Claim| it.device == waiter.device && it.priority > waiter.terms.priority;
            let claims = self.gates.claims.iter().filter(outranks);
            let Some(until) = claims.map(|claim| claim.until).min() else {
                self.let_in(waiter);
                continue;
            };
            if self.gates.alarm.is_none_or(|alarm| until < alarm) {
                self.gates.alarm = Some(until);
                self.clock.at(until, Event::ClaimEnds);
            }
            self.gates.waiting.push(waiter);
        }
    }

    fn let_in(&mut self, waiter: Waiter<'a>) {
        let (flight, now) = (&self.flights[waiter.flight], self.time());
        let model = &mut self.models[flight.model];
        if let Some((auto, attempt)) = model.auto.as_mut().zip(flight.attempt)
            && waiter.since < nanos(now)
        {
            auto.dispatcher.excuse(attempt, now);
        }
        let stuck = model.plan.config.auto.unwrap_or_default().stuck;
        self.gates.claims.push(Claim {
            device: waiter.device,
            flight: waiter.flight,
            partition: self.legs[waiter.leg].partition,
            priority: waiter.terms.priority,
            until: nanos(now.saturating_add(stuck)),
        });
        self.enter_engine(waiter.leg, waiter.terms);
    }

    /// The attempts of a model under `Auto` that wait at a gate, and so are not stuck.
    pub fn held_up(&self, model: usize) -> Vec<AttemptId> {
        let waited = (self.gates.waiting.iter()).filter(|it| it.since < self.clock.now());
        let flights = waited.map(|it| &self.flights[it.flight]);
        let own = flights.filter(|flight| flight.model == model);
        own.filter_map(|flight| flight.attempt).collect()
    }
}
