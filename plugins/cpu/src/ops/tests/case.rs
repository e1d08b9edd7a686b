//! One node with its inputs, as `cases.txt` spells it.

use coreloom_abi::{DType, Tensor, f16};
use coreloom_graph::{Attribute, Dim, GraphBuilder, ValueId};

#[derive(Clone, Debug)]
pub struct Case {
    pub op: String,
    pub opset: i64,
    pub attributes: Vec<(String, Attribute)>,
    pub inputs: Vec<Option<Tensor<'static>>>,
    pub outputs: usize,
}

impl Case {
    /// From the text before the arrow.
    pub fn parse(text: &str) -> Self {
        let mut parts = text.split('|').map(str::trim);
        let mut words = parts.next().unwrap().split(' ');
        let name = words.next().unwrap();
        let (op, opset) = name.split_once('@').unwrap_or((name, "23"));
        let pairs = words.map(|word| word.split_once('=').unwrap());
        Self {
            op: op.into(),
            opset: opset.parse().unwrap(),
            attributes: pairs
                .map(|(name, value)| (name.into(), attribute(value)))
                .collect(),
            inputs: parts
                .map(|part| (part != "-").then(|| tensor(part)))
                .collect(),
            outputs: 1,
        }
    }

    /// A graph and its inputs. The node's inputs from position `constants` on are constants.
    pub fn graph(&self, constants: usize) -> (GraphBuilder, Vec<Tensor<'static>>) {
        let (mut graph, mut given) = (GraphBuilder::new(self.opset), Vec::new());
        let mut declare = |(position, input): (usize, &Option<Tensor<'static>>)| {
            let input = input.clone()?;
            if position >= constants {
                return Some(graph.tensor(input));
            }
            given.push(input.clone());
            Some(graph.input(
                &format!("x{position}"),
                input.dtype(),
                vec![Dim::Unknown; input.shape().len()],
            ))
        };
        let inputs: Vec<_> = self.inputs.iter().enumerate().map(&mut declare).collect();
        self.add_to(&mut graph, &inputs);
        (graph, given)
    }

    /// Adds the node, whose outputs become the graph's.
    pub fn add_to(&self, graph: &mut GraphBuilder, inputs: &[Option<ValueId>]) {
        let node = inputs
            .iter()
            .fold(graph.node(&self.op, &[]), |node, &input| node.input(input));
        let node = self
            .attributes
            .iter()
            .fold(node, |node, (name, value)| node.attr(name, value.clone()));
        let outputs = match self.outputs {
            1 => node.outputs::<1>().to_vec(),
            2 => node.outputs::<2>().to_vec(),
            _ => node.outputs::<3>().to_vec(),
        };
        for (position, id) in outputs.into_iter().enumerate() {
            graph.output(&format!("y{position}"), id);
        }
    }
}

/// A comma makes a list, and a point makes floats.
fn attribute(text: &str) -> Attribute {
    let items = || text.split_terminator(',');
    let ints: Result<Vec<i64>, _> = items().map(str::parse).collect();
    let floats: Result<Vec<f32>, _> = items().map(str::parse).collect();
    match (ints, floats, text.contains(',')) {
        (Ok(ints), _, true) => ints.into(),
        (Ok(ints), _, false) => ints[0].into(),
        (_, Ok(floats), true) => floats.into(),
        (_, Ok(floats), false) => floats[0].into(),
        _ => text.into(),
    }
}

pub fn tensor(text: &str) -> Tensor<'static> {
    let (name, rest) = text.trim().split_once('[').unwrap();
    let (shape, elements) = rest.split_once(']').unwrap();
    let shape: Vec<usize> = shape
        .split_terminator(',')
        .map(|size| size.parse().unwrap())
        .collect();
    let is_named = |dtype: &&DType| format!("{dtype:?}").eq_ignore_ascii_case(name);
    let dtype = *DType::ALL.iter().find(is_named).unwrap();
    let encode = |word: &str| match dtype {
        DType::F32 => word.parse::<f32>().unwrap().to_le_bytes().to_vec(),
        DType::F16 => word.parse::<f16>().unwrap().to_le_bytes().to_vec(),
        _ => word.parse::<i64>().unwrap().to_le_bytes()[..dtype.size()].to_vec(),
    };
    let bytes: Vec<_> = elements.split_whitespace().flat_map(encode).collect();
    Tensor::from_bytes(dtype, shape, &bytes).unwrap()
}
