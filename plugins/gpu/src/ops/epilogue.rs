//! What a kernel does with its sums before it stores them.

use coreloom_abi::{DType, Result};
use coreloom_cpu::shared::{View, fused_activation};
use coreloom_graph::Node;

use super::formula::{Formula, reshape};
use crate::plan::{Kernel, Planner};

/// `activation(sums * factor * scale + addends)`.
#[derive(Clone)]
pub struct Epilogue {
    pub factor: f32,
    pub scale: Option<View>,
    pub addends: Vec<View>,
    pub activation: Formula,
}

impl Epilogue {
    pub const NONE: Self = Self {
        factor: 1.0,
        scale: None,
        addends: Vec::new(),
        activation: Formula::COPY,
    };

    /// With the activation that was fused into `node`, if any.
    pub fn of(node: &Node) -> Result<Self> {
        let activation = Formula::of(fused_activation(node)?)?;
        Ok(Self {
            activation,
            ..Self::NONE
        })
    }

    /// Has `sum` compute a tensor of `shape`, with an epilogue whose views have that shape too.
    /// An addend that would make the result larger leaves the rest to kernels of its own.
    pub fn around(
        self,
        planner: &mut Planner,
        shape: &[usize],
        sum: impl FnOnce(&mut Planner, Self) -> Result<View>,
    ) -> Result<View> {
        if let Ok(fused) = self.map(|view| view.broadcast_to(shape)) {
            return sum(planner, fused);
        }
        let scale = self.scale.map(|it| it.broadcast_to(shape)).transpose()?;
        let factor = self.factor;
        let mut sums = sum(
            planner,
            Self {
                factor,
                scale,
                ..Self::NONE
            },
        )?;
        for addend in &self.addends {
            sums = Formula::new("a + b").apply(planner, &[&sums, addend], DType::F32)?;
        }
        self.activation.apply(planner, &[&sums], DType::F32)
    }

    pub fn map(&self, mut change: impl FnMut(&View) -> Result<View>) -> Result<Self> {
        Ok(Self {
            scale: self.scale.as_ref().map(&mut change).transpose()?,
            addends: self.addends.iter().map(change).collect::<Result<_>>()?,
            ..*self
        })
    }

    /// Adds `finish(row, column, sums)`, which stores four columns of `result`, and `p.columns`.
    /// Columns are the last axis, and rows count through all the others.
    pub fn declare(&self, kernel: &mut Kernel, result: &View) {
        kernel.int("columns", result.shape[result.rank() - 1]);
        kernel.float("factor", self.factor);
        let scale = self.scale.iter().map(|view| ("*", view));
        let terms = scale.chain(self.addends.iter().map(|view| ("+", view)));
        let place =
            |name: &str| format!("{name}_at(row) + column * p.{name}_0, p.columns - column");
        let mut value = "sums * p.factor".to_owned();
        for (position, (operation, view)) in terms.enumerate() {
            let name = format!("term{position}");
            kernel.read_quads(&name, view, 1);
            value += &format!(" {operation} {name}_get({})", place(&name));
        }
        kernel.write_quads("result", result, 1);
        self.activation.declare(kernel, &[DType::F32], DType::F32);
        kernel.code(&format!(
            "fn finish(row: i32, column: i32, sums: vec4f) {{
                let v = {value};
                result_set({}, vec4(formula(v.x), formula(v.y), formula(v.z), formula(v.w)));
            }}",
            place("result")
        ));
    }
}

/// A list with an entry for each channel, shaped to broadcast along axis 1 of `shape`.
pub fn per_channel(planner: &mut Planner, list: &View, shape: &[usize]) -> Result<View> {
    let size = |axis| if axis == 1 { shape[1] } else { 1 };
    reshape(planner, list, &Vec::from_iter((1..shape.len()).map(size)))
}
