//! Operators that read a tensor at the positions that another names.

use std::ops::Range;

use coreloom_abi::{DType, Element, Error, Result};

use super::along::{Along, rectangles, stretches};
use super::args::{ensure, refuse_if, single};
use super::{Site, axis, formula};
use crate::plan::{Buffers, Cost, Operator, PerAxis, Planner, View, Walk};

/// Calls a function that only moves elements, for the unsigned type of their size.
macro_rules! by_size {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype.size() {
            1 => $function::<u8>($($argument),*),
            2 => $function::<u16>($($argument),*),
            4 => $function::<u32>($($argument),*),
            _ => $function::<u64>($($argument),*),
        }
    };
}

/// An index into an axis of `size`, which may count from the end.
#[inline]
pub fn entry(index: i64, size: usize) -> Result<usize> {
    #[cold]
    fn outside(index: i64, size: usize) -> Error {
        Error::invalid_input(format!(
            "the index {index} is outside an axis of size {size}"
        ))
    }
    let resolved = if index < 0 {
        index + size as i64
    } else {
        index
    } as usize;
    if resolved < size {
        Ok(resolved)
    } else {
        Err(outside(index, size))
    }
}

/// Indices as a dense tensor of `i64`.
pub fn dense_indices(planner: &mut Planner, indices: &View) -> Result<View> {
    let indices = formula::cast(planner, indices, DType::I64)?;
    planner.dense(&indices)
}

pub fn gather(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    site.require_indices(1)?;
    let along = site.node.int_or("axis", 0)?;
    single(move |planner, inputs| {
        let (data, indices) = (inputs.at(0)?, inputs.at(1)?);
        let axis = axis(along, data.rank())?;
        let taken = if indices.len() == 1 && planner.is_known(indices) {
            let entry = entry(planner.ints(indices)?[0], data.shape[axis])?;
            data.narrow(axis, entry..entry + 1)
        } else {
            take(planner, data, axis, indices)?
        };
        let shape = [&data.shape[..axis], &indices.shape, &data.shape[axis + 1..]].concat();
        planner.reshape(&taken, &shape)
    })
}

/// The entries of an axis that `indices` lists, in the layout of `data`.
pub fn take(planner: &mut Planner, data: &View, axis: usize, indices: &View) -> Result<View> {
    let (indices, along) = (
        dense_indices(planner, indices)?,
        Along::new(planner, data, axis)?,
    );
    let (output, result) = along.output(planner, data.dtype, indices.len())?;
    by_size!(data.dtype, take_runs(planner, along, indices, &output));
    Ok(result)
}

fn take_runs<T: Element>(planner: &mut Planner, along: Along, indices: View, output: &View) {
    let Along {
        input, len, inner, ..
    } = along;
    let cost = Cost::new(
        64 * (output.len() / inner.max(1)) as u64,
        2 * output.bytes(),
    );
    planner.fill(
        output,
        1,
        cost,
        move |buffers, positions, mut output: &mut [T]| {
            let (data, indices) = (buffers.read::<T>(&input), buffers.read::<i64>(&indices));
            for (runs, columns) in rectangles(positions, inner) {
                for (outer, entries) in stretches(runs, indices.len()) {
                    let (data, indices) = (&data[outer * len * inner..], &indices[entries]);
                    let part = output
                        .split_off_mut(..indices.len() * columns.len())
                        .expect("it has these runs");
                    if inner == 1 {
                        for (element, &index) in part.iter_mut().zip(indices) {
                            *element = data[entry(index, len)?];
                        }
                        continue;
                    }
                    for (run, &index) in part.chunks_exact_mut(columns.len()).zip(indices) {
                        run.copy_from_slice(&data[entry(index, len)? * inner..][columns.clone()]);
                    }
                }
            }
            Ok(())
        },
    );
}

pub fn gather_elements(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    site.require_indices(1)?;
    let along = site.node.int_or("axis", 0)?;
    single(move |planner, inputs| {
        let (data, indices) = (inputs.at(0)?, dense_indices(planner, inputs.at(1)?)?);
        let places = Places::of_elements(data, &indices, axis(along, data.rank())?)?;
        read(planner, data, places)
    })
}

pub fn gather_nd(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    site.require_indices(1)?;
    let batch = site.node.int_or("batch_dims", 0)?;
    refuse_if!(batch < 0, "`batch_dims` is {batch}");
    single(move |planner, inputs| {
        let (data, indices) = (inputs.at(0)?, dense_indices(planner, inputs.at(1)?)?);
        read(
            planner,
            data,
            Places::of_slices(data, &indices, batch as usize)?,
        )
    })
}

