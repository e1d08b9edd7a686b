//! Turns the final layout into partitions: graphs, dependencies, causes and replicas.

use std::collections::BTreeMap;

use coreloom_abi::Result;

use super::layout::{Piece, homes};
use super::rules::Obstacle;
use super::{Cut, Dependency, Partition, Replica, Splitter};

impl Splitter<'_> {
    pub(super) fn explain(&self) -> Result<Vec<Partition>> {
        let graph = self.request.graph;
        let pieces = self.layout(&self.options)?;
        let home = homes(&pieces, graph);
        let mut used = Vec::new();
        let mut partitions = Vec::new();
        for (index, piece) in pieces.iter().enumerate() {
            if !used.contains(&piece.device) {
                used.push(piece.device);
            }
            let mut ops = BTreeMap::new();
            for &node in &piece.own {
                *ops.entry(graph.nodes[node].qualified_op()).or_default() += 1;
            }
            let depends_on = self.dependencies(piece, &home);
            partitions.push(Partition {
                device: piece.device,
                logical_device: used.iter().take_while(|&&it| it != piece.device).count(),
                replicas: Vec::new(),
                nodes: piece.own.clone(),
                ops,
                graph: piece.graph(graph),
                inputs: piece.inputs.clone(),
                outputs: piece.outputs.clone(),
                memory_bytes: self.estimate(piece.device, piece)?,
                cut: self.cut(piece, &pieces[..index], &depends_on),
                depends_on,
                notes: self.notes(piece),
            });
        }
        if self.request.replicate {
            self.replicate(&pieces, &used, &mut partitions)?;
        }
        Ok(partitions)
    }

    fn dependencies(&self, piece: &Piece, home: &[usize]) -> Vec<Dependency> {
        let mut bytes = BTreeMap::<usize, u64>::new();
        for &id in &piece.inputs {
            if let Some(source) = self.units.producers[id.0] {
                let sum = bytes.entry(home[source]).or_default();
                *sum = sum.saturating_add(self.request.graph[id].least_bytes());
            }
        }
        let dependency = |(partition, bytes)| Dependency { partition, bytes };
        bytes.into_iter().map(dependency).collect()
    }

    /// Of two pieces on different devices, the one on the later device has a node that could not
    /// be on the earlier device. That node is the cause, on whichever side of the cut it lies.
    fn cut(&self, piece: &Piece, earlier: &[Piece], depends_on: &[Dependency]) -> Option<Cut> {
        let sources = depends_on.iter().rev().map(|it| &earlier[it.partition]);
        let mut others = sources.chain(earlier.iter().rev());
        let other = others.find(|other| other.device != piece.device)?;
        let (displaced, device) = match piece.device > other.device {
            true => (piece, other.device),
            false => (other, piece.device),
        };
        let (node, obstacle) = (displaced.own.iter())
            .filter_map(|&node| Some((node, self.options.obstacle(node, device)?)))
            .min_by_key(|(_, obstacle)| {
                matches!(obstacle, Obstacle::TiedTo(_) | Obstacle::Absorbed)
            })?;
        let node = &self.request.graph.nodes[node];
        Some(Cut {
            node: node.name.clone(),
            op: node.qualified_op(),
            reason: obstacle.describe(&self.request.devices[device].name),
            bytes: (depends_on.iter()).fold(0, |sum, it| it.bytes.saturating_add(sum)),
        })
    }

    /// Says how many nodes an earlier device would have taken, but for a choice made here.
    fn notes(&self, piece: &Piece) -> Vec<String> {
        let mut notes = Vec::new();
        for (device, candidate) in self.request.devices[..piece.device].iter().enumerate() {
            for obstacle in [Obstacle::Full, Obstacle::Absorbed] {
                let moved =
                    |&&node: &&usize| self.options.obstacle(node, device) == Some(&obstacle);
                let reason = obstacle.describe(&candidate.name);
                match piece.own.iter().filter(moved).count() {
                    0 => {}
                    1 => notes.push(format!("1 node is here because {reason}")),
                    count => notes.push(format!("{count} nodes are here because {reason}")),
                }
            }
        }
        notes
    }

    /// Each spare device copies all that one used device of its driver holds: the one with the
    /// fewest copies so far.
    fn replicate(
        &self,
        pieces: &[Piece],
        used: &[usize],
        partitions: &mut [Partition],
    ) -> Result<()> {
        let mut copies = vec![0; self.request.devices.len()];
        let mut logical_device = used.len();
        for spare in (0..copies.len()).filter(|device| !used.contains(device)) {
            let mut originals = used.to_vec();
            originals.sort_by_key(|&device| copies[device]);
            for original in originals {
                if self.can_stand_in(spare, original, pieces)? {
                    for partition in partitions.iter_mut().filter(|it| it.device == original) {
                        partition.replicas.push(Replica {
                            device: spare,
                            logical_device,
                        });
                    }
                    copies[original] += 1;
                    logical_device += 1;
                    break;
                }
            }
        }
        Ok(())
    }

    fn can_stand_in(&self, spare: usize, original: usize, pieces: &[Piece]) -> Result<bool> {
        let devices = self.request.devices;
        if devices[spare].driver != devices[original].driver {
            return Ok(false);
        }
        let mut bytes = 0u64;
        for piece in pieces.iter().filter(|piece| piece.device == original) {
            if !(piece.nodes.iter()).all(|&node| self.options.allowed[node].contains(spare)) {
                return Ok(false);
            }
            bytes = bytes.saturating_add(self.estimate(spare, piece)?);
        }
        Ok(devices[spare]
            .memory_bytes
            .is_none_or(|limit| bytes <= limit))
    }
}
