//! Builds models in code.

use std::path::Path;

use coreloom_abi::{DType, Element, Result, Tensor};

use crate::{Attribute, Constant, Dim, Graph, Node, Type, Value, ValueId};

/// Builds a model a node at a time.
///
/// ```
/// use coreloom_abi::DType;
/// use coreloom_graph::{GraphBuilder, dims};
///
/// let mut model = GraphBuilder::new(17);
/// let x = model.input("x", DType::F32, dims!["batch", 2]);
/// let w = model.constant([2, 3], vec![0.5f32; 6]);
/// let product = model.op("MatMul", &[x, w]);
/// let y = model.node("Softmax", &[product]).attr("axis", 1).output();
/// model.output("y", y);
/// assert_eq!(model.build()?.nodes.len(), 2);
/// # Ok::<(), coreloom_abi::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GraphBuilder {
    graph: Graph,
    opset: i64,
}

impl GraphBuilder {
    pub fn new(opset: i64) -> Self {
        let graph = Graph::default();
        Self { graph, opset }
    }

    /// A builder for the body of an `If`, `Loop` or `Scan`, to be given to [`NodeBuilder::attr`].
    /// `name` keeps its values apart from those of other graphs.
    pub fn body(&self, name: &str) -> Self {
        let mut body = Self::new(self.opset);
        body.graph.name = name.into();
        body
    }

    /// In a body, the value `id` of an enclosing graph, which must not be renamed afterwards.
    pub fn capture(&mut self, outer: &Self, id: ValueId) -> ValueId {
        self.graph.add_value(Value::named(&outer.graph[id].name))
    }

    pub fn input(&mut self, name: &str, dtype: DType, shape: Vec<Dim>) -> ValueId {
        let mut value = Value::named(name);
        (value.ty, value.shape) = (dtype.into(), Some(shape));
        let id = self.graph.add_value(value);
        self.graph.inputs.push(id);
        id
    }

    /// # Panics
    /// If the shape does not hold exactly these elements.
    pub fn constant<T: Element>(
        &mut self,
        shape: impl Into<Vec<usize>>,
        elements: Vec<T>,
    ) -> ValueId {
        self.tensor(Tensor::new(shape, elements).expect("the elements fill the shape"))
    }

    /// A constant of rank 0.
    pub fn scalar<T: Element>(&mut self, value: T) -> ValueId {
        self.tensor(Tensor::scalar(value))
    }

    /// A constant list of `int64`, as shapes and axes are.
    pub fn ints(&mut self, ints: &[i64]) -> ValueId {
        self.constant([ints.len()], ints.to_vec())
    }

    /// A constant from a `Tensor` or a [`Constant`].
    pub fn tensor(&mut self, constant: impl Into<Constant>) -> ValueId {
        let value = Value::from_constant(self.fresh_name(), constant.into());
        self.graph.add_value(value)
    }

    /// Adds a node with no attributes and gives its one output.
    pub fn op(&mut self, op: &str, inputs: &[ValueId]) -> ValueId {
        self.node(op, inputs).output()
    }

    /// Starts a node. It is added when its outputs are asked for.
    pub fn node(&mut self, op: &str, inputs: &[ValueId]) -> NodeBuilder<'_> {
        let node = Node {
            op: op.into(),
            opset: self.opset,
            inputs: inputs.iter().copied().map(Some).collect(),
            ..Node::default()
        };
        NodeBuilder { model: self, node }
    }

    /// Renames a value and makes it an output. Its type and shape will be inferred.
    pub fn output(&mut self, name: &str, id: ValueId) {
        self.graph[id].name = name.into();
        self.graph.outputs.push(id);
    }

    /// States a type that cannot be inferred, such as that of a custom operator's output.
    pub fn declare(&mut self, id: ValueId, ty: impl Into<Type>) {
        self.graph[id].ty = ty.into();
    }

    /// The graph that loading this model would give.
    pub fn build(&self) -> Result<Graph> {
        Graph::from_bytes(self.graph.to_bytes())
    }

    /// Writes an `.onnx` file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.build()?.save(path)
    }

    fn fresh_name(&self) -> String {
        format!("{}_{}", self.graph.name, self.graph.values.len())
    }
}

impl From<GraphBuilder> for Attribute {
    fn from(body: GraphBuilder) -> Self {
        body.graph.into()
    }
}

/// A node that is not yet in its graph.
#[must_use = "the node is added by `output` or `outputs`"]
pub struct NodeBuilder<'a> {
    model: &'a mut GraphBuilder,
    node: Node,
}

impl NodeBuilder<'_> {
    pub fn name(mut self, name: &str) -> Self {
        self.node.name = name.into();
        self
    }

    pub fn domain(mut self, domain: &str, opset: i64) -> Self {
        (self.node.domain, self.node.opset) = (domain.into(), opset);
        self
    }

    /// Appends an input, or with `None` skips an optional one.
    pub fn input(mut self, input: impl Into<Option<ValueId>>) -> Self {
        self.node.inputs.push(input.into());
        self
    }

    pub fn attr(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.node.attributes.insert(name.into(), value.into());
        self
    }

    pub fn output(self) -> ValueId {
        let [output] = self.outputs();
        output
    }

    pub fn outputs<const N: usize>(self) -> [ValueId; N] {
        let Self { model, mut node } = self;
        let outputs = [(); N].map(|()| model.graph.add_value(Value::named(model.fresh_name())));
        node.outputs = outputs.map(Some).into();
        // A constant that only a body reads would otherwise be left out of the file.
        let mut captures = Vec::new();
        for body in node.subgraphs() {
            body.walk(&mut |graph, reader| {
                let outer = |id: ValueId| model.graph.find(&graph[id].name);
                captures.extend(reader.reads().filter_map(outer));
            });
        }
        node.captures = captures;
        model.graph.nodes.push(node);
        outputs
    }
}
