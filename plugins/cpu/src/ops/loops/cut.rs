//! Cutting the output of a matrix product into units.
//!
//! Rows are cut into *blocks*, and blocks are gathered into *bands* whose left operand stays in L2.
//! A unit is one block of one group of columns. Units run through a band's blocks, then its groups,
//! then the bands, so that neighbours share their weights, and a stretch of units is a rectangle.

use std::ops::Range;

use coreloom_kernels::{COLUMN_GROUP, TILE_ROWS};

use crate::plan::Target;

/// The multiply-adds in a unit: at most about 80 microseconds, and at least 3.
const UNIT_STEPS: (usize, usize) = (3 << 20, 1 << 17);

/// With fewer rows than this, reading the weights from memory takes longer than using them.
const STREAMING_ROWS: usize = 48;

const BAND_ROWS: usize = 192;

/// Past a depth of a million, slabs grow in place of their number.
const MAX_SLABS: usize = 4096;

/// Sizes of `batches` products. `depth` counts 32-bit words.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub batches: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

impl Sizes {
    pub fn weights_stay_in_cache(&self, target: Target) -> bool {
        self.depth * self.columns * 4 <= target.l2_bytes / 2
    }

    /// The stretches of depth to do in a loop each, so that units are short and stay in cache.
    pub fn slabs(&self, target: Target) -> impl Iterator<Item = (usize, usize)> + use<> {
        let by_time = UNIT_STEPS.0 * 3 / 2 / (COLUMN_GROUP * self.rows.clamp(1, STREAMING_ROWS));
        let by_cache = target.l2_bytes / 2 / (4 * self.rows.clamp(1, 128));
        let (depth, count) = match self.weights_stay_in_cache(target) {
            true => (self.depth, 1),
            false => (
                self.depth,
                self.depth
                    .div_ceil(by_time.min(by_cache).max(256))
                    .min(MAX_SLABS),
            ),
        };
        (0..count).map(move |slab| (depth * slab / count, depth * (slab + 1) / count))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Cut {
    sizes: Sizes,
    block_rows: usize,
    blocks: usize,
    band_blocks: usize,
    groups: usize,
}

/// A rectangle of one product's output.
pub struct Piece {
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Cut {
    /// For a loop that does `span` of the depth.
    pub fn new(sizes: Sizes, span: usize, target: Target) -> Self {
        let Sizes {
            batches,
            rows,
            columns,
            ..
        } = sizes;
        let (span, groups) = (span.max(1), columns.div_ceil(COLUMN_GROUP));
        let row_steps = span * columns.clamp(16, COLUMN_GROUP);
        let all_steps = [batches, rows, groups]
            .into_iter()
            .fold(row_steps, usize::saturating_mul);
        let steps = (all_steps / (8 * target.cores)).clamp(UNIT_STEPS.1, UNIT_STEPS.0);
        let cached = sizes.weights_stay_in_cache(target);
        let most_rows = match cached {
            true => (steps / row_steps).clamp(2 * TILE_ROWS, BAND_ROWS / 2),
            false => (steps / row_steps).clamp(STREAMING_ROWS * 4 / 3, BAND_ROWS),
        };
        let even = rows.div_ceil(rows.div_ceil(most_rows).max(1));
        let block_rows = even.max(1).next_multiple_of(TILE_ROWS);
        let blocks = rows.div_ceil(block_rows);
        // With its weights in cache, a block goes through all the groups while it is in L1.
        let band_rows = match cached && groups > 1 && rows > BAND_ROWS {
            true => block_rows,
            false => (target.l2_bytes / 2 / (4 * span)).clamp(BAND_ROWS * 3 / 4, 2 * BAND_ROWS),
        };
        let bands = blocks.div_ceil((band_rows / block_rows).max(1));
        Self {
            sizes,
            block_rows,
            blocks,
            band_blocks: blocks.div_ceil(bands.max(1)),
            groups,
        }
    }

    pub fn units(&self) -> usize {
        self.sizes.batches * self.blocks * self.groups
    }

    /// The most rows in a piece.
    pub fn band_rows(&self) -> usize {
        self.band_blocks * self.block_rows
    }

    /// The largest rectangles that these units make up.
    pub fn pieces(self, mut units: Range<usize>) -> impl Iterator<Item = Piece> {
        std::iter::from_fn(move || {
            let unit = units.clone().next()?;
            let (batch, unit) = (
                unit / (self.blocks * self.groups),
                unit % (self.blocks * self.groups),
            );
            let first_block = unit / (self.band_blocks * self.groups) * self.band_blocks;
            let in_band = self.band_blocks.min(self.blocks - first_block);
            let unit = unit - first_block * self.groups;
            let (group, block) = (unit / in_band, unit % in_band);
            let (groups, blocks) = match block == 0 && units.len() >= in_band {
                true => ((units.len() / in_band).min(self.groups - group), in_band),
                false => (1, units.len().min(in_band - block)),
            };
            units.start += groups * blocks;
            let row = (first_block + block) * self.block_rows;
            let column = group * COLUMN_GROUP;
            Some(Piece {
                batch,
                rows: row..self.sizes.rows.min(row + blocks * self.block_rows),
                columns: column..self.sizes.columns.min(column + groups * COLUMN_GROUP),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use coreloom_kernels::{Isa, Kernels};

    use super::*;

    #[test]
    fn pieces_cover_the_output_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let (batches, rows, columns) = (rng.usize(1..3), rng.usize(1..900), rng.usize(1..300));
            let sizes = Sizes {
                batches,
                rows,
                depth: rng.usize(1..3000),
                columns,
            };
            let (kernels, cores) = (Kernels::up_to(Isa::Portable), rng.usize(1..64));
            let cut = Cut::new(
                sizes,
                sizes.depth,
                Target {
                    kernels,
                    l2_bytes: 1 << 20,
                    cores,
                },
            );
            let (mut seen, step) = (vec![0u8; batches * rows * columns], rng.usize(1..20));
            for start in (0..cut.units()).step_by(step) {
                for piece in cut.pieces(start..cut.units().min(start + step)) {
                    assert!(piece.rows.len() <= cut.band_rows());
                    for row in piece.rows {
                        let line = &mut seen[(piece.batch * rows + row) * columns..];
                        line[piece.columns.clone()]
                            .iter_mut()
                            .for_each(|count| *count += 1);
                    }
                }
            }
            assert!(seen.iter().all(|&count| count == 1), "{cut:?}");
        }
    }
}
