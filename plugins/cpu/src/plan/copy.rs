//! Copying between views, which is how a strided view becomes dense.

use coreloom_abi::{Error, Result};

use super::{Planner, View, Walk, checked_bytes};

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
        match view.has_dense_rows() {
            true => Ok(view.clone()),
            false => self.dense(view),
        }
    }

    /// The same elements under another shape, copied only if strides cannot say it.
    pub fn reshape(&mut self, view: &View, shape: &[usize]) -> Result<View> {
        if checked_bytes(view.dtype, shape)? as u64 != view.bytes() {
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
}
