//! A request or a batch on its way through a model's partitions. Each partition is a leg, which
//! starts as soon as those that it reads from have ended.

use std::rc::Rc;
use std::time::Duration;

use coreloom_abi::Result;
use coreloom_host::queue::Seat;
use coreloom_pool::policy::{JobId, Nanos, Terms};

use crate::clock::Event;
use crate::model::Request;
use crate::record::Block;
use crate::simulation::Simulation;
use crate::work::{self, Site, Work};
use crate::workers::Finished;

/// The host's own work to take a request in and hand its answer back.
pub(crate) const REQUEST_NS: Nanos = 3_000;

pub(crate) struct Flight<'a> {
    pub model: usize,
    pub seat: Seat,
    pub requests: Vec<Request<'a>>,
    pub started: Nanos,
    variant: usize,
    /// For each partition, how many of those before it have yet to end.
    needs: Vec<usize>,
    unfinished: usize,
}

pub(crate) struct Leg {
    flight: usize,
    partition: usize,
    device: usize,
    stream: usize,
    /// On an engine, the job that holds its CPUs.
    hold: Option<JobId>,
}

impl<'a> Simulation<'a> {
    pub fn start_flight(
        &mut self,
        index: usize,
        seat: Seat,
        requests: Vec<Request<'a>>,
    ) -> Result<()> {
        let model = &mut self.models[index];
        let rows = requests
            .iter()
            .filter_map(|request| Some(request.rows?.count));
        let rows = (requests.len() > 1).then(|| rows.sum());
        let partitions = &model.plan.partitions;
        model.counts.running += requests.len() as u64;
        let flight = self.flights.insert(Flight {
            model: index,
            seat,
            started: self.clock.now(),
            variant: model.variant(self.plan, requests[0].item, rows)?,
            needs: partitions
                .iter()
                .map(|part| part.depends_on.len())
                .collect(),
            unfinished: partitions.len(),
            requests,
        });
        let first = partitions
            .iter()
            .enumerate()
            .filter(|(_, part)| part.depends_on.is_empty());
        first
            .into_iter()
            .try_for_each(|(partition, _)| self.start_leg(flight, partition))
    }

    fn start_leg(&mut self, number: usize, partition: usize) -> Result<()> {
        let flight = &self.flights[number];
        let (index, variant) = (flight.model, flight.variant);
        let model = &mut self.models[index];
        let (device, stream) = model.least_busy(partition, flight.seat.lane);
        model.devices[device].streams[stream].legs += 1;
        let terms = Terms::new(flight.seat.priority, flight.requests[0].deadline, stream);
        let leg = self.legs.insert(Leg {
            flight: number,
            partition,
            device,
            stream,
            hold: None,
        });

        let Work::Steps(described) = &model.variants[variant][partition] else {
            self.enter_engine(leg, terms);
            return Ok(());
        };
        let (key, device) = ([variant, partition, device, stream], &model.devices[device]);
        if !model.routes.contains_key(&key) {
            let site = Site {
                plan: self.plan,
                placement: &self.placement,
                name: model.name,
                model: index,
                stream: &self.placement.models[model.name].on(device.name).streams[stream],
            };
            let weights = model.plan.partitions[partition].memory_bytes;
            model.routes.insert(
                key,
                Rc::new(site.route(described, weights, &mut self.workers)?),
            );
        }
        let steps = Some((model.routes[&key].clone(), leg));
        (self.workers).start(device.tenant, terms, device.width, steps, self.clock.now());
        Ok(())
    }

    fn enter_engine(&mut self, number: usize, terms: Terms) {
        let leg = &mut self.legs[number];
        let tenant = self.models[self.flights[leg.flight].model].devices[leg.device].tenant;
        let hold = (self.workers).start(tenant, terms, usize::MAX, None, self.clock.now());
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
            self.run_engine(number);
        }
    }

    /// The leg takes one opaque time on all the threads of its stream, after those before it.
    fn run_engine(&mut self, number: usize) {
        let &Leg {
            flight,
            partition,
            device,
            stream,
            ..
        } = &self.legs[number];
        let (index, variant) = (self.flights[flight].model, self.flights[flight].variant);
        let time = self.engine_time(index, variant, partition, device, stream);
        let (model, now) = (&mut self.models[index], self.clock.now());
        let device = &mut model.devices[device];
        let free_at = &mut device.streams[stream].free_at;
        let start = now.max(*free_at);
        *free_at = start.saturating_add(time);
        self.clock.at(*free_at, Event::EngineDone(number as u32));

        let stream = &self.placement.models[model.name].on(device.name).streams[stream];
        let label = self
            .workers
            .record
            .label(index, &format!("(engine) {}", device.name));
        self.workers.record.step(label, &Default::default(), time);
        for &cpu in stream.cpus.iter().take(stream.width) {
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
        let model = &self.models[model];
        let flops = model.variants[variant][partition]
            .engine_flops()
            .unwrap_or_default();
        // What was measured is the first sample, on all the partitions that may run there.
        let measured = self
            .measured(model.name, model.devices[device].name)
            .map(|time| {
                let here = model.variants[0]
                    .iter()
                    .zip(&model.sites)
                    .filter(|(_, s)| s.contains(&device));
                (time, here.filter_map(|(work, _)| work.engine_flops()).sum())
            });
        let team = self.placement.models[model.name].on(model.devices[device].name);
        work::engine_time(flops, measured, &team.streams[stream], &self.workers)
    }

    pub fn measured(&self, model: &str, device: &str) -> Option<Duration> {
        self.settings.engine_times.get(model)?.get(device).copied()
    }

    pub fn end_steps(&mut self, finished: Finished) -> Result<()> {
        let leg = &self.legs[finished.owner];
        self.models[self.flights[leg.flight].model].devices[leg.device].width = finished.width;
        self.end_leg(finished.owner)
    }

    pub fn end_leg(&mut self, number: usize) -> Result<()> {
        let leg = self.legs.remove(number);
        if let Some(hold) = leg.hold {
            self.workers.policy.finish(hold, self.clock.now());
        }
        let flight = &mut self.flights[leg.flight];
        let model = &mut self.models[flight.model];
        model.devices[leg.device].streams[leg.stream].legs -= 1;
        flight.unfinished -= 1;
        if flight.unfinished == 0 {
            self.clock
                .after(REQUEST_NS, Event::Answered(leg.flight as u32));
        }
        for (next, part) in model.plan.partitions.iter().enumerate() {
            if part
                .depends_on
                .iter()
                .any(|earlier| earlier.partition == leg.partition)
            {
                let needs = &mut self.flights[leg.flight].needs[next];
                *needs -= 1;
                if *needs == 0 {
                    self.start_leg(leg.flight, next)?;
                }
            }
        }
        Ok(())
    }
}
