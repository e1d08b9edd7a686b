//! The policy behind its lock, and the posting of its decisions to the workers' mailboxes.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use coreloom_abi::{CpuId, Machine};
use crossbeam_utils::CachePadded;

use crate::job::{Running, Slot};
use crate::policy::{JobId, Nanos, Policy, QUANTUM, TIERS};
use crate::seat::Alarms;
use crate::sync::{AtomicBool, AtomicU64, Clock, Mutex, MutexGuard};
use crate::sync::{fence, thread, unpoisoned, update};
use crate::{Worker, os};

/// What a pool's handles and threads all see.
pub(crate) struct Shared {
    pub machine: Machine,
    pub clock: Clock,
    /// By CPU number. Only those that some tenant has been given have a thread.
    pub workers: Box<[Worker]>,
    pub alarms: Alarms,
    pub closing: AtomicBool,
    /// When the policy is next due a tick, or never while nobody competes.
    pub next_tick: CachePadded<AtomicU64>,
    state: CachePadded<Mutex<State>>,
}

pub(crate) struct State {
    pub policy: Policy,
    /// By [`JobId::index`]. Never moved or freed before the pool is.
    slots: Vec<std::sync::Arc<Slot>>,
    /// By CPU number.
    posts: Box<[Post]>,
    /// The workers of which the policy waits to hear that they are between blocks.
    leaving: Vec<CpuId>,
    /// The workers that must see their new letter, even if they sleep.
    to_wake: Vec<CpuId>,
    /// The holds that wait for their slots, and the thread that is parked for each.
    pub waiters: Vec<(JobId, thread::Thread)>,
    /// The job that was given a lease when the lock was last held.
    leased: Option<JobId>,
}

/// What a worker was last told.
#[derive(Clone, Copy, Default)]
struct Post {
    job: Option<JobId>,
    turn: u64,
    /// The job whose caller has the seat.
    guest: Option<JobId>,
}

/// The locked state. Dropping it tells the workers of whatever was decided.
pub(crate) struct Dispatch<'a> {
    shared: &'a Shared,
    /// Declared before `retired`, and so dropped before it.
    state: Option<MutexGuard<'a, State>>,
    pub now: Nanos,
    /// A paused job that was ended. It holds its tenant, whose own drop takes the lock.
    retired: Option<Running>,
}

impl Shared {
    pub fn new(machine: Machine) -> Self {
        let named = machine.cpus.last().map_or(1, |cpu| cpu.id.0 as usize + 1);
        let count = match crate::sync::MODELLED {
            true => named,
            false => named.max(os::configured_cpus()),
        };
        let worker = |id| {
            let tier = machine.cpu(id).map_or(0, |cpu| cpu.tier as usize);
            Worker::new(id, tier.min(TIERS - 1))
        };
        let state = State {
            policy: Policy::new(),
            slots: Vec::new(),
            posts: vec![Post::default(); count].into(),
            leaving: Vec::new(),
            to_wake: Vec::new(),
            waiters: Vec::new(),
            leased: None,
        };
        Self {
            clock: Clock::new(),
            workers: (0..count as u32).map(CpuId).map(worker).collect(),
            alarms: Alarms::new(count),
            closing: AtomicBool::new(false),
            next_tick: CachePadded::new(AtomicU64::new(Nanos::MAX)),
            state: CachePadded::new(Mutex::new(state)),
            machine,
        }
    }

    pub fn worker(&self, cpu: CpuId) -> &Worker {
        &self.workers[cpu.0 as usize]
    }

    pub fn lock(&self) -> Dispatch<'_> {
        self.lock_at(self.clock.now())
    }

    /// For a caller that has just read the clock.
    pub fn lock_at(&self, now: Nanos) -> Dispatch<'_> {
        let mut guard = unpoisoned(self.state.lock());
        let state = &mut *guard;
        state.leaving.retain(|&cpu| {
            if self.worker(cpu).seen.load(Relaxed) == state.posts[cpu.0 as usize].turn {
                state.policy.arrive(cpu);
            }
            state.policy.is_leaving(cpu)
        });
        let mut dispatch = Dispatch {
            shared: self,
            state: Some(guard),
            now,
            retired: None,
        };
        dispatch.revoke_lease();
        dispatch
    }

    /// Ticks the policy if that is due, and nobody else has seen so first.
    pub fn tick(&self, now: Nanos) {
        let due = self.next_tick.load(Relaxed);
        let postpone = || (self.next_tick).compare_exchange(due, now + QUANTUM, Relaxed, Relaxed);
        if now >= due && postpone().is_ok() {
            let mut dispatch = self.lock_at(now);
            dispatch.collect_bills();
            dispatch.policy.tick(now);
        }
    }

    /// Tells every thread to end. No job is left.
    pub fn close(&self) {
        let mut dispatch = self.lock();
        self.closing.store(true, Relaxed);
        for worker in &self.workers {
            worker.mailbox.post(None, 0);
            dispatch.to_wake.push(worker.cpu());
        }
    }
}

