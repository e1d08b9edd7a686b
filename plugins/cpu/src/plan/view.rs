//! A tensor as a window on a buffer.

use std::ops::Range;

use coreloom_abi::{DType, Error, Result};
use smallvec::{SmallVec, smallvec};

/// An entry for each axis. The usual ranks need no allocation, which would otherwise take half the
/// time of planning.
pub type PerAxis<T> = SmallVec<[T; 5]>;

/// A buffer of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// Element `index` is at `offset + sum(index * strides)` in the buffer, counted in elements.
/// A stride of 0 repeats an element, and a negative one runs backwards.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub buffer: BufferId,
    pub dtype: DType,
    pub shape: PerAxis<usize>,
    pub strides: PerAxis<isize>,
    pub offset: isize,
}

// The derived one would copy the entries one at a time.
impl Clone for View {
    fn clone(&self) -> Self {
        Self {
            shape: PerAxis::from_slice(&self.shape),
            strides: PerAxis::from_slice(&self.strides),
            ..*self
        }
    }
}

/// The size of a tensor, unless no machine could hold it, or could if its empty axes were not.
/// So arithmetic on sizes and costs has room to spare.
pub fn checked_bytes(dtype: DType, shape: &[usize]) -> Result<usize> {
    let bytes = coreloom_abi::byte_len(dtype, shape)?;
    let span = match bytes {
        0 => shape
            .iter()
            .fold(dtype.size(), |span, &size| span * size.max(1)),
        _ => bytes,
    };
    match span as u64 <= 1 << 44 {
        true => Ok(bytes),
        false => Err(Error::invalid_input(format!(
            "a {dtype} tensor of shape {shape:?} is too large"
        ))),
    }
}

/// The strides of a row-major tensor.
fn dense_strides(shape: &[usize]) -> PerAxis<isize> {
    let mut strides = smallvec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis].max(1) as isize;
    }
    strides
}

/// The shape that all of `shapes` broadcast to.
pub fn broadcast_shape(shapes: &[&[usize]]) -> Result<Vec<usize>> {
    let rank = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
    let mut result = vec![1; rank];
    for shape in shapes {
        for (dim, &size) in result[rank - shape.len()..].iter_mut().zip(*shape) {
            if *dim == 1 {
                *dim = size;
            } else if size != 1 && size != *dim {
                return Err(Error::invalid_input(format!(
                    "the shapes {shapes:?} do not broadcast"
                )));
            }
        }
    }
    Ok(result)
}

