//! How long it takes one CPU to reach another: through a cache line, or by waking its thread.

use std::hint::spin_loop;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use coreloom_abi::{CpuId, Result};

use super::median;
use super::rate::on_cpus;

/// The nanoseconds that a cache line takes from `from` to `to`.
pub(super) fn hop_ns(from: CpuId, to: CpuId) -> Result<f64> {
    const ROUND_TRIPS: u64 = 100;
    const SAMPLES: u64 = 200;
    // On a crowded machine the two threads seldom run at once, and this is all that they get.
    const PATIENCE: Duration = Duration::from_secs(1);
    const STOP: u64 = u64::MAX;

    // Odd values are the server's, and even ones the returner's.
    let ball = AtomicU64::new(0);
    let serve = || {
        let (begin, mut samples) = (Instant::now(), Vec::new());
        while samples.len() < SAMPLES as usize && begin.elapsed() < PATIENCE {
            let (start, mut trips) = (Instant::now(), 0);
            while trips < ROUND_TRIPS && (trips % 8 != 1 || begin.elapsed() < PATIENCE) {
                let served = ball.fetch_add(1, AcqRel) + 1;
                while ball.load(Acquire) == served {
                    spin_loop();
                }
                trips += 1;
            }
            samples.push(start.elapsed().as_nanos() as f64 / (2 * trips) as f64);
        }
        ball.store(STOP, Release);
        median(samples)
    };
    let give_back = || loop {
        match ball.load(Acquire) {
            STOP => return 0.0,
            served if served % 2 == 1 => ball.store(served + 1, Release),
            _ => spin_loop(),
        }
    };
    let results = on_cpus(
        &[from, to],
        |index| if index == 0 { serve() } else { give_back() },
    )?;
    Ok(results[0])
}

/// The nanoseconds from a thread on `from` waking one on `to` until that one runs.
pub(super) fn wake_ns(from: CpuId, to: CpuId) -> Result<f64> {
    const SAMPLES: usize = 60;
    // Long enough for the sleeper's CPU to go idle, as it does between requests.
    const PAUSE: Duration = Duration::from_millis(2);

    let (sender, receiver) = channel();
    let receiver = Mutex::new(receiver);
    let wake = || {
        for _ in 0..SAMPLES {
            thread::sleep(PAUSE);
            let _ = sender.send(Instant::now());
        }
        0.0
    };
    let sleep = || {
        let receiver = receiver.lock().expect("only this thread locks it");
        let delay = |sent: Instant| sent.elapsed().as_nanos() as f64;
        median(receiver.iter().take(SAMPLES).map(delay).collect())
    };
    let results = on_cpus(
        &[from, to],
        |index| if index == 0 { wake() } else { sleep() },
    )?;
    Ok(results[1])
}
