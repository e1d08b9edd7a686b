//! Going through several views of one shape together.

use std::ops::Range;

use coreloom_abi::MAX_RANK;

use super::{PerAxis, View};

/// Row-major order over `N` views, with axes merged wherever every view allows, so that the
/// innermost runs are as long as they can be. Permute the views first for another order.
#[derive(Clone, Debug)]
pub struct Walk<const N: usize> {
    /// Each axis's size and its stride in each view, outermost first. Never empty.
    pub axes: PerAxis<(usize, [isize; N])>,
    pub offsets: [isize; N],
}

impl<const N: usize> Walk<N> {
    pub fn new(views: [&View; N]) -> Self {
        let mut axes: PerAxis<(usize, [isize; N])> = PerAxis::new();
        for (axis, &size) in views[0]
            .shape
            .iter()
            .enumerate()
            .filter(|&(_, &size)| size != 1)
        {
            let strides = views.map(|view| view.strides[axis]);
            match axes.last_mut() {
                Some(outer) if outer.1 == strides.map(|stride| stride * size as isize) => {
                    *outer = (outer.0 * size, strides);
                }
                _ => axes.push((size, strides)),
            }
        }
        if axes.is_empty() {
            axes.push((1, [1; N]));
        }
        Self {
            axes,
            offsets: views.map(|view| view.offset),
        }
    }

    /// The length of a whole run, and each view's stride along it.
    pub fn inner(&self) -> (usize, [isize; N]) {
        self.axes[self.axes.len() - 1]
    }

    /// Calls `run` for each stretch of `positions` along the innermost axis, with its place within
    /// `positions` and its first element's offset in each buffer.
    pub fn for_each_run(
        &self,
        positions: Range<usize>,
        mut run: impl FnMut(Range<usize>, [usize; N]),
    ) {
        if positions.is_empty() {
            return;
        }
        let (mut index, mut offsets, mut rest) = ([0; MAX_RANK], self.offsets, positions.start);
        let advance = |offsets: &mut [isize; N], strides: [isize; N], by: isize| {
            (0..N).for_each(|view| offsets[view] += by * strides[view]);
        };
        for (axis, &(size, strides)) in self.axes.iter().enumerate().rev() {
            (index[axis], rest) = (rest % size, rest / size);
            advance(&mut offsets, strides, index[axis] as isize);
        }
        let (last, (inner, _), mut done) = (self.axes.len() - 1, self.inner(), 0);
        while done < positions.len() {
            let len = (inner - index[last]).min(positions.len() - done);
            run(done..done + len, offsets.map(|offset| offset as usize));
            done += len;
            advance(&mut offsets, self.axes[last].1, -(index[last] as isize));
            index[last] = 0;
            for (axis, &(size, strides)) in self.axes[..last].iter().enumerate().rev() {
                index[axis] += 1;
                if index[axis] < size {
                    advance(&mut offsets, strides, 1);
                    break;
                }
                index[axis] = 0;
                advance(&mut offsets, strides, 1 - size as isize);
            }
        }
    }
}
