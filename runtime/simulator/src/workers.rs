//! The pool's workers without their threads. Every choice is made by the pool's own policy code;
//! this file only lets time pass between the choices.

use std::rc::Rc;

use coreloom_abi::{CpuId, Loop, Machine};
use coreloom_pool::policy::{
    Claims, JobId, JobKind, Nanos, Patience, Policy, QUANTUM, SPIN_IN_JOB, Split, TenantId, Terms,
};

use crate::clock::{Clock, Event, PoolEvent};
use crate::hardware::{Demand, Hardware};
use crate::record::{Block, Record};

/// The pool's and the device's own work to open a step, and to claim and enter a block.
const STEP_NS: Nanos = 200;
const BLOCK_NS: Nanos = 30;

/// One partition's steps, split for one stream.
pub(crate) struct Route {
    pub model: usize,
    pub steps: Vec<RouteStep>,
    /// For each worker, the share of the bytes that its last-level cache does not hold.
    pub missed: Vec<f64>,
}

pub(crate) struct RouteStep {
    /// As [`Record::label`] numbers it.
    pub label: usize,
    pub work: Loop,
    pub split: Split,
}

pub(crate) struct Workers {
    pub policy: Policy,
    pub hardware: Hardware,
    pub record: Record,
    workers: Vec<Worker>,
    /// The worker of each CPU number.
    index_of: Vec<usize>,
    /// By [`JobId::index`]; `None` for a job that only holds its CPUs.
    jobs: Vec<Option<Job>>,
    /// Workers to look at before time moves on, each with how long the news takes to reach it.
    alerted: Vec<(usize, Nanos)>,
    finished: Vec<Finished>,
    is_ticking: bool,
}

struct Worker {
    cpu: CpuId,
    tier: u32,
    state: State,
    patience: Patience,
    has_timer: bool,
    /// The job that pays for its time, waiting included, and up to when it has paid.
    bill: Option<(JobId, Nanos)>,
}

#[derive(Clone, Copy)]
enum State {
    /// It has no blocks to expect, and spins until this time; then it sleeps.
    Idle {
        awake_until: Nanos,
    },
    Waking,
    /// It has a job, and spins for that job's next step.
    Waiting {
        since: Nanos,
    },
    Running {
        job: JobId,
    },
}

struct Job {
    owner: usize,
    route: Rc<Route>,
    /// How many steps have been opened.
    opened: usize,
    claims: Option<Claims>,
    opened_at: Nanos,
    running: usize,
    widest: usize,
}

/// A job whose last step has ended.
pub(crate) struct Finished {
    pub owner: usize,
    /// The most workers that a step had use for.
    pub width: usize,
}

impl Workers {
    pub fn new(machine: &Machine, hardware: Hardware, record: Record) -> Self {
        let mut index_of = Vec::new();
        let mut workers = Vec::new();
        for cpu in &machine.cpus {
            index_of.resize(cpu.id.0 as usize + 1, workers.len());
            workers.push(Worker {
                cpu: cpu.id,
                tier: cpu.tier,
                state: State::Idle { awake_until: 0 },
                patience: Patience::default(),
                has_timer: false,
                bill: None,
            });
        }
        Self {
            policy: Policy::new(),
            hardware,
            record,
            workers,
            index_of,
            jobs: Vec::new(),
            alerted: Vec::new(),
            finished: Vec::new(),
            is_ticking: false,
        }
    }

    pub fn index(&self, cpu: CpuId) -> usize {
        self.index_of[cpu.0 as usize]
    }

    /// Starts a job of steps for `owner`, or without any, a job that holds its CPUs.
    pub fn start(
        &mut self,
        tenant: TenantId,
        mut terms: Terms,
        want: usize,
        steps: Option<(Rc<Route>, usize)>,
        now: Nanos,
    ) -> JobId {
        if steps.is_none() {
            terms.kind = JobKind::Hold;
        }
        let id = self.policy.start(tenant, terms, want, None, now);
        if self.jobs.len() <= id.index() {
            self.jobs.resize_with(id.index() + 1, || None);
        }
        self.jobs[id.index()] = steps.map(|(route, owner)| Job {
            owner,
            route,
            opened: 0,
            claims: None,
            opened_at: now,
            running: 0,
            widest: 1,
        });
        id
    }

