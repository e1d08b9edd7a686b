//! Turns a graph back into ONNX.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use coreloom_abi::{Bytes, Error, OnnxModel, Result};
use prost::Message;

use crate::proto::attribute_proto::AttributeType;
use crate::proto::tensor_proto::DataLocation;
use crate::proto::tensor_shape_proto::{Dimension, dimension};
use crate::proto::{self, type_proto};
use crate::{Attribute, Constant, Dim, Graph, Node, Type, Value, ValueId};

/// Smaller constants stay inside the proto, where engines look for shapes and axes.
const LARGE_BYTES: usize = 1024;

/// Nothing that is written needs a later one, and engines refuse versions that they do not know.
const IR_VERSION: i64 = 8;

/// The opset of a graph that has no standard operator.
const PLAIN_OPSET: i64 = 17;

impl Graph {
    /// The graph as devices get it, with the same nodes in the same order. No weight is copied.
    ///
    /// When the last handle to a mapped weight is dropped, its pages leave the process.
    pub fn to_model(&self) -> OnnxModel {
        let mut writer = Writer {
            weights: Some(Vec::new()),
            ..Writer::default()
        };
        let proto = writer.model(self).encode_to_vec();
        OnnxModel::new(proto.into(), writer.weights.unwrap_or_default())
    }

    /// The contents of an `.onnx` file with every weight inside it.
    pub fn to_bytes(&self) -> Vec<u8> {
        Writer::default().model(self).encode_to_vec()
    }

    /// Writes [`to_bytes`](Self::to_bytes) to a file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        fs::write(path, self.to_bytes()).map_err(|error| Error::new(error).context(path.display()))
    }
}

#[derive(Default)]
struct Writer {
    /// Where large constants go, if not into the proto.
    weights: Option<Vec<(String, Bytes)>>,
    /// Their keys by address and length, so that bytes which several bodies use go there once.
    keys: HashMap<(*const u8, usize), String>,
}

impl Writer {
    fn model(&mut self, graph: &Graph) -> proto::ModelProto {
        let mut opsets = BTreeMap::from([("", PLAIN_OPSET)]);
        graph.walk(&mut |_, node| {
            opsets.insert(&node.domain, node.opset);
        });
        let import = |(domain, version): (&str, i64)| proto::OperatorSetIdProto {
            domain: Some(domain.into()),
            version: Some(version),
        };
        proto::ModelProto {
            ir_version: Some(IR_VERSION),
            producer_name: Some("coreloom".into()),
            opset_import: opsets.into_iter().map(import).collect(),
            graph: Some(self.graph(graph)),
            ..Default::default()
        }
    }

    fn graph(&mut self, graph: &Graph) -> proto::GraphProto {
        let mut needed = vec![false; graph.values.len()];
        let reads = graph.nodes.iter().flat_map(Node::reads);
        (reads.chain(graph.outputs.iter().copied())).for_each(|id| needed[id.0] = true);
        graph.captures.iter().for_each(|id| needed[id.0] = false);
        let initializer = (graph.values.iter().zip(needed))
            .filter(|&(_, needed)| needed)
            .filter_map(|(value, _)| Some(self.initializer(&value.name, value.constant.as_ref()?)))
            .collect();

        let mut is_output = vec![false; graph.values.len()];
        graph.outputs.iter().for_each(|id| is_output[id.0] = true);
        let inner = (graph.nodes.iter().flat_map(Node::writes))
            .filter(|&id| !is_output[id.0] && graph[id].ty != Type::Unknown);
        let info = |id: ValueId| value_info(&graph[id]);
        let name = Some(graph.name.as_str()).filter(|name| !name.is_empty());
        proto::GraphProto {
            name: Some(name.unwrap_or("graph").into()),
            node: graph.nodes.iter().map(|n| self.node(graph, n)).collect(),
            initializer,
            input: graph.inputs.iter().copied().map(info).collect(),
            output: graph.outputs.iter().copied().map(info).collect(),
            value_info: inner.map(info).collect(),
            ..Default::default()
        }
    }

    fn node(&mut self, graph: &Graph, node: &Node) -> proto::NodeProto {
        let name = |id: &Option<ValueId>| id.map_or_else(String::new, |id| graph[id].name.clone());
        proto::NodeProto {
            name: Some(node.name.clone()),
            op_type: Some(node.op.clone()),
            domain: Some(node.domain.clone()),
            input: node.inputs.iter().map(name).collect(),
            output: node.outputs.iter().map(name).collect(),
            attribute: (node.attributes.iter())
                .map(|(name, value)| self.attribute(name, value))
                .collect(),
            ..Default::default()
        }
    }

