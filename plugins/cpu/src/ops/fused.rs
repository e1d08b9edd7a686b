//! What a product or convolution may do besides: the inputs and attribute that rewrites give it.

use coreloom_abi::{Error, Result};
use coreloom_graph::{Attribute, Node};
use coreloom_kernels::{Binary, Unary};

use super::elementwise::{binary, unary};
use crate::plan::{Planner, View};
use crate::rewrite::DOMAIN;

/// The positions of a fused node's inputs. The first is the data.
pub const WEIGHTS: usize = 1;
pub const BIAS: usize = 2;
pub const RESIDUAL: usize = 3;
/// A constant factor for each column or output channel of the weights.
pub const SCALE: usize = 4;
pub const ZERO_POINT: usize = 5;

/// The attribute that holds the activation.
pub const ACTIVATION: &str = "activation";

/// A depthwise convolution may include the 1x1 convolution before it. That one's inputs are this
/// many positions further on, and its activation has an attribute of its own.
pub const EXPANSION: usize = ZERO_POINT;
pub const EXPANSION_ACTIVATION: &str = "expansion_activation";

/// The activations that can be fused, given their parameters. The attribute holds a position in
/// this list and those two parameters.
fn activations(a: f32, b: f32) -> [Unary; 9] {
    use Unary::*;
    [
        Clamp(a, b),
        LeakyRelu(a),
        HardSigmoid(a, b),
        HardSwish,
        Sigmoid,
        Swish(a),
        Tanh,
        Gelu,
        GeluTanh,
    ]
}

pub fn activation_attribute(function: Unary) -> Option<Attribute> {
    let (a, b) = match function {
        Unary::Clamp(a, b) | Unary::HardSigmoid(a, b) => (a, b),
        Unary::LeakyRelu(a) | Unary::Swish(a) => (a, 0.0),
        _ => (0.0, 0.0),
    };
    let position = activations(a, b)
        .iter()
        .position(|&known| known == function)?;
    Some([position as f32, a, b].into())
}

/// Refuses a node of the model that would be taken for one that rewrites made.
pub fn refuse_lookalike(node: &Node) -> Result<()> {
    let most_inputs = match node.op.as_str() {
        _ if node.domain == DOMAIN => {
            return Err(Error::new("its domain is private to the device"));
        }
        "MatMul" => WEIGHTS + 1,
        "Conv" | "ConvTranspose" | "Gemm" => BIAS + 1,
        _ => return Ok(()),
    };
    let is_private = |name: &String| name.ends_with(ACTIVATION);
    match node.inputs.len() > most_inputs || node.attributes.keys().any(is_private) {
        true => Err(Error::new(
            "it has an input or attribute that ONNX does not define",
        )),
        false => Ok(()),
    }
}

pub fn activation(node: &Node) -> Result<Unary> {
    activation_in(node, ACTIVATION)
}

pub fn activation_in(node: &Node, attribute: &str) -> Result<Unary> {
    Ok(match node.floats(attribute)? {
        Some(&[position, a, b]) => activations(a, b)[position as usize],
        _ => Unary::IDENTITY,
    })
}

/// What follows the sums: `activation(sums + bias + residual)`.
#[derive(Clone)]
pub struct Epilogue {
    pub bias: Option<View>,
    pub residual: Option<View>,
    pub activation: Unary,
}

impl Epilogue {
    pub const NONE: Self = Self {
        bias: None,
        residual: None,
        activation: Unary::IDENTITY,
    };

    /// Takes out the end that a kernel cannot do: all from an addend that is not shaped for it.
    /// A kernel wants a bias of `columns` elements, and a residual no larger than `shape`.
    pub fn split_off(&mut self, shape: &[usize], columns: usize) -> Self {
        let is_row = |bias: &View| {
            bias.rank() <= shape.len()
                && bias.shape.last() == Some(&columns)
                && bias.len() == columns
        };
        if self.bias.as_ref().is_some_and(|bias| !is_row(bias)) {
            match self.residual {
                None => self.residual = self.bias.take(),
                Some(_) => return std::mem::replace(self, Self::NONE),
            }
        }
        match self
            .residual
            .take_if(|residual| residual.broadcast_to(shape).is_err())
        {
            None => Self::NONE,
            residual => Self {
                bias: None,
                residual,
                activation: std::mem::replace(&mut self.activation, Unary::IDENTITY),
            },
        }
    }

    /// Does it in loops of its own.
    pub fn apply(&self, planner: &mut Planner, mut sums: View) -> Result<View> {
        for addend in self.bias.iter().chain(&self.residual) {
            sums = binary(planner, Binary::Add, &sums, addend)?;
        }
        match self.activation == Unary::IDENTITY {
            true => Ok(sums),
            false => unary(planner, self.activation, &sums),
        }
    }
}
