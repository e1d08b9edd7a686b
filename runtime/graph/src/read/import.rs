//! Builds a [`Graph`] from decoded ONNX: resolves names, and reads attributes and types.

use std::collections::HashMap;
use std::mem::take;

use coreloom_abi::{Bytes, Error, Result, Tensor, options};

use super::external::Weights;
use super::order::{name_nodes, sort_nodes};
use super::tensor;
use crate::limits::{Allowance, CAPTURED, EXPANDED, MAX_RANK};
use crate::proto::attribute_proto::AttributeType;
use crate::proto::tensor_shape_proto::dimension;
use crate::proto::{self, type_proto};
use crate::{Attribute, Constant, Dim, Graph, Node, Type, Value, ValueId};

pub(super) fn model(
    model: proto::ModelProto,
    weights: Weights,
    overridable: &[String],
) -> Result<Graph> {
    let no_graph = || Error::new("not an ONNX model: it holds no graph");
    let opsets = (model.opset_import.iter())
        .map(|import| (domain(import.domain()).into(), import.version()))
        .collect();
    let mut importer = Importer {
        opsets,
        weights,
        captured: CAPTURED,
        expanded: EXPANDED,
    };
    let mut graph = importer.graph(model.graph.ok_or_else(no_graph)?)?;
    if let Some(&missing) = graph.captures.first() {
        let name = &graph[missing].name;
        return Err(Error::new(format!(
            "the value {name:?} is used, but is not an input, a weight or a node's output"
        )));
    }
    for name in overridable {
        let context = |error: Error| error.context(format!("{name:?} cannot be overridable"));
        make_overridable(&mut graph, name).map_err(context)?;
    }
    graph.share_captures();
    Ok(graph)
}

fn make_overridable(graph: &mut Graph, name: &str) -> Result<()> {
    let Some(id) = graph.find(name) else {
        let weights = graph.values.iter().filter(|it| it.constant.is_some());
        let nearest = options::nearest(name, weights.map(|it| it.name.as_str()));
        let hint = nearest.map_or(String::new(), |it| format!("; did you mean {it:?}?"));
        return Err(Error::new(format!("the model has no such weight{hint}")));
    };
    let weight = graph[id].constant.take();
    let weight = weight.ok_or_else(|| Error::new("it is no weight, or is listed twice"))?;
    graph.defaults.push(weight.to_tensor()?);
    graph.inputs.push(id);
    Ok(())
}

/// The standard domain has two spellings.
pub(super) fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

struct Importer {
    opsets: HashMap<String, i64>,
    weights: Weights,
    captured: Allowance,
    expanded: Allowance,
}

/// A graph under construction, and the names in it.
#[derive(Default)]
struct Scope {
    graph: Graph,
    ids: HashMap<String, ValueId>,
}

impl Scope {
    fn define(&mut self, value: Value) -> Result<ValueId> {
        let name = value.name.clone();
        let id = self.graph.add_value(value);
        match self.ids.insert(name, id) {
            None => Ok(id),
            Some(_) => Err(Error::new(format!(
                "the value {:?} is defined twice",
                self.graph[id].name
            ))),
        }
    }

    /// The value of this name. One that the graph does not define is captured from outside.
    fn resolve(&mut self, name: &str) -> ValueId {
        if let Some(&id) = self.ids.get(name) {
            return id;
        }
        let id = self.graph.add_value(Value::named(name));
        self.graph.captures.push(id);
        self.ids.insert(name.into(), id);
        id
    }

    /// Gives the node and each of its bodies one and the same list of captures.
    fn bind_captures(&mut self, node: &mut Node, captured: &mut Allowance) -> Result<()> {
        const VALUE_BYTES: usize = size_of::<Value>() + MAX_RANK * size_of::<Dim>();
        let mut names: Vec<String> = (node.subgraphs())
            .flat_map(|body| body.captures.iter().map(|&id| body[id].name.clone()))
            .collect();
        names.sort();
        names.dedup();
        let each: usize = names.iter().map(|name| name.len() + VALUE_BYTES).sum();
        captured.spend(each.saturating_mul(node.subgraphs().count()))?;
        node.captures = names.iter().map(|name| self.resolve(name)).collect();
        for body in node.subgraphs_mut() {
            let own: HashMap<String, ValueId> = (body.captures.iter())
                .map(|&id| (body[id].name.clone(), id))
                .collect();
            let stand_in = |name| {
                (own.get(name).copied()).unwrap_or_else(|| body.add_value(Value::named(name)))
            };
            body.captures = names.iter().map(stand_in).collect();
        }
        Ok(())
    }
}

