//! Convolution with one filter for each channel, a line of outputs at a time.

use coreloom_abi::Result;
use coreloom_kernels::{Depthwise, Unary};

use super::Convolution;
use crate::plan::{Cost, Planner, View};

/// The most multiply-adds in a piece of a line. Sound is one very long line.
const PIECE_STEPS: usize = 1 << 18;

impl Convolution {
    pub fn depthwise(self, planner: &mut Planner, filters: View) -> Result<()> {
        let (kernels, input) = (
            planner.target.kernels,
            planner.with_dense_rows(&self.input)?,
        );
        self.describe(planner, " depthwise");
        let Self {
            slides: [_, high, wide],
            groups: channels,
            epilogue,
            output,
            ..
        } = self;
        let taps = high.kernel * wide.kernel;
        let piece = (PIECE_STEPS / (taps * channels))
            .max(1)
            .next_multiple_of(Depthwise::PIXELS);
        let pieces = wide.output.div_ceil(piece);
        // Loads and stores make a multiply-add here about twice as dear as in a product.
        let flops =
            (4 * taps as u64 + epilogue.activation.flops()).saturating_mul(output.len() as u64);
        let cost = Cost::new(flops, input.bytes() + output.bytes());
        planner.emit(
            input.shape[0] * high.output * pieces,
            cost,
            0,
            move |buffers, units, _| {
                for (line, x) in units.map(|unit| (unit / pieces, unit % pieces * piece)) {
                    let image = (line / high.output) as isize * input.strides[0];
                    let (start, len) = (
                        line * wide.output * channels,
                        piece.min(wide.output - x) * channels,
                    );
                    let work = Depthwise {
                        slides: [high, wide],
                        channels,
                        input: (
                            buffers.start::<f32>(&input).wrapping_offset(image),
                            [input.strides[2], input.strides[3]],
                        ),
                        filters: buffers.start(&filters),
                        bias: epilogue
                            .bias
                            .as_ref()
                            .map_or(std::ptr::null(), |bias| buffers.start(bias)),
                        activation: if epilogue.residual.is_some() {
                            Unary::IDENTITY
                        } else {
                            epilogue.activation
                        },
                        line: line % high.output,
                        pixels: (x, wide.output.min(x + piece)),
                        output: buffers.start::<f32>(&output).wrapping_add(start),
                    };
                    // SAFETY: the piece lies within the output, and no other unit has it.
                    let sums = unsafe {
                        kernels.depthwise(&work);
                        std::slice::from_raw_parts_mut(work.output.add(x * channels), len)
                    };
                    if let Some(residual) = &epilogue.residual {
                        let residual = &buffers.read::<f32>(residual)[start + x * channels..];
                        sums.iter_mut()
                            .zip(residual)
                            .for_each(|(sum, more)| *sum += more);
                        kernels.unary_in_place(epilogue.activation, sums);
                    }
                }
                Ok(())
            },
        );
        Ok(())
    }
}