    pub fn take_finished(&mut self) -> Option<Finished> {
        self.finished.pop()
    }

    pub fn handle(&mut self, event: PoolEvent, clock: &mut Clock) {
        match event {
            PoolEvent::BlockEnd(worker) => self.end_block(worker as usize, clock),
            PoolEvent::Awake(worker) => self.attend(worker as usize, 0, clock),
            PoolEvent::Impatient(worker) => self.check_patience(worker as usize, clock),
            PoolEvent::Tick => {
                self.is_ticking = false;
                self.policy.tick(clock.now());
            }
        }
    }

    /// Lets the workers react to whatever has changed. To be called before time moves on.
    pub fn settle(&mut self, clock: &mut Clock) {
        loop {
            while let Some(cpu) = self.policy.changed() {
                let worker = self.index(cpu);
                if self.policy.assignment(cpu).is_some() {
                    self.hardware.engage(worker, true);
                }
                self.alerted.push((worker, 0));
            }
            let Some((worker, delay)) = self.alerted.pop() else {
                break;
            };
            let has_job = || self.policy.assignment(self.workers[worker].cpu).is_some();
            match self.workers[worker].state {
                State::Running { .. } | State::Waking => {}
                State::Idle { awake_until } if awake_until <= clock.now() && has_job() => {
                    self.workers[worker].state = State::Waking;
                    clock.after(
                        self.hardware.wake(),
                        Event::Pool(PoolEvent::Awake(worker as u32)),
                    );
                }
                State::Idle { .. } | State::Waiting { .. } => self.attend(worker, delay, clock),
            }
        }
        if self.policy.is_contended() && !std::mem::replace(&mut self.is_ticking, true) {
            clock.after(QUANTUM, Event::Pool(PoolEvent::Tick));
        }
    }

    /// A worker that is between blocks looks for its next one, which it can enter after `delay`.
    fn attend(&mut self, worker: usize, delay: Nanos, clock: &mut Clock) {
        let now = clock.now();
        let assignment = self.policy.arrive(self.workers[worker].cpu);
        self.hardware.engage(worker, assignment.is_some());
        let has_steps = |job: JobId| self.jobs[job.index()].is_some();
        let Some(assignment) = assignment.filter(|assignment| has_steps(assignment.job)) else {
            self.workers[worker].bill = None;
            if !matches!(self.workers[worker].state, State::Idle { .. }) {
                let awake_until = now + self.workers[worker].patience.idle(now);
                self.workers[worker].state = State::Idle { awake_until };
            }
            return;
        };
        self.workers[worker].patience.work(now);
        let bill = &mut self.workers[worker].bill;
        if bill.is_none_or(|(payer, _)| payer != assignment.job) {
            *bill = Some((assignment.job, now));
        }
        if self.job(assignment.job).opened == 0 {
            self.wait(worker, clock);
            return self.open_step(assignment.job, worker, clock);
        }
        if !self.claim(worker, assignment.job, assignment.rank, delay, clock) {
            self.wait(worker, clock);
        }
    }

    fn wait(&mut self, index: usize, clock: &mut Clock) {
        let worker = &mut self.workers[index];
        if !matches!(worker.state, State::Waiting { .. }) {
            worker.state = State::Waiting { since: clock.now() };
        }
        // One timer a worker, moved on when it fires, keeps most waits out of the clock's queue.
        if !std::mem::replace(&mut worker.has_timer, true) {
            clock.after(SPIN_IN_JOB, Event::Pool(PoolEvent::Impatient(index as u32)));
        }
    }

    fn check_patience(&mut self, index: usize, clock: &mut Clock) {
        let worker = &mut self.workers[index];
        let State::Waiting { since } = worker.state else {
            return worker.has_timer = false;
        };
        if clock.now() < since + SPIN_IN_JOB {
            return clock.at(
                since + SPIN_IN_JOB,
                Event::Pool(PoolEvent::Impatient(index as u32)),
            );
        }
        worker.has_timer = false;
        let cpu = worker.cpu;
        let job = self.policy.assignment(cpu).map(|assignment| assignment.job);
        if !job.is_some_and(|job| self.claim(index, job, 0, 0, clock)) {
            self.policy.rest(cpu, clock.now());
        }
    }

