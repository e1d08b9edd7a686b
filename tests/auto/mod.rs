//! `run_on: Auto`, on simulated devices. No test depends on how long anything takes: a device that
//! must not be ready compiles for an hour.

mod adapters;
mod choice;
mod command;
mod context;
mod faults;
mod priorities;
mod replicas;
mod simulation;
mod switch;

use std::time::{Duration, Instant};

use coreloom::config::Environment;
use coreloom::{Config, DType, Host, Model, Outputs, Setup, Tensor};
use coreloom_graph::GraphBuilder;

use crate::models::noise;
use crate::placement::{config_text, machine};
use crate::support::Folder;

const PATIENCE: Duration = Duration::from_secs(60);
const AN_HOUR: &str = "compile_ms: 3600000";
const GPU_THEN_CPU: &str = r#"run_on: Auto(["gpu", "cpu"])"#;

/// `y = softmax(table[ids] × weight)`, with 64 KiB of weights. An id from 64 up is an error.
fn lookup() -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let ids = graph.input("ids", DType::I64, vec!["rows".into()]);
    let [table, weight] = [[64, 128], [128, 64]].map(|shape| graph.tensor(noise(1, &shape, 0.5)));
    let rows = graph.op("Gather", &[table, ids]);
    let scores = graph.op("MatMul", &[rows, weight]);
    let y = graph.op("Softmax", &[scores]);
    graph.output("y", y);
    graph.build().unwrap().to_bytes()
}

fn ask(id: i64) -> [(&'static str, Tensor<'static>); 1] {
    [("ids", Tensor::new([1], vec![id]).unwrap())]
}

/// A simulated device called `name`, as an entry of `devices`.
fn device(name: &str, options: &str) -> String {
    format!("{name:?}: (driver: Simulated({options})),")
}

/// A folder with the model, and a made-up machine of four CPUs.
struct Rig {
    folder: Folder,
    setup: Setup,
}

impl Rig {
    fn new() -> Self {
        let (folder, mut setup) = (Folder::new(), Setup::new(coreloom::built_in_plugins()));
        folder.write("m.onnx", lookup());
        setup.environment = Some(Environment::default());
        setup.topology = Some(machine(r#"tiers: [(cpus: "0-3")]"#));
        Self { folder, setup }
    }

    fn config(&self, devices: &str, models: &[(&str, &str)]) -> Config {
        let text = config_text(&format!("devices: {{{devices}}}"), models);
        Config::from_file(self.folder.write("host.ron", text)).unwrap()
    }

    fn try_host(&self, devices: &str, models: &[(&str, &str)]) -> coreloom::Result<Host> {
        Host::with_setup(self.config(devices, models), self.setup.clone())
    }

    /// A host whose only model has these `fields`, and that model.
    fn start(&self, devices: &str, fields: &str) -> (Host, Model) {
        let host = self.try_host(devices, &[("a", fields)]).unwrap();
        let model = host.model("a").unwrap();
        (host, model)
    }

    /// What `cpu` alone answers.
    fn right_answer(&self, id: i64) -> Outputs {
        self.start("", r#"run_on: Only("cpu")"#)
            .1
            .run(ask(id))
            .unwrap()
    }
}

fn devices(model: &Model) -> Vec<String> {
    model.properties().unwrap().execution_devices
}

/// Why `device` is not in use.
#[track_caller]
fn why_not(model: &Model, device: &str) -> String {
    let mut passed_over = model.properties().unwrap().passed_over.into_iter();
    passed_over.find(|(name, _)| name == device).unwrap().1
}

#[track_caller]
fn settle(model: &Model) {
    assert!(model.wait_until_ready(PATIENCE).unwrap());
}

#[track_caller]
fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "it never came true");
        std::thread::sleep(Duration::from_millis(2));
    }
}
