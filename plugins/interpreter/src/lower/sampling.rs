//! Operators that read an image at positions between its pixels.

use coreloom_abi::{DType, Result};

use super::control::Loop;
use super::emit::Val;
use super::site::Site;
use super::{refuse, refuse_if};

/// Along one axis: which pixel each sample reads, and with what weight.
type Tap<'e> = (Val<'e>, Val<'e>);

/// The two pixels around each position. One outside the image has no weight.
fn linear_taps<'e>(position: Val<'e>, size: Val<'e>) -> Vec<Tap<'e>> {
    let low = position.map("Floor");
    let taps = [(low, low + 1.0 - position), (low + 1.0, position - low)];
    taps.map(|(pixel, weight)| tap(pixel, weight, size)).into()
}

fn tap<'e>(pixel: Val<'e>, weight: Val<'e>, size: Val<'e>) -> Tap<'e> {
    let inside = clamp(pixel, size);
    let weight = inside.zip("Equal", pixel).select(weight, 0.0);
    (inside.cast(DType::I32), weight)
}

fn clamp<'e>(position: Val<'e>, size: Val<'e>) -> Val<'e> {
    position.zip("Max", 0.0).zip("Min", size - 1.0)
}

/// rten has only bilinear sampling of a plane that is padded with zeros.
pub fn grid_sample<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let rank = site.known_rank(0).or_else(|_| site.known_rank(1));
    let rank = if site.node.opset < 20 {
        4
    } else {
        rank? as i64
    };
    if rank == 4
        && let Ok([output]) = site.keep().as_deref()
    {
        return Ok(*output);
    }
    let mode = site.node.string_or("mode", "linear")?;
    refuse_if(mode.ends_with("cubic"), "cubic interpolation")?;
    refuse_if(!(3..=5).contains(&rank), "a grid of this rank")?;
    let (x, grid, emitter) = (site.input(0)?, site.input(1)?, site.emitter());
    let points = grid.zip("Reshape", [0, 1, -1, rank - 2]);
    // Each corner of a sample's cell, as a position in the flattened image, and its weight.
    let mut corners = vec![(emitter.val(0), emitter.val(1.0))];
    for axis in 2..rank {
        let size = x.size(axis).cast(DType::F32);
        let position = in_pixels(site, points.gather(3, rank - 1 - axis), size)?;
        let taps = match mode {
            "nearest" => vec![tap(position.map("Round"), emitter.val(1.0), size)],
            _ => linear_taps(position, size),
        };
        let extend = |&(flat, so_far): &Tap<'e>| {
            let step =
                move |&(pixel, weight): &Tap<'e>| (flat * x.size(axis) + pixel, so_far * weight);
            taps.iter().map(step)
        };
        corners = corners.iter().flat_map(extend).collect();
    }
    let (planes, leading) = (
        x.zip("Reshape", [0, 0, -1]),
        x.map("Shape").gather(0, [0, 1]),
    );
    let spread = leading.concat(0, &[emitter.val([1])]);
    let sum = corners
        .into_iter()
        .fold(emitter.val(0.0), |sum, (flat, weight)| {
            let node = planes
                .node("GatherElements")
                .input(flat.zip("Expand", spread));
            sum + node.attr("axis", 2).output() * weight
        });
    let sizes = grid.map("Shape").gather(0, Vec::from_iter(1..rank - 1));
    Ok(sum.zip("Reshape", leading.concat(0, &[sizes])))
}

/// A coordinate between -1 and 1 as a position along an axis of `size`, under `padding_mode`.
fn in_pixels<'e>(site: &Site<'e>, coordinate: Val<'e>, size: Val<'e>) -> Result<Val<'e>> {
    let (start, span) = match site.node.flag_or("align_corners", false)? {
        true => (0.0, size - 1.0),
        false => (-0.5, size),
    };
    let offset = (coordinate + 1.0) * 0.5 * span;
    Ok(match site.node.string_or("padding_mode", "zeros")? {
        "zeros" => offset + start,
        "border" => clamp(offset + start, size),
        "reflection" => {
            let period = span.zip("Max", 1.0) * 2.0;
            let phase = offset - offset.divide(period).map("Floor") * period;
            clamp(phase.zip("Min", period - phase) + start, size)
        }
        other => return refuse(format!("the padding mode {other:?} is unknown")),
    })
}

