//! Decoding and encoding that take long, done where they hold up no other client's request.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use coreloom_abi::Priority;
use tokio::sync::oneshot;

use crate::fault::{Cause, Result};
use crate::lock;
use crate::ticket::Ticket;

/// The most urgent first, and then the oldest.
type Place = (Reverse<Priority>, u64);
type Jobs = Mutex<BTreeMap<Place, Box<dyn FnOnce() + Send>>>;

#[derive(Default)]
pub struct Backlog {
    jobs: Arc<Jobs>,
    count: AtomicU64,
}

impl Backlog {
    /// Does `work` on another thread, by the ticket's priority and within its timeout.
    pub async fn run<T: Send + 'static>(
        &self,
        ticket: &Ticket,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, result) = oneshot::channel();
        let place = (Reverse(ticket.priority), self.count.fetch_add(1, Relaxed));
        lock(&self.jobs).insert(place, Box::new(move || _ = done.send(work())));
        let _waiting = Waiting(&self.jobs, place);
        // Tokio's queue is first come, first served, so a thread picks its job only when it is free.
        let jobs = self.jobs.clone();
        tokio::task::spawn_blocking(move || {
            let first = lock(&jobs).pop_first();
            if let Some((_, job)) = first {
                job();
            }
        });
        let panicked = |_| Cause::Failed.because("the server failed on this request");
        ticket.in_time(result).await?.map_err(panicked)?
    }
}

/// A job that has not begun is given up with its request, and frees what it holds.
struct Waiting<'a>(&'a Jobs, Place);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(self.0).remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use coreloom_host::config::ByteSize;

    use super::*;
    use crate::budget::Budget;

    #[test]
    fn urgent_jobs_go_first_and_late_ones_are_given_up() {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder
            .max_blocking_threads(1)
            .enable_time()
            .build()
            .unwrap();
        let (release, released) = std::sync::mpsc::channel::<()>();
        runtime.spawn_blocking(move || released.recv());

        let (backlog, order) = (Backlog::default(), Arc::new(Mutex::new(Vec::new())));
        let run = async |name, priority, timeout| {
            let mut ticket = Ticket::new(&Budget::new(ByteSize(0)), priority);
            ticket.timeout = timeout;
            let order = order.clone();
            let work = move || {
                lock(&order).push(name);
                Ok(())
            };
            backlog.run(&ticket, work).await
        };
        let late = async {
            let fault = run("late", Priority::High, Some(Duration::from_millis(1))).await;
            drop(release);
            assert_eq!(fault.unwrap_err().cause, Cause::Timeout);
        };
        let results = runtime.block_on(async {
            tokio::join!(
                biased;
                run("low", Priority::Low, None),
                run("older", Priority::Medium, None),
                run("newer", Priority::Medium, None),
                run("high", Priority::High, None),
                late,
            )
        });
        assert_eq!(results, (Ok(()), Ok(()), Ok(()), Ok(()), ()));
        assert_eq!(*lock(&order), ["high", "older", "newer", "low"]);
    }
}
