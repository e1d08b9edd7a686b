//! Our own plugins are not special: as dylibs, they do just what they do linked in.

use coreloom::config::Environment;
use coreloom::{Config, Host, Setup};
use coreloom_host::plugins::Registry;

use crate::models::{classifier, noise};
use crate::placement::{config_text, machine};
use crate::support::{Folder, assert_mentions, dylib};

const LIBRARIES: [&str; 6] = [
    "coreloom_adaptive",
    "coreloom_cpu",
    "coreloom_explicit_mask",
    "coreloom_fixed_block",
    "coreloom_reserved",
    "coreloom_shared",
];

/// Every scheduler is used, and every node is on `cpu`.
const MODELS: [(&str, &str); 3] = [
    (
        "masked",
        r#"run_on: Only("cpu"), place: ExplicitMask(cpus: "0-1"), split: Adaptive"#,
    ),
    (
        "reserved",
        r#"run_on: Only("cpu"), place: Reserved(cores: 3), split: FixedBlock(size: 2)"#,
    ),
    (
        "shared",
        r#"run_on: Only("cpu"), place: Shared(class: Efficient), hint: Throughput"#,
    ),
];

fn config(folder: &Folder, models: &[(&str, &str)]) -> Config {
    folder.write("m.onnx", classifier());
    Config::from_file(folder.write("host.ron", config_text("", models))).unwrap()
}

fn linked_in() -> Setup {
    let mut setup = Setup::new(coreloom::built_in_plugins());
    setup.topology = Some(machine("rk3588"));
    setup.environment = Some(Environment::default());
    setup
}

fn none_linked_in() -> Setup {
    let mut setup = linked_in();
    setup.plugins.linked.clear();
    setup
}

/// The plan, and the bits that each model answers with.
fn behaviour(config: &Config, setup: Setup) -> (serde_json::Value, Vec<Vec<u32>>) {
    let host = Host::with_setup(config.clone(), setup).unwrap();
    let image = noise(1, &[3, 3, 32, 32], 1.0);
    let answers = MODELS.map(|(name, _)| {
        let outputs = host.model(name).unwrap().run([("image", &image)]).unwrap();
        let logits = outputs[0].as_slice::<f32>().unwrap();
        logits.iter().map(|logit| logit.to_bits()).collect()
    });
    (host.plan().to_json(), answers.into())
}

#[test]
fn the_schedulers_and_the_cpu_device_do_the_same_linked_in_listed_and_found_by_name() {
    let folder = Folder::new();
    let mut config = config(&folder, &MODELS);
    let (plan, answers) = behaviour(&config, linked_in());
    assert_eq!(
        plan["models"]["reserved"]["cpus"],
        serde_json::json!([4, 5, 6])
    );
    assert!(answers[0].len() == 30 && answers[0][0] != answers[0][1]);
    assert!(answers.iter().all(|answer| *answer == answers[0]));
    let expected = (plan, answers);

    // The dylibs lie beside this program.
    assert_eq!(behaviour(&config, none_linked_in()), expected);

    config.plugins = LIBRARIES.map(dylib).into();
    assert_eq!(behaviour(&config, none_linked_in()), expected);
    let (setup, environment) = (none_linked_in(), Environment::default());
    let registry = Registry::new(&config, &setup.plugins, &environment).unwrap();
    let files = registry.found().map(|found| found.file.clone());
    assert!(files.eq(LIBRARIES.map(|name| dylib(name).canonicalize().ok())));
}

#[test]
fn a_typo_in_the_options_of_a_dylib_is_shown_at_its_place() {
    let config = config(&Folder::new(), &[("a", "place: Reserved(core: 1)")]);
    let error = Host::with_setup(config, none_linked_in()).unwrap_err();
    assert_mentions(
        &error.to_string(),
        &["did you mean `cores`?", "host.ron:2:39"],
    );
}
