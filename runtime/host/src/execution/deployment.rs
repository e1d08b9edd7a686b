//! A model as it was compiled and placed at one time. It never changes: a reload or a move
//! makes a new one, and requests finish on the one that accepted them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use coreloom_abi::{DType, Error, Result, Tensor};
use coreloom_graph::ValueId;
use coreloom_pool::Tenant;

use super::compiled::Form;
use super::{Blueprint, Compiled, Fleet, Ledger, Meter, Signature};
use crate::auto::execution_devices;
use crate::config::ModelConfig;
use crate::plan::{AutoPlan, Device, blame};
use crate::queue::{self, Capacity};

pub struct Deployment {
    pub config: ModelConfig,
    pub signature: Arc<Signature>,
    /// Under `Auto`, what runs its flights. It has no stages then.
    pub fleet: Option<Arc<Fleet>>,
    pub auto: Option<AutoPlan>,
    capacity: Capacity,
    pub(super) stages: Vec<Stage>,
    /// How often each slot is read. Slots hold what passes between stages, the inputs first.
    pub(super) readers: Vec<usize>,
    pub(super) outputs: Vec<usize>,
    pub(super) ledger: Arc<Ledger>,
    pub(super) meter: Arc<Meter>,
}

/// A partition, wired to the others.
pub(super) struct Stage {
    pub inputs: Vec<usize>,
    pub outputs: Vec<(usize, Option<DType>)>,
    /// How many stages it reads from, and which read from it.
    pub needs: usize,
    pub feeds: Vec<usize>,
    /// One for each replica.
    pub sites: Vec<Site>,
}

/// A partition on one device.
pub struct Site {
    pub compiled: Arc<Compiled>,
    pub(super) device: Arc<Device>,
    /// The device's, for answers to carry.
    pub(super) name: Arc<str>,
    pub(super) tenant: Tenant,
    /// How many of the model's stages run on each of the device's streams.
    busy: Arc<[AtomicUsize]>,
}

impl Deployment {
    /// `compiled` has an entry for each of the blueprint's orders.
    pub(super) fn new(blueprint: &Blueprint, compiled: Vec<Vec<Arc<Compiled>>>) -> Self {
        let (model, allotment, tenants) =
            (&blueprint.model, &blueprint.allotment, &blueprint.tenants);
        let mut slots = Slots::default();
        model.graph.inputs.iter().for_each(|id| _ = slots.of(id));
        let mut busy = HashMap::new();
        let mut site = |(device, compiled): (&Arc<Device>, Arc<Compiled>)| {
            let streams = queue::streams(&model.config, allotment, device);
            let counters = (0..streams.min(compiled.concurrency())).map(|_| AtomicUsize::new(0));
            let busy = busy.entry(device.name.clone());
            Site {
                busy: Arc::clone(busy.or_insert_with(|| counters.collect())),
                tenant: tenants[&device.name].clone(),
                device: device.clone(),
                name: device.name.as_str().into(),
                compiled,
            }
        };
        let mut stages: Vec<Stage> = Vec::new();
        for (index, (part, compiled)) in model.partitions.iter().zip(compiled).enumerate() {
            for earlier in &part.depends_on {
                stages[earlier.partition].feeds.push(index);
            }
            let typed = |id: &ValueId| (slots.of(id), model.graph[*id].dtype());
            stages.push(Stage {
                outputs: part.outputs.iter().map(typed).collect(),
                inputs: part.inputs.iter().map(|id| slots.read(id)).collect(),
                needs: part.depends_on.len(),
                feeds: Vec::new(),
                sites: part.devices.iter().zip(compiled).map(&mut site).collect(),
            });
        }
        let concurrency = |device: &Device| busy[&device.name].len();
        Self {
            config: model.config.clone(),
            signature: Arc::new(Signature::new(&model.graph)),
            fleet: None,
            auto: None,
            capacity: Capacity::new(&model.config, &model.partitions, allotment, concurrency),
            stages,
            outputs: model
                .graph
                .outputs
                .iter()
                .map(|id| slots.read(id))
                .collect(),
            readers: slots.readers,
            ledger: blueprint.ledger.clone(),
            meter: blueprint.meter.clone(),
        }
    }

    pub fn of_fleet(fleet: Arc<Fleet>, auto: AutoPlan) -> Self {
        let blueprint = fleet.blueprint();
        Self {
            config: blueprint.model.config.clone(),
            signature: Arc::new(Signature::new(&blueprint.model.graph)),
            auto: Some(auto),
            capacity: Capacity::default(),
            stages: Vec::new(),
            readers: Vec::new(),
            outputs: Vec::new(),
            ledger: blueprint.ledger.clone(),
            meter: blueprint.meter.clone(),
            fleet: Some(fleet),
        }
    }

    /// What it takes at once, at present.
    pub fn capacity(&self) -> Capacity {
        (self.fleet.as_ref()).map_or(self.capacity, |fleet| fleet.capacity())
    }

