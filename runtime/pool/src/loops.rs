//! The application's own parallel loops, and which of them are not worth a job.

use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;

use coreloom_abi::{CpuId, Error, Loop, Result};

use crate::policy::{Nanos, SPIN_IDLE, Split, Team, Terms};
use crate::series::{self, Body, Circumstances};
use crate::tenant::{Visit, Welcome};
use crate::{Tenant, caller, os};

/// About what one unit of a loop costs. Within a factor of two or three is good enough.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    // Narrow enough to be passed in registers: copying it would add half to a trivial loop's time.
    nanos: f32,
    flops: f32,
    bytes: f32,
}

impl Cost {
    /// The time that one unit takes on a fast core.
    pub fn nanos(nanos: f64) -> Self {
        Self {
            nanos: nanos as f32,
            ..Self::default()
        }
    }

    /// One unit's vectorised arithmetic operations, and the bytes that it reads and writes.
    pub fn of(flops: f64, bytes: f64) -> Self {
        Self {
            nanos: 0.0,
            flops: flops as f32,
            bytes: bytes as f32,
        }
    }
}

impl From<Duration> for Cost {
    fn from(time: Duration) -> Self {
        Self::nanos(time.as_nanos() as f64)
    }
}

/// A loop that cost next to nothing, and all that let its caller run it.
#[derive(Clone, Copy)]
struct Trivial {
    units: usize,
    cost: Cost,
    layout: u64,
    here: Option<CpuId>,
    process: os::Process,
}

thread_local! {
    /// The last trivial loop that this thread ran itself, as one block. Deciding so anew could
    /// cost more than the loop. The thread's mask is not read again while it stays on its CPU.
    static LAST_TRIVIAL: Cell<Option<Trivial>> = const { Cell::new(None) };
}

/// A loop returns when all of its blocks have run. If one panics, those not yet begun are
/// skipped and the panic goes on in the caller. A block may start loops and run models.
impl Tenant {
    /// Calls `body` on blocks that cover `0..units`, sized by the tenant's splitter.
    #[inline]
    pub fn parallel_for(
        &self,
        units: usize,
        cost: impl Into<Cost>,
        body: impl Fn(Range<usize>) + Sync,
    ) -> Result<()> {
        let (cost, here) = (cost.into(), os::current_cpu());
        let is_repeat = LAST_TRIVIAL.get().is_some_and(|last| {
            let is_same_place = last.layout == self.serial() && last.here == here;
            last.units == units && last.cost == cost && is_same_place && !last.process.has_forked()
        });
        if !is_repeat {
            return self.split_and_run(units, cost, &body);
        }
        body(0..units);
        Ok(())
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
        self.run_blocks(units, block, &body)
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

    fn split_and_run(&self, units: usize, cost: Cost, body: &Body<'_>) -> Result<()> {
        self.pool().check_process()?;
        let (layout, machine) = (self.serial(), &self.pool().shared().machine);
        let [nanos, flops, bytes] = [cost.nanos, cost.flops, cost.bytes].map(f64::from);
        let total = |each: f64| (each * units as f64) as u64;
        // No cost at all is a known one here, where for a device it is an unknown one.
        let flops = total(flops + nanos * Team::rates(machine).0).max(1);
        let split = self.split(0, &Loop::new(units, flops, total(bytes)))?;
        let here = os::current_cpu();
        let ran_inline = self.run_loop(split, here, body);
        if ran_inline && split.is_trivial && units <= split.longest_block(0) {
            let process = os::Process::current();
            LAST_TRIVIAL.set(Some(Trivial {
                units,
                cost,
                layout,
                here,
                process,
            }));
        }
        Ok(())
    }

    fn run_blocks(&self, units: usize, block: usize, body: &Body<'_>) -> Result<()> {
        self.pool().check_process()?;
        self.run_loop(Split::fixed(units, block), os::current_cpu(), body);
        Ok(())
    }

    /// True if the caller ran the loop without a job.
    #[inline(always)]
    fn run_loop(&self, mut split: Split, here: Option<CpuId>, body: &Body<'_>) -> bool {
        if split.units == 0 {
            return false;
        }
        // One brief loop is not worth waking a worker for, but a run of them is.
        if split.is_brief && !split.is_trivial && split.width > 1 && self.is_in_a_run() {
            split.is_brief = false;
        }
        let layout = self.serial();
        let visit = self.visit(0, here);
        if self.may_run_inline(&split, visit) {
            self.note_cpu(here);
            let (block, mut start) = (split.longest_block(0), 0);
            while start < split.units {
                let end = split.units.min(start.saturating_add(block));
                body(std::mem::replace(&mut start, end)..end);
            }
            return true;
        }
        let mut terms = Terms::new(visit.priority, None, 0);
        terms.kind = caller::next_loop();
        let circumstances = Circumstances {
            layout,
            here,
            kind: terms.kind,
            is_welcome: visit.welcome != Welcome::Nowhere,
        };
        series::run(self, terms, circumstances, split, body);
        false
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
    #[inline(always)]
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
