//! What a scheduler is told, and which of its answers the host takes.

use std::path::Path;
use std::time::Duration;

use coreloom::config::Environment;
use coreloom::{Config, ConfigError, CpuId, CpuSet, Host, Plan, Setup};
use coreloom_abi::{
    Error, Grant, Hold, Load, Loop, PlaceAnswer, PlaceRequest, Placer, Plugin, Result, Share,
    Splitter, Tier,
};
use coreloom_host::placement::Moment;
use coreloom_host::plugins::Plugins;
use serde::Deserialize;

use crate::models::{classifier, noise};
use crate::placement::{config_text, machine, stand_in};
use crate::support::{Folder, assert_mentions};

/// A placer and a splitter that answers as its options say, and gives what it was told as its reason.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Puppet {
    cpus: CpuSet,
    exclusive: bool,
    streams: Vec<CpuSet>,
    workers: usize,
    block: usize,
    fault: Option<Fault>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Fault {
    PanicAtOpen,
    Panic,
    Fail,
    NoAnswer,
    /// Only for loops cheaper than the one that a plan tries.
    EmptySmallBlocks,
}

impl Puppet {
    fn answer<T>(&self, answers: Vec<T>) -> Result<Vec<T>> {
        match self.fault {
            Some(Fault::Panic) => panic!("a string snapped"),
            Some(Fault::Fail) => Err(Error::new("not today")),
            Some(Fault::NoAnswer) => Ok(Vec::new()),
            _ => Ok(answers),
        }
    }
}

impl Plugin for Puppet {
    const NAME: &str = "Puppet";
    const SUMMARY: &str = "does as it is told";

    fn open(&mut self, _: &Path) -> Result<()> {
        assert!(self.fault != Some(Fault::PanicAtOpen), "no strings");
        Ok(())
    }
}

impl Placer for Puppet {
    fn place(request: &PlaceRequest<'_, Self>) -> Result<PlaceAnswer> {
        let grants = request.demands.iter().map(|demand| {
            let (options, load) = (demand.options, demand.load);
            let hold = if options.exclusive {
                Hold::Exclusive
            } else {
                Hold::Shared
            };
            let told = format!(
                "free {}, shareable {}, at {:?}, had {:?}, {} queued, p99 {:?}, use {:?}",
                request.free,
                request.shareable,
                request.now,
                demand.previous,
                load.queued,
                load.p99,
                request.cpu_use
            );
            let mut grant = Grant::new(options.cpus.clone(), hold, told);
            grant.streams = options.streams.clone();
            Ok(grant)
        });
        let grants = request.demands[0].options.answer(grants.collect())?;
        Ok(PlaceAnswer::new(grants).again_after(Duration::from_secs(60)))
    }
}

impl Splitter for Puppet {
    fn split(&self, work: &Loop, tiers: &[Tier]) -> Result<Vec<Share>> {
        let is_empty = self.fault == Some(Fault::EmptySmallBlocks) && work.flops < 100_000_000;
        let block = if is_empty { 0 } else { self.block };
        self.answer(vec![Share::new(self.workers, block); tiers.len()])
    }
}

fn plugins() -> Plugins {
    let mut plugins = coreloom::built_in_plugins();
    plugins
        .linked
        .push(coreloom_abi::entry!(Puppet: placer, splitter));
    plugins
}

