//! How long a worker with no job spins before it sleeps.
//!
//! A client that sends one request after another needs some hundred microseconds in between.
//! Sleeping through those costs it the wake of every worker, and of their CPUs.

use super::{Nanos, SPIN_IDLE, SPIN_IN_JOB};

/// Waiting beyond [`SPIN_IDLE`] may take one part in so many of the work before it.
const WORK_PER_WAIT: Nanos = 8;

/// What one worker remembers of its last pause and its last stretch of work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Patience {
    idle_since: Option<Nanos>,
    busy_since: Option<Nanos>,
    last_pause: Option<Nanos>,
}

impl Patience {
    /// The worker has a job.
    pub fn work(&mut self, now: Nanos) {
        if self.busy_since.is_none() {
            self.last_pause = self.idle_since.map(|since| now - since);
            self.busy_since = Some(now);
        }
    }

    /// The worker has none. It spins for longer only if that would have bridged its last pause.
    pub fn idle(&mut self, now: Nanos) -> Nanos {
        let Some(since) = self.busy_since.take() else {
            return SPIN_IDLE;
        };
        self.idle_since = Some(now);
        let longer = ((now - since) / WORK_PER_WAIT).clamp(SPIN_IDLE, SPIN_IN_JOB);
        match self.last_pause {
            Some(pause) if (SPIN_IDLE..longer).contains(&pause) => longer,
            _ => SPIN_IDLE,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The spin after each of some jobs, given as the pause before it and its length. All in µs.
    fn spins<const N: usize>(jobs: [(Nanos, Nanos); N]) -> [Nanos; N] {
        let (mut patience, mut now) = (Patience::default(), 0);
        jobs.map(|(pause, length)| {
            patience.work(now + 1000 * pause);
            now += 1000 * (pause + length);
            patience.work(now - 1);
            let spin = patience.idle(now);
            assert_eq!(patience.idle(now + 1), SPIN_IDLE);
            spin / 1000
        })
    }

    #[test]
    fn a_worker_waits_longer_only_while_that_pays() {
        let jobs = [400, 400, 400, 5000, 400, 20].map(|pause| (pause, 4000));
        assert_eq!(spins(jobs), [100, 500, 500, 100, 500, 100]);
    }

    #[test]
    fn the_wait_is_bounded_by_the_work_and_by_a_millisecond() {
        let jobs = [(0, 10), (400, 3000), (900, 60_000), (1100, 60_000)];
        assert_eq!(spins(jobs), [100, 100, 1000, 100]);
    }
}
