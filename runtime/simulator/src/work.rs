//! What one request of a model does: for each partition, its device's steps or one opaque cost.

use coreloom_abi::{Description, Loop, Result};
use coreloom_graph::partition::rough_flops;
use coreloom_host::placement::{Placement, Stream};
use coreloom_host::plan::{PartitionPlan, Plan};
use coreloom_pool::policy::Team;

use crate::traffic::Shapes;
use crate::workers::{Route, RouteStep, Workers};

/// One partition's part in a request, whatever CPUs it gets.
pub(crate) enum Work {
    Steps(Description),
    Engine { flops: f64 },
}

impl Work {
    /// The operations that it leaves to an engine.
    pub fn engine_flops(&self) -> Option<f64> {
        match self {
            Self::Steps(_) => None,
            Self::Engine { flops } => Some(*flops),
        }
    }
}

pub(crate) fn describe(
    plan: &Plan,
    name: &str,
    partitions: &[PartitionPlan],
    shapes: &Shapes,
) -> Result<Vec<Work>> {
    let sized = plan.models[name].graph.with_input_shapes(shapes)?;
    let work = |(steps, partition): (Option<Description>, &PartitionPlan)| {
        let flops = |&node: &usize| rough_flops(&sized, &sized.nodes[node]);
        let flops = partition.nodes.iter().map(flops).sum::<f64>().max(1.0);
        steps.map_or(Work::Engine { flops }, Work::Steps)
    };
    let described = plan.describe_split(name, partitions, shapes)?.into_iter();
    Ok(described.zip(partitions).map(work).collect())
}

/// Where one partition's steps are to run.
pub(crate) struct Site<'a> {
    pub plan: &'a Plan,
    pub placement: &'a Placement,
    pub name: &'a str,
    pub model: usize,
    pub stream: &'a Stream,
}

impl Site<'_> {
    /// Asks the model's splitter how to run each step here.
    pub fn route(
        &self,
        described: &Description,
        weights: u64,
        workers: &mut Workers,
    ) -> Result<Route> {
        let team = Team::new(&self.placement.machine, self.stream);
        let splitter = &self.plan.models[self.name].splitter;
        let mut step = |(label, work): &(String, Loop)| {
            let split = team.split(work, |work, tiers| splitter.split(work, tiers));
            Ok(RouteStep {
                label: workers.record.label(self.model, label),
                work: *work,
                split: split?,
            })
        };
        let steps = described.steps.iter().filter(|(_, work)| work.units > 0);
        Ok(Route {
            steps: steps.map(&mut step).collect::<Result<_>>()?,
            model: self.model,
            missed: self.missed(described, weights, workers),
        })
    }

    /// For each worker, the share of the steps' bytes that it does not find in its last-level
    /// cache: weights that do not stay there between requests, working memory that does not fit,
    /// and what workers behind another cache wrote.
    fn missed(&self, described: &Description, weights: u64, workers: &Workers) -> Vec<f64> {
        let bytes: f64 = described
            .steps
            .iter()
            .map(|(_, work)| work.bytes as f64)
            .sum();
        let of_weights = (weights as f64 / bytes.max(1.0)).min(1.0);
        let crew: Vec<usize> = self
            .stream
            .cpus
            .iter()
            .map(|&cpu| workers.index(cpu))
            .collect();
        // The others can only come to a request that is moved while it runs.
        let mut missed = vec![1.0; self.placement.machine.cpus.len()];
        for (position, &worker) in crew.iter().enumerate() {
            let is_near = |&&other: &&usize| workers.hardware.shares_cache(worker, other);
            if let Some(&neighbour) = crew[..position].iter().find(is_near) {
                missed[worker] = missed[neighbour];
                continue;
            }
            let cache = workers.hardware.cache_bytes(worker);
            // Going round more than a cache holds evicts each line shortly before its next use.
            let held = |bytes: u64| (2.0 - bytes as f64 / cache.max(1.0)).clamp(0.0, 1.0);
            let near = crew.iter().filter(is_near).count() as f64 / crew.len() as f64;
            let resident = self.weights_near(worker, workers) + described.working_bytes;
            let found = of_weights * held(resident)
                + (1.0 - of_weights) * held(described.working_bytes) * near;
            missed[worker] = 1.0 - found;
        }
        missed
    }

    /// The weights of all the models that run behind the last-level cache of `worker`.
    fn weights_near(&self, worker: usize, workers: &Workers) -> u64 {
        let is_near = |cpu| workers.hardware.shares_cache(worker, workers.index(cpu));
        let mut models: Vec<_> = (self.plan.models.iter())
            .filter(|(name, _)| self.placement.models[*name].team.cpus.iter().any(is_near))
            .map(|(_, model)| &model.partitions)
            .collect();
        // Models of one file and device share their weights.
        models.sort_by_key(|partitions| partitions.as_ptr());
        models.dedup_by_key(|partitions| partitions.as_ptr());
        let partitions = models.into_iter().flat_map(|partitions| partitions.iter());
        partitions.map(|partition| partition.memory_bytes).sum()
    }
}
