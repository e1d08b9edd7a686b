//! A model on an adapter, and the life of one request.
//!
//! A request is one submission: copy in, every dispatch, copy out. The queue runs submissions in
//! order, so all requests share the model's working memory. Only the buffers that the host maps are
//! a request's own, and so it fills and empties them while the GPU computes for another.

mod cache;
mod job;
mod staging;

use std::sync::{Arc, Mutex};

use coreloom_abi::{Error, Result, Run, Session, Tensor, Upload};
use coreloom_cpu::shared::{BufferId, View};
use coreloom_graph::Graph;
use wgpu::Buffer;

use crate::hardware::{Context, TENSOR, lock};
use crate::plan::{Output, Plan};
use crate::program::Program;
use crate::{query, words};
use cache::Cache;
use job::Job;
use staging::{Source, Staging};

/// One computes while another is copied. More would only stand before an urgent request.
pub const RUNS_AT_ONCE: usize = 2;

/// The most weights that wait in staging memory while loading.
const STAGED_BYTES: usize = 32 << 20;

pub struct Loaded {
    context: Arc<Context>,
    program: Program,
    weights: Vec<Buffer>,
    cache: Mutex<Cache>,
    idle_staging: Mutex<Vec<Staging>>,
}

/// A tensor that a caller has put on the GPU.
pub struct Resident {
    context: Arc<Context>,
    buffer: Buffer,
}

impl Loaded {
    pub fn new(context: Arc<Context>, graph: Graph, memory_bytes: Option<u64>) -> Result<Self> {
        let spare_bytes =
            memory_bytes.map_or(u64::MAX, |it| it.saturating_sub(query::estimate(&graph)));
        let (mut weights, mut staged) = (Vec::new(), 0);
        let upload = |bytes: &[u8]| {
            weights.push(context.filled(bytes, TENSOR)?);
            staged += bytes.len();
            if staged > STAGED_BYTES {
                context.flush()?;
                staged = 0;
            }
            Ok(BufferId(weights.len() - 1))
        };
        let program = context.guard(|| Program::new(graph, spare_bytes, upload))?;
        context.guard(|| context.flush())?;
        Ok(Self {
            context,
            program,
            weights,
            cache: Mutex::default(),
            idle_staging: Mutex::default(),
        })
    }

    /// A new shape is planned and compiled without the lock, so that known ones go on meanwhile.
    fn job(&self, inputs: &[Tensor<'_>]) -> Result<Arc<Job>> {
        let key = self.program.key(inputs)?;
        let cached = lock(&self.cache).plan(&key);
        let plan = match cached {
            Some(plan) => plan,
            None => {
                let plan = self.program.plan(inputs, self.context.limits)?;
                for dispatch in &plan.dispatches {
                    self.context.pipeline(&dispatch.shader.source)?;
                }
                Arc::new(plan)
            }
        };
        lock(&self.cache).job(self, key, plan)
    }

    /// `resident` gives an input's copy on a GPU, if it has one.
    pub fn run<'a>(
        &self,
        inputs: &[Tensor<'_>],
        resident: impl Fn(usize) -> Option<&'a Resident>,
    ) -> Result<Vec<Tensor<'static>>> {
        let context = &self.context;
        let job = self.job(inputs)?;
        let source = |&(position, _): &(usize, View)| {
            let input = &inputs[position];
            match resident(position).filter(|it| Arc::ptr_eq(&it.context, context)) {
                Some(resident) => Ok(Source::Resident(&resident.buffer)),
                None => words::encode(input.dtype(), input.as_bytes()).map(Source::Host),
            }
        };
        let sources = job
            .plan
            .inputs
            .iter()
            .map(source)
            .collect::<Result<Vec<_>>>()?;
        // After a failure its buffers may be mapped or not, so it is dropped.
        let mut staging = lock(&self.idle_staging).pop().unwrap_or_default();
        let results = context.guard(|| staging.run(context, &job, &sources))?;
        lock(&self.idle_staging).push(staging);
        outputs(&job.plan, inputs, results)
    }

    #[cfg(test)]
    pub fn working_bytes(&self) -> u64 {
        lock(&self.cache).working_bytes()
    }
}

fn outputs(
    plan: &Plan,
    inputs: &[Tensor<'_>],
    results: Vec<Tensor<'static>>,
) -> Result<Vec<Tensor<'static>>> {
    let mut results = results.into_iter();
    let mut next = || results.next().expect("each of the plan's results was read");
    if let Some(faults) = &plan.faults
        && let &[fault @ (1..)] = next().as_slice::<i32>()?
    {
        return Err(Error::invalid_input(&faults.messages[fault as usize - 1]));
    }
    let output = |output: &Output| match output {
        Output::Computed(_) => Ok(next()),
        Output::Known(tensor) => Ok(tensor.clone()),
        Output::Input(position) => {
            let input = &inputs[*position];
            Tensor::from_bytes(input.dtype(), input.shape(), input.as_bytes())
        }
    };
    plan.outputs.iter().map(output).collect()
}

impl Session for Loaded {
    fn start(&self, run: Run) {
        let outputs = self.run(run.inputs(), |position| run.uploaded(position));
        run.finish(outputs);
    }

    fn concurrency(&self) -> usize {
        RUNS_AT_ONCE
    }

    fn weight_bytes(&self) -> u64 {
        self.weights.iter().map(Buffer::size).sum()
    }

    fn upload(&self, tensor: &Tensor<'_>) -> Result<Option<Upload>> {
        if !words::TYPES.contains(&tensor.dtype()) {
            return Ok(None);
        }
        let (context, words) = (
            self.context.clone(),
            words::encode(tensor.dtype(), tensor.as_bytes())?,
        );
        let buffer = context.guard(|| context.filled(&words, TENSOR))?;
        context.guard(|| context.flush())?;
        Ok(Some(Arc::new(Resident { context, buffer })))
    }
}