pub fn affine_grid<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (theta, size, emitter) = (site.input(0)?, site.input(1)?, site.emitter());
    let length = site.facts(1).and_then(|it| it.fixed_shape());
    let Some(&[rank @ (4 | 5)]) = length.as_deref() else {
        return refuse("`size` must be known to have 4 or 5 elements");
    };
    let rank = rank as i64;
    let aligned = site.node.flag_or("align_corners", false)?;
    let extent = size
        .gather(0, Vec::from_iter(2..rank))
        .concat(0, &[emitter.val([1])]);
    let coordinate = |axis: i64| {
        let count = size.gather(0, axis);
        let (steps, count) = (count.range().cast(DType::F32), count.cast(DType::F32));
        let unit = match aligned {
            true => steps * 2.0 / (count - 1.0).zip("Max", 1.0),
            false => (steps * 2.0 + 1.0) / count,
        };
        let column = [vec![-1], vec![1; (rank - axis) as usize]].concat();
        (unit - 1.0).zip("Reshape", column).zip("Expand", extent)
    };
    let mut rest: Vec<_> = (2..rank - 1).rev().map(coordinate).collect();
    rest.push(emitter.val(1.0).zip("Expand", extent));
    let points = coordinate(rank - 1)
        .concat(-1, &rest)
        .zip("Reshape", [-1, rank - 1]);
    let moved = points.zip("MatMul", theta.transpose([0, 2, 1]));
    let leading = size.gather(0, [vec![0], Vec::from_iter(2..rank)].concat());
    Ok(moved.zip("Reshape", leading.concat(0, &[emitter.val([rank - 2])])))
}

/// The mean of bilinear samples is separable, so each region is two small matrix products.
pub fn roi_align<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (node, emitter) = (site.original, site.emitter());
    refuse_if(
        node.string_or("mode", "avg")? != "avg",
        "a mode other than `avg`",
    )?;
    let (x, images) = (site.input(0)?, site.input(2)?);
    let default = if node.opset < 16 {
        "output_half_pixel"
    } else {
        "half_pixel"
    };
    let is_centred = node.string_or("coordinate_transformation_mode", default)? == "half_pixel";
    let regions = site.input(1)? * node.float_or("spatial_scale", 1.0)?;
    let regions = if is_centred { regions - 0.5 } else { regions };
    let bins = [
        node.int_or("output_height", 1)?,
        node.int_or("output_width", 1)?,
    ];
    let ratio = node.int_or("sampling_ratio", 0)?;
    let channels = x.map("Shape").gather(0, [1]);
    let none = emitter.val([0]).concat(0, &[channels, emitter.val(bins)]);
    let each_region = Loop {
        trips: Some(regions.size(0)),
        condition: None,
        states: Vec::new(),
        empty_stacks: vec![emitter.val(0.0).zip("Expand", none)],
    };
    let pooled = each_region.emit(emitter, |inputs| {
        let region = regions.gather(0, inputs[0]);
        let [rows, columns] = [0, 1].map(|axis| {
            let start = region.gather(0, 1 - axis);
            let length = region.gather(0, 3 - axis) - start;
            let length = if is_centred {
                length
            } else {
                length.zip("Max", 1.0)
            };
            bin_weights(
                [start, length],
                bins[axis as usize],
                ratio,
                x.size(2 + axis),
                site,
            )
        });
        let image = x.gather(0, images.gather(0, inputs[0]));
        let narrow = image.zip("MatMul", columns.transpose([1, 0]));
        Ok(vec![inputs[1], rows.zip("MatMul", narrow)])
    })?;
    Ok(pooled[0])
}

/// For each of `bins` equal parts of a stretch, the weight of each of the axis's `size` pixels.
fn bin_weights<'e>(
    [start, length]: [Val<'e>; 2],
    bins: i64,
    ratio: i64,
    size: Val<'e>,
    site: &Site<'e>,
) -> Val<'e> {
    let counting = |count: Val<'e>| count.cast(DType::I32).range().cast(DType::F32);
    let (width, last) = (length.divide(bins as f32), size.cast(DType::F32));
    let samples = match ratio {
        1.. => site.emitter().val(ratio as f32),
        _ => width.map("Ceil").zip("Max", 0.0),
    };
    let share = samples.zip("Max", 1.0).map("Reciprocal");
    let bin = counting(site.emitter().val(bins)).zip("Unsqueeze", [1]);
    let position =
        (start + (bin + (counting(samples) + 0.5) * share) * width).zip("Unsqueeze", [2]);
    let is_outside = position
        .zip("Less", -1.0)
        .zip("Or", position.zip("Greater", last));
    let nearness = ((clamp(position, last) - counting(size))
        .map("Abs")
        .map("Neg")
        + 1.0)
        .map("Relu");
    is_outside
        .select(0.0, nearness)
        .reduce("ReduceSum", [1])
        .zip("Squeeze", [1])
        * share
}
