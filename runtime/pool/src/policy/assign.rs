//! Dealing workers out to jobs: owners before borrowers, then by urgency, then by CPU time.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use coreloom_abi::CpuId;

use super::{JobKind, Nanos, Policy, QUANTUM, Stream, TenantId};

/// A new assignment in the making.
struct Deal {
    /// By worker.
    job_of: Vec<Option<usize>>,
    /// By job.
    granted: Vec<usize>,
    slots_left: usize,
    /// The waiting holds whose turn has come, in that order.
    waiters: Vec<usize>,
}

/// A job's bid for one more worker. The least wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Bid {
    /// The tenant's recent CPU time, and a quantum for each worker that it has won already.
    price: Nanos,
    serial: u64,
    job: usize,
    /// What each win adds to the price.
    step: Nanos,
    /// The workers that it would take, the best last. Listed when it first wins.
    candidates: Option<Vec<CpuId>>,
}

impl Policy {
    /// Gives a job the workers that it lacks. While nobody competes, idle ones are all it needs.
    pub(super) fn grow(&mut self, index: usize, now: Nanos) {
        if !self.contended {
            self.hire_idle(index);
            if !self.is_short(index) {
                self.admit(index);
                return self.note_starvation(index, now);
            }
        }
        self.reassign(now);
    }

    fn hire_idle(&mut self, index: usize) {
        let job = &self.jobs[index];
        let (favourite, depth) = (job.favourite, job.terms.depth());
        let mut lacking = self.ceiling(index).saturating_sub(job.crew.len());
        lacking = lacking.min(self.slots.unwrap_or(usize::MAX) - self.assigned);
        let streams = &self.tenants[job.tenant].streams;
        let stream = &streams[job.terms.stream % streams.len()];
        let cpus = stream.cpus.iter().copied();
        let own = cpus.clone().filter(|&cpu| !stream.borrowed.contains(cpu));
        let favourite = favourite.filter(|cpu| stream.cpus.contains(cpu));
        for cpu in favourite.into_iter().chain(own).chain(cpus) {
            if lacking == 0 {
                break;
            }
            let worker = &mut self.workers[cpu.0 as usize];
            if worker.job.is_none() && !worker.leaving && worker.floor < depth {
                (worker.job, worker.rank) = (Some(index), usize::MAX);
                self.assigned += 1;
                lacking -= 1;
            }
        }
        self.rank_crew(index);
    }

    /// Works the whole assignment out afresh, moving as few workers as it can.
    pub(super) fn reassign(&mut self, now: Nanos) {
        let mut order: Vec<usize> = self.jobs().map(|job| job.index).collect();
        order.iter().for_each(|&index| self.bill_hold(index, now));
        order.sort_by_key(|&index| {
            let job = &self.jobs[index];
            let deepest_first = Reverse(job.terms.depth());
            (self.class(index), job.tenant, deepest_first, job.serial)
        });
        let deal = self.deal_without_partial_holds(&order, now);
        self.count_preemptions(&order, &deal);
        self.apply(&deal);
        self.contended = false;
        for &index in &order {
            self.rank_crew(index);
            self.admit(index);
            self.note_starvation(index, now);
            let is_late = |&cpu: &CpuId| self.is_leaving(cpu);
            self.contended |= self.is_short(index) || self.jobs[index].crew.iter().any(is_late);
        }
    }

    fn class(&self, index: usize) -> impl Ord + use<> {
        let job = &self.jobs[index];
        (!job.hurried, self.urgency(job))
    }

    /// A waiting hold that cannot have all of its slots gets none. Jobs with blocks use them
    /// meanwhile, but later holds do not, or narrow ones could keep a wide one waiting for ever.
    fn deal_without_partial_holds(&self, order: &[usize], now: Nanos) -> Deal {
        let mut order = Cow::Borrowed(order);
        loop {
            let deal = self.deal(&order, now);
            let must_wait = |&index: &usize| {
                deal.granted[index] < self.ceiling(index) || now < self.jobs[index].not_before
            };
            let Some(at) = deal.waiters.iter().position(must_wait) else {
                return deal;
            };
            let (served, short) = (&deal.waiters[..at], deal.waiters[at]);
            order.to_mut().retain(|&index| {
                let is_later = self.jobs[index].is_waiting && !served.contains(&index);
                index != short && !(is_later && self.queues_behind(index, short))
            });
        }
    }

