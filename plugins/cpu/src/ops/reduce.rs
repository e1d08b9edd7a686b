//! The `Reduce` operators and global pooling.

use coreloom_abi::{DType, Result};
use coreloom_kernels::{Binary, Lines, Reduction, Unary};

use super::along::{Along, rectangles};
use super::args::{self, IntList, ensure_channels, refuse_if, single};
use super::arithmetic::combine;
use super::formula::{self, Formula};
use super::lanes::{Lane, lane_of, with_lane};
use super::{Site, elementwise};
use crate::plan::{Cost, Operator, Planner, View};

/// A longer line is reduced in parts, which keeps units short and sums accurate.
const ROW_PART: usize = 4096;
const COLUMN_PART: usize = 128;

/// Reduces some axes to size 1. The result is of the input's lane type.
pub fn reduce(
    planner: &mut Planner,
    input: &View,
    axes: &[usize],
    mut reduction: Reduction,
) -> Result<View> {
    let input = formula::cast(planner, input, lane_of(input.dtype))?;
    let mut shape = input.shape.clone();
    axes.iter().for_each(|&axis| shape[axis] = 1);
    // Neighbours in memory that are both reduced, or both kept, count as one axis.
    let (order, mut groups) = (input.order(), Vec::<(usize, bool)>::new());
    for axis in order.iter().filter(|&&axis| input.shape[axis] != 1) {
        match groups.last_mut() {
            Some((size, reduced)) if *reduced == axes.contains(axis) => *size *= input.shape[*axis],
            _ => groups.push((input.shape[*axis], axes.contains(axis))),
        }
    }
    if reduction != reduction.of_parts() && !groups.iter().any(|&(_, reduced)| reduced) {
        groups.push((1, true));
    }
    let sizes: Vec<_> = groups.iter().map(|&(size, _)| size).collect();
    let mut view = planner.reshape(&input.permute(&order), &sizes)?;
    for axis in (0..groups.len()).filter(|&axis| groups[axis].1) {
        view = reduce_axis(planner, &view, axis, reduction, None)?;
        reduction = reduction.of_parts();
    }
    let stored: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
    Ok(planner.reshape(&view, &stored)?.unpermute(&order))
}

/// Reduces one axis of lanes to size 1. `centres` broadcasts to the result's shape.
pub fn reduce_axis(
    planner: &mut Planner,
    input: &View,
    axis: usize,
    reduction: Reduction,
    centres: Option<&View>,
) -> Result<View> {
    let along = Along::new(planner, input, axis)?;
    let part = if along.inner == 1 {
        ROW_PART
    } else {
        COLUMN_PART
    };
    let parts = along.len.div_ceil(part).max(1);
    let (output, result) = along.output(planner, input.dtype, parts)?;
    let centres = centres.map(|centres| {
        let spread = centres.broadcast_to(&result.shape)?;
        planner.dense(&spread.permute(&input.order()))
    });
    let pass = Pass {
        centres: centres.transpose()?,
        along,
        part,
        parts,
        output,
    };
    let kernels = planner.target.kernels;
    match input.dtype {
        DType::F32 => pass.emit(
            planner,
            4,
            Box::new(move |lines, output| kernels.reduce(reduction, lines, output)),
        ),
        dtype => {
            with_lane!(dtype, L => pass.emit::<L>(planner, 64, Box::new(move |lines, output| plain(reduction, lines, output))))
        }
    }
    match parts {
        1 => Ok(result),
        _ => reduce_axis(planner, &result, axis, reduction.of_parts(), None),
    }
}

/// A loop that reduces each line to one element for each of its parts.
struct Pass {
    along: Along,
    /// Dense, and shaped as the output.
    centres: Option<View>,
    part: usize,
    parts: usize,
    output: View,
}

