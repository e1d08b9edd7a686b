//! How many short fixed blocks a worker claims at once, and going through them.
//!
//! A claim is a locked instruction, which waits for every store of the block before it. In a loop
//! that is bound by memory, claiming blocks of two microseconds one by one costs up to a fifth.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use crate::board::Step;
use crate::policy::Nanos;
use crate::sync::{AtomicBool, AtomicU64};

/// What a stretch may take, at the pace of the blocks before it.
const LONGEST: Nanos = 40_000;
/// Bounds what a worker holds when the blocks suddenly get dearer.
const MOST_BLOCKS: u64 = 16;

/// One worker's way through one shard.
#[derive(Default)]
pub(crate) struct Stretch {
    /// How many blocks to claim besides the next.
    pub extra: u64,
    /// Where its last claim ended, and when that had run.
    last: Option<(u64, Nanos)>,
}

impl Stretch {
    /// Sizes the next claim by the grains that it just `ran`.
    pub fn follow(&mut self, step: &Step, shard: usize, ran: Range<u64>, now: impl Fn() -> Nanos) {
        let last = self.last.take();
        self.extra = 0;
        if step.most_extra(shard, ran.end) == 0 {
            return;
        }
        let now = now();
        self.last = Some((ran.end, now));
        // After a gap somebody else is in this shard, whose claims would bar giving back.
        if let Some((_, then)) = last.filter(|&(end, _)| end == ran.start) {
            let blocks = LONGEST * (ran.end - ran.start) / (now - then).max(1);
            self.extra = blocks.clamp(1, MOST_BLOCKS) - 1;
        }
    }
}

/// The blocks of a claim, for as long as the worker may go on with them.
pub struct Blocks<'a> {
    pub(crate) units: Range<usize>,
    pub(crate) len: usize,
    /// The worker is called away when this word loses this value.
    pub(crate) permit: (&'a AtomicU64, u64),
    pub(crate) stopped: &'a AtomicBool,
}

impl Blocks<'_> {
    /// Runs at least one, and returns the first unit that has not run. Every call between short
    /// blocks shows in their time, so this is compiled into the code that knows the block.
    #[inline]
    pub(crate) fn run<E>(self, block: impl Fn(Range<usize>) -> Result<(), E>) -> Result<usize, E> {
        let Range { mut start, end } = self.units;
        loop {
            let next = start + self.len.min(end - start);
            block(start..next)?;
            start = next;
            let (word, value) = self.permit;
            if start == end || word.load(Relaxed) != value || self.stopped.load(Relaxed) {
                return Ok(start);
            }
        }
    }
}

#[cfg(all(test, not(feature = "loom")))]
mod tests {
    use super::*;
    use crate::board::Board;
    use crate::policy::{Cut, Split};

    /// The sizes of a lone worker's claims on `blocks` that take `time` each.
    fn claims(blocks: usize, time: Nanos) -> Vec<u64> {
        let (board, (cut, paces)) = (Board::new(1), Cut::of(&Split::fixed(blocks, 1), 1, 0));
        board.open(cut, paces);
        let step = board.read(board.sequence(), 0).unwrap();
        let (mut stretch, mut sizes) = (Stretch::default(), Vec::new());
        while let Some(grains) = board.claim(&step, 0, 0, stretch.extra) {
            sizes.push(grains.end - grains.start);
            stretch.follow(&step, 0, grains.clone(), || grains.end * time);
        }
        sizes
    }

    #[test]
    fn only_short_blocks_far_from_the_end_are_claimed_together() {
        assert_eq!(claims(1000, 100)[..4], [1, 1, 16, 16]);
        assert_eq!(claims(1000, 10_000)[..4], [1, 1, 4, 4]);
        assert!(claims(1000, 100).ends_with(&[1; 7]));
        assert_eq!(claims(1000, 25_000), [1; 1000]);
        assert_eq!(claims(10, 100), [1; 10]);
    }
}
