//! `QuantizeLinear` and `DequantizeLinear`, with scales for a tensor, an axis or blocks.

use coreloom_abi::{DType, Error, Result};

use super::args::{ensure, refuse_if, scalar, single};
use super::formula::{Aligned, Formula};
use super::{Site, axis, gather, generate, lanes};
use crate::plan::{Buffers, Inputs, Operator, Planner, View};

/// Adding this to a float of up to 2²² rounds it to an integer, ties to even, and leaves that
/// integer in the low bits. Unlike `round_ties_even` and `as`, it vectorises on any CPU.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Which elements share a scale and a zero point.
#[derive(Clone, Copy)]
struct Granularity {
    axis: i64,
    block: i64,
}

impl Granularity {
    fn new(site: &Site<'_>) -> Result<Self> {
        let block = site.node.int_or("block_size", 0)?;
        refuse_if!(block < 0, "`block_size` is {block}");
        Ok(Self {
            axis: site.node.int_or("axis", 1)?,
            block,
        })
    }

    /// The input, and the scale and the zero point as views that broadcast to it.
    fn operands(self, planner: &mut Planner, inputs: &Inputs) -> Result<[View; 3]> {
        let input = inputs.at(0)?;
        let zero_point = match inputs.get(2) {
            Some(zero_point) => self.spread(planner, zero_point, input)?,
            None => planner.constant(&[], &[0u8])?,
        };
        Ok([
            input.clone(),
            self.spread(planner, inputs.at(1)?, input)?,
            zero_point,
        ])
    }

    fn spread(self, planner: &mut Planner, parameter: &View, input: &View) -> Result<View> {
        if parameter.len() == 1 {
            return scalar(parameter);
        }
        let (axis, mut shape) = (axis(self.axis, input.rank())?, input.shape.clone());
        match self.block {
            0 => shape = [shape[axis]][..].into(),
            block => shape[axis] = shape[axis].div_ceil(block as usize),
        }
        ensure!(
            parameter.shape == shape,
            "a scale or zero point is {:?}, not {shape:?}",
            parameter.shape
        );
        if self.block == 0 {
            return Ok(
                (axis + 1..input.rank()).fold(parameter.clone(), |view, _| view.insert_axis(1))
            );
        }
        let blocks = generate::table(
            planner,
            input.shape[axis],
            Box::new(move |at| at / self.block),
        )?;
        gather::take(planner, parameter, axis, &blocks)
    }
}

pub fn quantize(site: &mut Site<'_>) -> Result<Operator> {
    let (from, scale) = (site.dtype(0)?, site.dtype(1)?);
    let precision = site.type_attribute("precision")?.unwrap_or(scale);
    refuse_if!(
        [from, scale, precision] != [DType::F32; 3],
        "it does not divide in float32"
    );
    let to = match site.input(2) {
        Some(_) => site.dtype(2)?,
        None => site.type_attribute("output_dtype")?.unwrap_or(DType::U8),
    };
    let limits = lanes::limits(to).filter(|_| to.size() <= 2);
    let (least, greatest) = limits.ok_or_else(|| Error::new(format!("its output is {to}")))?;
    let level = move |x: f32, scale: f32, zero_point: f32| {
        let steps = (x / scale)
            .max(least as f32 - zero_point)
            .min(greatest as f32 - zero_point);
        steps + ROUNDER + zero_point
    };
    let (granularity, formula) = (
        Granularity::new(site)?,
        Formula::ternary(100, move |x, s, z| level(x, s, z) - ROUNDER),
    );
    single(move |planner, inputs| {
        let operands = granularity.operands(planner, inputs)?;
        let Some((aligned, whole)) = PerTensor::new(planner, &operands, to)? else {
            return formula.apply(planner, &operands.each_ref(), to);
        };
        planner.fill(
            &aligned.output,
            1,
            aligned.cost(48),
            move |buffers, positions, output| {
                let [scale, zero_point] = whole.parameters(buffers);
                for (y, &x) in output
                    .iter_mut()
                    .zip(&buffers.read(&whole.input)[positions])
                {
                    *y = level(x, scale, zero_point).to_bits() as u8;
                }
                Ok(())
            },
        );
        Ok(aligned.result)
    })
}

pub fn dequantize(site: &mut Site<'_>) -> Result<Operator> {
    let (from, scale) = (site.common_type([0, 2])?, site.dtype(1)?);
    refuse_if!(lanes::limits(from).is_none(), "input 0 is {from}");
    let (granularity, to) = (
        Granularity::new(site)?,
        site.type_attribute("output_dtype")?.unwrap_or(scale),
    );
    refuse_if!(lanes::lane_of(to) != DType::F32, "its output is {to}");
    let formula = Formula::ternary(16, |x: f32, scale, zero_point| (x - zero_point) * scale);
    // Flipping the top bit of a signed byte adds 128 to it.
    let flip = if from == DType::I8 { 128 } else { 0 };
    single(move |planner, inputs| {
        let operands = granularity.operands(planner, inputs)?;
        let Some((aligned, whole)) = PerTensor::new(planner, &operands, to)? else {
            return formula.apply(planner, &operands.each_ref(), to);
        };
        planner.fill(
            &aligned.output,
            1,
            aligned.cost(16),
            move |buffers, positions, output| {
                let [scale, zero_point] = whole.parameters(buffers);
                for (y, &x) in output
                    .iter_mut()
                    .zip(&buffers.read::<u8>(&whole.input)[positions])
                {
                    *y = (f32::from(x ^ flip) - (zero_point + f32::from(flip))) * scale;
                }
                Ok(())
            },
        );
        Ok(aligned.result)
    })
}

/// The usual case for activations, which has loops of its own: between `f32` and bytes, with one
/// scale.
struct PerTensor {
    /// Dense, in the output's order.
    input: View,
    parameters: [View; 2],
}

impl PerTensor {
    fn new(
        planner: &mut Planner,
        [input, scale, zero_point]: &[View; 3],
        to: DType,
    ) -> Result<Option<(Aligned, Self)>> {
        let usual = matches!(
            (input.dtype, to),
            (DType::F32, DType::U8 | DType::I8) | (DType::U8 | DType::I8, DType::F32)
        );
        if !usual || scale.rank() + zero_point.rank() > 0 {
            return Ok(None);
        }
        let aligned = Aligned::new(planner, &[input], to)?;
        let (input, parameters) = (
            planner.dense(&aligned.inputs[0])?,
            [scale.clone(), zero_point.clone()],
        );
        Ok(Some((aligned, Self { input, parameters })))
    }

    fn parameters(&self, buffers: &Buffers) -> [f32; 2] {
        self.parameters
            .each_ref()
            .map(|view| lanes::first(buffers, view))
    }
}
