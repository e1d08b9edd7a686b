//! Operators that rten lacks or gets wrong, spelt out in those that it has.

use coreloom_abi::{DType, Result};

use super::emit::Val;
use super::site::Site;
use super::{detection, fused, refuse, refuse_if, sampling, spectrum};

/// The lowering of an operator with one output.
pub type Formula = for<'e> fn(&mut Site<'e>) -> Result<Val<'e>>;

/// An operator's lowering, and the attributes that it knows.
pub fn find(op: &str) -> Option<(Formula, &'static str)> {
    Some(match op {
        "AffineGrid" => (sampling::affine_grid, "align_corners"),
        "ArgMax" | "ArgMin" => (arg_extreme, "axis keepdims select_last_index"),
        "BlackmanWindow" | "HammingWindow" | "HannWindow" => {
            (spectrum::window, "alpha beta output_datatype periodic")
        }
        "Celu" => (celu, "alpha"),
        "CenterCropPad" => (center_crop_pad, "axes"),
        "Compress" => (compress, "axis"),
        "GlobalLpPool" => (global_lp_pool, "p"),
        "GridSample" => (sampling::grid_sample, "align_corners mode padding_mode"),
        "GroupNormalization" => (group_normalization, "epsilon num_groups stash_type"),
        "Hardmax" => (hardmax, "axis"),
        "IsInf" => (is_inf, "detect_negative detect_positive"),
        "LRN" => (local_response_normalization, "alpha beta bias size"),
        "MeanVarianceNormalization" => (mean_variance_normalization, "axes epsilon"),
        "Mish" => (mish, ""),
        "NonMaxSuppression" => (detection::non_max_suppression, "center_point_box"),
        "RoiAlign" => (
            sampling::roi_align,
            "coordinate_transformation_mode mode \
             output_height output_width sampling_ratio spatial_scale",
        ),
        "Selu" => (selu, "alpha gamma"),
        "Shrink" => (shrink, "bias lambd"),
        "Sign" => (sign, ""),
        "SpaceToDepth" => (space_to_depth, "blocksize mode"),
        "ThresholdedRelu" => (thresholded_relu, "alpha"),
        "com.microsoft.Attention" => (
            fused::attention,
            "do_rotary mask_filter_value num_heads \
             qkv_hidden_sizes scale unidirectional",
        ),
        "com.microsoft.FusedMatMul" => {
            (fused_matmul, "alpha transA transB transBatchA transBatchB")
        }
        _ => return None,
    })
}

fn elu(x: Val, alpha: f32) -> Val {
    x.node("Elu").attr("alpha", alpha).output()
}

fn celu<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (x, alpha) = (site.input(0)?, site.node.float_or("alpha", 1.0)?);
    let below = ((x / alpha).map("Exp") - 1.0) * alpha;
    Ok(x.map("Relu") + below.zip("Min", 0.0))
}

fn selu<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let alpha = site.node.float_or("alpha", 1.673_263_2)?;
    Ok(elu(site.input(0)?, alpha) * site.node.float_or("gamma", 1.050_701)?)
}

fn mish<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let x = site.input(0)?;
    Ok(x * x.map("Softplus").map("Tanh"))
}

fn thresholded_relu<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (x, alpha) = (site.input(0)?, site.node.float_or("alpha", 1.0)?);
    Ok(x.zip("Greater", alpha).select(x, 0.0))
}

fn shrink<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (x, bias) = (site.input(0)?, site.node.float_or("bias", 0.0)?);
    let lambda = site.node.float_or("lambd", 0.5)?;
    let above = x.zip("Greater", lambda).select(x - bias, 0.0);
    Ok(x.zip("Less", -lambda).select(x + bias, above))
}

fn sign<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let floats = site.input(0)?.cast(DType::F32);
    let sign = floats.zip("Greater", 0.0) - floats.zip("Less", 0.0);
    let is_float = site.dtype(0).is_none_or(DType::is_float);
    Ok(if is_float {
        sign.cast(DType::F32)
    } else {
        sign
    })
}

fn arg_extreme<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (x, node) = (site.input(0)?, &site.node);
    let (axis, keeps) = (node.int_or("axis", 0)?, node.flag_or("keepdims", true)?);
    Ok(match node.flag_or("select_last_index", false)? {
        true => last_extreme(&node.op, x, axis, keeps),
        false => first_extreme(&node.op, x, axis, keeps),
    })
}

/// Of equal elements, rten's `ArgMax` and `ArgMin` pick the last.
fn last_extreme<'e>(op: &str, x: Val<'e>, axis: i64, keeps_axis: bool) -> Val<'e> {
    let node = x.node(op).attr("axis", axis);
    node.attr("keepdims", i64::from(keeps_axis)).output()
}

pub fn first_extreme<'e>(op: &str, x: Val<'e>, axis: i64, keeps_axis: bool) -> Val<'e> {
    x.size(axis) - 1 - last_extreme(op, x.reverse(axis), axis, keeps_axis)
}

fn is_inf<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let x = site.input(0)?;
    let detect = |name, infinity: f32| -> Result<Val<'e>> {
        let wanted = site.node.flag_or(name, true)?;
        Ok(x.zip("Equal", if wanted { infinity } else { f32::NAN }))
    };
    let negative = detect("detect_negative", f32::NEG_INFINITY)?;
    Ok(detect("detect_positive", f32::INFINITY)?.zip("Or", negative))
}

