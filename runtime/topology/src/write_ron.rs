//! Writes a topology as RON that a person can read and edit.

use std::fmt::Display;

use coreloom_abi::CpuSet;

use crate::{Caches, Figure, Origin, Tier, Topology};

const WIDTH: usize = 100;

impl Topology {
    /// The file that [`Topology::from_ron`] reads back as the same machine with the same costs.
    pub fn to_ron(&self) -> String {
        let mut fields = vec![
            format!("version: {}", self.version),
            format!("name: {}", quoted(&self.name)),
            format!("origin: {}", origin(&self.origin)),
            format!("isa: {:?}", self.isa),
        ];
        let tiers = self.tiers.iter().zip(self.core_costs());
        let tiers = tiers.map(|(each, costs)| tier(each, costs.named()));
        fields.push(stacked("tiers: [", tiers, "]"));
        for (name, sets) in [("siblings", &self.siblings), ("packages", &self.packages)] {
            if !sets.is_empty() {
                fields.push(flowed(&format!("{name}: ["), sets.iter().map(quoted), "]"));
            }
        }
        if !self.nodes.is_empty() {
            let node = |(number, cpus): (&u32, &CpuSet)| format!("{number}: {cpus:?}");
            fields.push(flowed("nodes: {", self.nodes.iter().map(node), "}"));
        }
        for (name, level) in [("l1d", &self.l1d), ("l2", &self.l2), ("l3", &self.l3)] {
            if !level.is_empty() {
                fields.push(flowed(&format!("{name}: ["), level.iter().map(caches), "]"));
            }
        }
        if !self.offline.is_empty() {
            fields.push(format!("offline: {:?}", self.offline));
        }
        fields.extend(self.allowed.iter().map(|cpus| format!("allowed: {cpus:?}")));
        fields.extend(self.quota_cpus.map(|cpus| format!("quota_cpus: {cpus:?}")));
        fields
            .extend((self.memory_limit_bytes).map(|bytes| format!("memory_limit_bytes: {bytes}")));
        fields.push(figures(self.costs().named()));
        if !self.notes.is_empty() {
            fields.push(stacked("notes: [", self.notes.iter().map(quoted), "]"));
        }
        stacked("Topology(", fields, ")\n")
    }
}

fn origin(origin: &Origin) -> String {
    match origin {
        Origin::Recorded(text) => format!("Recorded({})", quoted(text)),
        Origin::Published(text) => format!("Published({})", quoted(text)),
        Origin::Invented(text) => format!("Invented({})", quoted(text)),
        Origin::Unstated => "Unstated".to_owned(),
    }
}

fn tier(tier: &Tier, costs: Vec<(&str, Figure)>) -> String {
    let (cpus, class, speed) = (&tier.cpus, tier.class, tier.speed);
    let ghz = (tier.ghz).map_or(String::new(), |ghz| format!(", ghz: {ghz:?}"));
    let straggler = if tier.straggler {
        ", straggler: true"
    } else {
        ""
    };
    let facts = format!("cpus: {cpus:?}, class: {class:?}, speed: {speed:?}{ghz}{straggler}");
    stacked("(", [facts, figures(costs)], ")")
}

fn figures(named: Vec<(&str, Figure)>) -> String {
    let field = |(name, figure): (&str, Figure)| format!("{name}: {figure:?}");
    flowed("costs: (", named.into_iter().map(field), ")")
}

fn caches(caches: &Caches) -> String {
    let mut fields = Vec::new();
    if caches.kib > 0 {
        fields.push(format!("kib: {}", caches.kib));
    }
    if !caches.per_core.is_empty() {
        fields.push(format!("per_core: {:?}", caches.per_core));
    }
    if !caches.shared_by.is_empty() {
        fields.push(flowed(
            "shared_by: [",
            caches.shared_by.iter().map(quoted),
            "]",
        ));
    }
    flowed("(", fields, ")")
}

fn quoted(text: impl Display) -> String {
    ron::to_string(&text.to_string()).expect("any string is RON")
}

/// One item a line.
fn stacked(open: &str, items: impl IntoIterator<Item = String>, close: &str) -> String {
    let line = |item: String| format!("    {},\n", item.replace('\n', "\n    "));
    let lines: String = items.into_iter().map(line).collect();
    format!("{open}\n{lines}{close}")
}

/// As many items a line as fit, with room left for the indentation around them.
fn flowed(open: &str, items: impl IntoIterator<Item = String>, close: &str) -> String {
    let fits = |line: &str| line.len() <= WIDTH - 20 && !line.contains('\n');
    let mut lines = Vec::<String>::new();
    for item in items {
        match lines.last_mut() {
            Some(line) if fits(&format!("{line}, {item}")) => *line += &format!(", {item}"),
            _ => lines.push(item),
        }
    }
    match lines.as_slice() {
        [line] if fits(line) => format!("{open}{line}{close}"),
        _ => stacked(open, lines, close),
    }
}
