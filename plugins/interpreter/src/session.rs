//! A model loaded into rten.

use std::sync::Arc;

use coreloom_abi::{DType, Error, Level, Result, Run, Session, Setting, Tensor, log};
use coreloom_graph::Graph;
use rten::{Model, NodeId, RunError, RunOptions, ThreadPool};

use crate::device::held_bytes;
use crate::{folding, lower, team, tensors};

pub struct Loaded {
    model: Model,
    /// What follows from the weights alone. It is handed to every run, as inputs.
    folded: Vec<(NodeId, rten::Value)>,
    /// Each input's name, and whether it only ever bounds a range.
    inputs: Vec<(String, bool)>,
    output_types: Vec<Option<DType>>,
    team: Arc<ThreadPool>,
    threads: usize,
    weight_bytes: u64,
}

impl Loaded {
    pub fn new(graph: Graph, setting: &Setting) -> Result<Self> {
        if graph.values.iter().any(|it| it.dtype() == Some(DType::F16)) {
            log(Level::Info, "the interpreter computes float16 in float32");
        }
        let bounds = lower::bounds(&graph);
        let input = |id: &coreloom_graph::ValueId| (graph[*id].name.clone(), bounds[id.0]);
        let inputs = graph.inputs.iter().map(input).collect();
        let output_types = graph.outputs.iter().map(|&id| graph[id].dtype()).collect();
        let weight_bytes = held_bytes(&graph);
        let may_fold = folding::is_modest(&graph);
        let lowered = lower::graph(&graph)?.to_model();
        // The pages of each weight can now go as soon as rten has its copy.
        drop(graph);

        let team = team::of(setting);
        let model = team.run(|| lower::load(lowered))?;
        let fold = || model.partial_run(Vec::new(), model.output_ids(), on(&team));
        let folded = may_fold.then(fold).transpose().map_err(explain)?;
        let folded = folded.unwrap_or_default();
        let folded_bytes: u64 = folded.iter().map(|(_, it)| tensors::bytes(it)).sum();
        Ok(Self {
            model,
            folded,
            inputs,
            output_types,
            team,
            threads: setting.threads,
            weight_bytes: weight_bytes + folded_bytes,
        })
    }

    fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor<'static>>> {
        let folded = self.folded.iter().map(|(id, value)| (*id, value.into()));
        let mut values: Vec<_> = folded.collect();
        let ids = self.model.input_ids();
        for ((&id, tensor), (name, is_bound)) in ids.iter().zip(inputs).zip(&self.inputs) {
            let value = tensors::to_rten(tensor, *is_bound);
            values.push((id, value.map_err(|it| it.context(format!("{name:?}")))?));
        }
        let outputs = (self.model).run(values, self.model.output_ids(), on(&self.team));
        let outputs = outputs.map_err(explain)?.into_iter();
        let convert = |(value, &dtype)| tensors::from_rten(value, dtype);
        outputs.zip(&self.output_types).map(convert).collect()
    }
}

impl Session for Loaded {
    fn start(&self, run: Run) {
        let outputs = self.run(run.inputs());
        run.finish(outputs);
    }

    fn concurrency(&self) -> usize {
        self.threads
    }

    fn weight_bytes(&self) -> u64 {
        self.weight_bytes
    }
}

fn on(team: &Arc<ThreadPool>) -> Option<RunOptions> {
    Some(RunOptions::default().with_thread_pool(Some(team.clone())))
}

fn explain(error: RunError) -> Error {
    let failed = error.node_path().last().copied().flatten();
    match failed.and_then(|name| name.strip_suffix(lower::OVERFLOW)) {
        Some(node) => Error::new(format!(
            "an int64 result of the {node} does not fit in the 32 bits that the interpreter \
             computes with"
        )),
        None => Error::new(error),
    }
}
