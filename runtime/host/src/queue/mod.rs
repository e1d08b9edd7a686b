//! Which of a model's requests starts next, and with which others. It has no threads and no
//! clock, so that the host and the simulator make the same decisions.
//!
//! After every [`Line::push`] and [`Line::finished`], and at [`Line::wake_at`], the driver calls
//! [`Line::next`] until that gives nothing.

mod lanes;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroUsize;
use std::time::Duration;

use coreloom_abi::Priority;
use coreloom_pool::policy::Nanos;

use crate::config::{Batch, ModelConfig, Queue, WhenFull, WhenLate};
pub use lanes::{Capacity, optimal_requests, streams};

const MOST_URGENT_FIRST: [Priority; 3] = [Priority::High, Priority::Medium, Priority::Low];

/// What a model's config and place mean for its queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    pub queue: Queue,
    pub batch: Option<Batch>,
    /// How many requests, or batches, of one priority run at once.
    pub lanes: usize,
    /// The most that the application keeps in flight.
    pub requests: Option<NonZeroUsize>,
}

impl Rules {
    pub fn new(config: &ModelConfig, capacity: Capacity) -> Self {
        Self {
            queue: config.queue,
            batch: capacity.batch_under(config),
            lanes: capacity.lanes_under(config),
            requests: config.requests,
        }
    }
}

/// A request that waits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry<T> {
    pub priority: Priority,
    pub submitted: Nanos,
    pub deadline: Option<Nanos>,
    /// `None` if it must run alone.
    pub rows: Option<Rows>,
    pub item: T,
}

/// What a request adds to a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    pub count: usize,
    /// Equal for requests whose inputs differ on axis 0 only.
    pub kind: u64,
}

/// A request's place in the line. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    priority: Reverse<Priority>,
    deadline: Nanos,
    submitted: Nanos,
    serial: u64,
}

/// What became of a new request.
#[derive(Debug, PartialEq, Eq)]
pub enum Admission<T> {
    Accepted(Key),
    /// It was accepted, and this other one is dropped to make room.
    Displaced(Key, Entry<T>),
    Refused(Entry<T>),
}

/// Where a request or a batch runs. A more urgent one may start on the same lane, and then takes
/// its workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    pub lane: usize,
    pub priority: Priority,
}

/// What the driver must do.
#[derive(Debug, PartialEq, Eq)]
pub enum Action<T> {
    /// Run these as one. The first has the earliest deadline.
    Start(Seat, Vec<Entry<T>>),
    /// Fail this as late.
    Expire(Entry<T>),
}

/// One model's waiting requests, and its lanes.
#[derive(Debug)]
pub struct Line<T> {
    rules: Rules,
    waiting: BTreeMap<Key, Entry<T>>,
    /// For each lane, a bit for each priority that runs there.
    taken: Vec<u8>,
    last_serial: u64,
    wake_at: Option<Nanos>,
}

/// Requests that could run as one.
#[derive(Default)]
struct Group {
    keys: Vec<Key>,
    rows: usize,
    /// When it stops waiting for more.
    due: Nanos,
    is_full: bool,
}

