//! Recognising attention: two products with a softmax between them.

use coreloom_graph::{Node, ValueId};

use super::editor::{Editor, fused_with, operands, standard};

impl Editor<'_> {
    /// A value without the numbers that it is multiplied by, and their product.
    fn unscaled(&self, mut id: ValueId) -> (ValueId, f32) {
        let mut scale = 1.0;
        while self.is_read_once(id)
            && let Some((value, factor)) = self.writer(id).and_then(|node| self.scaled(node))
        {
            (id, scale) = (value, scale * factor);
        }
        (id, scale)
    }

    /// The queries, keys and scale that make these scores.
    fn scores(&self, id: ValueId) -> Option<(ValueId, ValueId, f32)> {
        let (product, scale) = self.unscaled(id);
        let (queries, keys) = operands(self.only_from(product, "MatMul")?, "MatMul").next()?;
        let ((queries, first), (keys, second)) = (self.unscaled(queries), self.unscaled(keys));
        Some((queries, keys, scale * first * second))
    }

    /// The `x` in `Where(IsNaN(x), 0, x)`.
    fn without_nans(&self, id: ValueId) -> Option<ValueId> {
        let choice = self.only_from(id, "Where")?;
        let (test, zero, x) = (choice.input(0)?, choice.input(1)?, choice.input(2)?);
        let is_zero = self
            .constant(zero)
            .filter(|zero| zero.len() == 1)?
            .to_f32s()?
            == [0.0];
        let fits =
            self.from(test, "IsNaN")?.input(0)? == x && is_zero && self.is_no_deeper(zero, x);
        fits.then_some(x)
    }
}

pub fn attention(editor: &mut Editor<'_>, node: &Node) -> Option<Node> {
    let (weights, values) = operands(node, "MatMul").next()?;
    let guarded = editor.without_nans(weights);
    let softmax = match guarded {
        Some(weights) => editor.from(weights, "Softmax")?,
        None => editor.only_from(weights, "Softmax")?,
    };
    let masked = softmax.input(0)?;
    let axis = softmax
        .int_or("axis", if softmax.opset < 13 { 1 } else { -1 })
        .ok()?;
    let is_last = axis == -1 || axis == editor.graph[masked].rank()? as i64 - 1;
    let ((queries, keys, scale), mask) = match editor.only_from(masked, "Add") {
        Some(sum) => operands(sum, "Add")
            .find_map(|(scores, mask)| Some((editor.scores(scores)?, Some(mask))))?,
        None => (editor.scores(masked)?, None),
    };
    let inputs = [queries, keys, values];
    let are_matrices = inputs.iter().all(|&id| editor.graph[id].rank() >= Some(2));
    let mut attention = fused_with(&standard("Attention", &inputs), 3, mask);
    attention.attributes.insert("scale".into(), scale.into());
    attention
        .attributes
        .insert("nan_is_zero".into(), i64::from(guarded.is_some()).into());
    (is_last && are_matrices && scale.is_normal()).then_some(attention)
}
