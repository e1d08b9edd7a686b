//! What holds for any config on any machine, tried on seeded random ones.

use std::cmp::Reverse;

use coreloom::config::{Environment, Hint};
use coreloom::{Config, CpuId, CpuSet};
use coreloom_abi::{CacheId, CoreClass, CoreId, Cpu, Hold, Machine, NodeId, PackageId};
use coreloom_host::placement::{Allotment, Placement, Solver};
use coreloom_host::plugins::Registry;
use fastrand::Rng;

use super::{config_text, workers};

const SEEDS: u64 = 1500;
const CLASSES: [CoreClass; 3] = [
    CoreClass::Performance,
    CoreClass::Efficient,
    CoreClass::LowPower,
];

#[test]
fn every_placement_is_legal_explained_and_the_same_in_any_order() {
    let mut placed = 0;
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let machine = random_machine(rng);
        let (host, mut models) = random_config(rng, &machine);
        let config = parse(&host, &models);
        let result = place(&config, &machine);
        rng.shuffle(&mut models);
        assert_eq!(
            place(&parse(&host, &models), &machine),
            result,
            "seed {seed}"
        );
        if let Ok(placement) = result {
            let verdict = std::panic::catch_unwind(|| {
                check_ceiling(&config, &machine, &placement);
                check_holds(&config, &placement);
                check_streams(&config, &placement);
            });
            assert!(
                verdict.is_ok(),
                "seed {seed}: {host} {models:#?}\n{placement:?}"
            );
            placed += 1;
        }
    }
    assert!((SEEDS / 3..SEEDS * 9 / 10).contains(&placed), "{placed}");
}

#[test]
fn the_alternatives_taken_are_the_first_combination_that_works() {
    let mut fell_back = 0;
    for seed in 0..SEEDS / 5 {
        let rng = &mut Rng::with_seed(seed);
        let machine = random_machine(rng);
        let (host, models) = random_config(rng, &machine);
        let mut config = parse(&host, &models);
        for pool in config.pools.values_mut() {
            pool.place.truncate(1);
        }
        let taken = |config: &Config| {
            let models = place(config, &machine).ok()?.models.into_values();
            Some(models.map(|got| (got.place, got.team)).collect::<Vec<_>>())
        };
        let combinations = combinations(&config);
        let first = combinations.iter().position(|one| taken(one).is_some());
        let expected = first.and_then(|first| taken(&combinations[first]));
        assert_eq!(taken(&config), expected, "seed {seed}");
        fell_back += u64::from(first > Some(0));
    }
    assert!(fell_back > SEEDS / 50, "{fell_back}");
}

/// `config` with one alternative for each model, in every way, the best first.
fn combinations(config: &Config) -> Vec<Config> {
    let mut models: Vec<_> = config.models.iter().collect();
    models.sort_by_key(|(_, model)| Reverse(model.priority));
    let mut all = vec![config.clone()];
    for (name, model) in models {
        let choose = |config: Config| {
            model.place.iter().map(move |place| {
                let mut config = config.clone();
                config.models.get_mut(name).unwrap().place = vec![place.clone()];
                config
            })
        };
        all = all.into_iter().flat_map(choose).collect();
    }
    all
}

fn parse(host: &str, models: &[(&str, String)]) -> Config {
    let models: Vec<_> = models.iter().map(|(name, its)| (*name, &**its)).collect();
    config_text(host, &models).parse().unwrap()
}

fn place(config: &Config, machine: &Machine) -> Result<Placement, String> {
    let (plugins, environment) = (coreloom::built_in_plugins(), Environment::default());
    let mut registry = Registry::new(config, &plugins, &environment).unwrap();
    let solver = Solver::new(config, &mut registry, &environment).unwrap();
    solver.place(machine).map_err(|error| {
        let message = error.message();
        assert!(!message.contains("the scheduler"), "{message}");
        message.to_owned()
    })
}

fn tenants(placement: &Placement) -> impl Iterator<Item = (&String, &Allotment)> {
    placement.models.iter().chain(&placement.pools)
}

fn check_ceiling(config: &Config, machine: &Machine, placement: &Placement) {
    let inherited = machine.allowed();
    let ceiling = config.cpus.as_ref().unwrap_or(&inherited) & &inherited;
    assert!(!placement.host_cpus.is_empty() && placement.host_cpus.is_subset(&ceiling));
    for (name, got) in tenants(placement) {
        assert!(got.team.threads() > 0 && !got.reasons.is_empty(), "{name}");
        assert!(got.team.cpus.is_subset(&ceiling), "{name}");
        for worker in got.team.workers().iter() {
            let affinity = &placement.workers[&worker];
            assert!(
                !affinity.is_empty() && affinity.is_subset(&got.team.cpus),
                "{name}"
            );
        }
        assert!(
            got.team.threads() <= placement.slots.unwrap_or(usize::MAX),
            "{name}"
        );
    }
    let quota = machine.quota_cpus.map(|quota| (quota as usize).max(1));
    assert_eq!(
        placement.slots,
        quota.filter(|&slots| slots < ceiling.len())
    );

    let mut accounted: CpuSet = placement.workers.values().flat_map(CpuSet::iter).collect();
    for unused in &placement.unused {
        assert!(unused.cpus.is_disjoint(&accounted), "{unused:?}");
        accounted |= &unused.cpus;
    }
    assert_eq!(accounted, machine.select(|_| true));
}

