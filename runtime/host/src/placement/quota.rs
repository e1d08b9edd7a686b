//! A cgroup's quota as slots for running threads.
//!
//! Placers see the whole machine. The host then makes only as many workers as there are slots:
//! one for each reserved core, and the rest for all the others. Such a worker is still named by
//! a CPU but is not pinned to it, since every container on the machine would pick the same one.

use std::collections::BTreeMap;

use coreloom_abi::{CpuId, CpuSet, Grant, Hold, Machine};

use super::round::{Question, Round};
use super::{counted, union};

/// The slots of `machine`, if they are fewer than its allowed CPUs.
pub fn slots(machine: &Machine) -> Option<usize> {
    let slots = (machine.quota_cpus? as usize).max(1);
    (slots < machine.allowed().len()).then_some(slots)
}

/// Whether a grant is of a number of cores, which under a quota is a number of slots.
pub fn reserves_slots(grant: &Grant) -> bool {
    grant.hold != Hold::Shared && !grant.exact
}

/// The first tenant for which no slot is left, and why.
pub fn shortage(question: &Question, round: &Round) -> Option<(usize, String)> {
    let machine = &question.ceiling.machine;
    let (slots, quota) = (slots(machine)?, machine.quota_cpus?);
    let own_grants = (round.grants.iter().enumerate())
        .filter(|(tenant, _)| round.pool_of(*tenant).is_none())
        .filter_map(|(tenant, grant)| Some((tenant, grant.as_ref()?)));
    let (reserving, others): (Vec<_>, Vec<_>) = own_grants.partition(|(_, g)| reserves_slots(g));

    let mut facts = format!("the quota of {quota} CPUs gives {}", counted(slots, "slot"));
    let (mut left, mut lent) = (slots, CpuSet::new());
    for (tenant, grant) in reserving {
        let cores = machine.one_per_core(&grant.cpus);
        if cores.len() > left {
            let needed = counted(cores.len(), "slot");
            return Some((tenant, format!("it needs {needed}; {facts}, free: {left}")));
        }
        left -= cores.len();
        facts += &format!(
            ", {:?} holds {}",
            question.tenants[tenant].label(),
            cores.len()
        );
        if grant.hold == Hold::Lent {
            lent |= &cores;
        }
    }
    let mut without = others
        .iter()
        .filter(|(_, grant)| grant.cpus.is_disjoint(&lent));
    let (tenant, _) = without.next().filter(|_| left == 0)?;
    Some((*tenant, format!("no slot is left; {facts}")))
}

/// Adds to the `reserved` workers until there are `slots`, sharing them out evenly among `wants`,
/// each of which gets one at least.
pub fn workers(machine: &Machine, slots: usize, reserved: CpuSet, wants: &[&CpuSet]) -> CpuSet {
    // The choosiest first, as the others can use what it picks.
    let mut wants = wants.to_vec();
    wants.sort_by_key(|&cpus| (cpus.len(), cpus));
    wants.dedup();
    let mut workers = reserved;
    loop {
        let has = |cpus: &CpuSet| (cpus & &workers).len();
        let open = wants.iter().filter(|cpus| !cpus.is_subset(&workers));
        let neediest = open.min_by_key(|cpus| has(cpus));
        let Some(cpus) = neediest.filter(|cpus| workers.len() < slots || has(cpus) == 0) else {
            return workers;
        };
        let busy_cores = machine.with_siblings(&workers);
        let fresh =
            (machine.cpus.iter()).filter(|c| cpus.contains(c.id) && !workers.contains(c.id));
        let best = fresh.min_by_key(|c| (busy_cores.contains(c.id), c.tier, c.node, c.l3, c.id));
        match best {
            Some(cpu) => workers.insert(cpu.id),
            None => return workers,
        }
    }
}

/// Where each of `workers` may run. `fences` are the workers and CPUs of each team whose CPUs were
/// named, and `held` is what those keep from others.
pub fn affinities(
    machine: &Machine,
    workers: &CpuSet,
    fences: &[(CpuSet, &CpuSet)],
    held: &CpuSet,
) -> BTreeMap<CpuId, CpuSet> {
    let affinity = |id: CpuId| {
        let own = fences.iter().filter(|(inside, _)| inside.contains(id));
        let fence = own.map(|(_, cpus)| (*cpus).clone()).reduce(|a, b| &a & &b);
        let kind = machine.cpu(id).map(|cpu| (cpu.class, cpu.straggler));
        let alike = machine.select(|cpu| cpu.allowed && Some((cpu.class, cpu.straggler)) == kind);
        (id, fence.unwrap_or_else(|| &alike - held))
    };
    workers.iter().map(affinity).collect()
}

/// The CPUs that any of `workers` may run on.
pub fn reach(affinities: &BTreeMap<CpuId, CpuSet>, workers: &CpuSet) -> CpuSet {
    union(workers.iter().filter_map(|id| affinities.get(&id)))
}
