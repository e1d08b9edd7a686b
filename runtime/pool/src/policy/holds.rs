//! Holds under a quota, where an engine's threads count against the slots like workers.
//!
//! The engine cannot give a slot back before its run ends, so its hold waits until one deal gives
//! it all that it needs, and from then on goes before the rest of its priority.

use std::cmp::Reverse;

use coreloom_abi::{CpuId, Priority};

use super::{DECAY, DECAY_PERIOD, Job, JobId, JobKind, Nanos, Policy};

/// How long a caller is given to send its next request, before a waiting hold takes its slots.
const GRACE: Nanos = 250_000;

/// A job's place within its priority.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    /// A hold whose engine is using the slots.
    First,
    Usual,
    /// A hold where there is no quota: the kernel shares the CPUs between its engine and equals.
    Last,
}

impl Policy {
    /// Whether a job is a hold whose engine must not start yet. Any call may end the wait.
    pub fn is_waiting(&self, job: JobId) -> bool {
        self.job(job).is_some_and(|job| job.is_waiting)
    }

    /// The least goes first. Jobs that are equal in this share by CPU time.
    pub(super) fn urgency(&self, job: &Job) -> (Reverse<Priority>, Standing, Nanos) {
        let standing = match job.terms.kind {
            JobKind::Hold if self.slots.is_none() => Standing::Last,
            JobKind::Hold if !job.is_waiting => Standing::First,
            _ => Standing::Usual,
        };
        let deadline = job.terms.deadline.unwrap_or(Nanos::MAX);
        (Reverse(job.terms.priority), standing, deadline)
    }

    /// Ends a hold's wait if it has all of its slots.
    pub(super) fn admit(&mut self, index: usize) {
        if self.jobs[index].is_waiting && !self.is_short(index) {
            self.jobs[index].is_waiting = false;
        }
    }

    /// Keeps waiting holds out of the gap after a job that is ending, if its tenant has had less
    /// time than theirs. Otherwise a caller of short jobs would get only one in for each long run.
    pub(super) fn defer_holds(&mut self, ending: usize, now: Nanos) {
        if self.slots.is_none() || self.jobs[ending].crew.is_empty() {
            return;
        }
        for index in 0..self.jobs.len() {
            let recent = |job: &Job| self.tenants[job.tenant].recent_at(now);
            let (hold, job) = (&self.jobs[index], &self.jobs[ending]);
            if hold.is_waiting
                && hold.terms.priority <= job.terms.priority
                && recent(hold) > recent(job)
                && self.queues_behind(index, ending)
            {
                self.jobs[index].not_before = now + GRACE;
            }
        }
    }

    /// Whether the hold `later` could keep a worker from the job `earlier` by starting first.
    /// A lender never queues behind its borrower.
    pub(super) fn queues_behind(&self, later: usize, earlier: usize) -> bool {
        let (ours, theirs) = (self.stream_of(later), self.stream_of(earlier));
        let is_lent = |cpu: CpuId| theirs.borrowed.contains(cpu) && !ours.borrowed.contains(cpu);
        (ours.cpus.iter()).any(|&cpu| theirs.cpus.contains(&cpu) && !is_lent(cpu))
    }

    /// Counts the slots that a hold has had towards its tenant's recent CPU time.
    pub(super) fn bill_hold(&mut self, index: usize, now: Nanos) {
        let job = &mut self.jobs[index];
        if job.terms.kind != JobKind::Hold || now <= job.billed_at {
            return;
        }
        let since = std::mem::replace(&mut job.billed_at, now);
        if self.slots.is_some() {
            // What is left of the time, had it been charged as it passed.
            let periods = (now - since) as f64 / DECAY_PERIOD as f64;
            let time = DECAY_PERIOD as f64 * (1.0 - DECAY.powf(periods)) / (1.0 - DECAY);
            self.tenants[job.tenant].add_recent(time * job.crew.len() as f64, now);
        }
    }
}
