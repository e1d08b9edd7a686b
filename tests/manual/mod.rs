//! The manual is true: its examples run, its links lead somewhere, and it leaves out no field,
//! option or machine.

mod desk;
mod reader;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use coreloom::Config;

use crate::support::{Folder, assert_mentions, repository};
use desk::{desk, desk_for};
use reader::{blocks, follow, pages, read, shell, target_folder};

/// It builds a crate, and has a test of its own.
const PLUGINS: &str = "docs/plugins.md";

#[test]
fn every_page_is_true() {
    for page in pages().iter().filter(|page| *page != PLUGINS) {
        let folder = desk_for(page);
        follow(&folder, page);
        if page == "docs/schedulers.md" {
            let drawn = fs::read_to_string(folder.path("plan.svg")).unwrap();
            assert_eq!(drawn, read("docs/plan.svg"));
        }
    }
}

/// Those too that only the slow checks can run.
#[test]
fn every_config_is_well_formed() {
    let mut count = 0;
    for page in pages() {
        for block in blocks(&read(&page)) {
            if block.language == "ron" && block.text.contains("Host(") {
                let error = block.text.parse::<Config>().err();
                assert!(error.is_none(), "{page}: {error:?}");
                count += 1;
            }
        }
    }
    assert!(count > 10);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase();
        let kept = words.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
        kept.replace(' ', "-")
    };
    for page in pages() {
        let text = read(&page);
        let links = text
            .split("](")
            .skip(1)
            .map(|it| it.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => repository().join(&page),
                _ => repository().join(Path::new(&page).with_file_name(file)),
            };
            let has_heading = |text: String| {
                (text.lines()).any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            let is_there = match heading {
                "" => target.exists(),
                _ => fs::read_to_string(target).is_ok_and(has_heading),
            };
            assert!(is_there, "{page} links to {link}");
        }
    }
}

/// `cargo xtask test-clients` does the same for `serve`.
#[test]
fn every_option_of_a_command_is_on_its_page() {
    for (page, commands) in [
        (
            "docs/commands.md",
            &["run", "bench", "plan", "properties"][..],
        ),
        ("docs/topologies.md", &["topology", "simulate"]),
    ] {
        for command in commands {
            let usage = Folder::new().coreloom(&[command, "-h"]).text();
            let options = usage.lines().filter_map(|it| it.trim().strip_prefix("--"));
            let options = Vec::from_iter(options.filter_map(|it| it.split(' ').next()));
            assert!(!options.is_empty(), "{usage}");
            for option in options {
                assert_mentions(&read(page), &[&format!("\n| `--{option}")]);
            }
        }
    }
}

#[test]
fn every_built_in_machine_is_on_the_topologies_page() {
    for name in coreloom::Topology::built_in_names() {
        assert_mentions(&read("docs/topologies.md"), &[&format!("\n| `{name}` |")]);
    }
}

#[test]
fn every_field_is_on_the_config_page() {
    let page = read("docs/config.md");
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
    let (folder, page) = (desk(), read("docs/migrating.md"));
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
    follow(&folder, PLUGINS);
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
