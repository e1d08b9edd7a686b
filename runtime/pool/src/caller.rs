//! A thread that starts a job or waits: as a guest in a worker's seat, as a worker inside a
//! block, or asleep.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Instant;

use coreloom_abi::CpuId;

use crate::dispatch::{Dispatch, Shared};
use crate::job::{Running, Slot};
use crate::policy::{JobId, JobKind, SPIN_IDLE, Split, Terms};
use crate::shift::{Shift, Until, serve};
use crate::sync::{AtomicBool, Spin, fence, park_until, thread, update};
use crate::tenant::Welcome;
use crate::{Job, Tenant, os};

/// Tells the thread that made it that its wait is over. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Signal(Arc<(AtomicBool, thread::Thread)>);

impl Signal {
    pub fn for_this_thread() -> Self {
        Self(Arc::new((AtomicBool::new(false), thread::current())))
    }

    pub fn set(&self) {
        self.0.0.store(true, Release);
        self.0.1.unpark();
    }

    pub fn is_set(&self) -> bool {
        self.0.0.load(Acquire)
    }

    pub(crate) fn is_set_or_past(&self, deadline: Option<Instant>) -> bool {
        self.is_set() || deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }
}

/// The seat that a thread has, and in which pool.
#[derive(Clone, Copy)]
enum Role {
    Outsider,
    /// `floor` is the depth of the innermost block in which it waits.
    Worker(*const Shared, CpuId, u32),
    Guest(*const Shared, CpuId, JobId),
}

#[cfg(not(all(test, feature = "loom")))]
thread_local! {
    static ROLE: Cell<Role> = const { Cell::new(Role::Outsider) };
    /// The depth of the loop whose block this thread is in, or 0.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

#[cfg(all(test, feature = "loom"))]
loom::thread_local! {
    static ROLE: Cell<Role> = Cell::new(Role::Outsider);
    static DEPTH: Cell<u32> = Cell::new(0);
}

fn set_role(role: Role) -> Role {
    ROLE.with(|cell| cell.replace(role))
}

pub(crate) fn become_worker(shared: &Shared, cpu: CpuId) {
    set_role(Role::Worker(shared, cpu, 0));
}

/// The kind of a loop that this thread would start.
pub(crate) fn next_loop() -> JobKind {
    let depth = DEPTH.with(Cell::get) + 1;
    JobKind::Loop { depth }
}

/// Runs a block of a job of `kind`. The block must not unwind.
pub(crate) fn at_depth<T>(kind: JobKind, block: impl FnOnce() -> T) -> T {
    let JobKind::Loop { depth } = kind else {
        return block();
    };
    let outer = DEPTH.with(|cell| cell.replace(depth));
    let result = block();
    DEPTH.with(|cell| cell.set(outer));
    result
}

/// A job that is about to start.
pub(crate) struct Launch<'a> {
    pub tenant: &'a Tenant,
    pub job: Box<dyn Job>,
    pub terms: Terms,
    /// Its first step, if that is known without asking the job.
    pub first: Option<Split>,
}

impl<'a> Launch<'a> {
    /// Hands the job to the policy. If `guest` is given that seat and the first step is not
    /// known, the caller is the opener.
    pub fn start(
        self,
        dispatch: &mut Dispatch<'a>,
        favourite: Option<CpuId>,
        as_guest: bool,
    ) -> (JobId, &'a Slot, Option<CpuId>) {
        let Self { tenant, terms, .. } = self;
        let want = self
            .first
            .map_or(tenant.last_width(), |first| first.width());
        let now = dispatch.now;
        let id = (dispatch.policy).start(tenant.id(), terms, want, favourite, now);
        let slot = dispatch.slot(id);
        let running = Running {
            job: self.job,
            tenant: tenant.clone(),
            id,
            terms,
            has_begun: self.first.is_some(),
            widest: self.first.map_or(1, |first| first.width()),
        };
        // SAFETY: the slot's last job has ended, and no step of this one is open yet.
        slot.running
            .with_mut(|cell| unsafe { *cell = Some(running) });
        update!(slot.stopped, false);
        dispatch.mirror(id);
        let crew = dispatch.policy.crew(id);
        let seat = favourite.filter(|cpu| as_guest && crew.first() == Some(cpu));
        if seat.is_none() || self.first.is_some() {
            slot.open(&self.first.unwrap_or(Split::fixed(1, 1)));
        }
        seat.inspect(|&cpu| dispatch.seat_guest(cpu, id));
        (id, slot, seat)
    }

    /// Starts the job, and computes in a worker's place for as long as the policy leaves that
    /// worker on it. It returns the guest if that has finished a loop and paused the job.
    pub fn start_as_guest(self, shared: &'a Shared, started: impl FnOnce(JobId)) -> Option<Guest> {
        if !matches!(ROLE.with(Cell::get), Role::Outsider) {
            let (job, ..) = self.start(&mut shared.lock(), None, false);
            started(job);
            return None;
        }
        let here = os::current_cpu();
        let welcome = self.tenant.visit(self.terms.stream, here).welcome;
        let mut dispatch = shared.lock();
        let stream = dispatch.policy.stream(self.tenant.id(), self.terms.stream);
        let is_vacant = |&cpu: &CpuId| dispatch.is_vacant(cpu);
        let (seat, home) = match (welcome, here) {
            (Welcome::At(cpu), Some(_)) => (Some(cpu).filter(is_vacant), here),
            (Welcome::Anywhere, _) => (stream.cpus.iter().copied().find(is_vacant), None),
            _ => (None, None),
        };
        let is_loop = self.first.is_some();
        let (job, slot, seat) = self.start(&mut dispatch, seat, true);
        if is_loop && seat.is_some() {
            dispatch.offer_lease(job);
        }
        let crew = dispatch.policy.crew(job).len();
        drop(dispatch);
        started(job);
        let guest = Guest {
            slot,
            job,
            seat: seat?,
            crew,
            home,
        };
        guest.compute(shared, slot, is_loop)
    }
}

