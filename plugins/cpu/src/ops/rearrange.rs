//! What ONNX's rearranging operators do to a view, given their arguments as the model spells them.

use coreloom_abi::{Error, MAX_RANK, Result};

use super::args::{self, ensure};
use super::axis;
use crate::plan::{PerAxis, View, broadcast_shape};

impl View {
    /// The shape that `Reshape` means by `target`.
    pub fn resolve_shape(&self, target: &[i64], allow_zero: bool) -> Result<PerAxis<usize>> {
        let wrong =
            || Error::invalid_input(format!("cannot reshape {:?} to {target:?}", self.shape));
        resolve(target, self, allow_zero).ok_or_else(wrong)
    }

    pub fn flattened_shape(&self, at: i64) -> Result<[usize; 2]> {
        let at = if at == self.rank() as i64 {
            self.rank()
        } else {
            axis(at, self.rank())?
        };
        let (rows, columns) = self.shape.split_at(at);
        Ok([rows.iter().product(), columns.iter().product()])
    }

    pub fn squeeze(&self, list: &[i64]) -> Result<Self> {
        let (mut view, named) = (self.clone(), args::axes(list, self.rank())?);
        for axis in (0..view.rank()).rev() {
            let size = view.shape[axis];
            if named.contains(&axis) || named.is_empty() && size == 1 {
                ensure!(
                    size == 1,
                    "cannot squeeze axis {axis}, whose size is {size}"
                );
                view = view.index(axis, 0);
            }
        }
        Ok(view)
    }

    pub fn unsqueeze(&self, list: &[i64]) -> Result<Self> {
        let rank = self.rank() + list.len();
        ensure!(rank <= MAX_RANK, "{rank} dimensions are too many");
        let mut axes = args::axes(list, rank)?;
        axes.sort_unstable();
        Ok(axes
            .into_iter()
            .fold(self.clone(), |view, axis| view.insert_axis(axis)))
    }

    pub fn transpose(&self, list: &[i64]) -> Result<Self> {
        let axes = match list.is_empty() {
            true => (0..self.rank()).rev().collect(),
            false => args::axes(list, self.rank())?,
        };
        ensure!(
            axes.len() == self.rank(),
            "{list:?} does not permute {:?}",
            self.shape
        );
        Ok(self.permute(&axes))
    }

    pub fn expand(&self, sizes: &[i64]) -> Result<Self> {
        self.broadcast_to(&broadcast_shape(&[&self.shape, &args::sizes(sizes)?])?)
    }

    pub fn slice_axes(&self, [starts, ends, mut axes, steps]: [Vec<i64>; 4]) -> Result<Self> {
        let mut view = self.clone();
        if axes.is_empty() {
            axes.extend(0..starts.len() as i64);
        }
        let count = starts.len();
        let agree = ends.len() == count && axes.len() == count && [0, count].contains(&steps.len());
        ensure!(agree, "the starts, ends, axes and steps differ in number");
        for (entry, axis) in args::axes(&axes, view.rank())?.into_iter().enumerate() {
            let (size, step) = (view.shape[axis] as i64, *steps.get(entry).unwrap_or(&1));
            ensure!(step != 0, "a step is 0");
            let [start, end] =
                [starts[entry], ends[entry]].map(|at| if at < 0 { at + size } else { at });
            let (start, end) = match step > 0 {
                true => (start.clamp(0, size), end.clamp(0, size)),
                false => (start.max(0).min(size - 1), end.clamp(-1, size - 1)),
            };
            let span = ((end - start) * step.signum()).max(0) as u64;
            view = view.slice(
                axis,
                start as usize,
                span.div_ceil(step.unsigned_abs()) as usize,
                step as isize,
            );
        }
        Ok(view)
    }

    /// `count` parts of these sizes, or equal ones if there are no sizes.
    pub fn split(&self, along: i64, sizes: &[i64], count: usize) -> Result<Vec<Self>> {
        let axis = axis(along, self.rank())?;
        let (size, mut parts) = (self.shape[axis], args::sizes(sizes)?);
        if parts.is_empty() {
            let each = size.div_ceil(count);
            // Only the last may be shorter.
            parts.extend((1..count).map(|_| each));
            parts.push(size.saturating_sub(each.saturating_mul(count - 1)));
        }
        let total = parts
            .iter()
            .fold(0, |total, &part| part.saturating_add(total));
        ensure!(
            total == size && parts.len() == count,
            "cannot split {size} into {count} parts of {parts:?}"
        );
        let mut end = 0;
        let views = parts.iter().map(|part| {
            end += part;
            self.narrow(axis, end - part..end)
        });
        Ok(views.collect())
    }
}

/// Replaces 0 with the input's size, and -1 with what is left.
fn resolve(target: &[i64], input: &View, allow_zero: bool) -> Option<PerAxis<usize>> {
    let open = target.iter().position(|&size| size == -1);
    let size = |(axis, &size): (usize, &i64)| match size {
        0 if !allow_zero => input.shape.get(axis).copied(),
        _ if open == Some(axis) => Some(1),
        _ => usize::try_from(size).ok(),
    };
    let mut shape: PerAxis<_> = target.iter().enumerate().map(size).collect::<Option<_>>()?;
    if let Some(open) = open {
        // A 0 that both shapes have cancels, as it does for an empty batch.
        let len = |shape: &[usize]| {
            shape
                .iter()
                .try_fold(1usize, |len, &size| len.checked_mul(size.max(1)))
        };
        shape[open] = match input.is_empty() && !shape.contains(&0) {
            true => 0,
            false => len(&input.shape)? / len(&shape)?,
        };
    }
    Some(shape)
}
