//! The models' partitions as a graph for Graphviz.

use coreloom_graph::ValueId;

use super::{crossings, devices, operators};
use crate::config::ByteSize;
use crate::plan::{ModelPlan, PartitionPlan, Plan};
use crate::report::{visible, wrap};

const LINE: usize = 48;

impl Plan {
    pub fn to_dot(&self) -> String {
        let models = self.models.iter().enumerate();
        let clusters: String = models
            .map(|(id, (name, model))| cluster(id, name, model))
            .collect();
        let font = "fontname=\"sans-serif\"";
        let style = format!("graph [{font}]; edge [{font}]; node [shape=box, {font}];");
        format!("digraph plan {{\n  {style}\n{clusters}}}\n")
    }
}

/// Ids are made of numbers, so that a name is only ever the text of a label.
fn cluster(id: usize, name: &str, model: &ModelPlan) -> String {
    let mut lines = vec![format!("label={};", label([name.to_owned()]))];
    let graph = &model.graph;
    let end = |side: char, value: &ValueId| format!("m{id}{side}{}", value.0);
    for (side, values) in [('i', &graph.inputs), ('o', &graph.outputs)] {
        for value in values {
            let text = label([graph[*value].name.clone(), graph[*value].to_string()]);
            lines.push(format!(
                "{} [shape=ellipse, label={text}];",
                end(side, value)
            ));
        }
    }
    for (index, sources) in crossings(model).into_iter().enumerate() {
        let part = &model.partitions[index];
        let node = format!("m{id}p{index}");
        lines.push(format!("{node} [label={}];", label(describe(index, part))));
        let inputs = part
            .inputs
            .iter()
            .filter(|value| graph.inputs.contains(value));
        lines.extend(inputs.map(|value| format!("{} -> {node};", end('i', value))));
        for (source, bytes) in sources {
            lines.push(format!(
                "m{id}p{source} -> {node} [label=\"{}\"];",
                ByteSize(bytes)
            ));
        }
        let outputs = part
            .outputs
            .iter()
            .filter(|value| graph.outputs.contains(value));
        lines.extend(outputs.map(|value| format!("{node} -> {};", end('o', value))));
    }
    format!(
        "  subgraph cluster_{id} {{\n    {}\n  }}\n",
        lines.join("\n    ")
    )
}

fn describe(index: usize, part: &PartitionPlan) -> Vec<String> {
    let mut lines = vec![format!(
        "partition {index}, {}",
        ByteSize(part.memory_bytes)
    )];
    lines.extend(devices(part));
    lines.extend(wrap(&operators(part).join(" "), LINE));
    if let Some(cut) = &part.cut {
        lines.extend(wrap(&format!("cut at {}: {}", cut.node, cut.reason), LINE));
    }
    lines
}

/// A quoted string. Graphviz reads backslash escapes and HTML entities even in those.
fn label(lines: impl IntoIterator<Item = String>) -> String {
    let escape = |line: String| {
        let line = visible(&line).replace('\\', r"\\").replace('"', "\\\"");
        line.replace('&', "&amp;")
    };
    let lines: Vec<String> = lines.into_iter().map(escape).collect();
    format!("\"{}\"", lines.join(r"\n"))
}
