//! How fast pinned threads get through a piece of work, all at once.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use coreloom_abi::{CpuId, CpuSet, Error, Result};

use super::{Kernel, median};

/// Does a little work, and returns how much: operations or bytes.
pub(super) type Work = Box<dyn FnMut() -> u64>;

/// Shorter than the kernel's time slice, so that most samples miss other programs' turns.
const SAMPLE: Duration = Duration::from_micros(500);
/// The first third lets the clock and the caches settle.
const SAMPLES: usize = 150;

/// The work a nanosecond of a thread on each of `cpus`, while all of them run.
pub(super) fn rates(cpus: &[CpuId], make: Kernel<'_>) -> Result<Vec<f64>> {
    let (unready, unfinished) = (AtomicUsize::new(cpus.len()), AtomicUsize::new(cpus.len()));
    let run = |_| {
        let mut work = make();
        keep_busy(&mut work, &unready);
        let samples: Vec<f64> = (0..SAMPLES).map(|_| sample(&mut work)).collect();
        keep_busy(&mut work, &unfinished);
        median(samples[SAMPLES / 3..].to_vec())
    };
    on_cpus(cpus, run)
}

/// Counts this thread out of `waiting`, and works on until the others are out too.
fn keep_busy(work: &mut Work, waiting: &AtomicUsize) {
    waiting.fetch_sub(1, Relaxed);
    while waiting.load(Relaxed) > 0 {
        work();
    }
}

fn sample(work: &mut Work) -> f64 {
    let (start, mut done) = (Instant::now(), 0);
    loop {
        done += work();
        let elapsed = start.elapsed();
        if elapsed >= SAMPLE {
            return done as f64 / elapsed.as_nanos() as f64;
        }
    }
}

/// Runs `task(index)` on a new thread on each of `cpus`: on all of them, or if one cannot be
/// started or pinned, on none.
pub(super) fn on_cpus<T: Send>(cpus: &[CpuId], task: impl Fn(usize) -> T + Sync) -> Result<Vec<T>> {
    let go = std::sync::OnceLock::new();
    let (report, reports) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        let start = |(index, &cpu): (usize, &CpuId)| {
            let (report, go, task) = (report.clone(), &go, &task);
            let body = move || {
                let pinned = coreloom_pool::os::confine_this_thread(&CpuSet::from_iter([cpu]));
                let _ =
                    report.send(pinned.map_err(|e| Error::new(e).context(format!("CPU {cpu}"))));
                bool::then(*go.wait(), || task(index))
            };
            (thread::Builder::new().spawn_scoped(scope, body)).map_err(Error::new)
        };
        let threads: Result<Vec<_>> = cpus.iter().enumerate().map(start).collect();
        let all_pinned = |threads| {
            reports
                .iter()
                .take(cpus.len())
                .try_for_each(|r| r)
                .map(|()| threads)
        };
        let threads: Result<Vec<_>> = threads.and_then(all_pinned);
        go.get_or_init(|| threads.is_ok());
        let threads = threads.map_err(|error| error.context("cannot start a thread to measure"))?;
        let join = |thread: thread::ScopedJoinHandle<'_, Option<T>>| {
            (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        Ok(threads.into_iter().filter_map(join).collect())
    })
}
