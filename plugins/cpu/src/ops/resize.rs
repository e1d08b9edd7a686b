//! `Resize` and `Upsample`, an axis at a time.

use coreloom_abi::{DType, Error, Result};
use coreloom_graph::Node;
use coreloom_kernels::Blend;

use super::along::{Along, rectangles, stretches};
use super::args::{self, ensure, refuse_if, single};
use super::{Site, gather, generate};
use crate::plan::{Cost, Inputs, Operator, Planner, View};

/// How one axis changes.
#[derive(Clone, Copy)]
struct Stretch {
    axis: usize,
    from: usize,
    to: usize,
    scale: f32,
}

/// Where an output lies on the input. It is computed in `f32`, which decides the ties as other
/// engines do.
type Transform = fn(f32, Stretch) -> f32;

#[derive(Clone, Copy)]
enum Sampling {
    /// Rounds a coordinate, given the scale.
    Nearest(fn(f32, f32) -> f32),
    Filter(Filter),
}

#[derive(Clone, Copy)]
struct Filter {
    /// The cubic's coefficient. Without one, the filter is linear.
    cubic: Option<f32>,
    antialias: bool,
    exclude_outside: bool,
}

pub fn resize(site: &mut Site<'_>) -> Result<Operator> {
    let (dtype, target) = (site.dtype(0)?, Target::new(site)?);
    let (transform, sampling) = (transform(site.node)?, sampling(site.node)?);
    let filters = matches!(sampling, Sampling::Filter(_));
    refuse_if!(
        filters && dtype != DType::F32,
        "input 0 is {dtype}, not float32"
    );
    single(move |planner, inputs| {
        let (mut view, mut stretches) = (inputs.at(0)?.clone(), target.stretches(planner, inputs)?);
        stretches.retain(|stretch| stretch.from != stretch.to || stretch.scale != 1.0);
        // Work along the innermost axis is the slowest, so it is done while the tensor is smallest.
        stretches.sort_by_key(|stretch| {
            view.strides[stretch.axis].abs() * if stretch.to > stretch.from { 1 } else { -1 }
        });
        for stretch in stretches {
            ensure!(
                stretch.from > 0 || stretch.to == 0,
                "an empty axis cannot grow"
            );
            view = match sampling {
                Sampling::Filter(filter) => filter.apply(planner, &view, stretch, transform)?,
                Sampling::Nearest(round) => {
                    let source = move |at| {
                        (round(transform(at as f32, stretch), stretch.scale) as i64)
                            .clamp(0, stretch.from as i64 - 1)
                    };
                    let sources = generate::table(planner, stretch.to, Box::new(source))?;
                    gather::take(planner, &view, stretch.axis, &sources)?
                }
            };
        }
        Ok(view)
    })
}

fn transform(node: &Node) -> Result<Transform> {
    let default = if node.is("Resize") && node.opset >= 11 {
        "half_pixel"
    } else {
        "asymmetric"
    };
    Ok(
        match node.string_or("coordinate_transformation_mode", default)? {
            "asymmetric" => |x, s| x / s.scale,
            "half_pixel" => |x, s| (x + 0.5) / s.scale - 0.5,
            "tf_half_pixel_for_nn" => |x, s| (x + 0.5) / s.scale,
            "pytorch_half_pixel" => |x, s| {
                if s.to > 1 {
                    (x + 0.5) / s.scale - 0.5
                } else {
                    0.0
                }
            },
            "align_corners" => |x, s| x * (s.from - 1) as f32 / (s.to - 1).max(1) as f32,
            "half_pixel_symmetric" => {
                |x, s| (s.from as f32 - s.to as f32 / s.scale) / 2.0 + (x + 0.5) / s.scale - 0.5
            }
            other => {
                return Err(Error::new(format!(
                    "`coordinate_transformation_mode` is {other:?}"
                )));
            }
        },
    )
}

