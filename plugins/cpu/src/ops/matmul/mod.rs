//! `MatMul` and `Gemm`, alone, fused or as attention, and the product that other operators are built on.

#[cfg(test)]
pub mod tests;

use coreloom_abi::{DType, Error, Result};
use coreloom_graph::Constant;
use coreloom_kernels::Binary;

use super::Site;
use super::elementwise::binary;
use super::fused::{self, BIAS, Epilogue, RESIDUAL, WEIGHTS};
use super::loops::{Heads, Packed, PackedWeight, Product, Rows, mismatch};
use crate::plan::{Inputs, Operator, Planner, View, broadcast_shape};

/// `left * right` for `f32` matrices in the last two axes, whose other axes broadcast.
pub fn multiply(
    planner: &mut Planner,
    left: &View,
    right: &Packed,
    mut epilogue: Epilogue,
) -> Result<View> {
    let (left_batch, right_batch) = match (&left.shape[..], &right.view.shape[..]) {
        ([left @ .., _, depth], [batch @ .., _]) if *depth == right.depth => (left, batch),
        _ => return Err(mismatch(left, right.depth, right.columns)),
    };
    let mut batch = broadcast_shape(&[left_batch, right_batch])?;
    let mut rows = left.shape[left.rank() - 2];
    let shape = [&batch[..], &[rows, right.columns]].concat();
    let output = planner.tensor(DType::F32, &shape)?;
    let rest = epilogue.split_off(&shape, right.columns);

    let mut left = left.broadcast_to(&[&batch[..], &[rows, right.depth]].concat())?;
    let mut right = right.clone();
    let len = right.view.shape[right.view.rank() - 1];
    if right.view.len() == len && !output.is_empty() {
        // One matrix on the right serves the whole batch as rows.
        (rows, batch) = (output.len() / right.columns, Vec::new());
        left = planner.reshape(&left, &[rows, right.depth])?;
        right.view = planner.reshape(&right.view, &[len])?;
    }
    let with_batch = |last: &[usize]| [&batch[..], last].concat();
    let matrices = with_batch(&[rows, right.columns]);
    right.view = right.view.broadcast_to(&with_batch(&[len]))?;
    if let Some(bias) = &mut epilogue.bias {
        let row = planner.reshape(bias, &[right.columns])?;
        *bias = planner
            .dense(&row)?
            .broadcast_to(&with_batch(&[right.columns]))?;
    }
    if let Some(residual) = &mut epilogue.residual {
        let reshaped = planner.reshape(&residual.broadcast_to(&shape)?, &matrices)?;
        *residual = planner.with_dense_rows(&reshaped)?;
    }
    let left = Rows::Matrix(planner.with_dense_rows(&left)?);
    planner.detail(format_args!("{rows}x{}x{}", right.depth, right.columns));
    let matrices = planner.reshape(&output, &matrices)?;
    Product {
        left,
        right,
        epilogue,
        output: matrices,
    }
    .emit(planner)?;
    rest.apply(planner, output)
}

/// Packs the right operand now if it is a constant of at least two axes.
fn pack_constant(site: &mut Site<'_>, transposed: bool) -> Result<Option<PackedWeight>> {
    let Some(constant) = site
        .constant(WEIGHTS)
        .filter(|constant| constant.shape.len() >= 2)
    else {
        return Ok(None);
    };
    site.take_constant(WEIGHTS);
    PackedWeight::new(site.weights, site.target.kernels, constant, transposed).map(Some)
}

fn epilogue(inputs: &Inputs, activation: coreloom_kernels::Unary) -> Epilogue {
    let (bias, residual) = (inputs.get(BIAS).cloned(), inputs.get(RESIDUAL).cloned());
    Epilogue {
        bias,
        residual,
        activation,
    }
}

/// Rewrites fuse only products whose operands have two axes or more.
pub fn matmul(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(2, DType::F32)?;
    let (activation, weight) = (fused::activation(site.node)?, pack_constant(site, false)?);
    Ok(Box::new(move |planner, inputs| {
        let (left, right) = (inputs.at(0)?, inputs.get(WEIGHTS));
        if left.rank() == 0 || right.is_some_and(|right| right.rank() == 0) {
            return Err(Error::invalid_input("a scalar is not a matrix"));
        }
        // A vector is a matrix of one row on the left, and of one column on the right.
        let (is_row, is_column) = (
            left.rank() == 1,
            right.is_some_and(|right| right.rank() == 1),
        );
        let right = match &weight {
            Some(weight) => weight.view(planner),
            None if is_column => Packed::new(planner, &inputs.at(WEIGHTS)?.insert_axis(1))?,
            None => Packed::new(planner, inputs.at(WEIGHTS)?)?,
        };
        let left = if is_row { &left.insert_axis(0) } else { left };
        let output = multiply(planner, left, &right, epilogue(inputs, activation))?;
        let (rank, mut shape) = (output.rank(), output.shape.clone());
        for (axis, added) in [(rank - 1, is_column), (rank - 2, is_row)] {
            if added {
                shape.remove(axis);
            }
        }
        Ok(vec![planner.reshape(&output, &shape)?])
    }))
}

