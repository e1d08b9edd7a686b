//! Any convolution as a matrix product whose rows are read through pointers.

use coreloom_abi::{DType, Result};
use coreloom_kernels::{Patches, Slide};

use crate::ops::fused::Epilogue;
use crate::ops::loops::{Convolution, Packed, Product, Rows};
use crate::plan::{Planner, View};

/// With fewer channels than this, a tap is too short to pay for loading its pointers.
const FEW_CHANNELS: usize = 16;

impl Convolution {
    /// `right` has a matrix for each group, whose depth runs by tap and then by channel.
    pub fn direct(mut self, planner: &mut Planner, right: Packed) -> Result<()> {
        let (groups, columns) = (self.groups, right.columns);
        let rows = self.output.len() / (groups * columns);
        let is_pointwise = self
            .slides
            .iter()
            .all(|s| (s.kernel, s.stride, s.pad, s.input) == (1, 1, 0, s.output));
        let (wide, channels) = (self.slides[2], self.input.shape[4]);
        let mut slides = self.slides;
        if groups == 1 && channels < FEW_CHANNELS && wide.kernel > 1 && wide.dilation == 1 {
            (self.input, slides[2]) = self.with_whole_lines(planner)?;
        }
        let images = planner.with_dense_rows(&self.input)?;
        let by_group = |planner: &mut Planner, view: &View| {
            let view = planner.reshape(view, &[rows, groups, view.shape[4] / groups])?;
            Ok::<_, coreloom_abi::Error>(view.permute(&[1, 0, 2]))
        };
        let left = match is_pointwise {
            true => Rows::Matrix(by_group(planner, &images)?),
            false => {
                let strides = std::array::from_fn(|axis| images.strides[axis]);
                Rows::Windows {
                    images,
                    patches: Patches { slides, strides },
                    step: channels / groups,
                }
            }
        };
        let Epilogue {
            bias,
            residual,
            activation,
        } = &self.epilogue;
        let epilogue = Epilogue {
            bias: bias
                .as_ref()
                .map(|bias| planner.reshape(bias, &[groups, columns]))
                .transpose()?,
            residual: residual
                .as_ref()
                .map(|residual| by_group(planner, residual))
                .transpose()?,
            activation: *activation,
        };
        let output = by_group(planner, &self.output)?;
        self.describe(planner, "");
        Product {
            left,
            right,
            epilogue,
            output,
        }
        .emit(planner)
    }

    /// A dense copy of the input with its lines padded, in which the taps across a line are one.
    fn with_whole_lines(&self, planner: &mut Planner) -> Result<(View, Slide)> {
        let wide = self.slides[2];
        let end = wide.pad + wide.input;
        let width = end.max((wide.output - 1) * wide.stride + wide.kernel);
        let slide = Slide {
            input: width,
            kernel: 1,
            pad: 0,
            ..wide
        };
        if width == wide.input {
            return Ok((planner.dense(&self.input)?, slide));
        }
        let mut shape = self.input.shape.clone();
        shape[3] = width;
        let (padded, zero) = (
            planner.tensor(DType::F32, &shape)?,
            planner.constant(&[], &[0f32])?,
        );
        for margin in [0..wide.pad, end..width].map(|range| padded.narrow(3, range)) {
            planner.copy(&zero.broadcast_to(&margin.shape)?, &margin);
        }
        planner.copy(&self.input, &padded.narrow(3, wide.pad..end));
        Ok((padded, slide))
    }
}
