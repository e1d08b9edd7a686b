//! Reads each model's graph and splits it over its devices.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coreloom_abi::{Error, Hint, Result};
use coreloom_graph::partition::{self, Candidate, Partition};
use coreloom_graph::{Graph, Value};

use super::{Device, Graphs, ModelPlan, PartitionPlan};
use crate::config::{Config, ConfigError, ModelConfig};
use crate::plugins::Opened;
use crate::workload;

/// All that a split depends on: the file, the devices, `assign`, and whether replicas are wanted.
type SplitKey = (PathBuf, Vec<String>, BTreeMap<String, String>, bool);

#[derive(Default)]
struct Loader {
    graphs: BTreeMap<PathBuf, Arc<Graph>>,
    splits: BTreeMap<SplitKey, Arc<[PartitionPlan]>>,
    /// What the models so far take of each device's `memory`, and which they are.
    taken: BTreeMap<String, (u64, Vec<String>)>,
}

/// Plans each model, given with its devices and its splitter. The highest priority has the first
/// pick of the devices' memory.
pub fn load_all(
    config: &Config,
    mut models: Vec<(Vec<Arc<Device>>, String, Opened)>,
    known: &Graphs,
) -> Result<BTreeMap<String, ModelPlan>, ConfigError> {
    models.sort_by_key(|(_, name, _)| Reverse(config.models[name].priority));
    let mut loader = Loader {
        graphs: known.values().cloned().collect(),
        ..Loader::default()
    };
    let mut plans = BTreeMap::new();
    for (devices, name, splitter) in models {
        let model = &config.models[&name];
        let fail = |field: &str, error: Error| {
            config.error_at(
                &["models", &name, field],
                format!("model {name:?}: {error}"),
            )
        };
        let (file, graph) = match known.get(&model.path) {
            Some(known) => known.clone(),
            None => loader.graph(model).map_err(|error| fail("path", error))?,
        };
        let input_shapes = input_shapes(&graph, model).map_err(|error| fail("shapes", error))?;
        if let Some(mixing) = model.batch.and_then(|_| graph.row_mixing()) {
            let error = Error::new(format!("it cannot be batched: {mixing}"));
            return Err(fail("batch", error));
        }
        let partitions = loader.split(&name, model, &file, &graph, &devices);
        let plan = ModelPlan {
            config: model.clone(),
            partitions: partitions.map_err(|error| fail("path", error))?,
            file,
            graph,
            splitter,
            input_shapes,
        };
        plans.insert(name, plan);
    }
    Ok(plans)
}

impl Loader {
    fn graph(&mut self, model: &ModelConfig) -> Result<(PathBuf, Arc<Graph>)> {
        let path = match model.hub_name() {
            Some(name) => coreloom_hub::fetch_model(name).map_err(Error::new)?,
            None => model.path.clone(),
        };
        let unreadable = |error| Error::new(error).context(path.display());
        let file = path.canonicalize().map_err(unreadable)?;
        if !self.graphs.contains_key(&file) {
            // By the path as given: external data lies beside a link, not beside its target.
            self.graphs
                .insert(file.clone(), Arc::new(Graph::load(&path)?));
        }
        let graph = self.graphs[&file].clone();
        Ok((file, graph))
    }

    fn split(
        &mut self,
        name: &str,
        model: &ModelConfig,
        file: &Path,
        graph: &Graph,
        devices: &[Arc<Device>],
    ) -> Result<Arc<[PartitionPlan]>> {
        let names = devices.iter().map(|device| device.name.clone()).collect();
        let replicate = model.hint == Hint::Throughput && has_twins(devices);
        let key = (file.to_owned(), names, model.assign.clone(), replicate);
        if let Some(shared) = self.splits.get(&key) {
            return Ok(shared.clone());
        }
        let (mut candidates, mut is_settled) = (Vec::new(), false);
        for device in devices {
            let candidate = self.candidate(device, graph, is_settled)?;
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
        let partitions = pieces
            .into_iter()
            .map(|piece| self.settle(name, piece, devices));
        let partitions: Arc<[PartitionPlan]> = partitions.collect();
        self.splits.insert(key, partitions.clone());
        Ok(partitions)
    }

    /// What `device` says of `graph`, with the memory that earlier models left it.
    fn candidate(&self, device: &Device, graph: &Graph, is_needless: bool) -> Result<Candidate> {
        let (verdict, refusals) = match is_needless {
            true => (Err("an earlier device takes it".into()), Ok(Vec::new())),
            false => (Ok(()), device.instance.query(graph.to_model())),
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
    fn settle(&mut self, model: &str, piece: Partition, all: &[Arc<Device>]) -> PartitionPlan {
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
        PartitionPlan { piece, devices }
    }

    fn name_occupants(&self, mut error: Error, devices: &[Arc<Device>]) -> Error {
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
