//! What the pool runs, and the slot in which it keeps one job while it does.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use coreloom_abi::{Error, Loop, Result};

use crate::board::Board;
use crate::lease::Lease;
use crate::policy::{Cut, JobId, Split, Terms};
use crate::sync::{AtomicBool, AtomicUsize, UnsafeCell, unpoisoned};
use crate::{Blocks, Tenant, Worker};

/// A list of parallel loops. Its methods are called on workers, and must not block.
pub trait Job: Send + Sync {
    /// Gives the next step, or `None` at the end. Called first, and when a step has wholly run.
    fn next(&mut self) -> Result<Option<Loop>>;

    /// Runs some units of the current step.
    ///
    /// # Safety
    /// `units` lies within the current step, and no unit of a step is run twice.
    unsafe fn run(&self, units: Range<usize>, worker: &Worker) -> Result<()>;

    /// Runs the blocks of one claim, and returns the first unit that has not run.
    ///
    /// # Safety
    /// As for [`Job::run`].
    unsafe fn run_blocks(&self, blocks: Blocks<'_>, worker: &Worker) -> Result<usize> {
        // SAFETY: the caller's promise.
        blocks.run(|units| unsafe { self.run(units, worker) })
    }

    /// Called once, when no block runs any more and the workers have been given back.
    fn finish(self: Box<Self>, outcome: Outcome);
}

/// How a job ended.
#[derive(Debug)]
pub enum Outcome {
    Done,
    Cancelled,
    /// The first error of the job or of its splitter.
    Failed(Error),
    Panicked(Box<dyn Any + Send>),
}

/// A job, and what its workers need to know about it.
pub(crate) struct Running {
    pub job: Box<dyn Job>,
    pub tenant: Tenant,
    pub id: JobId,
    pub terms: Terms,
    /// False during the empty step that gets a worker to ask for the first real one.
    pub has_begun: bool,
    /// The most workers that any of its steps has asked for.
    pub widest: usize,
}

/// Where one job after another runs. A slot lives as long as the pool, so a worker that is late
/// can always read it; only a claim on the board lets it touch the job.
pub(crate) struct Slot {
    pub board: Board,
    pub lease: Lease,
    /// Shared by those who hold a claim. Exclusive to the opener, between steps.
    pub running: UnsafeCell<Option<Running>>,
    /// Blocks are skipped from now on.
    pub stopped: AtomicBool,
    /// Copies of the policy's figures, which the opener reads without the lock.
    pub want: AtomicUsize,
    pub crew: AtomicUsize,
    pub lead_tier: AtomicUsize,
    fault: std::sync::Mutex<Option<Outcome>>,
}

// SAFETY: the board orders all access to `running`, as its comment says, and a job is `Sync`.
unsafe impl Sync for Slot {}

impl Slot {
    pub fn new(workers: usize) -> Self {
        Self {
            board: Board::new(workers),
            lease: Lease::default(),
            running: UnsafeCell::default(),
            stopped: AtomicBool::new(false),
            want: AtomicUsize::new(0),
            crew: AtomicUsize::new(0),
            lead_tier: AtomicUsize::new(0),
            fault: std::sync::Mutex::default(),
        }
    }

    /// Calls the job's own code. An error or a panic stops the job.
    pub fn attempt<T>(&self, call: impl FnOnce() -> Result<T>) -> Option<T> {
        let fault = match catch_unwind(AssertUnwindSafe(call)) {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => Outcome::Failed(error),
            Err(payload) => Outcome::Panicked(payload),
        };
        unpoisoned(self.fault.lock()).get_or_insert(fault);
        self.stopped.store(true, Relaxed);
        None
    }

    /// Publishes a step for the present crew. Only the opener calls this.
    pub fn open(&self, split: &Split) {
        let (cut, paces) = Cut::of(split, self.crew.load(Relaxed), self.lead_tier.load(Relaxed));
        self.board.open(cut, paces);
    }

    /// Empties the slot.
    ///
    /// # Safety
    /// The caller must be the opener.
    pub unsafe fn take_running(&self) -> Running {
        // SAFETY: no step is open, so nobody holds a claim.
        let running = self.running.with_mut(|cell| unsafe { (*cell).take() });
        running.expect("a slot with an opener has a job")
    }

    /// Why the job was stopped.
    pub fn take_fault(&self) -> Outcome {
        let fault = unpoisoned(self.fault.lock()).take();
        fault.unwrap_or(Outcome::Cancelled)
    }
}
