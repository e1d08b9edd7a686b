//! A request or a batch on its way through a model's partitions. Each partition is a leg, which
//! starts as soon as those that it reads from have ended.

use std::rc::Rc;

use coreloom_abi::{Error, Result};
use coreloom_host::auto::AttemptId;
use coreloom_pool::policy::{JobId, Nanos, Terms};

use crate::clock::Event;
use crate::simulation::{Simulation, Trip, blame};
use crate::work::{Site, Work};
use crate::workers::Finished;

/// The host's own work to take a request in and hand its answer back.
pub(crate) const REQUEST_NS: Nanos = 3_000;

pub(crate) struct Flight {
    pub model: usize,
    pub way: usize,
    /// `None` if it checks a device.
    pub trip: Option<usize>,
    /// What the dispatcher of `Auto` calls it.
    pub attempt: Option<AttemptId>,
    pub fault: Option<Error>,
    pub variant: usize,
    /// With its lane for a stream.
    terms: Terms,
    /// For each partition, how many of those before it have yet to end.
    needs: Vec<usize>,
    running: usize,
}

pub(crate) struct Leg {
    pub flight: usize,
    pub partition: usize,
    pub device: usize,
    pub stream: usize,
    /// On an engine, the job that holds its CPUs, and whether its run has an end in sight.
    pub hold: Option<JobId>,
    pub will_end: bool,
}

impl Simulation<'_> {
    pub fn start_flight(
        &mut self,
        index: usize,
        way: usize,
        trip: Option<usize>,
        attempt: Option<AttemptId>,
    ) -> Result<()> {
        let model = &mut self.models[index];
        let (name, partitions) = (model.name, model.ways[way].partitions);
        let (terms, sample, rows) = match trip.map(|trip| &self.trips[trip]) {
            Some(Trip { seat, requests, .. }) => {
                let rows = requests.iter().filter_map(|it| Some(it.rows?.count));
                let terms = Terms::new(seat.priority, requests[0].deadline, seat.lane);
                let rows = (requests.len() > 1).then(|| rows.sum());
                (terms, requests[0].item, rows)
            }
            None => {
                let terms = Terms::new(model.plan.config.priority, None, 0);
                (terms, model.sender.first, None)
            }
        };
        let variant = model.variant(self.plan, way, sample, rows);
        let flight = self.flights.insert(Flight {
            model: index,
            way,
            trip,
            attempt,
            fault: None,
            variant: variant.map_err(blame(name))?,
            terms,
            needs: partitions.iter().map(|it| it.depends_on.len()).collect(),
            running: 0,
        });
        let mut first = (0..partitions.len()).filter(|&it| partitions[it].depends_on.is_empty());
        let started = first.try_for_each(|partition| self.start_leg(flight, partition));
        started.map_err(blame(name))
    }

    fn start_leg(&mut self, number: usize, partition: usize) -> Result<()> {
        let flight = &mut self.flights[number];
        let (index, way, variant, mut terms) =
            (flight.model, flight.way, flight.variant, flight.terms);
        let model = &mut self.models[index];
        let (device, stream) = model.least_busy(way, partition, terms.stream);
        model.devices[device].streams[stream].legs += 1;
        (terms.stream, flight.running) = (stream, flight.running + 1);
        let leg = self.legs.insert(Leg {
            flight: number,
            partition,
            device,
            stream,
            hold: None,
            will_end: true,
        });

        let Work::Steps(described) = &model.variants[variant][partition] else {
            self.approach_engine(leg, terms);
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
            let weights = model.ways[way].partitions[partition].memory_bytes;
            model.routes.insert(
                key,
                Rc::new(site.route(described, weights, &mut self.workers)?),
            );
        }
        let steps = Some((model.routes[&key].clone(), leg));
        (self.workers).start(device.tenant, terms, device.width, steps, self.clock.now());
        Ok(())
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
        flight.running -= 1;
        let partitions = model.ways[flight.way].partitions;
        for (next, part) in partitions.iter().enumerate() {
            let flight = &mut self.flights[leg.flight];
            if flight.fault.is_none()
                && (part.depends_on.iter()).any(|earlier| earlier.partition == leg.partition)
            {
                flight.needs[next] -= 1;
                if flight.needs[next] == 0 {
                    self.start_leg(leg.flight, next)?;
                }
            }
        }
        if self.flights[leg.flight].running == 0 {
            (self.clock).after(REQUEST_NS, Event::Landed(leg.flight as u32));
        } else {
            self.gates.leave(leg.flight, leg.partition);
        }
        Ok(())
    }
}
