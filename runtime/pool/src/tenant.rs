//! A model's or an application's share of the pool, and starting jobs there.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use coreloom_abi::{CpuId, CpuSet, Loop, Priority, Result, Share, Tier};
use crossbeam_utils::CachePadded;

use crate::caller::Launch;
use crate::policy::{JobId, JobKind, QUANTUM, Split, Stream, Team, TenantId, Terms, Usage};
use crate::sync::{MODELLED, park_until, thread, unpoisoned};
use crate::{Job, Limits, Pool, os};

/// Answers how a loop is cut into blocks.
pub type Splitter = dyn Fn(&Loop, &[Tier]) -> Result<Vec<Share>> + Send + Sync;

/// Where and how a tenant's jobs run.
#[derive(Clone)]
#[non_exhaustive]
pub struct Layout {
    pub streams: Vec<Stream>,
    pub splitter: Arc<Splitter>,
    /// The priority of its parallel loops. Other jobs bring their own.
    pub priority: Priority,
    /// A caller that cannot leave these CPUs may compute in the place of its own core's worker.
    pub caller_cpus: CpuSet,
    /// Its workers offer their CPUs to other threads between blocks, so that the kernel does not
    /// keep a more urgent tenant's callers waiting behind them.
    pub gives_way: bool,
    /// The user named its CPUs, so a worker that cannot be pinned is an error and not a warning.
    pub must_pin: bool,
}

impl Layout {
    pub fn new(streams: Vec<Stream>, splitter: Arc<Splitter>) -> Self {
        Self {
            caller_cpus: streams.iter().flat_map(|s| s.cpus.clone()).collect(),
            streams,
            splitter,
            priority: Priority::default(),
            gives_way: false,
            must_pin: false,
        }
    }
}

/// Some of a pool's workers, and an account of their time. Cloning is cheap.
#[derive(Clone)]
pub struct Tenant(Arc<CachePadded<Account>>);

struct Account {
    pool: Pool,
    id: TenantId,
    placed: Mutex<Arc<Placed>>,
    /// Names `placed` in the caches of threads.
    serial: AtomicU64,
    gives_way: AtomicBool,
    last_width: AtomicUsize,
    /// One bit for each CPU on which a block has been seen to run.
    seen: Box<[AtomicU64]>,
}

struct Placed {
    layout: Layout,
    /// One for each stream.
    teams: Vec<Team>,
    limits: Arc<Limits>,
}

/// Whose place a caller may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Welcome {
    Nowhere,
    At(CpuId),
    /// The workers float, so any will do.
    Anywhere,
}

/// What a thread needs to know before it computes for a tenant.
#[derive(Clone, Copy)]
pub(crate) struct Visit {
    pub welcome: Welcome,
    pub priority: Priority,
    pub has_quota: bool,
}

/// Names one job.
#[derive(Clone)]
pub struct Ticket {
    tenant: Tenant,
    job: JobId,
}

/// What [`Tenant::hold`] holds.
pub struct Hold(Ticket);

/// A layout's serial number and a stream.
type Key = (u64, usize);
/// A stream, the CPU that a thread is on, and the epoch.
type Occasion = (Key, Option<CpuId>, u64);
type Entries<K, V> = Vec<Option<(K, V)>>;

const CACHED_SPLITS: usize = 256;

thread_local! {
    /// Each thread has its own, so that opening a step takes no lock.
    static SPLITS: RefCell<Entries<(Key, Loop), Split>> = const { RefCell::new(Vec::new()) };
    /// Reading a thread's mask is a system call, so the verdict stands for a few milliseconds.
    static VISIT: Cell<Option<(Occasion, Visit)>> = const { Cell::new(None) };
}

fn new_serial() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed)
}

impl Tenant {
    pub(crate) fn new(pool: Pool, layout: Layout) -> Self {
        let id = (pool.shared().lock().policy).add_tenant(layout.streams.clone());
        let words = 0..pool.shared().workers.len().div_ceil(64);
        Self(Arc::new(CachePadded::new(Account {
            id,
            serial: AtomicU64::new(new_serial()),
            gives_way: AtomicBool::new(layout.gives_way),
            last_width: AtomicUsize::new(1),
            seen: words.map(|_| AtomicU64::new(0)).collect(),
            placed: Mutex::new(Placed::new(&pool, layout)),
            pool,
        })))
    }

    pub fn pool(&self) -> &Pool {
        &self.0.pool
    }

    pub fn layout(&self) -> Layout {
        self.placed().layout.clone()
    }

