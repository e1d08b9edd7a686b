//! Products of 8-bit integers: `DynamicQuantizeLinear`, `MatMulInteger`, and the two fused with
//! their rescaling.

use coreloom_abi::{DType, Error, Result};
use coreloom_graph::Constant;
use coreloom_kernels::Quantization;

use super::Site;
use super::fused::{self, BIAS, Epilogue, RESIDUAL, SCALE, WEIGHTS, ZERO_POINT};
use super::loops::{IntegerMatrix, quantization};
use super::matmul::{Parts, split_columns};
use crate::plan::{Buffers, Cost, Operator};

pub fn dynamic_quantize_linear(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(1, DType::F32)?;
    Ok(Box::new(|planner, inputs| {
        let input = planner.dense(inputs.at(0)?)?;
        let found = quantization(planner, &input)?;
        let (for_step, for_zero) = (found.clone(), found.clone());
        let bytes = planner.tensor(DType::U8, &input.shape)?;
        let (step, zero) = (
            planner.tensor(DType::F32, &[])?,
            planner.tensor(DType::U8, &[])?,
        );
        let cost = Cost::new(64 * input.len() as u64, 5 * bytes.bytes());
        planner.fill(&bytes, 1, cost, move |buffers, range, bytes: &mut [u8]| {
            let (quantization, floats) = (found(buffers), &buffers.read(&input)[range]);
            bytes
                .iter_mut()
                .zip(floats)
                .for_each(|(byte, &x)| *byte = quantization.apply(x));
            Ok(())
        });
        planner.fill(&step, 1, Cost::default(), move |buffers, _, step| {
            step[0] = for_step(buffers).step;
            Ok(())
        });
        planner.fill(&zero, 1, Cost::default(), move |buffers, _, zero| {
            zero[0] = for_zero(buffers).zero as u8;
            Ok(())
        });
        Ok(vec![bytes, step, zero])
    }))
}

pub fn matmul_integer(site: &mut Site<'_>) -> Result<Operator> {
    let types = [site.dtype(0)?, site.dtype(1)?];
    let is_zero_of = |position: usize| {
        site.input(position + 2)
            .is_none_or(|zero| zero.dtype() == Some(types[position]))
    };
    if !types
        .iter()
        .all(|dtype| matches!(dtype, DType::U8 | DType::I8))
        || !is_zero_of(0)
        || !is_zero_of(1)
    {
        return Err(Error::new("the inputs are not matching 8-bit integers"));
    }
    let weights = site
        .take_constant(WEIGHTS)
        .filter(|weights| weights.shape.len() == 2 && !weights.is_empty());
    let weights = weights.ok_or_else(|| Error::new("B is not a constant matrix"))?;
    let zeros = site
        .input(3)
        .map_or(Some(vec![0]), |_| site.take_constant(3)?.to_i64s());
    let zeros = zeros.filter(|zeros| zeros.len() == 1 || zeros.len() == weights.shape[1]);
    let zeros =
        zeros.ok_or_else(|| Error::new("B's zero point is not a constant number or row"))?;
    if site.input(2).is_some_and(|zero| {
        zero.fixed_shape()
            .is_none_or(|shape| shape.iter().any(|&size| size != 1))
    }) {
        return Err(Error::new("A's zero point is not one number"));
    }
    let zeros: Vec<_> = zeros.into_iter().cycle().take(weights.shape[1]).collect();
    let (matrix, signed) = (
        IntegerMatrix::pack(site, &[weights], &zeros)?,
        types[0] == DType::I8,
    );
    Ok(Box::new(move |planner, inputs| {
        let (integers, left, zero) = (
            planner.target.kernels.integers(),
            planner.dense(inputs.at(0)?)?,
            inputs.get(2).cloned(),
        );
        let output = planner.tensor(DType::I32, &matrix.output_shape(&left)?)?;
        if zero.as_ref().is_some_and(|zero| zero.len() != 1) {
            return Err(Error::invalid_input("A's zero point is not one number"));
        }
        let words = matrix.words(planner, &left, move |_, rows| {
            rows.for_each(|(bytes, row)| integers.widen(bytes, signed, row))
        })?;
        let input = move |buffers: &Buffers| {
            let zero = zero.as_ref().map_or(0, |zero| buffers.read::<u8>(zero)[0]);
            Quantization {
                step: 1.0,
                zero: (zero ^ if signed { 128 } else { 0 }).into(),
            }
        };
        matrix.multiply(
            planner,
            (words, input),
            (None, Epilogue::NONE),
            output.clone(),
        );
        Ok(vec![output])
    }))
}

/// Quantises its input, and multiplies by one or several matrices: see [`Parts`].
pub fn dynamic_matmul(site: &mut Site<'_>) -> Result<Operator> {
    let (activation, parts) = (fused::activation(site.node)?, Parts::take(site));
    let matrix = IntegerMatrix::pack(
        site,
        &parts.matrices,
        &parts.joined(ZERO_POINT, 0, Constant::to_i64s),
    )?;
    let mut row = |position| {
        let floats = parts.joined(position, 0.0, Constant::to_f32s);
        site.weights
            .pack(&[floats.len()], |to| to.copy_from_slice(&floats))
    };
    let (scales, bias, widths) = (row(SCALE)?, row(BIAS)?, parts.widths());
    Ok(Box::new(move |planner, inputs| {
        let (integers, left) = (
            planner.target.kernels.integers(),
            planner.dense(inputs.at(0)?)?,
        );
        let shape = matrix.output_shape(&left)?;
        let output = planner.tensor(DType::F32, &shape)?;
        let (bias, residual) = (Some(planner.weight(&bias)), inputs.get(RESIDUAL).cloned());
        let mut epilogue = Epilogue {
            bias,
            residual,
            activation,
        };
        let rest = epilogue.split_off(&shape, scales.shape[0]);
        if let Some(residual) = &mut epilogue.residual {
            *residual = planner.dense(&residual.broadcast_to(&shape)?)?;
        }
        let input = quantization(planner, &left)?;
        let found = input.clone();
        let words = matrix.words(planner, &left, move |buffers, rows| {
            let quantization = found(buffers);
            rows.for_each(|(floats, row)| integers.quantize(floats, quantization, row));
        })?;
        let scales = Some(planner.weight(&scales));
        matrix.multiply(planner, (words, input), (scales, epilogue), output.clone());
        Ok(split_columns(&rest.apply(planner, output)?, &widths))
    }))
}