    fn deal(&self, order: &[usize], now: Nanos) -> Deal {
        let mut deal = Deal {
            job_of: vec![None; self.workers.len()],
            granted: vec![0; self.jobs.len()],
            slots_left: self.slots.unwrap_or(usize::MAX).min(self.workers.len()),
            waiters: Vec::new(),
        };
        for borrowed in [false, true] {
            for equals in order.chunk_by(|&a, &b| self.class(a) == self.class(b)) {
                self.share(equals, borrowed, &mut deal, now);
            }
        }
        deal
    }

    /// Hands workers one at a time to equally urgent jobs, so that their tenants' CPU time evens
    /// out. Jobs side by side on fewer workers waste less than jobs that take turns on all.
    fn share(&self, equals: &[usize], borrowed: bool, deal: &mut Deal, now: Nanos) {
        let mut bids = BinaryHeap::new();
        for siblings in equals.chunk_by(|&a, &b| self.jobs[a].tenant == self.jobs[b].tenant) {
            let recent = self.tenants[self.jobs[siblings[0]].tenant].recent_at(now) as Nanos;
            let step = QUANTUM * siblings.len() as Nanos;
            bids.extend((0..).zip(siblings).map(|(ordinal, &job)| {
                // A waiting hold that wins one worker wins all that it needs.
                let step = if self.jobs[job].is_waiting { 0 } else { step };
                Reverse(Bid {
                    price: recent + ordinal * QUANTUM + deal.granted[job] as Nanos * step,
                    serial: self.jobs[job].serial,
                    job,
                    step,
                    candidates: None,
                })
            }));
        }
        while let Some(Reverse(mut bid)) = bids.pop().filter(|_| deal.slots_left > 0) {
            if self.jobs[bid.job].is_waiting && !deal.waiters.contains(&bid.job) {
                deal.waiters.push(bid.job);
            }
            if deal.granted[bid.job] >= self.ceiling(bid.job) {
                continue;
            }
            let list = || self.candidates(bid.job, borrowed, deal);
            let candidates = bid.candidates.get_or_insert_with(list);
            let mut best_first = std::iter::from_fn(|| candidates.pop());
            if let Some(cpu) = best_first.find(|cpu| deal.job_of[cpu.0 as usize].is_none()) {
                deal.job_of[cpu.0 as usize] = Some(bid.job);
                deal.granted[bid.job] += 1;
                deal.slots_left -= 1;
                bid.price += bid.step;
                bids.push(Reverse(bid));
            }
        }
    }

    /// The workers that a job could still get, the best last: its own crew, then idle ones, then
    /// those of the least urgent and widest job, and only then any that may be stuck in a block.
    fn candidates(&self, index: usize, borrowed: bool, deal: &Deal) -> Vec<CpuId> {
        let (job, stream) = (&self.jobs[index], self.stream_of(index));
        let mut cpus: Vec<CpuId> = (stream.cpus.iter().copied())
            .filter(|&cpu| stream.borrowed.contains(cpu) == borrowed)
            .filter(|cpu| deal.job_of[cpu.0 as usize].is_none())
            .filter(|cpu| self.workers[cpu.0 as usize].floor < job.terms.depth())
            .collect();
        cpus.sort_by_key(|&cpu| {
            let worker = &self.workers[cpu.0 as usize];
            let other = worker.job.filter(|&held| held != index);
            let victim = other.map(|held| &self.jobs[held]);
            let harm = victim.map(|job| (job.terms.priority, Reverse(job.crew.len())));
            let is_new = worker.job != Some(index);
            (worker.leaving, is_new, harm, job.favourite != Some(cpu))
        });
        cpus.reverse();
        cpus
    }

