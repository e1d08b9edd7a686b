//! The loop that takes one event after another, and the requests' way through the queues.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use coreloom_abi::{Error, Result};
use coreloom_host::Plan;
use coreloom_host::config::Hint;
use coreloom_host::placement::Placement;
use coreloom_host::queue::{self, Action, Admission, Entry};
use coreloom_pool::policy::{JobId, Nanos};
use slab::Slab;

use crate::Prediction;
use crate::clock::{Clock, Event, nanos};
use crate::flight::{Flight, Leg, REQUEST_NS};
use crate::hardware::Hardware;
use crate::model::Model;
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
    let caveats = caveats(plan)?;
    let samples =
        (plan.models.iter()).map(|(name, model)| traffic::samples(model).map_err(blame(name)));
    let samples = samples.collect::<Result<Vec<_>>>()?;
    let mut simulation = Simulation::new(plan, settings, &samples, trace.is_some())?;
    let engines = simulation.engine_costs();
    simulation.run()?;
    if let Some(out) = trace {
        let names: Vec<&str> = simulation.models.iter().map(|model| model.name).collect();
        let written = simulation.workers.record.write_timeline(&names, out);
        written.map_err(|error| Error::new(error).context("cannot write the timeline"))?;
    }
    let mut prediction = simulation.into_prediction(engines);
    prediction.warnings.extend(caveats);
    Ok(prediction)
}

/// What is left out of the models under `Auto`. It is an error if too little would remain.
fn caveats(plan: &Plan) -> Result<Vec<String>> {
    let mut caveats = Vec::new();
    for (name, model) in &plan.models {
        match model.auto.as_ref().map(|auto| &auto.routes[..]) {
            Some([_, _, ..]) if model.config.hint == Hint::CumulativeThroughput => {
                let why = "CumulativeThroughput on several devices can only be measured";
                return Err(blame(name)(Error::new(why)));
            }
            Some([first, _, ..]) if first.device.is_engine() => caveats.push(format!(
                "the model {name:?} is simulated as it runs once it has moved to {:?}, with no faults",
                first.device.name
            )),
            _ => {}
        }
    }
    Ok(caveats)
}

fn blame(model: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format!("cannot simulate the model {model:?}"))
}

pub(crate) struct Simulation<'a> {
    pub plan: &'a Plan,
    pub settings: &'a Settings,
    /// The plan's, until a placer changes it.
    pub placement: Placement,
    pub clock: Clock,
    pub workers: Workers,
    pub models: Vec<Model<'a>>,
    pub flights: Slab<Flight<'a>>,
    pub legs: Slab<Leg>,
    /// The legs on engines whose runs have not started, and their holds.
    pub entering: Vec<(usize, JobId)>,
    pub keeper: Keeper,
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
            let mut model = Model::new(
                plan,
                name,
                sender.map_err(blame(name))?,
                &mut workers.policy,
            );
            model
                .variant(plan, &samples[0], None)
                .map_err(blame(name))?;
            models.push(model);
        }
        Ok(Self {
            plan,
            settings,
            placement: plan.placement.clone(),
            clock: Clock::default(),
            workers,
            models,
            flights: Slab::new(),
            legs: Slab::new(),
            entering: Vec::new(),
            keeper: Keeper::new(machine),
            end: nanos(settings.duration),
        })
    }

    fn run(&mut self) -> Result<()> {
        for index in 0..self.models.len() {
            let model = &self.models[index];
            if model.sender.saturates() {
                let in_flight = queue::optimal_requests(&model.plan.config, model.lanes);
                (0..in_flight).for_each(|_| self.clock.at(0, Event::Due(index as u32)));
            }
            self.await_arrival(index);
        }
        self.await_rebalance();
        while let Some(event) = self.clock.advance() {
            if self.clock.now() >= self.end && self.is_over() {
                break;
            }
            self.handle(event)?;
            self.workers.settle(&mut self.clock);
            while let Some(finished) = self.workers.take_finished() {
                self.end_steps(finished)?;
                self.workers.settle(&mut self.clock);
            }
            self.start_engines();
        }
        Ok(())
    }

    fn is_over(&self) -> bool {
        let is_late = self.clock.now() - self.end > PATIENCE;
        self.models.iter().all(|model| {
            let is_overloaded = !model.sender.saturates() && model.counts.last_answer.is_some();
            model.open_requests() == 0 || (is_late && is_overloaded)
        })
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Pool(event) => self.workers.handle(event, &mut self.clock),
            Event::EngineDone(leg) => self.end_leg(leg as usize)?,
            Event::Answered(flight) => self.answer(flight as usize)?,
            Event::Due(model) => self.submit(model as usize)?,
            Event::Look(model) => self.serve(model as usize)?,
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

    /// A request has ended, so a caller that keeps one in flight sends the next after `pause`.
    fn send_again(&mut self, index: usize, pause: Nanos) {
        if self.models[index].sender.saturates() && self.clock.now() + pause < self.end {
            self.clock.after(pause, Event::Due(index as u32));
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
                Action::Start(seat, requests) => {
                    let name = self.models[index].name;
                    self.start_flight(index, seat, requests)
                        .map_err(blame(name))?;
                }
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

    fn answer(&mut self, flight: usize) -> Result<()> {
        let (flight, now) = (self.flights.remove(flight), self.clock.now());
        for request in &flight.requests {
            self.models[flight.model]
                .counts
                .answered(request, flight.started, now);
            self.workers
                .record
                .request(flight.model, request.submitted..now);
            self.send_again(flight.model, 0);
        }
        self.models[flight.model].line.finished(flight.seat);
        self.serve(flight.model)
    }
}
