//! The right of a caller to keep its loop's job, and so its crew, for its next loop.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::policy::JobId;
use crate::sync::AtomicU64;

const NONE: u64 = 0;
const PAUSED: u64 = 1;

/// Twice the serial number of a slot's job, plus [`PAUSED`] between its caller's loops.
#[derive(Default)]
pub(crate) struct Lease(CachePadded<AtomicU64>);

impl Lease {
    /// Called under the pool's lock, as the job starts.
    pub fn grant(&self, job: JobId) {
        self.0.store(2 * job.serial, Relaxed);
    }

    /// Called by the opener. If true, it has given that role up until it resumes.
    pub fn pause(&self, job: JobId) -> bool {
        let held = 2 * job.serial;
        (self
            .0
            .compare_exchange(held, held + PAUSED, Release, Relaxed))
        .is_ok()
    }

    /// If true, the caller is the opener again.
    pub fn resume(&self, job: JobId) -> bool {
        let held = 2 * job.serial;
        (self
            .0
            .compare_exchange(held + PAUSED, held, Relaxed, Relaxed))
        .is_ok()
    }

    /// Called under the lock. If true, the job was paused, and the caller must end it.
    pub fn revoke(&self) -> bool {
        self.0.swap(NONE, Acquire) & PAUSED != 0
    }

    /// Only a hint.
    pub fn is_paused(&self) -> bool {
        self.0.load(Relaxed) & PAUSED != 0
    }
}
