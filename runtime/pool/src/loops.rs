//! The application's own parallel loops, as jobs of one step that borrow from the caller.

use std::cell::Cell;
use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::Mutex;
use std::time::Duration;

use coreloom_abi::{Error, Loop, Result};

use crate::caller::{self, Launch};
use crate::policy::{Nanos, SPIN_IDLE, Split, Team, Terms};
use crate::sync::unpoisoned;
use crate::tenant::{Visit, Welcome};
use crate::{Job, Outcome, Signal, Tenant, Worker, os};

/// About what one unit of a loop costs. Within a factor of two or three is good enough.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    nanos: f64,
    flops: f64,
    bytes: f64,
}

impl Cost {
    /// The time that one unit takes on a fast core.
    pub fn nanos(nanos: f64) -> Self {
        Self {
            nanos,
            ..Self::default()
        }
    }

    /// One unit's vectorised arithmetic operations, and the bytes that it reads and writes.
    pub fn of(flops: f64, bytes: f64) -> Self {
        Self {
            nanos: 0.0,
            flops,
            bytes,
        }
    }
}

impl From<Duration> for Cost {
    fn from(time: Duration) -> Self {
        Self::nanos(time.as_nanos() as f64)
    }
}

type Body<'a> = dyn Fn(Range<usize>) + Sync + 'a;

/// A loop returns when all of its blocks have run. If one panics, those not yet begun are
/// skipped and the panic goes on in the caller. A block may start loops and run models.
impl Tenant {
    /// Calls `body` on blocks that cover `0..units`, sized by the tenant's splitter.
    pub fn parallel_for(
        &self,
        units: usize,
        cost: impl Into<Cost>,
        body: impl Fn(Range<usize>) + Sync,
    ) -> Result<()> {
        self.pool().check_process()?;
        let (cost, (flops_per_ns, _)) = (cost.into(), Team::rates(&self.pool().shared().machine));
        let total = |each: f64| (each * units as f64) as u64;
        // No cost at all is a known one here, where for a device it is an unknown one.
        let flops = total(cost.flops + cost.nanos * flops_per_ns).max(1);
        let split = self.split(0, &Loop::new(units, flops, total(cost.bytes)))?;
        self.run_loop(split, &body)
    }

    /// Calls `body` on [`Tenant::block_count`] blocks of `block` units. The last may be shorter.
    pub fn parallel_for_blocks(
        &self,
        units: usize,
        block: usize,
        body: impl Fn(Range<usize>) + Sync,
    ) -> Result<()> {
        if block == 0 {
            return Err(Error::invalid_input("a block must have at least one unit"));
        }
        self.pool().check_process()?;
        self.run_loop(Split::fixed(units, block), &body)
    }

    /// How many blocks [`Tenant::parallel_for_blocks`] makes. Number `n` starts at `n * block`.
    pub fn block_count(units: usize, block: usize) -> usize {
        units.div_ceil(block.max(1))
    }

    /// Calls `body` with the number and the units of each of `batches` parts of `0..units`, whose
    /// lengths differ by at most one. With fewer units than batches, each unit is one.
    pub fn parallel_for_batches(
        &self,
        units: usize,
        batches: usize,
        body: impl Fn(usize, Range<usize>) + Sync,
    ) -> Result<()> {
        if batches == 0 {
            return Err(Error::invalid_input("a loop needs at least one batch"));
        }
        let start = |batch: usize| batch * (units / batches) + batch.min(units % batches);
        self.parallel_for_blocks(batches.min(units), 1, |block| {
            body(block.start, start(block.start)..start(block.end));
        })
    }

    /// Calls `body` with the number of each chunk of `len` items, and the chunk. The last may be
    /// shorter.
    pub fn for_each_chunk<T: Send>(
        &self,
        items: &mut [T],
        len: usize,
        body: impl Fn(usize, &mut [T]) + Sync,
    ) -> Result<()> {
        let (count, items) = (items.len(), Items(items.as_mut_ptr()));
        // SAFETY: blocks lie within `0..count` and never overlap, and the slice stays borrowed.
        let body = |units: Range<_>| body(units.start / len, unsafe { items.part(units) });
        self.parallel_for_blocks(count, len, body)
    }

