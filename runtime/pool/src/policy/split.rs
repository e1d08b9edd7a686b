//! Putting a loop to a splitter, and checking its answer.

use coreloom_abi::{Error, Isa, Loop, Machine, Result, Share, Tier};

use super::Stream;

/// Slower tiers than the last of these count as that one.
pub(crate) const TIERS: usize = 4;

/// About what it takes to wake a sleeping worker.
const BRIEF_NS: f64 = 20_000.0;
/// What a loop must take to gain from a job of its own, even if the workers are awake.
const TRIVIAL_NS: f64 = 3_000.0;

/// A stream's workers as a splitter sees them.
#[derive(Clone, Debug, PartialEq)]
pub struct Team {
    tiers: Vec<Tier>,
    /// The machine's number for each of `tiers`.
    numbers: Vec<usize>,
}

/// How one tier's workers claim, in grains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pace {
    pub most: u32,
    pub least: u32,
    pub leave_last: u64,
}

impl Pace {
    const ONE_BY_ONE: Self = Self {
        most: 1,
        least: 1,
        leave_last: 0,
    };
}

/// A splitter's answer for one loop, checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    pub(crate) units: usize,
    /// Every block but the loop's last is a multiple of this many units.
    pub(crate) grain: usize,
    pub(crate) width: usize,
    pub(crate) paces: [Pace; TIERS],
    /// It is known to take one worker less than [`BRIEF_NS`].
    pub(crate) is_brief: bool,
    /// Less than [`TRIVIAL_NS`], even.
    pub(crate) is_trivial: bool,
}

impl Split {
    /// Blocks of `block` units, for as many workers as there are blocks.
    pub fn fixed(units: usize, block: usize) -> Self {
        Self {
            units,
            grain: block.max(1),
            width: if units <= block {
                1
            } else {
                units.div_ceil(block.max(1))
            },
            paces: [Pace::ONE_BY_ONE; TIERS],
            is_brief: false,
            is_trivial: false,
        }
    }

    /// How many workers a job should ask for on this step's account. It may be more than there
    /// are. A brief step uses those that the job has, and is not worth waking another for.
    pub fn width(&self) -> usize {
        if self.is_brief { 1 } else { self.width }
    }

    /// Whether one worker of `tier` would run the loop as a single block.
    pub fn is_one_block(&self, tier: usize) -> bool {
        self.width == 1 && self.units <= self.longest_block(tier)
    }

    pub(crate) fn longest_block(&self, tier: usize) -> usize {
        self.grain.saturating_mul(self.paces[tier].most as usize)
    }
}

impl Team {
    /// The first [`Stream::width`] workers of `stream`.
    pub fn new(machine: &Machine, stream: &Stream) -> Self {
        let mut found = [(0, 1f64); TIERS];
        for &id in stream.cpus.iter().take(stream.width.max(1)) {
            let (tier, speed) = machine.cpu(id).map_or((0, 1.0), |c| (c.tier, c.speed));
            let (workers, slowest) = &mut found[(tier as usize).min(TIERS - 1)];
            (*workers, *slowest) = (*workers + 1, slowest.min(speed));
        }
        let (flops, bytes) = Self::rates(machine);
        let numbers: Vec<usize> = (0..TIERS).filter(|&tier| found[tier].0 > 0).collect();
        let tier = |&number: &usize| {
            let (workers, speed) = found[number];
            Tier::new(workers, flops * speed, bytes * speed)
        };
        let tiers = numbers.iter().map(tier).collect();
        Self { tiers, numbers }
    }

    /// The operations and bytes that a fast core gets through in a nanosecond. They only size
    /// blocks, so typical figures do, and the same machine always gets the same blocks.
    pub(crate) fn rates(machine: &Machine) -> (f64, f64) {
        let flops = match machine.isa {
            Isa::Avx512 => 80.0,
            Isa::Avx2 => 50.0,
            Isa::Neon => 25.0,
            _ => 8.0,
        };
        (flops, 20.0)
    }

    pub fn tiers(&self) -> &[Tier] {
        &self.tiers
    }

    /// Asks `splitter` how to run `work`, and refuses an answer that could not run it.
    pub fn split(
        &self,
        work: &Loop,
        splitter: impl FnOnce(&Loop, &[Tier]) -> Result<Vec<Share>>,
    ) -> Result<Split> {
        let mut shares = splitter(work, &self.tiers)?;
        Self::check(&self.tiers, &shares)?;
        for share in &mut shares {
            share.block = share.block.min(work.units.max(1));
            share.min_block = share.min_block.min(share.block);
        }
        let joined = || shares.iter().filter(|share| share.workers > 0);
        let sizes = || joined().flat_map(|share| [share.block, share.min_block]);
        let mut grain = sizes().fold(0, gcd);
        if sizes().any(|size| size != grain) {
            grain *= (work.units / grain).div_ceil(u32::MAX as usize).max(1);
        }
        let grains = |units: usize| (units / grain).clamp(1, u32::MAX as usize) as u32;
        let pace = |share: &Share| Pace {
            most: grains(share.block),
            least: grains(share.min_block),
            leave_last: match share.workers {
                0 => u64::MAX,
                _ => (share.leave_last / grain) as u64,
            },
        };
        let mut paces = [pace(&shares[0]); TIERS];
        for (&number, share) in self.numbers.iter().zip(&shares) {
            paces[number] = pace(share);
        }
        let pairs = || shares.iter().zip(&self.tiers);
        let joining: usize = pairs().map(|(s, tier)| s.workers.min(tier.workers)).sum();
        let width = match joining.min(work.units.div_ceil(grain)) {
            0 | 1 => 1,
            // A loop that takes the whole team also takes whoever joins the team while it runs.
            all if all == self.tiers.iter().map(|tier| tier.workers).sum() => usize::MAX,
            some => some,
        };
        let takes_under = |ns| (f64::MIN_POSITIVE..ns).contains(&self.tiers[0].nanos(work));
        Ok(Split {
            units: work.units,
            grain,
            width,
            paces,
            is_brief: takes_under(BRIEF_NS),
            is_trivial: takes_under(TRIVIAL_NS),
        })
    }

    /// Refuses `shares` that could not run a loop on `tiers`.
    pub fn check(tiers: &[Tier], shares: &[Share]) -> Result<()> {
        let is_empty = |share: &Share| share.workers > 0 && share.block.min(share.min_block) == 0;
        let fault = if shares.len() != tiers.len() {
            "it did not give one share for each tier"
        } else if shares.iter().all(|share| share.workers == 0) {
            "it gave a loop no workers"
        } else if shares.iter().any(is_empty) {
            "it asked for empty blocks"
        } else {
            return Ok(());
        };
        Err(Error::new(fault))
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