type Kernel<L> = dyn Fn(Lines<'_, L>, &mut [L]) + Send + Sync;

impl Pass {
    fn emit<L: Lane>(self, planner: &mut Planner, flops: u64, kernel: Box<Kernel<L>>) {
        let Self {
            along: Along {
                input, len, inner, ..
            },
            centres,
            part,
            parts,
            output,
        } = self;
        let cost = Cost::new(
            flops * input.len() as u64 + 32 * output.len() as u64,
            input.bytes(),
        );
        // Whole rows can go to the kernel together, and so can the columns of one part.
        let (step, stride, together) = match (inner, parts) {
            (1, 1) => (1, len, output.len()),
            _ => (inner, 1, inner),
        };
        planner.fill(&output, 1, cost, move |buffers, positions, mut output| {
            let values = buffers.read(&input);
            for (groups, lines) in rectangles(positions, together) {
                for group in groups {
                    let first = group % parts * part;
                    let start = (group / parts * len + first) * inner + lines.start * stride;
                    let position = group * together + lines.start;
                    let centres = centres
                        .as_ref()
                        .map(|centres| &buffers.read(centres)[position..]);
                    let (values, len) = (&values[start.min(values.len())..], part.min(len - first));
                    let output = output
                        .split_off_mut(..lines.len())
                        .expect("it has these lines");
                    kernel(
                        Lines {
                            values,
                            len,
                            step,
                            stride,
                            centres,
                        },
                        output,
                    );
                }
            }
            Ok(())
        });
    }
}

fn plain<L: Lane>(reduction: Reduction, lines: Lines<'_, L>, output: &mut [L]) {
    let start = match reduction {
        Reduction::Product => L::from_i64(1),
        Reduction::Max => L::LEAST,
        Reduction::Min => L::GREATEST,
        _ => L::zero(),
    };
    for (line, output) in output.iter_mut().enumerate() {
        let entries =
            (0..lines.len).map(|entry| lines.values[line * lines.stride + entry * lines.step]);
        *output = entries.fold(start, |total, x| match reduction {
            Reduction::Sum => total.plus(x),
            Reduction::SumAbs => total.plus(x.magnitude()),
            Reduction::SumSquares => total.plus(x.times(x)),
            Reduction::Product => total.times(x),
            Reduction::Max => total.greater(x),
            Reduction::Min => total.lesser(x),
        });
    }
}

/// The mean over some axes, which keep size 1, of the terms of a sum.
pub fn mean(planner: &mut Planner, input: &View, axes: &[usize], sum: Reduction) -> Result<View> {
    let count: usize = axes.iter().map(|&axis| input.shape[axis]).product();
    let sum = reduce(planner, input, axes, sum)?;
    let count = with_lane!(sum.dtype, L => planner.constant(&[], &[L::from_i64(count as i64)])?);
    combine(planner, Binary::Div, &sum, &count)
}

/// The greatest entry is taken out first, unless it is infinite, so that no power overflows.
fn log_sum_exp(planner: &mut Planner, input: &View, axes: &[usize]) -> Result<View> {
    let (top, dtype) = (reduce(planner, input, axes, Reduction::Max)?, input.dtype);
    let finite = Formula::unary(32, |top: f64| if top.is_finite() { top } else { 0.0 });
    let top = finite.apply(planner, &[&top], dtype)?;
    let shifted = combine(planner, Binary::Sub, input, &top)?;
    let powers = match dtype {
        DType::F32 => elementwise::unary(planner, Unary::Exp, &shifted)?,
        _ => Formula::unary(800, f64::exp).apply(planner, &[&shifted], dtype)?,
    };
    let sum = reduce(planner, &powers, axes, Reduction::Sum)?;
    let log = log(planner, &sum)?;
    combine(planner, Binary::Add, &log, &top)
}

fn log(planner: &mut Planner, x: &View) -> Result<View> {
    match x.dtype {
        DType::F32 => elementwise::unary(planner, Unary::Log, x),
        dtype => Formula::unary(800, f64::ln).apply(planner, &[x], dtype),
    }
}

type Reducer = fn(&mut Planner, &View, &[usize]) -> Result<View>;

fn reducer(name: &str, dtype: DType) -> Result<Reducer> {
    use Reduction::*;
    let real = matches!(dtype, DType::F32 | DType::F64);
    refuse_if!(name.starts_with("Log") && !real, "input 0 is {dtype}");
    Ok(match name {
        "Sum" => |planner, x, axes| reduce(planner, x, axes, Sum),
        "SumSquare" => |planner, x, axes| reduce(planner, x, axes, SumSquares),
        "L1" => |planner, x, axes| reduce(planner, x, axes, SumAbs),
        "Prod" => |planner, x, axes| reduce(planner, x, axes, Product),
        "Max" => |planner, x, axes| reduce(planner, x, axes, Max),
        "Min" => |planner, x, axes| reduce(planner, x, axes, Min),
        "Mean" => |planner, x, axes| mean(planner, x, axes, Sum),
        "L2" => |planner, x, axes| {
            let squares = reduce(planner, x, axes, SumSquares)?;
            Formula::unary(200, f64::sqrt).apply(planner, &[&squares], x.dtype)
        },
        "LogSum" => |planner, x, axes| {
            let sum = reduce(planner, x, axes, Sum)?;
            log(planner, &sum)
        },
        "LogSumExp" => log_sum_exp,
        _ => return Err(super::standard::not_implemented()),
    })
}

/// The operator `Reduce{name}`.
pub fn operator(site: &mut Site<'_>, name: &str) -> Result<Operator> {
    let dtype = site.dtype(0)?;
    let (reducer, list) = (reducer(name, dtype)?, IntList::optional(site, "axes", 1)?);
    let (keep, none_if_empty) = (
        site.node.flag_or("keepdims", true)?,
        site.node.flag_or("noop_with_empty_axes", false)?,
    );
    let extreme = matches!(name, "Max" | "Min");
    single(move |planner, inputs| {
        let (input, list) = (inputs.at(0)?, list.get(planner, inputs)?);
        let axes = match none_if_empty {
            true => args::axes(&list, input.rank())?,
            false => args::axes_or_all(&list, input.rank())?,
        };
        let mut result = reducer(planner, input, &axes)?;
        // The extremes of nothing are those of the type, not of its lanes.
        if let Some((least, greatest)) =
            super::lanes::limits(dtype).filter(|_| extreme && input.is_empty())
        {
            result = Formula::unary(32, move |x: i64| x.clamp(least, greatest)).apply(
                planner,
                &[&result],
                dtype,
            )?;
        }
        let result = formula::cast(planner, &result, dtype)?;
        let dropped = (0..input.rank())
            .rev()
            .filter(|axis| !keep && axes.contains(axis));
        Ok(dropped.fold(result, |view, axis| view.index(axis, 0)))
    })
}

/// `GlobalAveragePool`, `GlobalMaxPool` and `GlobalLpPool`.
pub fn global_pool(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(1, DType::F32)?;
    let name = match (site.node.op.as_str(), site.node.int_or("p", 2)?) {
        ("GlobalAveragePool", _) => "Mean".into(),
        ("GlobalMaxPool", _) => "Max".into(),
        (_, p) => format!("L{p}"),
    };
    let reducer = reducer(&name, DType::F32)?;
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        ensure_channels(input)?;
        reducer(planner, input, &Vec::from_iter(2..input.rank()))
    })
}
