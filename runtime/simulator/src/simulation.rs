//! The loop that takes one event after another, and the requests' way through the queues.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use coreloom_abi::{Error, Result};
use coreloom_host::Plan;
use coreloom_host::placement::Placement;
use coreloom_host::queue::{Action, Admission, Entry, Seat};
use coreloom_pool::policy::{JobId, Nanos};
use slab::Slab;

use crate::Prediction;
use crate::clock::{Clock, Event, nanos};
use crate::flight::{Flight, Leg, REQUEST_NS};
use crate::gate::Gates;
use crate::hardware::Hardware;
use crate::model::{Model, Request};
use crate::rebalance::Keeper;
use crate::record::Record;
use crate::traffic::{self, Sample, Sender};
use crate::workers::Workers;

/// How long, as in `bench`, an overloaded model's last requests are waited for.
const PATIENCE: Nanos = 5_000_000_000;

/// What to simulate, beside the plan.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// For how long requests are sent.
    pub duration: Duration,
    pub seed: u64,
    /// Whether to report the time by step.
    pub profile: bool,
    /// By model and device, the time that an engine was measured to spend on the first sample.
    pub engine_times: BTreeMap<String, BTreeMap<String, Duration>>,
}

/// Sends the plan's models their traffic on the plan's machine, and writes a timeline to `trace`.
pub fn simulate(
    plan: &Plan,
    settings: &Settings,
    trace: Option<&mut dyn Write>,
) -> Result<Prediction> {
    let samples =
        (plan.models.iter()).map(|(name, model)| traffic::samples(model).map_err(blame(name)));
    let samples = samples.collect::<Result<Vec<_>>>()?;
    let mut simulation = Simulation::new(plan, settings, &samples, trace.is_some())?;
    let engines = simulation.engine_costs()?;
    simulation.run()?;
    if let Some(out) = trace {
        let names: Vec<&str> = simulation.models.iter().map(|model| model.name).collect();
        let written = simulation.workers.record.write_timeline(&names, out);
        written.map_err(|error| Error::new(error).context("cannot write the timeline"))?;
    }
    Ok(simulation.into_prediction(engines))
}

pub(crate) fn blame(model: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format!("cannot simulate the model {model:?}"))
}

/// A request or a batch, from when it leaves its queue until it has its answer.
pub(crate) struct Trip<'a> {
    model: usize,
    pub seat: Seat,
    pub requests: Vec<Request<'a>>,
    started: Nanos,
}

pub(crate) struct Simulation<'a> {
    pub plan: &'a Plan,
    pub settings: &'a Settings,
    /// The plan's, until a placer changes it.
    pub placement: Placement,
    pub clock: Clock,
    pub workers: Workers,
    pub models: Vec<Model<'a>>,
    pub trips: Slab<Trip<'a>>,
    pub flights: Slab<Flight>,
    pub legs: Slab<Leg>,
    /// The legs on engines whose runs have not started, and their holds.
    pub entering: Vec<(usize, JobId)>,
    pub gates: Gates<'a>,
    pub keeper: Keeper,
    /// What went wrong with each model, with when it first did.
    pub warnings: BTreeMap<(usize, String), String>,
    /// No request is due from this time on.
    pub end: Nanos,
}

impl<'a> Simulation<'a> {
    fn new(
        plan: &'a Plan,
        settings: &'a Settings,
        samples: &'a [Vec<Sample>],
        with_timeline: bool,
    ) -> Result<Self> {
        let machine = plan.topology.machine();
        let record = Record::new(&machine, plan.models.len(), with_timeline);
        let mut workers = Workers::new(&machine, Hardware::new(&plan.topology), record);
        workers.policy.set_slots(plan.placement.slots, 0);
        let mut models = Vec::new();
        for ((name, model), samples) in plan.models.iter().zip(samples) {
            let sender = Sender::new(name, model.config.traffic, samples, settings);
            let model = sender.and_then(|it| Model::new(plan, name, it, &mut workers.policy));
            models.push(model.map_err(blame(name))?);
        }
        Ok(Self {
            plan,
            settings,
            placement: plan.placement.clone(),
            clock: Clock::default(),
            workers,
            models,
            trips: Slab::new(),
            flights: Slab::new(),
            legs: Slab::new(),
            entering: Vec::new(),
            gates: Gates::default(),
            keeper: Keeper::new(machine),
            warnings: BTreeMap::new(),
            end: nanos(settings.duration),
        })
    }

    fn run(&mut self) -> Result<()> {
        for index in 0..self.models.len() {
            self.call_up(index);
            self.steer(index)?;
            self.await_arrival(index);
        }
        self.await_rebalance();
        self.settle();
        while let Some(event) = self.clock.advance() {
            if self.clock.now() >= self.end && self.is_over() {
                break;
            }
            self.handle(event)?;
            self.settle();
            while let Some(finished) = self.workers.take_finished() {
                self.end_steps(finished)?;
                self.settle();
            }
            self.start_engines();
        }
        Ok(())
    }

    fn settle(&mut self) {
        self.open_gates();
        self.workers.settle(&mut self.clock);
    }

