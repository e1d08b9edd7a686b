//! A thread's time on one job: claiming blocks, opening the next step, and ending the job.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Instant;

use coreloom_abi::{CpuId, Result};

use crate::board::Step;
use crate::caller::{self, Signal};
use crate::dispatch::Shared;
use crate::job::{Running, Slot};
use crate::policy::{JobId, Nanos, Patience, SPIN_IDLE, SPIN_IN_JOB, Split};
use crate::stretch::{Blocks, Stretch};
use crate::sync::{AtomicU64, Spin, fence, thread};
use crate::{Outcome, Worker, os};

/// How often a tenant that gives way offers its CPU to the threads of more urgent callers.
const GIVE_WAY_EVERY: Nanos = 150_000;

/// How long the caller of a loop holds its report back, in order to make the last one.
const HOLD_BACK: Nanos = 20_000;

/// What ends a thread's work before its mailbox does.
#[derive(Clone, Copy)]
pub(crate) enum Until<'a> {
    Told,
    /// A worker that waits inside a block goes back to it.
    Signalled(&'a Signal, Option<Instant>),
    /// The kernel has moved a caller off the CPU whose worker it replaces.
    MovedFrom(CpuId),
}

impl Until<'_> {
    fn has_come(self) -> bool {
        match self {
            Self::Told => false,
            Self::Signalled(signal, deadline) => signal.is_set_or_past(deadline),
            Self::MovedFrom(cpu) => os::current_cpu() != Some(cpu),
        }
    }
}

/// A worker's thread: does what its mailbox says, and sleeps when that is nothing.
pub(crate) fn serve(shared: &Shared, worker: &Worker, until: Until<'_>) {
    let (mailbox, mut patience) = (&*worker.mailbox, Patience::default());
    while !until.has_come() {
        let (turn, work) = mailbox.read();
        worker.seen.store(turn, Relaxed);
        if let Some((slot, rank)) = work {
            let mut shift = Shift::new(shared, worker, slot, (&mailbox.turn, turn), rank, until);
            patience.work(shift.billed_at);
            shift.work();
            continue;
        }
        if shared.closing.load(Relaxed) {
            return;
        }
        let mut spin = Spin::new(patience.idle(shared.clock.now()));
        while mailbox.turn.load(Relaxed) == turn && !until.has_come() {
            // A guest needs this CPU, and will tell us if there is work when it goes.
            if mailbox.guest.load(Relaxed) != 0 || !spin.pause(shared.clock) {
                let deadline = match until {
                    Until::Signalled(_, deadline) => deadline,
                    _ => None,
                };
                worker.sleep(turn, deadline);
                shared.alarms.ring(&shared.workers);
                break;
            }
        }
    }
}

pub(crate) struct Shift<'a> {
    shared: &'a Shared,
    worker: &'a Worker,
    slot: &'a Slot,
    /// The shift lasts while this word has this value.
    permit: (&'a AtomicU64, u64),
    rank: usize,
    until: Until<'a>,
    billed_at: Nanos,
    gave_way_at: Nanos,
    /// Whether the job is one that gives way. Known from the first claim on.
    gives_way: bool,
}

