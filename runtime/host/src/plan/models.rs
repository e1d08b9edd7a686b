//! Reads each model's graph and splits it over its devices.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use coreloom_abi::{DType, Error, Priority, Result};
use coreloom_graph::partition::{self, Candidate, Partition};
use coreloom_graph::{Graph, Value};

use super::devices::Wanted;
use super::{AutoPlan, Device, Graphs, ModelPlan, PartitionPlan, Source, source};
use crate::config::{Config, ConfigError, Hint, ModelConfig, RunOn};
use crate::plugins::Opened;
use crate::workload;

/// All that a split depends on: the graph's address, the devices, `assign`, and whether replicas are wanted.
type SplitKey = (usize, Vec<String>, BTreeMap<String, String>, bool);

#[derive(Default)]
pub(super) struct Loader {
    graphs: BTreeMap<Source, Arc<Graph>>,
    splits: BTreeMap<SplitKey, Arc<[PartitionPlan]>>,
    /// What the models so far take of each device's `memory`, and which they are.
    taken: BTreeMap<String, (u64, Vec<String>)>,
    /// The most urgent model on each engine.
    pub holders: BTreeMap<String, (Priority, String)>,
}

/// A model that is being planned.
pub(super) struct Subject<'a> {
    pub name: &'a str,
    pub config: &'a ModelConfig,
    pub graph: Arc<Graph>,
}

/// Plans each model, given with its devices and its splitter. The highest priority has the first
/// pick of the devices and of their memory.
pub fn load_all(
    config: &Config,
    mut models: Vec<(Wanted, String, Opened)>,
    known: &Graphs,
) -> Result<BTreeMap<String, ModelPlan>, ConfigError> {
    models.sort_by_key(|(_, name, _)| Reverse(config.models[name].priority));
    let by_file = |((_, overridable), (file, graph)): (Source, _)| ((file, overridable), graph);
    let mut loader = Loader {
        graphs: known.clone().into_iter().map(by_file).collect(),
        ..Loader::default()
    };
    let mut plans = BTreeMap::new();
    let mut fields = Vec::new();
    for (wanted, name, splitter) in &models {
        let model = &config.models[name];
        let fail = |field: &str, error: Error| {
            config.error_at(&["models", name, field], format!("model {name:?}: {error}"))
        };
        let (file, graph) = match known.get(&source(model)) {
            Some(known) => known.clone(),
            None => loader.graph(model).map_err(|error| fail("path", error))?,
        };
        let input_shapes = input_shapes(&graph, model).map_err(|error| fail("shapes", error))?;
        if let Some(mixing) = model.batch.and_then(|_| graph.row_mixing()) {
            let error = Error::new(format!("it cannot be batched: {mixing}"));
            return Err(fail("batch", error));
        }
        let subject = Subject {
            name,
            config: model,
            graph,
        };
        let assigned = loader.assign(&subject, wanted);
        let (partitions, auto) = assigned.map_err(|error| fail("path", error))?;
        let plan = ModelPlan {
            config: model.clone(),
            partitions,
            auto,
            file,
            graph: subject.graph.clone(),
            splitter: splitter.clone(),
            input_shapes,
        };
        (plan.splits_in_use()).for_each(|split| loader.hold(&subject, split));
        plans.insert(name.clone(), plan);
        if let Wanted::Auto(field) = wanted {
            fields.push((subject, field));
        }
    }
    for (subject, field) in fields {
        if let Some(auto) = plans.get_mut(subject.name).and_then(|it| it.auto.as_mut()) {
            loader.add_reserves(auto, &subject, field);
        }
    }
    Ok(plans)
}

impl Loader {
    fn assign(
        &mut self,
        subject: &Subject,
        wanted: &Wanted,
    ) -> Result<(Arc<[PartitionPlan]>, Option<AutoPlan>)> {
        match wanted {
            Wanted::Partition(devices) => {
                let partitions = self.split(subject, devices, false)?;
                Ok((partitions.expect("any of the devices will do"), None))
            }
            Wanted::Auto(field) => {
                let auto = self.choose(subject, field)?;
                Ok((auto.routes[0].partitions.clone(), Some(auto)))
            }
        }
    }