/// The elements at some places in `data`.
pub fn read(planner: &mut Planner, data: &View, places: Places) -> Result<View> {
    fn emit<T: Element>(planner: &mut Planner, data: View, places: Places, output: &View) {
        planner.fill(
            output,
            1,
            places.cost(),
            move |buffers, positions, output: &mut [T]| {
                let data = buffers.whole(&data);
                places.for_each_run(buffers, positions, &mut |run, offset, step| {
                    for (index, element) in output[run].iter_mut().enumerate() {
                        *element = data[offset.wrapping_add_signed(index as isize * step)];
                    }
                })
            },
        );
    }
    let output = planner.tensor(data.dtype, &places.shape)?;
    by_size!(data.dtype, emit(planner, data.clone(), places, &output));
    Ok(output)
}

/// The places in a tensor that indices name, which gathering reads and scattering writes.
pub struct Places {
    /// That of the elements that are read or written.
    pub shape: PerAxis<usize>,
    /// For each of those, its place if every index were 0, and its first index.
    walk: Walk<2>,
    /// The size and the stride of each axis that an index moves along.
    indexed: Vec<(usize, isize)>,
    indices: View,
}

impl Places {
    /// Each index replaces one coordinate of its own position. `indices` is dense.
    pub fn of_elements(data: &View, indices: &View, axis: usize) -> Result<Self> {
        let fits = indices.rank() == data.rank()
            && (0..data.rank()).all(|a| a == axis || indices.shape[a] <= data.shape[a]);
        ensure!(
            fits,
            "indices of shape {:?} do not fit data of {:?}",
            indices.shape,
            data.shape
        );
        let mut base = data.clone();
        base.shape.clone_from(&indices.shape);
        base.strides[axis] = 0;
        Ok(Self::new(data, axis..axis + 1, &base, indices))
    }

    /// Each row of indices names a slice, after `batch` axes that both share. `indices` is dense.
    pub fn of_slices(data: &View, indices: &View, batch: usize) -> Result<Self> {
        let (&depth, rows) = indices.shape.split_last().unwrap_or((&usize::MAX, &[]));
        let end = batch.saturating_add(depth);
        let fits = end <= data.rank() && rows.get(..batch) == Some(&data.shape[..batch]);
        ensure!(
            fits,
            "indices of shape {:?} do not fit data of {:?}",
            indices.shape,
            data.shape
        );
        let (mut base, mut first) = (data.clone(), indices.clone());
        base.shape = [rows, &data.shape[end..]].concat().into();
        base.strides.drain(batch..end);
        base.strides
            .insert_many(batch, rows[batch..].iter().map(|_| 0));
        let base = base.broadcast_to(&base.shape)?;
        first.strides.pop();
        first.strides.resize(base.rank(), 0);
        first.shape.clone_from(&base.shape);
        Ok(Self::new(data, batch..end, &base, &first))
    }

    fn new(data: &View, axes: Range<usize>, base: &View, first: &View) -> Self {
        Self {
            shape: base.shape.clone(),
            walk: Walk::new([base, first]),
            indexed: axes
                .map(|axis| (data.shape[axis], data.strides[axis]))
                .collect(),
            indices: first.clone(),
        }
    }

    pub fn cost(&self) -> Cost {
        let len = self.shape.iter().product::<usize>() as u64;
        Cost::new(
            if self.walk.inner().1[1] == 0 { 32 } else { 256 } * len,
            8 * len,
        )
    }

    /// Calls `visit` with stretches of `positions`, counted from its start, and with the offset
    /// and the step of their places.
    pub fn for_each_run(
        &self,
        buffers: &Buffers,
        positions: Range<usize>,
        visit: &mut dyn FnMut(Range<usize>, usize, isize),
    ) -> Result<()> {
        let (indices, (_, [step, index_step])) =
            (buffers.whole::<i64>(&self.indices), self.walk.inner());
        let moved = |base: usize, first: usize| {
            let mut axes = self.indexed.iter().zip(first..);
            axes.try_fold(base, |offset, (&(size, stride), at)| {
                entry(indices[at], size)
                    .map(|entry| offset.wrapping_add_signed(entry as isize * stride))
            })
        };
        let mut result = Ok(());
        self.walk.for_each_run(positions, |run, [base, first]| {
            // A run is one slice, or has indices for each element.
            let len = if index_step == 0 { run.len() } else { 1 };
            for (count, start) in (0isize..).zip(run.step_by(len)) {
                match moved(
                    base.wrapping_add_signed(count * step),
                    first.wrapping_add_signed(count * index_step),
                ) {
                    Ok(offset) => visit(start..start + len, offset, step),
                    Err(error) => return result = Err(error),
                }
            }
        });
        result
    }
}
