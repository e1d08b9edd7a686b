//! The `interpreter` and `onnxruntime` devices, and what the tests of files and partitions share.
//!
//! `cargo xtask conformance` checks the operators, and `cargo xtask verify` all that needs ONNX
//! Runtime's own library.

use coreloom::config::Environment;
use coreloom::{Config, DType, Error, Host, Setup, Tensor, built_in_plugins};
use coreloom_graph::{GraphBuilder, dims};

use crate::models::{self, noise};
use crate::support::{Folder, assert_mentions, dylib};

pub const INTERPRETER: &str = r#"run_on: Only("interpreter")"#;

/// Writes `model` and a config for it. `devices` and `fields` go between its braces and brackets.
pub fn write_config(folder: &Folder, model: &[u8], devices: &str, fields: &str) {
    folder.write("model.onnx", model);
    let model = format!(r#""model": (path: "model.onnx", {fields})"#);
    let config = format!("Host(devices: {{{devices}}}, models: {{{model}}})");
    folder.write("host.ron", config);
}

/// The built-in plugins, and none of the user's variables.
pub fn setup() -> Setup {
    let mut setup = Setup::new(built_in_plugins());
    setup.environment = Some(Environment::default());
    setup
}

/// The host of a config file or a model file.
pub fn open(folder: &Folder, file: &str) -> Result<Host, Error> {
    Host::with_setup(Config::from_file(folder.path(file)).unwrap(), setup())
}

pub fn load(model: &[u8], devices: &str, fields: &str) -> Result<Host, Error> {
    let folder = Folder::new();
    write_config(&folder, model, devices, fields);
    open(&folder, "host.ron")
}

pub fn bytes(graph: &GraphBuilder) -> Vec<u8> {
    graph.build().unwrap().to_bytes()
}

/// The outputs of the host's one model, in order.
pub fn answer(host: &Host, inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor<'static>>, Error> {
    let outputs = host.model("model")?.run(inputs)?;
    Ok(outputs.into_iter().map(|(_, tensor)| tensor).collect())
}

pub fn list<T: coreloom::Element>(elements: &[T]) -> Tensor<'static> {
    Tensor::new([elements.len()], elements.to_vec()).unwrap()
}

#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor) {
    assert_eq!(found.shape(), expected.shape());
    let [found, expected] = [found, expected].map(|it| it.as_slice::<f32>().unwrap());
    for (found, expected) in found.iter().zip(expected) {
        let is_close = (found - expected).abs() <= 1e-4 * (1.0 + expected.abs());
        assert!(is_close, "{found} is not {expected}");
    }
}

#[test]
fn the_interpreter_agrees_with_cpu_on_whole_models() {
    let ids = Tensor::new([2, 3], vec![5i64, 99, 0, 7, 7, 31]).unwrap();
    let mask = Tensor::new([2, 3], vec![1i64, 1, 1, 1, 1, 0]).unwrap();
    let image = noise(1, &[2, 3, 32, 32], 1.0);
    let cases = [
        (models::classifier(), vec![("image", image)]),
        (models::encoder(), vec![("ids", ids), ("mask", mask)]),
    ];
    for (model, inputs) in cases {
        let [ours, theirs] = [r#"run_on: Only("cpu")"#, INTERPRETER]
            .map(|fields| answer(&load(&model, "", fields).unwrap(), &inputs).unwrap());
        assert_close(&theirs[0], &ours[0]);
    }
}

#[test]
fn an_int64_that_does_not_fit_is_an_error_and_never_wraps() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::I64, dims![1]);
    let square = graph.node("Mul", &[x, x]).name("square").output();
    graph.output("y", square);
    let host = load(&bytes(&graph), "", INTERPRETER).unwrap();
    let square = |x: i64| answer(&host, &[("x", list(&[x]))]);
    let failure = |x| square(x).unwrap_err().to_string();
    assert_mentions(&failure(1 << 40), &["\"x\"", "1099511627776", "not fit"]);
    assert_mentions(&failure(1 << 16), &["square", "does not fit"]);
    assert_eq!(square(-46_000).unwrap(), [list(&[2_116_000_000i64])]);

    let huge = graph.scalar(1i64 << 31);
    let sum = graph.node("Add", &[x, huge]).name("sum").output();
    graph.output("z", sum);
    let refusal = load(&bytes(&graph), "", INTERPRETER).err().unwrap();
    assert_mentions(&refusal.to_string(), &["\"sum\"", "2147483648", "remedy"]);
}

#[test]
fn a_huge_int64_may_still_mean_the_end_of_an_axis() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![3]);
    let (start, end, axis) = (graph.ints(&[1]), graph.scalar(i64::MAX), graph.ints(&[0]));
    let end = graph.op("Unsqueeze", &[end, axis]);
    let tail = graph.op("Slice", &[x, start, end]);
    graph.output("y", tail);
    let host = load(&bytes(&graph), "", INTERPRETER).unwrap();
    let outputs = answer(&host, &[("x", list(&[1f32, 2.0, 3.0]))]).unwrap();
    assert_eq!(outputs, [list(&[2f32, 3.0])]);
}

