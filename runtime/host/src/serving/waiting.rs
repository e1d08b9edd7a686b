//! A request that has passed its checks, and how it gets its share of a flight's outputs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use coreloom_abi::Tensor;
use coreloom_pool::Pool;

use super::answer::Call;
use super::{Options, Outputs, Timing};
use crate::execution::Deployment;
use crate::queue::{Entry, Rows};
use crate::{Error, Result};

pub struct Waiting {
    /// `None` once it has been answered, by a cancellation while it runs.
    pub call: Option<Arc<Call>>,
    pub deployment: Arc<Deployment>,
    pub inputs: Vec<Tensor<'static>>,
    pub submitted: Instant,
    /// The positions of the outputs that it wants, unless that is all.
    wanted: Option<Vec<usize>>,
    /// What is odd about its inputs, in case it fails.
    oddity: Option<String>,
}

impl Waiting {
    /// Its entry for the queue, and where its answer will be left.
    pub fn entry(
        pool: &Pool,
        deployment: Arc<Deployment>,
        inputs: Vec<Tensor<'static>>,
        options: &Options,
    ) -> Result<(Entry<Self>, Arc<Call>)> {
        let (config, signature) = (&deployment.config, &deployment.signature);
        let wanted = options
            .outputs
            .as_ref()
            .map(|names| signature.select(names));
        let now = Instant::now();
        let submitted = options.submitted_at.map_or(now, |at| at.min(now));
        let deadline = options.deadline.or(config.deadline);
        let deadline = deadline.and_then(|after| submitted.checked_add(after));
        let call = Arc::new(Call::default());
        let entry = Entry {
            priority: options.priority.unwrap_or(config.priority),
            submitted: pool.time_of(submitted),
            deadline: deadline.map(|at| pool.time_of(at)),
            rows: config.batch.and_then(|_| rows(&deployment, &inputs)),
            item: Self {
                call: Some(call.clone()),
                wanted: wanted.transpose()?,
                oddity: signature.disagreement(&inputs),
                deployment,
                inputs,
                submitted,
            },
        };
        Ok((entry, call))
    }

    /// Its answer, from all the outputs of a flight that ran for `time` on `devices`.
    pub fn outputs(
        &self,
        all: Vec<Tensor<'static>>,
        time: Range<Instant>,
        devices: Vec<Arc<str>>,
    ) -> Outputs {
        Outputs {
            devices,
            signature: self.deployment.signature.clone(),
            tensors: match &self.wanted {
                Some(wanted) => wanted.iter().map(|&at| (at, all[at].clone())).collect(),
                None => all.into_iter().enumerate().collect(),
            },
            timing: Timing {
                submitted: self.submitted,
                started: time.start,
                finished: time.end,
            },
        }
    }

    pub fn explain(&self, error: Error) -> Error {
        use crate::ErrorKind::{Failed, InvalidInput};
        match (&self.oddity, error.kind()) {
            (Some(oddity), Failed | InvalidInput) => {
                Error::new(InvalidInput, format!("{oddity}; {error}"))
            }
            _ => error,
        }
    }
}

/// What it adds to a batch, if all of its inputs have the same number of rows.
fn rows(deployment: &Arc<Deployment>, inputs: &[Tensor<'_>]) -> Option<Rows> {
    let count = *inputs
        .first()?
        .shape()
        .first()
        .filter(|&&count| count > 0)?;
    let mut kind = DefaultHasher::new();
    Arc::as_ptr(deployment).hash(&mut kind);
    for input in inputs {
        let rest = input.shape().strip_prefix(&[count])?;
        (input.dtype(), rest).hash(&mut kind);
    }
    let kind = kind.finish();
    Some(Rows { count, kind })
}

/// Each request's rows of a batch's outputs, without a copy. `None` if they do not add up.
pub fn unstack(
    outputs: &[Tensor<'static>],
    batch: &[Entry<Waiting>],
) -> Option<Vec<Vec<Tensor<'static>>>> {
    let counts = batch.iter().filter_map(|entry| Some(entry.rows?.count));
    let total: usize = counts.clone().sum();
    let mut end = 0;
    let share = |count| {
        end += count;
        outputs
            .iter()
            .map(|all| all.rows(end - count..end))
            .collect()
    };
    let fits = outputs.iter().all(|all| all.shape().starts_with(&[total]));
    fits.then(|| counts.map(share).collect())
}
