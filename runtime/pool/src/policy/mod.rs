//! The choice of a worker's next block, with no threads and no clock.
//!
//! The choice has two levels. [`Policy`] gives each worker to a job; it is consulted when a job
//! starts, widens or ends, never between blocks. [`Cut`] divides one step of a job among the
//! job's crew. The pool drives both with threads, and the simulator with a virtual clock:
//!
//! 1. [`Policy::start`] a job. For each step, get a [`Split`] from the stream's [`Team`],
//!    [`Policy::widen`] the job to its width, and make [`Claims`] for the [`Policy::crew`].
//! 2. After any call, [`Policy::changed`] names the workers to wake.
//! 3. A worker that is between blocks asks [`Policy::arrive`] for its job and rank, and that
//!    job's [`Claims::next`] for a block. It [`Policy::charge`]s the time.
//! 4. Whoever ends a step's last block opens the next step, or calls [`Policy::finish`].
//! 5. A worker that has found no block for [`SPIN_IN_JOB`] calls [`Policy::rest`].
//! 6. While [`Policy::is_contended`], someone calls [`Policy::tick`] every [`QUANTUM`].

mod assign;
mod cut;
mod holds;
mod patience;
mod split;
mod terms;
#[cfg(test)]
mod tests;

use coreloom_abi::CpuId;

pub use cut::{Claims, Cut};
pub use patience::Patience;
pub(crate) use split::{Pace, TIERS};
pub use split::{Split, Team};
pub use terms::{Assignment, JobId, JobKind, Nanos, Stream, TenantId, Terms, Usage};

/// How often workers are dealt out again while jobs compete for them.
pub const QUANTUM: Nanos = 2_000_000;
/// How long a worker waits for its job's next step before it gives up its place in the crew.
pub const SPIN_IN_JOB: Nanos = 1_000_000;
/// How long a worker with no job waits for one before it sleeps, unless its [`Patience`] is longer.
pub const SPIN_IDLE: Nanos = 100_000;

/// Recent CPU time loses a 64th each period, so it halves in 44 ms.
const DECAY_PERIOD: Nanos = 1_000_000;
const DECAY: f64 = 63.0 / 64.0;

/// Which worker works on which job. A worker is named by its CPU.
#[derive(Debug, Default)]
pub struct Policy {
    workers: Vec<Worker>,
    tenants: Vec<Tenant>,
    free_tenants: Vec<usize>,
    /// Finished jobs stay, with serial 0, so that starting one allocates nothing.
    jobs: Vec<Job>,
    free_jobs: Vec<usize>,
    last_serial: u64,
    /// The most workers that may have a job at once.
    slots: Option<usize>,
    assigned: usize,
    contended: bool,
    changed: Vec<CpuId>,
}

#[derive(Clone, Debug, Default)]
struct Worker {
    job: Option<usize>,
    rank: usize,
    /// It may still be inside a block of a job that it no longer has.
    leaving: bool,
    /// The depth of the loop in whose block it waits, or 0.
    floor: u32,
    /// It is in `Policy::changed`.
    changed: bool,
}

#[derive(Debug, Default)]
struct Tenant {
    streams: Vec<Stream>,
    usage: Usage,
    /// Decayed CPU time, as of `period`.
    recent: f64,
    period: u64,
}

#[derive(Debug, Default)]
struct Job {
    serial: u64,
    tenant: usize,
    terms: Terms,
    /// How many workers it has use for.
    want: usize,
    /// The worker that it would like first: the one whose place its caller has taken.
    favourite: Option<CpuId>,
    /// In order of rank.
    crew: Vec<CpuId>,
    /// It is cancelled, and needs a worker only for as long as it takes to say so.
    hurried: bool,
    starved_since: Option<Nanos>,
    /// It is a hold under a quota, and has not had all of its slots yet.
    is_waiting: bool,
    /// When a waiting hold may start at the earliest.
    not_before: Nanos,
    /// Up to when a hold has paid for its slots.
    billed_at: Nanos,
}

impl Tenant {
    fn recent_at(&self, now: Nanos) -> f64 {
        let periods = (now / DECAY_PERIOD).saturating_sub(self.period);
        self.recent * DECAY.powi(periods.min(4096) as i32)
    }

    fn add_recent(&mut self, time: f64, now: Nanos) {
        self.recent = self.recent_at(now) + time;
        self.period = self.period.max(now / DECAY_PERIOD);
    }
}

