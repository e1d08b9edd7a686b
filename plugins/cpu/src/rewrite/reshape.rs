//! Replacing the arithmetic that exporters write for `x.view(x.size(0), x.size(1), ..)` with a
//! constant shape. It is most of a transformer's nodes, and so of the time to plan a new length.

use coreloom_abi::MAX_RANK;
use coreloom_graph::{Node, ValueId};

use super::editor::{Editor, standard};

impl Editor<'_> {
    /// The axis of `x` whose size a value is, as a list of one.
    fn size_of(&self, id: ValueId, x: ValueId) -> Option<i64> {
        let gather = self.from(self.from(id, "Unsqueeze")?.input(0)?, "Gather")?;
        let (shape, index) = (
            self.from(gather.input(0)?, "Shape")?,
            self.constant(gather.input(1)?)?,
        );
        let fits = shape.input(0)? == x && shape.attributes.is_empty() && index.shape.is_empty();
        fits.then(|| index.to_i64s()?.pop())?
    }
}

/// A 0 in a shape means the input's size along that axis.
pub fn constant_shape(editor: &mut Editor<'_>, node: &Node) -> Option<Node> {
    let x = node.input(0).filter(|_| node.is("Reshape"))?;
    let mut shape = Vec::new();
    let concat = editor.from(node.input(1)?, "Concat");
    for part in concat
        .filter(|concat| concat.inputs.len() <= MAX_RANK)?
        .reads()
    {
        match editor.constant(part) {
            Some(sizes) if sizes.len() > MAX_RANK => return None,
            Some(sizes) => shape.extend(sizes.to_i64s().filter(|sizes| !sizes.contains(&0))?),
            None => shape.push((editor.size_of(part, x)? == shape.len() as i64).then_some(0)?),
        }
    }
    Some(standard("Reshape", &[x, editor.add_row(shape)?]))
}
