//! The memory budget: weights, requests' working memory, and what devices keep between requests.
//!
//! A request is measured against the weights and the requests that are at least as urgent. If the
//! rest are in its way, they are stopped, which frees their memory within a block.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use coreloom_abi::Priority;

use super::{Compiled, Flight};
use crate::config::ByteSize;
use crate::threads::lock;
use crate::{Error, ErrorKind, Result};

/// What a host's memory budget is spent on, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    pub limit: Option<u64>,
    pub weights: u64,
    /// What running requests use.
    pub working: u64,
    /// What devices keep for the next request, until they have been idle for a few seconds.
    pub kept: u64,
}

#[derive(Default)]
pub struct Ledger {
    books: Mutex<Books>,
    kept: AtomicU64,
    /// The total has passed the limit, and [`Ledger::make_room`] has not run since.
    is_over: AtomicBool,
    /// Something large has been freed that the allocator may still hold.
    has_freed: AtomicBool,
    compiled: Mutex<Vec<Weak<Compiled>>>,
}

#[derive(Default)]
struct Books {
    limit: Option<u64>,
    weights: u64,
    /// By priority.
    working: [u64; 3],
    accounts: Vec<Entry>,
    free_accounts: Vec<usize>,
}

#[derive(Default)]
struct Entry {
    priority: Priority,
    bytes: u64,
    flight: Weak<Flight>,
}

/// Some of one flight's working memory. Dropping it gives that back.
pub struct Account {
    ledger: Arc<Ledger>,
    index: usize,
}

/// One compiled partition's weights. Dropping it gives them back.
pub struct Booking {
    ledger: Arc<Ledger>,
    bytes: u64,
}

impl Books {
    /// What would be left in use if everything less urgent were stopped.
    fn ahead_of(&self, priority: Priority) -> u64 {
        self.weights + self.working[priority as usize..].iter().sum::<u64>()
    }
}

impl Ledger {
    pub fn set_limit(&self, limit: Option<u64>) {
        let mut books = lock(&self.books);
        books.limit = limit;
        self.note_total(&books);
    }

    pub fn usage(&self) -> MemoryUse {
        let books = lock(&self.books);
        MemoryUse {
            limit: books.limit,
            weights: books.weights,
            working: books.working.iter().sum(),
            kept: self.kept.load(Relaxed),
        }
    }

    pub(super) fn open(self: &Arc<Self>, flight: &Arc<Flight>) -> Account {
        let mut books = lock(&self.books);
        let index = books.free_accounts.pop().unwrap_or(books.accounts.len());
        if index == books.accounts.len() {
            books.accounts.push(Entry::default());
        }
        books.accounts[index] = Entry {
            priority: flight.terms.priority,
            bytes: 0,
            flight: Arc::downgrade(flight),
        };
        let ledger = self.clone();
        Account { ledger, index }
    }

    pub(super) fn booking(self: &Arc<Self>) -> Booking {
        let ledger = self.clone();
        Booking { ledger, bytes: 0 }
    }

    pub(super) fn watch(&self, compiled: &Arc<Compiled>) {
        lock(&self.compiled).push(Arc::downgrade(compiled));
    }

    /// Notes that a device now keeps `after` bytes where it kept `before`.
    pub(super) fn keep(&self, before: u64, after: u64) {
        if before != after {
            self.kept.fetch_add(after.wrapping_sub(before), Relaxed);
        }
    }

    /// Gets back under the limit. It calls devices, so it is never called from inside one.
    pub fn make_room(&self) {
        if !self.is_over.load(Relaxed) || !self.is_over.swap(false, Relaxed) {
            return;
        }
        self.all_compiled().iter().for_each(|each| each.trim());
        let why = "it was stopped to leave the memory budget to more urgent work";
        for flight in self.in_the_way().iter().filter_map(Weak::upgrade) {
            flight.stop(Error::new(ErrorKind::OutOfMemory, why));
        }
    }

