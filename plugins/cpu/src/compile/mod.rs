//! From a graph to a program: rewriting it, then building an operator for each node.

pub mod fold;

use coreloom_abi::{DType, Error, Level, Refusal, Result, log};
use coreloom_graph::{Graph, Node, ValueId};
use coreloom_kernels::{Isa, Kernels};

use crate::memory::{Block, WeightStore};
use crate::ops::{self, Site, Weights};
use crate::plan::{Flow, Instruction, Target, Weight};
use crate::program::Program;
use crate::rewrite;

/// A constant up to this size may be a shape or a mask, so even describing needs its values.
const SMALL_BYTES: usize = 64 << 10;

/// Each node packs its own copy of a weight, so packing has a limit: this many times the weights
/// in the file, and then the memory budget or, without one, [`PACKED_BYTES`].
const PACKED_GROWTH: u64 = 32;
const PACKED_BYTES: u64 = 2 << 30;

/// A smaller budget counts as this, and is left for the host to refuse with what the model needs.
const LEAST_PACKED_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Run,
    /// Planning only, for a machine with these instructions: large weights are neither computed,
    /// packed nor copied.
    Describe(Isa),
}

pub fn refusals(mut graph: Graph, target: Target) -> Vec<Refusal> {
    rewrite::widen_types(&mut graph);
    let check = |(position, node): (usize, &Node)| {
        let built = ops::fused::refuse_lookalike(node).and_then(|()| {
            ops::build(&mut Site::new(&graph, node, target, &mut Weights::absent())).map(drop)
        });
        built
            .err()
            .map(|error| Refusal::new(position, error.message))
    };
    graph.nodes.iter().enumerate().filter_map(check).collect()
}

/// Without the transforms that expand weights, since those are skipped where memory is short.
pub fn estimate(graph: &Graph) -> u64 {
    let constants = graph
        .values
        .iter()
        .filter_map(|value| value.constant.as_ref());
    let bytes = constants.map(|constant| match constant.dtype() {
        Some(DType::F16 | DType::BF16) => 2 * constant.bytes.len(),
        _ => constant.bytes.len(),
    });
    // Packing pads each matrix to whole vectors.
    bytes.map(|bytes| (bytes + bytes / 64 + 64) as u64).sum()
}

pub fn program(
    mut graph: Graph,
    mut target: Target,
    purpose: Purpose,
    memory_bytes: Option<u64>,
    winograd: bool,
) -> Result<Program> {
    let types = graph.inputs.iter().map(|&id| {
        let input = &graph[id];
        let unusable = || Error::new(format!("the input {:?} is of {}", input.name, input.ty));
        input.dtype().ok_or_else(unusable)
    });
    let input_types = types.collect::<Result<_>>()?;
    rewrite::widen(&mut graph);
    let spare = |used| memory_bytes.map_or(u64::MAX, |limit| limit.saturating_sub(used));
    let file_bytes = graph.weight_bytes();
    let most = memory_bytes.map_or(PACKED_BYTES, |limit| limit.max(LEAST_PACKED_BYTES));
    let most = most.saturating_add(PACKED_GROWTH * file_bytes);
    fold::constants(&mut graph, target, purpose, spare(file_bytes))?;
    rewrite::fuse(&mut graph);
    // Only now, since folding computes on this machine.
    if let Purpose::Describe(isa) = purpose {
        target.kernels = Kernels::on_paper(isa);
    }

    let least = estimate(&graph);
    let mut weights = Weights {
        store: (purpose == Purpose::Run).then(|| WeightStore::new(least, most)),
        spare_bytes: if winograd { spare(least) } else { 0 },
        subnormals: 0,
    };
    let flow = lower(graph, target, &mut weights)?;
    if weights.subnormals > 0 {
        let count = weights.subnormals;
        log(
            Level::Info,
            &format!("subnormal weights taken as zero: {count}"),
        );
    }
    let bytes = weights.store.map_or(0, |store| store.used_bytes());
    Ok(Program::new(flow, input_types, bytes))
}

/// Lets go of the constants that `node` was the last to read, so that a weight and what is made of
/// it are seldom in memory together.
fn release(graph: &mut Graph, node: &Node, readers: &mut [usize]) {
    for id in node.reads() {
        readers[id.0] -= 1;
        graph[id].constant.take_if(|_| readers[id.0] == 0);
    }
}

fn lower(mut graph: Graph, target: Target, weights: &mut Weights) -> Result<Flow> {
    let mut readers = rewrite::readers(&graph);
    let nodes = std::mem::take(&mut graph.nodes);
    let mut flow = Flow {
        target,
        instructions: Vec::new(),
        weights: graph.values.iter().map(|_| None).collect(),
        inputs: graph.inputs.clone(),
        outputs: graph.outputs.clone(),
    };
    for node in &nodes {
        let mut site = Site::new(&graph, node, target, weights);
        let operator = ops::build(&mut site).map_err(|error| error.context(node))?;
        let inputs = site.into_remaining_inputs();
        for &id in inputs.iter().flatten() {
            let is_table = node.is("Gather") && node.input(0) == Some(id);
            keep(&graph, id, is_table, &mut flow, weights)?;
        }
        release(&mut graph, node, &mut readers);
        flow.instructions.push(Instruction {
            op: node.op.clone(),
            node: node.to_string(),
            operator,
            inputs,
            outputs: (node.outputs.iter())
                .map(|id| id.map(|id| (id, graph[id].dtype())))
                .collect(),
        });
    }
    for &id in &graph.outputs {
        keep(&graph, id, false, &mut flow, weights)?;
    }
    Ok(flow)
}

/// Copies a value into the flow if it is a constant, since the model's file may change once it is
/// loaded. A table in external data stays mapped: requests read little of it.
fn keep(
    graph: &Graph,
    id: ValueId,
    is_table: bool,
    flow: &mut Flow,
    weights: &mut Weights,
) -> Result<()> {
    let (Some(constant), None) = (&graph[id].constant, &flow.weights[id.0]) else {
        return Ok(());
    };
    let bytes = &constant.bytes;
    let is_aligned = constant
        .dtype()
        .is_some_and(|dtype| bytes.as_ptr().addr() % dtype.size() == 0);
    let block = match &mut weights.store {
        Some(store) if is_table && constant.is_external && is_aligned => {
            Some(store.share(bytes.clone()))
        }
        None if bytes.len() <= SMALL_BYTES => Some(Block::copy_of(bytes)?),
        _ => {
            weights
                .pack(&[bytes.len()], |to| to.copy_from_slice(bytes))?
                .block
        }
    };
    let unusable = || {
        Error::new(format!(
            "the constant {:?} is of {}",
            graph[id].name, constant.ty
        ))
    };
    let (dtype, shape) = (
        constant.dtype().ok_or_else(unusable)?,
        constant.shape.clone(),
    );
    flow.weights[id.0] = Some(Weight {
        dtype,
        shape,
        block,
    });
    Ok(())
}
