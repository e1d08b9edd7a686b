//! Models split across devices: where the pieces go, and that the answers stay the same.

use std::collections::BTreeMap;

use coreloom::{Config, DType, Host, Tensor};
use coreloom_abi::{
    Description, Device, Link, OnnxModel, Plugin, Program, Refusal, Result, Setting, StepDevice,
};
use coreloom_cpu::Cpu;
use coreloom_graph::{GraphBuilder, dims};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::devices::{answer, assert_close, bytes, list, load, setup, write_config};
use crate::models::{self, noise};
use crate::support::{Folder, assert_mentions};

const NO_POOLING: &str = r#""cpu": (driver: Cpu(), unsupported_ops: ["GlobalAveragePool"])"#;

fn partitions(host: &Host) -> Vec<Value> {
    let plan = host.plan().to_json();
    plan["models"]["model"]["partitions"]
        .as_array()
        .unwrap()
        .clone()
}

/// One field of each partition.
fn column(host: &Host, field: &str) -> Value {
    partitions(host)
        .iter()
        .map(|it| it[field].clone())
        .collect()
}

fn assert_classifies_as_unsplit(host: &Host) {
    let inputs = [("image", noise(3, &[2, 3, 32, 32], 1.0))];
    let whole = load(&models::classifier(), "", "").unwrap();
    assert_eq!(column(&whole, "device"), json!(["cpu"]));
    let [split, whole] = [host, &whole].map(|host| answer(host, &inputs).unwrap());
    assert_close(&split[0], &whole[0]);
}

#[test]
fn a_forbidden_operator_goes_to_the_next_device() {
    let host = load(&models::classifier(), NO_POOLING, "").unwrap();
    assert_eq!(
        column(&host, "device"),
        json!(["cpu", "interpreter", "cpu"])
    );
    assert_eq!(column(&host, "logical_device"), json!([0, 1, 0]));
    let middle = &partitions(&host)[1];
    assert_eq!(middle["ops"], json!({"GlobalAveragePool": 1}));
    assert_eq!(middle["cut"]["bytes"], 40 * 32 * 32 * 4);
    assert_classifies_as_unsplit(&host);
}

#[test]
fn the_plan_names_the_cause_of_each_cut_and_draws_the_graph() {
    let folder = Folder::new();
    write_config(&folder, &models::classifier(), NO_POOLING, "");
    let text = folder.coreloom(&["plan", "host.ron"]).text();
    assert_mentions(
        &text,
        &["GlobalAveragePool_7", "unsupported_ops", "160 KiB"],
    );
    let dot = folder.coreloom(&["plan", "host.ron", "--format", "dot"]);
    assert_mentions(&dot.text(), &["digraph", "interpreter", "->"]);
}

