//! Writes the lowered graph. [`Val`] has arithmetic, so that a lowering reads like its formula.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops;

use coreloom_abi::{DType, Result, Tensor};
use coreloom_graph::{Attribute, Constant, Graph, Node, Value, ValueId};

/// rten reads the attributes of every version of an operator, and looks at the opset only to
/// turn down old ones.
const OPSET: i64 = 23;

/// Numbers values across all graphs, so that a body can use any value from around it.
#[derive(Default)]
pub struct Emitter {
    /// The constant, if any, of each value.
    values: RefCell<Vec<Option<Constant>>>,
    /// The nodes of the innermost graph that is being written.
    nodes: RefCell<Vec<Node>>,
    /// The name that new nodes get, for rten's error messages.
    pub label: RefCell<String>,
}

/// A value of the lowered graph.
#[derive(Clone, Copy)]
pub struct Val<'e> {
    emitter: &'e Emitter,
    id: ValueId,
}

impl Emitter {
    /// A value that is an input, or will be a node's output.
    pub fn fresh(&self) -> Val<'_> {
        self.add(None)
    }

    pub fn constant(&self, constant: impl Into<Constant>) -> Val<'_> {
        self.add(Some(constant.into()))
    }

    pub fn val<'e>(&'e self, operand: impl Operand<'e>) -> Val<'e> {
        operand.emit(self)
    }

    fn add(&self, constant: Option<Constant>) -> Val<'_> {
        let mut values = self.values.borrow_mut();
        values.push(constant);
        let id = ValueId(values.len() - 1);
        Val { emitter: self, id }
    }

    pub fn node<'e>(&'e self, op: &str, inputs: &[Val]) -> Draft<'e> {
        let node = Node {
            name: self.label.borrow().clone(),
            op: op.into(),
            opset: OPSET,
            inputs: inputs.iter().map(|input| Some(input.id)).collect(),
            ..Node::default()
        };
        Draft {
            emitter: self,
            node,
        }
    }

    /// The graph of the nodes that `write` emits, with the outputs that it returns.
    pub fn graph<'e>(
        &'e self,
        inputs: &[Val],
        write: impl FnOnce() -> Result<Vec<Val<'e>>>,
    ) -> Result<Graph> {
        let around = self.nodes.take();
        let outputs = write().map(|outputs| self.made_here(outputs));
        let mut graph = Graph::default();
        let mut nodes = self.nodes.replace(around);

        let constants = self.values.borrow();
        let mut local = HashMap::new();
        let mut localise = |id: ValueId| {
            *local.entry(id).or_insert_with(|| {
                let mut value = Value::named(format!("%{}", id.0));
                value.constant = constants[id.0].clone();
                graph.add_value(value)
            })
        };
        for node in &mut nodes {
            let ids = node.inputs.iter_mut().chain(&mut node.outputs).flatten();
            ids.for_each(|id| *id = localise(*id));
        }
        let inputs = inputs.iter().map(|input| localise(input.id)).collect();
        let outputs = outputs?.into_iter().map(localise).collect();
        Ok(Graph {
            nodes,
            inputs,
            outputs,
            ..graph
        })
    }

    /// rten needs each output of a graph to be a different value, made by one of its nodes.
    fn made_here(&self, outputs: Vec<Val>) -> Vec<ValueId> {
        let mut made: HashSet<_> = self.nodes.borrow().iter().flat_map(Node::writes).collect();
        let own = |output: Val| match made.remove(&output.id) {
            true => output.id,
            false => output.map("Identity").id,
        };
        outputs.into_iter().map(own).collect()
    }
}

/// A node that is not yet in its graph.
#[must_use]
pub struct Draft<'e> {
    emitter: &'e Emitter,
    pub node: Node,
}

impl<'e> Draft<'e> {
    pub fn input(mut self, operand: impl Operand<'e>) -> Self {
        self.node.inputs.push(Some(operand.emit(self.emitter).id));
        self
    }

    pub fn optional(mut self, inputs: &[Option<Val>]) -> Self {
        let ids = inputs.iter().map(|input| input.map(|it| it.id));
        self.node.inputs.extend(ids);
        self
    }

    pub fn attr(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.node.attributes.insert(name.into(), value.into());
        self
    }

    pub fn output(self) -> Val<'e> {
        self.outputs(1)[0]
    }

    pub fn outputs(mut self, count: usize) -> Vec<Val<'e>> {
        let outputs: Vec<_> = (0..count).map(|_| self.emitter.fresh()).collect();
        self.node.outputs = outputs.iter().map(|output| Some(output.id)).collect();
        while self.node.inputs.pop_if(|last| last.is_none()).is_some() {}
        self.emitter.nodes.borrow_mut().push(self.node);
        outputs
    }
}

