//! Follows the manual's pages as a reader would, outside the workspace.
//!
//! A block whose first line is a comment with a file's name is saved under it. In a `console`
//! block each `$` line is run, and must print the lines below it, with `...` for any text. A small
//! model stands in for the one from the hub.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use coreloom::{Config, DType, Tensor, npy};
use coreloom_graph::{GraphBuilder, dims};

use crate::models::{noise, rectifier};
use crate::support::{Finished, Folder, assert_mentions, finish, repository};

/// It has MiniLM's first input, and enough work for a request to need the workers.
fn stand_in() -> Vec<u8> {
    let mut graph = GraphBuilder::new(17);
    let ids = graph.input(
        "input_ids",
        DType::I64,
        vec!["batch".into(), "length".into()],
    );
    let [table, weight] = [[2, 512], [512, 1024]].map(|shape| graph.tensor(noise(1, &shape, 1.0)));
    let embedded = graph.op("Gather", &[table, ids]);
    let states = graph.op("MatMul", &[embedded, weight]);
    graph.output("states", states);
    graph.build().unwrap().to_bytes()
}

/// A folder with the repository within reach and the stand-in in the hub's cache.
fn desk() -> Folder {
    let folder = Folder::new();
    symlink(repository(), folder.path("coreloom")).unwrap();
    symlink(repository().join("docs"), folder.path("docs")).unwrap();
    let (cache, commit) = ("hf/hub/models--Xenova--all-MiniLM-L6-v2", "0".repeat(40));
    folder.write(&format!("{cache}/refs/main"), &commit);
    folder.write(
        &format!("{cache}/snapshots/{commit}/onnx/model.onnx"),
        stand_in(),
    );
    folder
}

/// Kept between runs, since a plugin's dependencies take most of a minute to build.
fn target_folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("manual")
}

fn shell(folder: &Folder, line: &str) -> Finished {
    let coreloom = folder.command(&[]);
    let mut shell = Command::new("sh");
    for (name, value) in coreloom.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    let binaries = Path::new(coreloom.get_program()).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    shell.env("PATH", path).env("CARGO_NET_OFFLINE", "true");
    shell.env("CARGO_TARGET_DIR", target_folder());
    shell.env("CARGO_PROFILE_DEV_DEBUG", "false");
    finish(shell.args(["-c", line]).current_dir(folder.path("")))
}

fn page(name: &str) -> String {
    fs::read_to_string(repository().join("docs").join(name)).unwrap()
}

fn follow(folder: &Folder, name: &str) {
    let page = page(name);
    for block in page.split("```").skip(1).step_by(2) {
        let (language, text) = block.split_once('\n').unwrap();
        if language == "console" {
            let text = format!("\n{}", text.trim_end());
            text.split("\n$ ")
                .skip(1)
                .for_each(|step| run(folder, step));
            continue;
        }
        // `xtask/snippets` runs the Rust that is no file.
        if language == "rust" && !text.starts_with("// ") {
            continue;
        }
        let (_, file) = text.lines().next().unwrap().split_once(' ').unwrap();
        let reads = |command| page.contains(&format!("$ coreloom {command} {file}"));
        let is_used = language != "ron" || ["plan", "topology"].map(reads).contains(&true);
        assert!(is_used, "{name} never plans {file}");
        folder.write(file, text);
    }
}

/// Runs a command, and compares what it prints with the lines after it.
fn run(folder: &Folder, step: &str) {
    let (line, expected) = step.split_once('\n').unwrap_or((step, ""));
    let finished = shell(folder, line);
    let printed = format!("{}{}", finished.stdout, finished.stderr);
    let status = i32::from(expected.starts_with("error:"));
    assert_eq!(finished.status, Some(status), "{line}\n{printed}");
    assert!(fits(expected, printed.trim_end()), "{line}\n{printed}");
}

fn fits(pattern: &str, text: &str) -> bool {
    match pattern.split_once("...") {
        None => pattern == text,
        Some((start, pattern)) => text.strip_prefix(start).is_some_and(|rest| {
            let mut starts = (0..=rest.len()).filter_map(|at| rest.get(at..));
            starts.any(|rest| fits(pattern, rest))
        }),
    }
}

