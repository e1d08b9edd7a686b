//! `coreloom topology`: shows or records a machine.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use coreloom_abi::{Cpu, CpuSet, Machine};
use coreloom_host::config::{ByteSize, Environment};
use coreloom_host::drawing::topology_svg;
use coreloom_host::report::Table;
use coreloom_topology::{Figure, Topology};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Args {
    /// A RON file or a built-in name; this machine if left out
    #[arg(long_help = machine_help("This machine if left out"))]
    machine: Option<PathBuf>,
    /// Read the sys/ and proc/ folders under DIR
    #[arg(long, value_name = "DIR", conflicts_with = "machine")]
    sysroot: Option<PathBuf>,
    /// Measure this machine's speeds for `simulate`, in a few seconds
    #[arg(long, conflicts_with_all = ["machine", "sysroot"])]
    measure: bool,
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// A file for `--topology`
    Ron,
    Svg,
}

/// The help of an argument that names a machine.
pub fn machine_help(more: &str) -> String {
    let names: Vec<&str> = Topology::built_in_names().collect();
    format!("A RON file, or one of: {}. {more}", names.join(", "))
}

pub fn run(args: Args, out: &mut dyn Write) -> Result<()> {
    let topology = match (&args.machine, &args.sysroot) {
        (Some(machine), _) => Topology::find(machine)?,
        (_, Some(root)) => Topology::from_sysroot(root)?,
        _ if args.measure => measured()?,
        _ => Topology::live(),
    };
    match args.format {
        Format::Text => write_text(&topology, out)?,
        Format::Json => writeln!(out, "{:#}", to_json(&topology))?,
        Format::Ron => write!(out, "{}", topology.to_ron())?,
        Format::Svg => write!(out, "{}", topology_svg(&topology))?,
    }
    Ok(())
}

/// This machine with its costs measured.
pub fn measured() -> Result<Topology> {
    let (plugins, environment) = (coreloom::built_in_plugins(), Environment::from_process()?);
    Ok(coreloom_simulator::measure(&plugins, &environment)?)
}

fn to_json(topology: &Topology) -> Value {
    let cpu = |cpu: &Cpu| {
        json!({
            "id": cpu.id, "core": cpu.core, "package": cpu.package, "node": cpu.node,
            "l2": cpu.l2, "l3": cpu.l3, "tier": cpu.tier, "class": cpu.class, "speed": cpu.speed,
            "allowed": cpu.allowed, "straggler": cpu.straggler,
            "l1d_bytes": cpu.l1d_bytes, "l2_bytes": cpu.l2_bytes, "l3_bytes": cpu.l3_bytes,
        })
    };
    json!({
        "name": topology.name,
        "origin": topology.origin.to_string(),
        "isa": topology.isa,
        "cpus": topology.machine().cpus.iter().map(cpu).collect::<Vec<_>>(),
        "offline": topology.offline.iter().collect::<Vec<_>>(),
        "quota_cpus": topology.quota_cpus,
        "memory_limit_bytes": topology.memory_limit_bytes,
        "costs": topology.costs(),
        "tier_costs": topology.core_costs(),
        "notes": topology.notes,
    })
}

fn write_text(topology: &Topology, out: &mut dyn Write) -> io::Result<()> {
    let machine = topology.machine();
    let online = topology.online();
    let count = |key: fn(&Cpu) -> u32| machine.group_by(&online, key).len();
    let mut line = |name: &str, value: String| match value.is_empty() {
        true => Ok(()),
        false => writeln!(out, "{name:9}{}", value.replace(char::is_control, " ")),
    };
    line("machine", topology.name.clone())?;
    line("origin", topology.origin.to_string())?;
    let (cores, packages) = (count(|cpu| cpu.core.0), count(|cpu| cpu.package.0));
    line("online", online.to_string())?;
    line("offline", topology.offline.to_string())?;
    line("allowed", machine.allowed().to_string())?;
    let siblings: Vec<String> = topology.siblings.iter().map(|s| format!("({s})")).collect();
    line("cores", format!("{cores}, with {:?}", topology.isa))?;
    line("siblings", abridged(siblings))?;
    line("packages", packages.to_string())?;
    let quota = topology.quota_cpus.map(|cpus| format!("{cpus} CPUs"));
    line("quota", quota.unwrap_or_default())?;
    let memory = topology
        .memory_limit_bytes
        .map(|bytes| format!("at most {}", ByteSize(bytes)));
    line("memory", memory.unwrap_or_default())?;
    for note in &topology.notes {
        line("note", note.clone())?;
    }
    write!(out, "\n{}", tiers(topology, &machine))?;
    write!(out, "\n{}", domains(&machine, &online))?;
    write!(out, "\n{}", costs(topology))
}

fn abridged(mut items: Vec<String>) -> String {
    if items.len() > 10 {
        items.splice(8..items.len() - 1, ["...".to_owned()]);
    }
    items.join(" ")
}

fn size(bytes: u64) -> String {
    match bytes {
        0 => "?".to_owned(),
        bytes => ByteSize(bytes).to_string(),
    }
}

fn tiers(topology: &Topology, machine: &Machine) -> Table {
    let heading = [
        "tier",
        "class",
        "CPUs",
        "cores",
        "speed",
        "GHz",
        "L1d",
        "L2",
        "by default",
    ];
    let mut table = Table::new(&heading);
    for (number, tier) in topology.tiers.iter().enumerate() {
        let cpus = || tier.cpus.iter().filter_map(|id| machine.cpu(id));
        let largest = |bytes: fn(&Cpu) -> u64| size(cpus().map(bytes).max().unwrap_or(0));
        table.row(&[
            &number,
            &format!("{:?}", tier.class),
            &tier.cpus,
            &machine.one_per_core(&tier.cpus).len(),
            &format!("{:.2}", tier.speed),
            &Table::figure(tier.ghz),
            &largest(|cpu| cpu.l1d_bytes),
            &largest(|cpu| cpu.l2_bytes),
            &if tier.straggler { "left out" } else { "used" },
        ]);
    }
    table
}

/// One row for each set of CPUs that share a package, a node and an L3.
fn domains(machine: &Machine, online: &CpuSet) -> Table {
    let mut table = Table::new(&["CPUs", "package", "node", "L3"]);
    let key = |cpu: &Cpu| {
        (
            cpu.package,
            cpu.node,
            cpu.l3.is_none(),
            cpu.l3,
            cpu.l3_bytes,
        )
    };
    for ((package, node, _, l3, bytes), cpus) in machine.group_by(online, key) {
        let l3 = l3.map_or("none".to_owned(), |id| format!("#{id}, {}", size(bytes)));
        table.row(&[&cpus, &package, &node, &l3]);
    }
    table
}

fn costs(topology: &Topology) -> Table {
    let mut table = Table::new(&["cost, for simulating", "value", "known as"]);
    let mut row = |name: String, figure: Figure| {
        let known_as = if figure.is_measured() {
            "measured"
        } else {
            "assumed"
        };
        table.row(&[&name, &figure.value(), &known_as]);
    };
    for (tier, costs) in topology.core_costs().iter().enumerate() {
        for (name, figure) in costs.named() {
            row(format!("tier {tier} {name}"), figure);
        }
    }
    for (name, figure) in topology.costs().named() {
        row(name.to_owned(), figure);
    }
    table
}
