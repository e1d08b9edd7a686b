//! Pooling over sliding windows, and `LRN`, whose window slides across channels.

use coreloom_abi::{DType, Result};
use coreloom_kernels::{Binary, Pool, Pooling, Slide, Unary};

use super::Site;
use super::along::Along;
use super::args::{ensure_channels, refuse_if, single};
use super::elementwise::{binary, unary};
use super::formula::{Formula, cast};
use super::window::{Geometry, Window};
use crate::plan::{Cost, Operator, Planner, View};

pub fn pool(site: &mut Site<'_>) -> Result<Operator> {
    let (node, dtype) = (site.node, site.dtype(0)?);
    let bytes = node.is("MaxPool") && matches!(dtype, DType::U8 | DType::I8);
    refuse_if!(
        dtype != DType::F32 && !bytes,
        "input 0 is {dtype}, not float32"
    );
    site.limit_outputs(1)?;
    let window = Window::new(node)?;
    window.check(&window.kernel_shape)?;
    let (max, padded) = (
        node.is("MaxPool"),
        node.flag_or("count_include_pad", false)?,
    );
    refuse_if!(
        padded && window.ceil_mode && window.dilations.iter().any(|&dilation| dilation > 1),
        "engines disagree on how a dilated window counts taps past the padding"
    );
    let power = node.is("LpPool").then_some(node.int_or("p", 2)?);
    refuse_if!(power.is_some_and(|p| p < 1), "`p` is not positive");
    single(move |planner, inputs| {
        let input = cast(planner, inputs.at(0)?, DType::F32)?;
        let geometry = window.on(
            input.shape.get(2..).unwrap_or_default(),
            &window.kernel_shape,
        )?;
        let output = match power {
            Some(p) => lp_pool(planner, &input, &geometry, p)?,
            None if max => slide(planner, &input, &geometry, Pooling::Max)?,
            None if padded => slide(
                planner,
                &input,
                &geometry,
                Pooling::PaddedMean(geometry.end_pads),
            )?,
            None => slide(planner, &input, &geometry, Pooling::Mean)?,
        };
        cast(planner, &output, dtype)
    })
}

fn lp_pool(planner: &mut Planner, input: &View, geometry: &Geometry, p: i64) -> Result<View> {
    let raise = |planner: &mut Planner, x: &View, power: f32| {
        Formula::unary(800, move |x: f32| x.abs().powf(power)).apply(planner, &[x], DType::F32)
    };
    let powers = match p {
        2 => binary(planner, Binary::Mul, input, input)?,
        _ => raise(planner, input, p as f32)?,
    };
    let sums = slide(planner, &powers, geometry, Pooling::Sum)?;
    match p {
        2 => unary(planner, Unary::Sqrt, &sums),
        _ => raise(planner, &sums, 1.0 / p as f32),
    }
}

/// Pools whole pixels if the channels are innermost in memory, and otherwise plane by plane.
fn slide(
    planner: &mut Planner,
    input: &View,
    geometry: &Geometry,
    pooling: Pooling,
) -> Result<View> {
    // The lines of small planes are too short for vectors, so it pays to transpose those.
    let small_planes = input.shape[1] >= 8 && geometry.slides[2].output < 64;
    let (place, channels) = match input.strides[1] == 1 || small_planes {
        true => (input.rank() - 1, input.shape[1]),
        false => (1, 1),
    };
    let mut view = planner.dense(&input.move_axis(1, place))?;
    for pool in passes(Pool {
        pooling,
        slides: geometry.slides,
        channels,
    }) {
        let sizes = pool.slides.map(|slide| slide.output);
        let mut shape = [&input.shape[..2], &sizes[5 - input.rank()..]].concat();
        shape[1..=place].rotate_left(1);
        let output = planner.tensor(DType::F32, &shape)?;
        emit(planner, pool, view, &output);
        view = output;
    }
    Ok(view.move_axis(place, 1))
}

/// Large windows that overlap take far fewer taps as one pass down and another across.
fn passes(pool: Pool) -> Vec<Pool> {
    let [deep, high, wide] = pool.slides;
    let down = deep.kernel * high.kernel;
    if down.saturating_mul(wide.kernel)
        < down
            .saturating_mul(wide.stride)
            .saturating_add(wide.kernel)
            .saturating_mul(2)
    {
        return vec![pool];
    }
    let keep = |size| Slide {
        input: size,
        output: size,
        ..Slide::NONE
    };
    let slides = [
        [deep, high, keep(wide.input)],
        [keep(deep.output), keep(high.output), wide],
    ];
    slides.map(|slides| Pool { slides, ..pool }).into()
}

fn emit(planner: &mut Planner, pool: Pool, input: View, output: &View) {
    let taps: usize = pool
        .slides
        .iter()
        .map(|slide| slide.kernel.min(slide.input))
        .product();
    let flops = (output.len() as u64)
        .saturating_mul(taps as u64)
        .min(1 << 56)
        * if pool.channels == 1 { 16 } else { 3 };
    let (kernels, cost) = (
        planner.target.kernels,
        Cost::new(flops, input.bytes() + output.bytes()),
    );
    // Along a line of a plane, the kernel tries every tap from the last window's first to the first
    // window's last. A stride that is longer than the line puts any number between them.
    let is_scattered = pool.channels == 1 && pool.slides[2].stride > pool.slides[2].input;
    planner.fill(
        output,
        pool.channels.max(1),
        cost,
        move |buffers, pixels, output| {
            let input = buffers.read(&input);
            if !is_scattered {
                kernels.pool(&pool, input, pixels, output);
                return Ok(());
            }
            for (pixel, output) in pixels.zip(output.chunks_mut(1)) {
                kernels.pool(&pool, input, pixel..pixel + 1, output);
            }
            Ok(())
        },
    );
}

pub fn local_response(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(1, DType::F32)?;
    let (node, size) = (site.node, site.required_int("size")?);
    refuse_if!(!(1..=1 << 30).contains(&size), "`size` is {size}");
    let (alpha, beta) = (
        node.float_or("alpha", 1e-4)? / size as f32,
        node.float_or("beta", 0.75)?,
    );
    let (bias, kernel) = (node.float_or("bias", 1.0)?, size as usize);
    let formula = match beta {
        // The usual power, which square roots give many times sooner.
        0.75 => Formula::binary(100, move |x: f32, squares: f32| {
            let root = (bias + alpha * squares).sqrt();
            x / (root * root.sqrt())
        }),
        _ => Formula::binary(800, move |x: f32, squares: f32| {
            x / (bias + alpha * squares).powf(beta)
        }),
    };
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        ensure_channels(input)?;
        let squares = binary(planner, Binary::Mul, input, input)?;
        let along = Along::new(planner, &squares, 1)?;
        let (output, sums) = along.output(planner, DType::F32, along.len)?;
        let across = Slide {
            input: along.len,
            output: along.len,
            kernel,
            pad: (kernel - 1) / 2,
            ..Slide::NONE
        };
        let pool = Pool {
            pooling: Pooling::Sum,
            slides: [Slide::NONE, Slide::NONE, across],
            channels: along.inner,
        };
        emit(planner, pool, along.input, &output);
        formula.apply(planner, &[input, &sums], DType::F32)
    })
}
