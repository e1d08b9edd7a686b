//! Rewrites a graph into one that rten computes correctly, or says which nodes it would not.
//!
//! Asking and compiling take the same path, so a node that is accepted always compiles.
//!
//! - `types` deals with the element types that rten lacks.
//! - `repairs` and `windows` deal with operators that rten reads otherwise than ONNX means.
//! - The others spell out operators that rten lacks, in terms of those that it has.

mod control;
mod detection;
mod emit;
mod formulas;
mod fused;
mod quantized;
mod recurrent;
mod repairs;
mod sampling;
mod site;
mod spectrum;
mod types;
mod windows;

use std::cell::RefCell;

use coreloom_abi::{Error, OnnxModel, Refusal, Result};
use coreloom_graph::{Graph, Node, ValueId};
use rten::{Model, ModelOptions};

use emit::{Emitter, Val};
use site::Site;
pub use types::{OVERFLOW, bounds};

/// The nodes of `graph` that cannot be lowered.
pub fn refusals(graph: &Graph) -> Vec<Refusal> {
    let lowering = Lowering::default();
    let mut scope = Scope::new(&lowering, graph);
    let refusal = |(position, node)| {
        let error = scope.lower(node).err()?;
        Some(Refusal::new(position, error.message))
    };
    graph.nodes.iter().enumerate().filter_map(refusal).collect()
}

/// The graph for rten, with the same inputs and outputs in the same order.
pub fn graph(graph: &Graph) -> Result<Graph> {
    let lowering = Lowering::default();
    let emitter = &lowering.emitter;
    let inputs: Vec<_> = graph.inputs.iter().map(|_| emitter.fresh()).collect();
    emitter.graph(&inputs, || {
        Scope::new(&lowering, graph).inline(&inputs, &[])
    })
}

/// Has rten load a lowered graph.
pub fn load(model: OnnxModel) -> Result<Model> {
    let mut options = ModelOptions::with_all_ops();
    options.enable_optimization(false);
    for (key, bytes) in model.weights {
        options.external_data(&key, bytes.to_vec());
    }
    options.load(model.proto.into()).map_err(Error::new)
}

#[derive(Default)]
struct Lowering {
    emitter: Emitter,
    /// The forms of node that rten has been seen to accept. A model has few.
    accepted: RefCell<Vec<Node>>,
}

/// One graph of the model, and what its values have become.
struct Scope<'e> {
    lowering: &'e Lowering,
    graph: &'e Graph,
    bounds: Vec<bool>,
    values: Vec<Option<Val<'e>>>,
}

impl<'e> Scope<'e> {
    fn new(lowering: &'e Lowering, graph: &'e Graph) -> Self {
        Self {
            lowering,
            graph,
            bounds: bounds(graph),
            values: vec![None; graph.values.len()],
        }
    }

    /// Emits the whole graph where the emitter stands, and gives its outputs.
    fn inline(mut self, inputs: &[Val<'e>], captures: &[Val<'e>]) -> Result<Vec<Val<'e>>> {
        let graph = self.graph;
        let given = graph.inputs.iter().zip(inputs);
        for (id, &value) in given.chain(graph.captures.iter().zip(captures)) {
            self.values[id.0] = Some(value);
        }
        for node in &graph.nodes {
            let context = |error: Error| error.context(format!("the {node}"));
            self.lower(node).map_err(context)?;
        }
        graph.outputs.iter().map(|&id| self.value(id)).collect()
    }

    fn value(&mut self, id: ValueId) -> Result<Val<'e>> {
        let (emitter, value) = (&self.lowering.emitter, &self.graph[id]);
        types::check(value.ty)?;
        if let Some(known) = self.values[id.0] {
            return Ok(known);
        }
        let made = match &value.constant {
            Some(constant) => {
                if !self.bounds[id.0] {
                    types::check_range(constant)?;
                }
                emitter.constant(constant.clone())
            }
            // Only when asking: it is the model's input, or comes from a refused node.
            None => emitter.fresh(),
        };
        Ok(*self.values[id.0].insert(made))
    }

    fn lower(&mut self, node: &'e Node) -> Result<()> {
        let inputs = (node.inputs.iter()).map(|id| id.map(|id| self.value(id)).transpose());
        let inputs = inputs.collect::<Result<_>>()?;
        let captures = node.captures.iter().map(|&id| self.value(id));
        let captures = captures.collect::<Result<_>>()?;
        (node.writes()).try_for_each(|id| types::check(self.graph[id].ty))?;
        let mut site = Site {
            lowering: self.lowering,
            graph: self.graph,
            original: node,
            node: node.clone(),
            inputs,
            captures,
        };
        while site.node.outputs.pop_if(|last| last.is_none()).is_some() {}
        let label = &self.lowering.emitter.label;
        let around = label.replace(format!("{} node `{}`", node.op, node.name));
        let outputs = types::lower(&mut site);
        label.replace(around);
        let outputs = outputs?;
        if outputs.len() < site.node.outputs.len() {
            return refuse(format!("output {} is not supported", outputs.len()));
        }
        for (id, value) in node.outputs.iter().zip(outputs) {
            id.inspect(|id| self.values[id.0] = Some(value));
        }
        Ok(())
    }
}

/// Lowers a node whose inputs already have types that rten can use for it.
fn operator<'e>(site: &mut Site<'e>) -> Result<Vec<Val<'e>>> {
    let op = site.node.qualified_op();
    if let Some((formula, known)) = formulas::find(&op) {
        for name in site.node.attributes.keys() {
            let is_known = known.split(' ').any(|it| it == name);
            refuse_if(!is_known, &format!("the attribute `{name}`"))?;
        }
        return Ok(vec![formula(site)?]);
    }
    if let Some(formula) = quantized::find(&op) {
        return Ok(vec![formula(site)?]);
    }
    match op.as_str() {
        "DynamicQuantizeLinear" => Ok(quantized::quantise_dynamically(site.input(0)?)),
        "com.microsoft.EmbedLayerNormalization" => fused::embed(site),
        "STFT" => spectrum::stft(site),
        "If" => control::branch(site),
        "Loop" => control::repeat(site),
        "Scan" => control::scan(site),
        "RNN" | "GRU" | "LSTM" => recurrent::lower(site),
        "Conv" | "ConvInteger" | "ConvTranspose" | "MaxPool" | "AveragePool" => {
            windows::lower(site)
        }
        "Resize" | "Upsample" => windows::resize(site),
        _ => repairs::lower(site),
    }
}

fn refuse<T>(reason: impl std::fmt::Display) -> Result<T> {
    Err(Error::new(reason))
}

/// Refuses with "`what` is not supported", if `found`.
fn refuse_if(found: bool, what: &str) -> Result<()> {
    match found {
        true => refuse(format!("{what} is not supported")),
        false => Ok(()),
    }
}
