//! The geometry of ONNX's sliding windows, which convolution and pooling share.

use coreloom_abi::{Error, Result};
use coreloom_graph::Node;
use coreloom_kernels::Slide;

/// No size, stride or padding may pass this, so that their products cannot overflow.
const LIMIT: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AutoPad {
    NotSet,
    Valid,
    /// As many outputs as strides fit the input, with any odd padding at the end.
    SameUpper,
    SameLower,
}

/// A node's window attributes. A list that is absent is empty.
#[derive(Clone, Debug)]
pub struct Window {
    pub kernel_shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    /// Before each axis, and then after each.
    pub pads: Vec<usize>,
    pub auto_pad: AutoPad,
    pub ceil_mode: bool,
}

/// A window on one input: depth, height and width, of which the first may be [`Slide::NONE`].
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub slides: [Slide; 3],
    /// The padding after the last input.
    pub end_pads: [usize; 3],
    rank: usize,
}

impl Geometry {
    /// The spatial sizes of the output.
    pub fn output(&self) -> Vec<usize> {
        self.slides[3 - self.rank..]
            .iter()
            .map(|slide| slide.output)
            .collect()
    }
}

impl Window {
    pub fn new(node: &Node) -> Result<Self> {
        let list = |name, least, most| {
            let ints = node.ints(name)?.unwrap_or_default();
            if ints.len() > most {
                return Err(Error::new("windows have at most 3 dimensions"));
            }
            let size = |&int: &i64| {
                usize::try_from(int)
                    .ok()
                    .filter(|size| (least..=LIMIT).contains(size))
            };
            let sizes: Option<Vec<_>> = ints.iter().map(size).collect();
            sizes.ok_or_else(|| {
                Error::new(format!("`{name}` is {ints:?}, not from {least} to {LIMIT}"))
            })
        };
        Ok(Self {
            kernel_shape: list("kernel_shape", 1, 3)?,
            strides: list("strides", 1, 3)?,
            dilations: list("dilations", 1, 3)?,
            pads: list("pads", 0, 6)?,
            auto_pad: match node.string_or("auto_pad", "")? {
                "" | "NOTSET" => AutoPad::NotSet,
                "VALID" => AutoPad::Valid,
                "SAME_UPPER" => AutoPad::SameUpper,
                "SAME_LOWER" => AutoPad::SameLower,
                other => return Err(Error::new(format!("`auto_pad` is {other:?}"))),
            },
            ceil_mode: node.flag_or("ceil_mode", false)?,
        })
    }

    /// Fails unless the attributes suit a kernel of these spatial sizes.
    pub fn check(&self, kernel: &[usize]) -> Result<()> {
        let rank = kernel.len();
        if !(1..=3).contains(&rank) {
            return Err(Error::new(format!(
                "windows have 1 to 3 dimensions, not {rank}"
            )));
        }
        let fits = |list: &[usize], len| list.is_empty() || list.len() == len;
        let fit = fits(&self.strides, rank)
            && fits(&self.dilations, rank)
            && fits(&self.pads, 2 * rank)
            && (self.kernel_shape.is_empty() || self.kernel_shape == kernel)
            && kernel.iter().all(|size| (1..=LIMIT).contains(size));
        match fit {
            true => Ok(()),
            false => Err(Error::new(format!(
                "the attributes do not suit a kernel of {kernel:?}"
            ))),
        }
    }

    /// Lays a kernel on an input. Both shapes are spatial only.
    pub fn on(&self, input: &[usize], kernel: &[usize]) -> Result<Geometry> {
        self.check(kernel)?;
        let rank = kernel.len();
        let misfit = || {
            Error::invalid_input(format!(
                "a window of {kernel:?} does not fit an input of {input:?}"
            ))
        };
        if input.len() != rank {
            return Err(misfit());
        }
        let mut geometry = Geometry {
            slides: [Slide::NONE; 3],
            end_pads: [0; 3],
            rank,
        };
        for axis in 0..rank {
            let place = 3 - rank + axis;
            (geometry.slides[place], geometry.end_pads[place]) = self
                .slide(axis, rank, input[axis], kernel[axis])
                .ok_or_else(misfit)?;
        }
        Ok(geometry)
    }

    fn slide(
        &self,
        axis: usize,
        rank: usize,
        input: usize,
        kernel: usize,
    ) -> Option<(Slide, usize)> {
        let [stride, dilation] =
            [&self.strides, &self.dilations].map(|list| *list.get(axis).unwrap_or(&1));
        let reach = (kernel - 1) * dilation + 1;
        let same = ((input.div_ceil(stride).max(1) - 1) * stride + reach).saturating_sub(input);
        let [pad, end_pad] = match self.auto_pad {
            AutoPad::NotSet => [axis, rank + axis].map(|entry| *self.pads.get(entry).unwrap_or(&0)),
            AutoPad::Valid => [0, 0],
            AutoPad::SameUpper => [same / 2, same - same / 2],
            AutoPad::SameLower => [same - same / 2, same / 2],
        };
        let padded = input + pad + end_pad;
        let output = match self.auto_pad {
            AutoPad::SameUpper | AutoPad::SameLower => input.div_ceil(stride),
            // The last window may pass the end, but not start in the padding there.
            _ if self.ceil_mode => {
                let windows = (padded + stride - 1).checked_sub(reach)? / stride + 1;
                windows.min((input + pad).div_ceil(stride))
            }
            _ => padded.checked_sub(reach)? / stride + 1,
        };
        Some((
            Slide {
                input,
                output,
                kernel,
                stride,
                dilation,
                pad,
            },
            end_pad,
        ))
    }
}