    /// Starts a job, and returns at once.
    pub fn submit(&self, job: Box<dyn Job>, terms: Terms) -> Ticket {
        let mut dispatch = self.pool().shared().lock();
        let (job, ..) = self.launch(job, terms).start(&mut dispatch, None, false);
        let tenant = self.clone();
        Ticket { tenant, job }
    }

    /// Starts a job for a thread that will [`Pool::wait`] for it next, and hands `started` the
    /// ticket. If the thread is on one of the tenant's CPUs and cannot leave them, it computes in
    /// that worker's place, and returns when the job ends or the worker is needed elsewhere.
    pub fn submit_and_help(&self, job: Box<dyn Job>, terms: Terms, started: impl FnOnce(Ticket)) {
        let tenant = self.clone();
        let started = |job| started(Ticket { tenant, job });
        (self.launch(job, terms)).start_as_guest(self.pool().shared(), started);
    }

    /// Keeps borrowers and lower priorities off a stream's CPUs until the result is dropped.
    ///
    /// Under a quota it keeps equals off too, and returns only when it has all of the stream's
    /// slots. If that takes a wait, `waits` is handed a ticket. Cancelling that during the wait
    /// ends it, with a result that holds nothing.
    pub fn hold(&self, mut terms: Terms, waits: impl FnOnce(Ticket)) -> Hold {
        terms.kind = JobKind::Hold;
        let mut dispatch = self.pool().shared().lock();
        let now = dispatch.now;
        let job = (dispatch.policy).start(self.id(), terms, usize::MAX, None, now);
        let tenant = self.clone();
        let hold = Hold(Ticket { tenant, job });
        if dispatch.policy.is_waiting(job) {
            dispatch.waiters.push((job, thread::current()));
            drop(dispatch);
            waits(hold.0.clone());
            let shared = self.pool().shared();
            while shared.lock().policy.is_waiting(job) {
                // There may be no busy worker to do the ticking.
                park_until(Some(Instant::now() + Duration::from_nanos(QUANTUM)));
                shared.tick(shared.clock.now());
            }
        }
        hold
    }

    pub fn usage(&self) -> Usage {
        let mut dispatch = self.pool().shared().lock();
        dispatch.collect_bills();
        dispatch.policy.usage(self.id(), dispatch.now)
    }

    /// The CPUs on which its blocks were observed to start.
    pub fn cpus_seen(&self) -> CpuSet {
        let words: Vec<u64> = self.0.seen.iter().map(|word| word.load(Relaxed)).collect();
        let is_seen = |id: &u32| words[*id as usize / 64] >> (id % 64) & 1 == 1;
        let ids = 0..words.len() as u32 * 64;
        ids.filter(is_seen).map(CpuId).collect()
    }

    pub fn forget_cpus_seen(&self) {
        self.0.seen.iter().for_each(|word| word.store(0, Relaxed));
        // A thread that repeats a cheap loop notes its CPU once for each serial number.
        self.0.serial.store(new_serial(), Release);
    }

    /// Notes the CPU that this thread is on, and says whether the tenant gives way.
    pub fn observe(&self) -> bool {
        self.note_cpu(os::current_cpu());
        self.0.gives_way.load(Relaxed)
    }

    pub(crate) fn note_cpu(&self, cpu: Option<CpuId>) {
        if let Some(CpuId(id)) = cpu
            && let Some(word) = self.0.seen.get(id as usize / 64)
            && word.load(Relaxed) >> (id % 64) & 1 == 0
        {
            word.fetch_or(1 << (id % 64), Relaxed);
        }
    }

    pub(crate) fn id(&self) -> TenantId {
        self.0.id
    }

    /// Changes with its layout. No two layouts in the process share one.
    #[inline]
    pub(crate) fn serial(&self) -> u64 {
        self.0.serial.load(Acquire)
    }

