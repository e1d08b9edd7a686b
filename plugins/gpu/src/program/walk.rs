//! Planning: walking a program with the shapes of one request.

use coreloom_abi::{Result, Tensor};
use coreloom_cpu::shared::View;
use coreloom_graph::{Node, ValueId};

use super::{Action, Program};
use crate::ops::{self, Inputs};
use crate::plan::{Limits, Output, Plan, Planner};

struct Walk<'a> {
    program: &'a Program,
    inputs: &'a [Tensor<'a>],
    planner: Planner,
    /// Each value on the GPU, and on the host, where it is there.
    views: Vec<Option<View>>,
    tensors: Vec<Option<Tensor<'a>>>,
}

impl Program {
    /// The inputs have passed [`Program::key`].
    pub fn plan(&self, inputs: &[Tensor<'_>], limits: Limits) -> Result<Plan> {
        let mut walk = Walk {
            program: self,
            inputs,
            planner: Planner::new(limits, self.weights.iter().flatten().count()),
            views: self.weights.clone(),
            tensors: self.constants.clone(),
        };
        for (input, tensor) in self.inputs.iter().zip(inputs) {
            walk.tensors[input.id.0] = Some(tensor.clone());
        }
        for (node, action) in &self.instructions {
            walk.step(node, action).map_err(|it| it.context(node))?;
        }
        let outputs = self.outputs.iter().map(|&id| walk.output(id));
        let outputs = outputs.collect::<Result<_>>()?;
        Ok(walk.planner.finish(outputs))
    }
}

impl<'a> Walk<'a> {
    fn step(&mut self, node: &Node, action: &Action) -> Result<()> {
        let results = match action {
            Action::Measure => vec![self.measure(node)?],
            Action::Host(routine, inputs) => {
                routine.run(inputs.iter().map(|&id| self.tensor(id).clone()).collect())?
            }
            Action::Gpu(operator) => {
                let mut inputs = Inputs::new(node);
                for (position, id) in ops::operands(node) {
                    inputs.views[position] = Some(self.view(id)?);
                }
                inputs.tensors = &self.tensors;
                let views = operator(&mut self.planner, &inputs)?;
                for (id, view) in node.outputs.iter().zip(views) {
                    id.inspect(|id| self.views[id.0] = Some(view));
                }
                return Ok(());
            }
        };
        for (id, tensor) in node.writes().zip(results) {
            self.tensors[id.0] = Some(tensor);
        }
        Ok(())
    }

    fn measure(&self, node: &Node) -> Result<Tensor<'static>> {
        let id = node.input(0).expect("the node's form was checked");
        let shape = match &self.views[id.0] {
            Some(view) => &view.shape,
            None => self.tensor(id).shape(),
        };
        if node.is("Size") {
            return Ok(Tensor::scalar(shape.iter().product::<usize>() as i64));
        }
        let rank = shape.len() as i64;
        let clamp = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
        let axes = clamp(node.int_or("start", 0)?)..clamp(node.int_or("end", rank)?);
        let sizes = shape.get(axes).unwrap_or_default();
        Tensor::new([sizes.len()], sizes.iter().map(|&it| it as i64).collect())
    }

    fn tensor(&self, id: ValueId) -> &Tensor<'a> {
        let tensor = self.tensors[id.0].as_ref();
        tensor.expect("what is not on the GPU is on the host")
    }

    fn input_position(&self, id: ValueId) -> Option<usize> {
        self.program.inputs.iter().position(|input| input.id == id)
    }

    /// A value on the GPU. One from the host goes there when a kernel first reads it.
    fn view(&mut self, id: ValueId) -> Result<View> {
        if let Some(view) = &self.views[id.0] {
            return Ok(view.clone());
        }
        let view = match self.input_position(id) {
            Some(position) => self.planner.input(position, &self.inputs[position])?,
            None => self.planner.known(&self.tensor(id).clone())?,
        };
        Ok(self.views[id.0].insert(view).clone())
    }

    fn output(&mut self, id: ValueId) -> Result<Output> {
        if let Some(position) = self.input_position(id) {
            return Ok(Output::Input(position));
        }
        if let Some(tensor) = &self.tensors[id.0] {
            return Ok(Output::Known(tensor.clone().into_owned()));
        }
        let view = self.view(id)?;
        Ok(Output::Computed(ops::dense(&mut self.planner, &view)?))
    }
}
