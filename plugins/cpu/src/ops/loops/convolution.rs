//! What the methods of convolution share.

use coreloom_kernels::Slide;

use super::is_rows;
use crate::ops::fused::Epilogue;
use crate::plan::{Planner, View};

/// One convolution at known sizes. Images are `[batch, depth, height, width, channels]`.
pub struct Convolution {
    /// Each pixel's channels are contiguous.
    pub input: View,
    pub slides: [Slide; 3],
    pub groups: usize,
    /// The bias is a dense row, and the residual is laid out like the output.
    pub epilogue: Epilogue,
    /// Dense.
    pub output: View,
}

impl Convolution {
    /// Whether the views and the slides agree on a convolution in two dimensions.
    pub(super) fn is_planar(&self) -> bool {
        let ([deep, high, wide], Epilogue { bias, residual, .. }) = (self.slides, &self.epilogue);
        let (images, channels) = (self.output.shape[0], self.output.shape[4]);
        let is_output = |view: &View| {
            is_rows(view, &[images, 1, high.output, wide.output], &[channels]) && view.is_dense()
        };
        (deep.input, deep.output) == (1, 1)
            && is_rows(
                &self.input,
                &[images, 1, high.input, wide.input],
                &self.input.shape[4..],
            )
            && bias.iter().all(|bias| is_rows(bias, &[], &[channels]))
            && residual.iter().chain([&self.output]).all(is_output)
    }

    pub fn describe(&self, planner: &mut Planner, method: &str) {
        let ([_, high, wide], input, output) = (self.slides, &self.input.shape, &self.output.shape);
        planner.detail(format_args!(
            "{}x{}{method} {}>{} at {}x{}",
            high.kernel, wide.kernel, input[4], output[4], high.output, wide.output
        ));
    }
}

/// Adds the start of `more` to `sums`.
pub fn add(sums: &mut [f32], more: &[f32]) {
    sums.iter_mut()
        .zip(more)
        .for_each(|(sum, more)| *sum += more);
}