impl<'a> Shift<'a> {
    pub fn new(
        shared: &'a Shared,
        worker: &'a Worker,
        slot: &'a Slot,
        permit: (&'a AtomicU64, u64),
        rank: usize,
        until: Until<'a>,
    ) -> Self {
        let now = shared.clock.now();
        Self {
            shared,
            worker,
            slot,
            permit,
            rank,
            until,
            billed_at: now,
            gave_way_at: now,
            gives_way: false,
        }
    }

    fn is_over(&self) -> bool {
        self.permit.0.load(Acquire) != self.permit.1 || self.until.has_come()
    }

    /// Takes part in one step after another.
    pub fn work(&mut self) {
        let board = &self.slot.board;
        let (mut swept, mut spin) = (None, Spin::new(SPIN_IN_JOB));
        while !self.is_over() {
            let sequence = board.sequence();
            let is_new = swept != Some(sequence);
            let is_abandoned =
                |spin: &Spin| spin.has_lasted(SPIN_IDLE) && self.slot.lease.is_paused();
            if !is_new && spin.pause(self.shared.clock) && !is_abandoned(&spin) {
                continue;
            }
            let has_run = match board.read(sequence, self.worker.tier) {
                // Before it rests, a worker takes whatever it had left to others.
                Some(step) if !is_new => self.sweep(&step, sequence, 0),
                Some(step) if self.rank < step.cut.shards => self.sweep(&step, sequence, self.rank),
                _ => false,
            };
            if !is_new && !has_run {
                self.rest(sequence);
            }
            (swept, spin) = (Some(sequence), Spin::new(SPIN_IN_JOB));
        }
    }

    /// Runs the caller's share of its own loop, and reports that last if it can. Whoever does
    /// ends the job under the lock, and all that this touches is in the caller's cache.
    /// True if the loop is done and `job` is paused instead.
    pub fn lead(&mut self, job: JobId) -> bool {
        let board = &self.slot.board;
        let sequence = board.sequence();
        let Some(step) = board.read(sequence, self.worker.tier) else {
            return false;
        };
        let Some(own) = self.drain(&step, 0, 0) else {
            return false;
        };
        self.sweep(&step, sequence, 0);
        let mut spin = Spin::new(HOLD_BACK);
        self.bill(0);
        while board.awaits_others(&step.cut, own)
            && !self.is_over()
            && spin.pause(self.shared.clock)
        {}
        if board.report(&step.cut, 0, own) {
            if !self.slot.stopped.load(Relaxed) && self.slot.lease.pause(job) {
                return true;
            }
            self.advance();
        }
        false
    }

    /// Runs blocks from each shard in turn. True if there were any.
    fn sweep(&mut self, step: &Step, sequence: u64, rank: usize) -> bool {
        let mut has_run = false;
        for shard in step.cut.tour(rank) {
            while let Some(grains) = self.drain(step, shard, rank) {
                has_run = true;
                let now = self.bill(shard);
                if self.slot.board.report(&step.cut, shard, grains) {
                    self.advance();
                    return true;
                }
                self.pause(now);
            }
            if self.slot.board.sequence() != sequence {
                break;
            }
        }
        has_run
    }

    /// Runs blocks of a shard until none is left or a pause is due, and counts their grains.
    fn drain(&mut self, step: &Step, shard: usize, rank: usize) -> Option<u64> {
        let (mut step, mut count, mut stretch) = (*step, 0, Stretch::default());
        // Checked after reading the step, which therefore belongs to the job that we were given.
        while !self.is_over() {
            let is_stopped = self.slot.stopped.load(Relaxed);
            if is_stopped {
                (step.pace.least, step.pace.most) = (u32::MAX, u32::MAX);
            }
            let Some(mut grains) = self.slot.board.claim(&step, shard, rank, stretch.extra) else {
                break;
            };
            if !is_stopped {
                grains.end = self.run_claim(&step, shard, grains.clone());
            }
            count += grains.end - grains.start;
            if self.is_pause_due() {
                break;
            }
            stretch.follow(&step, shard, grains, || self.shared.clock.now());
        }
        (count > 0).then_some(count)
    }

    /// Runs the blocks of a claim, and returns the end of those that it has not given back.
    fn run_claim(&mut self, step: &Step, shard: usize, mut grains: Range<u64>) -> u64 {
        let (slot, worker, grain) = (self.slot, self.worker, step.cut.grain);
        loop {
            let units = step.cut.units(grains.clone());
            let blocks = Blocks {
                units: units.clone(),
                len: grain.saturating_mul(step.pace.most.into()) as usize,
                permit: self.permit,
                stopped: &slot.stopped,
            };
            // SAFETY: the claim keeps the step open, so nobody is its opener. And the board gives
            // out each unit of a step once.
            let reached = slot.running.with(|running| unsafe {
                let running = (*running).as_ref().filter(|it| it.has_begun)?;
                self.run(running, || running.job.run_blocks(blocks, worker))
            });
            match reached {
                Some(unit) if unit < units.end && !slot.stopped.load(Relaxed) => {
                    grains.start = unit as u64 / grain;
                }
                _ => return grains.end,
            }
            if slot.board.give_back(step, shard, grains.clone()) {
                return grains.start;
            }
        }
    }

    fn run<T>(&mut self, running: &Running, blocks: impl FnOnce() -> Result<T>) -> Option<T> {
        self.gives_way = running.tenant.observe();
        caller::at_depth(running.terms.kind, || self.slot.attempt(blocks))
    }

    fn bill(&mut self, shard: usize) -> Nanos {
        let now = self.shared.clock.now();
        let since = std::mem::replace(&mut self.billed_at, now);
        self.slot.board.bill(shard, now - since);
        self.worker.busy.fetch_add(now - since, Relaxed);
        now
    }

    /// The clock is read between blocks only while somebody else may need the CPU.
    fn is_pause_due(&self) -> bool {
        let is_contended = self.shared.next_tick.load(Relaxed) != Nanos::MAX;
        (is_contended || self.gives_way)
            && self.shared.clock.now() - self.gave_way_at >= GIVE_WAY_EVERY
    }

    /// Lets the policy and other threads have their say. We hold no claim now.
    fn pause(&mut self, now: Nanos) {
        if now - self.gave_way_at >= GIVE_WAY_EVERY {
            self.shared.tick(now);
            self.gave_way_at = now;
            if self.gives_way {
                thread::yield_now();
                self.gave_way_at = self.shared.clock.now();
                self.billed_at = self.gave_way_at;
            }
        }
    }

    /// Opens the job's next step, or ends the job. Only the opener calls this.
    pub fn advance(&mut self) {
        let slot = self.slot;
        // SAFETY: no step is open, so nobody holds a claim, and there is only one opener.
        let next = slot
            .running
            .with_mut(|running| match unsafe { &mut *running } {
                Some(running) => self.run_serial_steps(running).map(|s| (s, running.id)),
                None => unreachable!("a slot with an opener has a job"),
            });
        let now = self.bill(0);
        let (split, job) = match next {
            Ok(next) => next,
            Err(outcome) => return self.end(outcome, now),
        };
        let widen_if_needed = || {
            if slot.want.load(Relaxed) < split.width() {
                let mut dispatch = self.shared.lock_at(now);
                dispatch.policy.widen(job, split.width(), now);
                dispatch.mirror(job);
            }
        };
        widen_if_needed();
        slot.open(&split);
        // Pairs with the fence in `rest`: it sees this step, or we see that it has gone.
        fence(SeqCst);
        widen_if_needed();
        self.pause(now);
    }

    /// Runs steps of one block without publishing them, up to the first that others should see.
    fn run_serial_steps(&mut self, running: &mut Running) -> Result<Split, Outcome> {
        running.has_begun = true;
        while !self.slot.stopped.load(Relaxed) {
            let next = || match running.job.next()? {
                Some(work) => running.tenant.split(running.terms.stream, &work).map(Some),
                None => Ok(None),
            };
            match self.slot.attempt(next) {
                Some(Some(split)) if split.units == 0 => {}
                Some(Some(split)) => {
                    running.widest = running.widest.max(split.width());
                    let is_slower = || self.worker.tier > self.slot.lead_tier.load(Relaxed);
                    let is_ours = split.is_one_block(self.worker.tier) && !is_slower();
                    if !is_ours || self.is_over() || self.is_pause_due() {
                        return Ok(split);
                    }
                    let worker = self.worker;
                    // SAFETY: the step is not published, so nobody else runs any of it.
                    let whole = || unsafe { running.job.run(0..split.units, worker) };
                    self.run(running, whole);
                    if !split.is_brief {
                        self.bill(0);
                    }
                }
                Some(None) => return Err(Outcome::Done),
                None => {}
            }
        }
        Err(self.slot.take_fault())
    }

    fn end(&mut self, outcome: Outcome, now: Nanos) {
        // SAFETY: we are still the opener.
        let running = unsafe { self.slot.take_running() };
        running.tenant.remember_width(running.widest);
        self.shared.lock_at(now).finish(running.id);
        // The hook has reported the panic, and there is nobody left to hand it to.
        _ = catch_unwind(AssertUnwindSafe(|| running.job.finish(outcome)));
    }

    /// Leaves the crew, unless a step has been opened since `sequence`, all of which is claimed.
    #[cold]
    fn rest(&self, sequence: u64) {
        let (mut dispatch, cpu) = (self.shared.lock(), self.worker.cpu());
        let assignment = dispatch.policy.assignment(cpu);
        let Some(job) = assignment.filter(|_| !self.is_over()).map(|a| a.job) else {
            return;
        };
        let remaining = dispatch.policy.crew(job).len() - 1;
        self.slot.want.store(remaining, Relaxed);
        fence(SeqCst);
        if self.slot.board.sequence() == sequence {
            let now = dispatch.now;
            dispatch.policy.rest(cpu, now);
        }
        dispatch.mirror(job);
    }
}
