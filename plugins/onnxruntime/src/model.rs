//! A graph in the form that ONNX Runtime takes.

use std::collections::HashMap;

use coreloom_abi::{Bytes, Error, OnnxModel, Result};
use coreloom_graph::proto::{GraphProto, ModelProto};
use coreloom_graph::{Graph, Node};
use prost::Message;

/// The newest opset that every supported version of ONNX Runtime knows.
const COMMON_OPSET: i64 = 21;

pub fn prepare(mut graph: Graph) -> Result<OnnxModel> {
    lower_opset(&mut graph);
    let mut model = graph.to_model();
    if graph.nodes.iter().any(|it| it.subgraphs().next().is_some()) {
        embed_weights_of_bodies(&mut model)?;
    }
    Ok(model)
}

/// ONNX Runtime turns down an opset that is newer than itself, even if none of the model's
/// operators changed in it.
fn lower_opset(graph: &mut Graph) {
    fn set(graph: &mut Graph, opset: i64) {
        for node in &mut graph.nodes {
            if node.domain.is_empty() {
                node.opset = node.opset.min(opset);
            }
            node.subgraphs_mut().for_each(|body| set(body, opset));
        }
    }
    let mut needed = COMMON_OPSET;
    graph.walk(&mut |_, node: &Node| {
        if node.domain.is_empty() {
            needed = needed.max(node.version().unwrap_or(0));
        }
    });
    set(graph, needed);
}

/// It takes external data from memory only for the main graph's weights.
fn embed_weights_of_bodies(model: &mut OnnxModel) -> Result<()> {
    fn embed(graph: &mut GraphProto, weights: &HashMap<&str, &Bytes>) {
        let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute);
        for body in attributes.filter_map(|attribute| attribute.g.as_deref_mut()) {
            for tensor in &mut body.initializer {
                let location = tensor
                    .external_data
                    .iter()
                    .find(|it| it.key() == "location");
                if let Some(&bytes) = location.and_then(|it| weights.get(it.value())) {
                    (tensor.raw_data, tensor.data_location) = (Some(bytes.clone()), None);
                    tensor.external_data.clear();
                }
            }
            embed(body, weights);
        }
    }
    let mut proto = ModelProto::decode(model.proto.clone()).map_err(Error::new)?;
    let weights = model.weights.iter().map(|(key, it)| (key.as_str(), it));
    let weights = weights.collect();
    (proto.graph.iter_mut()).for_each(|graph| embed(graph, &weights));
    model.proto = proto.encode_to_vec().into();
    Ok(())
}
