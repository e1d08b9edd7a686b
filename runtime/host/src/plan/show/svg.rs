//! The plan as a picture of the machine, coloured by owner.

use coreloom_abi::{CpuSet, Hold};

use super::summary;
use crate::drawing::{self, Owner};
use crate::placement::Allotment;
use crate::plan::Plan;

/// How many of the models that share a colour the legend names.
const MAX_NAMES: usize = 4;

impl Plan {
    pub fn to_svg(&self) -> String {
        let placement = &self.placement;
        let models = placement
            .models
            .iter()
            .map(|(name, got)| (name.clone(), got));
        let pools = placement
            .pools
            .iter()
            .map(|(name, got)| (format!("pool {name}"), got));
        // Those that got just the same share a colour, or a thousand models would need a thousand.
        let mut groups: Vec<(Vec<String>, &Allotment)> = Vec::new();
        for (name, got) in models.chain(pools) {
            let is_alike =
                |other: &Allotment| other.team == got.team && summary(other) == summary(got);
            match groups.iter_mut().find(|(_, other)| is_alike(other)) {
                Some((names, _)) => names.push(name),
                None => groups.push((vec![name], got)),
            }
        }
        // Holders first, so that on a lent core the owner's stripe comes before the borrowers'.
        groups.sort_by_key(|(_, got)| got.hold == Hold::Shared);
        let mut owners: Vec<Owner> = groups
            .iter()
            .map(|(names, got)| owner(names, got))
            .collect();
        if self.config.host_cpus.is_some() {
            owners.push(Owner {
                legend: format!(
                    "the host: loads, compiles and serves on {}",
                    placement.host_cpus
                ),
                working: placement.host_cpus.clone(),
                cpus: placement.host_cpus.clone(),
                is_host: true,
            });
        }
        drawing::svg(&self.topology.name, &placement.machine, &owners)
    }
}

fn owner(names: &[String], got: &Allotment) -> Owner {
    let mut legend = names[..names.len().min(MAX_NAMES)].join(", ");
    if names.len() > MAX_NAMES {
        legend += &format!(" and {} more", names.len() - MAX_NAMES);
    }
    legend += &format!(": {}", summary(got));
    if got.team.streams.len() > 1 {
        legend += &format!(", {} streams", got.team.streams.len());
    }
    let teams = got.device_teams.values().chain([&got.team]);
    let working = match got.pinned {
        true => teams.fold(CpuSet::new(), |all, team| &all | &team.workers()),
        false => got.team.cpus.clone(),
    };
    Owner {
        legend,
        working,
        cpus: &got.team.cpus | &got.held,
        is_host: false,
    }
}
