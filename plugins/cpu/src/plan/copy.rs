//! Copying between views, which is how a strided view becomes dense.

use coreloom_abi::{Error, Result};

use super::{Cost, Planner, View, Walk};

/// The elements in one unit of a copy.
const UNIT: usize = 4096;

impl Planner {
    /// `view` if it is dense, and otherwise a dense copy. For another order of axes in memory,
    /// permute first.
    pub fn dense(&mut self, view: &View) -> Result<View> {
        if view.is_dense() {
            return Ok(view.clone());
        }
        if let Some(copy) = self.copies.get(view) {
            self.used.push(copy.buffer);
            return Ok(copy.clone());
        }
        let copy = self.tensor(view.dtype, &view.shape)?;
        self.copy(view, &copy);
        self.copies.insert(view.clone(), copy.clone());
        Ok(copy)
    }

    /// `view` if it is contiguous along its last axis, and otherwise a dense copy.
    pub fn with_dense_rows(&mut self, view: &View) -> Result<View> {
        match (view.shape.last(), view.strides.last()) {
            (Some(2..), Some(&stride)) if stride != 1 => self.dense(view),
            _ => Ok(view.clone()),
        }
    }

    /// The same elements under another shape, copied only if strides cannot say it.
    pub fn reshape(&mut self, view: &View, shape: &[usize]) -> Result<View> {
        if coreloom_abi::byte_len(view.dtype, shape)? as u64 != view.bytes() {
            let message = format!("cannot reshape {:?} to {shape:?}", view.shape);
            return Err(Error::invalid_input(message));
        }
        Ok(match view.reshaped(shape) {
            Some(view) => view,
            None => self
                .dense(view)?
                .reshaped(shape)
                .expect("a dense view takes any shape"),
        })
    }

    /// Emits a loop that copies `from` into `to`, which is part or all of a new tensor.
    pub fn copy(&mut self, from: &View, to: &View) {
        assert!(from.shape == to.shape && from.dtype.size() == to.dtype.size());
        if to.is_empty() {
            return;
        }
        let order = to.order();
        let walk = Walk::new([&from.permute(&order), &to.permute(&order)]);
        let label = self.label.clone();
        self.detail(format_args!("copy"));
        let across = walk.axes.iter().position(|&(_, [from, _])| from == 1);
        match (from.dtype.size(), walk.inner(), across) {
            (4, (_, [(2..), 1]), Some(across)) => self.transpose(from, to, walk, across),
            (1, ..) => self.copy_runs::<u8>(from, to, walk),
            (2, ..) => self.copy_runs::<u16>(from, to, walk),
            (4, ..) => self.copy_runs::<u32>(from, to, walk),
            _ => self.copy_runs::<u64>(from, to, walk),
        }
        self.label = label;
    }

    fn copy_runs<T: coreloom_abi::Element>(&mut self, from: &View, to: &View, walk: Walk<2>) {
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
    fn transpose(&mut self, from: &View, to: &View, mut walk: Walk<2>, across: usize) {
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
