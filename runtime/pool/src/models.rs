//! The real pool under loom, which tries interleavings of a few threads up to a bound.
//!
//! There is no spinning here, so a worker that finds nothing rests or sleeps at once. A lost
//! wake-up shows as a deadlock, and a missing ordering as a race on a job's cells.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use coreloom_abi::{CpuId, CpuSet, Loop, Machine, Priority, Result, Share, Tier};
use loom::cell::UnsafeCell;

use crate::board::Board;
use crate::policy::{Cut, Split, Stream, Terms};
use crate::{Job, Layout, Outcome, Pool, Signal, Tenant, Worker};

/// Keeps a run to seconds. `LOOM_MAX_PERMUTATIONS` and `LOOM_MAX_PREEMPTIONS` search further.
const MOST_EXECUTIONS: usize = 30_000;

fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 100_000;
    builder.max_permutations.get_or_insert(MOST_EXECUTIONS);
    builder.checkpoint_interval = 1000;
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    builder.check(move || {
        counter.fetch_add(1, Relaxed);
        model();
    });
    println!("{runs:?} executions");
}

fn tenant(workers: u32, guests: bool) -> Tenant {
    let splitter = |_: &Loop, tiers: &[Tier]| Ok(vec![Share::new(tiers[0].workers, 1)]);
    let stream = Stream::new((0..workers).map(CpuId));
    let mut layout = Layout::new(vec![stream], Arc::new(splitter));
    if !guests {
        layout.caller_cpus = CpuSet::new();
    }
    Pool::new(Machine::flat(workers)).tenant(layout).unwrap()
}

/// Shutting down has a model of its own. Left in, it would use up the others' executions.
fn shut_down_in_one_way(tenant: Tenant) {
    loom::skip_branch();
    drop(tenant);
}

/// Counters that are not atomic, so that loom checks who may see them.
struct Cells(Vec<UnsafeCell<u32>>);

// SAFETY: loom reports any two accesses that are not ordered.
unsafe impl Sync for Cells {}

impl Cells {
    fn new(count: usize) -> Self {
        Self((0..count).map(|_| UnsafeCell::new(0)).collect())
    }

    fn mark(&self, units: Range<usize>) {
        // SAFETY: as for `Sync`.
        (self.0[units].iter()).for_each(|cell| cell.with_mut(|count| unsafe { *count += 1 }));
    }

    fn assert_each_ran_once(&self) {
        // SAFETY: as for `Sync`.
        (self.0.iter()).for_each(|cell| cell.with(|count| assert_eq!(unsafe { *count }, 1)));
    }
}

struct Steps {
    lengths: std::slice::Iter<'static, usize>,
    cells: Cells,
    may_be_cancelled: bool,
    done: Signal,
}

fn steps(lengths: &'static [usize]) -> (Box<Steps>, Signal) {
    let done = Signal::for_this_thread();
    let job = Steps {
        lengths: lengths.iter(),
        cells: Cells::new(0),
        may_be_cancelled: false,
        done: done.clone(),
    };
    (Box::new(job), done)
}

impl Job for Steps {
    fn next(&mut self) -> Result<Option<Loop>> {
        self.cells.assert_each_ran_once();
        let units = self.lengths.next().copied();
        self.cells = Cells::new(units.unwrap_or(0));
        Ok(units.map(|units| Loop::new(units, 0, 0)))
    }

    unsafe fn run(&self, units: Range<usize>, _: &Worker) -> Result<()> {
        self.cells.mark(units);
        Ok(())
    }

    /// A job that ends in any other way never signals, which loom reports as a deadlock.
    fn finish(self: Box<Self>, outcome: Outcome) {
        match outcome {
            Outcome::Done => self.done.set(),
            Outcome::Cancelled if self.may_be_cancelled => self.done.set(),
            _ => {}
        }
    }
}

#[test]
fn sleeping_workers_wake_to_shut_down() {
    check(3, || drop(tenant(2, false)));
}

