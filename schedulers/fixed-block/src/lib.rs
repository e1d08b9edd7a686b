//! `FixedBlock(size)`: blocks of one size, whatever they cost and whoever runs them.

#![forbid(unsafe_code)]

use std::num::NonZeroUsize;

use coreloom_abi::{Loop, Plugin, Result, Share, Splitter, Tier};
use serde::Deserialize;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct FixedBlock {
    size: NonZeroUsize,
}

impl Plugin for FixedBlock {
    const NAME: &str = "FixedBlock";
    const SUMMARY: &str = "Cuts every loop into blocks of one size; only the last may be shorter";
    const OPTIONS: &str = "size: the units in a block";
}

impl Splitter for FixedBlock {
    fn split(&self, _: &Loop, tiers: &[Tier]) -> Result<Vec<Share>> {
        let share = |tier: &Tier| Share::new(tier.workers, self.size.get());
        Ok(tiers.iter().map(share).collect())
    }
}

coreloom_abi::export!(FixedBlock: splitter);

#[cfg(test)]
mod tests {
    use coreloom_abi::options::parse;

    use super::*;

    #[test]
    fn every_tier_takes_the_same_blocks_to_the_end() {
        let tiers = [Tier::new(2, 50.0, 20.0), Tier::new(4, 10.0, 5.0)];
        let splitter: FixedBlock = parse("(size: 16)").unwrap();
        let shares = splitter.split(&Loop::new(100, 1, 1), &tiers).unwrap();
        assert_eq!(shares, [Share::new(2, 16), Share::new(4, 16)]);
    }

    #[test]
    fn the_size_is_required_and_not_zero() {
        assert!(parse::<FixedBlock>("()").is_err());
        assert!(parse::<FixedBlock>("(size: 0)").is_err());
    }
}
