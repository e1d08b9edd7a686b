//! The normalisations.

use coreloom_abi::{DType, Result};
use coreloom_kernels::{Binary, Normalization, Reduction};

use super::args::{ensure, ensure_channels, refuse_if, single};
use super::elementwise::{binary, mul_add};
use super::formula::Formula;
use super::reduce::{mean, reduce, reduce_axis};
use super::{Site, axis};
use crate::plan::{Cost, Operator, Planner, View};

/// A longer row would make too long a unit, so it is normalised in several loops.
const MAX_ROW: usize = 1 << 15;

/// `LayerNormalization` and `RMSNormalization`.
#[derive(Clone, Copy)]
struct Layer {
    epsilon: f32,
    centre: bool,
}

pub fn layer(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(2, DType::F32)?;
    let node = site.node;
    let layer = Layer {
        epsilon: node.float_or("epsilon", 1e-5)?,
        centre: node.is("LayerNormalization"),
    };
    let (first, wants_statistics) = (node.int_or("axis", -1)?, site.limit_outputs(1).is_err());
    let stash = site.type_attribute("stash_type")?.unwrap_or(DType::F32);
    refuse_if!(
        wants_statistics && stash != DType::F32,
        "its statistics are {stash}"
    );
    Ok(Box::new(move |planner, inputs| {
        let (input, scale, bias) = (inputs.at(0)?, inputs.at(1)?, inputs.get(2));
        let first = axis(first, input.rank())?;
        let row = &input.shape[first..];
        let is_row = |view: &View| view.rank() <= row.len();
        let short = (1..=MAX_ROW).contains(&row.iter().product());
        match short && !wants_statistics && is_row(scale) && bias.is_none_or(is_row) {
            true => Ok(vec![layer.by_rows(planner, input, first, scale, bias)?]),
            false => layer.in_steps(planner, input, first, scale, bias),
        }
    }))
}

impl Layer {
    fn by_rows(
        self,
        planner: &mut Planner,
        input: &View,
        first: usize,
        scale: &View,
        bias: Option<&View>,
    ) -> Result<View> {
        let mut as_row = |view: &View| planner.dense(&view.broadcast_to(&input.shape[first..])?);
        let (scale, bias) = (as_row(scale)?, bias.map(as_row).transpose()?);
        let mut order = input.order();
        order.retain(|axis| *axis < first);
        order.extend(first..input.rank());
        let input = planner.dense(&input.permute(&order))?;
        let output = planner.tensor(DType::F32, &input.shape)?;
        let (kernels, len) = (planner.target.kernels, scale.len());
        let cost = Cost::new(12 * input.len() as u64, 2 * input.bytes());
        planner.fill(&output, len, cost, move |buffers, rows, output| {
            let norm = Normalization {
                scale: buffers.read(&scale),
                bias: bias.as_ref().map(|bias| buffers.read(bias)),
                epsilon: self.epsilon,
                centre: self.centre,
            };
            kernels.normalize(
                norm,
                &buffers.read(&input)[rows.start * len..rows.end * len],
                output,
            );
            Ok(())
        });
        Ok(output.unpermute(&order))
    }

    /// Also gives the mean and the inverse of the standard deviation.
    fn in_steps(
        self,
        planner: &mut Planner,
        input: &View,
        first: usize,
        scale: &View,
        bias: Option<&View>,
    ) -> Result<Vec<View>> {
        let axes = Vec::from_iter(first..input.rank());
        let centre = self
            .centre
            .then(|| mean(planner, input, &axes, Reduction::Sum))
            .transpose()?;
        let centred = match &centre {
            Some(centre) => binary(planner, Binary::Sub, input, centre)?,
            None => input.clone(),
        };
        let variance = mean(planner, &centred, &axes, Reduction::SumSquares)?;
        let one = planner.constant(&[], &[1f32])?;
        let inverse = over_deviation(planner, &one, &variance, self.epsilon)?;
        let (unit, scale) = (
            binary(planner, Binary::Mul, &centred, &inverse)?,
            scale.broadcast_to(&input.shape)?,
        );
        let output = match bias {
            Some(bias) => mul_add(planner, &unit, &scale, &bias.broadcast_to(&input.shape)?)?,
            None => binary(planner, Binary::Mul, &unit, &scale)?,
        };
        Ok([output]
            .into_iter()
            .chain(centre)
            .chain([inverse])
            .collect())
    }
}