    /// Frees what devices keep: all of it, or that of those which have been idle through several
    /// calls. True if memory has been freed since the last call.
    pub fn trim(&self, only_idle: bool) -> bool {
        for compiled in self.all_compiled() {
            if !only_idle || compiled.has_gone_cold() {
                compiled.trim();
                self.has_freed.store(true, Relaxed);
            }
        }
        self.has_freed.swap(false, Relaxed)
    }

    fn all_compiled(&self) -> Vec<Arc<Compiled>> {
        let mut compiled = lock(&self.compiled);
        compiled.retain(|each| each.strong_count() > 0);
        compiled.iter().filter_map(Weak::upgrade).collect()
    }

    /// The least urgent flights, without which the rest fits.
    fn in_the_way(&self) -> Vec<Weak<Flight>> {
        let books = lock(&self.books);
        let limit = books.limit.unwrap_or(u64::MAX);
        let mut excess = books.ahead_of(Priority::Low).saturating_sub(limit);
        let mut entries: Vec<&Entry> = books.accounts.iter().filter(|e| e.bytes > 0).collect();
        entries.sort_by_key(|entry| (entry.priority, Reverse(entry.bytes)));
        let needed = entries.into_iter().take_while(|entry| {
            let before = excess;
            excess = excess.saturating_sub(entry.bytes);
            before > 0
        });
        needed.map(|entry| entry.flight.clone()).collect()
    }

    fn note_total(&self, books: &Books) {
        let total = books.ahead_of(Priority::Low);
        if total.saturating_add(self.kept.load(Relaxed)) > books.limit.unwrap_or(u64::MAX) {
            self.is_over.store(true, Relaxed);
        }
    }

    /// Says what the budget is, after a refusal.
    pub(super) fn explain(&self, error: Error) -> Error {
        let usage = self.usage();
        let Some(limit) = usage.limit else {
            return error;
        };
        let [limit, weights, working] = [limit, usage.weights, usage.working].map(ByteSize);
        let facts = format!("of {limit}, weights take {weights} and other requests {working}");
        Error::new(error.kind(), format!("{error}; {facts}"))
    }
}

impl Account {
    pub fn try_reserve(&self, bytes: u64) -> bool {
        let mut books = lock(&self.ledger.books);
        let priority = books.accounts[self.index].priority;
        // Without a limit, what no machine has is still refused, so that the sums cannot overflow.
        if books.ahead_of(priority).saturating_add(bytes) > books.limit.unwrap_or(1 << 60) {
            return false;
        }
        books.accounts[self.index].bytes += bytes;
        books.working[priority as usize] += bytes;
        self.ledger.note_total(&books);
        true
    }

    pub fn shrink_to(&self, bytes: u64) {
        self.shrink(&mut lock(&self.ledger.books), bytes);
    }

    fn shrink(&self, books: &mut Books, bytes: u64) {
        let entry = &mut books.accounts[self.index];
        let freed = entry.bytes.saturating_sub(bytes);
        entry.bytes -= freed;
        books.working[entry.priority as usize] -= freed;
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let mut books = lock(&self.ledger.books);
        self.shrink(&mut books, 0);
        books.accounts[self.index].flight = Weak::new();
        books.free_accounts.push(self.index);
    }
}

impl Booking {
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Books `bytes` in place of what it had, under the `limit` of the config that is loading.
    pub fn resize(&mut self, bytes: u64, priority: Priority, limit: Option<u64>) -> Result<()> {
        let mut books = lock(&self.ledger.books);
        let (others, limit) = (
            books.ahead_of(priority) - self.bytes,
            limit.unwrap_or(1 << 60),
        );
        if others.saturating_add(bytes) > limit {
            let [bytes, limit, others] = [bytes, limit, others].map(ByteSize);
            let message = format!(
                "its {bytes} of weights would exceed the memory budget of {limit}, \
                 of which {others} is in use"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        books.weights = books.weights - self.bytes + bytes;
        self.bytes = bytes;
        self.ledger.note_total(&books);
        drop(books);
        self.ledger.make_room();
        Ok(())
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        lock(&self.ledger.books).weights -= self.bytes;
        self.ledger.has_freed.store(true, Relaxed);
    }
}
