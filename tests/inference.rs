//! What a network answers depends on its inputs alone.

use coreloom::config::Environment;
use coreloom::npy::Arrays;
use coreloom::{Config, ErrorKind, Host, Setup, Tensor, Topology, built_in_plugins};

use crate::models::{self, noise};
use crate::support::{Folder, assert_mentions, dylib};

fn text(batch: usize, length: usize) -> Arrays {
    let positions = || 0..(batch * length) as i64;
    let ids = positions().map(|at| at * 37 % 100).collect();
    let mask = positions().map(|at| i64::from(at % length as i64 <= 2 * length as i64 / 3));
    let named = |name: &str, values| (name.into(), Tensor::new([batch, length], values).unwrap());
    vec![named("ids", ids), named("mask", mask.collect())]
}

#[test]
fn a_token_outside_the_table_is_the_requests_fault() {
    let folder = Folder::new();
    let host = Host::from_file(folder.write("text.onnx", models::encoder())).unwrap();
    let model = host.model("model").unwrap();
    let mut inputs = text(1, 2);
    inputs[0].1 = Tensor::new([1, 2], vec![3i64, 100]).unwrap();
    let error = model.run(&inputs).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    assert_mentions(&error.to_string(), &["100"]);
    assert_eq!(model.run(text(1, 2)).unwrap()[0].shape(), [1, 2, 96]);
}

/// The answers of both networks, from `workers` threads that float over whatever CPUs there are.
fn answers(folder: &Folder, split: &str, workers: usize, dylibs: bool) -> Vec<Tensor<'static>> {
    let model =
        |name| format!(r#""{name}": (path: "{name}.onnx", split: {split}, run_on: Only("cpu"))"#);
    let text_of_config = format!("Host(models: {{{}, {}}})", model("vision"), model("text"));
    let mut config = Config::from_file(folder.write("host.ron", text_of_config)).unwrap();
    let mut plugins = built_in_plugins();
    if dylibs {
        plugins.linked.clear();
        let names = ["shared", "adaptive", "fixed_block", "cpu"];
        config.plugins = names.map(|name| dylib(&format!("coreloom_{name}"))).into();
    }
    let mut topology = Topology::built_in("ryzen-5950x").unwrap();
    (topology.isa, topology.quota_cpus) = (Topology::live().isa, Some(workers as f64));
    let mut setup = Setup::new(plugins);
    (setup.environment, setup.topology) = (Some(Environment::default()), Some(topology));
    let host = Host::with_setup(config, setup).unwrap();
    assert_eq!(host.plan().placement.models["text"].team.threads(), workers);

    let image = |batch| vec![("image".to_owned(), noise(1, &[batch, 3, 32, 32], 2.0))];
    let requests = [
        ("vision", image(1)),
        ("vision", image(3)),
        ("text", text(1, 5)),
        ("text", text(3, 77)),
    ];
    let answer = |(name, inputs): (_, Arrays)| host.model(name)?.run(&inputs);
    requests.map(|it| answer(it).unwrap()[0].clone()).into()
}

#[test]
fn bits_depend_on_neither_splitter_nor_workers_nor_linking() {
    let folder = Folder::new();
    folder.write("vision.onnx", models::classifier());
    folder.write("text.onnx", models::encoder());
    let expected = answers(&folder, "Adaptive", 1, false);
    for tensor in &expected {
        let values = tensor.as_slice::<f32>().unwrap();
        assert!(values.iter().all(|value| value.is_finite()) && values[0] != values[1]);
    }
    for split in ["Adaptive", "FixedBlock(size: 1)", "FixedBlock(size: 5)"] {
        for (workers, dylibs) in [(1, true), (2, false), (3, true), (7, false)] {
            let found = answers(&folder, split, workers, dylibs);
            assert!(
                found == expected,
                "{split}, {workers} workers, dylibs: {dylibs}"
            );
        }
    }
}
