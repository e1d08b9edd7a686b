//! The operators. Each has a function that takes a well-formed node and builds its [`Operator`].
//!
//! That function's error is the device's reason for refusing the node. Errors in shapes come
//! later, when planning.

mod conv;
mod elementwise;
mod epilogue;
mod formula;
mod gather;
mod matmul;
mod movement;
mod product;
mod reduce;
mod rows;
mod window;

use coreloom_abi::{DType, Error, Result, Tensor};
use coreloom_cpu::shared::{FUSED_DOMAIN, View, WEIGHTS};
use coreloom_graph::{Constant, Graph, Node, ValueId};

pub use formula::dense;

use crate::plan::Planner;
use crate::words;

/// Plans one node: takes views of its inputs, adds kernels, and gives views of its outputs.
pub type Operator = Box<dyn Fn(&mut Planner, &Inputs) -> Result<Vec<View>> + Send + Sync>;

pub fn build(graph: &Graph, node: &Node) -> Result<Operator> {
    check_types(graph, node)?;
    let floats = |build: fn(&Graph, &Node) -> Result<Operator>| {
        require_floats(graph, node)?;
        build(graph, node)
    };
    match node.op.as_str() {
        "Attention" if node.domain == FUSED_DOMAIN => floats(matmul::attention),
        "MatMul" => floats(matmul::matmul),
        "Gemm" => floats(matmul::gemm),
        "Conv" => floats(conv::conv),
        "MaxPool" | "AveragePool" => floats(window::pool),
        "Softmax" | "LogSoftmax" => floats(rows::softmax),
        "LayerNormalization" | "RMSNormalization" => floats(rows::layer_norm),
        "InstanceNormalization" => floats(rows::instance_norm),
        "BatchNormalization" => floats(elementwise::batch_norm),
        "GlobalAveragePool" | "GlobalMaxPool" => floats(reduce::global_pool),
        op if op.starts_with("Reduce") => floats(reduce::reduce),
        "Gather" | "GatherElements" | "GatherND" => gather::gather(node),
        "Concat" => movement::concat(node),
        "Pad" => movement::pad(node),
        "Split" => movement::split(node),
        _ => movement::view(node).map_or_else(|| elementwise::build(graph, node), single),
    }
}

pub fn reads_only_shape(node: &Node) -> bool {
    node.is("Shape") || node.is("Size")
}

fn is_argument(node: &Node, position: usize) -> bool {
    match node.op.as_str() {
        "Reshape" | "Squeeze" | "Unsqueeze" | "Expand" | "Slice" | "Split" => position > 0,
        "Pad" => position % 2 == 1,
        op => op.starts_with("Reduce") && position > 0,
    }
}

fn given(node: &Node) -> impl Iterator<Item = (usize, ValueId)> {
    let inputs = node.inputs.iter().enumerate();
    inputs.filter_map(|(position, id)| Some((position, (*id)?)))
}

/// The inputs that give axes and sizes, which planning reads.
pub fn arguments(node: &Node) -> impl Iterator<Item = ValueId> {
    given(node).filter_map(|(position, id)| is_argument(node, position).then_some(id))
}

/// The other inputs, which kernels read, with their positions.
pub fn operands(node: &Node) -> impl Iterator<Item = (usize, ValueId)> {
    given(node).filter(|&(position, _)| !is_argument(node, position))
}

/// The order of axes in which a node reads a constant fastest: with output channels innermost.
pub fn weight_order(node: &Node, position: usize, rank: usize) -> Vec<usize> {
    let is_transposed = node.op == "Gemm" && node.flag_or("transB", false) == Ok(true);
    match position == WEIGHTS && rank >= 2 && (node.op == "Conv" || is_transposed) {
        true => (2..rank).chain([1, 0]).collect(),
        false => (0..rank).collect(),
    }
}

fn check_types(graph: &Graph, node: &Node) -> Result<()> {
    for id in operands(node).map(|(_, id)| id).chain(node.writes()) {
        let (value, name) = (&graph[id], &graph[id].name);
        match (
            value.dtype().filter(|it| words::TYPES.contains(it)),
            &value.constant,
        ) {
            (None, _) => return Err(Error::new(format!("{name:?} is {}", value.ty))),
            (Some(DType::I64), Some(constant)) => drop(words::encode(DType::I64, &constant.bytes)?),
            _ => {}
        }
    }
    Ok(())
}

fn require_floats(graph: &Graph, node: &Node) -> Result<()> {
    let mut values = operands(node).map(|(_, id)| &graph[id]);
    match values.find(|value| value.dtype() != Some(DType::F32)) {
        Some(value) => Err(not_for(value.ty)),
        None => Ok(()),
    }
}

fn not_implemented() -> Error {
    Error::new("the operator is not implemented")
}

fn not_for(what: impl std::fmt::Display) -> Error {
    Error::new(format!("it is not implemented for {what}"))
}

/// An operator with one output.
fn single(
    plan: impl Fn(&mut Planner, &Inputs) -> Result<View> + Send + Sync + 'static,
) -> Result<Operator> {
    Ok(Box::new(move |planner, inputs| {
        Ok(vec![plan(planner, inputs)?])
    }))
}

/// A node's inputs in one plan.
pub struct Inputs<'a> {
    node: &'a Node,
    /// The operands, by position.
    pub views: Vec<Option<View>>,
    /// The values that are on the host, by id. The arguments are among them.
    pub tensors: &'a [Option<Tensor<'a>>],
}

impl<'a> Inputs<'a> {
    pub fn new(node: &'a Node) -> Self {
        Self {
            node,
            views: vec![None; node.inputs.len()],
            tensors: &[],
        }
    }

    fn get(&self, position: usize) -> Option<&View> {
        self.views.get(position)?.as_ref()
    }

    fn at(&self, position: usize) -> Result<&View> {
        let missing = || Error::new(format!("input {position} is missing"));
        self.get(position).ok_or_else(missing)
    }

    fn all(&self) -> Vec<&View> {
        self.views.iter().flatten().collect()
    }

    /// A list that old opsets have as an attribute and new ones as an input. Empty if absent.
    fn list(&self, name: &str, position: usize) -> Result<Vec<i64>> {
        let Some(id) = self.node.input(position) else {
            return Ok(self.node.ints(name)?.unwrap_or_default().to_vec());
        };
        let ints = (self.tensors[id.0].clone()).and_then(|it| Constant::from(it).to_i64s());
        ints.ok_or_else(|| Error::new(format!("`{name}` is not a list of integers")))
    }
}
