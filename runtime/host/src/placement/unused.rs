//! Says why no worker runs on a CPU.

use super::ceiling::Ceiling;
use super::{Placement, Unused, union};

/// Each online CPU without a worker, under the first reason that fits it.
pub fn explain(ceiling: &Ceiling, placement: &Placement) -> Vec<Unused> {
    let machine = &ceiling.machine;
    let (online, busy) = (machine.select(|_| true), union(placement.workers.values()));
    let models = placement
        .models
        .iter()
        .map(|(name, got)| (format!("{name:?}"), got));
    let pools = placement
        .pools
        .iter()
        .map(|(name, got)| (format!("pool {name:?}"), got));
    let tenants: Vec<_> = models.chain(pools).collect();

    let mut causes = vec![
        (
            &online - &ceiling.inherited,
            "outside the process's mask or cpuset".to_owned(),
        ),
        (
            &online - &ceiling.allowed,
            format!("outside {}", ceiling.narrowed_by),
        ),
        (
            ceiling.host_cpus.clone(),
            "kept for the host by `host_cpus`".to_owned(),
        ),
    ];
    for (name, got) in &tenants {
        let reason = format!("given to {name}, but outside the `cpus` of its devices");
        causes.push((got.beyond_devices.clone(), reason));
    }
    let siblings = machine.with_siblings(&busy);
    for (name, got) in tenants.iter().filter(|(_, got)| !got.held.is_empty()) {
        causes.push((
            &got.held & &siblings,
            format!("idle SMT siblings on the cores that {name} holds"),
        ));
        causes.push((
            got.held.clone(),
            format!("held by {name}, whose streams do not need them"),
        ));
    }
    let granted = union(tenants.iter().map(|(_, got)| &got.granted));
    let rest = [
        (
            &siblings & &granted,
            "SMT siblings of cores that run one thread each",
        ),
        (granted, "given out, but the streams keep to other cores"),
        (
            machine.select(|cpu| cpu.straggler),
            "so slow that they are used only when asked for",
        ),
        (online.clone(), "nobody asked for them"),
    ];
    causes.extend(rest.map(|(cpus, reason)| (cpus, reason.to_owned())));

    let mut left = &online - &busy;
    let mut unused = Vec::new();
    for (cpus, reason) in causes {
        let cpus = &cpus & &left;
        if !cpus.is_empty() {
            left -= &cpus;
            unused.push(Unused { cpus, reason });
        }
    }
    unused
}
