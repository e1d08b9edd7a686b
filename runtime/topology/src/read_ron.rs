//! Reads a topology from RON, and refuses one that no machine could have.

use std::path::Path;

use coreloom_abi::{CpuSet, Error, Result, options};
use coreloom_text::plain;
use serde::{Deserialize, Deserializer, de};

use crate::topology::{MAX_CPUS, NUMBERS, VERSION};
use crate::{Caches, Figure, Topology};

/// A machine of 8,192 CPUs, the most that Linux runs on, takes a tenth of this.
const MAX_FILE_MIB: u64 = 1;

impl Topology {
    /// Reads a file. An error starts with its path, and its line and column where it has them.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let file = path.as_ref().display();
        let text = coreloom_text::read(path.as_ref(), MAX_FILE_MIB);
        let text = &text.map_err(|error| Error::new(error).context(&file))?;
        Self::from_ron(text).map_err(|error| {
            let Some(span) = error.span.clone() else {
                return error.context(file);
            };
            let before = &text[..text.floor_char_boundary(span.start)];
            let line = before.matches('\n').count() + 1;
            let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
            error.context(format!("{file}:{line}:{column}"))
        })
    }

    pub fn from_ron(text: &str) -> Result<Self> {
        let text = &plain::blanked(text);
        let not_ron = match text.trim_start().chars().next() {
            None => Some("empty"),
            Some('{') => Some("JSON, not RON"),
            _ => None,
        };
        if let Some(what) = not_ron {
            return Err(Error::new(format!(
                "it is {what}; `coreloom topology --format ron` writes a machine"
            )));
        }
        let topology: Self = options::parse(text)?;
        topology.check_sets().map_err(Error::new)?;
        topology.check_cores_are_whole().map_err(Error::new)?;
        topology.check_numbers().map_err(Error::new)?;
        Ok(topology)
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
        if let Some((name, number)) = numbers.iter().find(|(_, n)| !NUMBERS.contains(n)) {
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

/// Refuses another version at once, before its other fields can be taken for mistakes.
pub(crate) fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        VERSION => Ok(VERSION),
        other => Err(de::Error::custom(format!(
            "this is version {other} of the topology format, and this build reads version {VERSION}"
        ))),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn with(fields: &str) -> Result<Topology> {
        let tiers = r#"[(cpus: "0-1"), (cpus: "2-3", class: Efficient, speed: 0.5)]"#;
        Topology::from_ron(&format!("(version: 1, tiers: {tiers}, {fields})"))
    }

    #[test]
    fn what_a_file_leaves_out_is_flat_and_assumed() {
        let topology = with("quota_cpus: 2, costs: (wake_us: Measured(7))").unwrap();
        let machine = topology.machine();
        assert_eq!(machine.one_per_core(&machine.allowed()).len(), 4);
        assert_eq!(machine.quota_cpus, Some(2.0));
        assert_eq!(topology.costs().wake_us, Figure::Measured(7.0));
        assert!(!topology.costs().near_hop_ns.is_measured());
    }

    #[test]
    fn a_file_means_the_same_however_it_is_typed() {
        let clean = with(r#"name: "a", quota_cpus: 2"#).unwrap();
        for typed in [
            "name:\u{a0}\"a\", quota_cpus: Some(2),",
            "// why\rname: Some(\"a\"), /* é */ quota_cpus: 2.0",
        ] {
            assert_eq!(with(typed), Ok(clean.clone()), "{typed}");
        }
    }

    #[test]
    fn impossible_machines_are_refused_with_the_cause() {
        let cases = [
            (r#"siblings: ["0-1", "1"]"#, "`siblings` names CPUs 1 twice"),
            (r#"siblings: ["1-2"]"#, "in different tiers"),
            (r#"l3: [(shared_by: ["0-7"])]"#, "4-7, which are in no tier"),
            (r#"nodes: {1: "0-1"}"#, "`nodes` leaves out CPUs 2-3"),
            (r#"allowed: """#, "`allowed` has an empty CPU list"),
            (r#"offline: "3-4""#, "CPUs 3 are `offline`"),
            ("quota_cpus: 0", "`quota_cpus` must be from"),
            ("costs: (wake_us: Assumed(NaN))", "`wake_us` must be from"),
        ];
        for (fields, cause) in cases {
            let error = with(fields).unwrap_err().to_string();
            assert!(error.contains(cause), "{fields}: {error}");
        }
        let error = |text| Topology::from_ron(text).unwrap_err().to_string();
        assert!(error("\n").contains("it is empty"));
        assert!(error(r#"{"cpus": []}"#).contains("it is JSON, not RON"));
        assert!(error("(version: 1, tiers: [])").contains("from 1 to 8192 CPUs"));
        assert!(error("(version: 2, dies: [])").contains("version 2 of the topology format"));
    }

    #[test]
    fn a_slip_is_shown_at_its_line_in_a_file_saved_on_windows() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            "\u{feff}Topology(\r\n  version: 1,\r\n  teirs: [],\r\n)",
        )
        .unwrap();
        let error = Topology::from_file(&file).unwrap_err().to_string();
        let expected = ":3:3: unknown field `teirs`; did you mean `tiers`?";
        assert!(error.ends_with(expected), "{error}");
    }
}
