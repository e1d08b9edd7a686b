//! Fusing into a product or convolution what follows it: a scale and shift for each channel, a
//! bias, a residual and an activation, in that order.

use coreloom_graph::{Node, ValueId};

use super::DOMAIN;
use super::editor::{Editor, fused_with, operands};
use crate::ops::elementwise;
use crate::ops::fused::{ACTIVATION, BIAS, RESIDUAL, SCALE, WEIGHTS, activation_attribute};

impl Editor<'_> {
    /// The product or convolution that makes a value for one reader, if it has no activation yet.
    fn open_product(&self, id: ValueId) -> Option<&Node> {
        let node = self.writer(id).filter(|_| self.is_read_once(id))?;
        let is_matrix = |position| {
            node.input(position)
                .is_some_and(|id| self.graph[id].rank() >= Some(2))
        };
        let can_fuse = match node.op.as_str() {
            "Conv" | "ConvTranspose" | "Gemm" => true,
            "MatMul" | "DynamicMatMul" => is_matrix(0) && is_matrix(WEIGHTS),
            _ => false,
        };
        let is_ours = node.domain.is_empty() || node.domain == DOMAIN;
        (can_fuse && is_ours && !node.attributes.contains_key(ACTIVATION)).then_some(node)
    }

    /// The constant input at `position`, or `absent` for each channel.
    fn channels(&self, node: &Node, position: usize, len: usize, absent: f32) -> Option<Vec<f32>> {
        match node.input(position) {
            Some(id) => self.constant(id)?.to_f32s().filter(|row| row.len() == len),
            None => Some(vec![absent; len]),
        }
    }

    /// The factors and shifts that `node` applies to the `len` channels of `x`.
    fn affine(&self, node: &Node, x: ValueId, len: usize) -> Option<(Vec<f32>, Vec<f32>)> {
        if node.is("BatchNormalization") {
            let is_inference =
                node.writes().count() == 1 && !node.flag_or("training_mode", false).ok()?;
            let row = |position| {
                self.channels(node, position, len, f32::NAN)
                    .filter(|_| is_inference)
            };
            let (scale, bias, mean, variance) = (row(1)?, row(2)?, row(3)?, row(4)?);
            let epsilon = node.float_or("epsilon", 1e-5).ok()?;
            let factor = |c: usize| scale[c] / (variance[c] + epsilon).sqrt();
            return Some(
                (0..len)
                    .map(|c| (factor(c), bias[c] - mean[c] * factor(c)))
                    .unzip(),
            );
        }
        let (_, other) = operands(node, &node.op).find(|&(first, _)| first == x)?;
        let from_end = self.graph[x]
            .rank()?
            .checked_sub(1)
            .filter(|&axes| axes > 0)?;
        let row = self
            .is_along(other, x, from_end, len)
            .then(|| self.constant(other)?.to_f32s())??;
        match node.op.as_str() {
            "Mul" => Some((row, vec![0.0; len])),
            "Add" => Some((vec![1.0; len], row)),
            _ => None,
        }
    }
}

/// The weights are scaled only when they are packed, so that one copy exists at a time.
pub fn channel_affine(editor: &mut Editor<'_>, node: &Node) -> Option<Node> {
    let (conv, scale, bias) = node.reads().take(2).find_map(|x| {
        let conv = editor
            .open_product(x)
            .filter(|conv| conv.op == "Conv" && conv.input(RESIDUAL).is_none())?;
        let len = *editor.constant(conv.input(WEIGHTS)?)?.shape.first()?;
        editor.spend_channels(len)?;
        let (factors, shifts) = editor
            .affine(node, x, len)
            .filter(|(factors, _)| factors.iter().all(|factor| factor.is_finite()))?;
        let (scale, bias) = (
            editor.channels(conv, SCALE, len, 1.0)?,
            editor.channels(conv, BIAS, len, 0.0)?,
        );
        let folded = (0..len).map(|c| (scale[c] * factors[c], bias[c] * factors[c] + shifts[c]));
        let (scale, bias): (Vec<_>, Vec<_>) = folded.unzip();
        Some((conv.clone(), scale, bias))
    })?;
    let scale = scale
        .iter()
        .any(|&factor| factor != 1.0)
        .then(|| editor.add_row(scale));
    let conv = fused_with(&conv, SCALE, scale.flatten());
    Some(fused_with(&conv, BIAS, editor.add_row(bias)))
}

/// An addend is a bias if it is a constant row, and otherwise a residual.
pub fn addend(editor: &mut Editor<'_>, node: &Node) -> Option<Node> {
    let op = if node.is("Sum") && node.inputs.len() == 2 {
        "Sum"
    } else {
        "Add"
    };
    operands(node, op).find_map(|(sums, addend)| {
        let product = editor
            .open_product(sums)
            .filter(|product| product.input(RESIDUAL).is_none())?;
        let columns = editor
            .constant(product.input(WEIGHTS)?)
            .and_then(|weights| weights.shape.last());
        let is_bias = product.op.ends_with("MatMul")
            && product.input(BIAS).is_none()
            && columns.is_some_and(|&columns| editor.is_along(addend, sums, 1, columns));
        Some(fused_with(
            product,
            if is_bias { BIAS } else { RESIDUAL },
            Some(addend),
        ))
    })
}

pub fn activation(editor: &mut Editor<'_>, node: &Node) -> Option<Node> {
    let mut product = editor.open_product(node.input(0)?)?.clone();
    let function = activation_attribute(elementwise::activation(editor.graph, node)?)?;
    product.attributes.insert(ACTIVATION.into(), function);
    product.domain = DOMAIN.into();
    Some(product)
}
