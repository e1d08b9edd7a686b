//! The loops that give each unit its own part of a new tensor to write: rows, runs and tiles.

use std::ops::Range;

use coreloom_abi::{DType, Element, Result};

use super::planner::{Body, Storage};
use super::{Buffers, Cost, Planner, View, Walk};

/// The elements in one unit of a copy.
const UNIT: usize = 4096;

impl Planner {
    /// Emits a loop that writes the dense `output` in rows of `row_len` elements. `body` gets some
    /// rows' numbers and their elements, and does not otherwise touch `output`. Its results must
    /// not depend on which rows come together.
    pub fn fill<T: Element>(
        &mut self,
        output: &View,
        row_len: usize,
        cost: Cost,
        body: impl Fn(&Buffers, Range<usize>, &mut [T]) -> Result<()> + Send + Sync + 'static,
    ) {
        // Boxed, so that the rest is compiled once for each type and not for each operator.
        self.fill_boxed(output, row_len, cost, Box::new(body));
    }

    fn fill_boxed<T: Element>(
        &mut self,
        output: &View,
        row_len: usize,
        cost: Cost,
        body: Box<Body<T>>,
    ) {
        /// Long enough to hide the cost of a unit, and short enough to share a loop evenly.
        const UNIT_NANOSECONDS: u64 = 1_000;
        assert!(size_of::<T>() == output.dtype.size() && T::DTYPE != DType::Bool);
        assert!(output.is_dense() && output.len().is_multiple_of(row_len));
        assert!(matches!(
            self.storage[output.buffer.0],
            Storage::Work { .. }
        ));
        if output.is_empty() {
            return;
        }
        let rows = output.len() / row_len;
        let unit = rows.div_ceil((cost.nanoseconds() / UNIT_NANOSECONDS).max(1) as usize);
        // Where rows are short, units end on cache lines, so that no two workers share one.
        let unit = unit.next_multiple_of((64 / (row_len * size_of::<T>())).max(1));
        let output = output.clone();
        self.emit(rows.div_ceil(unit), cost, 0, move |buffers, units, _| {
            let rows = units.start * unit..rows.min(units.end * unit);
            // SAFETY: the rows lie within the output, and no other unit has them.
            let elements = unsafe {
                let start = buffers.start::<T>(&output).add(rows.start * row_len);
                std::slice::from_raw_parts_mut(start, rows.len() * row_len)
            };
            body(buffers, rows, elements)
        });
    }

    /// `walk` goes through `from` and `to`.
    pub(super) fn copy_runs<T: Element>(&mut self, from: &View, to: &View, walk: Walk<2>) {
        let (len, (run, [from_step, to_step])) = (to.len(), walk.inner());
        let cycles = len / run * 8
            + if from_step == 1 && to_step == 1 {
                0
            } else {
                len
            };
        let cost = Cost::new(32 * cycles as u64, 2 * to.bytes());
        let (from, to) = (
            from.clone(),
            View {
                offset: 0,
                ..to.clone()
            },
        );
        self.emit(len.div_ceil(UNIT), cost, 0, move |buffers, units, _| {
            let (source, target) = (buffers.whole::<T>(&from), buffers.start::<T>(&to));
            walk.for_each_run(
                units.start * UNIT..len.min(units.end * UNIT),
                |run, [from, to]| {
                    // SAFETY: `to` is a view of a new tensor, and no other unit has these elements.
                    unsafe {
                        if from_step == 1 && to_step == 1 {
                            let source = &source[from..from + run.len()];
                            return target
                                .add(to)
                                .copy_from_nonoverlapping(source.as_ptr(), run.len());
                        }
                        for i in 0..run.len() as isize {
                            let element = source[from.wrapping_add_signed(i * from_step)];
                            target.add(to).offset(i * to_step).write(element);
                        }
                    }
                },
            );
            Ok(())
        });
    }

    /// The source is contiguous along the axis `across`, and the target along the innermost.
    pub(super) fn transpose(&mut self, from: &View, to: &View, mut walk: Walk<2>, across: usize) {
        let (rows, [from_stride, _]) = walk.axes.pop().expect("a walk has an axis");
        let (columns, [_, to_stride]) = walk.axes.remove(across);
        // Tiles are about square, unless one side is short.
        let tile_columns = columns.min(UNIT / rows.min(64));
        let tile_rows = rows.min((UNIT / tile_columns).next_multiple_of(16));
        let (row_tiles, column_tiles) = (rows.div_ceil(tile_rows), columns.div_ceil(tile_columns));
        let units = to.len() / (rows * columns) * column_tiles * row_tiles;
        let cost = Cost::new(24 * to.len() as u64, 2 * to.bytes());
        walk.axes.push((1, [0, 0]));
        let [from, to] = [from, to].map(|view| View {
            offset: 0,
            ..view.clone()
        });
        self.emit(units, cost, 0, move |buffers, units, _| {
            let (source, target) = (buffers.start::<f32>(&from), buffers.start::<f32>(&to));
            let (from_stride, to_stride) = (from_stride as usize, to_stride as usize);
            for unit in units {
                let (row, rest) = (unit % row_tiles * tile_rows, unit / row_tiles);
                let (column, matrix) = (rest % column_tiles * tile_columns, rest / column_tiles);
                // SAFETY: the tile lies within both views, and no other unit writes it.
                walk.for_each_run(matrix..matrix + 1, |_, [from, to]| unsafe {
                    coreloom_kernels::transpose(
                        (source.add(from + row * from_stride + column), from_stride),
                        (target.add(to + column * to_stride + row), to_stride),
                        tile_rows.min(rows - row),
                        tile_columns.min(columns - column),
                    );
                });
            }
            Ok(())
        });
    }
}