impl Policy {
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets at most `slots` workers have a job at once, as a cgroup's quota asks.
    pub fn set_slots(&mut self, slots: Option<usize>, now: Nanos) {
        self.slots = slots.map(|slots| slots.max(1));
        for job in &mut self.jobs {
            job.is_waiting &= slots.is_some();
        }
        self.reassign(now);
    }

    /// # Panics
    /// If there is no stream, or one has no CPU.
    pub fn add_tenant(&mut self, streams: Vec<Stream>) -> TenantId {
        self.make_room(&streams);
        let index = self.free_tenants.pop().unwrap_or(self.tenants.len());
        if index == self.tenants.len() {
            self.tenants.push(Tenant::default());
        }
        self.tenants[index].streams = streams;
        TenantId(index)
    }

    /// Moves tenants, all at once. Their running jobs follow.
    ///
    /// # Panics
    /// If there is no stream, or one has no CPU.
    pub fn set_streams(
        &mut self,
        moves: impl IntoIterator<Item = (TenantId, Vec<Stream>)>,
        now: Nanos,
    ) {
        for (tenant, streams) in moves {
            self.make_room(&streams);
            self.tenants[tenant.0].streams = streams;
        }
        self.reassign(now);
    }

    /// Forgets a tenant that has no unfinished job.
    pub fn remove_tenant(&mut self, tenant: TenantId) {
        self.tenants[tenant.0] = Tenant::default();
        self.free_tenants.push(tenant.0);
    }

    /// The stream of `tenant` that [`Terms::stream`] names.
    pub fn stream(&self, tenant: TenantId, stream: usize) -> &Stream {
        let streams = &self.tenants[tenant.0].streams;
        &streams[stream % streams.len()]
    }

    pub fn usage(&self, tenant: TenantId, now: Nanos) -> Usage {
        let mut usage = self.tenants[tenant.0].usage;
        let jobs = self.jobs.iter().filter(|job| job.tenant == tenant.0);
        for since in jobs.filter_map(|job| job.starved_since) {
            usage.starved += now.saturating_sub(since);
        }
        usage
    }

    /// Starts a job that has use for `want` workers at first. The pool asks for as many as the
    /// tenant's last job used. If `favourite` is idle, it gets rank 0.
    pub fn start(
        &mut self,
        tenant: TenantId,
        terms: Terms,
        want: usize,
        favourite: Option<CpuId>,
        now: Nanos,
    ) -> JobId {
        let index = self.free_jobs.pop().unwrap_or(self.jobs.len());
        if index == self.jobs.len() {
            self.jobs.push(Job::default());
        }
        self.last_serial += 1;
        let job = &mut self.jobs[index];
        (job.serial, job.tenant, job.terms) = (self.last_serial, tenant.0, terms);
        (job.want, job.favourite, job.hurried) = (want.max(1), favourite, false);
        job.is_waiting = terms.kind == JobKind::Hold && self.slots.is_some();
        (job.not_before, job.billed_at) = (0, now);
        self.grow(index, now);
        self.id(index)
    }

    /// Says that a job has use for at least `want` workers. Like every method that takes a job,
    /// it does nothing once the job has finished.
    pub fn widen(&mut self, job: JobId, want: usize, now: Nanos) {
        if self.job(job).is_some_and(|job| job.want < want) {
            self.jobs[job.index].want = want;
            self.grow(job.index, now);
        }
    }

    /// Puts a cancelled job before all others, so that its memory is freed however starved it is.
    pub fn hurry(&mut self, job: JobId, now: Nanos) {
        if self.job(job).is_some() {
            let job = &mut self.jobs[job.index];
            (job.hurried, job.want) = (true, 1);
            self.reassign(now);
        }
    }

    pub fn finish(&mut self, job: JobId, now: Nanos) {
        if self.job(job).is_none() {
            return;
        }
        self.bill_hold(job.index, now);
        self.defer_holds(job.index, now);
        self.jobs[job.index].is_waiting = false;
        while let Some(cpu) = self.jobs[job.index].crew.pop() {
            self.release(cpu);
        }
        self.jobs[job.index].want = 0;
        self.note_starvation(job.index, now);
        self.jobs[job.index].serial = 0;
        self.free_jobs.push(job.index);
        if self.contended {
            self.reassign(now);
        }
    }

    /// Takes a worker off a job that has nothing for it, until the job is widened again.
    pub fn rest(&mut self, cpu: CpuId, now: Nanos) {
        if let Some(index) = self.dismiss(cpu) {
            self.jobs[index].want = self.jobs[index].crew.len();
            if self.contended {
                self.reassign(now);
            }
        }
    }