#[test]
fn the_interpreter_really_divides() {
    let mut graph = GraphBuilder::new(17);
    let (x, divisor) = (
        graph.input("x", DType::F32, dims!["n"]),
        graph.scalar(41f32),
    );
    let quotient = graph.op("Div", &[x, divisor]);
    graph.output("y", quotient);
    let host = load(&bytes(&graph), "", INTERPRETER).unwrap();
    let outputs = answer(&host, &[("x", list(&[41f32]))]).unwrap();
    assert_eq!(outputs, [list(&[1f32])]);
}

/// Kokoro's vocoder divides one part of each bin by the other, in silence too.
#[test]
fn the_spectrum_of_a_steady_signal_has_a_phase() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1, 20]);
    let hann = |time: u8| 0.5 - 0.5 * (std::f32::consts::TAU * f32::from(time) / 20.0).cos();
    let window = graph.constant([20], (0..20).map(hann).collect());
    let step = graph.scalar(5i64);
    let spectrum = graph.op("STFT", &[x, step, window]);
    graph.output("y", spectrum);
    let host = load(&bytes(&graph), "", INTERPRETER).unwrap();
    for level in [-0.029_f32, 0.013, 0.1] {
        let steady = Tensor::new([1, 20], vec![level; 20]).unwrap();
        let outputs = answer(&host, &[("x", steady)]).unwrap();
        let bins = outputs[0].as_slice::<f32>().unwrap();
        assert!((bins[0] - 10.0 * level).abs() < 1e-6);
        assert!(bins.chunks(2).all(|bin| !(bin[1] / bin[0]).is_nan()));
    }
}

#[test]
fn the_interpreter_is_also_a_dylib() {
    let folder = Folder::new();
    folder.write("model.onnx", models::adder());
    let names = ["shared", "adaptive", "interpreter"];
    let plugins = names.map(|name| dylib(&format!("coreloom_{name}")));
    let model = format!(r#""model": (path: "model.onnx", {INTERPRETER})"#);
    let config = format!("Host(plugins: {plugins:?}, models: {{{model}}})");
    let mut setup = setup();
    setup.plugins.linked.clear();
    let config = Config::from_file(folder.write("host.ron", config)).unwrap();
    let host = Host::with_setup(config, setup).unwrap();
    let row = Tensor::new([1, 3], vec![1f32, 2.0, 3.0]).unwrap();
    let outputs = answer(&host, &[("a", row.clone()), ("b", row)]).unwrap();
    assert_eq!(outputs[0].as_slice::<f32>().unwrap(), [2.0, 4.0, 6.0]);
}

/// rten's own pool, which its optimiser would start, has a thread for each core and no mask.
#[cfg(target_os = "linux")]
#[test]
fn the_interpreters_threads_stay_on_the_models_cpus() {
    use std::collections::BTreeMap;

    let folder = Folder::new();
    let machine = folder.coreloom(&["topology", "--format", "json"]).json();
    let mut cpus = machine["cpus"].as_array().unwrap().iter();
    let cpu = cpus.rfind(|cpu| cpu["allowed"] == true).unwrap()["id"].to_string();
    let fields = format!(r#"{INTERPRETER}, place: ExplicitMask(cpus: "{cpu}")"#);
    write_config(&folder, &models::classifier(), "", &fields);
    let mut bench = folder.command(&["bench", "host.ron", "--seconds", "1"]);
    let mut bench = bench.stdout(std::process::Stdio::null()).spawn().unwrap();
    let mut masks = BTreeMap::new();
    while bench.try_wait().unwrap().is_none() {
        let threads = std::fs::read_dir(format!("/proc/{}/task", bench.id()));
        for thread in threads.into_iter().flatten().flatten() {
            let status = std::fs::read_to_string(thread.path().join("status")).unwrap_or_default();
            let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
            if field("Name:\trten").is_some() {
                masks.insert(
                    thread.path(),
                    field("Cpus_allowed_list:\t").unwrap().to_owned(),
                );
            }
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    assert!(bench.wait().unwrap().success());
    assert_eq!(masks.into_values().collect::<Vec<_>>(), [cpu]);
}

#[test]
fn a_named_device_that_cannot_start_fails_the_load() {
    let folder = Folder::new();
    let device = r#""ort": (driver: OnnxRuntime(library: "lib/missing.so"))"#;
    let fields = r#"run_on: Partition(["cpu", "ort"])"#;
    write_config(&folder, &models::adder(), device, fields);
    let mut run = folder.command(&["run", "host.ron"]);
    run.env(
        "CORELOOM_PLUGIN_PATH",
        dylib("coreloom_onnxruntime").parent().unwrap(),
    );
    let error = crate::support::finish(&mut run).failure();
    assert_mentions(&error, &["\"ort\"", "lib/missing.so", "set `library`"]);
}
