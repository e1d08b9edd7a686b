//! The current step of a job, in shared memory: opening it, claiming from it, counting it done.
//!
//! Opening writes one cache line however many workers there are. Shards are never reset: each step
//! counts from a `base` above all that went before.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::policy::{Cut, Nanos, Pace, TIERS};
use crate::sync::{AtomicU64, fence, update};

/// How many shards report to one counter, so that no line is fought over by every worker.
const GROUP: usize = if crate::sync::MODELLED { 1 } else { 16 };

pub(crate) struct Board {
    notice: CachePadded<Notice>,
    /// How far each shard is claimed.
    shards: Box<[CachePadded<AtomicU64>]>,
    groups: Box<[CachePadded<Group>]>,
    /// The grains of the groups that are done.
    done: CachePadded<AtomicU64>,
}

/// The step's description, under a sequence lock.
#[derive(Default)]
#[repr(C)]
struct Notice {
    /// Odd while the rest is being written.
    sequence: AtomicU64,
    base: AtomicU64,
    /// The next step's base.
    end: AtomicU64,
    units: AtomicU64,
    grain: AtomicU64,
    shards: AtomicU64,
    paces: [[AtomicU64; 2]; TIERS],
}

#[derive(Default)]
struct Group {
    done: AtomicU64,
    /// Workers' time that the policy has not been told of.
    unbilled: AtomicU64,
}

/// One worker's copy of a step's description. The step may be long over.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub cut: Cut,
    pub pace: Pace,
    base: u64,
}

impl Step {
    /// How many blocks from the grain `next` on may be added to a claim. They are never a shard's
    /// last, because others would take the shard for finished while some may be given back.
    pub fn most_extra(&self, shard: usize, next: u64) -> u64 {
        match self.pace.most {
            1 => (self.cut.grains(shard..shard + 1).end - next) / 8,
            _ => 0,
        }
    }
}

impl Board {
    pub fn new(workers: usize) -> Self {
        let groups = 0..workers.div_ceil(GROUP);
        Self {
            notice: CachePadded::default(),
            shards: (0..workers).map(|_| CachePadded::default()).collect(),
            groups: groups.map(|_| CachePadded::default()).collect(),
            done: CachePadded::default(),
        }
    }

    /// Publishes a step. Only whoever starts the job, or ended its last step, calls this.
    pub fn open(&self, cut: Cut, paces: [Pace; TIERS]) {
        let notice = &*self.notice;
        let (sequence, base) = (notice.sequence.load(Relaxed), notice.end.load(Relaxed));
        let end = base + cut.grains(0..1).end;
        notice.sequence.store(sequence + 1, Relaxed);
        fence(Release);
        notice.base.store(base, Relaxed);
        notice.end.store(end, Relaxed);
        update!(notice.units, cut.units);
        update!(notice.grain, cut.grain);
        update!(notice.shards, cut.shards as u64);
        for ([sizes, leave_last], pace) in notice.paces.iter().zip(paces) {
            update!(sizes, u64::from(pace.most) << 32 | u64::from(pace.least));
            update!(leave_last, pace.leave_last);
        }
        notice.sequence.store(sequence + 2, Release);
    }

    /// A number that changes whenever a step is opened.
    pub fn sequence(&self) -> u64 {
        self.notice.sequence.load(Acquire)
    }

    /// The step numbered `sequence` for a worker of `tier`, unless it is being replaced.
    pub fn read(&self, sequence: u64, tier: usize) -> Option<Step> {
        let notice = &*self.notice;
        let [sizes, leave_last] = &notice.paces[tier];
        let fields = [
            &notice.base,
            &notice.units,
            &notice.grain,
            &notice.shards,
            sizes,
            leave_last,
        ];
        let [base, units, grain, shards, sizes, leave_last] = fields.map(|word| word.load(Relaxed));
        fence(Acquire);
        let is_whole = sequence.is_multiple_of(2) && notice.sequence.load(Relaxed) == sequence;
        (is_whole && sequence > 0).then(|| Step {
            cut: Cut::new(units, grain, shards as usize),
            pace: Pace {
                most: (sizes >> 32) as u32,
                least: sizes as u32,
                leave_last,
            },
            base,
        })
    }

    /// Claims the next block of a shard, and up to `extra` more. It fails for a step that is over,
    /// because the step could end only once the counter had passed the shard's last grain.
    pub fn claim(&self, step: &Step, shard: usize, rank: usize, extra: u64) -> Option<Range<u64>> {
        let counter = &self.shards[shard];
        let mut seen = counter.load(Relaxed);
        loop {
            let taken = seen.saturating_sub(step.base);
            let mut grains = step.cut.block(shard, taken, rank, step.pace)?;
            grains.end += extra.min(step.most_extra(shard, grains.end));
            let claimed = step.base + taken + (grains.end - grains.start);
            match counter.compare_exchange(seen, claimed, Relaxed, Relaxed) {
                Ok(_) => return Some(grains),
                Err(newer) => seen = newer,
            }
        }
    }

    /// Opens the extra blocks at the end of a claim to everybody again, unless somebody has
    /// claimed what follows them.
    pub fn give_back(&self, step: &Step, shard: usize, grains: Range<u64>) -> bool {
        let first = step.cut.grains(shard..shard + 1).start;
        let [held, kept] = [grains.end, grains.start].map(|grain| step.base + (grain - first));
        (self.shards[shard].compare_exchange(held, kept, Relaxed, Relaxed)).is_ok()
    }

    /// Gives up claims on `grains` of a shard, which have run. True if they were the step's
    /// last, which makes the caller the opener of the next.
    pub fn report(&self, cut: &Cut, shard: usize, grains: u64) -> bool {
        let reaches = |counter: &AtomicU64, count: u64, shards: Range<usize>| {
            let all = cut.grains(shards);
            let total = all.end - all.start;
            let is_last = counter.fetch_add(count, AcqRel) + count == total;
            is_last.then(|| counter.store(0, Relaxed)).map(|()| total)
        };
        let first = shard - shard % GROUP;
        let group = first..cut.shards.min(first + GROUP);
        reaches(&self.groups[shard / GROUP].done, grains, group).is_some_and(|total| {
            cut.shards <= GROUP || reaches(&self.done, total, 0..cut.shards).is_some()
        })
    }

    /// Whether others have reports to make before one of `grains` would be the step's last.
    /// Only a hint, and false for a step that has several groups.
    pub fn awaits_others(&self, cut: &Cut, grains: u64) -> bool {
        let total = cut.grains(0..cut.shards).end;
        cut.shards <= GROUP && self.groups[0].done.load(Relaxed) + grains < total
    }

    /// Records a worker's time, on the line that its next report will need anyway.
    pub fn bill(&self, shard: usize, time: Nanos) {
        if time > 0 {
            self.groups[shard / GROUP].unbilled.fetch_add(time, Relaxed);
        }
    }

    pub fn take_bill(&self) -> Nanos {
        let billed = self.groups.iter().filter(|g| g.unbilled.load(Relaxed) > 0);
        billed.map(|group| group.unbilled.swap(0, Relaxed)).sum()
    }
}
