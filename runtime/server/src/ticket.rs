//! A request's right to be with the server: its bytes, its priority and its time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coreloom_abi::{Priority, Tensor};

use crate::budget::{Budget, Charge};
use crate::catalog::Served;
use crate::fault::{Cause, Result};
use crate::wire::Inference;

/// What a request costs besides its body, so that the budget also bounds the number of small ones.
const OVERHEAD_BYTES: usize = 8 << 10;

pub struct Ticket {
    pub arrived: Instant,
    pub charge: Charge,
    /// As far as they are known yet.
    pub priority: Priority,
    pub timeout: Option<Duration>,
}

impl Ticket {
    pub fn new(budget: &Arc<Budget>, priority: Priority) -> Self {
        Self {
            arrived: Instant::now(),
            charge: budget.charge(0),
            priority,
            timeout: None,
        }
    }

    /// Takes on the request's parameters.
    pub fn follow(&mut self, inference: &Inference, served: &Served) {
        self.priority = inference.priority.unwrap_or(served.priority);
        self.timeout = inference.timeout;
    }

    /// Counts `bytes` in place of what it held before.
    pub fn hold(&mut self, bytes: usize) -> Result<()> {
        self.charge.resize(bytes + OVERHEAD_BYTES, self.priority)
    }

    pub fn hold_tensors<'a>(
        &mut self,
        all: impl Iterator<Item = &'a Tensor<'static>>,
    ) -> Result<()> {
        self.hold(all.map(|tensor| tensor.as_bytes().len()).sum())
    }

    /// Drops `work` if the timeout passes first.
    pub async fn in_time<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let Some(limit) = self.timeout else {
            return Ok(work.await);
        };
        let late = |_| Cause::Timeout.because(format!("the request's timeout of {limit:?} passed"));
        let left = limit.saturating_sub(self.arrived.elapsed());
        tokio::time::timeout(left, work).await.map_err(late)
    }
}