    /// Says that a worker has begun to wait inside a block of a loop `depth` deep.
    pub fn begin_wait(&mut self, cpu: CpuId, depth: u32, now: Nanos) {
        self.dismiss(cpu);
        let worker = &mut self.workers[cpu.0 as usize];
        (worker.floor, worker.leaving) = (depth, false);
        self.reassign(now);
    }

    /// Says that a worker has gone back to the block in which it waited. `floor` is the depth of
    /// the next waiting block below it on the stack, or 0.
    pub fn end_wait(&mut self, cpu: CpuId, floor: u32, now: Nanos) {
        self.dismiss(cpu);
        let worker = &mut self.workers[cpu.0 as usize];
        (worker.floor, worker.leaving) = (floor, true);
        self.mark_changed(cpu);
        self.reassign(now);
    }

    /// Bills a job's tenant for workers' time.
    pub fn charge(&mut self, job: JobId, time: Nanos, now: Nanos) {
        if let Some(index) = self.job(job).map(|job| job.tenant) {
            let tenant = &mut self.tenants[index];
            tenant.usage.cpu += time;
            tenant.add_recent(time as f64, now);
        }
    }

    /// Deals the workers out again, by the CPU time charged so far.
    pub fn tick(&mut self, now: Nanos) {
        self.reassign(now);
    }

    /// Whether some job has fewer workers than it could use, or waits for one to arrive.
    pub fn is_contended(&self) -> bool {
        self.contended
    }

    /// Says that a worker is between blocks, and tells it what to work on.
    pub fn arrive(&mut self, cpu: CpuId) -> Option<Assignment> {
        self.workers.get_mut(cpu.0 as usize)?.leaving = false;
        self.assignment(cpu)
    }

    pub fn assignment(&self, cpu: CpuId) -> Option<Assignment> {
        let worker = self.workers.get(cpu.0 as usize)?;
        Some(Assignment {
            job: self.id(worker.job?),
            rank: worker.rank,
        })
    }

    /// Whether a worker was taken from a job, and has not been seen between blocks since.
    pub fn is_leaving(&self, cpu: CpuId) -> bool {
        let worker = self.workers.get(cpu.0 as usize);
        worker.is_some_and(|worker| worker.leaving)
    }

    /// Whether a worker has no job, and is inside no block.
    pub fn is_idle(&self, cpu: CpuId) -> bool {
        let worker = self.workers.get(cpu.0 as usize);
        worker.is_some_and(|worker| worker.job.is_none() && !worker.leaving && worker.floor == 0)
    }

    pub fn is_running(&self, job: JobId) -> bool {
        self.job(job).is_some()
    }

    pub(crate) fn is_hold(&self, job: JobId) -> bool {
        self.job(job)
            .is_some_and(|job| job.terms.kind == JobKind::Hold)
    }

    /// A job's workers, in order of rank.
    pub fn crew(&self, job: JobId) -> &[CpuId] {
        self.job(job).map_or(&[], |job| &job.crew)
    }

    /// How many workers a job has use for.
    pub fn want(&self, job: JobId) -> usize {
        self.job(job).map_or(0, |job| job.want)
    }

    /// The unfinished jobs.
    pub fn jobs(&self) -> impl Iterator<Item = JobId> + '_ {
        let ids = (0..self.jobs.len()).map(|index| self.id(index));
        ids.filter(|id| id.serial != 0)
    }

    /// Takes one of the workers whose assignment has changed since they were last taken.
    pub fn changed(&mut self) -> Option<CpuId> {
        let cpu = self.changed.pop()?;
        self.workers[cpu.0 as usize].changed = false;
        Some(cpu)
    }

    fn id(&self, index: usize) -> JobId {
        let serial = self.jobs[index].serial;
        JobId { serial, index }
    }

    fn job(&self, id: JobId) -> Option<&Job> {
        Some(&self.jobs[id.index]).filter(|job| job.serial == id.serial)
    }

    fn make_room(&mut self, streams: &[Stream]) {
        assert!(!streams.is_empty(), "a tenant needs a stream");
        for stream in streams {
            let last = stream.cpus.iter().max().expect("a stream needs a CPU");
            let len = self.workers.len().max(last.0 as usize + 1);
            self.workers.resize(len, Worker::default());
        }
    }
}