impl<T> Line<T> {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            waiting: BTreeMap::new(),
            taken: vec![0; rules.lanes],
            last_serial: 0,
            wake_at: None,
        }
    }

    /// Requests that were accepted under the old rules stay.
    pub fn set_rules(&mut self, rules: Rules) {
        self.rules = rules;
        self.taken.resize(self.taken.len().max(rules.lanes), 0);
    }

    /// Lets no batch wait for company, until new rules are set.
    pub fn stop_gathering(&mut self) {
        if let Some(batch) = &mut self.rules.batch {
            batch.wait = Duration::ZERO;
        }
    }

    pub fn contains(&self, key: Key) -> bool {
        self.waiting.contains_key(&key)
    }

    /// How many requests wait.
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// How many wait beyond the limit. Under [`WhenFull::Wait`], so many submitters are held up.
    pub fn excess(&self) -> usize {
        self.len().saturating_sub(self.rules.queue.max.get())
    }

    /// Adds a request. A full queue never keeps a less urgent one in its stead.
    pub fn push(&mut self, entry: Entry<T>) -> Admission<T> {
        if !self.is_full() || self.rules.queue.when_full == WhenFull::Wait {
            return Admission::Accepted(self.put_back(entry));
        }
        match self.victim(entry.priority).and_then(|key| self.remove(key)) {
            Some(dropped) => Admission::Displaced(self.put_back(entry), dropped),
            None => Admission::Refused(entry),
        }
    }

    /// Adds a request that has been accepted before, whatever the limit.
    pub fn put_back(&mut self, entry: Entry<T>) -> Key {
        self.last_serial += 1;
        let key = Key {
            priority: Reverse(entry.priority),
            deadline: entry.deadline.unwrap_or(Nanos::MAX),
            submitted: entry.submitted,
            serial: self.last_serial,
        };
        self.waiting.insert(key, entry);
        key
    }

    /// Takes a request out, if it still waits.
    pub fn remove(&mut self, key: Key) -> Option<Entry<T>> {
        self.waiting.remove(&key)
    }

    /// Takes every waiting request out.
    pub fn drain(&mut self) -> impl Iterator<Item = Entry<T>> + use<T> {
        std::mem::take(&mut self.waiting).into_values()
    }

    /// Frees the seat of a request or a batch that has ended.
    pub fn finished(&mut self, seat: Seat) {
        self.taken[seat.lane] &= !bit(seat.priority);
    }

    pub fn next(&mut self, now: Nanos) -> Option<Action<T>> {
        self.wake_at = None;
        if self.is_empty() {
            return None;
        }
        if let Some(key) = self.next_to_expire() {
            if key.deadline <= now {
                return self.remove(key).map(Action::Expire);
            }
            self.wake_at = Some(key.deadline);
        }
        for priority in MOST_URGENT_FIRST {
            let lanes = self.taken[..self.rules.lanes].iter().enumerate();
            let (lane, taken) = lanes.min_by_key(|(_, taken)| **taken)?;
            if *taken >= bit(priority) {
                return None;
            }
            if let Some(keys) = self.ready(priority, now) {
                self.taken[lane] |= bit(priority);
                let entries = keys.into_iter().filter_map(|key| self.remove(key));
                return Some(Action::Start(Seat { lane, priority }, entries.collect()));
            }
        }
        None
    }

    /// When [`Line::next`], which has just given nothing, may have something without other cause.
    pub fn wake_at(&self) -> Option<Nanos> {
        self.wake_at
    }

    fn is_full(&self) -> bool {
        self.len() >= self.rules.queue.max.get()
    }

    fn of(&self, priority: Priority) -> impl Iterator<Item = (&Key, &Entry<T>)> {
        let first = Key {
            priority: Reverse(priority),
            deadline: 0,
            submitted: 0,
            serial: 0,
        };
        let rest = self.waiting.range(first..);
        rest.take_while(move |(key, _)| key.priority == first.priority)
    }

    /// The request that gives its place to one of `priority`.
    fn victim(&self, priority: Priority) -> Option<Key> {
        let (&last, _) = self.waiting.last_key_value()?;
        let lowest = last.priority.0;
        if self.rules.queue.when_full == WhenFull::DropOldest && lowest <= priority {
            let keys = self.of(lowest).map(|(key, _)| *key);
            return keys.min_by_key(|key| (key.submitted, key.serial));
        }
        (lowest < priority).then_some(last)
    }

    fn next_to_expire(&self) -> Option<Key> {
        if self.rules.queue.when_late == WhenLate::Run {
            return None;
        }
        let firsts = MOST_URGENT_FIRST.map(|priority| self.of(priority).next());
        let keys = firsts.into_iter().flatten().map(|(key, _)| *key);
        let timed = keys.filter(|key| key.deadline != Nanos::MAX);
        timed.min_by_key(|key| key.deadline)
    }

    /// The first request or batch of `priority` that need not wait for company any longer.
    fn ready(&mut self, priority: Priority, now: Nanos) -> Option<Vec<Key>> {
        let Some(batch) = self.rules.batch else {
            return self.of(priority).next().map(|(key, _)| vec![*key]);
        };
        // Nobody can join a full queue, and nobody is left to if all that are ever in flight wait.
        let in_flight = self.rules.requests.map_or(usize::MAX, NonZeroUsize::get);
        let is_everyone_here = self.is_full() || self.len() >= in_flight;
        for group in self.groups(priority, batch) {
            let has_its_share = group.keys.len() >= in_flight / self.rules.lanes;
            if group.is_full || has_its_share || is_everyone_here || group.due <= now {
                return Some(group.keys);
            }
            self.wake_at = Some(self.wake_at.map_or(group.due, |at| at.min(group.due)));
        }
        None
    }

    /// The first batch of each kind, in the order of their first requests.
    fn groups(&self, priority: Priority, batch: Batch) -> Vec<Group> {
        let (mut groups, mut by_kind) = (Vec::<Group>::new(), HashMap::new());
        for (&key, entry) in self.of(priority) {
            let count = entry.rows.map_or(usize::MAX, |rows| rows.count);
            let kind = entry.rows.map(|rows| rows.kind);
            let index = *by_kind.entry(kind).or_insert(groups.len());
            if index == groups.len() {
                groups.push(Group::default());
                groups[index].due = Nanos::MAX;
            }
            let group = &mut groups[index];
            let rows = group.rows.saturating_add(count);
            if !group.is_full && (group.keys.is_empty() || rows <= batch.max.get()) {
                group.keys.push(key);
                (group.rows, group.due) = (rows, group.due.min(patience(key, batch)));
            }
            group.is_full |= rows >= batch.max.get();
            if groups[0].is_full {
                break;
            }
        }
        groups
    }
}

/// Until when a request waits for company: at most half of the time to its deadline.
fn patience(key: Key, batch: Batch) -> Nanos {
    let half = key.deadline.saturating_sub(key.submitted) / 2;
    key.submitted + half.min(batch.wait.as_nanos() as Nanos)
}

fn bit(priority: Priority) -> u8 {
    1 << priority as u8
}
