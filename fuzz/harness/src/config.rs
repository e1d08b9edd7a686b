//! A config gives a plan that can be shown in every form, or an error that points into its text.

use std::path::Path;
use std::sync::LazyLock;

use coreloom_abi::DType;
use coreloom_graph::{GraphBuilder, dims};
use coreloom_host::config::{Environment, PluginChoice};
use coreloom_host::plugins::{Defaults, Plugins};
use coreloom_host::{Config, ConfigError, Plan};
use coreloom_topology::Topology;

use crate::Target;

pub const TARGET: Target = Target {
    check,
    seeds: || {
        let shortest = r#"(models: {"a": (path: "m.onnx", place: Reserved(cores: 4))})"#;
        vec![include_str!("../seeds/host.ron").into(), shortest.into()]
    },
};

fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    match text.parse().and_then(plan) {
        Ok(plan) => {
            assert_is_markup(&plan.to_svg());
            for shown in [plan.to_string(), plan.to_dot(), plan.to_json().to_string()] {
                assert!(!shown.contains(['\0', '\r', '\u{1b}']), "{shown:?}");
            }
            true
        }
        Err(error) => {
            // That is how a plugin's panic arrives, where it unwinds.
            assert!(!error.to_string().contains("panicked"), "{error}");
            let line = error.location().map_or(1, |at| at.line);
            assert!(line <= text.matches('\n').count() + 1, "{error}");
            false
        }
    }
}

/// Whatever files the config names, this opens only a model of its own.
fn plan(mut config: Config) -> Result<Plan, ConfigError> {
    static MACHINE: LazyLock<Topology> =
        LazyLock::new(|| Topology::built_in("meteor-lake-h").unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    save_model(file.path());
    config.plugins.clear();
    (config.models.values_mut()).for_each(|model| model.path = file.path().into());
    Plan::new(&config, &plugins(), &Environment::default(), &MACHINE)
}

fn save_model(path: &Path) {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, dims!["batch", "length"]);
    let scores = graph.op("Softmax", &[x]);
    let y = graph.op("Neg", &[scores]);
    graph.output("y", y);
    graph.save(path).unwrap();
}

fn plugins() -> Plugins {
    let entries = [
        coreloom_shared::ENTRY,
        coreloom_reserved::ENTRY,
        coreloom_explicit_mask::ENTRY,
        coreloom_adaptive::ENTRY,
        coreloom_fixed_block::ENTRY,
        coreloom_cpu::ENTRY,
        coreloom_simulated::ENTRY,
    ];
    let choice = |name: &str| name.parse::<PluginChoice>().unwrap();
    let defaults = Defaults {
        place: choice("Shared"),
        split: choice("Adaptive"),
        mask_placer: "ExplicitMask".into(),
        devices: vec![("cpu".into(), choice("Cpu"))],
    };
    Plugins::new(entries, defaults)
}

/// Only our own tags and entities, and no character that XML forbids.
pub(crate) fn assert_is_markup(svg: &str) {
    let all_start = |mark: char, known: &[&str]| {
        let mut rests = svg.split(mark).skip(1);
        rests.all(|rest| known.iter().any(|start| rest.starts_with(start)))
    };
    let tags = ["svg ", "/svg>", "g ", "/g>", "rect ", "text ", "/text>"];
    assert!(all_start('<', &tags), "{svg}");
    assert!(all_start('&', &["amp;", "lt;", "gt;"]), "{svg}");
    let is_forbidden = |c| (c < ' ' && c != '\n') || matches!(c, '\u{fffe}' | '\u{ffff}');
    assert!(!svg.contains(is_forbidden), "{svg:?}");
}
