//! The plan as text: who gets what, and why.

use std::fmt::{self, Formatter};

use coreloom_abi::{CpuSet, Priority};

use super::{crossings, devices, operators, summary};
use crate::config::ByteSize;
use crate::drawing;
use crate::placement::{Allotment, Placement, Stream, Team, counted};
use crate::plan::{PartitionPlan, Plan};
use crate::report::{visible, wrap};

const LINE: usize = 100;

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let placement = &self.placement;
        let machine = drawing::describe(&self.topology.name, &placement.machine);
        paragraph(f, "", &machine)?;
        for note in &self.topology.notes {
            paragraph(f, "  - ", note)?;
        }
        placement.write_host(f)?;
        if let Some(bytes) = self.memory_bytes {
            let origin = self
                .config
                .memory
                .map_or("the cgroup's limit", |_| "`memory`");
            let (budget, weights) = (ByteSize(bytes), ByteSize(self.weight_bytes()));
            let verdict = match weights > budget {
                true => "is too small for",
                false => "covers",
            };
            let note = format!("the memory budget of {budget}, from {origin}, {verdict}");
            paragraph(f, "  - ", &format!("{note} the weights, about {weights}"))?;
        }
        for (name, model) in &self.models {
            write_allotment(
                f,
                "model",
                name,
                &placement.models[name],
                model.config.priority,
            )?;
            paragraph(
                f,
                "  ",
                &format!("loops are split by {}", model.splitter.choice),
            )?;
            for reason in model.auto_reasons() {
                paragraph(f, "  - ", &reason)?;
            }
            for (index, sources) in crossings(model).iter().enumerate() {
                write_partition(f, index, &model.partitions[index], sources)?;
            }
        }
        for (name, splitter) in &self.pool_splitters {
            let priority = self.config.pools[name].priority;
            write_allotment(f, "pool", name, &placement.pools[name], priority)?;
            paragraph(f, "  ", &format!("loops are split by {}", splitter.choice))?;
        }
        placement.write_unused(f)
    }
}

impl Placement {
    fn write_host(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "\nhost: loads, compiles and serves on {}",
            self.host_cpus
        )?;
        for note in &self.notes {
            paragraph(f, "  - ", note)?;
        }
        match self.again_after {
            Some(wait) => writeln!(f, "  - a scheduler asks to place again after {wait:?}"),
            None => Ok(()),
        }
    }

    fn write_unused(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if !self.unused.is_empty() {
            writeln!(f, "\nCPUs that run no model")?;
        }
        let mut unused = self.unused.iter();
        unused.try_for_each(|it| paragraph(f, "  ", &format!("{}: {}", it.cpus, it.reason)))
    }
}

fn write_allotment(
    f: &mut Formatter<'_>,
    kind: &str,
    name: &str,
    got: &Allotment,
    priority: Priority,
) -> fmt::Result {
    writeln!(
        f,
        "\n{kind} {name:?}: {}, priority {priority:?}",
        summary(got)
    )?;
    for reason in &got.reasons {
        paragraph(f, "  - ", reason)?;
    }
    // The workers of an unpinned team are not on the CPUs that they are named by.
    if got.pinned {
        paragraph(f, "  ", &format!("streams: {}", streams(&got.team)))?;
    }
    for (device, team) in &got.device_teams {
        paragraph(f, "  ", &format!("streams on {device}: {}", streams(team)))?;
    }
    Ok(())
}

fn streams(team: &Team) -> String {
    let one = |stream: &Stream| format!("[{}]", stream.cpus.iter().copied().collect::<CpuSet>());
    team.streams.iter().map(one).collect::<Vec<_>>().join(" ")
}

fn write_partition(
    f: &mut Formatter<'_>,
    index: usize,
    part: &PartitionPlan,
    sources: &[(usize, u64)],
) -> fmt::Result {
    let (devices, nodes) = (devices(part), counted(part.nodes.len(), "node"));
    let memory = ByteSize(part.memory_bytes);
    paragraph(
        f,
        "  ",
        &format!("partition {index} on {}: {nodes}, {memory}", devices[0]),
    )?;
    let mut lines = vec![operators(part).join(" ")];
    if let Some(cut) = &part.cut {
        lines.push(format!(
            "cut at {:?} ({}): {}",
            cut.node, cut.op, cut.reason
        ));
    }
    for &(source, bytes) in sources {
        lines.push(format!("{} cross from partition {source}", ByteSize(bytes)));
    }
    lines.extend(
        devices[1..]
            .iter()
            .map(|device| format!("a replica runs on {device}")),
    );
    let lines = lines
        .iter()
        .chain(&part.notes)
        .filter(|line| !line.is_empty());
    lines
        .into_iter()
        .try_for_each(|line| paragraph(f, "    ", line))
}

/// `text` after `lead`, wrapped with a hanging indent.
fn paragraph(f: &mut Formatter<'_>, lead: &str, text: &str) -> fmt::Result {
    let indent = lead.len().max(4);
    for (number, line) in wrap(&visible(text), LINE - indent).iter().enumerate() {
        match number {
            0 => writeln!(f, "{lead}{line}")?,
            _ => writeln!(f, "{:indent$}{line}", "")?,
        }
    }
    Ok(())
}
