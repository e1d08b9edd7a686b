//! The gathers. They differ only in which axes of the result follow the data, and which the indices.

use std::ops::Range;

use coreloom_abi::{Error, Result};
use coreloom_cpu::shared::{View, axis};
use coreloom_graph::Node;

use super::{Operator, single};
use crate::plan::{Kernel, Planner};

/// Each element of the result is the one of `start`, moved along `axes` of the data by its indices.
struct Lookup {
    /// Has the result's shape.
    start: View,
    /// Broadcasts to the result's shape with one more axis, which has an entry for each of `axes`.
    indices: View,
    axes: Range<usize>,
}

pub fn gather(node: &Node) -> Result<Operator> {
    let (along, batch_axes) = (node.int_or("axis", 0)?, node.int_or("batch_dims", 0)?);
    single(move |planner, inputs| {
        let (data, indices) = (inputs.at(0)?, inputs.at(1)?);
        let lookup = match inputs.node.op.as_str() {
            "Gather" => {
                let (along, tuples) = (
                    axis(along, data.rank())?,
                    indices.insert_axis(indices.rank()),
                );
                Some(slices(data, along..along + 1, &tuples, 0))
            }
            "GatherND" => tuples(data, indices, axis(batch_axes, data.rank())?),
            _ => elements(data, indices, axis(along, data.rank())?),
        };
        let (shape, given) = (&data.shape, &indices.shape);
        let misfit = || Error::invalid_input(format!("indices of {given:?} do not suit {shape:?}"));
        let fault = format!("{}: an index is out of range for {shape:?}", inputs.node);
        lookup.ok_or_else(misfit)?.emit(planner, data, fault)
    })
}

/// Takes all of the axes after `axes`. The first `shared` axes of `tuples` are those of the data.
fn slices(data: &View, axes: Range<usize>, tuples: &View, shared: usize) -> Lookup {
    let (last, picks) = (tuples.rank() - 1, &tuples.shape[shared..tuples.rank() - 1]);
    let (before, after) = (..axes.start, axes.end..);
    let start = View {
        shape: [&data.shape[before], picks, &data.shape[after.clone()]]
            .concat()
            .into(),
        strides: [
            &data.strides[before],
            &vec![0; picks.len()],
            &data.strides[after],
        ]
        .concat()
        .into(),
        ..*data
    };
    let indices = (axes.end..data.rank()).fold(tuples.clone(), |view, _| view.insert_axis(last));
    Lookup {
        start,
        indices,
        axes,
    }
}

fn tuples(data: &View, indices: &View, shared: usize) -> Option<Lookup> {
    let (depth, outer) = indices.shape.split_last()?;
    let fits = outer.starts_with(&data.shape[..shared]) && shared + depth <= data.rank();
    (fits && *depth > 0).then(|| slices(data, shared..shared + depth, indices, shared))
}

fn elements(data: &View, indices: &View, along: usize) -> Option<Lookup> {
    let is_within = |axis| axis == along || indices.shape[axis] <= data.shape[axis];
    let fits = indices.rank() == data.rank() && (0..data.rank()).all(is_within);
    let mut start = data.clone();
    (start.shape, start.strides[along]) = (indices.shape.clone(), 0);
    fits.then(|| Lookup {
        start,
        indices: indices.insert_axis(indices.rank()),
        axes: along..along + 1,
    })
}

impl Lookup {
    fn emit(self, planner: &mut Planner, data: &View, message: String) -> Result<View> {
        let result = planner.tensor(data.dtype, &self.start.shape)?;
        let (flag, fault) = planner.fault(message)?;
        let tuples = [&result.shape[..], &[self.axes.len()]].concat();
        let mut kernel = Kernel::default();
        kernel.read("data", &self.start, 0);
        kernel.read("indices", &self.indices.broadcast_to(&tuples)?, 1);
        kernel.write("result", &result, 0);
        kernel.write("flag", &flag, 0);
        kernel.int("fault", fault);
        let mut sum = "0".to_owned();
        for (entry, axis) in self.axes.enumerate() {
            kernel.int(&format!("size{entry}"), data.shape[axis]);
            kernel.int(&format!("stride{entry}"), data.strides[axis]);
            sum += &format!(
                " + checked(indices[at + {entry} * p.indices_0], p.size{entry}) * p.stride{entry}"
            );
        }
        kernel.code(&format!("fn offset(at: i32) -> i32 {{ return {sum}; }}"));
        kernel.code(include_str!("../shaders/gather.wgsl"));
        planner.for_each(kernel, result.len())?;
        Ok(result)
    }
}
