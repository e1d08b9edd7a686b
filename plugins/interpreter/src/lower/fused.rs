//! What ONNX Runtime's optimiser makes of a BERT, which many published files have been through.

use coreloom_abi::{DType, Result};

use super::emit::Val;
use super::refuse_if;
use super::site::Site;

/// `com.microsoft.EmbedLayerNormalization`: the normalised sum, each row's length, and the sum.
pub fn embed<'e>(site: &Site<'e>) -> Result<Vec<Val<'e>>> {
    let ids = site.input(0)?;
    let positions = site.optional(8).unwrap_or_else(|| ids.size(1).range());
    let mut sum = site.input(2)?.gather(0, ids) + site.input(3)?.gather(0, positions);
    if let Some(segments) = site.optional(1) {
        sum = sum + site.input(4)?.gather(0, segments);
    }
    let normal = (sum.node("LayerNormalization").input(site.input(5)?))
        .input(site.input(6)?)
        .attr("epsilon", site.node.float_or("epsilon", 1e-12)?);
    let mask = site.optional(7).unwrap_or_else(|| ids.zip("Less", 0));
    let lengths = mask.reduce("ReduceSum", [1]).zip("Squeeze", [1]);
    Ok(vec![normal.output(), lengths, sum])
}

/// `com.microsoft.Attention` without a cache: the three projections, and then attention.
pub fn attention<'e>(site: &mut Site<'e>) -> Result<Val<'e>> {
    let (node, x) = (site.original, site.input(0)?);
    refuse_if(site.optional(4).is_some(), "the input `past`")?;
    refuse_if(node.flag_or("do_rotary", false)?, "`do_rotary`")?;
    refuse_if(node.flag_or("unidirectional", false)?, "`unidirectional`")?;
    let sizes = node.ints("qkv_hidden_sizes")?.unwrap_or_default();
    refuse_if(
        sizes.iter().any(|&it| it != sizes[0]),
        "a value of another width",
    )?;
    let projected = x.zip("MatMul", site.input(1)?);
    let projected = site.optional(2).map_or(projected, |bias| projected + bias);
    let shape = [0, 0, site.required_int("num_heads")?, -1];
    let [query, key, value] = projected.split(2).map(|it| it.zip("Reshape", shape));
    let scale = match node.float("scale")?.filter(|&scale| scale != 0.0) {
        Some(scale) => site.emitter().val(scale),
        None => query.size(3).cast(DType::F32).zip("Pow", -0.5),
    };
    let query = query.transpose([0, 2, 1, 3]) * scale;
    let mut scores = query.zip("MatMul", key.transpose([0, 2, 3, 1]));
    if let Some(bias) = site.optional(5) {
        scores = scores + bias;
    }
    if site.optional(3).is_some() {
        scores = scores + visible(site)?.select(0.0, node.float_or("mask_filter_value", -1e4)?);
    }
    let mixed = scores
        .map("Softmax")
        .zip("MatMul", value.transpose([0, 2, 1, 3]));
    Ok(mixed.transpose([0, 2, 1, 3]).zip("Reshape", [0, 0, -1]))
}

/// Which keys each query may see, in a shape that broadcasts over the scores.
fn visible<'e>(site: &Site<'e>) -> Result<Val<'e>> {
    let (x, mask) = (site.input(0)?, site.input(3)?);
    let rank = site.known_rank(3)?;
    refuse_if(rank > 3, "a mask of four axes")?;
    Ok(match rank {
        // Each row's end, and perhaps then each row's start.
        1 => {
            let shape = site
                .emitter()
                .val([-1])
                .concat(0, &[x.map("Shape").gather(0, [0])]);
            let limits = mask.zip("Reshape", shape).zip("Unsqueeze", [2, 3, 4]);
            let (keys, has_starts) = (x.size(1).range(), limits.size(0).zip("Greater", 1));
            let (ends, starts) = (limits.gather(0, 0), limits.gather(0, -1) * has_starts);
            keys.zip("Less", ends)
                .zip("And", keys.zip("GreaterOrEqual", starts))
        }
        2 => mask.zip("Greater", 0).zip("Unsqueeze", [1, 2]),
        _ => mask.zip("Greater", 0).zip("Unsqueeze", [1]),
    })
}