    /// Starts the next block of `id` for the worker of `rank`, if there is one.
    fn claim(
        &mut self,
        worker: usize,
        id: JobId,
        rank: usize,
        delay: Nanos,
        clock: &mut Clock,
    ) -> bool {
        let Some(job) = &mut self.jobs[id.index()] else {
            return false;
        };
        let tier = self.workers[worker].tier;
        let Some(units) = job
            .claims
            .as_mut()
            .and_then(|claims| claims.next(rank, tier))
        else {
            return false;
        };
        job.running += 1;
        let step = &job.route.steps[job.opened - 1];
        let part = units.len() as f64 / step.work.units as f64;
        let demand = Demand {
            flops: step.work.flops as f64 * part,
            bytes: step.work.bytes as f64 * part,
            missed: job.route.missed[worker],
        };
        let time = self.hardware.time(worker, demand).saturating_add(BLOCK_NS);
        let start = clock.now() + delay;
        self.record.block(Block {
            worker,
            model: job.route.model,
            label: step.label,
            start,
            time,
        });
        self.workers[worker].state = State::Running { job: id };
        clock.at(
            start.saturating_add(time),
            Event::Pool(PoolEvent::BlockEnd(worker as u32)),
        );
        true
    }

    fn end_block(&mut self, worker: usize, clock: &mut Clock) {
        let State::Running { job: id } = self.workers[worker].state else {
            unreachable!("a block ends once");
        };
        let now = clock.now();
        if let Some((_, since)) = self.workers[worker].bill.replace((id, now)) {
            self.policy.charge(id, now - since, now);
        }
        self.workers[worker].state = State::Waiting { since: now };
        let job = self.jobs[id.index()].as_mut().expect("it has blocks");
        job.running -= 1;
        if job.running > 0 || !job.claims.as_ref().is_some_and(Claims::is_exhausted) {
            return self.attend(worker, 0, clock);
        }
        let step = &job.route.steps[job.opened - 1];
        self.record
            .step(step.label, &step.work, now - job.opened_at);
        self.open_step(id, worker, clock);
    }

    /// `opener` has ended a step or come to a new job, and opens the next step or ends the job.
    fn open_step(&mut self, id: JobId, opener: usize, clock: &mut Clock) {
        let now = clock.now();
        let job = self.jobs[id.index()].as_mut().expect("it has steps");
        let Some(step) = job.route.steps.get(job.opened) else {
            self.finished.push(Finished {
                owner: job.owner,
                width: job.widest,
            });
            self.policy.finish(id, now);
            return self.alerted.push((opener, 0));
        };
        self.policy.widen(id, step.split.width(), now);
        let crew = self.policy.crew(id);
        let worker_of = |cpu: &CpuId| self.index_of[cpu.0 as usize];
        let lead_tier = crew
            .first()
            .map_or(0, |cpu| self.workers[worker_of(cpu)].tier);
        job.claims = Some(Claims::new(&step.split, crew.len(), lead_tier));
        job.widest = job.widest.max(step.split.width());
        (job.opened, job.opened_at) = (job.opened + 1, now);
        // As in the pool, a step of one block stays with its opener, if that is as fast as any.
        let Worker { cpu, tier, .. } = self.workers[opener];
        if step.split.is_one_block(tier as usize) && tier <= lead_tier && crew.contains(&cpu) {
            self.claim(opener, id, 0, STEP_NS, clock);
            return;
        }
        // The count of finished blocks travels to the opener, and the new step travels back.
        for worker in crew
            .iter()
            .rev()
            .map(worker_of)
            .filter(|&worker| worker != opener)
        {
            let delay = STEP_NS + 2 * self.hardware.hop(opener, worker);
            self.alerted.push((worker, delay));
        }
        self.alerted.push((opener, STEP_NS));
    }

    fn job(&mut self, id: JobId) -> &mut Job {
        self.jobs[id.index()].as_mut().expect("it has steps")
    }
}