/// A value, a scalar, or a list of integers.
pub trait Operand<'e> {
    fn emit(self, emitter: &'e Emitter) -> Val<'e>;
}

impl<'e> Operand<'e> for Val<'e> {
    fn emit(self, _: &'e Emitter) -> Val<'e> {
        self
    }
}

impl<'e> Operand<'e> for f32 {
    fn emit(self, emitter: &'e Emitter) -> Val<'e> {
        emitter.constant(Tensor::scalar(self))
    }
}

impl<'e> Operand<'e> for i64 {
    fn emit(self, emitter: &'e Emitter) -> Val<'e> {
        emitter.constant(Tensor::scalar(self))
    }
}

impl<'e> Operand<'e> for Vec<i64> {
    fn emit(self, emitter: &'e Emitter) -> Val<'e> {
        emitter.constant(Tensor::new([self.len()], self).expect("a list fills its length"))
    }
}

impl<'e, const N: usize> Operand<'e> for [i64; N] {
    fn emit(self, emitter: &'e Emitter) -> Val<'e> {
        self.to_vec().emit(emitter)
    }
}

impl<'e> Val<'e> {
    /// Starts a node that has this for its first input.
    pub fn node(self, op: &str) -> Draft<'e> {
        self.emitter.node(op, &[self])
    }

    pub fn map(self, op: &str) -> Self {
        self.node(op).output()
    }

    pub fn zip(self, op: &str, other: impl Operand<'e>) -> Self {
        self.node(op).input(other).output()
    }

    pub fn cast(self, to: DType) -> Self {
        self.node("Cast").attr("to", to as i64).output()
    }

    /// A correctly rounded quotient. rten multiplies by the reciprocal of a lone divisor, so that
    /// 41 / 41 would be under 1, but it really divides by a pair.
    pub fn divide(self, divisor: impl Operand<'e>) -> Self {
        let [dividend, divisor] =
            [self, self.emitter.val(divisor)].map(|it| it.zip("Unsqueeze", [-1]));
        (dividend / divisor.zip("Expand", [2])).gather(-1, 0)
    }

    /// The same, more cheaply, for a dividend of several elements.
    pub fn divide_all(self, divisor: Self) -> Self {
        self / divisor.zip("Expand", self.map("Shape"))
    }

    /// The one element, with rank 0.
    pub fn scalar(self) -> Self {
        self.zip("Reshape", [])
    }

    /// The positions at which a list is true.
    pub fn positions(self) -> Self {
        self.map("NonZero").gather(0, 0)
    }

    /// Whole numbers from 0 up to this scalar.
    pub fn range(self) -> Self {
        self.emitter
            .val(0)
            .node("Range")
            .input(self)
            .input(1)
            .output()
    }

    pub fn reverse(self, axis: i64) -> Self {
        let node = self.node("Slice").input([-1]).input([i64::MIN]);
        node.input([axis]).input([-1]).output()
    }

    /// `yes` where this is true, and `no` elsewhere.
    pub fn select(self, yes: impl Operand<'e>, no: impl Operand<'e>) -> Self {
        self.node("Where").input(yes).input(no).output()
    }

    pub fn clip(self, least: f32, most: f32) -> Self {
        self.node("Clip").input(least).input(most).output()
    }

    pub fn transpose(self, order: impl Into<Vec<i64>>) -> Self {
        self.node("Transpose").attr("perm", order.into()).output()
    }

    pub fn gather(self, axis: i64, indices: impl Operand<'e>) -> Self {
        let node = self.node("Gather").input(indices);
        node.attr("axis", axis).output()
    }

    /// The size of an axis, as a scalar.
    pub fn size(self, axis: i64) -> Self {
        self.map("Shape").gather(0, axis)
    }

    pub fn shaped_like(self, other: Self) -> Self {
        let node = self.node("Reshape").input(other.map("Shape"));
        node.attr("allowzero", 1).output()
    }

    /// Reduces over `axes`, which are kept with size 1.
    pub fn reduce(self, op: &str, axes: impl Into<Vec<i64>>) -> Self {
        self.node(op).attr("axes", axes.into()).output()
    }

    /// This and `others`, joined along an axis.
    pub fn concat(self, axis: i64, others: &[Self]) -> Self {
        let node = self.emitter.node("Concat", &[&[self], others].concat());
        node.attr("axis", axis).output()
    }

    /// `N` equal parts along an axis.
    pub fn split<const N: usize>(self, axis: i64) -> [Self; N] {
        let node = self.node("Split").attr("axis", axis);
        let parts = node.attr("num_outputs", N as i64).outputs(N);
        std::array::from_fn(|position| parts[position])
    }
}

macro_rules! arithmetic {
    ($($op:ident $method:ident),*) => {$(
        impl<'e, T: Operand<'e>> ops::$op<T> for Val<'e> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.zip(stringify!($op), other)
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);
