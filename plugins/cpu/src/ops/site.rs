//! What an operator is built from: its node, what the graph knows, and room for packed weights.

use coreloom_abi::{DType, Element, Error, Result, byte_len};
use coreloom_graph::{Constant, Graph, Node, Value, ValueId};

use crate::memory::WeightStore;
use crate::plan::{Target, Weight};

/// Where packed weights go.
pub struct Weights {
    /// `None` when operators are built only to be judged or described.
    pub store: Option<WeightStore>,
    /// What transforms that expand weights may still add.
    pub spare_bytes: u64,
    /// How many subnormal weights have been taken as zero.
    pub subnormals: usize,
}

impl Weights {
    pub fn absent() -> Self {
        Self {
            store: None,
            spare_bytes: 0,
            subnormals: 0,
        }
    }

    /// A weight whose zeroed elements `fill` writes, unless the model will never run.
    pub fn pack<T: Element>(
        &mut self,
        shape: &[usize],
        fill: impl FnOnce(&mut [T]),
    ) -> Result<Weight> {
        let bytes = byte_len(T::DTYPE, shape)?;
        let store = self.store.as_mut();
        let block = store.map(|store| store.allocate(bytes, fill)).transpose()?;
        Ok(Weight {
            dtype: T::DTYPE,
            shape: shape.to_vec(),
            block,
        })
    }

    /// The same for the factors of products, where `fill` says how many it took as zero.
    pub fn pack_factors(
        &mut self,
        shape: &[usize],
        fill: impl FnOnce(&mut [f32]) -> usize,
    ) -> Result<Weight> {
        let mut subnormals = 0;
        let weight = self.pack(shape, |packed| subnormals = fill(packed))?;
        self.subnormals += subnormals;
        Ok(weight)
    }
}

pub struct Site<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub target: Target,
    pub weights: &'a mut Weights,
    inputs: Vec<Option<ValueId>>,
}

impl<'a> Site<'a> {
    pub fn new(graph: &'a Graph, node: &'a Node, target: Target, weights: &'a mut Weights) -> Self {
        Self {
            graph,
            node,
            target,
            weights,
            inputs: node.inputs.clone(),
        }
    }

    /// What is known of an input, unless it is omitted.
    pub fn input(&self, position: usize) -> Option<&'a Value> {
        self.node.input(position).map(|id| &self.graph[id])
    }

    /// The type of a required input.
    pub fn dtype(&self, position: usize) -> Result<DType> {
        let missing = || Error::new(format!("input {position} is missing"));
        let value = self.input(position).ok_or_else(missing)?;
        let unusable = || Error::new(format!("input {position} is of {}", value.ty));
        value.dtype().ok_or_else(unusable)
    }

    /// Refuses the node unless its first `required` inputs are there, and all are of `dtype`.
    pub fn require_all(&self, required: usize, dtype: DType) -> Result<()> {
        let positions = 0..self.node.inputs.len().max(required);
        for position in positions.filter(|&p| p < required || self.input(p).is_some()) {
            let found = self.dtype(position)?;
            if found != dtype {
                return Err(Error::new(format!(
                    "input {position} is {found}, not {dtype}"
                )));
            }
        }
        Ok(())
    }

    pub fn constant(&self, position: usize) -> Option<&'a Constant> {
        self.graph.constant_input(self.node, position)
    }

    /// A constant input that the operator packs now, and so is not given when planning.
    pub fn take_constant(&mut self, position: usize) -> Option<&'a Constant> {
        let constant = self.constant(position)?;
        self.inputs[position] = None;
        Some(constant)
    }

    pub fn into_remaining_inputs(self) -> Vec<Option<ValueId>> {
        self.inputs
    }
}
