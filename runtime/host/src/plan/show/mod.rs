//! The plan for people and for programs: text, JSON, SVG and DOT.

mod dot;
mod json;
mod svg;
mod text;

use coreloom_abi::Hold;

use super::PartitionPlan;
use crate::placement::{Allotment, counted};

/// "CPUs 0-3, exclusive, 2 threads".
fn summary(got: &Allotment) -> String {
    let cpus = if got.team.cpus.len() == 1 {
        "CPU"
    } else {
        "CPUs"
    };
    let hold = match (&got.pool, got.hold) {
        (Some(pool), _) => format!("in pool {pool:?}"),
        (None, Hold::Shared) => "shared".to_owned(),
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