#[test]
fn a_worker_that_is_going_to_sleep_does_not_miss_a_job() {
    check(3, || {
        let tenant = tenant(1, false);
        for _ in 0..2 {
            let (job, done) = steps(&[1]);
            tenant.submit_and_help(job, Terms::default(), drop);
            tenant.pool().wait(&done, None);
        }
    });
}

#[test]
fn steps_are_handed_over_while_workers_rest_and_return() {
    check(2, || {
        let (job, done) = steps(&[2, 1, 2]);
        let tenant = tenant(2, false);
        tenant.submit_and_help(job, Terms::default(), drop);
        tenant.pool().wait(&done, None);
        shut_down_in_one_way(tenant);
    });
}

#[test]
fn a_late_worker_claims_nothing_of_the_next_job_in_its_slot() {
    check(2, || {
        let tenant = tenant(2, true);
        for units in [3, 2] {
            let cells = Cells::new(units);
            let ran = tenant.parallel_for_blocks(units, 1, |units| cells.mark(units));
            ran.unwrap();
            cells.assert_each_ran_once();
        }
        shut_down_in_one_way(tenant);
    });
}

#[test]
fn a_paused_loop_is_resumed_or_ended_whenever_a_more_urgent_job_comes() {
    check(2, || {
        let tenant = tenant(2, true);
        let other = tenant.clone();
        let rival = loom::thread::spawn(move || {
            let (job, done) = steps(&[1]);
            other.submit(job, Terms::new(Priority::High, None, 0));
            other.pool().wait(&done, None);
        });
        for _ in 0..2 {
            let cells = Cells::new(2);
            (tenant.parallel_for_blocks(2, 1, |units| cells.mark(units))).unwrap();
            cells.assert_each_ran_once();
        }
        rival.join().unwrap();
        shut_down_in_one_way(tenant);
    });
}

#[test]
fn a_guest_hands_its_seat_back_to_a_more_urgent_job() {
    check(2, || {
        let tenant = tenant(1, true);
        let other = tenant.clone();
        let urgent = loom::thread::spawn(move || {
            let (job, done) = steps(&[1]);
            other.submit(job, Terms::new(Priority::High, None, 0));
            other.pool().wait(&done, None);
        });
        let (job, done) = steps(&[2]);
        tenant.submit_and_help(job, Terms::default(), drop);
        tenant.pool().wait(&done, None);
        urgent.join().unwrap();
    });
}

#[test]
fn blocks_are_not_given_back_to_a_shard_that_another_worker_has_left() {
    check(3, || {
        const BLOCKS: usize = 9;
        let (board, cells) = (Arc::new(Board::new(1)), Arc::new(Cells::new(BLOCKS)));
        let (cut, paces) = Cut::of(&Split::fixed(BLOCKS, 1), 1, 0);
        board.open(cut, paces);
        let step = board.read(board.sequence(), 0).unwrap();
        let stretch = board.claim(&step, 0, 0, 15).unwrap();
        assert_eq!(stretch, 0..2);
        let (shared, marks) = (board.clone(), cells.clone());
        let stayer = loom::thread::spawn(move || {
            while let Some(grains) = shared.claim(&step, 0, 0, 0) {
                marks.mark(cut.units(grains));
            }
        });
        cells.mark(0..1);
        if !board.give_back(&step, 0, 1..2) {
            cells.mark(1..2);
        }
        stayer.join().unwrap();
        cells.assert_each_ran_once();
    });
}

#[test]
fn a_cancelled_job_ends() {
    check(2, || {
        let tenant = tenant(2, false);
        let (mut job, done) = steps(&[2]);
        job.may_be_cancelled = true;
        tenant.submit(job, Terms::default()).cancel();
        tenant.pool().wait(&done, None);
        shut_down_in_one_way(tenant);
    });
}

#[test]
fn a_nested_loop_runs_on_the_only_worker() {
    for guests in [false, true] {
        check(3, move || {
            let (tenant, cells) = (tenant(1, guests), Cells::new(2));
            let inner = |_| (tenant.parallel_for_blocks(2, 1, |units| cells.mark(units))).unwrap();
            tenant.parallel_for_blocks(1, 1, inner).unwrap();
            cells.assert_each_ran_once();
        });
    }
}
