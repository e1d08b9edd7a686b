//! How many requests a model runs at once, and how many its callers should keep in flight.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use crate::config::{Hint, ModelConfig};
use crate::placement::Allotment;
use crate::plan::{Device, ModelPlan};

/// How many requests run at once: one a stream. Under `Throughput`, that holds for each device,
/// so that replicas, and the partitions of a pipeline, all have work.
///
/// `concurrency` tells how many runs an engine takes at once.
pub fn lanes(
    model: &ModelPlan,
    allotment: &Allotment,
    concurrency: impl Fn(&Device) -> usize,
) -> usize {
    let of_device = |device: &Device| {
        let streams = allotment.on(&device.name).streams.len();
        match device.is_engine() {
            true => streams.min(concurrency(device)),
            false => streams,
        }
    };
    let devices = model.partitions.iter().flat_map(|part| &part.devices);
    let each: BTreeMap<_, _> = devices.map(|d| (&d.name, of_device(d))).collect();
    let lanes = match (model.config.hint, model.config.streams) {
        (Hint::Throughput | Hint::CumulativeThroughput, None) => each.values().sum(),
        (_, Some(streams)) => streams.get().min(each.values().sum()),
        _ => each.values().copied().max().unwrap_or(1),
    };
    lanes.clamp(1, cap(&model.config))
}

/// How many requests of one row keep all `lanes` busy with full batches, as far as the queue
/// is sure to take them: at worst each lane runs a single one, and all the others wait.
pub fn optimal_requests(config: &ModelConfig, lanes: usize) -> usize {
    let each = config.batch.map_or(1, |batch| batch.max.get());
    let accepted = lanes.saturating_add(config.queue.max.get());
    lanes.saturating_mul(each).min(accepted).min(cap(config))
}

fn cap(config: &ModelConfig) -> usize {
    config.requests.map_or(usize::MAX, NonZeroUsize::get)
}
