//! A model under `Auto`: the host's own dispatcher, with the times and the faults that the devices'
//! datasheets state.

use std::time::Duration;

use coreloom_abi::{Error, Fault, Result};
use coreloom_host::auto::{Action, AttemptId, Dispatcher, admit};
use coreloom_host::placement::Allotment;
use coreloom_host::queue::Capacity;
use coreloom_pool::policy::Nanos;

use crate::clock::{Event, nanos};
use crate::flight::Flight;
use crate::model::Model;
use crate::simulation::Simulation;

/// Its requests are trips, by number.
pub(crate) struct Auto {
    pub dispatcher: Dispatcher<usize>,
    /// When the clock is set to look at it.
    look_at: Option<Nanos>,
    has_witness: bool,
}

impl Model<'_> {
    /// Compiles what the first requests run on, and notes how long that takes.
    pub fn load(&mut self, allotment: &Allotment) -> Result<()> {
        let plan = self.plan;
        let mut build = |way: usize| {
            self.load_time += self.open_and_compile(way);
            self.compiled(way, allotment)
        };
        let Some(auto) = &plan.auto else {
            return build(0).map(drop);
        };
        let mut dispatcher = Dispatcher::new(&plan.config, auto);
        let loaded = dispatcher.load(|_| false, |way| Ok(build(way)?), || Duration::ZERO);
        loaded.map_err(Error::new)?;
        dispatcher.start(&plan.config, auto, Duration::ZERO);
        self.auto = Some(Auto {
            dispatcher,
            look_at: None,
            has_witness: !plan.config.samples.is_empty(),
        });
        Ok(())
    }

    /// How long it takes to compile `way`, with the opening of devices that are not open yet.
    fn open_and_compile(&mut self, way: usize) -> Nanos {
        let mut time = Duration::ZERO;
        for &site in self.ways[way].sites.iter().flatten() {
            let device = &mut self.devices[site];
            if !std::mem::replace(&mut device.is_open, true) {
                time = time.saturating_add(device.plan.datasheet.open_time);
            }
            time = time.saturating_add(device.plan.datasheet.compile_time);
        }
        nanos(time)
    }

    fn compiled(&mut self, way: usize, allotment: &Allotment) -> Result<Capacity> {
        self.ways[way].runs.clear();
        for &site in self.ways[way].sites.iter().flatten() {
            let device = &mut self.devices[site];
            device.stuck_copies += usize::from(std::mem::take(&mut device.has_hung));
            admit(device.stuck_copies)?;
            if device.plan.datasheet.fault == Some(Fault::Compile) {
                return Err(device.failure("compiling fails"));
            }
            device.streams.iter_mut().for_each(|it| it.free_at = 0);
        }
        Ok(self.capacity_of(way, allotment))
    }

    fn auto(&mut self) -> &mut Auto {
        self.auto.as_mut().expect("the model is under Auto")
    }
}

impl Simulation<'_> {
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.clock.now())
    }

    pub fn dispatch(&mut self, index: usize, trip: usize) -> Result<()> {
        self.models[index].auto().dispatcher.submit(trip);
        self.steer(index)
    }

    pub fn end_compiling(&mut self, index: usize, way: usize) -> Result<()> {
        let (now, model) = (self.time(), &mut self.models[index]);
        let built = model.compiled(way, &self.placement.models[model.name]);
        (model.auto().dispatcher).compiled(way, built.map_err(Into::into), now);
        self.steer(index)?;
        self.serve(index)
    }

    pub fn end_attempt(&mut self, id: AttemptId, flight: Flight) -> Result<()> {
        let (now, index, model) = (self.time(), flight.model, &mut self.models[flight.model]);
        let mut devices = model.ways[flight.way].sites.iter().flatten();
        let is_wrong =
            devices.any(|&it| model.devices[it].plan.datasheet.fault == Some(Fault::Wrong));
        let auto = model.auto();
        match (flight.fault, flight.trip) {
            (Some(error), _) => auto.dispatcher.failed(id, error.into(), now),
            (None, None) if is_wrong => auto.dispatcher.checked(id, Err("it is told to".into())),
            (None, None) => auto.dispatcher.checked(id, Ok(())),
            (None, Some(_)) => {
                if let Some(trip) = auto.dispatcher.answered(id, now) {
                    auto.has_witness = true;
                    self.end_trip(trip, None);
                }
            }
        }
        self.steer(index)?;
        self.serve(index)
    }

    /// Does whatever a model's dispatcher now asks for, if it has one.
    pub fn steer(&mut self, index: usize) -> Result<()> {
        let (now, held_up) = (self.time(), self.held_up(index));
        let Some(auto) = &mut self.models[index].auto else {
            return Ok(());
        };
        for attempt in held_up {
            auto.dispatcher.excuse(attempt, now);
        }
        let actions = auto.dispatcher.decide(auto.has_witness, now);
        let wake_at = auto.dispatcher.wake_at().map(nanos);
        auto.look_at.take_if(|at| *at <= nanos(now));
        if let Some(at) = wake_at.filter(|&at| auto.look_at.is_none_or(|set| at < set)) {
            auto.look_at = Some(at);
            self.clock.at(at, Event::Look(index as u32));
        }
        (actions.into_iter()).try_for_each(|action| self.obey(index, action))?;
        self.models[index].follow_capacity();
        self.call_up(index);
        Ok(())
    }

    fn obey(&mut self, index: usize, action: Action<usize>) -> Result<()> {
        match action {
            Action::Compile(way) => {
                let time = self.models[index].open_and_compile(way);
                (self.clock).after(time, Event::Compiled(index as u32, way as u32));
            }
            Action::Free(_) | Action::Distrust(_) => {}
            Action::Run(id, way, trip) => self.start_flight(index, way, Some(trip), Some(id))?,
            Action::Check(id, way) => self.start_flight(index, way, None, Some(id))?,
            Action::Abandon(id, _) => self.abandon(index, id)?,
            Action::Fail(trip, error) => self.end_trip(trip, Some(Error::new(error))),
            Action::Warn(warning) => self.warn(index, &warning),
        }
        Ok(())
    }
}