#[test]
fn the_config_page_is_true_and_has_every_field() {
    follow(&desk(), "config.md");
    let page = page("config.md");
    for wrong in [
        "(zzz: 0)",
        r#"(models: {"": (zzz: 0)})"#,
        r#"(devices: {"": (zzz: 0)})"#,
    ] {
        let error = wrong.parse::<Config>().unwrap_err();
        let (_, fields) = error.message().split_once("expected one of ").unwrap();
        for field in fields.split(", ") {
            assert!(
                page.contains(&format!("\n| {field} |")),
                "no row for {field}"
            );
        }
    }
}

/// A model's settings are planned, and those of a host or a device are read.
#[test]
fn every_setting_on_the_migrating_page_is_one_of_ours() {
    let (folder, page) = (desk(), page("migrating.md"));
    let spans = page.split('`').skip(1).step_by(2);
    let settings: Vec<_> = spans.filter(|span| span.contains(": ")).collect();
    assert!(settings.len() > 30);
    for setting in settings {
        let of_device = [format!("({setting})"), format!("(driver: Cpu, {setting})")];
        let of_device = of_device.map(|device| format!(r#"devices: {{"": {device}}}"#));
        let is_read = |fields: &str| format!("({fields})").parse::<Config>().is_ok();
        if is_read(setting) || of_device.iter().any(|fields| is_read(fields)) {
            continue;
        }
        let needs_auto = setting.starts_with("auto") || setting.contains("Cumulative");
        let run_on = if needs_auto { "run_on: Auto([])" } else { "" };
        let config = format!(
            r#"(devices: {{"gpu": (driver: Simulated)}}, models: {{"m": (
                path: "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", {setting}, {run_on})}})"#
        );
        folder.write("host.ron", config);
        shell(&folder, "coreloom plan host.ron --topology meteor-lake-h").text();
    }
}

