//! What the pool and the host cost by themselves: loops beside rayon and OpenMP, and requests.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, anyhow};
use serde_json::Value;

use super::Args;
use crate::engines::Engines;
use crate::engines::child::{Child, with_mask};
use crate::process;
use crate::rounds::{alternate, geometric_mean, median, ratios};

/// Each row's name and value.
type Figures = Vec<(String, f64)>;

/// A turn at one loop takes milliseconds, so it gets this many for each of `--rounds`.
const ROUNDS_EACH: usize = 3;

pub fn loops(args: &Args, _: &Engines) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let library = folder.path().join("openmp.so").display().to_string();
    let mut compile = Command::new("cc");
    compile.args(["-O2", "-fopenmp", "-shared", "-fPIC", "-o", &library]);
    process::run(compile.arg(process::repository().join("xtask/overhead/openmp.c")))?;
    let program = build()?;
    let mut entrants =
        Vec::from(["coreloom", "rayon", "rayon-inside"].map(|it| (vec![it], "false")));
    for blocks in ["blocks_static", "blocks_dynamic"] {
        entrants.extend(["true", "false"].map(|pin| (vec!["openmp", &library, blocks], pin)));
    }
    for cpus in args.machines(false)? {
        let start = |(words, pin): &(Vec<&str>, &str)| {
            let mut command = Command::new(&program);
            command.args(words).env("OMP_PROC_BIND", pin);
            Child::start(words[0], command, &cpus)
        };
        let mut children: Vec<Child> = entrants.iter().map(start).collect::<Result<_>>()?;
        let names: Vec<String> = children[0].ask_for("rows", &Value::Null)?;
        let mut rows = Vec::new();
        for (row, name) in names.into_iter().enumerate() {
            let rounds = ROUNDS_EACH * usize::from(args.rounds);
            let times = alternate(children.len(), rounds, |index, _| {
                let time = children[index].ask_for("microseconds", &row.into())?;
                children[index].wait_until_asleep()?;
                Ok(time)
            })?;
            rows.push((name, times));
        }
        println!("\nParallel loops on {} cores, in µs", cpus.len());
        print_loops(&rows);
    }
    Ok(())
}

/// A row has our rounds, rayon's from outside and inside, and those of each setting of OpenMP.
fn print_loops(rows: &[(String, Vec<Vec<f64>>)]) {
    let heading = [
        "coreloom", "rayon", "inside", "OpenMP", "/rayon", "/inside", "/OpenMP",
    ];
    println!(
        "{:32}{}",
        "loop",
        heading.map(|it| format!("{it:>10}")).concat()
    );
    let cells = |values: &[f64]| String::from_iter(values.iter().map(|it| format!("{it:10.3}")));
    let mut table = Vec::new();
    for (name, times) in rows {
        let ([ours, rayon, inside], settings) = times.split_first_chunk().expect("three entrants");
        let openmp = settings
            .iter()
            .min_by(|a, b| median(a).total_cmp(&median(b)));
        let openmp = openmp.expect("OpenMP has settings");
        let against = [rayon, inside, openmp].map(|peer| median(&ratios(ours, peer)));
        let medians = [ours, rayon, inside, openmp].map(|times| median(times));
        println!("{name:32}{}{}", cells(&medians), cells(&against));
        table.push(against);
    }
    let mean = |peer: usize| geometric_mean(&Vec::from_iter(table.iter().map(|row| row[peer])));
    println!("{:72}{}", "geometric mean", cells(&[0, 1, 2].map(mean)));
    println!(
        "`inside` is rayon called from one of its own workers. The aim: means under 1, rows under 1.1."
    );
}

pub fn requests(args: &Args, _: &Engines) -> Result<()> {
    let rows = [
        (
            "run",
            "a one-node model, `run` back to back",
            "µs",
            "under 10",
        ),
        ("submit", "the same, by `submit` and `wait`", "µs", ""),
        ("idle", "an idle host", "% of a core", "under 0.1"),
        (
            "idle with many",
            "the same with 1,000 models",
            "% of a core",
            "under 0.1",
        ),
        ("threads", "threads that they add", "", "0"),
        ("load", "writing and loading them", "s", ""),
    ];
    let program = build()?;
    for cpus in args.machines(false)? {
        let figures = measure(Command::new(&program).arg("requests"), &cpus)?;
        println!("\nThe host's own cost on {} cores{:31}aim", cpus.len(), "");
        for (key, meaning, unit, aim) in rows {
            let found = figures.iter().find(|(name, _)| name == key);
            let (_, value) = found.ok_or_else(|| anyhow!("{key:?} was not measured"))?;
            println!("{meaning:38}{value:9.3} {unit:13}{aim}");
        }
    }
    Ok(())
}

fn build() -> Result<PathBuf> {
    process::build(&["--release", "--package", "xtask-overhead"])
}

fn measure(command: &mut Command, cpus: &[usize]) -> Result<Figures> {
    let output = with_mask(cpus, || process::output(command))?;
    Ok(serde_json::from_str(&output)?)
}