pub fn gemm(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(2, DType::F32)?;
    let node = site.node;
    let (alpha, beta) = (node.float_or("alpha", 1.0)?, node.float_or("beta", 1.0)?);
    let transposed = [
        node.flag_or("transA", false)?,
        node.flag_or("transB", false)?,
    ];
    if site
        .constant(WEIGHTS)
        .is_some_and(|constant| constant.shape.len() != 2)
    {
        return Err(Error::new("B is not a matrix"));
    }
    let (activation, weight) = (
        fused::activation(node)?,
        pack_constant(site, transposed[1])?,
    );
    Ok(Box::new(move |planner, inputs| {
        let matrix = |position: usize| match inputs.at(position)? {
            view if view.rank() != 2 => Err(Error::invalid_input(format!(
                "{:?} is not a matrix",
                view.shape
            ))),
            view if transposed[position] => Ok(view.permute(&[1, 0])),
            view => Ok(view.clone()),
        };
        let right = match &weight {
            Some(weight) => weight.view(planner),
            None => Packed::new(planner, &matrix(WEIGHTS)?)?,
        };
        // From opset 29, A may have any rank, and is a stack of rows.
        let (stack, mut epilogue) = (inputs.at(0)?, epilogue(inputs, activation));
        let left = match stack.rank() {
            0 => matrix(0)?,
            1 => stack.insert_axis(0),
            rank if transposed[0] => stack.move_axis(rank - 2, rank - 1),
            _ => stack.clone(),
        };
        let shape = [&left.shape[..stack.rank() - 1], &[right.columns]].concat();
        let scaled = |planner: &mut Planner, view: &View, factor: f32| {
            let factor = planner.constant(&[], &[factor])?;
            binary(planner, Binary::Mul, view, &factor)
        };
        epilogue.bias.take_if(|_| beta == 0.0);
        if let Some(bias) = &mut epilogue.bias {
            bias.broadcast_to(&shape)?;
            if beta != 1.0 {
                *bias = scaled(planner, bias, beta)?;
            }
        }
        let output = if alpha == 1.0 {
            multiply(planner, &left, &right, epilogue)?
        } else {
            let product = multiply(planner, &left, &right, Epilogue::NONE)?;
            let product = scaled(planner, &product, alpha)?;
            epilogue.apply(planner, product)?
        };
        // A fused residual may have broadcast the row that stood for a vector.
        let is_vector = stack.rank() == 1
            && inputs
                .get(fused::RESIDUAL)
                .is_none_or(|residual| residual.rank() < 2);
        Ok(vec![if is_vector {
            output.index(0, 0)
        } else {
            output
        }])
    }))
}

/// Two products around a softmax. The inputs are the queries, the keys with a column each, the values, and perhaps a mask.
pub fn attention(site: &mut Site<'_>) -> Result<Operator> {
    let scale = site.node.float_or("scale", 1.0)?;
    let nan_is_zero = site.node.flag_or("nan_is_zero", false)?;
    Ok(Box::new(move |planner, inputs| {
        let [queries, keys, values] = [inputs.at(0)?, inputs.at(1)?, inputs.at(2)?];
        let heads = Heads::new(planner, [queries, keys, values], inputs.get(3))?;
        Ok(vec![heads.emit(planner, scale, nan_is_zero)?])
    }))
}

/// One input times several matrices, as one product. See [`Parts`].
pub fn projections(site: &mut Site<'_>) -> Result<Operator> {
    let parts = Parts::take(site);
    let weight =
        PackedWeight::side_by_side(site.weights, site.target.kernels, &parts.matrices, false)?;
    let (bias, widths) = (parts.joined(BIAS, 0.0, Constant::to_f32s), parts.widths());
    let bias = site
        .weights
        .pack(&[bias.len()], |to| to.copy_from_slice(&bias))?;
    Ok(Box::new(move |planner, inputs| {
        let (right, bias) = (weight.view(planner), Some(planner.weight(&bias)));
        let output = multiply(
            planner,
            inputs.at(0)?,
            &right,
            Epilogue {
                bias,
                ..Epilogue::NONE
            },
        )?;
        Ok(split_columns(&output, &widths))
    }))
}

/// The constants of a node that stands for several fused products of one input, with an output for
/// each. After that input come each product's other inputs in turn, [`Parts::INPUTS`] of them.
pub struct Parts<'a> {
    pub matrices: Vec<&'a Constant>,
    constants: Vec<Option<&'a Constant>>,
}

impl<'a> Parts<'a> {
    pub const INPUTS: usize = fused::ZERO_POINT;

    pub fn take(site: &mut Site<'a>) -> Self {
        let positions = 0..=site.node.outputs.len() * Self::INPUTS;
        let take = |position| {
            site.constant(position)
                .filter(|_| position % Self::INPUTS != RESIDUAL && position > 0)
                .and_then(|_| site.take_constant(position))
        };
        let constants: Vec<_> = positions.map(take).collect();
        let matrices = constants[WEIGHTS..].iter().step_by(Self::INPUTS);
        Self {
            matrices: matrices.flatten().copied().collect(),
            constants,
        }
    }

    pub fn widths(&self) -> Vec<usize> {
        self.matrices.iter().map(|matrix| matrix.shape[1]).collect()
    }

    /// An element for each column, from each product's input at `position`, which is a row, a
    /// scalar or absent.
    pub fn joined<T: Copy>(
        &self,
        position: usize,
        absent: T,
        read: fn(&Constant) -> Option<Vec<T>>,
    ) -> Vec<T> {
        let constants = self.constants[position..].iter().step_by(Self::INPUTS);
        let rows = constants.zip(self.widths()).flat_map(|(constant, width)| {
            let elements = constant.and_then(read).unwrap_or(vec![absent]);
            elements.into_iter().cycle().take(width)
        });
        rows.collect()
    }
}

pub fn split_columns(view: &View, widths: &[usize]) -> Vec<View> {
    let mut end = 0;
    let part = |width: &usize| {
        end += width;
        view.narrow(view.rank() - 1, end - width..end)
    };
    widths.iter().map(part).collect()
}