/// Plans the model "a" on CPUs 0-5, of which "held" holds 0 with its sibling 4, and "masked" has 1.
fn plan(fields: &str) -> Result<Plan, ConfigError> {
    let models = [
        ("a", fields),
        ("held", r#"place: ExplicitMask(cpus: "0", exclusive: true)"#),
        ("masked", r#"place: ExplicitMask(cpus: "1")"#),
    ];
    let folder = Folder::new();
    folder.write("m.onnx", stand_in());
    let config =
        Config::from_file(folder.write("host.ron", config_text(r#"cpus: "0-5""#, &models)))?;
    let topology = machine(r#"tiers: [(cpus: "0-7")], siblings: ["0,4", "1,5"]"#);
    Plan::new(&config, &plugins(), &Environment::default(), &topology)
}

#[test]
fn each_fault_of_a_scheduler_is_an_error_that_names_it() {
    let cases = [
        ("place: Puppet", "model \"a\" would get no CPUs"),
        (
            r#"place: Puppet(cpus: "5-6")"#,
            "6, outside the allowed CPUs, which are 0-5",
        ),
        (
            r#"place: Puppet(cpus: "1024")"#,
            "1024, outside the allowed CPUs",
        ),
        (r#"place: Puppet(cpus: "0")"#, "\"held\" holds 0,4"),
        (r#"place: Puppet(cpus: "4")"#, "\"held\" holds 0,4"),
        (
            r#"place: Puppet(cpus: "5", exclusive: true)"#,
            "\"masked\" has 1 on the same cores",
        ),
        (
            r#"place: Puppet(cpus: "2", streams: ["2-3"])"#,
            "the stream \"2-3\"",
        ),
        (
            r#"place: Puppet(cpus: "2", streams: [""])"#,
            "the stream \"\"",
        ),
        ("place: Puppet(fault: NoAnswer)", "0 answers for 1 models"),
        ("place: Puppet(fault: Fail)", "not today"),
        ("place: Puppet(fault: Panic)", "panicked: a string snapped"),
        ("place: Puppet(fault: PanicAtOpen)", "panicked: no strings"),
        // A fault is no refusal, so another alternative does not excuse it.
        ("place: [Puppet, Shared]", "illegal answer"),
        ("split: Puppet(workers: 1, block: 0)", "empty blocks"),
        ("split: Puppet(workers: 0, block: 1)", "no workers"),
        ("split: Puppet(fault: NoAnswer)", "0 answers for 1 tiers"),
        ("split: Puppet(fault: Panic)", "panicked: a string snapped"),
    ];
    for (fields, cause) in cases {
        let error = plan(fields).expect_err(fields);
        assert_mentions(error.message(), &["Puppet", cause]);
        assert_eq!(error.location().unwrap().line, 2, "{error}");
    }
}

#[test]
fn a_placer_may_arrange_the_streams_and_hold_cores_against_later_placers() {
    let plan = plan(r#"place: Puppet(cpus: "2-3", exclusive: true, streams: ["3", "2"])"#).unwrap();
    let json = plan.to_json();
    assert_eq!(
        json["models"]["a"]["streams"],
        serde_json::json!([[3], [2]])
    );
    assert_eq!(json["unreserved_cpus"], serde_json::json!([1, 5]));
}

#[test]
fn a_placer_that_asks_again_is_told_the_time_its_last_answer_and_the_load() {
    let plan = plan(r#"place: Puppet(cpus: "2")"#).unwrap();
    let first = &plan.placement;
    assert_eq!(first.again_after, Some(Duration::from_secs(60)));
    let told = r#"free 2-3,5, shareable 1-3,5, at 0ns, had "", 0 queued, p99 0ns, use []"#;
    assert_mentions(&first.models["a"].reasons[0], &[told]);

    let (mut moment, mut load) = (Moment::new(Duration::from_secs(61)), Load::default());
    (load.queued, load.p99) = (7, Duration::from_millis(3));
    moment.loads.insert("a".to_owned(), load);
    moment.cpu_use.push((CpuId(2), 0.5));
    let next = plan
        .solver
        .rebalance(&plan.topology.machine(), first, &moment);
    let told = r#"at 61s, had "2", 7 queued, p99 3ms, use [(CpuId(2), 0.5)]"#;
    assert_mentions(&next.unwrap().models["a"].reasons[0], &[told]);
}

#[test]
fn an_illegal_split_fails_the_request_that_meets_it_and_the_host_goes_on() {
    let models = [
        (
            "bad",
            "split: Puppet(workers: 8, block: 1, fault: EmptySmallBlocks)",
        ),
        ("good", "split: Puppet(workers: 8, block: 1)"),
    ];
    let folder = Folder::new();
    folder.write("m.onnx", classifier());
    let config = Config::from_file(folder.write("host.ron", config_text("", &models)));
    let mut setup = Setup::new(plugins());
    setup.topology = Some(machine("rk3588"));
    let host = Host::with_setup(config.unwrap(), setup).unwrap();
    let image = noise(1, &[1, 3, 32, 32], 1.0);
    let run = |name| host.model(name).unwrap().run([("image", &image)]);
    assert_mentions(
        &run("bad").unwrap_err().to_string(),
        &["Puppet", "empty blocks"],
    );
    assert_eq!(run("good").unwrap()[0].shape(), [1, 10]);
}