    fn is_over(&self) -> bool {
        let is_late = self.clock.now() - self.end > PATIENCE;
        self.models.iter().all(|model| {
            let is_overloaded = !model.sender.saturates() && model.counts.last_answer.is_some();
            model.open_requests() == 0 || (is_late && (is_overloaded || model.counts.is_hung))
        })
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Pool(event) => self.workers.handle(event, &mut self.clock),
            Event::EngineDone(leg) => self.end_leg(leg as usize)?,
            Event::Landed(flight) => self.land(flight as usize)?,
            Event::Compiled(model, way) => self.end_compiling(model as usize, way as usize)?,
            Event::Due(model) => self.submit(model as usize)?,
            Event::Look(model) => {
                self.steer(model as usize)?;
                self.serve(model as usize)?;
            }
            Event::ClaimEnds => {}
            Event::Rebalance => self.rebalance()?,
        }
        Ok(())
    }

    fn await_arrival(&mut self, index: usize) {
        let due = self.models[index].sender.next_due();
        if let Some(due) = due.filter(|&due| due < self.end) {
            self.clock.at(due, Event::Due(index as u32));
        }
    }

    /// Adds callers until a saturated model has its optimal number.
    pub fn call_up(&mut self, index: usize) {
        let model = &mut self.models[index];
        if model.sender.saturates() && self.clock.now() < self.end {
            for _ in model.sender.callers..model.optimal_requests() {
                model.sender.callers += 1;
                self.clock.after(0, Event::Due(index as u32));
            }
        }
    }

    /// A request has ended, so a caller that keeps one in flight sends the next after `pause`.
    fn send_again(&mut self, index: usize, pause: Nanos) {
        let model = &mut self.models[index];
        if !model.sender.saturates() || self.clock.now() + pause >= self.end {
            return;
        }
        // Only under `Auto` does `bench` follow the optimal number.
        match model.auto.is_some() && model.sender.callers > model.optimal_requests() {
            true => model.sender.callers -= 1,
            false => self.clock.after(pause, Event::Due(index as u32)),
        }
    }

    fn submit(&mut self, index: usize) -> Result<()> {
        let model = &mut self.models[index];
        let (sample, submitted) = model.sender.send(self.clock.now());
        let config = &model.plan.config;
        let admission = model.line.push(Entry {
            priority: config.priority,
            submitted,
            deadline: config
                .deadline
                .map(|after| submitted.saturating_add(nanos(after))),
            rows: sample.rows,
            item: sample,
        });
        model.sender.is_held_up = true;
        if !matches!(admission, Admission::Accepted(_)) {
            model.counts.tally.refused += 1;
            self.send_again(index, REQUEST_NS);
        }
        self.serve(index)
    }

    /// Does whatever a model's queue now asks for.
    pub fn serve(&mut self, index: usize) -> Result<()> {
        while let Some(action) = self.models[index].line.next(self.clock.now()) {
            match action {
                Action::Start(seat, requests) => self.start_trip(index, seat, requests)?,
                Action::Expire(_) => {
                    let tally = &mut self.models[index].counts.tally;
                    (tally.failed, tally.late) = (tally.failed + 1, tally.late + 1);
                    self.send_again(index, REQUEST_NS);
                }
            }
        }
        let model = &mut self.models[index];
        let wake_at = model.line.wake_at();
        if let Some(at) = wake_at.filter(|&at| model.look_at.replace(at) != Some(at)) {
            self.clock.at(at, Event::Look(index as u32));
        }
        if model.line.excess() == 0 && std::mem::take(&mut model.sender.is_held_up) {
            self.await_arrival(index);
        }
        Ok(())
    }

    fn start_trip(&mut self, index: usize, seat: Seat, requests: Vec<Request<'a>>) -> Result<()> {
        self.models[index].counts.running += requests.len() as u64;
        let trip = self.trips.insert(Trip {
            model: index,
            seat,
            requests,
            started: self.clock.now(),
        });
        match self.models[index].auto {
            Some(_) => self.dispatch(index, trip),
            None => self.start_flight(index, 0, Some(trip), None),
        }
    }

    fn land(&mut self, flight: usize) -> Result<()> {
        self.gates.withdraw(flight);
        let flight = self.flights.remove(flight);
        if let Some(attempt) = flight.attempt {
            return self.end_attempt(attempt, flight);
        }
        self.end_trip(flight.trip.expect("only Auto checks"), flight.fault);
        self.serve(flight.model)
    }

    /// Answers a trip's requests, or fails them. Their model's queue is to be served afterwards.
    pub fn end_trip(&mut self, trip: usize, fault: Option<Error>) {
        let (trip, now) = (self.trips.remove(trip), self.clock.now());
        for request in &trip.requests {
            let counts = &mut self.models[trip.model].counts;
            counts.running -= 1;
            if fault.is_some() {
                counts.tally.failed += 1;
                self.send_again(trip.model, REQUEST_NS);
            } else {
                counts.answered(request, trip.started, now);
                (self.workers.record).request(trip.model, request.submitted..now);
                self.send_again(trip.model, 0);
            }
        }
        self.models[trip.model].line.finished(trip.seat);
        if let Some(fault) = fault {
            self.warn(trip.model, &format!("a request fails: {fault}"));
        }
    }

    /// Each warning is given once.
    pub fn warn(&mut self, index: usize, what: &str) {
        let (name, now) = (self.models[index].name, self.clock.now());
        let warning = || format!("at {:?}, model {name:?}: {what}", Duration::from_nanos(now));
        (self.warnings.entry((index, what.to_owned()))).or_insert_with(warning);
    }
}
