//! The bytes that requests and answers hold while they are with the server.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use coreloom_abi::Priority;
use coreloom_host::config::ByteSize;

use crate::fault::{Cause, Fault, Result};

/// A request that holds no more than this may use the whole budget.
const SMALL_BYTES: usize = 32 << 10;

pub struct Budget {
    limit: usize,
    used: AtomicUsize,
}

/// Some of a budget, until it is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: ByteSize) -> Arc<Self> {
        let (limit, used) = (limit.0 as usize, AtomicUsize::new(0));
        Arc::new(Self { limit, used })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// For bytes that exist already, so it cannot fail.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, Relaxed);
        let budget = self.clone();
        Charge { budget, bytes }
    }

    fn refusal(&self) -> Fault {
        let limit = ByteSize(self.limit as u64);
        Cause::Overloaded.because(format_args!(
            "other requests hold too much of the server's {limit} of buffers (--max-buffered)"
        ))
    }
}

impl Charge {
    /// Changes it to `bytes`. A request that is alone is never refused. A large one leaves room
    /// for those above its `priority`. It may go somewhat beyond its share, since the body that is
    /// being read may yet name a higher priority.
    pub fn resize(&mut self, bytes: usize, priority: Priority) -> Result<()> {
        let (budget, own) = (&self.budget, self.bytes);
        let ceiling = match priority {
            Priority::Low if bytes > SMALL_BYTES => budget.limit / 4 * 3,
            Priority::Medium if bytes > SMALL_BYTES => budget.limit / 16 * 15,
            _ => budget.limit,
        };
        let resized = |used: usize| {
            let fits = bytes <= own || used == own || used - own + bytes <= ceiling;
            fits.then_some(used - own + bytes)
        };
        let before = budget.used.fetch_update(Relaxed, Relaxed, resized);
        before.map_err(|_| budget.refusal())?;
        self.bytes = bytes;
        Ok(())
    }

    /// Fails if a request of `priority` may not join a queue now. Less urgent ones leave room, so
    /// that a flood of them cannot keep an urgent one from being read.
    pub fn check_share(&self, priority: Priority) -> Result<()> {
        let quarters = match priority {
            Priority::Low => 2,
            Priority::Medium => 3,
            Priority::High => 4,
        };
        match self.budget.used() - self.bytes <= self.budget.limit / 4 * quarters {
            true => Ok(()),
            false => Err(self.budget.refusal()),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}