    fn graph(&mut self, model: &ModelConfig) -> Result<(PathBuf, Arc<Graph>)> {
        let path = match model.hub_name() {
            Some(name) => coreloom_hub::fetch_model(name).map_err(Error::new)?,
            None => model.path.clone(),
        };
        let unreadable = |error| Error::new(error).context(path.display());
        let file = match model.in_memory() {
            Some(_) => path.clone(),
            None => path.canonicalize().map_err(unreadable)?,
        };
        let key = (file.clone(), model.overridable.clone());
        if !self.graphs.contains_key(&key) {
            let graph = match model.in_memory().cloned() {
                Some(it) => Graph::from_bytes_with(it.bytes, it.resolver, &model.overridable),
                // By the path as given: external data lies beside a link, not beside its target.
                None => Graph::load_with(&path, &model.overridable),
            };
            self.graphs.insert(key.clone(), Arc::new(graph?));
        }
        Ok((file, self.graphs[&key].clone()))
    }

    /// `None`, with no memory booked, if it `must_use_first` device and that gets no node.
    pub fn split(
        &mut self,
        subject: &Subject,
        devices: &[Arc<Device>],
        must_use_first: bool,
    ) -> Result<Option<Arc<[PartitionPlan]>>> {
        let (name, model, graph) = (subject.name, subject.config, &*subject.graph);
        let will_do = |piece: &Partition| !must_use_first || piece.device == 0;
        let names = devices.iter().map(|device| device.name.clone()).collect();
        let is_auto = matches!(model.run_on, Some(RunOn::Auto(_)));
        let replicate = model.hint == Hint::Throughput && !is_auto && has_twins(devices);
        let address = Arc::as_ptr(&subject.graph).addr();
        let key = (address, names, model.assign.clone(), replicate);
        if let Some(shared) = self.splits.get(&key) {
            let mut pieces = shared.iter().map(|part| &part.piece);
            return Ok(pieces.any(will_do).then(|| shared.clone()));
        }
        let (mut candidates, mut is_settled) = (Vec::new(), false);
        for device in devices {
            // One that the config names must work, even if it is not needed.
            let is_named = (model.run_on.iter()).any(|it| it.devices().contains(&device.name));
            let candidate = self.candidate(device, graph, is_settled && !is_named)?;
            // Asking a device means parsing the graph once more, which slows every load.
            is_settled |= !device.is_engine()
                && !replicate
                && model.assign.is_empty()
                && takes_all(&candidate);
            candidates.push(candidate);
        }
        let estimate = |position: usize, piece: &Graph| {
            let device = &devices[position];
            device
                .instance
                .estimate(piece.to_model())
                .map_err(blame(device))
        };
        let pieces = partition::partition(&partition::Request {
            graph,
            devices: &candidates,
            assign: &model.assign,
            replicate,
            estimate: &estimate,
        });
        let pieces = pieces.map_err(|error| self.name_occupants(error, devices))?;
        if !pieces.iter().any(will_do) {
            return Ok(None);
        }
        let partitions = pieces
            .into_iter()
            .map(|piece| self.settle(name, piece, devices));
        let partitions: Arc<[PartitionPlan]> = partitions.collect();
        self.splits.insert(key, partitions.clone());
        Ok(Some(partitions))
    }

