//! Windows, and the short-time Fourier transform.

use std::f64::consts::TAU;

use coreloom_abi::{DType, Result, Tensor};
use coreloom_graph::{Constant, Dim};

use super::emit::Val;
use super::refuse_if;
use super::site::Site;

/// Frames up to this length are transformed by a convolution.
const SHORT_FRAME: usize = 64;

/// Vocoders take the phase of short frames as `atan(im / re)`, and rely on rounding to keep the
/// bins of a steady signal from being 0 / 0. rten's FFT cancels exactly, and would give them NaNs.
pub fn stft<'e>(site: &Site<'e>) -> Result<Vec<Val<'e>>> {
    let shape = site.facts(0).and_then(|signal| signal.shape.as_deref());
    let is_real = matches!(shape, Some([_, _] | [_, _, Dim::Fixed(1)]));
    let step = site.constant(1).and_then(Constant::to_i64s);
    let window = site.constant(2).and_then(Constant::to_f32s);
    let window = window.filter(|window| (1..=SHORT_FRAME).contains(&window.len()));
    let (true, Some(&[step @ (1..)]), Some(window)) = (is_real, step.as_deref(), window) else {
        return site.keep();
    };
    let length = window.len();
    let bins = match site.node.flag_or("onesided", true)? {
        true => length / 2 + 1,
        false => length,
    };
    let mut filters = Vec::new();
    for bin in 0..bins {
        for wave in [f64::cos, f64::sin] {
            let angle = |time| -TAU * (bin * time) as f64 / length as f64;
            let tap = |(time, &weight)| (wave(angle(time)) * f64::from(weight)) as f32;
            filters.extend(window.iter().enumerate().map(tap));
        }
    }
    let filters = Tensor::new([2 * bins, 1, length], filters)?;
    let signal = site.input(0)?.zip("Reshape", [0, 1, -1]);
    let spectra = (signal.node("Conv").input(site.emitter().constant(filters)))
        .attr("kernel_shape", [length as i64])
        .attr("strides", [step]);
    let frames = spectra.output().transpose([0, 2, 1]);
    Ok(vec![frames.zip("Reshape", [0, 0, bins as i64, 2])])
}

pub fn window<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let is_float = site.output_dtype().is_some_and(DType::is_float);
    refuse_if(!is_float, "a window of integers")?;
    let size = site.input(0)?.scalar();
    let period = size - i64::from(!site.node.flag_or("periodic", true)?);
    let angle = size.range().cast(DType::F32) * std::f32::consts::TAU / period.cast(DType::F32);
    let [level, first, second] = match site.node.op.as_str() {
        "HannWindow" => [0.5, -0.5, 0.0],
        "HammingWindow" if site.node.opset < 29 => [25.0 / 46.0, -21.0 / 46.0, 0.0],
        "HammingWindow" => [
            site.node.float_or("alpha", 0.54)?,
            -site.node.float_or("beta", 0.46)?,
            0.0,
        ],
        _ => [0.42, -0.5, 0.08],
    };
    Ok(angle.map("Cos") * first + (angle * 2.0).map("Cos") * second + level)
}
