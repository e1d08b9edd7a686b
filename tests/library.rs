//! The library's main job, on the real devices: loading, checking inputs, and running.

use std::num::NonZeroUsize;
use std::time::Duration;

use coreloom::config::{Batch, DeviceConfig, ModelConfig, Place, PoolConfig, RunOn, Traffic};
use coreloom::{Config, DType, Detail, ErrorKind, Host, Model, Options, Priority, Tensor};
use coreloom_graph::{GraphBuilder, dims};

use crate::models::{self, noise};
use crate::support::{Folder, assert_mentions};

fn adder() -> Model {
    let folder = Folder::new();
    let host = Host::from_file(folder.write("adder.onnx", models::adder())).unwrap();
    host.model("model").unwrap()
}

fn row(first: f32) -> Tensor<'static> {
    Tensor::new([1, 3], vec![first, 2.0, 3.0]).unwrap()
}

fn tokens(length: usize) -> [(&'static str, Tensor<'static>); 2] {
    let ids = (0..length as i64).map(|position| position * 7 % 100);
    let ids = Tensor::new([1, length], ids.collect()).unwrap();
    let mask = Tensor::new([1, length], vec![1i64; length]).unwrap();
    [("ids", ids), ("mask", mask)]
}

#[test]
fn inputs_are_borrowed_and_an_output_feeds_back_in() {
    let (model, numbers) = (adder(), [1f32, 2.0, 3.0]);
    let borrowed = Tensor::from_slice([1, 3], &numbers).unwrap();
    let once = model.run([("b", &borrowed), ("a", &borrowed)]).unwrap();
    let again = model.submit([("a", &once["sum"]), ("b", &borrowed)]);
    let again = again.unwrap().wait().unwrap();
    assert_eq!(again[0].as_slice::<f32>().unwrap(), [3.0, 6.0, 9.0]);

    let properties = model.properties().unwrap();
    assert_eq!(properties.inputs[1].to_string(), "float32[rows, 3]");
    assert_eq!(properties.outputs[0].name, "sum");
}

#[test]
fn wrong_inputs_say_what_was_expected() {
    let model = adder();
    let zeros = |shape: &[usize]| noise(0, shape, 0.0);
    let integers = Tensor::new([1, 3], vec![0i64; 3]).unwrap();
    let cases = [
        (vec![("a", row(0.0))], &["\"b\"", "float32[rows, 3]"][..]),
        (vec![("c", row(0.0))], &["unknown input", "`a`", "`b`"]),
        (vec![("a", row(0.0)), ("a", row(0.0))], &["given twice"]),
        (
            vec![("a", integers)],
            &["expected float32", "found int64", "astype(\"float32\")"],
        ),
        (vec![("a", zeros(&[3]))], &["dimensions", "float32[3]"]),
        (vec![("a", zeros(&[1, 4]))], &["axis 1", "[rows, 3]"]),
        (
            vec![("a", zeros(&[2, 3])), ("b", zeros(&[5, 3]))],
            &["one size for rows", "2 in \"a\" and 5 in \"b\""],
        ),
    ];
    for (inputs, parts) in &cases {
        let error = model.run(inputs).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert_mentions(&error.to_string(), parts);
    }
    let good = [("a", row(1.0)), ("b", row(1.0))];
    let error = model.run_with(&good, &Options::new().outputs(["summ"]));
    assert_mentions(&error.unwrap_err().to_string(), &["unknown output", "sum`"]);
    assert_eq!(model.run(&good).unwrap()[0].shape(), [1, 3]);
    let statistics = model.statistics().unwrap();
    assert_eq!((statistics.requests, statistics.failed), (1, 8));
}

#[test]
fn eight_callers_get_what_one_would() {
    let folder = Folder::new();
    let host = Host::from_file(folder.write("encoder.onnx", models::encoder())).unwrap();
    let model = host.model("model").unwrap();
    let lengths = [1, 5, 16, 17, 33, 40, 64, 100];
    let serial = lengths.map(|length| model.run(tokens(length)).unwrap());
    std::thread::scope(|scope| {
        for (length, expected) in lengths.into_iter().zip(&serial) {
            let model = model.clone();
            scope.spawn(move || {
                (0..3).for_each(|_| assert_eq!(&model.run(tokens(length)).unwrap(), expected));
            });
        }
    });
}

#[test]
fn an_input_that_is_also_an_output_is_no_longer_borrowed() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims![1, 3]);
    graph.output("x", x);
    let folder = Folder::new();
    folder.write("m.onnx", graph.build().unwrap().to_bytes());
    for run_on in [r#"Only("cpu")"#, r#"Only("interpreter")"#, "Auto([])"] {
        let text = format!(r#"(models: {{"m": (path: "m.onnx", run_on: {run_on})}})"#);
        let host = Host::from_file(folder.write("host.ron", text)).unwrap();
        let mut numbers = [1f32, 2.0, 3.0];
        let borrowed = Tensor::from_slice([1, 3], &numbers).unwrap();
        let outputs = host.model("m").unwrap().run([("x", borrowed)]).unwrap();
        std::hint::black_box(&mut numbers).fill(0.0);
        assert_eq!(outputs[0], row(1.0), "{run_on}");
    }
}

