//! The error for a model that cannot run: every node at fault, once, with reason and remedy.

use std::collections::HashMap;
use std::fmt::Write;

use coreloom_abi::{Error, Result};

use super::Request;
use super::rules::{Obstacle, Options};
use crate::{Node, Type};

/// Fails unless every node has a device, and all that enters or leaves the model is a tensor.
pub(super) fn check(request: &Request, options: &Options) -> Result<()> {
    let problems: Vec<String> = [
        unsupported_nodes(request, options),
        unsupported_ends(request),
    ]
    .into_iter()
    .flatten()
    .collect();
    match problems.is_empty() {
        true => Ok(()),
        false => Err(Error::new(problems.join("\n"))),
    }
}

fn unsupported_ends(request: &Request) -> Option<String> {
    let graph = request.graph;
    let ends = [("input", &graph.inputs), ("output", &graph.outputs)];
    let mut text = String::new();
    for (role, value) in ends
        .iter()
        .flat_map(|(role, ids)| ids.iter().map(move |&id| (role, &graph[id])))
    {
        if !matches!(value.ty, Type::Tensor(_) | Type::Unknown) {
            let _ = write!(
                text,
                "\n  the {role} {:?} is of type {}",
                value.name, value.ty
            );
        }
    }
    (!text.is_empty()).then(|| {
        format!(
            "inputs and outputs must be tensors of integers, bools, or floats of 16 bits or more:\
             {text}\n    remedy: export the model with such tensors at its ends"
        )
    })
}

/// Nodes of one operator that have the same obstacles share an entry.
fn unsupported_nodes(request: &Request, options: &Options) -> Option<String> {
    let mut entries: Vec<(Vec<&Node>, Vec<&Obstacle>)> = Vec::new();
    let mut index = HashMap::new();
    for (position, node) in request.graph.nodes.iter().enumerate() {
        if options.allowed[position].first().is_none() {
            let obstacles: Vec<_> = (0..request.devices.len())
                .filter_map(|device| options.obstacle(position, device))
                .collect();
            let key = (node.qualified_op(), obstacles.clone());
            let entry = *index.entry(key).or_insert_with(|| {
                entries.push((Vec::new(), obstacles));
                entries.len() - 1
            });
            entries[entry].0.push(node);
        }
    }
    let mut text = match entries.iter().map(|(nodes, _)| nodes.len()).sum() {
        0 => return None,
        1 => "no device can run 1 node of the model:".to_owned(),
        count => format!("no device can run {count} nodes of the model:"),
    };
    for (nodes, obstacles) in entries {
        let names: Vec<_> = nodes
            .iter()
            .map(|node| format!("{:?}", node.name))
            .collect();
        let _ = write!(text, "\n  {} {}", nodes[0].qualified_op(), names.join(", "));
        let mut reasons: Vec<_> = (obstacles.iter().zip(request.devices))
            .map(|(obstacle, device)| obstacle.describe(&device.name))
            .collect();
        reasons.dedup();
        for reason in reasons {
            let _ = write!(text, "\n    {reason}");
        }
        let _ = write!(text, "\n    remedy: {}", remedy(request, &obstacles));
    }
    Some(text)
}

fn remedy(request: &Request, obstacles: &[&Obstacle]) -> String {
    let of_rule = obstacles
        .iter()
        .zip(request.devices)
        .find_map(|(obstacle, device)| {
            let name = &device.name;
            Some(match obstacle {
                Obstacle::Forbidden(op) => format!("take {op} out of `unsupported_ops` of {name}"),
                Obstacle::NotAllowed(op) => format!("add {op} to `supported_ops` of {name}"),
                Obstacle::AssignedTo(_) => "take the node out of `assign`".into(),
                Obstacle::OldOpset(_) => "convert the model to opset 7 or later".into(),
                _ => return None,
            })
        });
    of_rule.unwrap_or_else(|| {
        "add a device that supports it to `run_on`, such as one with the driver `OnnxRuntime()`, \
         or export the model without it"
            .into()
    })
}
