//! Moves nodes on to later devices until each device's partitions fit its memory.

use coreloom_abi::{Error, Result};

use super::Splitter;
use super::layout::Piece;
use super::rules::{Obstacle, Options};

impl Splitter<'_> {
    pub(super) fn fit(&mut self) -> Result<()> {
        while let Some(device) = self.overfull(&self.options)? {
            self.options = self.shed(device)?;
        }
        Ok(())
    }

    /// The first device whose memory these options exceed.
    pub(super) fn overfull(&self, options: &Options) -> Result<Option<usize>> {
        for device in 0..self.request.devices.len() {
            if !self.fits(device, options)? {
                return Ok(Some(device));
            }
        }
        Ok(None)
    }

    fn fits(&self, device: usize, options: &Options) -> Result<bool> {
        match self.request.devices[device].memory_bytes {
            Some(limit) => Ok(self.usage(device, &self.layout(options)?)? <= limit),
            None => Ok(true),
        }
    }

    fn usage(&self, device: usize, pieces: &[Piece]) -> Result<u64> {
        let mut here = pieces.iter().filter(|piece| piece.device == device);
        here.try_fold(0u64, |sum, piece| {
            Ok(sum.saturating_add(self.estimate(device, piece)?))
        })
    }

    pub(super) fn estimate(&self, device: usize, piece: &Piece) -> Result<u64> {
        let name = &self.request.devices[device].name;
        (self.request.estimate)(device, &piece.graph(self.request.graph))
            .map_err(|error| error.context(format!("estimating memory on {name}")))
    }

    /// Options under which `device` has fewer nodes. It keeps the units that have nowhere else to
    /// go, and then as many of the others as fit, from the start of the graph.
    fn shed(&self, device: usize) -> Result<Options> {
        let mut movable: Vec<&[usize]> = (self.units.members.iter().map(Vec::as_slice))
            .filter(|nodes| self.options.choice(nodes[0]) == device)
            .filter(|nodes| self.options.allowed[nodes[0]].len() > 1)
            .collect();
        // These take memory only where their readers are, so they are the last to go.
        movable.sort_by_key(|nodes| !self.units.prepares_weights[nodes[0]]);
        let without = |units: &[&[usize]]| {
            let mut options = self.options.clone();
            for &node in units.iter().copied().flatten() {
                options.strike(node, device, Obstacle::Full);
            }
            options
        };
        if !self.fits(device, &without(&movable))? {
            return Err(self.too_large(device, &without(&movable))?);
        }
        let (mut fitting, mut too_many) = (0, movable.len());
        while too_many - fitting > 1 {
            let middle = fitting.midpoint(too_many);
            match self.fits(device, &without(&movable[middle..]))? {
                true => fitting = middle,
                false => too_many = middle,
            }
        }
        // A unit that would not fit even alone should not take the rest of the graph with it.
        let computing = movable.partition_point(|nodes| self.units.prepares_weights[nodes[0]]);
        let others = [
            &movable[computing.min(fitting)..fitting],
            &movable[too_many..],
        ]
        .concat();
        Ok(match self.fits(device, &without(&others))? {
            true => without(&movable[fitting..]),
            false => without(&movable[fitting..too_many]),
        })
    }

    fn too_large(&self, device: usize, options: &Options) -> Result<Error> {
        let candidate = &self.request.devices[device];
        let mib = |bytes: u64| bytes as f64 / f64::from(1 << 20);
        Ok(Error::new(format!(
            "the model does not fit: the nodes that only {name} can take need {:.2} MiB there, \
             and its memory is {:.2} MiB; raise `memory` of {name}, or add a device to `run_on`",
            mib(self.usage(device, &self.layout(options)?)?),
            mib(candidate.memory_bytes.unwrap_or_default()),
            name = candidate.name,
        )))
    }
}
