//! Joining a 1x1 convolution to the depthwise one after it, as mobile networks have them.

use coreloom_graph::Node;

use super::DOMAIN;
use super::editor::{Editor, fused_with};
use crate::ops::fused::{
    ACTIVATION, BIAS, EXPANSION, EXPANSION_ACTIVATION, RESIDUAL, SCALE, WEIGHTS,
};
use crate::ops::is_depthwise;

pub fn expansion(editor: &mut Editor<'_>, node: &Node) -> Option<Node> {
    let filters = |node: &Node| {
        let is_conv = node.op == "Conv" && (node.domain.is_empty() || node.domain == DOMAIN);
        let filters = editor
            .graph
            .constant_input(node, WEIGHTS)
            .filter(|_| is_conv)?;
        Some((&filters.shape[..], node.int_or("group", 1).ok()? as usize))
    };
    let (shape, channels) = filters(node)?;
    let before = editor.writer(node.input(0).filter(|&id| editor.is_read_once(id))?)?;
    let is_all = |name, value| {
        before
            .ints(name)
            .is_ok_and(|ints| ints.unwrap_or_default().iter().all(|&int| int == value))
    };
    let fits = is_depthwise(shape, channels)
        && shape.len() == 4
        && matches!(filters(before)?, (&[outputs, depth, 1, 1], 1) if outputs == channels && depth > 0)
        && is_all("strides", 1)
        && is_all("pads", 0)
        && before.input(RESIDUAL).is_none()
        && before
            .input(BIAS)
            .is_none_or(|bias| editor.is_along(bias, bias, 1, channels));
    let mut joined = fits.then(|| fused_with(node, 0, before.input(0)))?;
    for position in [WEIGHTS, BIAS, SCALE] {
        joined = fused_with(&joined, EXPANSION + position, before.input(position));
    }
    let activation = before
        .attributes
        .get(ACTIVATION)
        .filter(|_| before.domain == DOMAIN);
    joined
        .attributes
        .extend(activation.map(|function| (EXPANSION_ACTIVATION.into(), function.clone())));
    Some(joined)
}