    fn launch(&self, job: Box<dyn Job>, terms: Terms) -> Launch<'_> {
        Launch {
            tenant: self,
            job,
            terms,
            first: None,
        }
    }

    /// The next job wakes as many workers as the last one used, while it is still beginning.
    pub(crate) fn last_width(&self) -> usize {
        self.0.last_width.load(Relaxed)
    }

    pub(crate) fn remember_width(&self, width: usize) {
        if self.last_width() != width {
            self.0.last_width.store(width, Relaxed);
        }
    }

    /// Takes on a new layout, and returns its streams for the policy.
    pub(crate) fn adopt(&self, layout: Layout) -> Vec<Stream> {
        let streams = layout.streams.clone();
        self.0.gives_way.store(layout.gives_way, Relaxed);
        let placed = Placed::new(self.pool(), layout);
        *unpoisoned(self.0.placed.lock()) = placed;
        self.0.serial.store(new_serial(), Release);
        streams
    }

    fn placed(&self) -> Arc<Placed> {
        unpoisoned(self.0.placed.lock()).clone()
    }

    /// The splitter's answer for a loop on one of the streams.
    pub(crate) fn split(&self, stream: usize, work: &Loop) -> Result<Split> {
        let key = ((self.serial(), stream), *work);
        let parts = [
            key.0.0,
            stream as u64,
            work.units as u64,
            work.flops,
            work.bytes,
        ];
        let mix = |hash: u64, part: u64| {
            (hash.rotate_left(23) ^ part).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let index = (parts.into_iter().fold(0, mix) >> 32) as usize % CACHED_SPLITS;
        let cached = SPLITS.try_with(|splits| match splits.borrow().get(index) {
            Some(Some((known, split))) if *known == key => Some(*split),
            _ => None,
        });
        if let Ok(Some(split)) = cached {
            return Ok(split);
        }
        let placed = self.placed();
        let team = &placed.teams[stream % placed.teams.len()];
        let split = team.split(work, &*placed.layout.splitter)?;
        _ = SPLITS.try_with(|splits| {
            let mut splits = splits.borrow_mut();
            splits.resize(CACHED_SPLITS, None);
            splits[index] = Some((key, split));
        });
        Ok(split)
    }

    /// How this thread, which is on the CPU `here`, is received on one of the streams.
    #[inline]
    pub(crate) fn visit(&self, stream: usize, here: Option<CpuId>) -> Visit {
        let key = ((self.serial(), stream), here, os::epoch());
        match VISIT.get() {
            Some((known, visit)) if known == key => visit,
            _ => {
                let visit = self.first_visit(stream, here);
                VISIT.set(Some((key, visit)));
                visit
            }
        }
    }

    #[cold]
    fn first_visit(&self, stream: usize, here: Option<CpuId>) -> Visit {
        let placed = self.placed();
        Visit {
            welcome: placed.welcome(self.pool(), stream, here),
            priority: placed.layout.priority,
            has_quota: placed.limits.slots.is_some(),
        }
    }
}

impl Placed {
    fn new(pool: &Pool, layout: Layout) -> Arc<Self> {
        let team = |stream| Team::new(&pool.shared().machine, stream);
        Arc::new(Self {
            teams: layout.streams.iter().map(team).collect(),
            limits: pool.limits(),
            layout,
        })
    }

    fn welcome(&self, pool: &Pool, stream: usize, here: Option<CpuId>) -> Welcome {
        let allowed = &self.layout.caller_cpus;
        let stays_inside = match MODELLED {
            true => !allowed.is_empty(),
            false => os::this_threads_cpus().is_some_and(|mask| mask.is_subset(allowed)),
        };
        if !stays_inside {
            return Welcome::Nowhere;
        }
        let cpus = &self.layout.streams[stream % self.teams.len()].cpus;
        if MODELLED || self.limits.floats(cpus[0]) {
            return Welcome::Anywhere;
        }
        let machine = &pool.shared().machine;
        let kind = |id: CpuId| machine.cpu(id).map(|cpu| (cpu.core, cpu.tier));
        let same_cpu = cpus.iter().find(|&&cpu| Some(cpu) == here);
        let here = here.and_then(kind);
        let same_core = || {
            cpus.iter()
                .find(|&&cpu| here.is_some() && kind(cpu) == here)
        };
        // The guest leads the crew, so it must be as fast as any.
        let is_fastest = here.map(|(_, tier)| tier) == kind(cpus[0]).map(|(_, tier)| tier);
        match same_cpu.or_else(same_core) {
            Some(&cpu) if is_fastest => Welcome::At(cpu),
            _ => Welcome::Nowhere,
        }
    }
}

impl Ticket {
    /// Stops the job's blocks from being claimed. It still finishes, and may have already.
    pub fn cancel(&self) {
        let mut dispatch = self.tenant.pool().shared().lock();
        let now = dispatch.now;
        if dispatch.policy.is_waiting(self.job) {
            dispatch.policy.finish(self.job, now);
        } else if dispatch.policy.is_running(self.job) && !dispatch.policy.is_hold(self.job) {
            dispatch.slot(self.job).stopped.store(true, Relaxed);
            dispatch.policy.hurry(self.job, now);
            dispatch.mirror(self.job);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut dispatch = self.0.tenant.pool().shared().lock();
        let now = dispatch.now;
        dispatch.policy.finish(self.0.job, now);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        if !self.pool.has_forked() {
            self.pool.shared().lock().policy.remove_tenant(self.id);
        }
    }
}