    pub fn optimal_requests(&self) -> usize {
        match &self.fleet {
            Some(fleet) => fleet.optimal_requests(),
            None => queue::optimal_requests(&self.config, self.capacity),
        }
    }

    /// The best candidate of `Auto` that serves, or else the first device that is used.
    pub fn main_device(&self) -> Option<&str> {
        match &self.fleet {
            Some(fleet) => fleet.leader(),
            None => self.sites().next().map(|site| &*site.name),
        }
    }

    /// `tensor` with a copy on `device`, if that is an engine that it runs on at present.
    pub fn upload(&self, device: &str, tensor: Tensor<'static>) -> crate::Result<Tensor<'static>> {
        let routes = self.fleet.iter().flat_map(|fleet| fleet.serving().0);
        let routes: Vec<_> = routes.collect();
        let mut sites = self.sites().chain(routes.iter().flat_map(|it| it.sites()));
        if let Some(site) = sites.find(|site| *site.name == *device)
            && let Form::Engine(engine) = &site.compiled.form
        {
            return Ok(engine.upload(tensor).map_err(blame(&site.device))?);
        }
        Ok(tensor)
    }

    /// The partitions that new requests run on.
    pub fn parts(&self) -> Vec<Arc<Compiled>> {
        match &self.fleet {
            Some(fleet) => fleet.serving().0.iter().flat_map(|it| it.parts()).collect(),
            None => self.sites().map(|site| site.compiled.clone()).collect(),
        }
    }

    pub fn has_parts_of(&self, other: &Self) -> bool {
        let parts = |it: &Self| Vec::from_iter(it.parts().iter().map(Arc::as_ptr));
        parts(self) == parts(other)
    }

    /// The devices that it runs on, in order of first use, and in brackets if they only stand in.
    pub fn devices(&self) -> Vec<String> {
        let (routes, stands_in) = self
            .fleet
            .as_ref()
            .map(|it| it.serving())
            .unwrap_or_default();
        let sites = self.sites().chain(routes.iter().flat_map(|it| it.sites()));
        execution_devices(sites.map(|site| &*site.name), stands_in)
    }

    pub(super) fn sites(&self) -> impl Iterator<Item = &Site> {
        self.stages.iter().flat_map(|stage| &stage.sites)
    }
}

impl Stage {
    /// Picks a site and a stream. Among equals, a `lane` keeps to the same, whose caches know it.
    pub fn take_least_busy(&self, lane: usize) -> (usize, usize) {
        let count: usize = self.sites.iter().map(|site| site.busy.len()).sum();
        let sites = self.sites.iter().enumerate();
        let all = sites.flat_map(|(index, site)| (0..site.busy.len()).map(move |s| (index, s)));
        let busy = |&(site, stream): &(usize, usize)| &self.sites[site].busy[stream];
        let mut tour = all.cycle().skip(lane % count).take(count);
        let take_idle = |at: &_| busy(at).compare_exchange(0, 1, Relaxed, Relaxed).is_ok();
        tour.clone().find(take_idle).unwrap_or_else(|| {
            let least = tour.by_ref().min_by_key(|at| busy(at).load(Relaxed));
            let least = least.expect("a stage has a site, and a site a stream");
            busy(&least).fetch_add(1, Relaxed);
            least
        })
    }

    /// Refuses a device's answer that the next stage, or the caller, could not rely on.
    pub fn check(&self, outputs: Vec<Tensor<'static>>) -> Result<Vec<Tensor<'static>>> {
        let types = self.outputs.iter().map(|(_, dtype)| *dtype);
        let fits = |(tensor, dtype): (&Tensor, Option<DType>)| {
            dtype.is_none_or(|dtype| dtype == tensor.dtype())
        };
        if outputs.len() == self.outputs.len() && outputs.iter().zip(types.clone()).all(fits) {
            return Ok(outputs);
        }
        let name = |dtype: Option<DType>| dtype.map_or("any".into(), |it| it.to_string());
        let expected = types.map(name).collect::<Vec<_>>().join(", ");
        Err(Error::new(format!(
            "it answered {outputs:?}, where the model has outputs of [{expected}]"
        )))
    }
}

impl Site {
    pub(super) fn give_back(&self, stream: usize) {
        self.busy[stream].fetch_sub(1, Relaxed);
    }
}

#[derive(Default)]
struct Slots {
    by_value: HashMap<ValueId, usize>,
    readers: Vec<usize>,
}

impl Slots {
    fn of(&mut self, id: &ValueId) -> usize {
        *self.by_value.entry(*id).or_insert_with(|| {
            self.readers.push(0);
            self.readers.len() - 1
        })
    }

    fn read(&mut self, id: &ValueId) -> usize {
        let slot = self.of(id);
        self.readers[slot] += 1;
        slot
    }
}
