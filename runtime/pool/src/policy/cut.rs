//! Dividing one step among a crew: a home shard each, and blocks that shrink towards its end.

use std::ops::Range;

use super::{Pace, Split, TIERS};

/// One step's units as contiguous shards, one for each worker that takes part.
///
/// A worker walks its own shard in ascending order, then helps with the next ones in turn. So it
/// keeps the same rows from step to step, and seldom touches another worker's counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    pub(crate) units: u64,
    pub(crate) grain: u64,
    pub(crate) shards: usize,
    /// The first `longer` shards have one grain more than `length`.
    length: u64,
    longer: u64,
}

impl Cut {
    pub(crate) fn new(units: u64, grain: u64, shards: usize) -> Self {
        let grains = units.div_ceil(grain);
        Self {
            units,
            grain,
            shards,
            length: grains / shards as u64,
            longer: grains % shards as u64,
        }
    }

    /// The cut of `split` for a crew whose rank 0 is of `lead_tier`, and each tier's pace.
    pub(crate) fn of(split: &Split, crew: usize, lead_tier: usize) -> (Self, [Pace; TIERS]) {
        let mut paces = split.paces;
        // There is nobody faster for these to leave the end to.
        for pace in &mut paces[..=lead_tier.min(TIERS - 1)] {
            pace.leave_last = 0;
        }
        let grains = split.units.div_ceil(split.grain);
        let shards = split.width.min(crew).min(grains).max(1);
        let cut = Self::new(split.units as u64, split.grain as u64, shards);
        (cut, paces)
    }

    /// How many workers take part: those of the lowest ranks.
    pub fn shards(&self) -> usize {
        self.shards
    }

    /// The grains of some neighbouring shards.
    pub(crate) fn grains(&self, shards: Range<usize>) -> Range<u64> {
        let start = |shard: usize| shard as u64 * self.length + self.longer.min(shard as u64);
        start(shards.start)..start(shards.end)
    }

    /// The shards in the order in which the worker of `rank` visits them.
    pub(crate) fn tour(&self, rank: usize) -> impl Iterator<Item = usize> + use<> {
        (rank..self.shards).chain(0..rank)
    }

    /// The grains that the worker of `rank` claims from `shard`, of which `taken` are gone.
    pub(crate) fn block(
        &self,
        shard: usize,
        taken: u64,
        rank: usize,
        pace: Pace,
    ) -> Option<Range<u64>> {
        let grains = self.grains(shard..shard + 1);
        let left = (grains.end - grains.start).checked_sub(taken)?;
        // At home, the other shards are taken to be as far along. Abroad, they have run out.
        let in_step = left.saturating_mul(if shard == rank { self.shards as u64 } else { 1 });
        if left == 0 || (rank > 0 && in_step <= pace.leave_last) {
            return None;
        }
        // Taking half leaves something for whoever runs out first.
        let share = if self.shards > 1 { left / 2 } else { left };
        let size = share.clamp(pace.least.into(), pace.most.into()).min(left);
        Some(grains.start + taken..grains.start + taken + size)
    }

    pub(crate) fn units(&self, grains: Range<u64>) -> Range<usize> {
        let unit = |grain: u64| grain.saturating_mul(self.grain).min(self.units) as usize;
        unit(grains.start)..unit(grains.end)
    }
}

/// A step being claimed on one thread, block for block as the pool's workers would claim it.
#[derive(Clone, Debug)]
pub struct Claims {
    cut: Cut,
    paces: [Pace; TIERS],
    taken: Vec<u64>,
    left: u64,
}

impl Claims {
    /// Opens a step for `crew` workers, of whom rank 0 is of the machine's tier `lead_tier`.
    pub fn new(split: &Split, crew: usize, lead_tier: u32) -> Self {
        let (cut, paces) = Cut::of(split, crew, lead_tier as usize);
        Self {
            cut,
            paces,
            taken: vec![0; cut.shards],
            left: cut.grains(0..cut.shards).end,
        }
    }

    pub fn cut(&self) -> &Cut {
        &self.cut
    }

    /// Whether every unit is claimed.
    pub fn is_exhausted(&self) -> bool {
        self.left == 0
    }

    /// The units of the next block for the worker of `rank`, whose CPU is of `tier`. Rank 0
    /// leaves nothing, so a worker that is about to rest asks once more as rank 0.
    pub fn next(&mut self, rank: usize, tier: u32) -> Option<Range<usize>> {
        if rank >= self.cut.shards || self.is_exhausted() {
            return None;
        }
        let pace = self.paces[(tier as usize).min(TIERS - 1)];
        self.cut.tour(rank).find_map(|shard| {
            let grains = self.cut.block(shard, self.taken[shard], rank, pace)?;
            self.taken[shard] += grains.end - grains.start;
            self.left -= grains.end - grains.start;
            Some(self.cut.units(grains))
        })
    }
}
