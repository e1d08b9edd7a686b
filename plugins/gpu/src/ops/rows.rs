//! Softmax and the normalisations, in which a team of threads works on each row.

use coreloom_abi::{DType, Error, ErrorKind, Result, Tensor};
use coreloom_cpu::shared::{View, axis};
use coreloom_graph::{Graph, Node};

use super::epilogue::per_channel;
use super::formula::reshape;
use super::{Operator, not_for, single};
use crate::plan::{Kernel, Planner};

const THREADS: usize = 128;

/// Software drivers end a thread's loops after 65,535 turns in all.
pub const LONGEST_ROW: usize = 1 << 21;

/// Runs the kernel's `whole_row` for each row of `input`, which lie along its last axis.
pub fn for_each_row(planner: &mut Planner, mut kernel: Kernel, input: &View) -> Result<()> {
    let last = input.rank() - 1;
    let (rows, len) = (input.shape[..last].iter().product(), input.shape[last]);
    if len > LONGEST_ROW {
        let message = format!("a row has {len} elements, and the GPU's limit is {LONGEST_ROW}");
        return Err(Error::of_kind(ErrorKind::OutOfMemory, message));
    }
    let is_dense = input.strides[last] == 1;
    let lanes = match len {
        4096.. => THREADS,
        64.. if is_dense => 32,
        _ => 8,
    };
    kernel.read("input", input, 1);
    kernel.int("rows", rows);
    kernel.int("len", len);
    kernel.constant("LANES", lanes);
    kernel.constant("ROW_IS_DENSE", is_dense);
    kernel.code(include_str!("../shaders/rows.wgsl"));
    planner.dispatch(kernel, usize::div_ceil(rows, THREADS / lanes), THREADS)
}

/// [`for_each_row`], for a kernel that writes a `result` like its input.
fn map_rows(planner: &mut Planner, mut kernel: Kernel, input: &View) -> Result<View> {
    let result = planner.tensor_in_order(DType::F32, &input.shape, &input.order())?;
    kernel.write("result", &result, 1);
    if !result.is_empty() {
        for_each_row(planner, kernel, input)?;
    }
    Ok(result)
}

/// With the axes from `first` on as one.
fn merge_from(planner: &mut Planner, view: &View, first: usize) -> Result<View> {
    let (outer, row) = view.shape.split_at(first);
    reshape(planner, view, &[outer, &[row.iter().product()]].concat())
}

#[derive(Clone, Copy)]
pub struct Softmax {
    pub is_log: bool,
    pub nan_is_zero: bool,
}

impl Softmax {
    pub fn along_last(self, planner: &mut Planner, input: &View) -> Result<View> {
        let mut kernel = Kernel::default();
        kernel.constant("IS_LOG", self.is_log);
        kernel.constant("NAN_IS_ZERO", self.nan_is_zero);
        kernel.code(include_str!("../shaders/softmax.wgsl"));
        map_rows(planner, kernel, input)
    }
}

pub fn softmax(_: &Graph, node: &Node) -> Result<Operator> {
    // Before opset 13 it spans every axis from the given one on.
    let flattens = node.opset < 13;
    let along = node.int_or("axis", if flattens { 1 } else { -1 })?;
    let softmax = Softmax {
        is_log: node.is("LogSoftmax"),
        nan_is_zero: false,
    };
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        let (along, last) = (axis(along, input.rank())?, input.rank() - 1);
        if flattens {
            let rows = merge_from(planner, input, along)?;
            let result = softmax.along_last(planner, &rows)?;
            return reshape(planner, &result, &input.shape);
        }
        let result = softmax.along_last(planner, &input.move_axis(along, last))?;
        Ok(result.move_axis(last, along))
    })
}

#[derive(Clone, Copy)]
struct Norm {
    epsilon: f32,
    centres: bool,
}

impl Norm {
    fn of(node: &Node) -> Result<Self> {
        if node.outputs.iter().skip(1).any(Option::is_some) {
            return Err(not_for("more than one output"));
        }
        Ok(Self {
            epsilon: node.float_or("epsilon", 1e-5)?,
            centres: !node.is("RMSNormalization"),
        })
    }

    /// Normalises over the axes from `first` on.
    fn apply(self, planner: &mut Planner, views: [&View; 3], first: usize) -> Result<View> {
        let ([input, scale, shift], mut kernel) = (views, Kernel::default());
        for (name, view) in [("scale", scale), ("shift", shift)] {
            let rows = merge_from(planner, &view.broadcast_to(&input.shape)?, first)?;
            kernel.read(name, &rows, 1);
        }
        kernel.float("epsilon", self.epsilon);
        kernel.constant("CENTRES", self.centres);
        kernel.code(include_str!("../shaders/norm.wgsl"));
        let rows = merge_from(planner, input, first)?;
        let result = map_rows(planner, kernel, &rows)?;
        reshape(planner, &result, &input.shape)
    }
}

pub fn layer_norm(_: &Graph, node: &Node) -> Result<Operator> {
    let (norm, first) = (Norm::of(node)?, node.int_or("axis", -1)?);
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        let shift = match inputs.get(2) {
            Some(shift) => shift.clone(),
            None => planner.known(&Tensor::scalar(0f32))?,
        };
        norm.apply(
            planner,
            [input, inputs.at(1)?, &shift],
            axis(first, input.rank())?,
        )
    })
}

pub fn instance_norm(_: &Graph, node: &Node) -> Result<Operator> {
    let norm = Norm::of(node)?;
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        let first = axis(1, input.rank())? + 1;
        let scale = per_channel(planner, inputs.at(1)?, &input.shape)?;
        let shift = per_channel(planner, inputs.at(2)?, &input.shape)?;
        norm.apply(planner, [input, &scale, &shift], first)
    })
}
