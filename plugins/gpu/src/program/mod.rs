//! A compiled model: what to do for each node, whatever the shapes.
//!
//! A plan is fixed before the GPU starts, so whatever decides a shape is computed on the host while
//! planning. That is nearly always arithmetic on shapes. Where it reads an input's values, as a
//! `Reshape` to a given shape does, those values are part of what the plan is cached by.

mod walk;
mod weights;

use coreloom_abi::{DType, Error, Result, Tensor};
use coreloom_cpu::shared::{self, BufferId, Routine, View};
use coreloom_graph::{Graph, Node, ValueId};

use crate::ops::{self, Operator};

pub struct Program {
    instructions: Vec<(Node, Action)>,
    inputs: Vec<Input>,
    outputs: Vec<ValueId>,
    /// For each value, its place on the GPU if it is a weight that kernels read.
    weights: Vec<Option<View>>,
    /// For each value, its elements if it is a constant that the host reads.
    constants: Vec<Option<Tensor<'static>>>,
}

struct Input {
    id: ValueId,
    dtype: Option<DType>,
    /// Whether plans depend on its values.
    is_read_by_host: bool,
}

enum Action {
    /// `Shape` or `Size`.
    Measure,
    /// A routine of one node, and its inputs.
    Host(Box<Routine>, Vec<ValueId>),
    Gpu(Operator),
}

/// What a plan depends on: each input's shape, and its bytes if the host reads them.
pub type Key = Vec<(Vec<usize>, Vec<u8>)>;

impl Program {
    /// `upload` is given each weight in turn. Those become the first buffers of every plan.
    pub fn new(
        mut graph: Graph,
        spare_bytes: u64,
        mut upload: impl FnMut(&[u8]) -> Result<BufferId>,
    ) -> Result<Self> {
        shared::simplify(&mut graph, spare_bytes)?;
        let (actions, mut is_read_by_host) = assign(&graph)?;
        let input = |&id: &ValueId| Input {
            id,
            dtype: graph[id].dtype(),
            is_read_by_host: is_read_by_host[id.0],
        };
        let inputs = graph.inputs.iter().map(input).collect();

        (graph.outputs.iter()).for_each(|id| is_read_by_host[id.0] = true);
        let copies = (graph.values.iter().zip(is_read_by_host)).map(|(value, is_read)| {
            let constant = value.constant.as_ref().filter(|_| is_read);
            constant.map(|it| it.to_tensor()).transpose()
        });
        let constants = copies.collect::<Result<_>>()?;

        let nodes = std::mem::take(&mut graph.nodes);
        let instructions: Vec<_> = nodes.into_iter().zip(actions).collect();
        let mut weights = vec![None; graph.values.len()];
        for (node, _) in (instructions.iter()).filter(|it| matches!(it.1, Action::Gpu(_))) {
            for (position, id) in ops::operands(node) {
                // Dropping it gives its pages back before the next is read.
                if let Some(constant) = graph[id].constant.take() {
                    let order = ops::weight_order(node, position, constant.shape.len());
                    let context = |it: Error| it.context(format!("weight {:?}", graph[id].name));
                    let view = weights::store(&constant, &order, &mut upload).map_err(context)?;
                    weights[id.0] = Some(view);
                }
            }
        }
        Ok(Self {
            instructions,
            inputs,
            outputs: graph.outputs,
            weights,
            constants,
        })
    }

    /// Also checks that these are inputs of the model.
    pub fn key(&self, tensors: &[Tensor<'_>]) -> Result<Key> {
        let types = self.inputs.iter().map(|input| input.dtype);
        if !types.eq(tensors.iter().map(|tensor| Some(tensor.dtype()))) {
            let message = format!("the model does not take the inputs {tensors:?}");
            return Err(Error::invalid_input(message));
        }
        let entry = |(input, tensor): (&Input, &Tensor<'_>)| {
            let bytes = input.is_read_by_host.then(|| tensor.as_bytes().to_vec());
            (tensor.shape().to_vec(), bytes.unwrap_or_default())
        };
        Ok(self.inputs.iter().zip(tensors).map(entry).collect())
    }
}

/// Gives each node its action, and says of each value whether planning needs its elements.
fn assign(graph: &Graph) -> Result<(Vec<Action>, Vec<bool>)> {
    let mut is_read_by_host = vec![false; graph.values.len()];
    let is_index_arithmetic = index_arithmetic(graph);
    let mut actions = Vec::new();
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        let is_wanted = node.writes().any(|id| is_read_by_host[id.0]);
        let action = match ops::build(graph, node) {
            _ if ops::reads_only_shape(node) => Action::Measure,
            Ok(operator) if !is_wanted && !is_index_arithmetic[position] => {
                ops::arguments(node).for_each(|id| is_read_by_host[id.0] = true);
                Action::Gpu(operator)
            }
            _ => {
                // The routine has its own copy of the constants.
                let is_variable = |id: &ValueId| graph[*id].constant.is_none();
                let mut inputs: Vec<_> = node.reads().filter(is_variable).collect();
                inputs.sort_unstable();
                inputs.dedup();
                inputs.iter().for_each(|id| is_read_by_host[id.0] = true);
                let alone = graph.extract(&[position], &Vec::from_iter(node.writes()));
                let routine = Routine::new(alone).map_err(|error| error.context(node))?;
                Action::Host(Box::new(routine), inputs)
            }
        };
        actions.push(action);
    }
    actions.reverse();
    Ok((actions, is_read_by_host))
}

/// For each node, whether it makes integers or bools from shapes and constants alone. Computing
/// those once for a plan saves every request a dispatch.
fn index_arithmetic(graph: &Graph) -> Vec<bool> {
    let is_constant = graph.values.iter().map(|value| value.constant.is_some());
    let mut is_known: Vec<bool> = is_constant.collect();
    let judge = |node: &Node| {
        let follows = ops::reads_only_shape(node) || node.reads().all(|id| is_known[id.0]);
        let is_float = |id: ValueId| graph[id].dtype().is_none_or(DType::is_float);
        let verdict = follows && !node.writes().any(is_float);
        node.writes().for_each(|id| is_known[id.0] = verdict);
        verdict
    };
    graph.nodes.iter().map(judge).collect()
}
