//! The innermost loop of a product: a tile of outputs that stays in registers.

use crate::vector::{Kernel, Vector, prefetch};

/// With four vectors across, 24 of 32 registers accumulate; with two, 12 of 16.
pub const ROWS: usize = 6;

/// Prefetches in each round of the loop.
const PREFETCHES: usize = 2;

/// Pairs are a first element and the distance between rows.
pub struct Tile {
    /// The rows' pointers for the first tap, and the distance to those of the next.
    pub left: (*const *const f32, usize),
    pub taps: usize,
    /// The stretch of each tap that is read.
    pub offset: usize,
    pub depth: usize,
    pub right: *const f32,
    pub columns: usize,
    /// What the sums start from, and what is added at the end. Either may be null.
    pub initial: (*const f32, isize),
    pub residual: (*const f32, isize),
    pub clamp: (f32, f32),
    pub output: (*mut f32, isize),
    /// The address to go on prefetching from, and the bytes between prefetches.
    pub prefetch: (*const u8, usize),
}

/// The steps of depth in one round, which reads four cache lines of a full panel.
const fn unroll<V: Vector>() -> usize {
    if V::LANES == 16 { 1 } else { 4 }
}

impl Tile {
    /// The step with which `tiles` tiles prefetch as many bytes as each of them reads.
    pub fn prefetch_step<V: Vector>(columns: usize, tiles: usize) -> usize {
        let round_bytes = unroll::<V>() * columns.next_multiple_of(V::LANES) * size_of::<f32>();
        round_bytes.div_ceil(PREFETCHES * tiles).min(64)
    }

    /// Gives the address at which prefetching stopped.
    #[inline(always)]
    pub unsafe fn run_sized<V: Vector>(&self, rows: usize) -> *const u8 {
        // SAFETY: the caller's promise.
        unsafe {
            match rows {
                1 => self.run_across::<V, 1>(),
                2 => self.run_across::<V, 2>(),
                3 => self.run_across::<V, 3>(),
                4 => self.run_across::<V, 4>(),
                5 => self.run_across::<V, 5>(),
                _ => self.run_across::<V, ROWS>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn run_across<V: Vector, const R: usize>(&self) -> *const u8 {
        // SAFETY: the caller's promise.
        unsafe {
            match self.columns.div_ceil(V::LANES) {
                4 if const { V::TILE_VECTORS >= 4 } => V::enter(Sized::<R, 4>(self)),
                3 if const { V::TILE_VECTORS >= 3 } => V::enter(Sized::<R, 3>(self)),
                2 => V::enter(Sized::<R, 2>(self)),
                _ => V::enter(Sized::<R, 1>(self)),
            }
        }
    }
}

/// A tile of `R` rows and `C` vectors.
struct Sized<'a, const R: usize, const C: usize>(&'a Tile);

#[expect(
    clippy::needless_range_loop,
    reason = "indexed loops unroll into registers"
)]
impl<const R: usize, const C: usize> Sized<'_, R, C> {
    /// The lanes of vector `c` that are real columns.
    #[inline(always)]
    fn lanes<V: Vector>(&self, c: usize) -> usize {
        if c + 1 < C {
            V::LANES
        } else {
            self.0.columns - c * V::LANES
        }
    }

    #[inline(always)]
    unsafe fn add<V: Vector>(&self, sums: &mut [[V; C]; R], (start, stride): (*const f32, isize)) {
        if start.is_null() {
            return;
        }
        for r in 0..R {
            for c in 0..C {
                // SAFETY: the caller's promise.
                let term = unsafe {
                    V::load_some(
                        start.offset(r as isize * stride).add(c * V::LANES),
                        self.lanes::<V>(c),
                    )
                };
                sums[r][c] = sums[r][c].add(term);
            }
        }
    }

    #[inline(always)]
    unsafe fn step<V: Vector>(
        sums: &mut [[V; C]; R],
        rows: &[*const f32; R],
        at: usize,
        right: &mut *const f32,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut weights = [V::splat(0.0); C];
            for c in 0..C {
                weights[c] = V::load(right.add(c * V::LANES));
            }
            *right = right.add(C * V::LANES);
            for r in 0..R {
                let input = V::splat(*rows[r].add(at));
                for c in 0..C {
                    sums[r][c] = input.mul_add(weights[c], sums[r][c]);
                }
            }
        }
    }

    /// Has the lines that the end of the tile touches fetched while it computes.
    #[inline(always)]
    fn prefetch_rows<V: Vector>((start, stride): (*const f32, isize)) {
        for r in 0..R {
            for line in 0..(C * V::LANES).div_ceil(16) {
                prefetch(
                    start
                        .wrapping_offset(r as isize * stride)
                        .wrapping_add(16 * line)
                        .cast(),
                );
            }
        }
    }
}

impl<const R: usize, const C: usize> Kernel for Sized<'_, R, C> {
    type Output = *const u8;

    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "indexed loops unroll into registers"
    )]
    unsafe fn run<V: Vector>(self) -> *const u8 {
        let tile = self.0;
        let (mut right, (mut ahead, step)) = (tile.right, tile.prefetch);
        Self::prefetch_rows::<V>((tile.output.0, tile.output.1));
        if !tile.residual.0.is_null() {
            Self::prefetch_rows::<V>(tile.residual);
        }
        // SAFETY: the caller's promise.
        unsafe {
            let mut sums = [[V::splat(0.0); C]; R];
            self.add(&mut sums, tile.initial);
            for tap in 0..tile.taps {
                let mut rows = tile
                    .left
                    .0
                    .add(tap * tile.left.1)
                    .cast::<[*const f32; R]>()
                    .read();
                for row in &mut rows {
                    *row = row.add(tile.offset);
                }
                let mut at = 0;
                while at + unroll::<V>() <= tile.depth {
                    for _ in 0..PREFETCHES {
                        prefetch(ahead);
                        ahead = ahead.wrapping_add(step);
                    }
                    for i in 0..unroll::<V>() {
                        Self::step(&mut sums, &rows, at + i, &mut right);
                    }
                    at += unroll::<V>();
                }
                for at in at..tile.depth {
                    Self::step(&mut sums, &rows, at, &mut right);
                }
            }
            self.add(&mut sums, tile.residual);
            let (floor, ceiling) = (V::splat(tile.clamp.0), V::splat(tile.clamp.1));
            for r in 0..R {
                for c in 0..C {
                    let to = tile
                        .output
                        .0
                        .offset(r as isize * tile.output.1)
                        .add(c * V::LANES);
                    sums[r][c]
                        .at_least(floor)
                        .at_most(ceiling)
                        .store_some(to, self.lanes::<V>(c));
                }
            }
        }
        ahead
    }
}
