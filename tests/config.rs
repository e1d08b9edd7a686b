//! Configs as people save and type them, and what they are told of their mistakes.

use std::path::Path;

use coreloom::config::{Environment, ModelConfig, Priority};
use coreloom::{Config, ConfigError, Plan};
use expect_test::expect;

use crate::placement::{machine, stand_in};
use crate::support::{Folder, assert_mentions, finish};

const CLEAN: &str = r#"Host(
    cpus: "0-3,6",
    memory: "4 GiB",
    models: {
        "search": (
            path: "m.onnx",
            place: [Reserved(cores: 2, class: Efficient, lend: true), Shared],
            split: FixedBlock(size: 16),
            priority: High,
            deadline_ms: 50
        )
    }
)
"#;

fn plan(config: &Config) -> Result<Plan, ConfigError> {
    let (plugins, environment) = (coreloom::built_in_plugins(), Environment::default());
    Plan::new(config, &plugins, &environment, &machine("rk3588"))
}

/// The plan of a file with these bytes, beside the model `m.onnx`.
fn plan_file(bytes: impl AsRef<[u8]>) -> Result<Plan, ConfigError> {
    let folder = Folder::new();
    folder.write("m.onnx", stand_in());
    plan(&Config::from_file(folder.write("host.ron", bytes))?)
}

#[test]
fn a_config_means_the_same_however_it_is_saved_or_typed() {
    let clean = plan_file(CLEAN).unwrap();
    let changes = [
        ("\n", "\r\n"),
        ("\n", " // a comment, with \"Some(\"\r"),
        ("\n", ""),
        ("    ", "\t"),
        (": ", ":\u{a0}"),
        (": ", " : /* é /* nested */ */\n"),
        (", ", ", // why\n"),
        ("Host(", "\u{feff}Host("),
        ("Host(", "("),
        ("Host(", "#![enable(implicit_some)]\nHost ("),
        ("\": (", "\": Model("),
        ("\n)\n", ",\n) // the end"),
        ("true), Shared]", "true,), Shared(),]"),
        ("Reserved(", "Reserved ("),
        ("\"4 GiB\"", "Some(\"4GiB\")"),
        ("\"0-3,6\"", "Some(\" 6, 0 - 3,\")"),
        ("\"0-3,6\"", "\"0-3, 6\""),
        ("\"4 GiB\"", "\"4096\u{a0}mib\""),
        ("\"4 GiB\"", "\"4.294967296 GB\""),
        ("\"m.onnx\"", "r#\"./m.onnx\"#"),
        (
            "2, class: Efficient, lend: true",
            "Some(2), class: Some(Efficient), lend: Some(true)",
        ),
        (
            "[Reserved(cores: 2, class: Efficient, lend: true), Shared]",
            "Some(Reserved(cores: 2, class: Efficient, lend: true))",
        ),
        ("FixedBlock(size: 16)", "Some(FixedBlock(size: 16))"),
        ("High", "Some(High)"),
        ("50", "Some(5e1)"),
    ];
    for (from, to) in changes {
        assert!(CLEAN.contains(from), "{from:?}");
        let typed = plan_file(CLEAN.replace(from, to)).unwrap_or_else(|e| panic!("{to:?}: {e}"));
        assert_eq!(typed.to_json(), clean.to_json(), "{to:?}");
        let deadline = |plan: &Plan| plan.config.models["search"].deadline;
        assert_eq!(deadline(&typed), deadline(&clean), "{to:?}");
        assert_eq!(typed.memory_bytes, Some(4 << 30), "{to:?}");
    }
}