#[test]
fn the_commands_pages_lines_run() {
    let folder = desk();
    let mut graph = GraphBuilder::new(17);
    let inputs = ["input_ids", "mask"].map(|name| graph.input(name, DType::F32, dims![2, 3]));
    let sum = graph.op("Add", &inputs);
    graph.output("sum", sum);
    graph.save(folder.path("search.onnx")).unwrap();
    folder.write("host.ron", r#"(models: {"search": (path: "search.onnx")})"#);
    folder.write("resnet50.onnx", rectifier());
    for name in ["photo.npy", "ids.npy"] {
        symlink(
            repository().join("tests/data/unusual.npy"),
            folder.path(name),
        )
        .unwrap();
    }
    let mask = Tensor::new([2, 3], vec![1f32; 6]).unwrap();
    npy::write_npz(folder.path("masks.npz"), [("mask", &mask)]).unwrap();
    let page = page("commands.md");
    for (command, extra) in [("coreloom run ", ""), ("coreloom bench ", "--seconds 0.1")] {
        let lines = Vec::from_iter(page.lines().filter(|line| line.starts_with(command)));
        assert!(!lines.is_empty());
        for line in lines {
            shell(&folder, &format!("{line} {extra}")).text();
        }
    }
}

/// Some name libraries or hardware that a test cannot count on, so they are only read.
#[test]
fn every_config_in_the_manual_is_well_formed() {
    let files = fs::read_dir(repository().join("docs")).unwrap();
    let pages = files.map(|file| file.unwrap().path());
    let pages = pages.filter(|path| path.extension() == Some("md".as_ref()));
    let mut count = 0;
    for path in pages.chain([repository().join("README.md")]) {
        let page = fs::read_to_string(&path).unwrap();
        let blocks = page
            .split("```")
            .filter_map(|block| block.strip_prefix("ron\n"));
        for config in blocks.filter(|block| block.contains("Host(")) {
            let error = config.parse::<Config>().err();
            assert!(error.is_none(), "{}: {error:?}", path.display());
            count += 1;
        }
    }
    assert!(count > 10);
}

#[test]
fn the_auto_page_is_true() {
    follow(&desk(), "auto.md");
}

#[test]
fn the_sharing_page_is_true() {
    follow(&desk(), "sharing.md");
}

#[test]
fn the_topologies_page_is_true_and_lists_every_machine() {
    follow(&desk(), "topologies.md");
    for name in coreloom::Topology::built_in_names() {
        assert_mentions(&page("topologies.md"), &[&format!("\n| `{name}` |")]);
    }
}

#[test]
fn the_schedulers_page_is_true() {
    let folder = desk();
    follow(&folder, "schedulers.md");
    assert_eq!(
        fs::read_to_string(folder.path("plan.svg")).unwrap(),
        page("plan.svg")
    );
}

/// On the machine that its comment names, if any.
#[test]
fn every_example_is_planned_and_simulated() {
    let folder = desk();
    for file in fs::read_dir(folder.path("docs/examples")).unwrap() {
        let file = file.unwrap();
        let text = fs::read_to_string(file.path()).unwrap();
        let named = text.lines().find_map(|line| line.split_once("--topology "));
        let machine = named.map_or("rk3588", |(_, machine)| machine);
        let args = format!(
            "docs/examples/{} --topology {machine}",
            file.file_name().display()
        );
        check_runs_where_planned(&folder, "simulate", &args);
    }
}

#[test]
fn the_examples_that_name_no_cpus_are_planned_on_one_core_and_on_this_machine() {
    let folder = desk();
    folder.write("one.ron", r#"(version: 1, tiers: [(cpus: "0")])"#);
    for example in ["any-machine", "two-minilms"] {
        for machine in ["--topology one.ron", ""] {
            let line = format!("coreloom plan docs/examples/{example}.ron {machine}");
            assert_mentions(&shell(&folder, &line).text(), &["model \"indexer\""]);
        }
    }
}

#[test]
fn the_plugins_page_builds_two_schedulers_that_plan_simulate_and_bench() {
    let folder = desk();
    // The workspace's versions are the ones that are there without a network.
    folder.write(
        "fair/Cargo.lock",
        fs::read(repository().join("Cargo.lock")).unwrap(),
    );
    symlink(target_folder(), folder.path("fair/target")).unwrap();
    follow(&folder, "plugins.md");
    let source = fs::read_to_string(folder.path("fair/src/lib.rs")).unwrap();
    assert!(source.lines().count() < 60);

    for config in ["fair.ron", "last.ron"] {
        check_runs_where_planned(&folder, "simulate", &format!("{config} --topology rk3588"));
        check_runs_where_planned(&folder, "bench", config);
    }
    check_typos_are_located(&folder);

    let panicking = source.replace(
        "let machine =",
        "None::<()>.expect(\"no luck\"); let machine =",
    );
    folder.write("fair/src/lib.rs", panicking);
    shell(&folder, "cargo build --manifest-path fair/Cargo.toml").text();
    let error = shell(&folder, "coreloom plan fair.ron").failure();
    assert_mentions(
        &error,
        &[
            "the scheduler Fair failed: panicked: no luck",
            "fair.ron:5:",
        ],
    );
}

fn check_runs_where_planned(folder: &Folder, command: &str, args: &str) {
    let json = |command: &str| shell(folder, &format!("coreloom {command} {args} --format json"));
    let (plan, report) = (
        json("plan").json(),
        json(&format!("{command} --seconds 0.1")).json(),
    );
    for (name, planned) in plan["models"].as_object().unwrap() {
        let (model, cpus) = (&report["models"][name], planned["cpus"].as_array().unwrap());
        assert!(
            model["requests"].as_u64() > Some(0) && model["failed"] == 0,
            "{model}"
        );
        let seen = model["cpus_seen"].as_array().unwrap();
        assert!(
            !seen.is_empty() && seen.iter().all(|cpu| cpus.contains(cpu)),
            "{model}"
        );
    }
}

fn check_typos_are_located(folder: &Folder) {
    let plan_with = |config: &str, from: &str, to: &str| {
        let text = fs::read_to_string(folder.path(config)).unwrap();
        folder.write("changed.ron", text.replace(from, to));
        shell(folder, "coreloom plan changed.ron")
    };
    let error = plan_with("fair.ron", "weight: 1", "wieght: 1").failure();
    assert_mentions(&error, &["did you mean `weight`?", "changed.ron:6:86"]);
    let error = plan_with("last.ron", "cpus: 1", "cores: 1").failure();
    assert_mentions(&error, &["Last: write Last(cpus: 2)", "changed.ron:5:96"]);
    plan_with("last.ron", "cpus: 1", "/* few */ cpus: Some(1), // one\n").text();
}
