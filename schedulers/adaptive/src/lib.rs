//! `Adaptive()`: as many workers as a loop's cost pays for, in blocks sized by time.

#![forbid(unsafe_code)]

use std::path::Path;

use coreloom_abi::{Error, Loop, Plugin, Result, Share, Splitter, Tier};
use serde::Deserialize;

/// The least work that pays for a claim, or for one more worker's part in a step.
const LEAST_NS: f64 = 1_000.0;
/// What each worker adds to the hand-over from one step to the next.
const HAND_OVER_NS: f64 = 30.0;
/// A slower tier's block takes at most this part of the whole step's time.
const SLOW_BLOCK_PART: f64 = 1.0 / 16.0;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Adaptive {
    block_ms: f64,
}

impl Default for Adaptive {
    fn default() -> Self {
        Self { block_ms: 0.2 }
    }
}

impl Plugin for Adaptive {
    const NAME: &str = "Adaptive";
    const SUMMARY: &str = "Sizes blocks, and the number of workers, by a loop's cost";
    const OPTIONS: &str =
        "block_ms: the longest block, and so the longest wait for a more urgent model (0.2)";

    fn open(&mut self, _: &Path) -> Result<()> {
        match self.block_ms.is_finite() && self.block_ms > 0.0 {
            true => Ok(()),
            false => Err(Error::new("block_ms must be a number above 0")),
        }
    }
}

impl Splitter for Adaptive {
    fn split(&self, work: &Loop, tiers: &[Tier]) -> Result<Vec<Share>> {
        let units = work.units.max(1);
        let unit_ns = |tier: &Tier| tier.nanos(work).max(1.0) / units as f64;
        let workers = enlist(units, tiers, unit_ns);
        let rate = |(tier, &workers): (&Tier, &usize)| workers as f64 / unit_ns(tier);
        let rates: Vec<f64> = tiers.iter().zip(&workers).map(rate).collect();
        let step_ns = units as f64 / rates.iter().sum::<f64>();
        let is_alone = workers.iter().sum::<usize>() == 1;

        let share = |(index, tier): (usize, &Tier)| {
            let units_in = |ns: f64| ((ns / unit_ns(tier)) as usize).clamp(1, units);
            let longest_ns = match index {
                0 => self.block_ms * 1e6,
                _ => (self.block_ms * 1e6).min(step_ns * SLOW_BLOCK_PART),
            };
            let mut share = Share::new(workers[index], units_in(longest_ns));
            if !is_alone {
                // A power of two keeps the edges of blocks off the middle of vectors and lines.
                share.min_block = 1 << units_in(LEAST_NS.min(longest_ns)).ilog2();
                share.block -= share.block % share.min_block;
                // What the faster tiers get through while this one runs its smallest block.
                let faster: f64 = rates[..index].iter().sum();
                share.leave_last = (share.min_block as f64 * unit_ns(tier) * faster) as usize;
            }
            share
        };
        Ok(tiers.iter().enumerate().map(share).collect())
    }
}

/// How many of each tier's workers shorten the loop, the fastest first.
fn enlist(units: usize, tiers: &[Tier], unit_ns: impl Fn(&Tier) -> f64) -> Vec<usize> {
    let alone_ns = tiers.first().map_or(0.0, &unit_ns) * units as f64;
    // `alone_ns / n + HAND_OVER_NS * n` is least at this square root.
    let useful = (alone_ns / LEAST_NS).min((alone_ns / HAND_OVER_NS).sqrt());
    let (mut wanted, mut rate) = ((useful as usize).clamp(1, units), 0.0);
    let join = |tier: &Tier| {
        // A worker that needs longer for one unit than the others need for all only delays them.
        let helps = unit_ns(tier) * rate < units as f64;
        let workers = if helps { wanted.min(tier.workers) } else { 0 };
        wanted -= workers;
        rate += workers as f64 / unit_ns(tier);
        workers
    };
    tiers.iter().map(join).collect()
}

coreloom_abi::export!(Adaptive: splitter);

#[cfg(test)]
mod tests {
    use super::*;

    /// Splits `units` that take a fast core `unit_ns` each, among tiers of (workers, speed).
    fn split(units: usize, unit_ns: f64, tiers: &[(usize, f64)]) -> Vec<Share> {
        let tier = |&(workers, speed)| Tier::new(workers, speed, speed);
        let tiers: Vec<Tier> = tiers.iter().map(tier).collect();
        let work = Loop::new(units, (units as f64 * unit_ns) as u64, 0);
        Adaptive::default().split(&work, &tiers).unwrap()
    }

    #[test]
    fn a_cheap_loop_is_one_block_on_one_worker() {
        assert_eq!(split(1000, 1.0, &[(8, 1.0)]), [Share::new(1, 1000)]);
        assert_eq!(split(1000, 0.0, &[(8, 1.0)]), [Share::new(1, 1000)]);
    }

    #[test]
    fn workers_grow_with_the_cost() {
        let workers = |units, unit_ns| split(units, unit_ns, &[(128, 1.0)])[0].workers;
        assert_eq!(workers(4000, 1.0), 4);
        assert_eq!(workers(1000, 100.0), 57);
        assert_eq!(workers(1000, 10_000.0), 128);
        assert_eq!(workers(3, 1e6), 3);
    }

    #[test]
    fn blocks_take_at_most_200_us_even_on_one_worker() {
        for workers in [1, 4] {
            assert_eq!(split(10_000, 30_000.0, &[(workers, 1.0)])[0].block, 6);
            assert_eq!(split(100, 1e6, &[(workers, 1.0)])[0].block, 1);
        }
    }

    #[test]
    fn a_slow_tier_takes_smaller_blocks_and_leaves_the_end() {
        let shares = split(10_000, 10_000.0, &[(4, 1.0), (4, 0.25)]);
        assert_eq!((shares[0].block, shares[0].leave_last), (20, 0));
        assert_eq!((shares[1].block, shares[1].leave_last), (5, 16));
    }

    #[test]
    fn a_slow_tier_stays_out_of_a_loop_that_it_would_lengthen() {
        let shares = split(8, 50_000.0, &[(4, 1.0), (4, 0.25)]);
        assert_eq!((shares[0].workers, shares[1].workers), (4, 0));
    }
}