fn hardmax<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let x = site.input(0)?;
    let (rows, axis) = match site.node.opset {
        13.. => (x, site.node.int_or("axis", -1)?),
        _ => {
            let axis = site.node.int_or("axis", 1)?;
            (x.node("Flatten").attr("axis", axis).output(), 1)
        }
    };
    let is_largest = rows.zip("Equal", rows.reduce("ReduceMax", [axis]));
    let is_first = is_largest.zip("CumSum", axis).zip("Equal", 1);
    let chosen = is_largest.zip("And", is_first);
    Ok(chosen.cast(DType::F32).shaped_like(x))
}

fn compress<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (x, kept) = (site.input(0)?, site.input(1)?.positions());
    Ok(match site.node.int("axis")? {
        Some(axis) => x.gather(axis, kept),
        None => x.zip("Reshape", [-1]).gather(0, kept),
    })
}

fn center_crop_pad<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (x, rank) = (site.input(0)?, site.known_rank(0)? as i64);
    let axes = site
        .node
        .ints("axes")?
        .map_or_else(|| Vec::from_iter(0..rank), Vec::from);
    let node = x.map("Shape").node("ScatterElements").input(axes);
    let growth = node.input(site.input(1)?).output() - x.map("Shape");
    // Division rounds towards zero, so the odd element is added or taken at the end.
    let before = growth / 2;
    Ok(x.zip("Pad", before.concat(0, &[growth - before])))
}

fn space_to_depth<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (x, block) = (site.input(0)?, site.required_int("blocksize")?);
    let order = match site.node.string_or("mode", "DCR")? {
        "DCR" => [0, 3, 5, 1, 2, 4],
        _ => [0, 1, 3, 5, 2, 4],
    };
    let coarse = x.map("Shape") / [1, 1, block, block];
    let [batch, channels, height, width] = coarse.split(0);
    let side = site.emitter().val([block]);
    let blocks = x.zip(
        "Reshape",
        batch.concat(0, &[channels, height, side, width, side]),
    );
    let shape = coarse * [1, block.saturating_mul(block), 1, 1];
    Ok(blocks.transpose(order).zip("Reshape", shape))
}

/// Each element is scaled by the squares of its neighbours in other channels.
fn local_response_normalization<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (x, size) = (site.input(0)?, site.required_int("size")?);
    if size < 1 {
        return refuse("`size` must be positive");
    }
    // As an image with channels for rows, the neighbours are a pool's window.
    let squares = (x * x).zip("Reshape", [0, 0, -1]).zip("Unsqueeze", [1]);
    let mean = (squares.node("AveragePool"))
        .attr("kernel_shape", [size, 1])
        .attr("strides", [1, 1])
        .attr("pads", [(size - 1) / 2, 0, size / 2, 0])
        .attr("count_include_pad", 1)
        .output();
    let node = &site.node;
    let base = mean * node.float_or("alpha", 1e-4)? + node.float_or("bias", 1.0)?;
    Ok(x * base
        .zip("Pow", -node.float_or("beta", 0.75)?)
        .shaped_like(x))
}

fn group_normalization<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let x = site.input(0)?;
    let groups = x.zip("Reshape", [0, site.required_int("num_groups")?, -1]);
    let centred = groups - groups.reduce("ReduceMean", [2]);
    let variance = (centred * centred).reduce("ReduceMean", [2]);
    let normal = centred / (variance + site.node.float_or("epsilon", 1e-5)?).map("Sqrt");
    // The scale and the bias are per group in opset 18, and per channel from opset 21.
    let rows = match site.node.opset {
        ..21 => normal,
        _ => normal.shaped_like(x.zip("Reshape", [0, 0, -1])),
    };
    let [scale, bias] = [site.input(1)?, site.input(2)?].map(|it| it.zip("Unsqueeze", [1]));
    Ok((rows * scale + bias).shaped_like(x))
}

fn mean_variance_normalization<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (x, axes) = (
        site.input(0)?,
        site.node.ints("axes")?.unwrap_or(&[0, 2, 3]),
    );
    let centred = x - x.reduce("ReduceMean", axes);
    let variance = (centred * centred).reduce("ReduceMean", axes);
    Ok(centred / (variance.map("Sqrt") + site.node.float_or("epsilon", 1e-9)?))
}

fn global_lp_pool<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let power = site.node.int_or("p", 2)? as f32;
    let axes: Vec<i64> = (2..site.known_rank(0)? as i64).collect();
    let powers = site.input(0)?.map("Abs").zip("Pow", power);
    Ok(powers.reduce("ReduceSum", axes).zip("Pow", power.recip()))
}

/// The product of two inputs under `transA`, `transB` and `alpha`.
pub fn fused_matmul<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let operand = |position, side: &str| -> Result<Val<'e>> {
        let batch = site.node.flag_or(&format!("transBatch{side}"), false)?;
        refuse_if(batch, "transposing the batch")?;
        let x = site.input(position)?;
        if !site.node.flag_or(&format!("trans{side}"), false)? || site.known_rank(position)? < 2 {
            return Ok(x);
        }
        let rank = site.known_rank(position)? as i64;
        Ok(x.transpose(
            (0..rank - 2)
                .chain([rank - 1, rank - 2])
                .collect::<Vec<_>>(),
        ))
    };
    Ok(operand(0, "A")?.zip("MatMul", operand(1, "B")?) * site.node.float_or("alpha", 1.0)?)
}
