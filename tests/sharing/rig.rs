//! A folder with tiny models, a made-up machine, and hosts on it that have the mock devices.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coreloom::config::Environment;
use coreloom::{Config, DType, ErrorKind, Host, Model, Outputs, Request, Setup, Tensor, Topology};
use coreloom_abi::{Entry, entry};
use coreloom_graph::{GraphBuilder, dims};

use super::mocks::{Desk, Mock};
use crate::support::Folder;

pub struct Rig {
    pub folder: Folder,
    pub desk: Arc<Desk>,
    pub setup: Setup,
    number: usize,
}

impl Rig {
    /// `a.onnx`, `b.onnx` and `c.onnx` have one node. `diamond.onnx` has `left` and `right`
    /// between `first` and `last`. All lead from `x` to `y`.
    pub fn new(cpus: usize) -> Self {
        let (folder, (number, desk)) = (Folder::new(), Desk::open());
        for name in ["a", "b", "c"] {
            folder.write(&format!("{name}.onnx"), model("x", "Abs"));
        }
        folder.write("diamond.onnx", diamond());
        let mut setup = Setup::new(coreloom::built_in_plugins());
        setup.environment = Some(Environment::default());
        let tiers = format!(
            r#"[(cpus: "0-{}", class: Performance, speed: 1.0)]"#,
            cpus - 1
        );
        let machine = format!(
            r#"Topology(version: 1, name: "", origin: Invented(""), isa: Avx2, tiers: {tiers})"#
        );
        setup.topology = Some(Topology::from_ron(&machine).unwrap());
        let rig = Self {
            folder,
            desk,
            setup,
            number,
        };
        rig.with(entry!(Mock<false>: steps))
            .with(entry!(Mock<true>: engine))
    }

    /// Links in one more plugin.
    pub fn with(mut self, entry: Entry) -> Self {
        self.setup.plugins.linked.push(entry);
        self
    }

    /// A config with these `fields`. The device `cpu` is the mock with 1,000 bytes of weights,
    /// and `engine` and `twin` are mock engines.
    pub fn config(&self, fields: &str) -> Config {
        let desk = self.number;
        let devices = format!(
            r#""cpu": (driver: Mock(desk: {desk}, weights: 1000)),
               "engine": (driver: MockEngine(desk: {desk})),
               "twin": (driver: MockEngine(desk: {desk})),"#
        );
        let text = format!("Host(devices: {{{devices}}}, {fields})");
        Config::from_file(self.folder.write("host.ron", text)).unwrap()
    }

    pub fn try_host(&self, fields: &str) -> coreloom::Result<Host> {
        Host::with_setup(self.config(fields), self.setup.clone())
    }

    pub fn host(&self, fields: &str) -> Host {
        self.try_host(fields).unwrap()
    }

    /// A host's only model, which has these fields.
    pub fn model(&self, fields: &str) -> Model {
        let host = self.host(&format!(r#"models: {{"a": (path: "a.onnx", {fields})}}"#));
        host.model("a").unwrap()
    }

    /// Submits `inputs`, and returns when the request is stuck in its first block.
    pub fn halt(&self, model: &Model, inputs: Inputs) -> Request {
        self.desk
            .change(|notes| notes.halted.insert(tag_of(&inputs[0].1)));
        self.start(model, inputs)
    }

    /// Submits `inputs`, and returns when the request runs, as it will until it is released.
    pub fn keep_busy(&self, model: &Model, inputs: Inputs) -> Request {
        self.desk
            .change(|notes| notes.endless.insert(tag_of(&inputs[0].1)));
        self.start(model, inputs)
    }

    pub fn release(&self, tag: i64) {
        self.desk
            .change(|notes| (notes.halted.remove(&tag), notes.endless.remove(&tag)));
    }

    /// Waits until `count` workers have run blocks of `tag`.
    #[track_caller]
    pub fn wait_for_workers(&self, tag: i64, count: usize) {
        assert!(
            self.desk
                .wait_until(|notes| notes.threads_of(tag).len() >= count)
        );
    }

    /// The tags of the requests and batches that have begun, in order.
    pub fn begun(&self) -> Vec<Vec<i64>> {
        self.desk.notes().begun.clone()
    }

    fn start(&self, model: &Model, inputs: Inputs) -> Request {
        let request = model.submit(&inputs).unwrap();
        self.wait_for_workers(tag_of(&inputs[0].1), 1);
        request
    }
}

/// A failed test leaves no worker stuck.
impl Drop for Rig {
    fn drop(&mut self) {
        self.desk.change(|notes| {
            (
                notes.halted.clear(),
                notes.endless.clear(),
                notes.wedged.take(),
            )
        });
    }
}

pub type Inputs = [(&'static str, Tensor<'static>); 1];

/// A request of two steps with one unit each.
pub fn ask(tag: i64) -> Inputs {
    ask_for(tag, 1, 0)
}

pub fn ask_for(tag: i64, units: i64, bytes: i64) -> Inputs {
    [("x", Tensor::new([1, 3], vec![tag, units, bytes]).unwrap())]
}

fn tag_of(tensor: &Tensor) -> i64 {
    tensor.as_slice().unwrap()[0]
}

/// The tag that came back, or the kind of error.
pub fn fate(answer: coreloom::Result<Outputs>) -> Result<i64, ErrorKind> {
    let tag = answer.map(|outputs| tag_of(&outputs["y"]));
    tag.map_err(|error| error.kind())
}

#[track_caller]
pub fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed().as_secs() < 60, "it never came true");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// `y = op(input)`.
pub fn model(input: &str, op: &str) -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input(input, DType::I64, dims!["rows", "width"]);
    let y = graph.op(op, &[x]);
    graph.output("y", y);
    graph.build().unwrap().to_bytes()
}

fn diamond() -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::I64, dims!["rows", "width"]);
    let first = graph.node("Abs", &[x]).name("first").output();
    let sides = ["left", "right"].map(|name| graph.node("Abs", &[first]).name(name).output());
    let y = graph.node("Max", &sides).name("last").output();
    graph.output("y", y);
    graph.build().unwrap().to_bytes()
}