#[test]
fn a_config_built_in_code_is_planned_like_its_file() {
    let folder = Folder::new();
    let mut model = ModelConfig::new(folder.write("m.onnx", stand_in()));
    model.place = vec![
        "Reserved(cores: 2, class: Efficient, lend: true)"
            .parse()
            .unwrap(),
    ];
    model.split = Some("FixedBlock(size: 16)".parse().unwrap());
    model.priority = Priority::High;
    let mut config = Config::new().with_model("search", model);
    config.cpus = Some("0-3,6".parse().unwrap());
    config.memory = Some("4 GiB".parse().unwrap());
    assert_eq!(
        plan(&config).unwrap().to_json(),
        plan_file(CLEAN).unwrap().to_json()
    );

    config.models.get_mut("search").unwrap().split = Some("FixedBlock(sise: 1)".parse().unwrap());
    let error = plan(&config).unwrap_err().to_string();
    assert_eq!(
        error,
        "FixedBlock: unknown field `sise`; did you mean `size`?"
    );
}

#[test]
fn paths_start_at_the_file_whatever_the_working_directory() {
    let folder = Folder::new();
    folder.write("mes modèles/modèle v2.onnx", stand_in());
    let text = CLEAN.replace("m.onnx", "../mes modèles/modèle v2.onnx");
    let config = folder.write("my configs/hôte.ron", text);
    let expected = plan_file(CLEAN).unwrap().to_json();
    for (cwd, path) in [
        (folder.path(""), "my configs/hôte.ron"),
        (folder.path("my configs"), "hôte.ron"),
        (Path::new("/").to_owned(), config.to_str().unwrap()),
    ] {
        let args = ["plan", path, "--topology", "rk3588", "--format", "json"];
        assert_eq!(
            finish(folder.command(&args).current_dir(cwd)).json(),
            expected
        );
    }
}