fn check_holds(config: &Config, placement: &Placement) {
    let machine = &placement.machine;
    let holds = |got: &Allotment| got.hold != Hold::Shared && got.pool.is_none();
    for (name, holder) in tenants(placement).filter(|(_, got)| holds(got)) {
        let cores = match holder.pinned {
            true => machine.with_siblings(&holder.team.cpus),
            false => CpuSet::new(),
        };
        assert!(
            config.host_cpus.iter().all(|host| host.is_disjoint(&cores)),
            "{name}"
        );
        assert!(placement.unreserved.is_disjoint(&cores), "{name}");
        for (other, got) in tenants(placement) {
            let may_borrow = holder.hold == Hold::Lent && got.hold == Hold::Shared;
            if other != name && got.pool.as_ref() != Some(name) && !may_borrow {
                assert!(got.team.cpus.is_disjoint(&cores), "{name}, {other}");
                let own = holder.team.workers();
                assert!(got.team.workers().is_disjoint(&own), "{name}, {other}");
            }
        }
    }
}

fn check_streams(config: &Config, placement: &Placement) {
    let machine = &placement.machine;
    for (name, got) in &placement.models {
        let model = &config.models[name];
        let streams: Vec<CpuSet> = got.team.streams.iter().map(workers).collect();
        assert!(streams.iter().all(|stream| !stream.is_empty()), "{name}");
        if let Some(count) = model.streams {
            assert_eq!(streams.len(), count.get(), "{name}");
        }
        if model.hint == Hint::Throughput || streams.len() > 1 {
            let domains = |cpus| machine.group_by(cpus, |cpu| (cpu.node, cpu.tier)).len();
            assert!(streams.iter().all(|stream| domains(stream) == 1), "{name}");
            continue;
        }
        assert_eq!(streams, [machine.one_per_core(&streams[0])], "{name}");
        if got.place.starts_with("Shared") {
            assert_eq!(
                machine.group_by(&streams[0], |cpu| cpu.node).len(),
                1,
                "{name}"
            );
        }
    }
}

/// Up to four nodes and three kinds of core, with holes in the numbering and in the mask.
fn random_machine(rng: &mut Rng) -> Machine {
    let (cores, per_node, per_cache) = (rng.u32(1..=24), rng.u32(6..=24), rng.u32(2..=12));
    let (smt, is_hybrid, has_mask) = (rng.u32(1..=3), rng.bool(), rng.u8(..3) == 0);
    let mut cpus = Vec::new();
    for core in 0..cores {
        let tier = if is_hybrid { rng.u32(..3) } else { 0 };
        for _ in 0..if tier == 0 { smt } else { 1 } {
            let mut cpu = Cpu::new(CpuId(0));
            (cpu.core, cpu.tier, cpu.class) = (CoreId(core), tier, CLASSES[tier as usize]);
            (cpu.node, cpu.package) = (NodeId(core / per_node), PackageId(core / per_node / 2));
            cpu.l3 = (tier < 2).then_some(CacheId(core / per_cache));
            (cpu.speed, cpu.straggler) = (1.0 / f64::from(tier + 1), tier == 2);
            cpu.allowed = cpus.is_empty() || !has_mask || rng.bool();
            cpus.push(cpu);
        }
    }
    rng.shuffle(&mut cpus);
    let mut id = 0;
    for cpu in &mut cpus {
        id += if rng.u8(..20) == 0 { rng.u32(..80) } else { 0 };
        (cpu.id, id) = (CpuId(id), id + 1);
    }
    let mut machine = Machine::new(cpus);
    machine.quota_cpus = (rng.u8(..4) == 0).then(|| 0.1 + rng.f64() * 8.0);
    machine
}

/// The host's fields, and each model's name and fields.
fn random_config(rng: &mut Rng, machine: &Machine) -> (String, Vec<(&'static str, String)>) {
    let has_pool = rng.bool();
    let mut host = String::new();
    if rng.u8(..5) == 0 {
        host += &format!("cpus: {:?}, ", random_cpus(rng, machine, 40));
    }
    if rng.u8(..4) == 0 {
        host += &format!("host_cpus: {:?}, ", random_cpus(rng, machine, 1));
    }
    if has_pool {
        host += &format!("pools: {{\"p\": ({})}}", random_place(rng, machine, false));
    }
    let names = ["a", "b", "c", "d"].into_iter().take(rng.usize(1..=4));
    let model = |name| {
        let place = random_place(rng, machine, has_pool);
        let priority = rng.choice(["Low", "Medium", "High"]).unwrap();
        let hint = rng.choice(["Latency", "Throughput"]).unwrap();
        let streams = (rng.u8(..4) == 0).then(|| rng.u8(1..10));
        let rest = format!("priority: {priority}, hint: {hint}, streams: {streams:?}");
        (name, format!("{place}, {rest}"))
    };
    (host, names.map(model).collect())
}

fn random_place(rng: &mut Rng, machine: &Machine, has_pool: bool) -> String {
    let alternative = |rng: &mut Rng| {
        let class = (rng.u8(..4) == 0).then(|| rng.choice(CLASSES).unwrap());
        let (cores, flag) = (rng.u8(1..6), rng.bool());
        match rng.u8(..8) {
            0..3 => format!("Reserved(cores: {cores}, class: {class:?}, lend: {flag})"),
            3..5 => {
                let cpus = random_cpus(rng, machine, 4);
                format!("ExplicitMask(cpus: {cpus:?}, exclusive: {flag})")
            }
            5 if has_pool => "Pool(\"p\")".to_owned(),
            _ => format!(
                "Shared(class: {class:?}, cores: {:?})",
                flag.then_some(cores)
            ),
        }
    };
    let places: Vec<String> = (0..rng.u8(1..=3)).map(|_| alternative(rng)).collect();
    format!("place: [{}]", places.join(", "))
}

/// From one to `most` online CPUs, allowed or not.
fn random_cpus(rng: &mut Rng, machine: &Machine, most: usize) -> CpuSet {
    let count = rng.usize(1..=most);
    let any = |_| rng.choice(&machine.cpus).unwrap().id;
    (0..count).map(any).collect()
}
