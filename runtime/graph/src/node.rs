//! One operator in a graph, with its attributes.

use std::collections::BTreeMap;
use std::fmt;

use coreloom_abi::{Error, Result, Tensor};

use crate::proto::AttributeProto;
use crate::{Constant, Graph, ValueId};

/// An operator applied to values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    /// Unique in its graph. A node that the file leaves unnamed is called `Op_position`.
    pub name: String,
    pub op: String,
    /// Empty for the standard domain, however the file spells it.
    pub domain: String,
    /// The model's opset for `domain`.
    pub opset: i64,
    /// `None` is an omitted optional input. The list does not end in one.
    pub inputs: Vec<Option<ValueId>>,
    /// `None` is an output that nobody wants.
    pub outputs: Vec<Option<ValueId>>,
    pub attributes: BTreeMap<String, Attribute>,
    /// The values of this node's graph that its subgraphs read, at any depth.
    pub captures: Vec<ValueId>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    String(String),
    Strings(Vec<String>),
    Tensor(Constant),
    Graph(Box<Graph>),
    /// A kind that only rare operators have, kept as it was read.
    Other(Box<AttributeProto>),
}

impl Node {
    /// Whether this is the standard operator `op`.
    pub fn is(&self, op: &str) -> bool {
        self.op == op && self.domain.is_empty()
    }

    pub fn input(&self, position: usize) -> Option<ValueId> {
        self.inputs.get(position).copied().flatten()
    }

    pub fn output(&self, position: usize) -> Option<ValueId> {
        self.outputs.get(position).copied().flatten()
    }

    /// Every value that must exist before the node runs: its inputs and its captures.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().flatten().chain(&self.captures).copied()
    }

    pub fn writes(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().flatten().copied()
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.values().filter_map(|value| match value {
            Attribute::Graph(graph) => Some(&**graph),
            _ => None,
        })
    }

    pub fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        self.attributes
            .values_mut()
            .filter_map(|value| match value {
                Attribute::Graph(graph) => Some(&mut **graph),
                _ => None,
            })
    }

    /// An attribute. Like its siblings, gives `None` if absent and an error if of another type.
    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        self.get(name, "an integer", |value| match value {
            Attribute::Int(int) => Some(*int),
            _ => None,
        })
    }

    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    /// An integer attribute that means yes or no.
    pub fn flag_or(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |int| int != 0))
    }

    pub fn ints(&self, name: &str) -> Result<Option<&[i64]>> {
        self.get(name, "a list of integers", |value| match value {
            Attribute::Ints(ints) => Some(&ints[..]),
            _ => None,
        })
    }

    pub fn float(&self, name: &str) -> Result<Option<f32>> {
        self.get(name, "a float", |value| match value {
            Attribute::Float(float) => Some(*float),
            _ => None,
        })
    }

    pub fn float_or(&self, name: &str, default: f32) -> Result<f32> {
        Ok(self.float(name)?.unwrap_or(default))
    }

    pub fn floats(&self, name: &str) -> Result<Option<&[f32]>> {
        self.get(name, "a list of floats", |value| match value {
            Attribute::Floats(floats) => Some(&floats[..]),
            _ => None,
        })
    }

    pub fn string(&self, name: &str) -> Result<Option<&str>> {
        self.get(name, "a string", |value| match value {
            Attribute::String(string) => Some(&string[..]),
            _ => None,
        })
    }

    pub fn string_or<'a>(&'a self, name: &str, default: &'a str) -> Result<&'a str> {
        Ok(self.string(name)?.unwrap_or(default))
    }

    pub fn strings(&self, name: &str) -> Result<Option<&[String]>> {
        self.get(name, "a list of strings", |value| match value {
            Attribute::Strings(strings) => Some(&strings[..]),
            _ => None,
        })
    }

    pub fn tensor(&self, name: &str) -> Result<Option<&Constant>> {
        self.get(name, "a tensor", |value| match value {
            Attribute::Tensor(tensor) => Some(tensor),
            _ => None,
        })
    }

    pub fn graph(&self, name: &str) -> Result<Option<&Graph>> {
        self.get(name, "a graph", |value| match value {
            Attribute::Graph(graph) => Some(&**graph),
            _ => None,
        })
    }

    fn get<'a, T>(
        &'a self,
        name: &str,
        kind: &str,
        pick: impl FnOnce(&'a Attribute) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = || Error::new(format!("the attribute `{name}` is not {kind}"));
        let value = self.attributes.get(name);
        value.map(|value| pick(value).ok_or_else(wrong)).transpose()
    }

    /// The operator, with its domain unless that is the standard one: `com.microsoft.Gelu`.
    pub fn qualified_op(&self) -> String {
        match self.domain.as_str() {
            "" => self.op.clone(),
            domain => format!("{domain}.{}", self.op),
        }
    }
}

/// Prints the operator and the name, for messages.
impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} node {:?}", self.qualified_op(), self.name)
    }
}

macro_rules! attribute_from {
    ($($from:ty => $variant:ident),* $(,)?) => {$(
        impl From<$from> for Attribute {
            fn from(value: $from) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

attribute_from!(
    i64 => Int, Vec<i64> => Ints, &[i64] => Ints, f32 => Float, Vec<f32> => Floats,
    &str => String, Vec<String> => Strings, Constant => Tensor, Tensor<'_> => Tensor, Graph => Graph,
);

impl<const N: usize> From<[i64; N]> for Attribute {
    fn from(ints: [i64; N]) -> Self {
        Self::Ints(ints.into())
    }
}

impl<const N: usize> From<[f32; N]> for Attribute {
    fn from(floats: [f32; N]) -> Self {
        Self::Floats(floats.into())
    }
}
