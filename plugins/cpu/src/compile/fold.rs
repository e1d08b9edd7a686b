//! Computing the nodes whose inputs are all constants, with the device's own operators.

use std::collections::HashSet;

use coreloom_abi::{Bytes, DType, Result};
use coreloom_graph::{Constant, Graph, Node, Value, ValueId};

use super::{Purpose, SMALL_BYTES, lower, release};
use crate::memory::WeightStore;
use crate::ops::Weights;
use crate::plan::Target;
use crate::program::Program;
use crate::request::run_here;
use crate::rewrite;

/// A result larger than this is left to each request, where the memory budget has a say.
const MAX_BYTES: u64 = 1 << 30;

/// So is one that takes longer than this, since a request can be cancelled and compiling cannot.
const MAX_NANOSECONDS: u64 = 10_000_000_000;

/// Turning bytes into floats grows a weight this much. A result that grows more needs spare memory.
const USUAL_GROWTH: u64 = 4;

pub fn constants(
    graph: &mut Graph,
    target: Target,
    purpose: Purpose,
    spare_bytes: u64,
) -> Result<()> {
    let mut readers = rewrite::readers(graph);
    let mut folder = Folder {
        target,
        purpose,
        spare_bytes,
        blanks: HashSet::new(),
    };
    for node in std::mem::take(&mut graph.nodes) {
        let Some(results) = folder
            .evaluate(graph, &node)
            .map_err(|error| error.context(&node))?
        else {
            graph.nodes.push(node);
            continue;
        };
        for (id, constant) in node.writes().zip(results) {
            graph[id] = Value::from_constant(graph[id].name.clone(), constant);
        }
        release(graph, &node, &mut readers);
    }
    rewrite::prune(graph);
    Ok(())
}

struct Folder {
    target: Target,
    purpose: Purpose,
    spare_bytes: u64,
    /// The results that have their sizes and not their values, since they will only be described.
    blanks: HashSet<ValueId>,
}

impl Folder {
    fn evaluate(&mut self, graph: &Graph, node: &Node) -> Result<Option<Vec<Constant>>> {
        let inputs: Option<Vec<_>> = node.reads().map(|id| graph[id].constant.as_ref()).collect();
        let Some(inputs) = inputs else {
            return Ok(None);
        };
        let reads_blank = node.reads().any(|id| self.blanks.contains(&id));
        if node.is("Identity") {
            self.blanks.extend(node.writes().filter(|_| reads_blank));
            return Ok(Some(inputs.into_iter().cloned().collect()));
        }
        let Ok(stage) = program(graph, node, self.target, None)?.plan(&[]) else {
            return Ok(None);
        };
        let times = stage.tasks.iter().map(|task| task.nanoseconds());
        if times.fold(0, u64::saturating_add) > MAX_NANOSECONDS
            || stage.arena_bytes as u64 > MAX_BYTES
        {
            return Ok(None);
        }
        let (bytes, read) = (
            stage.output_bytes(),
            inputs.iter().map(|input| input.bytes.len() as u64),
        );
        let is_small = bytes <= SMALL_BYTES as u64;
        let grown = if is_small || bytes <= USUAL_GROWTH * read.sum::<u64>() {
            0
        } else {
            bytes
        };
        // What is made of the result, and then the packed copy of that, must fit beside it.
        if bytes > MAX_BYTES || grown > self.spare_bytes / 2 || is_small && reads_blank {
            return Ok(None);
        }
        self.spare_bytes -= grown;
        let are_floats = stage.outputs().iter().all(|view| view.dtype == DType::F32);
        if self.purpose != Purpose::Run && !is_small && (are_floats || reads_blank) {
            self.blanks.extend(node.writes());
            // Zeroed pages cost nothing until they are touched.
            let blank = stage.outputs().iter().map(|view| {
                let zeros = Bytes::from(vec![0; view.bytes() as usize]);
                Constant::new(view.dtype, view.shape.to_vec(), zeros)
            });
            return Ok(Some(blank.collect()));
        }
        let program = program(graph, node, self.target, Some(WeightStore::new(0)))?;
        let results = run_here(&program, Vec::new())?;
        Ok(Some(results.into_iter().map(Constant::from).collect()))
    }
}

/// A program of this one node.
fn program(
    graph: &Graph,
    node: &Node,
    target: Target,
    store: Option<WeightStore>,
) -> Result<Program> {
    let (mut alone, mut node) = (Graph::default(), node.clone());
    for id in node.inputs.iter_mut().chain(&mut node.outputs).flatten() {
        *id = alone.add_value(graph[*id].clone());
    }
    alone.outputs = node.writes().collect();
    alone.nodes.push(node);
    let flow = lower(
        alone,
        target,
        &mut Weights {
            store,
            ..Weights::absent()
        },
    )?;
    Ok(Program::new(flow, Vec::new(), 0))
}