impl Importer {
    fn graph(&mut self, mut proto: proto::GraphProto) -> Result<Graph> {
        let mut scope = Scope::default();
        scope.graph.name = proto.name().into();
        self.initializers(&mut proto, &mut scope)?;
        let initializers = scope.graph.values.len();
        for input in &proto.input {
            if (scope.ids.get(input.name())).is_none_or(|id| id.0 >= initializers) {
                let id = scope.define(Value::named(input.name()))?;
                declare(&mut scope.graph[id], input)?;
                scope.graph.inputs.push(id);
            }
        }

        // Outputs are defined first, because a file's nodes need not be in order.
        let first_output = scope.graph.values.len();
        let mut nodes = Vec::new();
        for node in take(&mut proto.node) {
            if node.op_type() == "Constant" && domain(node.domain()).is_empty() {
                scope.define(self.constant_node(&node)?)?;
                continue;
            }
            let define =
                |name: &String| (!name.is_empty()).then(|| scope.define(Value::named(name)));
            let outputs = node.output.iter().map(define).map(Option::transpose);
            let outputs = outputs.collect::<Result<_>>()?;
            nodes.push((node, outputs));
        }
        for info in proto.value_info.iter().chain(&proto.output) {
            if let Some(&id) = scope.ids.get(info.name()).filter(|id| id.0 >= first_output)
                && scope.graph[id].constant.is_none()
            {
                declare(&mut scope.graph[id], info)?;
            }
        }
        for (node, outputs) in nodes {
            let node = self.node(node, outputs, &mut scope)?;
            scope.graph.nodes.push(node);
        }
        let outputs = proto.output.iter().map(|out| scope.resolve(out.name()));
        scope.graph.outputs = outputs.collect();

        let mut graph = scope.graph;
        name_nodes(&mut graph.nodes);
        sort_nodes(&mut graph)?;
        Ok(graph)
    }

    fn initializers(&mut self, proto: &mut proto::GraphProto, scope: &mut Scope) -> Result<()> {
        let mut define = |name: &str, constant: Result<Constant>| {
            let constant = constant.map_err(|error| error.context(format!("tensor {name:?}")))?;
            scope.define(Value::from_constant(name, constant))
        };
        for dense in take(&mut proto.initializer) {
            define(dense.name(), tensor::dense(&dense, &mut self.weights))?;
        }
        for sparse in &proto.sparse_initializer {
            let name = sparse.values.as_ref().map_or("", |values| values.name());
            define(
                name,
                tensor::sparse(sparse, &mut self.weights, &mut self.expanded),
            )?;
        }
        Ok(())
    }

    fn constant_node(&mut self, node: &proto::NodeProto) -> Result<Value> {
        let ([name], [attribute]) = (&node.output[..], &node.attribute[..]) else {
            return Err(Error::new(format!(
                "the Constant node {:?} must have one output and one attribute",
                node.name()
            )));
        };
        let strings = |shape, strings: Vec<String>| {
            let strings: Vec<Bytes> = strings.into_iter().map(Bytes::from).collect();
            Constant::from_strings(shape, &strings)
        };
        let context = |error: Error| error.context(format!("constant {name:?}"));
        let constant = match self.attribute(attribute.clone()).map_err(context)? {
            Attribute::Tensor(constant) => constant,
            Attribute::Int(int) => Tensor::scalar(int).into(),
            Attribute::Float(float) => Tensor::scalar(float).into(),
            Attribute::Ints(ints) => Tensor::new([ints.len()], ints)?.into(),
            Attribute::Floats(floats) => Tensor::new([floats.len()], floats)?.into(),
            Attribute::String(string) => strings(vec![], vec![string]),
            Attribute::Strings(all) => strings(vec![all.len()], all),
            _ => return Err(context(Error::new("its value is not a tensor"))),
        };
        Ok(Value::from_constant(name, constant))
    }

