//! Writes a solution down: each tenant's teams and reasons, and the workers that they need.

use std::collections::BTreeMap;

use coreloom_abi::{CpuId, CpuSet, Grant, Hold};

use super::round::{Question, Refusal};
use super::search::Solution;
use super::streams::Streamer;
use super::tenant::Tenant;
use super::{Allotment, Placement, Team, counted, quota, union, unused};

/// A tenant with its grant.
struct Seat<'a> {
    tenant: &'a Tenant,
    grant: &'a Grant,
    /// The grant's CPUs that some device of the tenant can use.
    cpus: CpuSet,
    /// The part of `cpus` of each device that cannot use them all.
    device_cpus: Vec<(&'a String, CpuSet)>,
    allotment: Allotment,
}

pub fn placement(question: &Question, solution: &Solution) -> Placement {
    let ceiling = question.ceiling;
    let slots = quota::slots(&ceiling.machine);
    let seats = (0..question.tenants.len()).filter_map(|i| Seat::new(question, solution, i, slots));
    let mut seats: Vec<Seat> = seats.collect();
    arrange_all(question, &mut seats, slots);

    let held = union(seats.iter().map(|seat| &seat.allotment.held));
    let unreserved = &ceiling.allowed - &held;
    let homes = [&ceiling.host_cpus, &unreserved, &ceiling.allowed];
    let host_cpus = homes.into_iter().find(|cpus| !cpus.is_empty());
    let mut placement = Placement {
        machine: ceiling.machine.clone(),
        workers: settle_workers(question, &mut seats, slots, &held),
        slots,
        host_cpus: host_cpus.cloned().unwrap_or_default(),
        unreserved,
        notes: ceiling.notes.clone(),
        again_after: solution.round.again_after,
        ..Placement::default()
    };
    if let Some((slots, quota)) = slots.zip(ceiling.machine.quota_cpus) {
        let slots = counted(slots, "slot");
        let note = format!("the quota of {quota} CPUs gives {slots} for running threads");
        placement.notes.push(note);
    }
    for Seat {
        tenant, allotment, ..
    } in seats
    {
        match tenant.is_pool {
            true => placement.pools.insert(tenant.name.clone(), allotment),
            false => placement.models.insert(tenant.name.clone(), allotment),
        };
    }
    placement.unused = unused::explain(ceiling, &placement);
    placement
}

impl<'a> Seat<'a> {
    fn new(
        question: &'a Question,
        solution: &'a Solution,
        index: usize,
        slots: Option<usize>,
    ) -> Option<Self> {
        let (tenant, round) = (&question.tenants[index], &solution.round);
        let (grant, place) = (
            round.grants[index].as_ref()?,
            round.choice(index)?.to_string(),
        );
        let cpus = tenant.usable(&grant.cpus);
        let limited = tenant
            .limited_devices()
            .map(|(name, own)| (name, own & &cpus));
        let device_cpus = limited.filter(|(_, part)| *part != cpus).collect();

        let passed_over = solution.passed_over[index].iter().enumerate();
        let passed_over = passed_over.map(|(n, why)| fell_back(question, index, n, why));
        let mut reasons: Vec<String> = passed_over.collect();
        let overridden = tenant.overridden_by.as_ref();
        reasons.extend(overridden.map(|variable| format!("{variable} overrides its `place`")));
        let pool = round
            .pool_of(index)
            .map(|pool| question.tenants[pool].name.clone());
        let mut lines = grant.reason.lines().filter(|_| pool.is_none());
        let unexplained = pool
            .as_ref()
            .map_or("no reason given", |_| "the CPUs of that pool");
        reasons.push(format!("{place}: {}", lines.next().unwrap_or(unexplained)));
        reasons.extend(lines.map(str::to_owned));
        for (device, own) in tenant.limited_devices() {
            reasons.push(format!(
                "its device {device:?} has `cpus` {own}, and so runs on {}",
                own & &cpus
            ));
        }

        let pinned = slots.is_none() || grant.exact || tenant.limited_devices().next().is_some();
        let holds =
            grant.hold != Hold::Shared && pool.is_none() && (slots.is_none() || grant.exact);
        let held = holds.then(|| question.ceiling.machine.with_siblings(&grant.cpus));
        let allotment = Allotment {
            hold: grant.hold,
            held: held.unwrap_or_default(),
            pinned,
            place,
            pool,
            reasons,
            granted: grant.cpus.clone(),
            beyond_devices: &grant.cpus - &cpus,
            exact: grant.exact,
            ..Allotment::default()
        };
        Some(Self {
            tenant,
            grant,
            cpus,
            device_cpus,
            allotment,
        })
    }

