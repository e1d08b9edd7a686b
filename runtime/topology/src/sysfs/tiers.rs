//! Sorts CPUs into tiers, and gives each tier its class and its speed.
//!
//! No one signal works everywhere: clocks differ by 18% inside one design and by 3% between two,
//! and firmware ratings can be flat on a hybrid or spread widely on a uniform part. So CPUs are
//! first sorted by what they *are*, and only a wide gap in speed then splits a design. A signal
//! counts only if every CPU has it, so a missing file can join tiers but never invent one.

use std::collections::BTreeMap;

use coreloom_abi::{CoreClass, CpuId, CpuSet};

use super::cpu_folder;
use super::cpuinfo::{CpuInfo, Part};
use super::files::Files;
use super::groups::Level;
use crate::Tier;

/// Neighbouring speed bins are closer than this; Zen 4c and Zen 5c are at 0.65 to 0.75 of the
/// cores that they otherwise look like.
const GAP: f64 = 0.8;
/// Low-power cores below this share of the top clock hold a loop up more than they help it.
const STRAGGLER: f64 = 0.6;
/// What a small core does in a cycle, relative to a large one, where nothing better is known.
const SMALL_CORE: f64 = 0.6;

/// Which of the performance counter units of a hybrid Intel part counts a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Pmu {
    Core,
    Atom,
    LowPower,
}

/// What Linux says about one CPU.
#[derive(Clone, Copy)]
struct Signals {
    id: CpuId,
    pmu: Option<Pmu>,
    part: Option<Part>,
    l1d_kib: Option<u32>,
    has_l3: bool,
    has_l2: bool,
    capacity: Option<f64>,
    highest_perf: Option<f64>,
    max_khz: Option<f64>,
}

type Rating = fn(&Signals) -> Option<f64>;
type Group<'a> = Vec<&'a Signals>;

pub(super) fn read(
    files: &Files,
    info: &CpuInfo,
    caches: &[Level; 3],
    cores: &[CpuSet],
    online: &CpuSet,
) -> Vec<Tier> {
    let mut cpus = read_signals(files, info, caches, online);
    drop_if_partial(files, &mut cpus, "core type", |cpu| &mut cpu.pmu);
    drop_if_partial(files, &mut cpus, "part number", |cpu| &mut cpu.part);
    drop_if_partial(files, &mut cpus, "L1 size", |cpu| &mut cpu.l1d_kib);
    drop_if_partial(files, &mut cpus, "capacity", |cpu| &mut cpu.capacity);
    drop_if_partial(files, &mut cpus, "rating", |cpu| &mut cpu.highest_perf);
    drop_if_partial(files, &mut cpus, "clock", |cpu| &mut cpu.max_khz);
    classify(&alike_within_cores(&cpus, cores), cores)
}

/// A core is in one tier, so its first CPU speaks for its siblings. `cpus` is sorted.
fn alike_within_cores(cpus: &[Signals], cores: &[CpuSet]) -> Vec<Signals> {
    let of_core = |core: &CpuSet| {
        let first = cpus[cpus.partition_point(|cpu| Some(cpu.id) < core.first())];
        Vec::from_iter(core.iter().map(|id| Signals { id, ..first }))
    };
    cores.iter().flat_map(of_core).collect()
}

fn read_signals(
    files: &Files,
    info: &CpuInfo,
    caches: &[Level; 3],
    online: &CpuSet,
) -> Vec<Signals> {
    let pmus = [
        ("cpu_core", Pmu::Core),
        ("cpu_atom", Pmu::Atom),
        ("cpu_lowpower", Pmu::LowPower),
    ]
    .map(|(name, pmu)| (files.list(&format!("sys/devices/{name}/cpus")), pmu));
    let (with_l2, with_l3) = (caches[1].cpus(), caches[2].cpus());
    let numbered_alike = online.is_subset(&info.processors);
    let signals = |id: CpuId| {
        let path = |name: &str| format!("{}/{name}", cpu_folder(id));
        let rating = |name: &str| {
            files
                .number::<u32>(&path(name))
                .filter(|&n| n > 0)
                .map(f64::from)
        };
        let counts =
            |(cpus, _): &&(Option<CpuSet>, Pmu)| cpus.as_ref().is_some_and(|c| c.contains(id));
        let midr = files.parsed(
            &path("regs/identification/midr_el1"),
            "an id",
            Part::from_midr,
        );
        Signals {
            id,
            pmu: pmus.iter().find(counts).map(|(_, pmu)| *pmu),
            part: midr.or(info.parts.get(&id).copied().filter(|_| numbered_alike)),
            l1d_kib: caches[0].kib(id),
            has_l2: with_l2.contains(id),
            has_l3: with_l3.contains(id),
            capacity: rating("cpu_capacity"),
            highest_perf: rating("acpi_cppc/highest_perf"),
            max_khz: rating("cpufreq/cpuinfo_max_freq"),
        }
    };
    online.iter().map(signals).collect()
}

fn drop_if_partial<T>(
    files: &Files,
    cpus: &mut [Signals],
    name: &str,
    signal: fn(&mut Signals) -> &mut Option<T>,
) {
    let lacking = |cpu: &mut Signals| signal(cpu).is_none().then_some(cpu.id);
    let without: CpuSet = cpus.iter_mut().filter_map(lacking).collect();
    if !without.is_empty() && without.len() < cpus.len() {
        files.remark(format!(
            "no {name} is given for CPUs {without}, so that of the others is not used to tell cores apart"
        ));
        cpus.iter_mut().for_each(|cpu| *signal(cpu) = None);
    }
}

