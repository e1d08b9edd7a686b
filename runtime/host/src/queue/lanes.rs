//! How many requests a model runs at once, and how many its callers should keep in flight.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use crate::config::{Batch, Hint, ModelConfig};
use crate::placement::Allotment;
use crate::plan::{Device, PartitionPlan};

/// How much of one model its devices take at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// How many requests, or batches, of one priority run at once.
    pub lanes: usize,
    /// The rows beyond which a batch gains nothing, if the devices say.
    pub best_batch: Option<NonZeroUsize>,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            lanes: 1,
            best_batch: None,
        }
    }
}

impl Capacity {
    /// One lane a stream. Under `Throughput`, that holds for each device, so that replicas, and
    /// the partitions of a pipeline, all have work.
    ///
    /// `concurrency` tells how many runs a device takes at once.
    pub fn new(
        config: &ModelConfig,
        partitions: &[PartitionPlan],
        allotment: &Allotment,
        concurrency: impl Fn(&Device) -> usize,
    ) -> Self {
        let of_device = |it: &Device| streams(config, allotment, it).min(concurrency(it));
        let devices = || partitions.iter().flat_map(|part| &part.devices);
        let each: BTreeMap<_, _> = devices().map(|d| (&d.name, of_device(d))).collect();
        let lanes = match (config.hint, config.streams) {
            (Hint::Throughput | Hint::CumulativeThroughput, None) => each.values().sum(),
            (_, Some(streams)) => streams.get().min(each.values().sum()),
            _ => each.values().copied().max().unwrap_or(1),
        };
        Self {
            lanes: lanes.clamp(1, cap(config)),
            best_batch: devices().filter_map(|device| best_batch(device)).max(),
        }
    }

    /// What an engine's datasheet promises before anything is compiled.
    pub(crate) fn stated(config: &ModelConfig, device: &Device) -> Option<Self> {
        Some(Self {
            lanes: stated_streams(config, device)?,
            best_batch: best_batch(device),
        })
    }

    /// That of two replicas, which share one queue.
    pub(crate) fn beside(self, other: Self) -> Self {
        Self {
            lanes: self.lanes + other.lanes,
            best_batch: self.best_batch.zip(other.best_batch).map(|(a, b)| a.max(b)),
        }
    }

    pub(super) fn lanes_under(self, config: &ModelConfig) -> usize {
        self.lanes.min(cap(config))
    }

    pub(super) fn batch_under(self, config: &ModelConfig) -> Option<Batch> {
        let mut batch = config.batch?;
        batch.max = batch.max.min(self.best_batch.unwrap_or(NonZeroUsize::MAX));
        Some(batch)
    }
}

/// How many runs a model gives `device` at once.
pub fn streams(config: &ModelConfig, allotment: &Allotment, device: &Device) -> usize {
    stated_streams(config, device).unwrap_or(allotment.on(&device.name).streams.len())
}

/// How many requests of one row keep all lanes busy with full batches, as far as the queue is
/// sure to take them: at worst each lane runs a single one, and all the others wait.
pub fn optimal_requests(config: &ModelConfig, capacity: Capacity) -> usize {
    let (lanes, batch) = (capacity.lanes, capacity.batch_under(config));
    let each = batch.map_or(1, |batch| batch.max.get());
    let accepted = lanes.saturating_add(config.queue.max.get());
    lanes.saturating_mul(each).min(accepted).min(cap(config))
}

fn stated_streams(config: &ModelConfig, device: &Device) -> Option<usize> {
    let range = (device.datasheet.streams.as_ref()).filter(|_| device.is_engine())?;
    Some(match (config.streams, config.hint) {
        (Some(asked), _) => asked.get().min(*range.end()),
        (None, Hint::Latency) => *range.start(),
        (None, _) => *range.end(),
    })
}

fn best_batch(device: &Device) -> Option<NonZeroUsize> {
    device.datasheet.best_batch.and_then(NonZeroUsize::new)
}

fn cap(config: &ModelConfig) -> usize {
    config.requests.map_or(usize::MAX, NonZeroUsize::get)
}
