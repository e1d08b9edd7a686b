//! Computing the nodes whose inputs are all constants, with the device's own operators.
//!
//! A few bytes of a file can ask for any amount of that, so it has limits that grow with the
//! file's weights. A node beyond them is left to each request, where the memory budget has a say
//! and the work can be cancelled.

use std::collections::{HashMap, HashSet};

use coreloom_abi::{Bytes, DType, Result};
use coreloom_graph::{Constant, Graph, Node, Value, ValueId};

use super::{PACKED_BYTES, Purpose, SMALL_BYTES, lower, release};
use crate::memory::WeightStore;
use crate::ops::Weights;
use crate::plan::{Stage, Target, Task, View};
use crate::program::Program;
use crate::request::run_here;
use crate::rewrite;

/// The most that one node may read, write or use in between.
const MAX_BYTES: u64 = 1 << 30;

/// What all results may hold besides the usual growth of the weights. Spare memory decides where
/// in this range.
const EXTRA_BYTES: (u64, u64) = (16 << 20, 512 << 20);

/// The estimated time for a file without weights, and what each of their bytes adds.
const NANOSECONDS: (u64, u64) = (5_000_000_000, 32);

/// Turning bytes into floats grows a weight this much. A result that grows more needs spare memory.
const USUAL_GROWTH: u64 = 4;

pub fn constants(
    graph: &mut Graph,
    target: Target,
    purpose: Purpose,
    spare_bytes: u64,
) -> Result<()> {
    let mut readers = rewrite::readers(graph);
    let weight_bytes = graph.weight_bytes();
    let mut folder = Folder {
        target,
        purpose,
        spare_bytes,
        room_bytes: USUAL_GROWTH * weight_bytes + spare_bytes.clamp(EXTRA_BYTES.0, EXTRA_BYTES.1),
        nanoseconds_left: NANOSECONDS.0 + NANOSECONDS.1 * weight_bytes,
        held: HashMap::new(),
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
        let freed = node.reads().filter(|id| readers[id.0] == 0);
        folder.room_bytes += freed.filter_map(|id| folder.held.remove(&id)).sum::<u64>();
    }
    rewrite::prune(graph);
    Ok(())
}

struct Folder {
    target: Target,
    purpose: Purpose,
    spare_bytes: u64,
    /// What further results may take.
    room_bytes: u64,
    nanoseconds_left: u64,
    /// The bytes that each result gives back once its last reader is folded.
    held: HashMap<ValueId, u64>,
    /// The results that have their sizes and not their values, since they will only be described.
    blanks: HashSet<ValueId>,
}

impl Folder {
    /// Whether that much time was left. Copying a byte into new pages counts as a nanosecond.
    fn spend(&mut self, nanoseconds: u64) -> bool {
        let left = self.nanoseconds_left.checked_sub(nanoseconds);
        left.inspect(|&left| self.nanoseconds_left = left).is_some()
    }

    /// Whether the limits allow running `stage`, which reads so many bytes. If so, it is paid for.
    fn admit(&mut self, stage: &Stage, read: u64) -> bool {
        let (bytes, working) = (stage.output_bytes(), stage.working_bytes());
        let is_usual = bytes <= SMALL_BYTES as u64 || bytes <= USUAL_GROWTH * read;
        let grown = if is_usual { 0 } else { bytes };
        let times = stage.tasks.iter().map(Task::nanoseconds);
        let admitted = bytes <= MAX_BYTES.min(self.room_bytes)
            && working - bytes <= MAX_BYTES
            // What is made of the result, and then the packed copy of that, must fit beside it.
            && grown <= self.spare_bytes / 2
            && self.spend(times.fold(working, u64::saturating_add));
        if admitted {
            self.room_bytes -= bytes;
            self.spare_bytes -= grown;
        }
        admitted
    }

    fn evaluate(&mut self, graph: &Graph, node: &Node) -> Result<Option<Vec<Constant>>> {
        let inputs: Option<Vec<_>> = node.reads().map(|id| graph[id].constant.as_ref()).collect();
        let Some(inputs) = inputs else {
            return Ok(None);
        };
        let reads_blank = node.reads().any(|id| self.blanks.contains(&id));
        if node.is("Identity") {
            self.blanks.extend(node.writes().filter(|_| reads_blank));
            // The output shares the input's bytes, which may therefore outlive the input.
            for id in node.reads() {
                self.held.remove(&id);
            }
            return Ok(Some(inputs.into_iter().cloned().collect()));
        }
        let read = inputs.iter().map(|input| input.bytes.len() as u64).sum();
        if read > MAX_BYTES || !self.spend(read) {
            return Ok(None);
        }
        let Ok(stage) = program(graph, node, self.target, None)?.plan(&[]) else {
            return Ok(None);
        };
        let is_small = stage.output_bytes() <= SMALL_BYTES as u64;
        if is_small && reads_blank || !self.admit(&stage, read) {
            return Ok(None);
        }
        self.held
            .extend(node.writes().zip(stage.outputs().iter().map(View::bytes)));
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
        let store = WeightStore::new(0, PACKED_BYTES);
        let program = program(graph, node, self.target, Some(store))?;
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

#[cfg(test)]
mod tests {
    use coreloom_abi::Machine;
    use coreloom_graph::GraphBuilder;
    use coreloom_kernels::Isa;

    use super::*;

    /// 64 MiB of floats.
    fn range(graph: &mut GraphBuilder) -> ValueId {
        let bounds = [0.0, 16_777_216f32, 1.0].map(|bound| graph.scalar(bound));
        graph.op("Range", &bounds)
    }

    /// Describing decides as compiling does, and touches no large result.
    fn nodes_left(graph: &GraphBuilder, spare_bytes: u64) -> usize {
        let (mut graph, purpose) = (graph.build().unwrap(), Purpose::Describe(Isa::Portable));
        let target = crate::device::target(&Machine::flat(1)).unwrap();
        constants(&mut graph, target, purpose, spare_bytes).unwrap();
        graph.nodes.len()
    }

    #[test]
    fn results_are_limited_together_without_any_budget() {
        let mut graph = GraphBuilder::new(17);
        for number in 0..12 {
            let y = range(&mut graph);
            graph.output(&format!("y{number}"), y);
        }
        assert_eq!(nodes_left(&graph, u64::MAX), 4);
    }

    #[test]
    fn freed_results_give_back_their_room_and_not_their_time() {
        for (length, is_folded) in [(20, true), (100, false)] {
            let mut graph = GraphBuilder::new(17);
            let first = range(&mut graph);
            let y = (0..length).fold(first, |x, _| graph.op("Neg", &[x]));
            graph.output("y", y);
            assert_eq!(nodes_left(&graph, u64::MAX) == 0, is_folded);
        }
    }

    #[test]
    fn usual_growth_does_not_compound_past_a_budget() {
        let mut graph = GraphBuilder::new(17);
        let seed = graph.constant([8 << 10], vec![1f32; 8 << 10]);
        // The fourth makes 8 MiB, and the fifth 32.
        let y = (0..7).fold(seed, |x, _| {
            let four = graph.ints(&[4]);
            graph.op("Tile", &[x, four])
        });
        graph.output("y", y);
        assert_eq!(nodes_left(&graph, 1 << 20), 3);
    }
}
