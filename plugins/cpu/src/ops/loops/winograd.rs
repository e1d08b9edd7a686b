//! 3x3 convolutions by [`Winograd`]'s method.

use std::ops::Range;
use std::sync::Arc;

use coreloom_abi::{DType, Result};
use coreloom_kernels::{Gemm, Image, Kernels, Left, Region, TILE_ROWS, Winograd};

use super::{Convolution, Packed, Product, Rows, is_rows};
use crate::ops::fused::Epilogue;
use crate::plan::{Buffers, Cost, Planner, View};

/// Past 25 million pixels or so, bands grow in place of their number.
const MAX_BANDS: usize = 1 << 14;

/// A convolution as tiles, which are numbered through all its images.
struct Tiles {
    conv: Convolution,
    kernels: Kernels,
    tile: Winograd,
    /// Down and across one image.
    grid: [usize; 2],
    /// The channels of a tile's point on each side, in whole cache lines.
    widths: [usize; 2],
}

impl Convolution {
    pub fn winograd(mut self, planner: &mut Planner, tile: Winograd, filters: View) -> Result<()> {
        self.input = planner.with_dense_rows(&self.input)?;
        let len = (planner.target.kernels).packed_len(self.input.shape[4], self.output.shape[4]);
        assert!(self.is_planar() && is_rows(&filters, &[tile.points()], &[len]));
        let tiles = Tiles {
            kernels: planner.target.kernels,
            tile,
            grid: [1, 2].map(|axis| self.slides[axis].output.div_ceil(tile.side())),
            widths: [&self.input, &self.output].map(|image| image.shape[4].next_multiple_of(16)),
            conv: self,
        };
        match filters.bytes() <= planner.target.l2_bytes as u64 * 5 / 8 {
            true => tiles.in_one_loop(planner, filters),
            false => tiles.in_three_loops(planner, filters)?,
        }
        Ok(())
    }
}

impl Tiles {
    fn count(&self) -> usize {
        self.conv.input.shape[0] * self.grid[0] * self.grid[1]
    }

    /// From point to point, for so many tiles. The spare line spreads points over the cache's sets.
    fn point_strides(&self, tiles: usize) -> [usize; 2] {
        self.widths.map(|width| (tiles * width) | 16)
    }

    /// Of the input's transform or the output's.
    fn transform_cost(&self, side: usize, tiles: usize) -> Cost {
        let points = (tiles * self.tile.points() * self.widths[side]) as u64;
        Cost::new(12 * points, 6 * points)
    }

    /// Where the filters stay in cache, a unit takes a few tiles all the way in its scratch.
    fn in_one_loop(self, planner: &mut Planner, filters: View) {
        const BLOCK: usize = 2 * TILE_ROWS;
        let (count, points, strides) =
            (self.count(), self.tile.points(), self.point_strides(BLOCK));
        let [channels, outputs] = [&self.conv.input, &self.conv.output].map(|image| image.shape[4]);
        let transforms = self.transform_cost(0, count).flops + self.transform_cost(1, count).flops;
        let bytes = self.conv.input.bytes() + self.conv.output.bytes() + filters.bytes();
        let cost = Cost::new(2 * count as u64 * filters.len() as u64 + transforms, bytes);
        self.conv.describe(planner, " Winograd");
        let scratch_bytes = 4 * points * (strides[0] + strides[1]);
        planner.emit(
            count.div_ceil(BLOCK),
            cost,
            scratch_bytes,
            move |buffers, units, scratch| {
                let inputs = scratch.as_mut_ptr().cast::<f32>();
                let sums = inputs.wrapping_add(points * strides[0]);
                for tiles in units.map(|unit| unit * BLOCK..count.min((unit + 1) * BLOCK)) {
                    let upcoming = self.upcoming(buffers, &tiles);
                    // SAFETY: the scratch has room for these tiles' points, and no other unit has them.
                    unsafe {
                        self.to_points(buffers, tiles.clone(), (inputs, strides[0]));
                        for point in 0..points {
                            let left = Left::Matrix(
                                inputs.add(point * strides[0]),
                                self.widths[0] as isize,
                            );
                            let right =
                                buffers.start::<f32>(&filters).add(point * filters.shape[1]);
                            let output = (sums.add(point * strides[1]), self.widths[1] as isize);
                            let gemm =
                                Gemm::plain((tiles.len(), channels, outputs), left, right, output);
                            self.kernels.gemm(&Gemm {
                                next: right.add(filters.shape[1]),
                                upcoming: upcoming.map(|region| region.part(point, points)),
                                ..gemm
                            });
                        }
                        self.to_pixels(buffers, tiles, (sums, strides[1]));
                    }
                }
                Ok(())
            },
        );
    }