    fn count_preemptions(&mut self, order: &[usize], deal: &Deal) {
        for &index in order {
            let (job, stream) = (&self.jobs[index], self.stream_of(index));
            let is_lent = |&cpu: &CpuId| stream.borrowed.contains(cpu);
            let is_outranked = |cpu: &CpuId| {
                let taker = deal.job_of[cpu.0 as usize].filter(|&taker| taker != index);
                taker.is_some_and(|taker| {
                    is_lent(cpu) || self.urgency(&self.jobs[taker]) < self.urgency(job)
                })
            };
            if job.terms.kind != JobKind::Hold && job.crew.iter().any(is_outranked) {
                self.tenants[job.tenant].usage.preemptions += 1;
            }
        }
    }

    fn apply(&mut self, deal: &Deal) {
        self.assigned = deal.job_of.iter().flatten().count();
        for (cpu, &job) in (0..).map(CpuId).zip(&deal.job_of) {
            let worker = &mut self.workers[cpu.0 as usize];
            if worker.job != job {
                let has_blocks = |held: usize| self.jobs[held].terms.kind != JobKind::Hold;
                worker.leaving |= worker.job.is_some_and(has_blocks);
                (worker.job, worker.rank) = (job, usize::MAX);
                self.mark_changed(cpu);
            }
        }
    }

    /// Numbers a job's workers in the stream's order, so that a full crew has the same home
    /// shards in every job.
    fn rank_crew(&mut self, index: usize) {
        let mut crew = std::mem::take(&mut self.jobs[index].crew);
        let favourite = self.jobs[index].favourite;
        let cpus = self.stream_of(index).cpus.iter().copied();
        let others = cpus.filter(|&cpu| Some(cpu) != favourite);
        let is_member = |&cpu: &CpuId| {
            let worker = self.workers.get(cpu.0 as usize);
            worker.is_some_and(|worker| worker.job == Some(index))
        };
        crew.clear();
        crew.extend(favourite.into_iter().chain(others).filter(is_member));
        for (rank, &cpu) in crew.iter().enumerate() {
            if std::mem::replace(&mut self.workers[cpu.0 as usize].rank, rank) != rank {
                self.mark_changed(cpu);
            }
        }
        self.jobs[index].crew = crew;
    }

    /// Takes a worker off its job, if it has one, and closes the ranks.
    pub(super) fn dismiss(&mut self, cpu: CpuId) -> Option<usize> {
        let index = self.workers.get(cpu.0 as usize)?.job?;
        self.release(cpu);
        self.rank_crew(index);
        Some(index)
    }

    pub(super) fn release(&mut self, cpu: CpuId) {
        self.workers[cpu.0 as usize].job = None;
        self.assigned -= 1;
        self.mark_changed(cpu);
    }

    pub(super) fn mark_changed(&mut self, cpu: CpuId) {
        if !std::mem::replace(&mut self.workers[cpu.0 as usize].changed, true) {
            self.changed.push(cpu);
        }
    }

    pub(super) fn note_starvation(&mut self, index: usize, now: Nanos) {
        let job = &mut self.jobs[index];
        let needs_workers = job.terms.kind != JobKind::Hold || job.is_waiting;
        if job.crew.is_empty() && job.want > 0 && needs_workers {
            job.starved_since.get_or_insert(now);
        } else if let Some(since) = job.starved_since.take() {
            self.tenants[job.tenant].usage.starved += now.saturating_sub(since);
        }
    }

    pub(super) fn stream_of(&self, index: usize) -> &Stream {
        let job = &self.jobs[index];
        self.stream(TenantId(job.tenant), job.terms.stream)
    }

    /// The most workers that a job could have if it were alone.
    fn ceiling(&self, index: usize) -> usize {
        let stream = self.stream_of(index);
        let width = stream.width.clamp(1, stream.cpus.len());
        let slots = self.slots.unwrap_or(usize::MAX);
        self.jobs[index].want.min(width).min(slots)
    }

    pub(super) fn is_short(&self, index: usize) -> bool {
        self.jobs[index].crew.len() < self.ceiling(index)
    }
}