fn sampling(node: &Node) -> Result<Sampling> {
    let cubic = match node.string_or("mode", "nearest")? {
        "linear" | "bilinear" => None,
        "cubic" => Some(node.float_or("cubic_coeff_a", -0.75)?),
        "nearest" => {
            return Ok(Sampling::Nearest(
                match node.string_or("nearest_mode", "round_prefer_floor")? {
                    _ if node.is("Upsample") || node.opset < 11 => {
                        |x, scale| if scale < 1.0 { x.ceil() } else { x.floor() }
                    }
                    "round_prefer_floor" => |x, _| (x - 0.5).ceil(),
                    "round_prefer_ceil" => |x, _| x.round(),
                    "floor" => |x, _| x.floor(),
                    "ceil" => |x, _| x.ceil(),
                    other => return Err(Error::new(format!("`nearest_mode` is {other:?}"))),
                },
            ));
        }
        other => return Err(Error::new(format!("`mode` is {other:?}"))),
    };
    let (antialias, exclude_outside) = (
        node.flag_or("antialias", false)?,
        node.flag_or("exclude_outside", false)?,
    );
    Ok(Sampling::Filter(Filter {
        cubic,
        antialias,
        exclude_outside,
    }))
}

/// Where a node's scales or sizes come from.
struct Target {
    axes: Vec<i64>,
    scales: Vec<f32>,
    scales_position: usize,
    /// Picks one of two scales, if all axes must have the same.
    common_scale: Option<fn(f32, f32) -> f32>,
}

impl Target {
    fn new(site: &Site<'_>) -> Result<Self> {
        let node = site.node;
        Ok(Self {
            axes: node.ints("axes")?.unwrap_or_default().to_vec(),
            scales: node.floats("scales")?.unwrap_or_default().to_vec(),
            scales_position: if node.is("Resize") && node.opset >= 11 {
                2
            } else {
                1
            },
            common_scale: match node.string_or("keep_aspect_ratio_policy", "stretch")? {
                "stretch" => None,
                "not_larger" => Some(f32::min),
                "not_smaller" => Some(f32::max),
                other => {
                    return Err(Error::new(format!(
                        "`keep_aspect_ratio_policy` is {other:?}"
                    )));
                }
            },
        })
    }

    fn stretches(&self, planner: &mut Planner, inputs: &Inputs) -> Result<Vec<Stretch>> {
        let shape = &inputs.at(0)?.shape;
        let axes = args::axes_or_all(&self.axes, shape.len())?;
        let given = |position| inputs.get(position).filter(|view| !view.is_empty());
        let count = given(3)
            .or(given(self.scales_position))
            .map_or(self.scales.len(), View::len);
        ensure!(
            count == axes.len(),
            "there are {count} scales or sizes for {} axes",
            axes.len()
        );
        let Some(sizes) = given(3) else {
            let scales = match given(self.scales_position) {
                Some(view) => {
                    ensure!(view.dtype == DType::F32, "the scales are {}", view.dtype);
                    planner.values(view)?
                }
                None => self.scales.clone(),
            };
            ensure!(
                scales.iter().all(|&scale| scale > 0.0),
                "the scales {scales:?} are not all positive"
            );
            let stretch = |(axis, scale): (usize, f32)| {
                let from = shape[axis];
                Stretch {
                    axis,
                    from,
                    to: if scale == 1.0 {
                        from
                    } else {
                        (from as f32 * scale) as usize
                    },
                    scale,
                }
            };
            return Ok(axes.into_iter().zip(scales).map(stretch).collect());
        };
        let stretch = |(axis, to): (usize, usize)| Stretch {
            axis,
            from: shape[axis],
            to,
            scale: to as f32 / shape[axis] as f32,
        };
        let mut stretches: Vec<_> = axes
            .into_iter()
            .zip(args::sizes(&planner.ints(sizes)?)?)
            .map(stretch)
            .collect();
        if let Some(scale) = self
            .common_scale
            .and_then(|pick| stretches.iter().map(|it| it.scale).reduce(pick))
        {
            for stretch in &mut stretches {
                (stretch.to, stretch.scale) =
                    ((stretch.from as f32 * scale).round() as usize, scale);
            }
        }
        Ok(stretches)
    }
}