    /// What `device` says of `graph`, with the memory that earlier models left it.
    pub fn candidate(
        &self,
        device: &Device,
        graph: &Graph,
        is_needless: bool,
    ) -> Result<Candidate> {
        let (verdict, refusals) = match is_needless {
            true => (Err("an earlier device takes it".into()), Ok(Vec::new())),
            false => {
                device.scout.look().map_err(blame(device))?;
                (Ok(()), device.instance.query(graph.to_model()))
            }
        };
        let mut verdicts = vec![verdict; graph.nodes.len()];
        for refusal in refusals.map_err(blame(device))? {
            let stray = || {
                Error::new(format!(
                    "it refused node {}, which there is not",
                    refusal.node
                ))
            };
            *verdicts
                .get_mut(refusal.node)
                .ok_or_else(stray)
                .map_err(blame(device))? = Err(refusal.reason);
        }
        let config = &device.config;
        let mut candidate = Candidate::new(&device.name, config.driver.name(), verdicts);
        candidate.supported_ops = config.supported_ops.clone();
        candidate.unsupported_ops = config.unsupported_ops.clone();
        candidate.link = device.instance.link();
        let taken = self.taken.get(&device.name).map_or(0, |(bytes, _)| *bytes);
        candidate.memory_bytes = config.memory.map(|size| size.0.saturating_sub(taken));
        Ok(candidate)
    }

    /// Books the memory of `piece` on its device and on those of its replicas.
    fn settle(&mut self, model: &str, mut piece: Partition, all: &[Arc<Device>]) -> PartitionPlan {
        let replicas = piece.replicas.iter().map(|replica| replica.device);
        let positions = std::iter::once(piece.device).chain(replicas);
        let devices: Vec<_> = positions.map(|position| all[position].clone()).collect();
        for device in devices
            .iter()
            .filter(|device| device.config.memory.is_some())
        {
            let (bytes, models) = self.taken.entry(device.name.clone()).or_default();
            *bytes = bytes.saturating_add(piece.memory_bytes);
            models.push(model.to_owned());
            models.dedup();
        }
        piece.notes.extend(widenings(&piece.graph, &devices[0]));
        PartitionPlan { piece, devices }
    }

    pub fn name_occupants(&self, mut error: Error, devices: &[Arc<Device>]) -> Error {
        for Device { name, .. } in devices.iter().map(Arc::as_ref) {
            if let Some((bytes, models)) = self.taken.get(name) {
                let size = crate::config::ByteSize(*bytes);
                error.message +=
                    &format!("\n{size} of the memory of {name} is taken by {models:?}");
            }
        }
        error
    }
}

/// Says which of the types in `graph` are not those that `device` computes in.
fn widenings(graph: &Graph, device: &Device) -> Vec<String> {
    let is_widened = |half: &DType| {
        device.datasheet.widens_halves && graph.values.iter().any(|it| it.dtype() == Some(*half))
    };
    let widened = [DType::F16, DType::BF16].into_iter().filter(is_widened);
    widened
        .map(|half| format!("{half} is computed in float32"))
        .collect()
}

/// Whether some device could take a replica from another.
fn has_twins(devices: &[Arc<Device>]) -> bool {
    let mut drivers: Vec<&str> = devices.iter().map(|d| d.config.driver.name()).collect();
    drivers.sort_unstable();
    drivers.windows(2).any(|pair| pair[0] == pair[1])
}

/// Names the device and its plugin in an error of theirs.
pub fn blame(device: &Device) -> impl Fn(Error) -> Error {
    let driver = device.config.driver.name();
    move |error| error.context(format!("the device {:?} ({driver})", device.name))
}

/// A wrong shape in the config is an error. An input of unknown rank is not: the model runs.
fn input_shapes(graph: &Graph, model: &ModelConfig) -> Result<Option<Vec<Vec<usize>>>> {
    let inputs = graph.inputs.iter().map(|&id| &graph[id]);
    let is_known = |input: &&Value| input.shape.is_some() || model.shapes.contains_key(&input.name);
    let known: Vec<Value> = inputs.filter(is_known).cloned().collect();
    let shapes = workload::input_shapes(&known, &model.shapes)?;
    Ok((known.len() == graph.inputs.len()).then_some(shapes))
}

fn takes_all(candidate: &Candidate) -> bool {
    let has_rules = !candidate.supported_ops.is_empty() || !candidate.unsupported_ops.is_empty();
    !has_rules
        && candidate.memory_bytes.is_none()
        && candidate.verdicts.iter().all(|verdict| verdict.is_ok())
}
