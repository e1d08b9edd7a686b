//! A model as it was compiled and placed at one time. It never changes: a reload or a move
//! makes a new one, and requests finish on the one that accepted them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use coreloom_abi::{DType, Error, Result, Tensor};
use coreloom_graph::ValueId;
use coreloom_pool::Tenant;

use super::{Blueprint, Compiled, Fleet, Ledger, Meter, Signature};
use crate::config::ModelConfig;
use crate::plan::Device;
use crate::queue;

pub struct Deployment {
    pub config: ModelConfig,
    pub signature: Arc<Signature>,
    /// Under `Auto`, what runs its flights. It has no stages then.
    pub fleet: Option<Arc<Fleet>>,
    lanes: usize,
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
            let streams = allotment.on(&device.name).streams.len();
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
            lanes: queue::lanes(model, allotment, concurrency),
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

    pub fn of_fleet(fleet: Arc<Fleet>) -> Self {
        let blueprint = fleet.blueprint();
        Self {
            config: blueprint.model.config.clone(),
            signature: Arc::new(Signature::new(&blueprint.model.graph)),
            lanes: 0,
            stages: Vec::new(),
            readers: Vec::new(),
            outputs: Vec::new(),
            ledger: blueprint.ledger.clone(),
            meter: blueprint.meter.clone(),
            fleet: Some(fleet),
        }
    }

    /// How many flights of one priority it runs at once, at present.
    pub fn lanes(&self) -> usize {
        let lanes = self.fleet.as_ref().map_or(self.lanes, |it| it.lanes());
        lanes.min(self.config.requests.map_or(usize::MAX, |cap| cap.get()))
    }

    /// The partitions that new requests run on.
    pub fn parts(&self) -> Vec<Arc<Compiled>> {
        match &self.fleet {
            Some(fleet) => fleet.serving().0.iter().flat_map(|it| it.parts()).collect(),
            None => self.sites().map(|site| site.compiled.clone()).collect(),
        }
    }

    /// The devices that it runs on, in order of first use, and in brackets if they only stand in.
    pub fn devices(&self) -> Vec<String> {
        let (routes, stands_in) = self
            .fleet
            .as_ref()
            .map(|it| it.serving())
            .unwrap_or_default();
        let mut names = Vec::new();
        for site in self.sites().chain(routes.iter().flat_map(|it| it.sites())) {
            let name = match stands_in {
                true => format!("({})", site.name),
                false => site.name.to_string(),
            };
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    fn sites(&self) -> impl Iterator<Item = &Site> {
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
