//! Small graphs that are right or nearly so, built from the lines of `forms.txt` and run on `cpu`.
//! Random bytes would seldom get past an operator's first check.

mod operands;
mod terms;

use coreloom_abi::Tensor;
use coreloom_graph::{Graph, GraphBuilder, ValueId};

use crate::choices::Choices;
use crate::{Target, device};
use operands::Earlier;
use terms::Terms;

pub const TARGET: Target = Target {
    check: |input| build(input).is_some_and(|(graph, inputs)| device::exercise(&graph, &inputs)),
    seeds: || (0..forms().len()).map(|form| vec![form as u8]).collect(),
};

const MAX_FORMS: usize = 4;

fn forms() -> Vec<&'static str> {
    let lines = include_str!("forms.txt").lines();
    lines
        .filter(|it| it.starts_with(char::is_alphabetic))
        .collect()
}

/// A graph of which each form may read what the last one made, and inputs for it.
pub(crate) fn build(input: &[u8]) -> Option<(Graph, Vec<Tensor<'static>>)> {
    let (forms, mut choices) = (forms(), Choices(input));
    let first = choices.among(&forms);
    let stated = first.split([' ', '|']).next()?.split_once('@');
    let opset = stated.and_then(|(_, opset)| opset.parse().ok());
    let mut model = Model {
        graph: GraphBuilder::new(opset.unwrap_or(23)),
        inputs: Vec::new(),
        last: None,
        terms: Terms::new(choices),
    };
    let mut outputs = model.add_form(first)?;
    for _ in 1..=model.terms.choices.below(MAX_FORMS) {
        model.last = Earlier::inferred(&model.graph, outputs[0], &model.inputs);
        let form = model.terms.choices.among(&forms);
        let before = std::mem::replace(&mut outputs, model.add_form(form)?);
        outputs.extend(before.into_iter().filter(|_| model.terms.choices.one_in(4)));
    }
    for (position, id) in outputs.into_iter().enumerate() {
        model.graph.output(&format!("y{position}"), id);
    }
    Some((model.graph.build().ok()?, model.inputs))
}

struct Model<'a> {
    graph: GraphBuilder,
    inputs: Vec<Tensor<'static>>,
    /// The first output of the form before.
    last: Option<Earlier>,
    terms: Terms<'a>,
}

impl Model<'_> {
    /// Gives the outputs of its last node.
    fn add_form(&mut self, form: &'static str) -> Option<Vec<ValueId>> {
        self.terms.forget();
        let (mut made, mut outputs) = (Vec::new(), Vec::new());
        for node in form.split(" ; ") {
            outputs = self.add_node(node, &mut made)?;
            made.extend(&outputs);
        }
        Some(outputs)
    }

    /// `made` lists the form's values so far, and gets the node's new operands.
    fn add_node(&mut self, text: &'static str, made: &mut Vec<ValueId>) -> Option<Vec<ValueId>> {
        let (text, count) = text.split_once(" -> ").unwrap_or((text, "1"));
        let mut parts = text.split(" | ");
        let mut words = parts.next()?.split(' ');
        let op = self.terms.alternative(words.next()?.split('@').next()?);
        let mut inputs = Vec::new();
        for part in parts {
            let input = match part.strip_prefix('$') {
                Some(number) => made.get(number.parse::<usize>().unwrap()).copied(),
                None => self.operand(part).inspect(|&id| made.push(id)),
            };
            inputs.push(input);
        }
        let mut node = self.graph.node(op, &[]);
        for (name, value) in words.map(|word| word.split_once('=').unwrap()) {
            if let Some(value) = self.terms.attribute(value) {
                node = node.attr(name, value);
            }
        }
        let node = inputs.into_iter().fold(node, |node, id| node.input(id));
        Some(match self.terms.int(count) {
            2 => node.outputs::<2>().into(),
            3 => node.outputs::<3>().into(),
            _ => vec![node.output()],
        })
    }
}