    fn attribute(&mut self, name: &str, value: &Attribute) -> proto::AttributeProto {
        let mut out = proto::AttributeProto::default();
        let text = |text: &String| Bytes::from(text.clone());
        let kind;
        match value {
            Attribute::Int(int) => (kind, out.i) = (AttributeType::Int, Some(*int)),
            Attribute::Ints(ints) => (kind, out.ints) = (AttributeType::Ints, ints.clone()),
            Attribute::Float(float) => (kind, out.f) = (AttributeType::Float, Some(*float)),
            Attribute::Floats(all) => (kind, out.floats) = (AttributeType::Floats, all.clone()),
            Attribute::String(one) => (kind, out.s) = (AttributeType::String, Some(text(one))),
            Attribute::Strings(all) => {
                (kind, out.strings) = (AttributeType::Strings, all.iter().map(text).collect());
            }
            Attribute::Tensor(constant) => {
                (kind, out.t) = (AttributeType::Tensor, Some(tensor("", constant).into()));
            }
            Attribute::Graph(body) => {
                (kind, out.g) = (AttributeType::Graph, Some(self.graph(body).into()));
            }
            Attribute::Other(proto) => (kind, out) = (proto.r#type(), (**proto).clone()),
        }
        out.name = Some(name.into());
        out.set_type(kind);
        out
    }

    fn initializer(&mut self, name: &str, constant: &Constant) -> proto::TensorProto {
        let mut out = tensor(name, constant);
        if let Some(weights) = &mut self.weights
            && out
                .raw_data
                .take_if(|raw| raw.len() >= LARGE_BYTES)
                .is_some()
        {
            let place = (constant.bytes.as_ptr(), constant.bytes.len());
            let key = self.keys.entry(place).or_insert_with(|| {
                let kind = if constant.is_external {
                    OnnxModel::EXTERNAL
                } else {
                    "weight-"
                };
                // Some engines accept only the usual extensions.
                let key = format!("{kind}{}.data", weights.len());
                weights.push((key.clone(), constant.lend()));
                key
            });
            let entry = |key: &str, value: String| proto::StringStringEntryProto {
                key: Some(key.into()),
                value: Some(value),
            };
            out.set_data_location(DataLocation::External);
            out.external_data = vec![
                entry("location", key.clone()),
                entry("offset", "0".into()),
                entry("length", constant.bytes.len().to_string()),
            ];
        }
        out
    }
}

fn tensor(name: &str, constant: &Constant) -> proto::TensorProto {
    let mut out = proto::TensorProto {
        name: Some(name.into()),
        data_type: Some(constant.ty.element_code()),
        dims: constant.shape.iter().map(|&dim| dim as i64).collect(),
        ..Default::default()
    };
    match constant.ty {
        Type::STRING => out.string_data = constant.strings(),
        _ => out.raw_data = Some(constant.bytes.clone()),
    }
    out
}

fn value_info(value: &Value) -> proto::ValueInfoProto {
    proto::ValueInfoProto {
        name: Some(value.name.clone()),
        r#type: type_of(value.ty, value.shape.as_deref()),
        ..Default::default()
    }
}

fn type_of(ty: Type, shape: Option<&[Dim]>) -> Option<proto::TypeProto> {
    use type_proto::{Optional, Sequence, Tensor, Value};
    let inner = |ty| type_of(ty, None).map(Box::new);
    let value = match ty {
        Type::Unknown | Type::Other => return None,
        Type::Tensor(_) | Type::OtherTensor(_) => Value::TensorType(Tensor {
            elem_type: Some(ty.element_code()),
            shape: shape.map(|dims| proto::TensorShapeProto {
                dim: dims.iter().map(dimension).collect(),
            }),
        }),
        Type::Sequence(code) => Value::SequenceType(Box::new(Sequence {
            elem_type: inner(Type::from_onnx(code)),
        })),
        Type::Optional(code) => Value::OptionalType(Box::new(Optional {
            elem_type: inner(Type::from_onnx(code)),
        })),
        Type::OptionalSequence(code) => Value::OptionalType(Box::new(Optional {
            elem_type: inner(Type::Sequence(code)),
        })),
    };
    Some(proto::TypeProto {
        value: Some(value),
        denotation: None,
    })
}

fn dimension(dim: &Dim) -> Dimension {
    Dimension {
        value: match dim {
            Dim::Fixed(size) => Some(dimension::Value::DimValue(*size as i64)),
            Dim::Named(name) => Some(dimension::Value::DimParam(name.to_string())),
            Dim::Unknown => None,
        },
        denotation: None,
    }
}
