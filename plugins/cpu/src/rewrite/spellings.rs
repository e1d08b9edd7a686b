//! Functions that exporters spell out in several nodes: GELU, Swish and layer normalisation.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use coreloom_graph::{Node, ValueId};

use super::editor::{Editor, operands, standard};

/// Constants are often written with few digits, or went through 16 bits.
fn is_near(number: f32, exact: f32) -> bool {
    (number - exact).abs() <= 1e-5 * exact
}

impl Editor<'_> {
    /// The `x` in a value that is `x * factor`.
    fn over(&self, id: ValueId, factor: f32) -> Option<ValueId> {
        let (x, found) = self.scaled(self.writer(id)?)?;
        is_near(found, factor).then_some(x)
    }

    /// The `x` in a value that is `x op number`.
    fn before(&self, id: ValueId, op: &str, number: f32) -> Option<ValueId> {
        let (x, found) = self.with_number(self.writer(id)?, op)?;
        (found == number).then_some(x)
    }

    /// The other factor of a product with `x`.
    fn cofactor(&self, id: ValueId, x: ValueId) -> Option<ValueId> {
        operands(self.writer(id)?, "Mul").find_map(|(a, b)| (a == x).then_some(b))
    }

    fn is_square(&self, id: ValueId, x: ValueId) -> bool {
        self.before(id, "Pow", 2.0).or_else(|| self.cofactor(id, x)) == Some(x)
    }

    /// If the value is twice the normal distribution's function of `x`, how it is approximated.
    fn gelu_gate(&self, id: ValueId, x: ValueId) -> Option<&'static str> {
        let curve = self.writer(self.before(id, "Add", 1.0)?)?;
        if curve.is("Erf") {
            return (self.over(curve.input(0)?, FRAC_1_SQRT_2)? == x).then_some("none");
        }
        let sum = self.over(
            curve.input(0).filter(|_| curve.is("Tanh"))?,
            FRAC_2_PI.sqrt(),
        )?;
        let (_, term) = operands(self.writer(sum)?, "Add").find(|&(a, _)| a == x)?;
        let cube = self.over(term, 0.044715)?;
        let is_cube = self.before(cube, "Pow", 3.0) == Some(x)
            || self
                .cofactor(cube, x)
                .is_some_and(|square| self.is_square(square, x));
        is_cube.then_some("tanh")
    }

    /// The input of a mean over its last axis.
    fn row_mean(&self, id: ValueId) -> Option<ValueId> {
        let mean = self.from(id, "ReduceMean")?;
        let axes = match mean.input(1) {
            Some(axes) => self.constant(axes)?.to_i64s()?,
            None => mean.ints("axes").ok()??.to_vec(),
        };
        let last = self.graph[mean.input(0)?].rank()? as i64 - 1;
        let fits = (axes == [-1] || axes == [last]) && mean.flag_or("keepdims", true).ok()?;
        mean.input(0).filter(|_| fits)
    }

    fn row_len(&self, id: ValueId) -> Option<usize> {
        self.graph[id].shape.as_ref()?.last()?.fixed()
    }
}

/// `x * gate / 2`, with the half on any of the three.
pub fn gelu(editor: &mut Editor<'_>, node: &Node) -> Option<Node> {
    let found = |x: ValueId, gate: ValueId| Some((x, editor.gelu_gate(gate, x)?));
    let (x, approximate) = match editor.scaled(node) {
        Some((product, 0.5)) => {
            operands(editor.writer(product)?, "Mul").find_map(|(x, gate)| found(x, gate))
        }
        _ => operands(node, "Mul").find_map(|(halved, whole)| {
            let other = editor.over(halved, 0.5)?;
            found(other, whole).or_else(|| found(whole, other))
        }),
    }?;
    let mut gelu = standard("Gelu", &[x]);
    gelu.attributes
        .insert("approximate".into(), approximate.into());
    Some(gelu)
}

/// `x * sigmoid(alpha * x)`, and `x * HardSigmoid(x)`.
pub fn swish(editor: &mut Editor<'_>, node: &Node) -> Option<Node> {
    operands(node, "Mul").find_map(|(x, gate)| {
        if let Some(hard) = editor.from(gate, "HardSigmoid") {
            let (alpha, beta) = (
                hard.float_or("alpha", 0.2).ok()?,
                hard.float_or("beta", 0.5).ok()?,
            );
            let fits = hard.input(0)? == x && is_near(alpha, 1.0 / 6.0) && beta == 0.5;
            return fits.then(|| standard("HardSwish", &[x]));
        }
        let inner = editor.from(gate, "Sigmoid")?.input(0)?;
        let (_, alpha) = match inner == x {
            true => (x, 1.0),
            false => editor
                .scaled(editor.writer(inner)?)
                .filter(|&(value, _)| value == x)?,
        };
        let mut swish = standard("Swish", &[x]);
        swish.attributes.insert("alpha".into(), alpha.into());
        Some(swish)
    })
}

/// `(x - mean) / sqrt(variance + epsilon) * scale`.
pub fn layer_norm(editor: &mut Editor<'_>, node: &Node) -> Option<Node> {
    operands(node, "Mul").find_map(|(normal, scale)| {
        let (centred, spread) = operands(editor.writer(normal)?, "Div").next()?;
        let (x, mean) = operands(editor.writer(centred)?, "Sub").next()?;
        let sum = editor.from(spread, "Sqrt")?.input(0)?;
        let (variance, epsilon) = editor.with_number(editor.writer(sum)?, "Add")?;
        let fits = editor.row_mean(mean)? == x
            && editor.is_square(editor.row_mean(variance)?, centred)
            && editor.is_along(scale, x, 1, editor.row_len(x)?);
        let mut norm = fits.then(|| standard("LayerNormalization", &[x, scale]))?;
        norm.attributes.insert("epsilon".into(), epsilon.into());
        Some(norm)
    })
}

pub fn norm_bias(editor: &mut Editor<'_>, node: &Node) -> Option<Node> {
    operands(node, "Add").find_map(|(scaled, bias)| {
        let mut norm = editor.only_from(scaled, "LayerNormalization")?.clone();
        let fits = (norm.inputs.len(), norm.outputs.len()) == (2, 1)
            && norm.int_or("axis", -1).ok()? == -1
            && editor.is_along(bias, scaled, 1, editor.row_len(scaled)?);
        norm.inputs.push(Some(bias));
        fits.then_some(norm)
    })
}
