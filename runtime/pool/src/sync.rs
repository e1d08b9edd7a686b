//! What the protocol is built from: the standard library's primitives, or loom's under test.

use std::time::Instant;

pub(crate) use backend::*;

use crate::policy::Nanos;

#[cfg(not(all(test, feature = "loom")))]
mod backend {
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
    pub(crate) use std::sync::{Mutex, MutexGuard};
    pub(crate) use std::thread;

    /// Whether loom runs the threads. There is then no clock, no spinning and no OS.
    pub(crate) const MODELLED: bool = false;

    pub(crate) fn park_until(deadline: Option<super::Instant>) {
        match deadline {
            Some(end) => thread::park_timeout(end.saturating_duration_since(super::Instant::now())),
            None => thread::park(),
        }
    }

    /// The standard cell, with the interface of loom's.
    #[derive(Default)]
    pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub fn new(value: T) -> Self {
            Self(value.into())
        }

        pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
            read(self.0.get())
        }

        pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
            write(self.0.get())
        }
    }
}

#[cfg(all(test, feature = "loom"))]
mod backend {
    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
    pub(crate) use loom::sync::{Mutex, MutexGuard};
    pub(crate) use loom::thread;

    pub(crate) const MODELLED: bool = true;

    pub(crate) fn park_until(_: Option<super::Instant>) {
        thread::park();
    }
}

/// A relaxed store, by a word's only writer, that is skipped if it would change nothing. That
/// leaves the line in its readers' caches, and gives loom fewer stale values to try.
macro_rules! update {
    ($word:expr, $value:expr) => {{
        let (word, value) = (&$word, $value);
        if word.load(Relaxed) != value {
            word.store(value, Relaxed);
        }
    }};
}
pub(crate) use update;

/// Nobody panics while changing what these locks guard, so poison says nothing.
pub(crate) fn unpoisoned<T>(result: std::sync::LockResult<T>) -> T {
    result.unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The policy's time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock(Instant);

impl Clock {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    pub fn now(self) -> Nanos {
        if MODELLED { 0 } else { self.at(Instant::now()) }
    }

    pub fn at(self, time: Instant) -> Nanos {
        let nanos = time.saturating_duration_since(self.0).as_nanos();
        nanos.min(u128::from(Nanos::MAX - 1)) as Nanos
    }
}

/// A busy wait that is bounded in time.
pub(crate) struct Spin {
    limit: Nanos,
    rounds: u32,
    elapsed: Nanos,
    /// When it first read the clock, and when it next offers its CPU.
    times: Option<(Nanos, Nanos)>,
}

impl Spin {
    /// A thread that has just been woken on this CPU waits no longer than this for the spinner.
    const YIELD_EVERY: Nanos = 20_000;

    pub fn new(limit: Nanos) -> Self {
        Self {
            limit,
            rounds: 0,
            elapsed: 0,
            times: None,
        }
    }

    /// Whether it had gone on for `time` when it last read the clock.
    pub fn has_lasted(&self, time: Nanos) -> bool {
        self.elapsed >= time
    }

    /// Pauses for a moment, or says that the time is up.
    pub fn pause(&mut self, clock: Clock) -> bool {
        if MODELLED {
            return false;
        }
        std::hint::spin_loop();
        self.rounds = self.rounds.wrapping_add(1);
        if !self.rounds.is_multiple_of(32) {
            return true;
        }
        let now = clock.now();
        let (start, offer) = self.times.get_or_insert((now, now + Self::YIELD_EVERY));
        self.elapsed = now - *start;
        if self.elapsed >= self.limit {
            return false;
        }
        if now >= *offer {
            thread::yield_now();
            *offer = now + Self::YIELD_EVERY;
        }
        true
    }
}