impl View {
    pub fn dense(buffer: BufferId, dtype: DType, shape: &[usize]) -> Self {
        Self {
            buffer,
            dtype,
            shape: PerAxis::from_slice(shape),
            strides: dense_strides(shape),
            offset: 0,
        }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn bytes(&self) -> u64 {
        self.len() as u64 * self.dtype.size() as u64
    }

    /// Whether the elements lie one after another, in row-major order.
    pub fn is_dense(&self) -> bool {
        let mut expected = 1;
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        self.is_empty()
            || axes.all(|(&size, &stride)| {
                let fits = size == 1 || stride == expected;
                expected *= size as isize;
                fits
            })
    }

    /// Whether the elements along the last axis lie one after another.
    pub fn has_dense_rows(&self) -> bool {
        let last = self.shape.last().zip(self.strides.last());
        self.is_empty() || last.is_none_or(|(&size, &stride)| size == 1 || stride == 1)
    }

    /// The axes from the longest stride to the shortest: `[0, 2, 3, 1]` for channels-last. Axes
    /// that say nothing, being of size 1 or repeated, keep their places.
    pub fn order(&self) -> PerAxis<usize> {
        let telling = |&axis: &usize| self.shape[axis] > 1 && self.strides[axis] != 0;
        let mut sorted: PerAxis<_> = (0..self.rank()).filter(telling).collect();
        sorted.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].abs()));
        let mut sorted = sorted.into_iter();
        let pick = |axis| {
            if telling(&axis) {
                sorted.next()
            } else {
                Some(axis)
            }
        };
        (0..self.rank()).filter_map(pick).collect()
    }

    /// Axis `i` of the result is axis `axes[i]` of this. `axes` is a permutation.
    pub fn permute(&self, axes: &[usize]) -> Self {
        Self {
            shape: axes.iter().map(|&axis| self.shape[axis]).collect(),
            strides: axes.iter().map(|&axis| self.strides[axis]).collect(),
            ..*self
        }
    }

    /// Undoes [`View::permute`].
    pub fn unpermute(&self, axes: &[usize]) -> Self {
        let mut view = self.clone();
        for (from, &to) in axes.iter().enumerate() {
            (view.shape[to], view.strides[to]) = (self.shape[from], self.strides[from]);
        }
        view
    }

    /// Moves one axis, and keeps the others in order.
    pub fn move_axis(&self, from: usize, to: usize) -> Self {
        let mut axes: PerAxis<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        axes.insert(to, from);
        self.permute(&axes)
    }

    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Self {
        self.slice(axis, range.start, range.len(), 1)
    }

    /// `count` entries of an axis, from `start`, `step` apart. They lie within the axis.
    pub fn slice(&self, axis: usize, start: usize, count: usize, step: isize) -> Self {
        let mut view = self.clone();
        view.shape[axis] = count;
        if count > 0 {
            let last = start as isize + (count as isize - 1) * step;
            assert!(start < self.shape[axis] && (0..self.shape[axis] as isize).contains(&last));
            view.offset += start as isize * self.strides[axis];
        }
        if count > 1 {
            view.strides[axis] *= step;
        }
        view
    }

    /// With a new axis of size 1.
    pub fn insert_axis(&self, axis: usize) -> Self {
        let mut view = self.clone();
        view.shape.insert(axis, 1);
        view.strides.insert(axis, 0);
        view
    }

    /// One entry of an axis, without that axis.
    pub fn index(&self, axis: usize, entry: usize) -> Self {
        let mut view = self.narrow(axis, entry..entry + 1);
        view.shape.remove(axis);
        view.strides.remove(axis);
        view
    }

    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        let wrong =
            || Error::invalid_input(format!("{:?} does not broadcast to {shape:?}", self.shape));
        checked_bytes(self.dtype, shape)?;
        let added = shape.len().checked_sub(self.rank()).ok_or_else(wrong)?;
        let mut strides = smallvec![0; shape.len()];
        for (axis, &size) in self.shape.iter().enumerate() {
            if size == shape[added + axis] {
                strides[added + axis] = self.strides[axis];
            } else if size != 1 {
                return Err(wrong());
            }
        }
        Ok(Self {
            shape: PerAxis::from_slice(shape),
            strides,
            ..*self
        })
    }

    /// The same elements in row-major order under a shape of the same size, if strides can say so.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut strides = dense_strides(shape);
        if !self.is_dense() {
            // From the inside out, each new axis takes a factor of a run of evenly spaced elements.
            let old = self.shape.iter().zip(&self.strides).rev();
            let mut old = old.filter(|&(&size, _)| size != 1);
            let (mut left, mut stride) = (1, 0);
            for (axis, &size) in shape.iter().enumerate().rev() {
                while !usize::is_multiple_of(left, size) {
                    let (&more, &its_stride) = old.next()?;
                    if left == 1 {
                        stride = its_stride;
                    } else if its_stride != stride * left as isize {
                        return None;
                    }
                    left *= more;
                }
                strides[axis] = stride;
                (left, stride) = (left / size, stride * size as isize);
            }
        }
        Some(Self {
            shape: PerAxis::from_slice(shape),
            strides,
            ..*self
        })
    }

    /// A dense view as a list of its bytes.
    pub fn as_bytes(&self) -> Self {
        assert!(self.is_dense());
        Self {
            offset: self.offset * self.dtype.size() as isize,
            ..Self::dense(self.buffer, DType::U8, &[self.bytes() as usize])
        }
    }

    /// Where the element with this row-major position is in the buffer.
    pub fn offset_of(&self, mut position: usize) -> usize {
        let mut offset = self.offset;
        for (&size, &stride) in self.shape.iter().zip(&self.strides).rev() {
            offset += (position % size) as isize * stride;
            position /= size;
        }
        offset as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets(view: &View) -> Vec<usize> {
        (0..view.len()).map(|i| view.offset_of(i)).collect()
    }

    #[test]
    fn reshaping_keeps_the_order_of_elements_or_declines() {
        let base = View::dense(BufferId(0), DType::F32, &[2, 6, 4]);
        let cases: [(View, &[usize], bool); 7] = [
            (base.clone(), &[48], true),
            (base.narrow(2, 1..3), &[12, 1, 2], true),
            (base.narrow(2, 1..3), &[2, 12], false),
            (base.permute(&[2, 0, 1]), &[2, 2, 3, 4], true),
            (base.permute(&[2, 0, 1]), &[8, 6], false),
            (base.slice(1, 5, 6, -1), &[2, 2, 3, 4], true),
            (
                base.index(0, 1).broadcast_to(&[3, 6, 4]).unwrap(),
                &[3, 24],
                true,
            ),
        ];
        for (view, shape, possible) in cases {
            let reshaped = view.reshaped(shape);
            assert_eq!(reshaped.is_some(), possible, "{view:?} as {shape:?}");
            assert!(reshaped.is_none_or(|new| offsets(&new) == offsets(&view)));
        }
    }

    #[test]
    fn order_finds_channels_last() {
        let image = View::dense(BufferId(0), DType::F32, &[1, 5, 6, 3]).move_axis(3, 1);
        assert_eq!(image.order()[..], [0, 2, 3, 1]);
        assert!(!image.is_dense() && image.permute(&image.order()).is_dense());
    }
}