fn classify(cpus: &[Signals], cores: &[CpuSet]) -> Vec<Tier> {
    let mut groups = split_by(cpus.iter().collect(), |cpu| {
        (cpu.pmu, cpu.part, cpu.l1d_kib)
    });
    for rating in [|cpu| cpu.max_khz, |cpu| cpu.capacity] as [Rating; 2] {
        groups = (groups.into_iter())
            .flat_map(|group| split_at_gaps(group, rating))
            .collect();
    }
    let mut ranked = rank(groups);

    // The fastest design is never low-power, so neither is any core of a uniform machine.
    let any_l3 = cpus.iter().any(|cpu| cpu.has_l3);
    let low_power = |cpu: &Signals| any_l3 && cpu.has_l2 && !cpu.has_l3;
    let mut slowest = Vec::new();
    for (group, speed) in ranked.iter_mut().skip(1) {
        slowest.push((group.extract_if(.., |cpu| low_power(cpu)).collect(), *speed));
    }
    let has_cpus = |(group, _): &(Group, f64)| !group.is_empty();
    ranked.retain(has_cpus);
    slowest.retain(has_cpus);

    let (top, top_speed) = &ranked[0];
    let bottom_speed = ranked[ranked.len() - 1].1;
    let tier = |group: &Group, speed: f64, class| Tier {
        cpus: group.iter().map(|cpu| cpu.id).collect(),
        class,
        speed: hundredths(speed / top_speed).clamp(0.01, 1.0),
        ghz: mean(group, |cpu| cpu.max_khz).map(|khz| hundredths(khz / 1e6).max(0.01)),
        straggler: false,
        costs: Default::default(),
    };
    let mut tiers = Vec::new();
    for (index, (group, speed)) in ranked.iter().enumerate() {
        // Between ARM's prime and little cores, the middle ones go with those they are nearer to.
        let large = !is_small(group) && top_speed / speed < speed / bottom_speed;
        let class = match index == 0 || large {
            true => CoreClass::Performance,
            false => CoreClass::Efficient,
        };
        tiers.push(tier(group, *speed, class));
    }
    for (group, speed) in &slowest {
        let mut tier = tier(group, *speed, CoreClass::LowPower);
        let clocks = mean(group, |cpu| cpu.max_khz).zip(mean(top, |cpu| cpu.max_khz));
        let pace = clocks.map_or(tier.speed, |(own, top)| own / top);
        let own_cores = cores.iter().filter(|core| core.is_subset(&tier.cpus));
        tier.straggler = pace < STRAGGLER && own_cores.count() * 2 < cores.len();
        tiers.push(tier);
    }
    tiers
}

fn split_by<K: Ord>(group: Group<'_>, key: fn(&Signals) -> K) -> Vec<Group<'_>> {
    let mut groups = BTreeMap::<K, Group>::new();
    for cpu in group {
        groups.entry(key(cpu)).or_default().push(cpu);
    }
    groups.into_values().collect()
}

fn split_at_gaps(mut group: Group<'_>, rating: Rating) -> Vec<Group<'_>> {
    let value = |cpu: &Signals| rating(cpu).unwrap_or(1.0);
    group.sort_by(|a, b| value(b).total_cmp(&value(a)));
    let bins = group.chunk_by(|faster, slower| value(slower) >= GAP * value(faster));
    bins.map(<[_]>::to_vec).collect()
}

/// The groups with their speeds, in any unit, fastest first.
fn rank(groups: Vec<Group<'_>>) -> Vec<(Group<'_>, f64)> {
    // Capacity and the firmware's rating allow for the work done in a cycle, unless they are flat.
    let rated = |rating: Rating| {
        let speeds: Vec<f64> = groups
            .iter()
            .map(|g| mean(g, rating))
            .collect::<Option<_>>()?;
        let spread = |a: &f64| speeds.iter().any(|b| a / b > 1.05);
        speeds.iter().any(spread).then_some(speeds)
    };
    let largest_l1 = groups.iter().map(|group| group[0].l1d_kib).max().flatten();
    let by_clock = |group: &Group| {
        let small = is_small(group) || group[0].l1d_kib < largest_l1;
        mean(group, |cpu| cpu.max_khz).unwrap_or(1.0) * if small { SMALL_CORE } else { 1.0 }
    };
    let speeds = (rated(|cpu| cpu.capacity).or_else(|| rated(|cpu| cpu.highest_perf)))
        .unwrap_or_else(|| groups.iter().map(by_clock).collect());
    let mut ranked: Vec<_> = groups.into_iter().zip(speeds).collect();
    ranked.sort_by(|(a, x), (b, y)| a[0].pmu.cmp(&b[0].pmu).then(y.total_cmp(x)));
    ranked
}

fn is_small(group: &Group) -> bool {
    group[0].pmu > Some(Pmu::Core) || group[0].part.is_some_and(Part::is_little)
}

fn mean(group: &Group, rating: Rating) -> Option<f64> {
    let sum: Option<f64> = group.iter().map(|cpu| rating(cpu)).sum();
    Some(sum? / group.len() as f64)
}

fn hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}
