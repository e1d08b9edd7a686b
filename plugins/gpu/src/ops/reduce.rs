//! The reductions, and global pooling.

use coreloom_abi::{DType, Result};
use coreloom_cpu::shared::{View, axes_or_all};
use coreloom_graph::{Graph, Node};

use super::rows::{LONGEST_ROW, for_each_row};
use super::{Operator, not_implemented, single};
use crate::plan::{Kernel, Planner};

/// The sum or the greatest of a `term` of each element, and then the `conclusion` of that. Both are
/// WGSL expressions of `x`, and `p.count` is the number of elements.
#[derive(Clone, Copy)]
struct Reduction {
    term: &'static str,
    is_max: bool,
    conclusion: &'static str,
}

impl Reduction {
    fn of(node: &Node) -> Result<Self> {
        let (term, is_max, conclusion) = match node.op.as_str() {
            "ReduceSum" => ("x", false, "x"),
            "ReduceMean" | "GlobalAveragePool" => ("x", false, "x / p.count"),
            "ReduceMax" | "GlobalMaxPool" => ("x", true, "x"),
            "ReduceMin" => ("-x", true, "-x"),
            "ReduceSumSquare" => ("x * x", false, "x"),
            "ReduceL1" => ("abs(x)", false, "x"),
            "ReduceL2" => ("x * x", false, "sqrt(x)"),
            _ => return Err(not_implemented()),
        };
        Ok(Self {
            term,
            is_max,
            conclusion,
        })
    }

    /// Axes that strides can merge take one pass, and otherwise the innermost goes first.
    fn over(
        mut self,
        planner: &mut Planner,
        input: &View,
        axes: &[usize],
        keep: bool,
    ) -> Result<View> {
        let is_reduced = |axis: &usize| axes.contains(axis);
        let kept: Vec<_> = (0..input.rank()).filter(|it| !is_reduced(it)).collect();
        let reduced = input.order().into_iter().filter(is_reduced);
        let mut view = input.permute(&Vec::from_iter(kept.iter().copied().chain(reduced)));
        let count = view.shape[kept.len()..].iter().product();
        let rows = loop {
            let (outer, inner) = view.shape.split_at(kept.len());
            let len = inner.iter().product();
            match view.reshaped(&[outer, &[len]].concat()) {
                Some(rows) if len <= LONGEST_ROW || inner.len() == 1 => break rows,
                _ => {
                    view = Self {
                        conclusion: "x",
                        ..self
                    }
                    .pass(planner, &view, count)?
                }
            }
            self.term = "x";
        };
        let result = self.pass(planner, &rows, count)?;
        let restored = (0..input.rank()).filter(|axis| keep && is_reduced(axis));
        Ok(restored.fold(result, |view, axis| view.insert_axis(axis)))
    }

    /// Reduces the last axis.
    fn pass(self, planner: &mut Planner, rows: &View, count: usize) -> Result<View> {
        let result = planner.tensor(DType::F32, &rows.shape[..rows.rank() - 1])?;
        let mut kernel = Kernel::default();
        kernel.write("result", &result, 0);
        kernel.float("count", count as f32);
        kernel.constant("IS_MAX", self.is_max);
        kernel.code(&format!(
            "fn term(x: f32) -> f32 {{ return {}; }}",
            self.term
        ));
        kernel.code(&format!(
            "fn conclude(x: f32) -> f32 {{ return {}; }}",
            self.conclusion
        ));
        kernel.code(include_str!("../shaders/reduce.wgsl"));
        for_each_row(planner, kernel, rows)?;
        Ok(result)
    }
}

pub fn reduce(_: &Graph, node: &Node) -> Result<Operator> {
    let (reduction, keep) = (Reduction::of(node)?, node.flag_or("keepdims", true)?);
    let none_if_empty = node.flag_or("noop_with_empty_axes", false)?;
    single(move |planner, inputs| {
        let (input, list) = (inputs.at(0)?, inputs.list("axes", 1)?);
        let axes = match list.is_empty() && none_if_empty {
            true => Vec::new(),
            false => axes_or_all(&list, input.rank())?,
        };
        reduction.over(planner, input, &axes, keep)
    })
}

pub fn global_pool(_: &Graph, node: &Node) -> Result<Operator> {
    let reduction = Reduction::of(node)?;
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        reduction.over(planner, input, &Vec::from_iter(2..input.rank()), true)
    })
}
