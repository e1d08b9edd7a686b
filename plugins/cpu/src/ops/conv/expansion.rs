//! A 1x1 convolution and the depthwise one after it, a band of lines at a time, so that the wide
//! image between them never leaves the cache.

use coreloom_abi::Result;
use coreloom_graph::Constant;
use coreloom_kernels::{Filters, Slide, Unary};

use super::check_input;
use crate::ops::Site;
use crate::ops::fused::{self, BIAS, EXPANSION, EXPANSION_ACTIVATION, Epilogue, SCALE, WEIGHTS};
use crate::ops::loops::{Convolution, PackedWeight, Pointwise};
use crate::ops::matmul::multiply;
use crate::plan::{Planner, View, Weight};

/// The most multiply-adds of the 1x1 convolution in one band.
const BAND_STEPS: usize = 3 << 20;

/// The 1x1 convolution.
pub struct Expansion {
    matrix: PackedWeight,
    bias: Weight,
    activation: Unary,
}

impl Expansion {
    pub fn take(site: &mut Site<'_>) -> Result<Option<Self>> {
        let mut take = |position| site.take_constant(EXPANSION + position);
        let Some(filters) = take(WEIGHTS) else {
            return Ok(None);
        };
        let [bias, scales] =
            [BIAS, SCALE].map(|position| take(position).and_then(Constant::to_f32s));
        let (kernels, columns, depth) = (site.target.kernels, filters.shape[0], filters.shape[1]);
        let filters = Filters {
            bytes: &filters.bytes,
            scales: scales.as_deref(),
            outputs: columns,
            channels: depth,
            taps: 1,
        };
        let weight = site
            .weights
            .pack_factors(&[kernels.packed_len(depth, columns)], |to| {
                kernels.pack_filters(filters, to)
            })?;
        Ok(Some(Self {
            matrix: PackedWeight {
                weight,
                depth,
                columns,
            },
            bias: site.weights.pack(&[columns], |to| {
                bias.iter().for_each(|bias| to.copy_from_slice(bias))
            })?,
            activation: fused::activation_in(site.node, EXPANSION_ACTIVATION)?,
        }))
    }

    pub fn check(&self, input: &View) -> Result<()> {
        let PackedWeight { depth, columns, .. } = self.matrix;
        check_input(input, &[columns, depth, 1, 1], depth)
    }

    /// Plans both. `conv` has the input of the first and all else of the second.
    pub fn then(&self, planner: &mut Planner, mut conv: Convolution, filters: View) -> Result<()> {
        let (right, bias) = (self.matrix.view(planner), planner.weight(&self.bias));
        let Some(band) = self.band(planner, conv.slides) else {
            let epilogue = Epilogue {
                bias: Some(bias),
                residual: None,
                activation: self.activation,
            };
            conv.input = multiply(planner, &conv.input, &right, epilogue)?;
            return conv.depthwise(planner, filters);
        };
        let first = Pointwise {
            right,
            bias,
            activation: self.activation,
        };
        conv.expanded_depthwise(planner, first, filters, band)
    }

    /// The output lines in a band, if bands pay. Their edges overlap, and are expanded twice.
    fn band(&self, planner: &Planner, [_, high, wide]: [Slide; 3]) -> Option<usize> {
        let (target, PackedWeight { depth, columns, .. }) = (planner.target, &self.matrix);
        let line_len = (wide.input * columns).max(1);
        let most = (target.l2_bytes / 4 / (4 * line_len)).min(BAND_STEPS / (line_len * depth));
        let overlap = ((high.kernel - 1) * high.dilation + 1).saturating_sub(high.stride);
        let (fitting, least) = (
            most.checked_sub(overlap)? / high.stride,
            (4 * overlap).div_ceil(high.stride).max(1),
        );
        let spills = 4 * line_len * high.input > target.l2_bytes / 2;
        let pays = spills && fitting >= least && high.output / least >= target.cores;
        pays.then(|| (high.output.div_ceil(4 * target.cores)).clamp(least, fitting))
    }
}