/// A caller that has been given a worker's seat for its own job.
#[derive(Clone, Copy)]
pub(crate) struct Guest {
    slot: *const Slot,
    job: JobId,
    seat: CpuId,
    /// How many workers the job began with, its seat included.
    crew: usize,
    /// The CPU that it must stay on, unless the workers float.
    home: Option<CpuId>,
}

impl Guest {
    /// Takes a paused job up again, if it is still there and has the crew that `split` would get.
    ///
    /// # Safety
    /// The guest's pool must be alive.
    pub unsafe fn resume(&self, split: &Split) -> bool {
        // SAFETY: slots live as long as their pool.
        let slot = unsafe { &*self.slot };
        // A crew that is smaller than it wants, with nobody competing, is all that there is.
        let (crew, want) = (self.crew, slot.want.load(Relaxed));
        let fits = split.width() == crew || split.width().min(want) > crew;
        fits && slot.lease.resume(self.job)
    }

    /// Runs another loop, and returns as [`wait`] does.
    ///
    /// # Safety
    /// It must be a guest of `shared` that has resumed.
    pub unsafe fn lead_again(
        self,
        shared: &Shared,
        split: &Split,
        signal: &Signal,
    ) -> Option<Self> {
        // SAFETY: slots live as long as their pool.
        let slot = unsafe { &*self.slot };
        slot.open(split);
        // As in `Shift::advance`: workers may have rested since the guest resumed.
        fence(SeqCst);
        if slot.want.load(Relaxed) < self.crew {
            let mut dispatch = shared.lock();
            let now = dispatch.now;
            dispatch.policy.widen(self.job, split.width(), now);
            dispatch.mirror(self.job);
        }
        (self.compute(shared, slot, true)).or_else(|| wait(shared, None, signal, None))
    }

    /// Computes until the job ends or the seat is taken, or returns itself if the job is paused.
    fn compute(self, shared: &Shared, slot: &Slot, is_loop: bool) -> Option<Self> {
        set_role(Role::Guest(shared, self.seat, self.job));
        let worker = shared.worker(self.seat);
        let permit = (&worker.mailbox.guest, self.job.serial);
        let until = self.home.map_or(Until::Told, Until::MovedFrom);
        let mut shift = Shift::new(shared, worker, slot, permit, 0, until);
        if !is_loop {
            shift.advance();
        } else if shift.lead(self.job) {
            set_role(Role::Outsider);
            return Some(self);
        }
        shift.work();
        leave_seat(shared, self.seat, self.job);
        None
    }
}

fn leave_seat(shared: &Shared, cpu: CpuId, job: JobId) {
    set_role(Role::Outsider);
    if shared.worker(cpu).mailbox.guest.load(Relaxed) == job.serial {
        shared.lock().unseat_guest(cpu, job);
    }
}

/// Starts `launch`, if any, and waits until `signal` is set or `deadline` has passed. If it
/// returns a guest, the launch was a loop that is done, and its job is paused.
pub(crate) fn wait<'a>(
    shared: &'a Shared,
    launch: Option<Launch<'a>>,
    signal: &Signal,
    deadline: Option<Instant>,
) -> Option<Guest> {
    match ROLE.with(Cell::get) {
        Role::Worker(pool, cpu, floor) if std::ptr::eq(pool, shared) => {
            let until = Until::Signalled(signal, deadline);
            help(shared, (cpu, floor), launch, until);
            return None;
        }
        // A guest may run no job but its own, so the seat's thread takes over.
        Role::Guest(pool, cpu, job) if std::ptr::eq(pool, shared) => leave_seat(shared, cpu, job),
        _ => {}
    }
    if let Some(guest) = launch.and_then(|launch| launch.start_as_guest(shared, drop)) {
        return Some(guest);
    }
    let mut spin = Some(Spin::new(SPIN_IDLE));
    while !signal.is_set_or_past(deadline) {
        // Spinning spares a short job the cost of a wake, but must not take a worker's CPU.
        spin.take_if(|spin| is_cpu_needed(shared) || !spin.pause(shared.clock));
        if spin.is_none() && !signal.is_set() {
            park_until(deadline);
        }
    }
    None
}

fn is_cpu_needed(shared: &Shared) -> bool {
    let here = os::current_cpu();
    let worker = here.and_then(|cpu| shared.workers.get(cpu.0 as usize));
    worker.is_some_and(|worker| worker.mailbox.has_work())
}

/// A worker that waits inside a block serves deeper jobs meanwhile. The one that it waits for
/// may have no other worker.
fn help<'a>(
    shared: &'a Shared,
    (cpu, floor): (CpuId, u32),
    launch: Option<Launch<'a>>,
    until: Until<'_>,
) {
    let depth = DEPTH.with(Cell::get).max(floor);
    let mut dispatch = shared.lock();
    let now = dispatch.now;
    dispatch.policy.begin_wait(cpu, depth, now);
    if let Some(launch) = launch {
        launch.start(&mut dispatch, Some(cpu), false);
    }
    drop(dispatch);
    let outer = set_role(Role::Worker(shared, cpu, depth));
    serve(shared, shared.worker(cpu), until);
    set_role(outer);
    let mut dispatch = shared.lock();
    let now = dispatch.now;
    dispatch.policy.end_wait(cpu, floor, now);
}
