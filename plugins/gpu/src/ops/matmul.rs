//! `MatMul`, `Gemm`, and the attention that fusing finds.

use coreloom_abi::{DType, Error, Result};
use coreloom_cpu::shared::{BIAS, RESIDUAL, View, WEIGHTS, broadcast_shape};
use coreloom_graph::{Graph, Node};

use super::epilogue::Epilogue;
use super::formula::Formula;
use super::rows::Softmax;
use super::{Operator, not_for, product, single};
use crate::plan::Planner;

pub fn matmul(_: &Graph, node: &Node) -> Result<Operator> {
    let epilogue = Epilogue::of(node)?;
    single(move |planner, inputs| {
        let (left, right, mut epilogue) = (inputs.at(0)?, inputs.at(WEIGHTS)?, epilogue.clone());
        let addends = [BIAS, RESIDUAL].map(|position| inputs.get(position).cloned());
        epilogue.addends.extend(addends.into_iter().flatten());
        // A vector is a matrix of one row or column. Nothing is fused into such a product.
        let as_matrix = |view: &View, axis| match view.rank() {
            1 => view.insert_axis(axis),
            _ => view.clone(),
        };
        let matrices = [&as_matrix(left, 0), &as_matrix(right, 1)];
        let mut result = multiply(planner, matrices, epilogue, Layout::RowMajor)?;
        if left.rank() == 1 {
            result = result.index(result.rank() - 2, 0);
        }
        if right.rank() == 1 {
            result = result.index(result.rank() - 1, 0);
        }
        Ok(result)
    })
}

pub fn gemm(graph: &Graph, node: &Node) -> Result<Operator> {
    // From opset 29, the first input may have any rank.
    if node.opset >= 29 && node.reads().take(1).any(|id| graph[id].rank() != Some(2)) {
        return Err(not_for("inputs that may not be matrices"));
    }
    let (factor, beta) = (node.float_or("alpha", 1.0)?, node.float_or("beta", 1.0)?);
    let epilogue = Epilogue {
        factor,
        ..Epilogue::of(node)?
    };
    let axes = |name| {
        Ok(if node.flag_or(name, false)? {
            [1, 0]
        } else {
            [0, 1]
        })
    };
    let (left_axes, right_axes): ([i64; 2], [i64; 2]) = (axes("transA")?, axes("transB")?);
    single(move |planner, inputs| {
        let left = inputs.at(0)?.transpose(&left_axes)?;
        let right = inputs.at(WEIGHTS)?.transpose(&right_axes)?;
        let mut epilogue = epilogue.clone();
        if let Some(bias) = inputs.get(BIAS).filter(|_| beta != 0.0) {
            bias.broadcast_to(&[left.shape[0], right.shape[1]])?;
            let scale = Formula::with("a * p.alpha", [beta, 0.0]);
            epilogue.addends.push(match beta == 1.0 {
                true => bias.clone(),
                false => scale.apply(planner, &[bias], DType::F32)?,
            });
        }
        epilogue.addends.extend(inputs.get(RESIDUAL).cloned());
        multiply(planner, [&left, &right], epilogue, Layout::RowMajor)
    })
}

/// `softmax(queries * keys * scale + mask) * values`, in three dispatches that read the heads
/// where they lie.
pub fn attention(_: &Graph, node: &Node) -> Result<Operator> {
    let factor = node.float_or("scale", 1.0)?;
    let softmax = Softmax {
        is_log: false,
        nan_is_zero: node.flag_or("nan_is_zero", false)?,
    };
    single(move |planner, inputs| {
        let [queries, keys, values] = [inputs.at(0)?, inputs.at(1)?, inputs.at(2)?];
        let addends = Vec::from_iter(inputs.get(3).cloned());
        let masked = Epilogue {
            factor,
            addends,
            ..Epilogue::NONE
        };
        let scores = multiply(planner, [queries, keys], masked, Layout::RowMajor)?;
        let weights = softmax.along_last(planner, &scores)?;
        multiply(
            planner,
            [&weights, values],
            Epilogue::NONE,
            Layout::HeadsTogether,
        )
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    RowMajor,
    /// The heads of one query lie together, which is how the next product wants them.
    HeadsTogether,
}

fn multiply(
    planner: &mut Planner,
    [left, right]: [&View; 2],
    epilogue: Epilogue,
    layout: Layout,
) -> Result<View> {
    let sides = left
        .shape
        .split_last_chunk()
        .zip(right.shape.split_last_chunk());
    let Some(((left_batch, &[rows, depth]), (right_batch, &[_, columns]))) =
        sides.filter(|((_, [_, depth]), (_, [other, _]))| depth == other)
    else {
        let message = format!("cannot multiply {:?} by {:?}", left.shape, right.shape);
        return Err(Error::invalid_input(message));
    };
    let batch = broadcast_shape(&[left_batch, right_batch])?;
    let sized = |rows, columns| [&batch[..], &[rows, columns]].concat();
    let left = left.broadcast_to(&sized(rows, depth))?;
    // With one matrix on the right, the whole batch is the rows of one product.
    let right = match right_batch.iter().all(|&size| size == 1) {
        true => right.clone(),
        false => right.broadcast_to(&sized(depth, columns))?,
    };
    let shape = sized(rows, columns);
    let mut order = Vec::from_iter(0..shape.len());
    if layout == Layout::HeadsTogether && batch.len() >= 2 {
        order.swap(batch.len() - 1, batch.len());
    }
    epilogue.around(planner, &shape, |planner, epilogue| {
        let result = planner.tensor_in_order(DType::F32, &shape, &order)?;
        product::multiply(
            planner,
            product::of_matrix(&left),
            &right,
            &epilogue,
            &result,
        )?;
        Ok(result)
    })
}