    /// Makes its teams from those of its CPUs that are `open` to workers.
    fn arrange(&mut self, streamer: &mut Streamer, open: &CpuSet, lent: &CpuSet) {
        let mut team = |cpus: &CpuSet| {
            let working = Some(cpus & open).filter(|working| !working.is_empty());
            let working = working.as_ref().unwrap_or(cpus);
            let mut arranged = streamer.arrange(self.tenant, self.grant, working);
            for stream in &mut arranged.streams {
                stream.borrowed = &stream.cpus.iter().copied().collect() & lent;
            }
            let team = Team {
                cpus: arranged.node.unwrap_or_else(|| cpus.clone()),
                streams: arranged.streams,
            };
            (team, arranged.reason)
        };
        let allotment = &mut self.allotment;
        let (whole, reason) = team(&self.cpus);
        allotment.team = whole;
        allotment.reasons.push(reason);
        let borrowed = &allotment.team.workers() & lent;
        if !borrowed.is_empty() {
            allotment
                .reasons
                .push(format!("it borrows {borrowed} while the owner is idle"));
        }
        for (device, cpus) in &self.device_cpus {
            let (part, _) = team(cpus);
            allotment.team.cpus |= &part.cpus;
            allotment.device_teams.insert((*device).clone(), part);
        }
    }

    fn teams(&self) -> impl Iterator<Item = &Team> {
        let allotment = &self.allotment;
        std::iter::once(&allotment.team).chain(allotment.device_teams.values())
    }

    /// The sets of CPUs in each of which it needs a worker.
    fn wants(&self) -> impl Iterator<Item = &CpuSet> {
        std::iter::once(&self.cpus).chain(self.device_cpus.iter().map(|(_, cpus)| cpus))
    }
}

fn fell_back(question: &Question, tenant: usize, alternative: usize, why: &Refusal) -> String {
    let place = &question.tenants[tenant].alternatives[alternative];
    if why.tenant == tenant {
        return format!("not {place}: {}", why.reason);
    }
    let other = &question.tenants[why.tenant];
    let its_place = &other.alternatives[why.alternative];
    format!(
        "not {place}, since {other} could not then have {its_place}: {}",
        why.reason
    )
}

/// Owners go first, because borrowers may use only the workers that owners can take back.
fn arrange_all(question: &Question, seats: &mut [Seat], slots: Option<usize>) {
    let machine = &question.ceiling.machine;
    let mut open = match slots {
        None => question.ceiling.allowed.clone(),
        Some(slots) => {
            let (reserving, others): (Vec<_>, Vec<_>) = seats
                .iter()
                .partition(|seat| quota::reserves_slots(seat.grant));
            let reserved = machine.one_per_core(&union(reserving.iter().map(|s| &s.grant.cpus)));
            let wants: Vec<&CpuSet> = others.iter().flat_map(|seat| seat.wants()).collect();
            quota::workers(machine, slots, reserved, &wants)
        }
    };
    let mut streamer = Streamer::new(machine, slots);
    let (mut lent, mut lent_cores) = (CpuSet::new(), CpuSet::new());
    for owner in seats
        .iter_mut()
        .filter(|seat| seat.grant.hold != Hold::Shared)
    {
        owner.arrange(&mut streamer, &open, &CpuSet::new());
        if owner.grant.hold == Hold::Lent {
            lent_cores |= &machine.with_siblings(&owner.grant.cpus);
            lent |= &owner.allotment.team.workers();
        }
    }
    open -= &(&lent_cores - &lent);
    for sharer in seats
        .iter_mut()
        .filter(|seat| seat.grant.hold == Hold::Shared)
    {
        sharer.arrange(&mut streamer, &open, &lent_cores);
    }
}

/// Every worker with its affinity. Under a quota, that also decides where unpinned teams run.
fn settle_workers(
    question: &Question,
    seats: &mut [Seat],
    slots: Option<usize>,
    held: &CpuSet,
) -> BTreeMap<CpuId, CpuSet> {
    let all: Vec<CpuSet> = seats
        .iter()
        .flat_map(Seat::teams)
        .map(Team::workers)
        .collect();
    let workers = union(&all);
    if slots.is_none() {
        return workers
            .iter()
            .map(|id| (id, CpuSet::from_iter([id])))
            .collect();
    }
    let pinned = seats
        .iter()
        .filter(|seat| seat.allotment.pinned)
        .flat_map(Seat::teams);
    let fences: Vec<_> = pinned.map(|team| (team.workers(), &team.cpus)).collect();
    let affinities = quota::affinities(&question.ceiling.machine, &workers, &fences, held);
    for Seat {
        grant, allotment, ..
    } in seats
    {
        let slots = counted(allotment.team.workers().len(), "slot");
        let mut reason = match quota::reserves_slots(grant) {
            true => format!("under the quota it holds {slots} in place of cores"),
            false => format!("under the quota it shares {slots}"),
        };
        if !allotment.pinned {
            allotment.team.cpus = quota::reach(&affinities, &allotment.team.workers());
            reason += ", not pinned, since every container would pick the same CPUs";
        }
        allotment.reasons.push(reason);
    }
    affinities
}
