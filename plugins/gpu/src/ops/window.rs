//! Windows that slide over images: what convolution and pooling share, and pooling itself.
//!
//! Results are channels-last, so that a thread reads and writes four channels at once. A window of
//! one dimension is one of two whose height is 1.

use coreloom_abi::{DType, Error, Result};
use coreloom_cpu::shared::{Slide, View, Window};
use coreloom_graph::{Graph, Node};

use super::epilogue::Epilogue;
use super::{Operator, not_for, single};
use crate::plan::{Kernel, Planner};

/// Software drivers end a thread's loops after 65,535 turns in all.
pub const MOST_TAPS: usize = 1 << 14;

/// A window on one input.
pub struct Placed {
    /// Along y and x.
    pub slides: [Slide; 2],
    end_pads: [usize; 2],
    /// The result's shape, with channels second.
    pub shape: Vec<usize>,
}

/// What [`Placed::slide`] makes of the pixels under a window.
#[derive(Clone, Copy)]
pub enum Pooling<'a> {
    Max,
    Mean {
        counts_padding: bool,
    },
    /// A sum, with weights by y, x and channel.
    Weighted(&'a View),
}

impl Placed {
    pub fn new(window: &Window, input: &View, kernel: &[usize], channels: usize) -> Result<Self> {
        let geometry = window.on(input.shape.get(2..).unwrap_or_default(), kernel)?;
        if kernel.len() > 2 {
            return Err(Error::invalid_input("the window has three dimensions"));
        }
        let ([_, y, x], [_, below, right]) = (geometry.slides, geometry.end_pads);
        Ok(Self {
            slides: [y, x],
            end_pads: [below, right],
            shape: [&[input.shape[0], channels], &geometry.output()[..]].concat(),
        })
    }

    /// A new channels-last tensor of the result's shape.
    pub fn result(&self, planner: &mut Planner) -> Result<View> {
        let order: Vec<_> = [0]
            .into_iter()
            .chain(2..self.shape.len())
            .chain([1])
            .collect();
        planner.tensor_in_order(DType::F32, &self.shape, &order)
    }

    /// A kernel that has what `window.wgsl` needs. The last axes of `images` are y, x and channel.
    pub fn kernel(&self, images: &View) -> Kernel {
        let mut kernel = Kernel::default();
        kernel.read_quads("images", images, 3);
        kernel.int("channels", images.shape[images.rank() - 1]);
        for (axis, slide) in ["y", "x"].iter().zip(self.slides) {
            kernel.int(&format!("input_{axis}"), slide.input);
            kernel.int(&format!("output_{axis}"), slide.output);
            kernel.int(&format!("kernel_{axis}"), slide.kernel);
            kernel.int(&format!("stride_{axis}"), slide.stride);
            kernel.int(&format!("dilation_{axis}"), slide.dilation);
            kernel.int(&format!("pad_{axis}"), slide.pad);
        }
        kernel.code(include_str!("../shaders/window.wgsl"));
        kernel
    }

    /// Pools each channel by itself. The epilogue's views have the result's shape.
    pub fn slide(
        &self,
        planner: &mut Planner,
        input: &View,
        pooling: Pooling<'_>,
        epilogue: &Epilogue,
    ) -> Result<View> {
        let mut kernel = self.kernel(&pixels(input));
        let combination = match pooling {
            Pooling::Max => {
                "vec4(greatest(a.x, b.x), greatest(a.y, b.y), greatest(a.z, b.z), greatest(a.w, b.w))"
            }
            Pooling::Mean { .. } => "a + b",
            Pooling::Weighted(weights) => {
                kernel.read_quads("weights", weights, 3);
                "a + b * weights_get(
                    weights_at(0) + y * p.weights_0 + x * p.weights_1 + channel * p.weights_2,
                    p.channels - channel)"
            }
        };
        kernel.code(&format!(
            "fn combine(a: vec4f, b: vec4f, y: i32, x: i32, channel: i32) -> vec4f {{
                return {combination};
            }}"
        ));
        let is_max = matches!(pooling, Pooling::Max);
        kernel.float("initial", if is_max { f32::NEG_INFINITY } else { 0.0 });
        kernel.constant("IS_MEAN", matches!(pooling, Pooling::Mean { .. }));
        let padded = usize::from(matches!(
            pooling,
            Pooling::Mean {
                counts_padding: true
            }
        ));
        for ((axis, slide), end_pad) in ["y", "x"].iter().zip(self.slides).zip(self.end_pads) {
            kernel.int(&format!("from_{axis}"), -((padded * slide.pad) as i64));
            kernel.int(&format!("to_{axis}"), slide.input + padded * end_pad);
        }
        let (result, channels) = (self.result(planner)?, self.shape[1]);
        (epilogue.map(|view| Ok(pixels(view)))?).declare(&mut kernel, &pixels(&result));
        kernel.code(include_str!("../shaders/slide.wgsl"));
        planner.for_each(
            kernel,
            result.len() / channels.max(1) * channels.div_ceil(4),
        )?;
        Ok(result)
    }
}

/// A view with channels second, by image, y, x and channel.
pub fn pixels(view: &View) -> View {
    match view.rank() {
        3 => view.insert_axis(2).move_axis(1, 3),
        _ => view.move_axis(1, 3),
    }
}

pub fn pool(_: &Graph, node: &Node) -> Result<Operator> {
    let window = Window::new(node)?;
    if window.kernel_shape.len() > 2 {
        return Err(not_for("three dimensions"));
    }
    if window.kernel_shape.iter().product::<usize>() > MOST_TAPS {
        return Err(not_for(format!("windows of over {MOST_TAPS} pixels")));
    }
    let counts_padding = node.flag_or("count_include_pad", false)?;
    let pooling = match node.is("MaxPool") {
        true => Pooling::Max,
        false => Pooling::Mean { counts_padding },
    };
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        let channels = input.shape.get(1).copied().unwrap_or(0);
        let placed = Placed::new(&window, input, &window.kernel_shape, channels)?;
        placed.slide(planner, input, pooling, &Epilogue::NONE)
    })
}
