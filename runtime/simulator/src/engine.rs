//! A leg on an engine: one opaque time, and the faults that the engine's datasheet states.

use std::time::Duration;

use coreloom_abi::{Error, Fault, Result};
use coreloom_host::auto::AttemptId;
use coreloom_host::placement::Stream;
use coreloom_pool::policy::{Nanos, Terms};

use crate::clock::{Event, nanos};
use crate::flight::Leg;
use crate::record::Block;
use crate::simulation::Simulation;

/// An engine is assumed to reach this share of its CPUs' speed, after this long to get going.
const EFFICIENCY: f64 = 0.5;
const START: Nanos = 20_000;

impl Simulation<'_> {
    pub fn enter_engine(&mut self, number: usize, terms: Terms) {
        let leg = &mut self.legs[number];
        let device = &self.models[self.flights[leg.flight].model].devices[leg.device];
        if device.plan.has_hardware() {
            return self.start_run(number);
        }
        let hold = (self.workers).start(device.tenant, terms, usize::MAX, None, self.clock.now());
        leg.hold = Some(hold);
        self.entering.push((number, hold));
        self.start_engines();
    }

    /// Starts the engines' runs that need not wait for a quota's slots any longer.
    pub fn start_engines(&mut self) {
        while let Some(at) =
            (self.entering.iter()).position(|&(_, hold)| !self.workers.policy.is_waiting(hold))
        {
            let (number, _) = self.entering.remove(at);
            self.start_run(number);
        }
    }

    /// Stops the flight of a model's `attempt`, and gives its engines' CPUs back.
    pub fn abandon(&mut self, model: usize, attempt: AttemptId) -> Result<()> {
        let mut flights = self.flights.iter_mut();
        let found = flights.find(|(_, it)| (it.model, it.attempt) == (model, Some(attempt)));
        let (flight, found) = found.expect("an attempt is open until its flight has landed");
        found.fault = Some(Error::new("it was abandoned"));
        self.gates.withdraw(flight);
        let mut endless = Vec::new();
        for (number, leg) in self.legs.iter_mut().filter(|(_, it)| it.flight == flight) {
            if let Some(hold) = leg.hold.take() {
                self.workers.policy.finish(hold, self.clock.now());
            }
            endless.extend((!leg.will_end).then_some(number));
        }
        self.entering.retain(|(leg, _)| !endless.contains(leg));
        endless.into_iter().try_for_each(|leg| self.end_leg(leg))
    }

    fn start_run(&mut self, number: usize) {
        let leg = &mut self.legs[number];
        let flight = &mut self.flights[leg.flight];
        let model = &mut self.models[flight.model];
        let runs = (model.ways[flight.way].runs).entry((leg.partition, leg.device));
        let (runs, device) = (runs.or_default(), &model.devices[leg.device]);
        *runs += 1;
        leg.will_end = true;
        match device.plan.datasheet.fault {
            Some(Fault::Hang { after }) if *runs > after => {
                leg.will_end = false;
                model.devices[leg.device].has_hung = true;
                model.counts.is_hung = model.auto.is_none();
            }
            Some(Fault::Fail { after }) if *runs > after => {
                flight.fault = Some(device.failure("a run fails"));
                self.clock.after(START, Event::EngineDone(number as u32));
            }
            _ => self.compute(number),
        }
    }

    /// The leg takes one opaque time, after those before it on its stream.
    fn compute(&mut self, number: usize) {
        let &Leg {
            flight,
            partition,
            device,
            stream,
            ..
        } = &self.legs[number];
        let (index, variant) = (self.flights[flight].model, self.flights[flight].variant);
        let time = self.engine_time(index, variant, partition, device, stream);
        let cpus = self.stream_of(index, device, stream);
        let mut cpus: Vec<_> = cpus.cpus.iter().copied().take(cpus.width).collect();
        if self.own_time(index, device, 0.0).is_some() {
            cpus.clear();
        }
        let (model, now) = (&mut self.models[index], self.clock.now());
        let device = &mut model.devices[device];
        let free_at = &mut device.streams[stream].free_at;
        let start = now.max(*free_at);
        *free_at = start.saturating_add(time);
        self.clock.at(*free_at, Event::EngineDone(number as u32));

        let label = (self.workers.record).label(index, &format!("(engine) {}", device.name));
        self.workers.record.step(label, &Default::default(), time);
        for cpu in cpus {
            let worker = self.workers.index(cpu);
            self.workers.record.block(Block {
                worker,
                model: index,
                label,
                start,
                time,
            });
            model.counts.engine_time = model.counts.engine_time.saturating_add(time);
        }
    }

    /// What a partition of a variant of a model takes on one stream of an engine.
    pub fn engine_time(
        &self,
        model: usize,
        variant: usize,
        partition: usize,
        device: usize,
        stream: usize,
    ) -> Nanos {
        let flops = self.models[model].variants[variant][partition].engine_flops();
        let flops = flops.unwrap_or_default();
        let known = self.measured_time(model, device, flops);
        (known.or_else(|| self.own_time(model, device, flops))).unwrap_or_else(|| {
            let stream = self.stream_of(model, device, stream);
            let gflops = |&cpu| self.workers.hardware.gflops(self.workers.index(cpu));
            let speed: f64 = stream.cpus.iter().take(stream.width).map(gflops).sum();
            START.saturating_add((flops / (speed * EFFICIENCY)) as Nanos)
        })
    }

    pub fn measured(&self, model: &str, device: &str) -> Option<Duration> {
        self.settings.engine_times.get(model)?.get(device).copied()
    }

    /// What was measured is the first sample, on all the first way's partitions that may run there.
    fn measured_time(&self, model: usize, device: usize, flops: f64) -> Option<Nanos> {
        let model = &self.models[model];
        let time = self.measured(model.name, model.devices[device].name)?;
        let all = model.variants[0].iter().zip(&model.ways[0].sites);
        let here = all.filter(|(_, sites)| sites.contains(&device));
        let measured: f64 = here.filter_map(|(work, _)| work.engine_flops()).sum();
        (measured > 0.0).then(|| (nanos(time) as f64 * (flops / measured)) as Nanos)
    }

    /// The time that a device states, which is then taken to compute on hardware of its own.
    fn own_time(&self, model: usize, device: usize, flops: f64) -> Option<Nanos> {
        let device = self.models[model].devices[device].plan;
        if !device.datasheet.run_time.is_zero() {
            return Some(nanos(device.datasheet.run_time));
        }
        let link = device.instance.link()?;
        Some(((link.latency_seconds + flops / link.flops_per_second) * 1e9) as Nanos)
    }

    /// An engine may have more streams than its CPUs have, and then they take those in turn.
    fn stream_of(&self, model: usize, device: usize, stream: usize) -> &Stream {
        let model = &self.models[model];
        let team = self.placement.models[model.name].on(model.devices[device].name);
        &team.streams[stream % team.streams.len()]
    }
}