fn over_deviation(
    planner: &mut Planner,
    scale: &View,
    variance: &View,
    epsilon: f32,
) -> Result<View> {
    let formula = Formula::binary(80, move |scale: f32, variance: f32| {
        scale / (variance + epsilon).sqrt()
    });
    formula.apply(planner, &[scale, variance], DType::F32)
}

/// `(input - mean) / sqrt(variance + epsilon) * scale + bias`, in one pass over the input.
fn standardize(
    planner: &mut Planner,
    input: &View,
    [scale, bias, mean, variance]: [&View; 4],
    epsilon: f32,
) -> Result<View> {
    let factor = over_deviation(planner, scale, variance, epsilon)?;
    let shift = Formula::ternary(16, |bias: f32, mean, factor| bias - mean * factor);
    let shift = shift.apply(planner, &[bias, mean, &factor], DType::F32)?;
    mul_add(planner, input, &factor, &shift)
}

pub fn batch(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(5, DType::F32)?;
    site.limit_outputs(1)?;
    refuse_if!(
        site.node.flag_or("training_mode", false)?,
        "training mode is not implemented"
    );
    refuse_if!(!site.node.flag_or("spatial", true)?, "`spatial` is 0");
    let epsilon = site.node.float_or("epsilon", 1e-5)?;
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        let mut shape = vec![1; input.rank().saturating_sub(1)];
        if let Some(&channels) = input.shape.get(1) {
            shape[0] = channels;
        }
        let mut per_channel = |position| planner.reshape(inputs.at(position)?, &shape);
        let parameters = [
            per_channel(1)?,
            per_channel(2)?,
            per_channel(3)?,
            per_channel(4)?,
        ];
        standardize(planner, input, parameters.each_ref(), epsilon)
    })
}

/// `GroupNormalization`, and `InstanceNormalization`, which has a group for each channel.
pub fn group(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(3, DType::F32)?;
    let groups = site
        .node
        .is("GroupNormalization")
        .then(|| site.required_int("num_groups"))
        .transpose()?;
    refuse_if!(
        groups.is_some_and(|groups| groups < 1),
        "`num_groups` is not positive"
    );
    let epsilon = site.node.float_or("epsilon", 1e-5)?;
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        ensure_channels(input)?;
        if input.is_empty() {
            return Ok(input.clone());
        }
        let (images, channels, pixels) = (
            input.shape[0],
            input.shape[1],
            input.shape[2..].iter().product(),
        );
        let groups = groups.map_or(channels, |groups| groups as usize);
        ensure!(
            channels % groups == 0,
            "{channels} channels do not make {groups} groups"
        );
        let x = planner.reshape(input, &[images, groups, channels / groups, pixels])?;
        // Opset 18 has a scale and a bias for each group, and opset 21 for each channel.
        let mut parameter = |view: &View| {
            planner.reshape(
                view,
                &[groups, if view.len() == groups { 1 } else { x.shape[2] }, 1],
            )
        };
        let (scale, bias) = (parameter(inputs.at(1)?)?, parameter(inputs.at(2)?)?);
        let count = planner.constant(&[], &[(x.shape[2] * pixels) as f32])?;
        let mut moment = |sum, centres: Option<&View>| {
            let of_channels = reduce_axis(planner, &x, 3, sum, centres)?;
            let of_groups = reduce(planner, &of_channels, &[2], Reduction::Sum)?;
            binary(planner, Binary::Div, &of_groups, &count)
        };
        let mean = moment(Reduction::Sum, None)?;
        let variance = moment(Reduction::SumSquares, Some(&mean))?;
        let output = standardize(planner, &x, [&scale, &bias, &mean, &variance], epsilon)?;
        planner.reshape(&output, &input.shape)
    })
}

pub fn lp(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(1, DType::F32)?;
    let (along, p) = (site.node.int_or("axis", -1)?, site.node.int_or("p", 2)?);
    refuse_if!(!(1..=2).contains(&p), "`p` is {p}");
    let sum = if p == 1 {
        Reduction::SumAbs
    } else {
        Reduction::SumSquares
    };
    let root = Formula::unary(80, move |sum: f32| match sum {
        0.0 => 1.0,
        _ if p == 1 => sum,
        _ => sum.sqrt(),
    });
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        let sums = reduce(planner, input, &[axis(along, input.rank())?], sum)?;
        let norms = root.apply(planner, &[&sums], DType::F32)?;
        binary(planner, Binary::Div, input, &norms)
    })
}
