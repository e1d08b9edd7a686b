//! The plan for people and for programs: text, JSON, SVG and DOT.

mod dot;
mod json;
mod svg;
mod text;

use coreloom_abi::Hold;

use super::{ModelPlan, PartitionPlan};
use crate::placement::{Allotment, counted};

/// "2 threads on CPUs 0-3, exclusive".
fn summary(got: &Allotment) -> String {
    let cpus = if got.team.cpus.len() == 1 {
        "CPU"
    } else {
        "CPUs"
    };
    let hold = match (&got.pool, got.hold) {
        (Some(pool), _) => format!("in pool {pool:?}"),
        (None, Hold::Shared) => "shared".to_owned(),
        (None, Hold::Exclusive) if got.held.is_empty() => "in slots of its own".to_owned(),
        (None, Hold::Exclusive) => "exclusive".to_owned(),
        (None, Hold::Lent) => "lent while idle".to_owned(),
    };
    let threads = counted(
        got.team.threads(),
        if got.pinned {
            "thread"
        } else {
            "unpinned thread"
        },
    );
    format!("{threads} on {cpus} {}, {hold}", got.team.cpus)
}

/// "Conv×53", the commonest operator first.
fn operators(part: &PartitionPlan) -> Vec<String> {
    let mut ops: Vec<_> = part.ops.iter().collect();
    ops.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    ops.iter()
        .map(|(op, count)| format!("{op}×{count}"))
        .collect()
}

/// "cpu (logical device 0)", for its device and then for each replica.
fn devices(part: &PartitionPlan) -> Vec<String> {
    let replicas = part.replicas.iter().map(|replica| replica.logical_device);
    let logical = std::iter::once(part.logical_device).chain(replicas);
    let pairs = part.devices.iter().zip(logical);
    pairs
        .map(|(device, id)| format!("{} (logical device {id})", device.name))
        .collect()
}

/// For each partition, the earlier ones that it reads from and the bytes that cross from each, at
/// the model's `shapes`. A dimension that those leave open counts as 1.
fn crossings(model: &ModelPlan) -> Vec<Vec<(usize, u64)>> {
    let shapes = model
        .input_shapes
        .as_ref()
        .filter(|_| model.partitions.len() > 1);
    let shaped = shapes.and_then(|shapes| model.graph.with_input_shapes(shapes).ok());
    let graph = shaped.as_ref().unwrap_or(&model.graph);
    let crossing = |part: &PartitionPlan, source: usize| {
        let made_there = &model.partitions[source].outputs;
        let values = part.inputs.iter().filter(|id| made_there.contains(id));
        let sizes = values.map(|&id| graph[id].least_bytes());
        (source, sizes.fold(0, u64::saturating_add))
    };
    let sources = |part: &PartitionPlan| {
        let sources = part.depends_on.iter();
        sources.map(|it| crossing(part, it.partition)).collect()
    };
    model.partitions.iter().map(sources).collect()
}