impl Filter {
    fn weight(self, distance: f32) -> f32 {
        let x = distance.abs();
        match self.cubic {
            None => (1.0 - x).max(0.0),
            Some(a) if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            Some(a) if x < 2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * a,
            Some(_) => 0.0,
        }
    }

    /// For each output, the entries that it blends and their weights.
    fn taps(
        self,
        planner: &mut Planner,
        stretch: Stretch,
        transform: Transform,
    ) -> Result<[View; 2]> {
        ensure!(
            stretch.from <= u32::MAX as usize,
            "an axis of {} is too long",
            stretch.from
        );
        // Against aliasing, the filter widens as the axis shrinks.
        let narrowing = if self.antialias && stretch.to > 0 {
            stretch.scale.min(1.0)
        } else {
            1.0
        };
        let reach = (if self.cubic.is_some() { 2.0 } else { 1.0 } / narrowing).ceil() as u32 as i64;
        let (taps, last) = (2 * reach, stretch.from as i64 - 1);
        let locate = move |output: i64| {
            let centre = transform(output as f32, stretch).clamp(-1.0, stretch.from as f32 + 1.0);
            (centre, centre.floor() as i64 + 1 - reach)
        };
        let weights = planner.tensor(DType::F32, &[stretch.to, taps as usize])?;
        let cost = Cost::new(256 * weights.len() as u64, weights.bytes());
        planner.fill(
            &weights,
            taps as usize,
            cost,
            move |_, outputs, weights: &mut [f32]| {
                for (output, weights) in outputs.zip(weights.chunks_exact_mut(taps as usize)) {
                    let (centre, first) = locate(output as i64);
                    for (source, weight) in (first..).zip(&mut *weights) {
                        let excluded = self.exclude_outside && !(0..=last).contains(&source);
                        *weight = if excluded {
                            0.0
                        } else {
                            self.weight((source as f32 - centre) * narrowing)
                        };
                    }
                    let sum: f32 = weights.iter().sum();
                    weights.iter_mut().for_each(|weight| *weight /= sum);
                }
                Ok(())
            },
        );
        let source =
            move |entry: i64| (locate(entry / taps).1 + entry % taps).clamp(0, last) as u32;
        Ok([
            generate::table(planner, weights.len(), Box::new(source))?,
            weights,
        ])
    }

    fn apply(
        self,
        planner: &mut Planner,
        view: &View,
        stretch: Stretch,
        transform: Transform,
    ) -> Result<View> {
        let [sources, weights] = self.taps(planner, stretch, transform)?;
        let along = Along::new(planner, view, stretch.axis)?;
        let (output, result) = along.output(planner, DType::F32, stretch.to)?;
        let (
            Along {
                input, len, inner, ..
            },
            taps,
            kernels,
        ) = (along, weights.shape[1], planner.target.kernels);
        let flops = (output.len() as u64)
            .saturating_mul(taps as u64)
            .min(1 << 56)
            * if inner == 1 { 48 } else { 4 };
        planner.fill(
            &output,
            1,
            Cost::new(flops, input.bytes() + output.bytes()),
            move |buffers, positions, mut output| {
                let (input, sources, weights) = (
                    buffers.read(&input),
                    buffers.read(&sources),
                    buffers.read(&weights),
                );
                for (runs, columns) in rectangles(positions, inner) {
                    for (block, entries) in stretches(runs, stretch.to) {
                        let part = output
                            .split_off_mut(..entries.len() * columns.len())
                            .expect("it has these runs");
                        let (values, used) = (
                            &input[block * len * inner + columns.start..],
                            entries.start * taps..entries.end * taps,
                        );
                        let blend = Blend {
                            values,
                            stride: inner,
                            taps,
                            sources: &sources[used.clone()],
                            weights: &weights[used],
                        };
                        kernels.blend(blend, columns.len(), part);
                    }
                }
                Ok(())
            },
        );
        Ok(result)
    }
}
