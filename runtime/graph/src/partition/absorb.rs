//! Gives an island to a neighbour's device when copying to and from it costs more than it gains.

use std::collections::BTreeSet;

use coreloom_abi::Result;

use super::Splitter;
use super::layout::{Piece, homes};
use super::rules::{Obstacle, Options};
use crate::{Graph, Node, ValueId};

/// The rough speed, per second, of a device that works in the host's memory.
const CPU_FLOPS: f64 = 1e11;

/// How many layouts one turn of absorbing may try.
const MOST_TRIES: usize = 32;

impl Splitter<'_> {
    pub(super) fn absorb(&mut self) -> Result<()> {
        while let Some(options) = self.absorb_some()? {
            self.options = options;
        }
        Ok(())
    }

    /// Absorbing one island can join others into one that is worth its copies, so they go one at a
    /// time. Only very many go several at once, since each turn lays the whole graph out again.
    fn absorb_some(&self) -> Result<Option<Options>> {
        let pieces = self.layout(&self.options)?;
        let moves = self.moves(&pieces);
        for some in moves.chunks(1 + moves.len() / MOST_TRIES) {
            let mut options = self.options.clone();
            for of_island in some.chunk_by(|a, b| a.0 == b.0) {
                let (island, host) = of_island[0];
                self.strike_before(&mut options, &pieces[island], host);
            }
            if self.overfull(&options)?.is_none() {
                return Ok(Some(options));
            }
        }
        Ok(None)
    }

    /// The position of each island, with each device on which it would be done sooner.
    fn moves(&self, pieces: &[Piece]) -> Vec<(usize, usize)> {
        let mut moves = Vec::new();
        for (position, neighbours) in self.neighbours(pieces).into_iter().enumerate() {
            let island = &pieces[position];
            let forced = island.own.iter().any(|&node| self.options.assigned[node]);
            if forced || self.request.devices[island.device].link.is_none() {
                continue;
            }
            // Only later devices are left to the island's nodes.
            for &host in neighbours.range(island.device + 1..) {
                let takes = |&node: &usize| self.options.allowed[node].contains(host);
                if island.nodes.iter().all(takes) && self.gains(island, host) {
                    moves.push((position, host));
                }
            }
        }
        moves
    }

    /// For each piece, the devices of the pieces that it exchanges values with.
    fn neighbours(&self, pieces: &[Piece]) -> Vec<BTreeSet<usize>> {
        let home = homes(pieces, self.request.graph);
        let mut neighbours = vec![BTreeSet::new(); pieces.len()];
        for (reader, piece) in pieces.iter().enumerate() {
            for source in piece
                .inputs
                .iter()
                .filter_map(|id| self.units.producers[id.0])
            {
                neighbours[reader].insert(pieces[home[source]].device);
                neighbours[home[source]].insert(piece.device);
            }
        }
        neighbours
    }

    /// Whether the island would be done sooner on `host`, as part of its neighbour there.
    fn gains(&self, island: &Piece, host: usize) -> bool {
        let (graph, devices) = (self.request.graph, self.request.devices);
        let work: f64 = (island
            .nodes
            .iter()
            .map(|&node| rough_flops(graph, &graph.nodes[node])))
        .sum();
        let ends = island.inputs.iter().chain(&island.outputs);
        let bytes: f64 = ends.map(|&id| graph[id].least_bytes() as f64).sum();
        let copies = (devices[island.device].link).map_or(0.0, |link| {
            link.latency_seconds + bytes / link.bytes_per_second
        });
        let speed = |device: usize| {
            devices[device]
                .link
                .map_or(CPU_FLOPS, |it| it.flops_per_second)
        };
        work / speed(host) < work / speed(island.device) + copies
    }

    fn strike_before(&self, options: &mut Options, island: &Piece, host: usize) {
        let computes = |&&node: &&usize| !self.units.prepares_weights[node];
        let all_prepare = !island.own.iter().any(|node| computes(&node));
        for &node in island
            .own
            .iter()
            .filter(|node| all_prepare || computes(node))
        {
            (0..host).for_each(|device| options.strike(node, device, Obstacle::Absorbed));
        }
    }
}

/// A rough count of a node's arithmetic, with open dimensions taken as 1.
pub fn rough_flops(graph: &Graph, node: &Node) -> f64 {
    let dims = |id: Option<ValueId>| -> Vec<f64> {
        let shape = id.iter().flat_map(|&id| graph[id].shape.iter().flatten());
        shape.map(|dim| dim.fixed().unwrap_or(1) as f64).collect()
    };
    let size = |id| dims(id).iter().product::<f64>();
    let filter = |position| dims(node.input(position)).iter().skip(1).product::<f64>();
    let output = size(node.output(0));
    let bodies = node
        .subgraphs()
        .flat_map(|body| body.nodes.iter().map(|it| rough_flops(body, it)));
    match node.op.as_str() {
        "Conv" | "ConvInteger" => 2.0 * output * filter(1),
        "QLinearConv" => 2.0 * output * filter(3),
        "ConvTranspose" => 2.0 * size(node.input(0)) * filter(1),
        "MatMul" | "MatMulInteger" | "QLinearMatMul" => {
            2.0 * output * dims(node.input(0)).last().unwrap_or(&1.0)
        }
        "Gemm" => 2.0 * size(node.input(0)) * dims(node.output(0)).last().unwrap_or(&1.0),
        "LSTM" | "GRU" | "RNN" => {
            let steps: f64 = dims(node.input(0)).iter().take(2).product();
            2.0 * steps * (size(node.input(1)) + size(node.input(2)))
        }
        _ => output + bodies.sum::<f64>(),
    }
}
