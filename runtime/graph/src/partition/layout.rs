//! Groups nodes that have their devices into partitions, as few as there can be without a cycle.
//!
//! For one device, a node's level is the most times that any path to it leaves the device. Nodes
//! on the device with equal levels merge. No path leaves a level and comes back to it, so there is
//! no cycle; and some path leads from each level to the next through another device, so no two can
//! merge. Doing the same for the next device only adds paths, so both facts last.

use std::collections::{BTreeSet, HashMap};

use coreloom_abi::Result;

use super::Splitter;
use super::rules::{DeviceSet, Options};
use super::units::cycles;
use crate::limits::COPIED;
use crate::{Attribute, Graph, Node, Value, ValueId};

/// A partition in outline.
#[derive(Default)]
pub(super) struct Piece {
    pub device: usize,
    /// The nodes placed here.
    pub own: Vec<usize>,
    /// Those, and the copies of nodes that prepare their weights.
    pub nodes: Vec<usize>,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
}

impl Piece {
    pub fn graph(&self, whole: &Graph) -> Graph {
        whole.extract(&self.nodes, &self.outputs)
    }
}

impl Splitter<'_> {
    /// The pieces, in an order in which they can run, if each node goes to its first option.
    pub(super) fn layout(&self, options: &Options) -> Result<Vec<Piece>> {
        let portable = self.portable(options);
        let is_copied =
            |source: usize, reader: usize| portable[source].contains(options.choice(reader));
        let anchored = self.anchored(is_copied);

        let members = self.units.members.iter().filter(|nodes| anchored[nodes[0]]);
        let mut groups: Vec<Vec<usize>> = members.cloned().collect();
        for device in 0..self.request.devices.len() {
            let on_device: Vec<_> = groups
                .iter()
                .map(|it| options.choice(it[0]) == device)
                .collect();
            if on_device.contains(&true) {
                groups = merge(&groups, &self.edges(&groups, is_copied), &on_device);
                let order = cycles(&self.edges(&groups, is_copied)).concat();
                groups = order
                    .iter()
                    .map(|&it| std::mem::take(&mut groups[it]))
                    .collect();
            }
        }

        let (mut pieces, mut placed, mut copied) = (Vec::new(), anchored, COPIED);
        for own in groups {
            let piece = self.piece(options.choice(own[0]), own, &portable, &mut placed);
            let repeated = (piece.nodes.iter()).filter(|it| piece.own.binary_search(it).is_err());
            for &node in repeated {
                copied.spend(copy_bytes(self.request.graph, node))?;
            }
            pieces.push(piece);
        }
        if pieces.is_empty() {
            pieces.push(Piece::default());
        }
        self.connect(&mut pieces);
        Ok(pieces)
    }

    /// For each node that only prepares weights, the devices that can do so from the constants up.
    /// A reader on one of those gets its own copy, so that weights never cross a cut.
    fn portable(&self, options: &Options) -> Vec<DeviceSet> {
        let mut portable = vec![DeviceSet::default(); options.allowed.len()];
        for position in 0..portable.len() {
            if self.units.prepares_weights[position] {
                let sources = self.units.sources[position].iter();
                portable[position] = sources.fold(options.allowed[position], |set, &source| {
                    set.and(portable[source])
                });
            }
        }
        portable
    }

    /// Whether each node needs a place of its own, as opposed to living only in copies.
    fn anchored(&self, is_copied: impl Fn(usize, usize) -> bool) -> Vec<bool> {
        let (graph, units) = (self.request.graph, &self.units);
        let mut anchored = vec![true; graph.nodes.len()];
        (units.sources.iter().flatten()).for_each(|&source| anchored[source] = false);
        for producer in graph.outputs.iter().filter_map(|id| units.producers[id.0]) {
            anchored[producer] = true;
        }
        for reader in (0..anchored.len()).rev() {
            for &source in &units.sources[reader] {
                anchored[source] |= anchored[reader] && !is_copied(source, reader);
            }
        }
        anchored
    }

    /// For each group, the other groups that it reads from.
    fn edges(
        &self,
        groups: &[Vec<usize>],
        is_copied: impl Fn(usize, usize) -> bool,
    ) -> Vec<Vec<usize>> {
        let mut group_of = vec![0; self.units.sources.len()];
        for (group, nodes) in groups.iter().enumerate() {
            nodes.iter().for_each(|&node| group_of[node] = group);
        }
        let mut edges = vec![Vec::new(); groups.len()];
        for (group, nodes) in groups.iter().enumerate() {
            for &reader in nodes {
                let sources = self.units.sources[reader].iter();
                let real = sources.filter(|&&source| !is_copied(source, reader));
                edges[group].extend(
                    real.map(|&source| group_of[source])
                        .filter(|&it| it != group),
                );
            }
        }
        edges
    }

    /// A node that lives only in copies counts as placed where its first copy is.
    fn piece(
        &self,
        device: usize,
        mut own: Vec<usize>,
        portable: &[DeviceSet],
        placed: &mut [bool],
    ) -> Piece {
        let mut nodes: BTreeSet<usize> = own.iter().copied().collect();
        let mut readers = own.clone();
        while let Some(reader) = readers.pop() {
            for &source in &self.units.sources[reader] {
                if portable[source].contains(device) && nodes.insert(source) {
                    readers.push(source);
                    if !std::mem::replace(&mut placed[source], true) {
                        own.push(source);
                    }
                }
            }
        }
        own.sort_unstable();
        Piece {
            device,
            own,
            nodes: nodes.into_iter().collect(),
            ..Piece::default()
        }
    }

    /// Fills in each piece's inputs and outputs.
    fn connect(&self, pieces: &mut [Piece]) {
        let graph = self.request.graph;
        let home = homes(pieces, graph);
        let needs = pieces
            .iter()
            .flat_map(|piece| graph.needs(&piece.nodes, &[]));
        let crossing: BTreeSet<_> = needs
            .filter(|id| self.units.producers[id.0].is_some())
            .collect();
        let mut seen = BTreeSet::new();
        for &id in graph
            .outputs
            .iter()
            .chain(&crossing)
            .filter(|&&id| seen.insert(id))
        {
            let piece = self.units.producers[id.0].map_or(0, |node| home[node]);
            pieces[piece].outputs.push(id);
        }
        for piece in pieces {
            // Engines refuse a graph with no output, which a piece of dead nodes would be.
            if piece.outputs.is_empty() {
                let made = piece
                    .own
                    .iter()
                    .flat_map(|&node| graph.nodes[node].writes());
                piece
                    .outputs
                    .extend(made.filter(|&id| graph[id].dtype().is_some()).last());
            }
            piece.inputs = graph.needs(&piece.nodes, &piece.outputs);
        }
    }
}

