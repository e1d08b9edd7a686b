//! Units: the sets of nodes that no cut may part.

use std::rc::Rc;

use coreloom_abi::{Error, Result};

use super::Request;
use super::rules::{Obstacle, Options};
use crate::ValueId;

pub(super) struct Units {
    /// The nodes of each unit, in rising order. A unit comes after those that it reads from.
    pub members: Vec<Vec<usize>>,
    /// For each node, the nodes that it reads from.
    pub sources: Vec<Vec<usize>>,
    /// For each value, the node that makes it.
    pub producers: Vec<Option<usize>>,
    /// For each node, whether it works on constants alone and may be repeated wherever needed.
    pub prepares_weights: Vec<bool>,
}

impl Units {
    /// Also narrows each node's options to those of its whole unit.
    pub fn new(request: &Request, options: &mut Options) -> Result<Self> {
        let graph = request.graph;
        let producers = graph.producers();
        let mut sources = vec![Vec::new(); graph.nodes.len()];
        // Only a tensor of known type can cross. Any other value also gets an edge backwards, so
        // that its ends and all that lies between them fall into one cycle.
        let mut edges = sources.clone();
        for (position, node) in graph.nodes.iter().enumerate() {
            for id in node.reads() {
                let Some(source) = producers[id.0] else {
                    continue;
                };
                sources[position].push(source);
                edges[position].push(source);
                if graph[id].dtype().is_none() {
                    edges[source].push(position);
                }
            }
        }
        let members = cycles(&edges);
        let mut prepares_weights = vec![false; graph.nodes.len()];
        for nodes in &members {
            share_options(request, nodes, options)?;
            if let [position] = nodes[..] {
                let node = &graph.nodes[position];
                let is_weight = |id: ValueId| match producers[id.0] {
                    Some(source) => prepares_weights[source],
                    None => graph[id].constant.is_some(),
                };
                prepares_weights[position] = node.reads().all(is_weight)
                    && node.is_deterministic()
                    && !options.assigned[position];
            }
        }
        Ok(Self {
            members,
            sources,
            producers,
            prepares_weights,
        })
    }
}

fn share_options(request: &Request, nodes: &[usize], options: &mut Options) -> Result<()> {
    let mut reasons = Vec::new();
    for (device, candidate) in request.devices.iter().enumerate() {
        let at_fault = |&node| Some((node, options.obstacle(node, device)?));
        let Some((culprit, obstacle)) = nodes.iter().find_map(at_fault) else {
            continue;
        };
        let culprit: Rc<str> = request.graph.nodes[culprit].to_string().into();
        reasons.push(format!("{culprit}: {}", obstacle.describe(&candidate.name)));
        for &node in nodes {
            options.strike(node, device, Obstacle::TiedTo(culprit.clone()));
        }
    }
    if reasons.len() < request.devices.len() {
        return Ok(());
    }
    Err(Error::new(format!(
        "{} nodes must share a device, because what passes between them is not a tensor of a \
         known type, and no device takes them all:\n  {}\n  remedy: add a device that does to \
         `run_on`, such as one with the driver `OnnxRuntime()`",
        nodes.len(),
        reasons.join("\n  ")
    )))
}

/// The strongly connected components of a graph, by Tarjan's method without recursion. Each comes
/// after those that its edges lead to.
pub(super) fn cycles(edges: &[Vec<usize>]) -> Vec<Vec<usize>> {
    const DONE: usize = usize::MAX;
    // For a vertex on `open`, the lowest place there that it is known to reach.
    let mut reach: Vec<Option<usize>> = vec![None; edges.len()];
    let (mut open, mut components) = (Vec::new(), Vec::new());
    for root in 0..edges.len() {
        // Each entry is a vertex, its place on `open`, and its next edge.
        let mut path = Vec::new();
        if reach[root].is_none() {
            path.push((root, open.len(), 0));
        }
        while let Some(&mut (vertex, place, ref mut next)) = path.last_mut() {
            if reach[vertex].is_none() {
                reach[vertex] = Some(place);
                open.push(vertex);
            }
            match edges[vertex].get(*next) {
                Some(&target) if reach[target].is_none() => path.push((target, open.len(), 0)),
                Some(&target) => {
                    reach[vertex] = reach[vertex].min(reach[target]);
                    *next += 1;
                }
                None => {
                    path.pop();
                    if reach[vertex] == Some(place) {
                        let mut component = open.split_off(place);
                        component.iter().for_each(|&done| reach[done] = Some(DONE));
                        component.sort_unstable();
                        components.push(component);
                    }
                }
            }
        }
    }
    components
}
