//! Placement: a machine and a config in, the plan out.

mod limits;
mod partitions;
mod pictures;
mod random;
mod rules;
mod snapshots;

use std::fmt::Write;

use coreloom::config::Environment;
use coreloom::{Config, ConfigError, CpuSet, DType, Plan, Topology};
use coreloom_graph::GraphBuilder;
use coreloom_host::placement::{Allotment, Stream};
use expect_test::Expect;

use crate::support::{Folder, repository};

/// Four cores, each with the SMT siblings `n` and `n + 4`.
const SMT: &str = r#"tiers: [(cpus: "0-7")], siblings: ["0,4", "1,5", "2,6", "3,7"]"#;
const FLAT: &str = r#"tiers: [(cpus: "0-7")]"#;

/// A model of one node, with an input that takes the examples' `shapes`.
pub fn stand_in() -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let shape = vec!["batch".into(), "length".into()];
    let input = graph.input("input_ids", DType::F32, shape);
    let scores = graph.op("Softmax", &[input]);
    graph.output("scores", scores);
    graph.build().unwrap().to_bytes()
}

/// A built-in name, or the fields of a topology file.
pub fn machine(text: &str) -> Topology {
    let made_up = || Topology::from_ron(&format!("(version: 1, {text})")).unwrap();
    Topology::built_in(text).unwrap_or_else(made_up)
}

/// The text of a config with the fields `host`, and with `models` by name and fields.
pub fn config_text(host: &str, models: &[(&str, &str)]) -> String {
    let model =
        |(name, fields): &(&str, &str)| format!("{name:?}: (path: \"m.onnx\", {fields}),\n");
    let models: String = models.iter().map(model).collect();
    format!("Host(models: {{\n{models}}}, {host})")
}

/// Plans `config` with the stand-in for each of its models.
fn plan_of(
    mut config: Config,
    topology: &Topology,
    variables: &[(&str, &str)],
) -> Result<Plan, ConfigError> {
    let folder = Folder::new();
    let path = folder.write("m.onnx", stand_in());
    for model in config.models.values_mut() {
        model.path = path.clone();
    }
    let environment = Environment::from_variables(variables.iter().copied())?;
    Plan::new(
        &config,
        &coreloom::built_in_plugins(),
        &environment,
        topology,
    )
}

fn plan(on: &str, host: &str, models: &[(&str, &str)]) -> Result<Plan, ConfigError> {
    plan_of(config_text(host, models).parse()?, &machine(on), &[])
}

/// The plan of a file in `docs/examples`.
fn example(name: &str, on: &str) -> Plan {
    let config = Config::from_file(repository().join("docs/examples").join(name));
    plan_of(config.unwrap(), &machine(on), &[]).unwrap()
}

#[track_caller]
fn check(on: &str, host: &str, models: &[(&str, &str)], expected: Expect) {
    expected.assert_eq(&outline(plan(on, host, models)));
}

/// A line for each model and pool and for each kind of unused CPU, or else the error.
fn outline(plan: Result<Plan, ConfigError>) -> String {
    let placement = match plan {
        Ok(plan) => plan.placement,
        Err(error) => return format!("error: {}\n", error.message()),
    };
    let mut text = String::new();
    for (name, got) in placement.models.iter().chain(&placement.pools) {
        writeln!(text, "{name}: {}", describe(got)).unwrap();
        for (device, team) in &got.device_teams {
            writeln!(text, "  on {device}: {}", team.cpus).unwrap();
        }
    }
    for unused in &placement.unused {
        writeln!(text, "unused {}: {}", unused.cpus, unused.reason).unwrap();
    }
    text
}

/// "0-3 Shared, 2 threads [0] [1]".
fn describe(got: &Allotment) -> String {
    let (cpus, threads) = (&got.team.cpus, got.team.threads());
    let streams = got.team.streams.iter();
    let streams: Vec<_> = streams.map(|s| format!("[{}]", workers(s))).collect();
    let place = match got.pinned {
        true => streams.join(" "),
        false => "unpinned".to_owned(),
    };
    format!("{cpus} {:?}, {threads} threads {place}", got.hold)
}

fn workers(stream: &Stream) -> CpuSet {
    stream.cpus.iter().copied().collect()
}
