//! Prefetching from the innermost loop, a cache line at a time, so that memory works all the time.

/// Bytes that will be wanted soon. Any address is harmless.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub start: *const u8,
    pub bytes: usize,
}

impl Region {
    pub const EMPTY: Self = Self::of(std::ptr::null(), 0);

    pub const fn of(start: *const f32, floats: usize) -> Self {
        Self {
            start: start.cast(),
            bytes: floats * size_of::<f32>(),
        }
    }

    /// One of `count` equal parts.
    pub const fn part(self, index: usize, count: usize) -> Self {
        let bytes = self.bytes.div_ceil(count);
        Self {
            start: self.start.wrapping_add(index * bytes),
            bytes,
        }
    }
}

/// Regions, spread evenly over some prefetches.
pub struct Ahead {
    regions: [Region; 3],
    current: usize,
    /// The bytes from one prefetch to the next.
    pub step: usize,
}

impl Ahead {
    #[inline(always)]
    pub fn new(regions: [Region; 3], count: usize) -> Self {
        let bytes = regions[0].bytes + regions[1].bytes + regions[2].bytes;
        let step = bytes.div_ceil(count.max(1)).min(64);
        Self {
            regions,
            current: 0,
            step,
        }
    }

    /// Where the next `count` prefetches start from.
    #[inline(always)]
    pub fn take(&mut self, count: usize) -> *const u8 {
        while self.current < 2 && self.regions[self.current].bytes == 0 {
            self.current += 1;
        }
        let (region, bytes) = (&mut self.regions[self.current.min(2)], count * self.step);
        let start = region.start;
        (region.start, region.bytes) = (
            start.wrapping_add(bytes),
            region.bytes.saturating_sub(bytes),
        );
        start
    }
}
