//! `coreloom topology`: showing a machine, recording it, and planning from the recording.

use coreloom::Topology;
use serde_json::{Value, json};

use crate::models;
use crate::support::{Folder, assert_mentions};

const CPUS: &str = "root/sys/devices/system/cpu";

/// Four cores with SMT under `root`, without CPU 0, in a container with a cpuset and a quota.
fn sysroot() -> Folder {
    let folder = Folder::new();
    folder.write(&format!("{CPUS}/present"), "0-7\n");
    folder.write(&format!("{CPUS}/online"), "1-7\n");
    for cpu in 1..8 {
        let file = format!("{CPUS}/cpu{cpu}/topology/thread_siblings_list");
        folder.write(&file, format!("{},{}\n", cpu % 4, cpu % 4 + 4));
    }
    folder.write("root/proc/self/cgroup", "0::/pod/app\n");
    folder.write("root/sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
    folder.write("root/sys/fs/cgroup/pod/app/cpuset.cpus.effective", "2-7\n");
    folder
}

fn column(machine: &Value, key: &str) -> Value {
    let cpus = machine["cpus"].as_array().unwrap();
    cpus.iter().map(|cpu| cpu[key].clone()).collect()
}

#[test]
fn a_sysroot_is_read_with_its_limits_and_its_recording_says_the_same() {
    let folder = sysroot();
    let read = |format| folder.coreloom(&["topology", "--sysroot", "root", "--format", format]);
    let machine = read("json").json();
    assert_eq!(column(&machine, "id"), json!([1, 2, 3, 4, 5, 6, 7]));
    assert_eq!(column(&machine, "core"), json!([0, 1, 2, 3, 0, 1, 2]));
    assert_eq!(machine["quota_cpus"], 2.5);
    let first = &machine["cpus"][0];
    assert_eq!(
        (&first["allowed"], &first["l3"]),
        (&json!(false), &json!(null))
    );
    assert_eq!(
        (&first["tier"], &first["class"]),
        (&json!(0), &json!("Performance"))
    );

    folder.write("machine.ron", read("ron").text());
    let again = folder.coreloom(&["topology", "machine.ron", "--format", "json"]);
    assert_eq!(again.json(), machine);
    assert_mentions(
        &read("text").text(),
        &["offline  0", "allowed  2-7", "2.5 CPUs"],
    );
}

#[test]
fn a_recording_gives_the_same_plans() {
    let folder = Folder::new();
    folder.write("m.onnx", models::adder());
    let config = r#"Host(models: {
        "a": (path: "m.onnx", place: [Reserved(cores: 2, lend: true), Shared], priority: High),
        "b": (path: "m.onnx", hint: Throughput),
    })"#;
    folder.write("host.ron", config);
    let plan = |machine: &[&str]| {
        folder
            .coreloom(&[&["plan", "host.ron"], machine].concat())
            .text()
    };
    let replan = |machine: &[&str]| {
        let recording = folder.coreloom(&[&["topology", "--format", "ron"], machine].concat());
        folder.write("recording.ron", recording.text());
        plan(&["--topology", "recording.ron"])
    };
    assert_eq!(replan(&[]), plan(&[]));
    for name in Topology::built_in_names() {
        assert_eq!(replan(&[name]), plan(&["--topology", name]), "{name}");
    }
}

#[test]
fn the_text_shows_the_tiers_and_how_each_cost_is_known() {
    let text = Folder::new()
        .coreloom(&["topology", "meteor-lake-h"])
        .text();
    expect_test::expect![[r#"
        machine  Intel Core Ultra 9 185H
        origin   written from published figures: clocks and cache sizes from sbc-bench's result XRRi, CPU numbering from OpenVINO's 22-CPU test case; speeds are scaled by clock from the recorded 164U
        online   0-21
        allowed  0-21
        cores    16, with Avx2
        siblings (0,5) (1-2) (3-4) (6-7) (8-9) (10-11)
        packages 1

        tier        class   CPUs  cores  speed   GHz     L1d     L2  by default
        0     Performance   0-11      6   1.00  4.90  48 KiB  2 MiB        used
        1       Efficient  12-19      8   0.62  3.80  32 KiB  2 MiB        used
        2        LowPower  20-21      2   0.41  2.50  32 KiB  2 MiB    left out

        CPUs   package  node          L3
        0-19         0     0  #0, 24 MiB
        20-21        0     0        none

        cost, for simulating         value  known as
        tier 0 gflops                109.8   assumed
        tier 0 smt_gain                1.1   assumed
        tier 0 all_busy                  1   assumed
        tier 0 cache_gb_per_second      40   assumed
        tier 0 cache_share               1   assumed
        tier 0 memory_gb_per_second     15   assumed
        tier 1 gflops                 42.6   assumed
        tier 1 smt_gain                1.1   assumed
        tier 1 all_busy                  1   assumed
        tier 1 cache_gb_per_second    24.8   assumed
        tier 1 cache_share               1   assumed
        tier 1 memory_gb_per_second    9.3   assumed
        tier 2 gflops                   28   assumed
        tier 2 smt_gain                1.1   assumed
        tier 2 all_busy                  1   assumed
        tier 2 cache_gb_per_second    16.4   assumed
        tier 2 cache_share               1   assumed
        tier 2 memory_gb_per_second    6.1   assumed
        node_gb_per_second              70   assumed
        wake_us                         30   assumed
        near_hop_ns                     40   assumed
        far_hop_ns                     200   assumed
    "#]].assert_eq(&text);
}

#[test]
fn a_name_stays_text() {
    let folder = Folder::new();
    folder.write(
        "m.ron",
        r#"(version: 1, name: "<a&b>\u{1b}", tiers: [(cpus: "0")])"#,
    );
    let show = |format| {
        folder
            .coreloom(&["topology", "m.ron", "--format", format])
            .text()
    };
    assert_mentions(&show("svg"), &["<svg", "&lt;a&amp;b&gt;"]);
    for format in ["text", "json", "ron", "svg"] {
        assert!(!show(format).contains('\u{1b}'), "{format}");
    }
}

#[test]
fn a_machine_that_cannot_be_read_is_named() {
    let folder = Folder::new();
    folder.write(
        "m.ron",
        "Topology(\n  version: 1,\n  tiers: [(cpus: \"3-1\")],\n)",
    );
    let fail = |args: &[&str]| folder.coreloom(&[&["topology"], args].concat()).failure();
    assert_mentions(&fail(&["m.ron"]), &["m.ron:3:", "3-1"]);
    assert_mentions(&fail(&["rk3589"]), &["rk3589", "rk3588"]);
    assert_mentions(&fail(&["--sysroot", "nowhere"]), &["sysroot nowhere"]);
    let another_machine = folder.coreloom(&["topology", "rk3588", "--measure"]);
    assert_eq!(another_machine.status, Some(2));
}

#[cfg(target_os = "linux")]
#[test]
fn the_inherited_mask_is_what_is_allowed() {
    let cpu = Topology::live().machine().allowed().iter().last().unwrap();
    let mut command = std::process::Command::new("taskset");
    command.args(["-c", &cpu.to_string(), env!("CARGO_BIN_EXE_coreloom")]);
    let machine = crate::support::finish(command.args(["topology", "--format", "json"])).json();
    let cpus = machine["cpus"].as_array().unwrap().iter();
    let allowed: Vec<_> = cpus.filter(|cpu| cpu["allowed"] == true).collect();
    assert_eq!((allowed.len(), &allowed[0]["id"]), (1, &json!(cpu.0)));
}
