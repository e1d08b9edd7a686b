//! The simulator. Most tests use a device whose steps cost what its options say, on a machine
//! with round figures, so that the right answer can be worked out on paper.

mod command;
mod costs;
mod hybrid;
mod sharing;

use std::time::Duration;

use coreloom::config::Environment;
use coreloom::{Config, Plan};
use coreloom_abi::{
    Description, Device, Error, Loop, OnnxModel, Plugin, Program, Refusal, Result, Setting,
    StepDevice,
};
use coreloom_simulator::{Prediction, Settings};
use serde::Deserialize;

use crate::placement::{config_text, machine, stand_in};
use crate::support::Folder;

/// Four cores of 100 GFLOP/s.
const FOUR: &str = r#"tiers: [(cpus: "0-3", costs: (gflops: Assumed(100)))]"#;
/// A request of 4 ms on one such core, in four steps.
const SMALL: &str = "steps: 4, units: 1000, mflop: 100";

/// A device that describes every model as equal steps. Each has `mflop` for each row of the
/// input, and moves `mb` of weights whatever the rows.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Steps {
    steps: usize,
    units: usize,
    mflop: u64,
    mb: u64,
}

impl Plugin for Steps {
    const NAME: &str = "Steps";
    const SUMMARY: &str = "describes steps of a given cost";
}

impl Device for Steps {
    fn query(&self, _: OnnxModel) -> Result<Vec<Refusal>> {
        Ok(Vec::new())
    }

    fn estimate(&self, _: OnnxModel) -> Result<u64> {
        Ok(self.steps as u64 * self.mb * 1_000_000)
    }
}

impl StepDevice for Steps {
    fn compile(&self, _: OnnxModel, _: &Setting) -> Result<Box<dyn Program>> {
        Err(Error::new("a simulation compiles nothing"))
    }

    fn describe(&self, _: OnnxModel, _: &Setting, shapes: &[Vec<usize>]) -> Result<Description> {
        let flops = shapes[0][0] as u64 * self.mflop * 1_000_000;
        let step = (
            "Step".to_owned(),
            Loop::new(self.units, flops, self.mb * 1_000_000),
        );
        let mut description = Description::default();
        description.steps = vec![step; self.steps];
        Ok(description)
    }
}

/// A second of `models`, by name and fields, on a machine whose `cpu` is `Steps(steps)`.
fn simulate(on: &str, steps: &str, models: &[(&str, &str)]) -> Prediction {
    let devices = format!(r#"devices: {{"cpu": (driver: Steps({steps}))}}"#);
    simulate_with(on, &config_text(&devices, models), &stand_in()).unwrap()
}

fn simulate_with(on: &str, config: &str, model: &[u8]) -> Result<Prediction> {
    let folder = Folder::new();
    folder.write("m.onnx", model);
    let config = Config::from_file(folder.write("host.ron", config)).unwrap();
    let mut plugins = coreloom::built_in_plugins();
    plugins.linked.extend([
        coreloom_abi::entry!(Steps: steps),
        coreloom_abi::entry!(sharing::Follow: placer),
    ]);
    let plan = Plan::new(&config, &plugins, &Environment::default(), &machine(on)).unwrap();
    let mut settings = Settings::default();
    settings.duration = Duration::from_secs(1);
    coreloom_simulator::simulate(&plan, &settings, None)
}

/// The median latency of one model with `fields`, alone.
fn p50(on: &str, steps: &str, fields: &str) -> f64 {
    simulate(on, steps, &[("m", fields)]).report.models["m"]
        .p50_ms
        .unwrap()
}

/// Within 3%, which leaves room for the hand-overs that a sum on paper leaves out.
#[track_caller]
fn assert_near(actual: impl Into<Option<f64>>, expected: f64) {
    let actual = actual.into().unwrap();
    assert!(
        (actual / expected - 1.0).abs() < 0.03,
        "{actual} is not near {expected}"
    );
}
