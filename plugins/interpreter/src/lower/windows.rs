//! Convolution, pooling and resizing.

use coreloom_abi::{DType, Error, MAX_RANK, Result};
use coreloom_graph::Dim;

use super::emit::Val;
use super::site::Site;
use super::{refuse, refuse_if};

pub fn lower<'e>(site: &mut Site<'e>) -> Result<Vec<Val<'e>>> {
    let node = site.original;
    if node.op.ends_with("Pool") {
        refuse_if(site.node.outputs.len() > 1, "the output `Indices`")?;
        let counts_pads = node.flag_or("count_include_pad", false)?;
        let overhangs = node.flag_or("ceil_mode", false)?;
        refuse_if(counts_pads && overhangs, "`ceil_mode` with counted pads")?;
    }
    spell_out(site, 1)?;
    site.keep()
}

/// States the attributes whose defaults rten gets wrong. The filters are input `weights`.
pub fn spell_out(site: &mut Site, weights: usize) -> Result<()> {
    let node = site.original;
    let kernel: Vec<i64> = match node.ints("kernel_shape")? {
        Some(kernel) => kernel.to_vec(),
        None => spatial_sizes(site, weights)
            .ok_or_else(|| Error::new("the shape of its kernel is unknown"))?,
    };
    refuse_if(kernel.len() > 2, "a window of more than two dimensions")?;
    let or_ones = |name| -> Result<Vec<i64>> {
        let stated = node.ints(name)?.map(<[i64]>::to_vec);
        Ok(stated.unwrap_or_else(|| vec![1; kernel.len()]))
    };
    let (strides, dilations) = (or_ones("strides")?, or_ones("dilations")?);
    let in_range = |list: &[i64]| {
        list.len() == kernel.len() && list.iter().all(|n| (1..=i32::MAX.into()).contains(n))
    };
    if ![&kernel, &strides, &dilations]
        .iter()
        .all(|it| in_range(it))
    {
        return refuse("it needs a positive size, stride and dilation for each axis");
    }
    let auto_pad = node.string_or("auto_pad", "NOTSET")?;
    let is_same = auto_pad.starts_with("SAME");
    refuse_if(is_same && node.is("ConvTranspose"), "`auto_pad`")?;
    if auto_pad == "SAME_LOWER" {
        let sizes = spatial_sizes(site, 0).filter(|sizes| sizes.len() == kernel.len());
        let is_open = sizes.is_none() && strides.iter().any(|&stride| stride > 1);
        refuse_if(is_open, "SAME_LOWER with strides over an open shape")?;
        let totals = (0..kernel.len()).map(|axis| {
            let last = sizes
                .as_ref()
                .map_or(0, |it| (it[axis] - 1) % strides[axis]);
            ((kernel[axis] - 1) * dilations[axis] - last).max(0)
        });
        let (before, after): (Vec<i64>, Vec<i64>) = totals.map(|n| (n - n / 2, n / 2)).unzip();
        site.set("auto_pad", "NOTSET");
        site.set("pads", [before, after].concat());
    }
    site.set("strides", strides);
    site.set("kernel_shape", kernel);
    Ok(())
}

fn spatial_sizes(site: &Site, input: usize) -> Option<Vec<i64>> {
    let dims = site.facts(input)?.shape.as_ref()?.iter().skip(2);
    dims.map(|dim| dim.fixed().map(|size| size as i64))
        .collect()
}

pub fn resize<'e>(site: &mut Site<'e>) -> Result<Vec<Val<'e>>> {
    let node = site.original;
    let mode = node.string_or("mode", "nearest")?;
    refuse_if(mode == "cubic", "cubic interpolation")?;
    // These matter only in modes that are refused.
    for unused in ["cubic_coeff_a", "extrapolation_value"] {
        site.node.attributes.remove(unused);
    }
    if node.is("Resize") && node.opset < 11 {
        let scales = site.constant(1).and_then(|scales| scales.to_f32s());
        let grows = scales.is_some_and(|scales| scales.iter().all(|&scale| scale >= 1.0));
        refuse_if(mode == "nearest" && !grows, "shrinking in opset 10")?;
        site.inputs.insert(1.min(site.inputs.len()), None);
        site.set("coordinate_transformation_mode", "asymmetric");
        site.set("nearest_mode", "floor");
    } else if node.is("Resize") {
        for position in 1..site.inputs.len() {
            if position == 1 || site.constant(position).is_some_and(|it| it.is_empty()) {
                site.inputs[position] = None;
            }
        }
    }
    if mode == "nearest" && node.is("Resize") {
        // rten checks the attributes, and drops its node, whose output nothing reads.
        site.keep()?;
        return Ok(vec![nearest(site)?]);
    }
    refuse_if(site.rank(0) > Some(4), "an input of more than four axes")?;
    refuse_if(resizes_early_axis(site), "resizing an early axis")?;
    site.keep()
}

/// Picks the elements axis by axis. rten multiplies by the reciprocal of the scale, and so picks
/// a neighbour where a position falls exactly on a boundary.
fn nearest<'e>(site: &Site<'e>) -> Result<Val<'e>> {
    let node = &site.node;
    let target = site.optional(3).map_or(2, |_| 3);
    let axes = site
        .facts(target)
        .and_then(|it| it.fixed_shape()?.first().copied());
    let scales = site.constant(2).and_then(|scales| scales.to_f32s());
    let stays = |axis| scales.as_ref().and_then(|it| it.get(axis)) == Some(&1.0);
    let mut x = site.input(0)?;
    let rank = site
        .known_rank(0)
        .or_else(|error| axes.filter(|&it| it <= MAX_RANK).ok_or(error))?;
    for axis in (0..rank)
        .filter(|&axis| !stays(axis))
        .map(|axis| axis as i64)
    {
        let given = site.input(target)?.gather(0, axis).cast(DType::F32);
        let old = x.size(axis).cast(DType::F32);
        let (new, scale) = match target {
            2 => ((old * given).map("Floor"), given),
            _ => (given, given.divide(old)),
        };
        let steps = new.cast(DType::I32).range().cast(DType::F32);
        let centred = || (steps + 0.5).divide(scale) - 0.5;
        let position = match node.string_or("coordinate_transformation_mode", "half_pixel")? {
            "asymmetric" => steps.divide(scale),
            "align_corners" => (steps * (old - 1.0)).divide((new - 1.0).zip("Max", 1.0)),
            "pytorch_half_pixel" => new.zip("Greater", 1.0).select(centred(), steps),
            _ => centred(),
        };
        let rounded = match node.string_or("nearest_mode", "round_prefer_floor")? {
            "floor" => position.map("Floor"),
            "ceil" => position.map("Ceil"),
            "round_prefer_ceil" => (position + 0.5).map("Floor"),
            _ => (position - 0.5).map("Ceil"),
        };
        let index = rounded.zip("Max", 0.0).zip("Min", old - 1.0);
        x = x.gather(axis, index.cast(DType::I32));
    }
    Ok(x)
}

/// Whether the batch or the channels of an image are known to change.
fn resizes_early_axis(site: &Site) -> bool {
    let output = site.node.output(0).map(|id| &site.graph[id]);
    let [Some(before), Some(after)] = [site.facts(0), output].map(|it| it?.shape.as_ref()) else {
        return false;
    };
    let differ = |pair| matches!(pair, (&Dim::Fixed(a), &Dim::Fixed(b)) if a != b);
    before.iter().zip(after).rev().skip(2).any(differ)
}
