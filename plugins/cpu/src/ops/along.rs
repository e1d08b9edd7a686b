//! Working along one axis of a tensor, in whatever order its axes lie in memory.

use std::ops::Range;

use coreloom_abi::{DType, Result};

use crate::plan::{PerAxis, Planner, View};

/// A tensor as it lies in memory: blocks of `len` runs of `inner` elements, where `len` is the
/// size of the axis.
pub struct Along {
    /// Dense, with its axes in memory order.
    pub input: View,
    pub len: usize,
    pub inner: usize,
    order: PerAxis<usize>,
    /// The axis's place in `order`.
    place: usize,
}

impl Along {
    /// Copies `view` only if it has gaps or repeats.
    pub fn new(planner: &mut Planner, view: &View, axis: usize) -> Result<Self> {
        let order = view.order();
        let place = order
            .iter()
            .position(|&a| a == axis)
            .expect("an order has every axis");
        let input = planner.dense(&view.permute(&order))?;
        Ok(Self {
            len: view.shape[axis],
            inner: input.shape[place + 1..].iter().product(),
            input,
            order,
            place,
        })
    }

    /// A new tensor in the same layout whose axis has `len` entries: dense, and as the operator
    /// gives it.
    pub fn output(&self, planner: &mut Planner, dtype: DType, len: usize) -> Result<(View, View)> {
        let mut shape = self.input.shape.clone();
        shape[self.place] = len;
        let output = planner.tensor(dtype, &shape)?;
        Ok((output.clone(), output.unpermute(&self.order)))
    }
}

/// Positions in rows of `len`, as rows and columns: the end of a row, whole rows, and the start of one.
pub fn rectangles(
    mut positions: Range<usize>,
    len: usize,
) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    std::iter::from_fn(move || {
        let left = Some(positions.len()).filter(|&left| left > 0)?;
        let (row, column) = (positions.start / len, positions.start % len);
        let (rows, columns) = (
            if column == 0 { (left / len).max(1) } else { 1 },
            left.min(len - column),
        );
        positions.start += rows * columns;
        Some((row..row + rows, column..column + columns))
    })
}

/// Positions in rows of `len`, as each row's number and columns.
pub fn stretches(
    positions: Range<usize>,
    len: usize,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    rectangles(positions, len)
        .flat_map(|(rows, columns)| rows.map(move |row| (row, columns.clone())))
}