#[test]
fn memory_cuts_a_model_and_spare_devices_take_replicas() {
    let device = |name| format!(r#""{name}": (driver: Cpu(), memory: "44 KiB"),"#);
    let devices = ["a", "b", "c", "d"].map(device).concat();
    let four = r#"run_on: Partition(["a", "b", "c", "d"]), hint: Throughput"#;
    let host = load(&models::classifier(), &devices, four).unwrap();
    assert_eq!(column(&host, "device"), json!(["a", "b"]));
    for partition in partitions(&host) {
        assert!(partition["memory_bytes"].as_u64().unwrap() <= 44 << 10);
        assert_eq!(partition["replicas"].as_array().unwrap().len(), 1);
    }
    assert_classifies_as_unsplit(&host);

    let error = load(&models::classifier(), &devices, r#"run_on: Only("a")"#);
    assert_mentions(&error.err().unwrap().to_string(), &["not fit", "`memory`"]);
}

#[test]
fn every_node_that_cannot_run_is_listed_once_with_a_remedy() {
    let mut graph = GraphBuilder::new(17);
    let mut x = graph.input("x", DType::F32, dims![2]);
    for op in ["Fold", "Spindle", "Mutilate"] {
        let node = graph.node(op, &[x]).domain("com.example", 1);
        x = node.name(&op.to_uppercase()).output();
        graph.declare(x, DType::F32);
    }
    graph.output("y", x);
    let error = load(&bytes(&graph), "", "").err().unwrap().to_string();
    for name in ["FOLD", "SPINDLE", "MUTILATE"] {
        assert_eq!(error.matches(name).count(), 1, "{error}");
    }
    assert_mentions(&error, &["3 nodes", "interpreter refuses", "OnnxRuntime()"]);
}

#[test]
fn a_misspelt_operator_or_node_is_an_error() {
    let cases = [
        (
            r#""cpu": (driver: Cpu(), supported_ops: ["Rleu"])"#,
            "",
            "`Relu`",
        ),
        ("", r#"assign: {"Rleu_1": "interpreter"}"#, "\"Relu_1\""),
    ];
    for (devices, fields, suggestion) in cases {
        let error = load(&models::classifier(), devices, fields).err().unwrap();
        assert_mentions(&error.to_string(), &["Rleu", suggestion]);
    }
}

#[test]
fn scalars_and_empty_tensors_cross_between_devices() {
    let mut graph = GraphBuilder::new(17);
    let boxes = graph.input("boxes", DType::F32, dims![1, 2, 4]);
    let scores = graph.input("scores", DType::F32, dims![1, 1, 2]);
    let (most, overlap, least) = (graph.ints(&[9]), graph.scalar(0.5f32), graph.scalar(0.9f32));
    let kept = graph.node("NonMaxSuppression", &[boxes, scores, most, overlap, least]);
    let (kept, last) = (kept.name("nms").output(), graph.scalar(2i64));
    let indices = graph.node("Gather", &[kept, last]).attr("axis", 1).output();
    let found = graph
        .node("Gather", &[boxes, indices])
        .attr("axis", 1)
        .output();
    let twice = graph
        .node("Concat", &[found, found])
        .attr("axis", 1)
        .output();
    let count = graph.node("Size", &[twice]).name("count").output();
    let count = graph.op("Neg", &[count]);
    graph.output("found", twice);
    graph.output("count", count);
    let fields = r#"assign: {"nms": "interpreter", "count": "interpreter"}"#;
    let host = load(&bytes(&graph), "", fields).unwrap();
    assert!(partitions(&host).len() >= 3);
    for (best, detections) in [(0.1f32, 0), (0.95, 2)] {
        let scores = Tensor::new([1, 1, 2], vec![0.0, best]).unwrap();
        let inputs = [("boxes", noise(0, &[1, 2, 4], 1.0)), ("scores", scores)];
        let outputs = answer(&host, &inputs).unwrap();
        assert_eq!(outputs[0].shape(), [1, detections, 4]);
        assert_eq!(outputs[1], Tensor::scalar(-4 * detections as i64));
    }
}

type Operator = (&'static str, fn(f32, f32) -> f32);

/// Each operator is exact in float32, so every device must give the same bits.
const OPS: [Operator; 4] = [
    ("Add", |a, b| a + b),
    ("Sub", |a, b| a - b),
    ("Min", f32::min),
    ("Max", f32::max),
];
const WIDTH: usize = 64;

/// A model, and what it makes of `x`.
struct Dag {
    model: Vec<u8>,
    ops: Vec<&'static str>,
    x: Tensor<'static>,
    outputs: Vec<Tensor<'static>>,
}

fn random_dag(random: &mut Rng, nodes: usize) -> Dag {
    let row = |random: &mut Rng| -> Vec<f32> { (0..WIDTH).map(|_| random.i8(..).into()).collect() };
    let mut graph = GraphBuilder::new(17);
    let mut values = vec![(graph.input("x", DType::F32, dims![WIDTH]), row(random))];
    let (x, mut ops, mut outputs) = (list(&values[0].1), Vec::new(), Vec::new());
    for number in 0..nodes {
        if random.u8(..3) == 0 {
            let weights = row(random);
            values.push((graph.tensor(list(&weights)), weights));
        }
        let reach = values.len().saturating_sub(random.usize(2..8));
        let [a, b] = [(); 2].map(|()| values[random.usize(reach..values.len())].clone());
        let (op, compute) = OPS[random.usize(..OPS.len())];
        let id = graph
            .node(op, &[a.0, b.0])
            .name(&format!("n{number}"))
            .output();
        let result: Vec<f32> = (a.1.iter().zip(b.1)).map(|(&a, b)| compute(a, b)).collect();
        if number + 1 == nodes || random.u8(..4) == 0 {
            graph.output(&format!("y{number}"), id);
            outputs.push(list(&result));
        }
        ops.push(op);
        values.push((id, result));
    }
    let model = bytes(&graph);
    Dag {
        model,
        ops,
        x,
        outputs,
    }
}

/// Every node is placed once, partitions depend only on earlier ones, and the outputs are right.
fn check(dag: &Dag, host: &Host) {
    let mut placed = Vec::new();
    for (position, partition) in partitions(host).iter().enumerate() {
        for (op, count) in partition["ops"].as_object().unwrap() {
            placed.extend(vec![op.clone(); count.as_u64().unwrap() as usize]);
        }
        for source in partition["depends_on"].as_array().unwrap() {
            assert!(source["partition"].as_u64().unwrap() < position as u64);
        }
    }
    let mut ops = dag.ops.clone();
    ops.sort_unstable();
    placed.sort_unstable();
    assert_eq!(placed, ops);
    assert_eq!(answer(host, &[("x", dag.x.clone())]).unwrap(), dag.outputs);
}

#[test]
fn random_graphs_under_random_rules_give_the_right_answers() {
    let (mut much_cut, mut limited) = (0, 0);
    for seed in 0..60 {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let dag = random_dag(&mut random, 24);
        let mut rules = BTreeMap::new();
        let mut devices = String::new();
        for name in ["a", "b", "c"] {
            let ops = OPS.iter().map(|it| it.0).filter(|_| random.u8(..3) == 0);
            let (banned, memory): (Vec<_>, _) = (ops.collect(), random.u64(600..4000));
            let driver = if random.bool() { "Cpu" } else { "Interpreter" };
            let limits = format!(r#"unsupported_ops: {banned:?}, memory: "{memory} B""#);
            devices += &format!(r#""{name}": (driver: {driver}(), {limits}),"#);
            rules.insert(name, (banned, memory));
        }
        let fields = r#"run_on: Partition(["a", "b", "c", "cpu"])"#;
        let host = load(&dag.model, &devices, fields).unwrap();
        check(&dag, &host);
        let partitions = partitions(&host);
        for (name, (banned, memory)) in rules {
            let here = || partitions.iter().filter(|it| it["device"] == name);
            assert!(here().all(|it| banned.iter().all(|&op| it["ops"][op].is_null())));
            let used: u64 = here().map(|it| it["memory_bytes"].as_u64().unwrap()).sum();
            assert!(used <= memory);
        }
        much_cut += usize::from(partitions.len() > 3);
        let is_full = |it: &Value| it["cut"]["reason"].to_string().contains("is full");
        limited += usize::from(partitions.iter().any(is_full));
    }
    assert!(much_cut > 20 && limited > 5, "{much_cut}, {limited}");
}

#[test]
fn every_assignment_of_a_small_graph_gives_the_right_answers() {
    const NODES: usize = 4;
    for seed in 0..4 {
        let dag = random_dag(&mut Rng::with_seed(seed), NODES);
        for choice in 0..1 << NODES {
            let device = |node: usize| ["cpu", "interpreter"][choice >> node & 1];
            let assign: BTreeMap<_, _> = (0..NODES)
                .map(|it| (format!("n{it}"), device(it)))
                .collect();
            let host = load(&dag.model, "", &format!("assign: {assign:?}")).unwrap();
            check(&dag, &host);
            let moved = partitions(&host)
                .into_iter()
                .filter(|it| it["device"] == "interpreter");
            let ops = moved.flat_map(|it| it["ops"].as_object().unwrap().clone());
            let count: u64 = ops.map(|(_, count)| count.as_u64().unwrap()).sum();
            assert_eq!(count, u64::from(choice.count_ones()));
        }
    }
}

/// The `cpu` device, as if it were fast and at the far end of a slow link.
#[derive(serde::Deserialize)]
struct Remote {}

impl Plugin for Remote {
    const NAME: &str = "Remote";
    const SUMMARY: &str = "";
}

impl Device for Remote {
    fn query(&self, model: OnnxModel) -> Result<Vec<Refusal>> {
        Cpu::default().query(model)
    }

    fn estimate(&self, model: OnnxModel) -> Result<u64> {
        Cpu::default().estimate(model)
    }

    fn link(&self) -> Option<Link> {
        Some(Link {
            flops_per_second: 1e13,
            bytes_per_second: 1e8,
            latency_seconds: 1e-3,
        })
    }
}

impl StepDevice for Remote {
    fn compile(&self, model: OnnxModel, setting: &Setting) -> Result<Box<dyn Program>> {
        Cpu::default().compile(model, setting)
    }

    fn describe(
        &self,
        model: OnnxModel,
        setting: &Setting,
        shapes: &[Vec<usize>],
    ) -> Result<Description> {
        Cpu::default().describe(model, setting, shapes)
    }
}

#[test]
fn islands_that_are_not_worth_their_copies_are_absorbed_unless_forced() {
    let host = |assign: &str| {
        let folder = Folder::new();
        let remote = r#""remote": (driver: Remote(), unsupported_ops: ["Relu"])"#;
        let fields = format!(r#"run_on: Partition(["remote", "cpu"]), assign: {{{assign}}}"#);
        write_config(&folder, &models::classifier(), remote, &fields);
        let mut setup = setup();
        setup
            .plugins
            .linked
            .push(coreloom_abi::entry!(Remote: steps));
        Host::with_setup(Config::from_file(folder.path("host.ron")).unwrap(), setup).unwrap()
    };
    let absorbed = host("");
    assert_eq!(column(&absorbed, "device"), json!(["cpu"]));
    assert_mentions(
        &column(&absorbed, "notes").to_string(),
        &["would cost more"],
    );
    let forced = host(r#""Conv_2": "remote""#);
    assert_eq!(column(&forced, "device"), json!(["cpu", "remote", "cpu"]));
    assert_classifies_as_unsplit(&forced);
}
