//! The plan as JSON. Keys are only ever added.

use coreloom_abi::{CpuId, CpuSet};
use serde_json::{Map, Value, json};

use super::crossings;
use crate::placement::{Allotment, Team};
use crate::plan::{AutoPlan, PartitionPlan, Plan};

impl Plan {
    pub fn to_json(&self) -> Value {
        let placement = &self.placement;
        let models = self.models.iter().map(|(name, model)| {
            let got = &placement.models[name];
            let mut entry = allotment(got);
            entry["priority"] = json!(model.config.priority);
            entry["hint"] = json!(model.config.hint);
            entry["split"] = json!(model.splitter.choice.to_string());
            entry["reasons"] = json!([got.reasons.clone(), model.auto_reasons()].concat());
            if let Some(it) = &model.auto {
                entry["auto"] = auto(it);
            }
            let partitions = model.partitions.iter().zip(crossings(model));
            entry["partitions"] = partitions
                .map(|(part, sources)| partition(part, &sources, got))
                .collect();
            (name.clone(), entry)
        });
        let pools = self.pool_splitters.iter().map(|(name, splitter)| {
            let mut entry = allotment(&placement.pools[name]);
            entry["priority"] = json!(self.config.pools[name].priority);
            entry["split"] = json!(splitter.choice.to_string());
            (name.clone(), entry)
        });
        let unused = placement.unused.iter();
        let unused = unused.map(|it| json!({"cpus": list(&it.cpus), "reason": it.reason}));
        json!({
            "topology": self.topology.name,
            "cpus": list(&placement.machine.allowed()),
            "host_cpus": list(&placement.host_cpus),
            "unreserved_cpus": list(&placement.unreserved),
            "slots": placement.slots,
            "memory_bytes": self.memory_bytes,
            "weight_bytes": self.weight_bytes(),
            "notes": placement.notes,
            "models": models.collect::<Map<_, _>>(),
            "pools": pools.collect::<Map<_, _>>(),
            "unused": unused.collect::<Value>(),
        })
    }
}

fn auto(plan: &AutoPlan) -> Value {
    let devices = plan.routes.iter().map(|route| route.device.name.as_str());
    let lost = plan.losers.iter().map(|(it, why)| (it.clone(), json!(why)));
    json!({
        "candidates": plan.candidates,
        "devices": devices.collect::<Value>(),
        "lost": lost.collect::<Map<_, _>>(),
    })
}

fn list(cpus: &CpuSet) -> Vec<CpuId> {
    cpus.iter().collect()
}

fn streams(team: &Team) -> Vec<Vec<CpuId>> {
    let sets = team
        .streams
        .iter()
        .map(|s| s.cpus.iter().copied().collect());
    sets.map(|cpus| list(&cpus)).collect()
}

fn allotment(got: &Allotment) -> Value {
    json!({
        "cpus": list(&got.team.cpus),
        "threads": got.team.threads(),
        "pinned": got.pinned,
        "streams": streams(&got.team),
        "hold": got.hold,
        "place": got.place,
        "pool": got.pool,
        "reasons": got.reasons,
    })
}

fn partition(part: &PartitionPlan, sources: &[(usize, u64)], got: &Allotment) -> Value {
    let device = part.device();
    let replicas = part.replicas.iter().zip(&part.devices[1..]).map(|(replica, device)| {
        json!({"device": device.name, "logical_device": replica.logical_device})
    });
    let bytes = sources.iter().map(|it| it.1).fold(0, u64::saturating_add);
    let sources = sources
        .iter()
        .map(|(source, bytes)| json!({"partition": source, "bytes": bytes}));
    let cut = part
        .cut
        .as_ref()
        .map(|cut| json!({"node": cut.node, "op": cut.op, "reason": cut.reason, "bytes": bytes}));
    json!({
        "device": device.name,
        "driver": device.config.driver.name(),
        "logical_device": part.logical_device,
        "cpus": list(&got.on(&device.name).cpus),
        "memory_bytes": part.memory_bytes,
        "ops": part.ops,
        "cut": cut,
        "depends_on": sources.collect::<Value>(),
        "replicas": replicas.collect::<Value>(),
        "notes": part.notes,
    })
}
