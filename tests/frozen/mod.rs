//! What users made with a release must work with every later one. Each folder here holds such
//! files as they were at its release: add to them, and never change them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use coreloom::config::{Environment, Traffic, WhenFull, WhenLate};
use coreloom::{Config, DType, Plan, Tensor, Topology, built_in_plugins, npy};
use coreloom_graph::{GraphBuilder, dims};
use serde_json::Value;

use crate::support::{Folder, assert_mentions, finish, repository};

fn frozen(name: &str) -> PathBuf {
    repository().join("tests/frozen/0.1").join(name)
}

/// A copy of the release's files, with the model and the input that they name.
fn folder() -> Folder {
    let folder = Folder::new();
    for file in fs::read_dir(frozen("")).unwrap().map(Result::unwrap) {
        folder.write(
            file.file_name().to_str().unwrap(),
            fs::read(file.path()).unwrap(),
        );
    }
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims!["rows", 3]);
    let y = graph.node("Relu", &[x]).name("rectify").output();
    graph.output("y", y);
    graph.save(folder.path("relu.onnx")).unwrap();
    let x = Tensor::new([2, 3], vec![1f32, -2.0, 3.0, -4.0, 5.0, -6.0]).unwrap();
    npy::write_npz(folder.path("x.npz"), [("x", &x)]).unwrap();
    folder
}

/// Later releases may add keys.
#[track_caller]
fn assert_includes(now: &Value, then: &Value, path: &str) {
    match then {
        Value::Object(fields) => {
            for (key, then) in fields {
                let now = now
                    .get(key)
                    .unwrap_or_else(|| panic!("{path}.{key} is gone"));
                assert_includes(now, then, &format!("{path}.{key}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{path}");
            for (index, then) in items.iter().enumerate() {
                assert_includes(&now[index], then, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

fn assert_prints(folder: &Folder, args: &[&str], expected: &str) {
    let now = folder.coreloom(&[args, &["--format", "json"]].concat());
    let then = serde_json::from_slice(&fs::read(frozen(expected)).unwrap()).unwrap();
    assert_includes(&now.json(), &then, expected);
}

#[test]
fn topologies_open_whole_and_lose_nothing_when_saved_again() {
    let folder = folder();
    for name in ["laptop", "measured"] {
        let (file, expected) = (format!("{name}.ron"), format!("{name}.json"));
        assert_prints(&folder, &["topology", &file], &expected);
        folder.write(
            "again.ron",
            Topology::from_file(frozen(&file)).unwrap().to_ron(),
        );
        assert_prints(&folder, &["topology", "again.ron"], &expected);
    }
}

#[test]
fn configs_give_their_plans() {
    for name in ["every-field", "shortest"] {
        let args = ["plan", &format!("{name}.ron"), "--topology", "laptop.ron"];
        assert_prints(&folder(), &args, &format!("{name}.json"));
    }
}

#[test]
fn fields_that_no_plan_shows_keep_their_meaning() {
    let config = Config::from_file(frozen("every-field.ron")).unwrap();
    let [reserved, masked] = ["reserved", "masked"].map(|name| &config.models[name]);
    let ms = Duration::from_millis;
    assert_eq!(config.devices["narrow"].memory.unwrap().0, 2_000_000_000);
    assert_eq!(reserved.deadline, Some(Duration::from_micros(12_500)));
    let queue = &reserved.queue;
    assert_eq!(queue.max.get(), 64);
    assert_eq!(
        (queue.when_full, queue.when_late),
        (WhenFull::DropOldest, WhenLate::Fail)
    );
    assert_eq!(masked.queue.when_full, WhenFull::Wait);
    assert_eq!(reserved.shapes["x"], [4, 3]);
    assert!(matches!(
        reserved.traffic,
        Traffic::Poisson { per_second: 20.0 }
    ));
    let auto = reserved.auto.as_ref().unwrap();
    assert_eq!([auto.start_on_cpu, auto.check, auto.retry], [false; 3]);
    assert_eq!(
        (auto.tolerance, auto.stuck, auto.try_again),
        (0.25, ms(700), ms(900))
    );
    let batch = masked.batch.as_ref().unwrap();
    assert_eq!((batch.max.get(), batch.wait), (16, ms(2)));
    assert_eq!(config.models["pooled"].samples.len(), 1);
}

#[test]
fn a_c_plugin_built_against_the_released_header_serves_in_every_role() {
    for kind in ["-DSTEPS", "-DENGINE"] {
        let folder = folder();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", kind, "whole.c", "-o", "libwhole.so"]);
        finish(cc.current_dir(folder.path(""))).text();
        let plan = [
            "plan",
            "whole.ron",
            "--topology",
            "laptop.ron",
            "--format",
            "json",
        ];
        let plan = &folder.coreloom(&plan).json()["models"]["m"];
        assert_eq!(plan["cpus"], serde_json::json!([21]));
        assert_eq!(plan["partitions"][0]["memory_bytes"], 4242);
        let printed = folder.coreloom(&["run", "whole.ron", "--input", "x.npz"]);
        assert_mentions(&printed.text(), &["1.0 0.0 3.0 0.0 5.0 0.0"]);
    }
}

/// Covers the fields and constants that the plugin above does not use.
#[test]
fn the_header_has_only_grown_since_its_release() {
    let read = |path: PathBuf| {
        let text = fs::read_to_string(path).unwrap();
        let code = text
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"));
        let code = code.filter(|line| !line.contains("define CORELOOM_ABI_MINOR"));
        let (macros, types): (Vec<_>, Vec<_>) = code.partition(|line| line.starts_with('#'));
        let types: String = types.concat().split_whitespace().collect();
        let types = types.split("typedef").map(String::from);
        Vec::from_iter(types.chain(macros.into_iter().map(String::from)))
    };
    let now = read(repository().join("runtime/abi/include/coreloom.h"));
    for then in read(frozen("coreloom.h")) {
        // Only a struct that starts with its size can take more fields.
        let growing = then
            .rsplit_once('}')
            .filter(|_| then.starts_with("struct{size_tsize;"));
        let is_kept = |now: &String| match growing {
            Some((fields, name)) => now.starts_with(fields) && now.ends_with(&format!("}}{name}")),
            None => *now == then,
        };
        assert!(now.iter().any(is_kept), "changed or gone: {then}");
    }
}

#[test]
fn a_program_can_plan_for_a_machine_that_is_not_there() {
    let folder = folder();
    let config = Config::from_file(folder.path("every-field.ron")).unwrap();
    let machine = Topology::from_file(folder.path("laptop.ron")).unwrap();
    let plan = Plan::new(
        &config,
        &built_in_plugins(),
        &Environment::default(),
        &machine,
    )
    .unwrap();
    assert_eq!(plan.cpus("masked").unwrap().to_string(), "12-15");
    assert_eq!(plan.cpus("absent"), None);
}