#[test]
fn a_mistake_gets_its_file_line_column_source_line_and_a_suggestion() {
    let folder = Folder::new();
    let text = CLEAN.replace("class", "/* é */ clas").replace('\n', "\r\n");
    folder.write("host.ron", format!("\u{feff}{text}"));
    expect![[r#"
        error: Reserved: unknown field `clas`; did you mean `class`?
         --> host.ron:7:48
          |
        7 |             place: [Reserved(cores: 2, /* é */ clas: Efficient, lend: true), Shared],
          |                                                ^^^^
    "#]]
    .assert_eq(&folder.coreloom(&["plan", "host.ron"]).failure());
}

/// Each case is a change to the clean config, with `§` where the error must point, and its message.
#[test]
fn each_mistake_is_named_at_its_place() {
    let cases = [
        (
            "memory",
            "§memroy",
            "unknown field `memroy`; did you mean `memory`?",
        ),
        ("deadline_ms", "§deadline", "did you mean `deadline_ms`?"),
        ("deadline_ms", "§colour", "expected one of `path`, "),
        (
            "deadline_ms",
            "§priority",
            "the field `priority` is given twice",
        ),
        (
            "50\n        )",
            "50), §\"search\": (path: \"m.onnx\")",
            "\"search\" is given twice",
        ),
        ("High", "§高い優先", "expected one of `"),
        ("\"0-3,6\"", "§\"0-3 6\"", "a CPU list looks like"),
        ("\"4 GiB\"", "§\"1,5 GB\"", "not an amount of memory"),
        ("High", "§high", "did you mean `High`?"),
        ("High", "§\"High\"", "without quotes"),
        ("50", "§0", "not a time"),
        ("Host", "# §why\nHost", "a comment starts with `//`"),
        ("Host", "§Config", "expected `Host`"),
        ("\"0-3,6\"", "§4", "a count or a CPU number"),
        ("\"0-3,6\"", "§0-3", "a CPU list goes in quotes"),
        ("\"0-3,6\"", "§[0, 1]", "a CPU list in quotes"),
        ("\"0-3,6\"", "§\"3-0\"", "runs backwards"),
        ("\"0-3,6\"", "§“0-3”", "plain double quotes"),
        (
            "\"0-3,6\"",
            "§\"8-9\"",
            "none of the CPUs that the process may use: 0-7",
        ),
        ("\"4 GiB\"", "§4096", "with its unit"),
        ("\"4 GiB\"", "§\"4 G\"", "not an amount of memory"),
        ("memory:", "memory §=", "expected a colon"),
        ("memory", "§# why\nmemory", "a comment starts with `//`"),
        ("\"search\"", "§search", "double quotes"),
        ("\"m.onnx\"", "§\"C:\\models\\m.onnx\"", "backslash"),
        ("\"m.onnx\"", "§\"n.onnx\"", "n.onnx: No such file"),
        (
            "Reserved",
            "§Reserve",
            "unknown placer `Reserve`; did you mean `Reserved`?",
        ),
        ("Reserved", "§Coolest", "list its library in `plugins`"),
        ("Shared", "§Adaptive", "it belongs in `split`"),
        (
            "Shared",
            "§Reserved",
            "Reserved: the field `cores` is missing",
        ),
        ("Shared", "§\"Shared\"\n", "without quotes"),
        (
            "Shared",
            "Shared (\n// why\n§core: 1)",
            "Shared: unknown field `core`",
        ),
        ("Shared", "§Pool(decode)\n", "the name of a pool in quotes"),
        (
            "Shared",
            "Pool(§\"decode\")",
            "unknown pool `decode`; there are none",
        ),
        (
            "cores: 2",
            "cores: §0",
            "Reserved: expected a whole number above 0",
        ),
        ("Shared", "Shared(§2)", "expected a field's name"),
        ("Efficient", "Some(§Eficient)", "did you mean `Efficient`?"),
        ("true", "§True", "`true` or `false`"),
        ("size", "§sise", "FixedBlock: unknown field `sise`"),
        ("High", "High, streams: §5000", "at most 4096 streams"),
        (
            "High",
            "High, run_on: Only(§\"cpus\")",
            "did you mean `cpu`?",
        ),
        (
            "High",
            "High, shapes: §{\"input_id\": [1, 2]}",
            "inputs are [\"input_ids\"]",
        ),
        (
            "memory",
            "devices: {\"d\": (driver: Cpu(§threads: 2))}, memory",
            "Cpu: unknown field",
        ),
        (
            "memory",
            "devices: {\"d\": (driver: Cpu, supported_ops: [§\"Conb\"])}, memory",
            "`Conv`",
        ),
        (
            "memory",
            "pools: {\"p\": (place: Pool(§\"p\"))}, memory",
            "cannot be placed in a pool",
        ),
        (
            "memory",
            "plugins: [§\"./libnone.so\"], memory",
            "libnone.so: No such file",
        ),
    ];
    for (from, to, message) in cases {
        let marked = CLEAN.replacen(from, to, 1);
        let error = plan_file(marked.replace('§', "")).expect_err(to);
        assert_mentions(error.message(), &[message]);
        let before: Vec<&str> = marked.split('§').next().unwrap().split('\n').collect();
        let expected = (before.len(), before.last().unwrap().chars().count() + 1);
        let at = error.location().expect(to);
        assert_eq!((at.line, at.column), expected, "{error}");
    }
}

#[test]
fn another_format_is_named_for_what_it_is() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let deep = format!("Host(models: {{\"a\": (split: A{}", "(".repeat(100_000));
    let cases: [(Vec<u8>, &str); 10] = [
        (
            "# mine\nmodels:\n  a:\n    path: m.onnx\n".into(),
            "not YAML",
        ),
        (r#"{"models": {"a": {"path": "m.onnx"}}}"#.into(), "JSON"),
        ("[models.a]\npath = \"m.onnx\"\n".into(), "TOML"),
        (utf16(&format!("\u{feff}{CLEAN}")), "UTF-16"),
        (utf16(CLEAN), "UTF-16"),
        (b"Host(models: {\"\xe9\": ()})".into(), "save it as UTF-8"),
        ("/* nothing */\n".into(), "the config is empty"),
        ("Host(models: {}".into(), "before every bracket is closed"),
        (deep.into(), "nested too deeply"),
        (vec![b' '; 5 << 20], "at most 4 MiB"),
    ];
    for (bytes, cause) in cases {
        assert_mentions(&plan_file(bytes).unwrap_err().to_string(), &[cause]);
    }
}
