//! `Reserved`: whole cores, kept from everybody else or lent while idle.

#![forbid(unsafe_code)]

mod pick;

use std::cmp::Reverse;
use std::num::NonZeroUsize;

use coreloom_abi::{
    CoreClass, CpuSet, Demand, Grant, Hold, Machine, PlaceAnswer, PlaceRequest, Placer, Plugin,
    Result,
};
use serde::Deserialize;

use pick::Core;

coreloom_abi::export!(Reserved: placer);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Reserved {
    cores: NonZeroUsize,
    class: Option<CoreClass>,
    #[serde(default)]
    lend: bool,
}

impl Plugin for Reserved {
    const NAME: &str = "Reserved";
    const SUMMARY: &str = "whole cores, close together, that nobody else runs on";
    const OPTIONS: &str = "\
cores: how many (required)
class: only cores of this class (Performance, Efficient or LowPower)
lend: let shared models use them while the owner is idle (false)";
}

impl Placer for Reserved {
    const PRECEDENCE: i32 = 200;

    fn place(request: &PlaceRequest<'_, Self>) -> Result<PlaceAnswer> {
        let (machine, demands) = (&request.machine, &request.demands);
        let mut order: Vec<usize> = (0..demands.len()).collect();
        let by_priority = serve(request, &order);
        let is_compact = |grant: &Result<Grant, String>| {
            (grant.as_ref()).is_ok_and(|grant| pick::spread(machine, &grant.cpus) == [1, 1])
        };
        if by_priority.iter().all(is_compact) {
            return Ok(PlaceAnswer::new(by_priority));
        }
        // Small reservations may have broken up every cache that a large one fits in.
        order.sort_by_key(|&index| Reverse(demands[index].options.cores));
        let largest_first = serve(request, &order);
        // A model that could live anywhere may have taken the only cores that suit another.
        order.sort_by_cached_key(|&i| candidates(machine, &request.free, &demands[i]).len());
        let others = [largest_first, serve(request, &order)].into_iter();
        let complete = others.filter(|grants| grants.iter().all(Result::is_ok));
        let answers = std::iter::once(by_priority).chain(complete);
        let best = answers.min_by_key(|grants| shortfall(machine, grants));
        Ok(PlaceAnswer::new(best.unwrap_or_default()))
    }
}

/// The least is best: no refusal, then the fastest cores for the highest priorities, and then the
/// fewest nodes and caches.
fn shortfall(machine: &Machine, grants: &[Result<Grant, String>]) -> impl Ord + use<> {
    let sets = || grants.iter().flatten().map(|grant| &grant.cpus);
    let tiers = |cpus: &CpuSet| {
        let cores = machine.one_per_core(cpus);
        let cores = cores.iter().filter_map(|id| machine.cpu(id));
        cores.map(|cpu| cpu.tier).sum::<u32>()
    };
    let spread = |level: usize| sets().map(move |cpus| pick::spread(machine, cpus)[level]);
    (
        grants.iter().any(Result::is_err),
        sets().map(tiers).collect::<Vec<_>>(),
        [0, 1].map(|level| spread(level).sum::<usize>()),
    )
}

/// Lets the demands choose in `order`, and answers in theirs.
fn serve(request: &PlaceRequest<'_, Reserved>, order: &[usize]) -> Vec<Result<Grant, String>> {
    let mut free = request.free.clone();
    let mut grants = vec![Err(String::new()); order.len()];
    for &index in order {
        grants[index] = grant(&request.machine, &free, &request.demands[index]);
        if let Ok(grant) = &grants[index] {
            free -= &request.machine.with_siblings(&grant.cpus);
        }
    }
    grants
}

/// The cores that suit `demand`, and of which every allowed CPU is free.
fn candidates<'m>(
    machine: &'m Machine,
    free: &CpuSet,
    demand: &Demand<'_, Reserved>,
) -> Vec<Core<'m>> {
    let touched = machine.with_siblings(&(&machine.allowed() - free));
    let fast = &demand.usable & &machine.select(|cpu| !cpu.straggler);
    let suitable = match demand.options.class {
        Some(class) => &demand.usable & &machine.select(|cpu| cpu.class == class),
        None if fast.is_empty() => demand.usable.clone(),
        None => fast,
    };
    let cores = machine.group_by(&(&suitable - &touched), |cpu| cpu.core);
    let core = |cpus: CpuSet| {
        let first = machine.cpu(cpus.first()?)?;
        Some(Core { first, cpus })
    };
    cores.into_values().filter_map(core).collect()
}

fn grant(machine: &Machine, free: &CpuSet, demand: &Demand<'_, Reserved>) -> Result<Grant, String> {
    let Reserved { cores, class, lend } = *demand.options;
    let cores_of_class = |count: usize| {
        let class = class.map(|class| format!(" {class:?}")).unwrap_or_default();
        format!(
            "{count} whole{class} core{}",
            if count == 1 { "" } else { "s" }
        )
    };
    let wanted = cores_of_class(cores.get());
    let found = candidates(machine, free, demand);
    if found.len() < cores.get() {
        let slow = &(free & &demand.usable) & &machine.select(|cpu| cpu.straggler);
        let mut refusal = format!("it needs {wanted} and can have {}", found.len());
        if class.is_none() && !slow.is_empty() && !found.iter().any(|core| core.first.straggler) {
            refusal += &format!(" (the very slow {slow} must be asked for by class)");
        }
        return Err(refusal);
    }
    let (cpus, closeness) = pick::closest(machine, found, cores.get());
    let (hold, terms) = match lend {
        true => (Hold::Lent, "lent to others while it is idle"),
        false => (Hold::Exclusive, "kept from everybody else"),
    };
    let reason = format!("{wanted}{closeness}, {terms}");
    Ok(Grant::new(cpus, hold, reason))
}
