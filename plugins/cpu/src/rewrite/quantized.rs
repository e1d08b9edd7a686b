//! Recognising a dynamically quantised product, whose integers then never leave the operator.

use coreloom_graph::Node;

use super::editor::{Editor, fused_with, operands, standard};
use crate::ops::fused::{SCALE, ZERO_POINT};

/// `Cast(MatMulInteger(q, weights, zero, ..)) * (step * scale)`, where `q`, `step` and `zero` come
/// from one `DynamicQuantizeLinear`.
pub fn dynamic_product(editor: &mut Editor<'_>, node: &Node) -> Option<Node> {
    operands(node, "Mul").find_map(|(floats, factor)| {
        let sums = editor.only_from(floats, "Cast")?.input(0)?;
        let product = editor.only_from(sums, "MatMulInteger")?;
        let quantize = editor.from(product.input(0)?, "DynamicQuantizeLinear")?;
        let (_, scale) = operands(editor.writer(factor)?, "Mul")
            .find(|&(step, _)| Some(step) == quantize.output(1))?;
        let (x, weights) = (quantize.input(0)?, product.input(1)?);
        let &[_, columns] = &editor.constant(weights)?.shape[..] else {
            return None;
        };
        let is_scalar = editor.constant(scale)?.len() == 1 && editor.is_no_deeper(scale, x);
        let fits = (is_scalar || editor.is_along(scale, x, 1, columns))
            && (product.input(0), product.input(2)) == (quantize.output(0), quantize.output(2))
            && product.input(2).is_some()
            && editor.graph[x].rank()? >= 2;
        let fused = fused_with(
            &standard("DynamicMatMul", &[x, weights]),
            SCALE,
            Some(scale),
        );
        fits.then(|| fused_with(&fused, ZERO_POINT, product.input(3)))
    })
}