    fn node(
        &mut self,
        mut proto: proto::NodeProto,
        outputs: Vec<Option<ValueId>>,
        scope: &mut Scope,
    ) -> Result<Node> {
        let mut node = Node {
            name: proto.name().into(),
            op: proto.op_type().into(),
            domain: domain(proto.domain()).into(),
            outputs,
            ..Node::default()
        };
        node.opset = *self.opsets.get(&node.domain).ok_or_else(|| {
            Error::new(format!(
                "the file gives no opset for the {node}; it may be truncated"
            ))
        })?;
        let resolve = |name: &String| (!name.is_empty()).then(|| scope.resolve(name));
        node.inputs = proto.input.iter().map(resolve).collect();
        while node.inputs.pop_if(|last| last.is_none()).is_some() {}
        for attribute in take(&mut proto.attribute) {
            let name = attribute.name().to_owned();
            let context = |error: Error| error.context(format!("`{name}` of the {node}"));
            let value = self.attribute(attribute).map_err(context)?;
            // Devices get attributes by value, and any number of them can name the same data.
            if let Attribute::Tensor(constant) = &value
                && constant.is_external
            {
                self.expanded.spend(constant.bytes.len())?;
            }
            node.attributes.insert(name, value);
        }
        scope.bind_captures(&mut node, &mut self.captured)?;
        Ok(node)
    }

    fn attribute(&mut self, proto: proto::AttributeProto) -> Result<Attribute> {
        let text = |bytes: &[u8]| String::from_utf8(bytes.into()).map_err(Error::new);
        let empty = || Error::new("it has no value");
        Ok(match proto.r#type() {
            AttributeType::Int => Attribute::Int(proto.i()),
            AttributeType::Ints => Attribute::Ints(proto.ints),
            AttributeType::Float => Attribute::Float(proto.f()),
            AttributeType::Floats => Attribute::Floats(proto.floats),
            AttributeType::String => Attribute::String(text(proto.s())?),
            AttributeType::Strings => {
                let strings = proto.strings.iter().map(|bytes| text(bytes));
                Attribute::Strings(strings.collect::<Result<_>>()?)
            }
            AttributeType::Tensor => {
                tensor::dense(&*proto.t.ok_or_else(empty)?, &mut self.weights)?.into()
            }
            AttributeType::SparseTensor => {
                let sparse = proto.sparse_tensor.ok_or_else(empty)?;
                tensor::sparse(&sparse, &mut self.weights, &mut self.expanded)?.into()
            }
            AttributeType::Graph => self.graph(*proto.g.ok_or_else(empty)?)?.into(),
            AttributeType::TypeProto | AttributeType::TypeProtos => {
                let types = proto::AttributeProto {
                    name: proto.name,
                    r#type: proto.r#type,
                    tp: proto.tp,
                    type_protos: proto.type_protos,
                    ..Default::default()
                };
                Attribute::Other(types.into())
            }
            // These could name values or files that nothing here would have checked.
            kind @ (AttributeType::Undefined
            | AttributeType::Tensors
            | AttributeType::Graphs
            | AttributeType::SparseTensors) => {
                let kind = kind.as_str_name();
                return Err(Error::new(format!("its type, {kind}, is not supported")));
            }
        })
    }
}

/// Copies into `value` what the file states of it.
fn declare(value: &mut Value, info: &proto::ValueInfoProto) -> Result<()> {
    let Some(stated) = &info.r#type else {
        return Ok(());
    };
    value.ty = value_type(stated);
    if let Some(type_proto::Value::TensorType(tensor)) = &stated.value
        && let Some(shape) = &tensor.shape
    {
        if shape.dim.len() > MAX_RANK {
            return Err(Error::new(format!(
                "the value {:?} has {} dimensions; the limit is {MAX_RANK}",
                value.name,
                shape.dim.len()
            )));
        }
        let dims = shape.dim.iter().map(|dim| match &dim.value {
            Some(dimension::Value::DimValue(n)) => {
                usize::try_from(*n).map_or(Dim::Unknown, Dim::Fixed)
            }
            Some(dimension::Value::DimParam(name)) => name.as_str().into(),
            None => Dim::Unknown,
        });
        value.shape = Some(dims.collect());
    }
    Ok(())
}

pub(crate) fn value_type(proto: &proto::TypeProto) -> Type {
    use type_proto::Value::{OptionalType, SequenceType, TensorType};
    let inner = |ty: &Option<Box<_>>| ty.as_deref().map_or(Type::Unknown, value_type);
    match &proto.value {
        None => Type::Unknown,
        Some(TensorType(tensor)) => Type::from_onnx(tensor.elem_type()),
        Some(SequenceType(sequence)) => inner(&sequence.elem_type).in_sequence(),
        Some(OptionalType(optional)) => inner(&optional.elem_type).in_optional(),
        Some(_) => Type::Other,
    }
}
