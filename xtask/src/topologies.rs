//! `cargo xtask topologies DIR`: checks the sysfs reader against recorded machines.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use coreloom_abi::{CoreClass, Cpu, CpuSet, Machine};
use coreloom_topology::{Origin, Topology};
use serde::Deserialize;

use crate::process;

#[derive(clap::Args)]
pub struct Args {
    /// A folder with expected.json and a NAME.tar.gz of sys/ and proc/ for each machine in it
    dir: PathBuf,
    /// Also write each machine as NAME.ron into this folder, crediting its source
    #[arg(long, value_name = "FOLDER")]
    ron: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Recordings {
    machines: BTreeMap<String, Expected>,
}

#[derive(Deserialize)]
struct Expected {
    machine: String,
    online: CpuSet,
    allowed: CpuSet,
    physical_cores: usize,
    packages: usize,
    numa_nodes: BTreeMap<u32, CpuSet>,
    l3_domains: BTreeSet<CpuSet>,
    cpus_without_l3: CpuSet,
    classes: Vec<Class>,
    cores: BTreeSet<CpuSet>,
    source: Source,
}

#[derive(Deserialize)]
struct Class {
    name: String,
    cpus: CpuSet,
}

#[derive(Deserialize)]
struct Source {
    repo: String,
    path: String,
    licence: String,
}

pub fn run(args: Args) -> Result<()> {
    println!("{}", check(&args.dir, args.ron.as_deref())?);
    Ok(())
}

/// Prints a verdict on each machine in `dir`, and fails unless all are right.
pub fn check(dir: &Path, ron: Option<&Path>) -> Result<String> {
    let path = dir.join("expected.json");
    let text = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
    let Recordings { machines } = serde_json::from_str(&text).context("expected.json")?;
    ensure!(!machines.is_empty(), "expected.json lists no machines");
    let mut wrong = 0;
    for (name, expected) in &machines {
        let mut topology = read_archive(&dir.join(format!("{name}.tar.gz")))?;
        let differences = compare(&topology, expected)?;
        let verdict = if differences.is_empty() {
            "ok"
        } else {
            "WRONG"
        };
        println!("{verdict:5} {name}");
        differences
            .iter()
            .for_each(|line| println!("        {line}"));
        (topology.notes.iter()).for_each(|note| println!("        note: {note}"));
        wrong += usize::from(!differences.is_empty());

        if let Some(folder) = ron {
            let Source {
                repo,
                path,
                licence,
            } = &expected.source;
            topology.name = expected.machine.clone();
            topology.origin = Origin::Recorded(format!("by {repo}, as {path} ({licence})"));
            fs::create_dir_all(folder)?;
            fs::write(folder.join(format!("{name}.ron")), topology.to_ron())?;
        }
    }
    let count = machines.len();
    ensure!(wrong == 0, "{wrong} of {count} machines were read wrongly");
    Ok(format!("all {count} machines are right"))
}

fn read_archive(archive: &Path) -> Result<Topology> {
    let root = tempfile::tempdir()?;
    let mut tar = Command::new("tar");
    process::run(tar.arg("-xzf").arg(archive).arg("-C").arg(root.path()))?;
    Ok(Topology::from_sysroot(root.path())?)
}

#[derive(Default)]
struct Differences(Vec<String>);

impl Differences {
    fn check<T: PartialEq + Debug>(&mut self, what: &str, found: T, expected: T) {
        if found != expected {
            (self.0).push(format!("{what}: {found:?}, expected {expected:?}"));
        }
    }
}

fn compare(topology: &Topology, expected: &Expected) -> Result<Vec<String>> {
    let machine = topology.machine();
    let online = topology.online();
    let without_l3 = machine.select(|cpu| cpu.l3.is_none());
    let cores = groups(&machine, &online, |cpu| cpu.core);
    let l3 = groups(&machine, &(&online - &without_l3), |cpu| cpu.l3);
    let packages = groups(&machine, &online, |cpu| cpu.package);

    let mut found = Differences::default();
    found.check("online", &online, &expected.online);
    found.check("allowed", &machine.allowed(), &expected.allowed);
    found.check("core count", cores.len(), expected.physical_cores);
    found.check("cores", &cores, &expected.cores);
    found.check("packages", packages.len(), expected.packages);
    found.check("L3 domains", &l3, &expected.l3_domains);
    found.check("without L3", &without_l3, &expected.cpus_without_l3);
    for (&node, cpus) in &expected.numa_nodes {
        let on_node = machine.select(|cpu| cpu.node.0 == node);
        found.check(&format!("node {node}"), &on_node, cpus);
    }
    for (tier, class) in (0..).zip(&expected.classes) {
        let kind = match (tier, class.name.as_str()) {
            (0, _) => CoreClass::Performance,
            (_, "LP-E") => CoreClass::LowPower,
            _ => CoreClass::Efficient,
        };
        let cpus = machine.select(|cpu| (cpu.tier, cpu.class) == (tier, kind));
        found.check(&format!("tier {tier}, {kind:?}"), &cpus, &class.cpus);
    }
    let read_back = Topology::from_ron(&topology.to_ron())?.machine();
    found.check("the same after writing RON", read_back == machine, true);
    Ok(found.0)
}

fn groups<K: Ord>(machine: &Machine, cpus: &CpuSet, key: fn(&Cpu) -> K) -> BTreeSet<CpuSet> {
    machine.group_by(cpus, key).into_values().collect()
}
