//! One CPU's place in the pool: its mailbox, its scratch memory, and how its thread sleeps.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Instant;

use coreloom_abi::{CpuId, Error, ErrorKind, Result};
use crossbeam_utils::CachePadded;

use crate::job::Slot;
use crate::sync::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use crate::sync::{fence, park_until, thread, unpoisoned, update};

/// The worker on which a block runs, or in whose place a caller runs it.
pub struct Worker {
    cpu: CpuId,
    pub(crate) tier: usize,
    pub(crate) mailbox: CachePadded<Mailbox>,
    /// The last turn that its thread has read between blocks.
    pub(crate) seen: CachePadded<AtomicU64>,
    /// The time that it, or a guest in its place, has spent on jobs.
    pub(crate) busy: CachePadded<std::sync::atomic::AtomicU64>,
    scratch: CachePadded<std::sync::Mutex<Vec<Line>>>,
    pub(crate) thread: OnceLock<thread::Thread>,
}

/// What the policy has told a worker. Written under the pool's lock, and read without it.
#[derive(Default)]
pub(crate) struct Mailbox {
    /// Changes with every letter.
    pub turn: AtomicU64,
    /// The slot to work on, or null.
    slot: AtomicPtr<Slot>,
    rank: AtomicUsize,
    /// The serial number of the job whose caller computes in the thread's place, or 0.
    pub guest: AtomicU64,
    pub asleep: AtomicBool,
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl Worker {
    pub(crate) fn new(cpu: CpuId, tier: usize) -> Self {
        Self {
            cpu,
            tier,
            mailbox: CachePadded::default(),
            seen: CachePadded::default(),
            busy: CachePadded::default(),
            scratch: CachePadded::default(),
            thread: OnceLock::new(),
        }
    }

    /// The CPU that names it, and that it is pinned to unless the pool floats.
    pub fn cpu(&self) -> CpuId {
        self.cpu
    }

    /// Lends `block` this worker's `bytes` of scratch memory, aligned to 64.
    pub fn with_scratch<T>(
        &self,
        bytes: usize,
        block: impl FnOnce(&mut [u8]) -> Result<T>,
    ) -> Result<T> {
        let mut lines = unpoisoned(self.scratch.lock());
        let needed = bytes.div_ceil(size_of::<Line>());
        if lines.len() < needed {
            *lines = Vec::new();
            lines.try_reserve_exact(needed).map_err(|_| {
                let message = format!("{bytes} bytes of scratch memory cannot be allocated");
                Error::of_kind(ErrorKind::OutOfMemory, message)
            })?;
            lines.resize(needed, Line([0; 64]));
        }
        // SAFETY: the lines hold at least `bytes` initialised bytes, and the guard is ours.
        block(unsafe { std::slice::from_raw_parts_mut(lines.as_mut_ptr().cast(), bytes) })
    }

    /// Frees the scratch memory, unless a block has it.
    pub(crate) fn trim(&self) {
        if let Ok(mut lines) = self.scratch.try_lock() {
            *lines = Vec::new();
        }
    }

    /// Sleeps unless a letter has come since `turn`. It may wake for no reason.
    #[cold]
    pub(crate) fn sleep(&self, turn: u64, deadline: Option<Instant>) {
        self.mailbox.asleep.store(true, Relaxed);
        // Pairs with the fence after posting: we see the letter, or the sender sees `asleep`.
        fence(SeqCst);
        if self.mailbox.turn.load(Relaxed) == turn {
            park_until(deadline);
        }
        self.mailbox.asleep.store(false, Relaxed);
    }
}

impl Mailbox {
    /// Leaves a letter, and returns its turn.
    pub fn post(&self, slot: Option<&Slot>, rank: usize) -> u64 {
        let slot = slot.map_or(std::ptr::null(), std::ptr::from_ref);
        let turn = self.turn.load(Relaxed) + 1;
        update!(self.rank, rank);
        self.slot.store(slot.cast_mut(), Release);
        self.turn.store(turn, Release);
        turn
    }

    /// The turn, and the slot and rank of that letter or of a newer one.
    pub fn read(&self) -> (u64, Option<(&Slot, usize)>) {
        let turn = self.turn.load(Acquire);
        // SAFETY: slots live as long as the pool, and so as long as its mailboxes.
        let slot = unsafe { self.slot.load(Acquire).as_ref() };
        (turn, slot.map(|slot| (slot, self.rank.load(Relaxed))))
    }

    /// Whether the thread has work. Only a hint.
    pub fn has_work(&self) -> bool {
        !self.slot.load(Relaxed).is_null()
    }
}

/// The sleepers that are due to be woken. Each one that wakes helps to wake the rest, so that
/// the time grows with the logarithm of their number.
pub(crate) struct Alarms(Box<[AtomicU64]>);

impl Alarms {
    pub fn new(workers: usize) -> Self {
        Self(
            (0..workers.div_ceil(64))
                .map(|_| AtomicU64::new(0))
                .collect(),
        )
    }

    /// Whoever sets an alarm must [`Alarms::ring`] afterwards.
    pub fn set(&self, cpu: CpuId) {
        self.0[cpu.0 as usize / 64].fetch_or(1 << (cpu.0 % 64), Release);
    }

    #[cold]
    pub fn ring(&self, workers: &[Worker]) {
        for (word, workers) in self.0.iter().zip(workers.chunks(64)) {
            let mut due = word.load(Relaxed);
            while due != 0 {
                let index = due.trailing_zeros();
                let before = word.fetch_and(!(1 << index), Acquire);
                let thread = workers[index as usize].thread.get();
                if let Some(thread) = thread.filter(|_| before >> index & 1 == 1) {
                    thread.unpark();
                }
                due = before & !(1 << index);
            }
        }
    }
}
