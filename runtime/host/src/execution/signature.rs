//! A model's inputs and outputs, and the checks that a request must pass before it is queued.

use std::collections::HashMap;

use coreloom_abi::{Tensor, options};
use coreloom_graph::{Dim, Graph, Type, Value, ValueId};

use crate::{Error, ErrorKind, Result};

/// A tensor with the name of the input that it is for: `(name, tensor)`, `(name, &tensor)` or
/// `&(name, tensor)`.
pub trait Input<'a> {
    fn name(&self) -> &str;
    fn into_tensor(self) -> Tensor<'a>;
}

impl<'a, N: AsRef<str>> Input<'a> for (N, Tensor<'a>) {
    fn name(&self) -> &str {
        self.0.as_ref()
    }

    fn into_tensor(self) -> Tensor<'a> {
        self.1
    }
}

impl<'a, N: AsRef<str>> Input<'a> for (N, &Tensor<'a>) {
    fn name(&self) -> &str {
        self.0.as_ref()
    }

    fn into_tensor(self) -> Tensor<'a> {
        self.1.clone()
    }
}

impl<'a, N: AsRef<str>> Input<'a> for &(N, Tensor<'a>) {
    fn name(&self) -> &str {
        self.0.as_ref()
    }

    fn into_tensor(self) -> Tensor<'a> {
        self.1.clone()
    }
}

pub struct Signature {
    inputs: Vec<Value>,
    /// Those of the last so many inputs.
    defaults: Vec<Tensor<'static>>,
    pub outputs: Vec<Value>,
    positions: HashMap<String, usize>,
    /// Pairs of an input and an axis, whose sizes the model names alike.
    twins: Vec<[(usize, usize); 2]>,
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl Signature {
    pub fn new(graph: &Graph) -> Self {
        let declared = |&id: &ValueId| {
            let mut value = graph[id].clone();
            value.constant = None;
            value
        };
        let inputs: Vec<Value> = graph.inputs.iter().map(declared).collect();
        let (mut first_seen, mut twins) = (HashMap::new(), Vec::new());
        for (position, input) in inputs.iter().enumerate() {
            for (axis, dim) in input.shape.iter().flatten().enumerate() {
                let Dim::Named(name) = dim else { continue };
                let first = *first_seen.entry(name).or_insert((position, axis));
                twins.extend((first != (position, axis)).then_some([first, (position, axis)]));
            }
        }
        let names = inputs.iter().map(|input| input.name.clone());
        Self {
            positions: names.zip(0..).collect(),
            outputs: graph.outputs.iter().map(declared).collect(),
            twins,
            inputs,
            defaults: graph.defaults.clone(),
        }
    }

    pub fn required_inputs(&self) -> &[Value] {
        &self.inputs[..self.inputs.len() - self.defaults.len()]
    }

    /// The `given` inputs in the graph's order, if they are what the model takes.
    pub fn arrange<'a>(
        &self,
        given: impl IntoIterator<Item = impl Input<'a>>,
    ) -> Result<Vec<Tensor<'a>>> {
        let mut tensors = vec![None; self.inputs.len()];
        for input in given {
            let position = self.positions.get(input.name());
            let position = *position.ok_or_else(|| unknown("input", input.name(), &self.inputs))?;
            let (declared, tensor) = (&self.inputs[position], input.into_tensor());
            check(declared, &tensor)?;
            if tensors[position].replace(tensor).is_some() {
                let name = &declared.name;
                return Err(invalid(format!("the input {name:?} is given twice")));
            }
        }
        for (tensor, default) in tensors.iter_mut().rev().zip(self.defaults.iter().rev()) {
            tensor.get_or_insert_with(|| default.clone());
        }
        if tensors.iter().all(Option::is_some) {
            return Ok(tensors.into_iter().map_while(|tensor| tensor).collect());
        }
        let missing = self.inputs.iter().zip(tensors).filter(|(_, t)| t.is_none());
        let missing = missing.map(|(input, _)| format!("{:?} ({input})", input.name));
        let missing = missing.collect::<Vec<_>>().join(", ");
        Err(invalid(format!("no tensor is given for {missing}")))
    }

    /// The positions of the outputs with these names.
    pub fn select(&self, names: &[String]) -> Result<Vec<usize>> {
        let find = |name: &String| {
            let position = self.outputs.iter().position(|output| output.name == *name);
            position.ok_or_else(|| unknown("output", name, &self.outputs))
        };
        names.iter().map(find).collect()
    }

    /// Two sizes that the model names alike, and that differ in `inputs`. Exporters reuse names
    /// carelessly, so that is no error in itself, but it is the likely cause of one that follows.
    pub fn disagreement(&self, inputs: &[Tensor<'_>]) -> Option<String> {
        let size = |(input, axis): (usize, usize)| inputs[input].shape()[axis];
        let &[first, second] = self.twins.iter().find(|[a, b]| size(*a) != size(*b))?;
        let place = |at: (usize, usize)| format!("{} in {:?}", size(at), self.inputs[at.0].name);
        let name = &self.inputs[first.0].shape.as_ref()?[first.1];
        Some(format!(
            "the model expects one size for {name}, which is {} and {}",
            place(first),
            place(second)
        ))
    }
}

fn unknown(what: &str, name: &str, declared: &[Value]) -> Error {
    let names: Vec<&str> = declared.iter().map(|value| value.name.as_str()).collect();
    let mut message = options::unknown(what, name, &names);
    if message.ends_with('?') && names.len() > 1 {
        message += &format!(" The {what}s are `{}`", names.join("`, `"));
    }
    invalid(message)
}

fn check(declared: &Value, tensor: &Tensor<'_>) -> Result<()> {
    let (dims, shape) = (declared.shape.as_deref(), tensor.shape());
    let differs = |(dim, &size): (&Dim, _)| dim.fixed().is_some_and(|fixed| fixed != size);
    let fault = if declared.ty != Type::Unknown && declared.dtype() != Some(tensor.dtype()) {
        "the wrong type".to_owned()
    } else if dims.is_some_and(|dims| dims.len() != shape.len()) {
        "the wrong number of dimensions".to_owned()
    } else if let Some(axis) = dims.into_iter().flatten().zip(shape).position(differs) {
        format!("the wrong size on axis {axis}")
    } else {
        return Ok(());
    };
    let fix = match declared.dtype().filter(|&dtype| dtype != tensor.dtype()) {
        Some(dtype) => format!("; convert it first, in NumPy with astype(\"{dtype}\")"),
        None => String::new(),
    };
    Err(invalid(format!(
        "the input {:?} has {fault}: expected {declared}, but found {tensor:?}{fix}",
        declared.name
    )))
}
