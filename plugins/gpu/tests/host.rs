//! The dylib in a host, through the public library.

use std::io::Write;
use std::time::Duration;

use coreloom::config::Environment;
use coreloom::{Config, DType, Host, Model, Outputs, Setup, Tensor};
use coreloom_graph::{GraphBuilder, dims};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(300);

/// A host with the model `relu(x × [[1, 2], [3, -4]])`, and a device `gpu` with these options.
fn start(options: &str, run_on: &str) -> coreloom::Result<(Model, Host, TempDir)> {
    let (folder, mut graph) = (TempDir::new().unwrap(), GraphBuilder::new(17));
    let x = graph.input("x", DType::F32, dims!["rows", 2]);
    let weights = graph.constant([2, 2], vec![1f32, 2.0, 3.0, -4.0]);
    let product = graph.op("MatMul", &[x, weights]);
    let y = graph.op("Relu", &[product]);
    graph.output("y", y);
    let path = folder.path().join("model.onnx");
    graph.save(&path).unwrap();

    let config = format!(
        r#"Host(
            devices: {{"gpu": (driver: Gpu({options}))}},
            models: {{"model": (path: {path:?}, run_on: {run_on})}},
        )"#
    );
    // Cargo builds the dylib beside this program.
    let (mut environment, program) = (Environment::default(), std::env::current_exe().unwrap());
    environment.plugin_path = vec![program.parent().unwrap().into()];
    let mut setup = Setup::new(coreloom::built_in_plugins());
    setup.environment = Some(environment);
    let host = Host::with_setup(config.parse::<Config>().unwrap(), setup)?;
    Ok((host.model("model")?, host, folder))
}

/// Whether there is an adapter with these options. Otherwise it says that the test is left out.
fn has_adapter(options: &str) -> bool {
    let Err(error) = start(options, r#"Only("gpu")"#) else {
        return true;
    };
    let is_excused = std::env::var_os("CORELOOM_REQUIRE_GPU").is_none();
    assert!(
        is_excused && error.to_string().contains("no adapter"),
        "{error}"
    );
    // The harness would hide what `eprintln` writes.
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    _ = writeln!(
        std::io::stderr(),
        "LEFT OUT: {test}, since there is no adapter"
    );
    false
}

fn input() -> Tensor<'static> {
    Tensor::new([2, 2], vec![1f32, 1.0, 2.0, 0.0]).unwrap()
}

/// Checks the answer to [`input`].
#[track_caller]
fn ask(model: &Model, x: Tensor<'static>) -> Outputs {
    let outputs = model.run([("x", x)]).unwrap();
    let y = outputs.get("y").unwrap();
    assert_eq!(y.as_slice::<f32>().unwrap(), [4.0, 0.0, 2.0, 4.0]);
    outputs
}

#[test]
fn the_cpu_answers_first_and_requests_then_move_to_the_gpu() {
    if !has_adapter("") {
        return;
    }
    let (model, _host, _folder) = start("", r#"Auto(["gpu", "cpu"])"#).unwrap();
    // The GPU cannot take over before the CPU has an answer to compare with.
    assert_eq!(ask(&model, input()).devices(), ["cpu"]);
    assert!(model.wait_until_ready(PATIENCE).unwrap());
    assert_eq!(ask(&model, input()).devices(), ["gpu"]);

    let uploaded = model.context(PATIENCE).unwrap().upload(input()).unwrap();
    assert!(uploaded.is_on_device());
    assert_eq!(ask(&model, uploaded).devices(), ["gpu"]);
}

#[test]
fn a_software_adapter_ranks_below_the_cpu() {
    if !has_adapter("kind: Software") {
        return;
    }
    let (model, _host, _folder) = start("kind: Software", "Auto([])").unwrap();
    assert!(model.wait_until_ready(PATIENCE).unwrap());
    assert_eq!(
        model.properties().unwrap().device_priorities,
        ["cpu", "gpu"]
    );
    assert_eq!(ask(&model, input()).devices(), ["cpu"]);
}

#[test]
fn a_missing_adapter_loses_under_auto_and_fails_under_only() {
    let (model, _host, _folder) = start("index: 99", r#"Auto(["gpu", "cpu"])"#).unwrap();
    assert!(model.wait_until_ready(PATIENCE).unwrap());
    assert_eq!(ask(&model, input()).devices(), ["cpu"]);
    let passed_over = model.properties().unwrap().passed_over;
    assert!(format!("{passed_over:?}").contains("there is no adapter"));
    let error = start("index: 99", r#"Only("gpu")"#).err().unwrap();
    assert!(error.to_string().contains("there is no adapter"), "{error}");
}
