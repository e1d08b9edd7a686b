//! Computing the nodes whose inputs are all constants, with the device's own operators.

use coreloom_abi::{Bytes, Result};
use coreloom_graph::{Constant, Graph, Node, Value};

use super::{Purpose, SMALL_BYTES, lower};
use crate::memory::WeightStore;
use crate::ops::Weights;
use crate::plan::Target;
use crate::program::Program;
use crate::request::run_here;
use crate::rewrite;

/// A result larger than this is left to each request, where the memory budget has a say.
const MAX_BYTES: u64 = 1 << 30;

pub fn constants(graph: &mut Graph, target: Target, purpose: Purpose) -> Result<()> {
    for node in std::mem::take(&mut graph.nodes) {
        match evaluate(graph, &node, target, purpose).map_err(|error| error.context(&node))? {
            Some(results) => {
                for (id, constant) in node.writes().zip(results) {
                    graph[id] = Value::from_constant(graph[id].name.clone(), constant);
                }
            }
            None => graph.nodes.push(node),
        }
    }
    rewrite::prune(graph);
    Ok(())
}

fn evaluate(
    graph: &Graph,
    node: &Node,
    target: Target,
    purpose: Purpose,
) -> Result<Option<Vec<Constant>>> {
    let inputs: Option<Vec<_>> = node.reads().map(|id| graph[id].constant.as_ref()).collect();
    let Some(inputs) = inputs else {
        return Ok(None);
    };
    if node.is("Identity") {
        return Ok(Some(inputs.into_iter().cloned().collect()));
    }
    let described = program(graph, node, target, None)?.plan(&[]);
    let Some(stage) = described
        .ok()
        .filter(|stage| stage.output_bytes() <= MAX_BYTES)
    else {
        return Ok(None);
    };
    let small = |bytes: u64| bytes <= SMALL_BYTES as u64;
    if purpose == Purpose::Describe && !small(stage.output_bytes()) {
        // Only their sizes matter, and zeroed pages cost nothing until they are touched.
        let blank = stage.outputs().iter().map(|view| {
            let zeros = Bytes::from(vec![0; view.bytes() as usize]);
            Constant::new(view.dtype, view.shape.to_vec(), zeros)
        });
        return Ok(Some(blank.collect()));
    }
    let program = program(graph, node, target, Some(WeightStore::new(0)))?;
    Ok(Some(
        run_here(&program, Vec::new())?
            .into_iter()
            .map(Constant::from)
            .collect(),
    ))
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
            spare_bytes: 0,
        },
    )?;
    Ok(Program::new(flow, Vec::new(), 0))
}