impl<'a> Dispatch<'a> {
    pub fn slot(&mut self, job: JobId) -> &'a Slot {
        while self.slots.len() <= job.index() {
            let slot = Slot::new(self.shared.workers.len());
            self.slots.push(slot.into());
        }
        // SAFETY: the slot stays where it is for as long as `shared` lives.
        unsafe { &*std::sync::Arc::as_ptr(&self.slots[job.index()]) }
    }

    /// Lets the caller of a loop keep its job, if it has others to help and nobody competes.
    pub fn offer_lease(&mut self, job: JobId) {
        if self.policy.crew(job).len() > 1 && !self.policy.is_contended() {
            self.slot(job).lease.grant(job);
            self.leased = Some(job);
        }
    }

    /// Comes before all else under the lock, so no decision ever meets a paused job.
    fn revoke_lease(&mut self) {
        let Some(job) = self.leased.take() else {
            return;
        };
        let slot = self.slot(job);
        if slot.lease.revoke() {
            // SAFETY: revoking a paused lease makes this thread the opener.
            self.retired = Some(unsafe { slot.take_running() });
            self.finish(job);
            // The crew must have left the slot before another job's step is opened in it.
            self.post_changes();
        }
    }

    /// Bills a job whose last step has run, and gives its workers back.
    pub fn finish(&mut self, job: JobId) {
        let (bill, now) = (self.slot(job).board.take_bill(), self.now);
        self.policy.charge(job, bill, now);
        self.policy.finish(job, now);
    }

    /// Tells the policy of the time that workers have spent on unfinished jobs.
    pub fn collect_bills(&mut self) {
        let (now, state) = (self.now, &mut **self);
        for job in state.policy.jobs().collect::<Vec<_>>() {
            if let Some(slot) = state.slots.get(job.index()) {
                state.policy.charge(job, slot.board.take_bill(), now);
            }
        }
    }

    /// Copies the policy's view of a job to its slot.
    pub fn mirror(&mut self, job: JobId) {
        if self.policy.is_running(job) {
            let (slot, crew) = (self.slot(job), self.policy.crew(job));
            let lead_tier = crew.first().map_or(0, |&cpu| self.shared.worker(cpu).tier);
            update!(slot.want, self.policy.want(job));
            update!(slot.crew, crew.len());
            update!(slot.lead_tier, lead_tier);
        }
    }

    /// Whether a caller could take this worker's place now.
    pub fn is_vacant(&self, cpu: CpuId) -> bool {
        self.policy.is_idle(cpu) && self.posts[cpu.0 as usize].guest.is_none()
    }

    /// Gives the caller of `job` a worker's place, until the worker is given to anything else.
    pub fn seat_guest(&mut self, cpu: CpuId, job: JobId) {
        self.posts[cpu.0 as usize].guest = Some(job);
        let mailbox = &self.shared.worker(cpu).mailbox;
        mailbox.guest.store(job.serial, Release);
    }

    /// Gives a seat back to its thread, if the caller of `job` still has it.
    pub fn unseat_guest(&mut self, cpu: CpuId, job: JobId) {
        if self.posts[cpu.0 as usize].guest == Some(job) {
            self.evict(cpu);
            self.post(cpu);
        }
    }

    fn evict(&mut self, cpu: CpuId) {
        self.posts[cpu.0 as usize].guest = None;
        self.shared.worker(cpu).mailbox.guest.store(0, Release);
    }

    fn post_changes(&mut self) {
        while let Some(cpu) = self.policy.changed() {
            self.post(cpu);
        }
    }

    fn post(&mut self, cpu: CpuId) {
        let assignment = self.policy.assignment(cpu);
        let (job, index) = (assignment.map(|a| a.job), cpu.0 as usize);
        let before = std::mem::replace(&mut self.posts[index].job, job);
        before.into_iter().chain(job).for_each(|j| self.mirror(j));
        match self.posts[index].guest {
            Some(guest) if Some(guest) == job => return,
            Some(_) => self.evict(cpu),
            None => {}
        }
        let work = assignment.filter(|a| !self.policy.is_hold(a.job));
        let (mailbox, is_leaving) = (
            &self.shared.worker(cpu).mailbox,
            self.policy.is_leaving(cpu),
        );
        if work.is_some() || is_leaving {
            self.to_wake.push(cpu);
        } else if !mailbox.has_work() {
            return;
        }
        if is_leaving && !self.leaving.contains(&cpu) {
            self.leaving.push(cpu);
        }
        let slot = work.map(|work| self.slot(work.job));
        self.posts[index].turn = mailbox.post(slot, work.map_or(0, |work| work.rank));
    }
}

impl Drop for Dispatch<'_> {
    fn drop(&mut self) {
        let shared = self.shared;
        self.post_changes();
        let State {
            policy, waiters, ..
        } = &mut **self;
        for (_, thread) in waiters.extract_if(.., |(job, _)| !policy.is_waiting(*job)) {
            thread.unpark();
        }
        let is_ticking = shared.next_tick.load(Relaxed) != Nanos::MAX;
        if is_ticking != self.policy.is_contended() {
            let next = if is_ticking {
                Nanos::MAX
            } else {
                self.now + QUANTUM
            };
            shared.next_tick.store(next, Relaxed);
        }
        if self.to_wake.is_empty() {
            return;
        }
        // Pairs with the fence in `Worker::sleep`.
        fence(SeqCst);
        let mut any_sleeps = false;
        while let Some(cpu) = self.to_wake.pop() {
            if shared.worker(cpu).mailbox.asleep.load(Relaxed) {
                shared.alarms.set(cpu);
                any_sleeps = true;
            }
        }
        self.state = None;
        if any_sleeps {
            shared.alarms.ring(&shared.workers);
        }
    }
}

impl std::ops::Deref for Dispatch<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.state.as_ref().expect("locked until dropped")
    }
}

impl std::ops::DerefMut for Dispatch<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("locked until dropped")
    }
}