#[test]
fn devices_and_pools_can_be_added_in_code() {
    let mut pool = PoolConfig::default();
    pool.priority = Priority::Low;
    let mut model = ModelConfig::from_bytes(models::adder());
    model.run_on = Some(RunOn::Only("card".into()));
    model.place = vec![Place::Pool("side".into())];
    let config = Config::new()
        .with_device("card", DeviceConfig::new("Simulated".parse().unwrap()))
        .with_pool("side", pool)
        .with_model("m", model);
    let host = Host::new(config).unwrap();

    let model = host.model("m").unwrap();
    let outputs = model.run([("a", row(1.0)), ("b", row(1.0))]).unwrap();
    assert_eq!(outputs.devices(), ["card"]);
    let plan = host.plan().to_json();
    assert_eq!(plan["models"]["m"]["pool"], "side");
    assert_eq!(plan["pools"]["side"]["priority"], "Low");
    let (side, mut numbers) = (host.pool("side").unwrap(), [9; 4]);
    let number = |index, chunk: &mut [usize]| chunk.fill(index);
    side.for_each_chunk(&mut numbers, 2, number).unwrap();
    assert_eq!(numbers, [0, 0, 1, 1]);
}

#[test]
fn numbers_set_in_code_have_the_limits_of_a_file() {
    type Edit = fn(&mut ModelConfig);
    let cases: [(&str, Edit); 7] = [
        ("auto.stuck", |it| {
            it.auto.get_or_insert_default().stuck = Duration::MAX
        }),
        ("auto.try_again", |it| {
            it.auto.get_or_insert_default().try_again = Duration::ZERO
        }),
        ("auto.tolerance", |it| {
            it.auto.get_or_insert_default().tolerance = f64::NAN
        }),
        ("batch.wait", |it| {
            it.batch = Some(Batch::new(NonZeroUsize::MIN, Duration::MAX))
        }),
        ("deadline", |it| it.deadline = Some(Duration::ZERO)),
        ("traffic", |it| {
            it.traffic = Traffic::Poisson { per_second: 0.0 }
        }),
        ("traffic", |it| {
            it.traffic = Traffic::Periodic {
                every: Duration::ZERO,
            }
        }),
    ];
    for (field, edit) in cases {
        let mut model = ModelConfig::from_bytes(models::adder());
        model.run_on = Some(RunOn::Auto(Vec::new()));
        edit(&mut model);
        let error = Host::new(Config::new().with_model("m", model)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_mentions(&error.to_string(), &["model \"m\"", field]);
    }
}

#[test]
fn a_recording_has_each_step_and_warming_up_is_not_counted() {
    let folder = Folder::new();
    let mut config = ModelConfig::new(folder.write("encoder.onnx", models::encoder()));
    config.shapes.insert("ids".into(), vec![1, 64]);
    let host = Host::new(Config::new().with_model("text", config)).unwrap();
    let model = host.model("text").unwrap();
    assert_eq!(model.statistics().unwrap(), Default::default());

    model.record(Detail::Timeline);
    let inputs = &model.sample_inputs().unwrap()[0];
    let timing = model.run(inputs).unwrap().timing();
    let recording = model.take_recording();
    let profiled: f64 = recording.profile.iter().map(|step| step.ms).sum();
    assert!(profiled > 0.0 && profiled <= (timing.finished - timing.started).as_secs_f64() * 1e3);
    let statistics = model.statistics().unwrap();
    assert!(!recording.blocks.is_empty() && !statistics.cpu_time.is_zero());
    for block in recording.blocks {
        assert!(timing.started <= block.time.start && block.time.end <= timing.finished);
    }
    assert!(
        statistics
            .cpus_seen
            .is_subset(&host.plan().placement.models["text"].team.cpus)
    );
}

#[test]
fn a_host_can_be_dropped_after_a_run_that_never_ends() {
    let folder = Folder::new();
    folder.write("adder.onnx", models::adder());
    let config = r#"(devices: {"hung": (driver: Simulated(fault: Hang(after: 0)))},
                     models: {"m": (path: "adder.onnx", run_on: Only("hung"))})"#;
    let host = Host::from_file(folder.write("host.ron", config)).unwrap();
    let model = host.model("m").unwrap();
    let mut request = model.submit([("a", row(1.0)), ("b", row(1.0))]).unwrap();
    assert!(!request.wait_timeout(Duration::from_millis(100)));
    request.cancel();
    assert_eq!(request.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    drop((model, host));
}