/// For each node, the piece that it is placed in.
pub(super) fn homes(pieces: &[Piece], graph: &Graph) -> Vec<usize> {
    let mut home = vec![0; graph.nodes.len()];
    for (index, piece) in pieces.iter().enumerate() {
        piece.own.iter().for_each(|&node| home[node] = index);
    }
    home
}

/// About the memory of a copy of a node that has no body, with its values.
fn copy_bytes(graph: &Graph, position: usize) -> usize {
    let node = &graph.nodes[position];
    let value = |id: ValueId| {
        let shape = graph[id].shape.as_deref();
        size_of::<Value>() + graph[id].name.len() + shape.map_or(0, size_of_val)
    };
    let attribute = |(name, attribute): (&String, &Attribute)| {
        let content = match attribute {
            Attribute::Ints(ints) => size_of_val(&ints[..]),
            Attribute::Floats(floats) => size_of_val(&floats[..]),
            Attribute::String(string) => string.len(),
            Attribute::Strings(all) => all.iter().map(|it| size_of_val(it) + it.len()).sum(),
            _ => 0,
        };
        size_of::<Attribute>() + name.len() + content
    };
    let slots = size_of_val(&node.inputs[..]) + size_of_val(&node.outputs[..]);
    let values: usize = node.reads().chain(node.writes()).map(value).sum();
    let attributes: usize = node.attributes.iter().map(attribute).sum();
    size_of::<Node>() + node.name.len() + slots + values + attributes
}

/// Merges the groups on one device that have equal levels. `groups` is in running order.
fn merge(groups: &[Vec<usize>], edges: &[Vec<usize>], on_device: &[bool]) -> Vec<Vec<usize>> {
    let mut levels = vec![0; groups.len()];
    let mut merged: Vec<Vec<usize>> = Vec::new();
    let mut of_level = HashMap::new();
    for (group, nodes) in groups.iter().enumerate() {
        let via =
            |&source: &usize| levels[source] + usize::from(on_device[source] && !on_device[group]);
        levels[group] = edges[group].iter().map(via).max().unwrap_or(0);
        let target = match on_device[group] {
            true => *of_level.entry(levels[group]).or_insert(merged.len()),
            false => merged.len(),
        };
        match merged.get_mut(target) {
            Some(earlier) => earlier.extend(nodes),
            None => merged.push(nodes.clone()),
        }
    }
    merged
}