    /// Calls `body` with the offset of each part of `items` and the part, sized by the tenant's
    /// splitter from the cost of one item.
    pub fn for_each_part<T: Send>(
        &self,
        items: &mut [T],
        cost: impl Into<Cost>,
        body: impl Fn(usize, &mut [T]) + Sync,
    ) -> Result<()> {
        let (count, items) = (items.len(), Items(items.as_mut_ptr()));
        // SAFETY: as in `for_each_chunk`.
        let body = |units: Range<_>| body(units.start, unsafe { items.part(units) });
        self.parallel_for(count, cost, body)
    }

    fn run_loop(&self, mut split: Split, body: &Body<'_>) -> Result<()> {
        if split.units == 0 {
            return Ok(());
        }
        // One brief loop is not worth waking a worker for, but a run of them is.
        if split.is_brief && !split.is_trivial && split.width > 1 && self.is_in_a_run() {
            split.is_brief = false;
        }
        let visit = self.visit(0, os::current_cpu());
        if self.may_run_inline(&split, visit) {
            self.observe();
            let (block, mut start) = (split.longest_block(0), 0);
            while start < split.units {
                let end = split.units.min(start.saturating_add(block));
                body(std::mem::replace(&mut start, end)..end);
            }
            return Ok(());
        }
        let mut terms = Terms::new(visit.priority, None, 0);
        terms.kind = caller::next_loop();
        let (signal, fault) = (Signal::for_this_thread(), Mutex::new(None));
        let job = Box::new(Borrowed {
            // SAFETY: the wait below ends only when the job has finished, and cannot unwind.
            body: unsafe { std::mem::transmute::<&Body<'_>, &'static Body<'static>>(body) },
            fault: &raw const fault,
            signal: signal.clone(),
        });
        let launch = Launch {
            tenant: self,
            job,
            terms,
            first: Some(split),
        };
        caller::wait(self.pool().shared(), Some(launch), &signal, None);
        let fault = unpoisoned(fault.into_inner());
        fault.map_or(Ok(()), |payload| resume_unwind(payload))
    }

    /// Whether this thread's last brief loop was so recent that a worker would still be awake.
    fn is_in_a_run(&self) -> bool {
        thread_local! {
            static LAST: Cell<Option<Nanos>> = const { Cell::new(None) };
        }
        let now = self.pool().shared().clock.now();
        let last = LAST.replace(Some(now));
        last.is_some_and(|last| now.abs_diff(last) < SPIN_IDLE)
    }

    /// A brief loop need not queue. Nor need a single block, which gains nothing from the workers
    /// and could not be preempted, if nobody else wants this CPU.
    fn may_run_inline(&self, split: &Split, visit: Visit) -> bool {
        let shared = self.pool().shared();
        let is_uncontended =
            || shared.next_tick.load(std::sync::atomic::Ordering::Relaxed) == Nanos::MAX;
        match visit.welcome {
            Welcome::Nowhere => false,
            Welcome::Anywhere => split.is_brief,
            Welcome::At(cpu) => {
                let worker = shared.worker(cpu);
                let is_free = || !visit.has_quota && !worker.mailbox.has_work() && is_uncontended();
                split.is_brief || (split.is_one_block(worker.tier) && is_free())
            }
        }
    }
}

/// Both pointers are to the caller's stack, and the caller waits until the signal is set.
struct Borrowed {
    body: *const Body<'static>,
    fault: *const Mutex<Option<Box<dyn std::any::Any + Send>>>,
    signal: Signal,
}

// SAFETY: what the pointers lead to is `Sync`, and only shared.
unsafe impl Send for Borrowed {}
// SAFETY: as for `Send`.
unsafe impl Sync for Borrowed {}

impl Job for Borrowed {
    fn next(&mut self) -> Result<Option<Loop>> {
        Ok(None)
    }

    fn run(&self, units: Range<usize>, _: &Worker) -> Result<()> {
        // SAFETY: the signal is not set yet.
        unsafe { (*self.body)(units) };
        Ok(())
    }

    fn finish(self: Box<Self>, outcome: Outcome) {
        if let Outcome::Panicked(payload) = outcome {
            // SAFETY: as above.
            *unpoisoned(unsafe { &*self.fault }.lock()) = Some(payload);
        }
        self.signal.set();
    }
}

/// A slice whose parts go to different threads.
struct Items<T>(*mut T);

// SAFETY: each item is reached by one thread only, which is sending it.
unsafe impl<T: Send> Sync for Items<T> {}

impl<T> Items<T> {
    /// # Safety
    /// `range` lies within the slice, and overlaps no other part that is in use.
    unsafe fn part<'a>(&self, range: Range<usize>) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.0.add(range.start), range.len()) }
    }
}