    /// Otherwise a band of tiles goes through each stage together, so that it shares one reading
    /// of the filters.
    fn in_three_loops(self, planner: &mut Planner, filters: View) -> Result<()> {
        let (count, points, target) = (self.count(), self.tile.points(), planner.target);
        let in_cache =
            target.cores * target.l2_bytes / (4 * points * (self.widths[0] + self.widths[1]));
        let band = count.div_ceil(count.div_ceil(in_cache.max(96)).min(MAX_BANDS));
        let strides = self.point_strides(band);
        let stores = [
            planner.tensor(DType::F32, &[points, strides[0]])?,
            planner.tensor(DType::F32, &[points, strides[1]])?,
        ];
        let sizes = [&self.conv.input, &self.conv.output].map(|image| image.shape[4]);
        let shared = Arc::new(self);
        for first in (0..count).step_by(band) {
            let rows = band.min(count - first);
            let [inputs, sums] = [0, 1].map(|side| {
                let used = stores[side].narrow(1, 0..rows * shared.widths[side]);
                let matrices = used.reshaped(&[points, rows, shared.widths[side]]);
                matrices
                    .expect("a dense axis splits")
                    .narrow(2, 0..sizes[side])
            });
            let transform = |planner: &mut Planner, side: usize| {
                let (tiles, store) = (shared.clone(), stores[side].clone());
                shared
                    .conv
                    .describe(planner, [" Winograd in", " Winograd out"][side]);
                planner.emit(
                    rows,
                    shared.transform_cost(side, rows),
                    0,
                    move |buffers, units, _| {
                        let start = buffers
                            .start::<f32>(&store)
                            .wrapping_add(units.start * tiles.widths[side]);
                        let range = first + units.start..first + units.end;
                        // SAFETY: the store has room for the band's points, and no other unit has these.
                        unsafe {
                            match side {
                                0 => tiles.to_points(buffers, range, (start, strides[0])),
                                _ => tiles.to_pixels(buffers, range, (start, strides[1])),
                            }
                        }
                        Ok(())
                    },
                );
            };
            transform(planner, 0);
            shared.conv.describe(planner, " Winograd");
            let right = Packed {
                view: filters.clone(),
                depth: sizes[0],
                columns: sizes[1],
            };
            Product {
                left: Rows::Matrix(inputs),
                right,
                epilogue: Epilogue::NONE,
                output: sums,
            }
            .emit(planner)?;
            transform(planner, 1);
        }
        Ok(())
    }

    /// About the pixels that the tiles a line further on write, read and add.
    fn upcoming(&self, buffers: &Buffers, tiles: &Range<usize>) -> [Region; 3] {
        let Convolution {
            input,
            output,
            epilogue,
            ..
        } = &self.conv;
        let region = |view: &View, lead: usize| {
            let per_tile = view.len() / self.count();
            let start = buffers
                .start::<f32>(view)
                .wrapping_add((tiles.start + lead) * per_tile);
            Region::of(start, tiles.len() * per_tile)
        };
        let line = self.grid[1];
        match tiles.start {
            // The first tiles bring the filters in.
            0 => [Region::EMPTY; 3],
            _ => [
                region(output, line),
                region(input, line * 5 / 4 + tiles.len()),
                epilogue
                    .residual
                    .as_ref()
                    .map_or(Region::EMPTY, |view| region(view, line)),
            ],
        }
    }

    /// A tile's image within `view`, and its first output.
    fn locate(&self, buffers: &Buffers, view: &View, tile: usize) -> (Image, [isize; 2]) {
        let (line, x) = (tile / self.grid[1], tile % self.grid[1]);
        let (image, y) = (line / self.grid[0], line % self.grid[0]);
        let image = Image {
            start: buffers
                .start::<f32>(view)
                .wrapping_offset(image as isize * view.strides[0]),
            size: [view.shape[2], view.shape[3]],
            strides: [view.strides[2], view.strides[3]],
            channels: view.shape[4],
        };
        (image, [y, x].map(|at| (at * self.tile.side()) as isize))
    }

    /// # Safety
    /// There is room for these tiles' points from `start`, and nothing else uses it.
    unsafe fn to_points(
        &self,
        buffers: &Buffers,
        tiles: Range<usize>,
        (start, stride): (*mut f32, usize),
    ) {
        let [_, high, wide] = self.conv.slides;
        for (row, tile) in tiles.enumerate() {
            let (image, [y, x]) = self.locate(buffers, &self.conv.input, tile);
            let corner = [y - high.pad as isize, x - wide.pad as isize];
            // SAFETY: the caller's promise.
            unsafe {
                self.kernels.winograd_input(
                    self.tile,
                    &image,
                    corner,
                    (start.add(row * self.widths[0]), stride),
                )
            };
        }
    }

    /// # Safety
    /// These tiles' points lie from `start`, and nothing else uses their outputs.
    unsafe fn to_pixels(
        &self,
        buffers: &Buffers,
        tiles: Range<usize>,
        (start, stride): (*mut f32, usize),
    ) {
        let Epilogue {
            bias,
            residual,
            activation,
        } = &self.conv.epilogue;
        let bias = bias
            .as_ref()
            .map_or(std::ptr::null(), |bias| buffers.start::<f32>(bias));
        for (row, tile) in tiles.enumerate() {
            let (image, corner) = self.locate(buffers, &self.conv.output, tile);
            let residual = residual.as_ref().map_or(std::ptr::null(), |view| {
                self.locate(buffers, view, tile).0.start
            });
            // SAFETY: the caller's promise.
            unsafe {
                let points = (start.add(row * self.widths[1]).cast_const(), stride);
                self.kernels.winograd_output(
                    self.tile,
                    points,
                    (bias, residual, *activation),
                    &image,
                    corner,
                );
            }
        }
    }
}
