//! Reads a topology from RON, and refuses one that no machine could have.

use std::path::Path;

use coreloom_abi::{CpuSet, Error, Result};

use crate::sysfs::files::read_small_file;
use crate::topology::VERSION;
use crate::{Caches, Figure, Topology};

/// A machine of 8,192 CPUs, the most that Linux runs on, takes a tenth of this.
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_CPUS: usize = 8192;

impl Topology {
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || {
            let bytes = read_small_file(path, MAX_FILE_BYTES).map_err(Error::new)?;
            Self::from_ron(&String::from_utf8(bytes).map_err(Error::new)?)
        };
        read().map_err(|error| error.context(path.display()))
    }

    pub fn from_ron(text: &str) -> Result<Self> {
        let options = ron::Options::default()
            .with_default_extension(ron::extensions::Extensions::IMPLICIT_SOME);
        let topology: Self = options.from_str(text).map_err(Error::new)?;
        topology.check().map_err(Error::new)?;
        Ok(topology)
    }

    fn check(&self) -> Result<(), String> {
        if self.version != VERSION {
            return Err(format!("version {}", self.version));
        }
        self.check_sets()?;
        self.check_cores_are_whole()?;
        self.check_numbers()
    }

    fn check_sets(&self) -> Result<(), String> {
        let online = self.online();
        if !(1..=MAX_CPUS).contains(&online.len()) {
            let count = online.len();
            return Err(format!(
                "`tiers` must hold from 1 to {MAX_CPUS} CPUs, not {count}"
            ));
        }
        let covered = |field: &str, sets: Vec<&CpuSet>| disjoint_within(field, &sets, &online);
        covered("tiers", self.tiers.iter().map(|tier| &tier.cpus).collect())?;
        covered("siblings", self.siblings.iter().collect())?;
        covered("allowed", self.allowed.iter().collect())?;
        for (field, level) in self.cache_levels() {
            let own = level.iter().map(|caches| &caches.per_core);
            let shared = level.iter().flat_map(|caches| &caches.shared_by);
            covered(
                field,
                own.filter(|cpus| !cpus.is_empty()).chain(shared).collect(),
            )?;
        }
        let packages = ("packages", self.packages.iter().collect());
        for (field, sets) in [packages, ("nodes", self.nodes.values().collect())] {
            let covered = covered(field, sets)?;
            if !covered.is_empty() && covered != online {
                return Err(format!("`{field}` leaves out CPUs {}", &online - &covered));
            }
        }
        match &self.offline & &online {
            both if both.is_empty() => Ok(()),
            both => Err(format!(
                "CPUs {both} are `offline`, so they cannot be in `tiers`"
            )),
        }
    }

    /// SMT siblings are one core, so they agree on everything else.
    fn check_cores_are_whole(&self) -> Result<(), String> {
        let machine = self.machine();
        for core in &self.siblings {
            let traits = |cpu: &coreloom_abi::Cpu| (cpu.tier, cpu.package);
            if machine.group_by(core, traits).len() > 1 {
                return Err(format!(
                    "the siblings {core} are one core, but in different tiers or packages"
                ));
            }
        }
        Ok(())
    }

    fn check_numbers(&self) -> Result<(), String> {
        let value = |(name, figure): (&'static str, Figure)| (name, figure.value());
        let mut numbers = Vec::from_iter(self.quota_cpus.map(|cpus| ("quota_cpus", cpus)));
        for tier in &self.tiers {
            numbers.push(("speed", tier.speed));
            numbers.extend(tier.ghz.map(|ghz| ("ghz", ghz)));
        }
        let core_costs = self
            .core_costs()
            .into_iter()
            .flat_map(|costs| costs.named());
        numbers.extend(core_costs.chain(self.costs().named()).map(value));
        if let Some((name, number)) = numbers.iter().find(|(_, n)| !(1e-6..=1e6).contains(n)) {
            return Err(format!(
                "`{name}` must be from 0.000001 to 1000000, not {number}"
            ));
        }
        let first = self.tiers[0].speed;
        if first != 1.0 || self.tiers.iter().any(|tier| tier.speed > first) {
            return Err("the fastest tier comes first, with `speed: 1.0`; \
                        the others' speeds are relative to it"
                .to_owned());
        }
        Ok(())
    }

    fn cache_levels(&self) -> [(&str, &[Caches]); 3] {
        [("l1d", &self.l1d), ("l2", &self.l2), ("l3", &self.l3)]
    }
}

/// The union of `sets`, if none is empty, no two overlap and all lie in `online`.
fn disjoint_within(field: &str, sets: &[&CpuSet], online: &CpuSet) -> Result<CpuSet, String> {
    let mut seen = CpuSet::new();
    for &set in sets {
        if set.is_empty() {
            return Err(format!("`{field}` has an empty CPU list"));
        }
        if !set.is_subset(online) {
            let strangers = set - online;
            return Err(format!(
                "`{field}` names CPUs {strangers}, which are in no tier"
            ));
        }
        if !set.is_disjoint(&seen) {
            return Err(format!("`{field}` names CPUs {} twice", set & &seen));
        }
        seen |= set;
    }
    Ok(seen)
}
