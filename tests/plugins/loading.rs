//! Libraries that are found, missing or unfit, through the command.

use std::os::unix::fs::symlink;
use std::process::Command;

use coreloom::{Config, Host};

use crate::devices::setup;
use crate::placement::{config_text, machine, stand_in};
use crate::support::{Finished, Folder, assert_mentions, dylib, finish, repository};

/// A placer that gives every model the CPU `CPU`. Its macros can be set from outside.
const SOURCE: &str = include_str!("one_cpu.c");

/// A folder with `plugins/libone_cpu.so`, compiled with `defines`.
fn folder_with_plugin(defines: &[&str]) -> Folder {
    let folder = Folder::new();
    folder.write("m.onnx", stand_in());
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC"]).args(defines);
    cc.arg("-I").arg(repository().join("runtime/abi/include"));
    cc.arg(folder.write("plugins/one_cpu.c", SOURCE));
    finish(cc.arg("-o").arg(folder.path("plugins/libone_cpu.so"))).text();
    folder
}

/// Runs `command` on a config with these `plugins`, and with this `CORELOOM_PLUGIN_PATH`.
fn run(folder: &Folder, command: &[&str], plugins: &str, search: &str) -> Finished {
    let config = config_text(&format!("plugins: [{plugins}]"), &[("a", "place: OneCpu")]);
    folder.write("host.ron", config);
    finish(
        folder
            .command(command)
            .arg("host.ron")
            .env("CORELOOM_PLUGIN_PATH", search),
    )
}

const PLAN: &[&str] = &["plan", "--topology", "rk3588", "--format", "json"];
const LISTED: &str = r#""plugins/libone_cpu.so""#;

#[test]
fn a_plugin_is_found_by_path_by_name_or_by_its_type_alone() {
    let folder = folder_with_plugin(&["-DENTRY=coreloom_plugin_one_cpu"]);
    let twice = format!("{LISTED}, \"./plugins/../plugins/libone_cpu.so\"");
    for (plugins, search) in [
        (LISTED, ""),
        (&twice, "plugins"),
        (r#""one_cpu""#, "nowhere:plugins"),
        (r#""libone_cpu.so""#, "plugins"),
        ("", "plugins"),
    ] {
        let plan = run(&folder, PLAN, plugins, search).json();
        assert_eq!(
            plan["models"]["a"]["cpus"],
            serde_json::json!([5]),
            "{plugins}"
        );
    }
    assert_mentions(
        &run(&folder, PLAN, "", "").failure(),
        &["unknown placer `OneCpu`"],
    );

    // As in a store that names its files by their contents.
    let (link, blob) = (
        folder.path("plugins/libone_cpu.so"),
        folder.path("0123abcd"),
    );
    std::fs::rename(&link, &blob).unwrap();
    symlink(blob, link).unwrap();
    run(&folder, PLAN, LISTED, "").json();
}

#[test]
fn the_listing_has_each_plugin_with_its_origin_and_options_and_warns_of_broken_ones() {
    let folder = folder_with_plugin(&[]);
    folder.write("plugins/libbroken.so", "not a library");
    let finished = run(&folder, &["plugins"], "", "plugins");
    assert_mentions(&finished.stderr, &["libbroken.so"]);
    let listing = finished.text();
    assert_mentions(
        &listing,
        &["OneCpu (/", "libone_cpu.so): one CPU\n", "      lend: "],
    );
    for name in [
        "Shared",
        "Reserved",
        "ExplicitMask",
        "Adaptive",
        "FixedBlock",
        "Cpu",
    ] {
        assert_mentions(&listing, &[&format!("  {name} (linked in): ")]);
    }
}

#[test]
fn a_library_that_is_missing_or_no_library_is_named() {
    let folder = Folder::new();
    folder.write(
        "libtext.so",
        "not a library, though it is long enough to have the header of one",
    );
    for (plugins, parts) in [
        (r#""./libgone.so""#, ["libgone.so", "No such file"]),
        (
            r#""gone""#,
            ["the plugin gone is not", "CORELOOM_PLUGIN_PATH"],
        ),
        (
            r#""./libtext.so""#,
            ["cannot load the plugin", "libtext.so"],
        ),
    ] {
        let error = run(&folder, PLAN, plugins, "").failure();
        assert_mentions(&error, &parts);
        assert_mentions(&error, &["host.ron:3:14"]);
    }
}

#[test]
fn a_library_that_breaks_the_abi_is_named_with_the_cause() {
    let cases = [
        (
            "-DENTRY=other",
            "libone_cpu.so",
            "neither `coreloom_plugin_one_cpu` nor `coreloom_plugin`",
        ),
        (
            "-DCPU=absent()",
            "libone_cpu.so",
            "undefined symbol: absent",
        ),
        (
            "-DMAJOR=2",
            "libone_cpu.so",
            "built for plugin ABI 2.0, and this host has 1.",
        ),
        (
            "-DMAJOR=0",
            "libone_cpu.so",
            "built for plugin ABI 0.0, and this host has 1.",
        ),
        ("-DMINOR=999", "libone_cpu.so", "built for plugin ABI 1.999"),
        (
            "-DPLUGIN=NULL",
            "libone_cpu.so",
            "its entry point returned null",
        ),
        ("-DPLACE=NULL", "the scheduler OneCpu", "no `place` entry"),
        ("-DGRANT_SIZE=0", "the scheduler OneCpu", "`size` field"),
        ("-DHOLD=7", "the scheduler OneCpu", "7 is not a valid hold"),
        ("-DCPU=-1", "the scheduler OneCpu", "4294967295"),
        (
            "-DSUCCESS=false",
            "the scheduler OneCpu",
            "failed without saying why",
        ),
    ];
    for (define, name, cause) in cases {
        let error = run(&folder_with_plugin(&[define]), PLAN, LISTED, "").failure();
        assert_mentions(&error, &[name, cause]);
    }
}

#[test]
fn a_good_library_loads_after_bad_ones_in_the_same_process() {
    let load = |folder: Folder| {
        let config = config_text(&format!("plugins: [{LISTED}]"), &[("a", "place: OneCpu")]);
        let mut setup = setup();
        setup.topology = Some(machine("rk3588"));
        let config = Config::from_file(folder.write("host.ron", config)).unwrap();
        Host::with_setup(config, setup)
    };
    let unfit = ["-DENTRY=other", "-DMAJOR=2", "-DPLUGIN=NULL"].map(|it| folder_with_plugin(&[it]));
    for folder in unfit.into_iter().chain([Folder::new()]) {
        assert_mentions(&load(folder).unwrap_err().to_string(), &["libone_cpu.so"]);
    }
    let plan = load(folder_with_plugin(&[])).unwrap().plan().to_json();
    assert_eq!(plan["models"]["a"]["cpus"], serde_json::json!([5]));
}

#[test]
fn two_plugins_of_one_name_are_an_error() {
    let listed = format!("{:?}", dylib("coreloom_shared"));
    let error = run(&Folder::new(), PLAN, &listed, "").failure();
    assert_mentions(&error, &["two plugins are named Shared: linked in, and /"]);
}
