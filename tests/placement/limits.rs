//! What limits a host: the inherited mask, `cpus`, a device's `cpus`, the environment and quotas.

use coreloom::{CpuSet, Topology};
use coreloom_host::placement::Moment;
use expect_test::{Expect, expect};

use super::{FLAT, check, config_text, describe, machine, outline, plan, plan_of, stand_in};
use crate::support::{Folder, assert_mentions, finish};

const CPUSET: &str = r#"tiers: [(cpus: "0-31")], allowed: "3,9,17""#;
const HOLES: &str = r#"tiers: [(cpus: "1-29,32-127")], offline: "0,30-31", allowed: "127""#;
const WIDE: &str = r#"tiers: [(cpus: "63-64,1023-1024")]"#;
const QUOTA: &str = r#"tiers: [(cpus: "0-7")], quota_cpus: 3.5"#;

#[test]
fn nothing_leaves_the_inherited_mask() {
    check(
        CPUSET,
        "",
        &[("a", "place: Reserved(cores: 1)"), ("b", "")],
        expect![[r#"
            a: 3 Exclusive, 1 threads [3]
            b: 9,17 Shared, 2 threads [9,17]
            unused 0-2,4-8,10-16,18-31: outside the process's mask or cpuset
        "#]],
    );
    check(
        CPUSET,
        "",
        &[("a", r#"place: ExplicitMask(cpus: "3-4")"#)],
        expect![[r#"
            error: model "a" cannot have ExplicitMask(cpus: "3-4"): 4 is outside the allowed CPUs, which are 3,9,17; free: 3,9,17
        "#]],
    );
}

#[test]
#[cfg(target_os = "linux")]
fn the_mask_that_the_command_inherits_is_its_ceiling() {
    let folder = Folder::new();
    let model = folder.write("m.onnx", stand_in());
    let last = Topology::live().machine().allowed().iter().last().unwrap();
    let mut taskset = std::process::Command::new("taskset");
    taskset.args(["-c", &last.to_string(), env!("CARGO_BIN_EXE_coreloom")]);
    taskset.args(["plan", "--format", "json"]).arg(model);
    let plan = finish(taskset.env_remove("CORELOOM_CPUS")).json();
    assert_eq!(plan["models"]["model"]["cpus"], serde_json::json!([last]));
    assert_eq!(plan["host_cpus"], serde_json::json!([last]));
}

#[test]
fn offline_cpus_are_skipped_and_refused_by_name() {
    check(
        HOLES,
        "",
        &[("a", "")],
        expect![[r#"
        a: 127 Shared, 1 threads [127]
        unused 1-29,32-126: outside the process's mask or cpuset
    "#]],
    );
    check(
        HOLES,
        "",
        &[("a", r#"place: ExplicitMask(cpus: "30")"#)],
        expect![[r#"
            error: model "a" cannot have ExplicitMask(cpus: "30"): 30 is offline or absent; the machine has CPUs 1-29,32-127; free: 127
        "#]],
    );
}

#[test]
fn cpu_numbers_have_no_fixed_width() {
    check(
        WIDE,
        "",
        &[
            (
                "a",
                r#"place: ExplicitMask(cpus: "64,1023", exclusive: true)"#,
            ),
            ("b", ""),
        ],
        expect![[r#"
            a: 64,1023 Exclusive, 2 threads [64,1023]
            b: 63,1024 Shared, 2 threads [63,1024]
        "#]],
    );
}

#[test]
fn cpus_is_a_ceiling_that_may_be_higher_than_the_machine() {
    check(
        FLAT,
        r#"cpus: "4-15""#,
        &[("a", "place: Reserved(cores: 1)"), ("b", "")],
        expect![[r#"
            a: 4 Exclusive, 1 threads [4]
            b: 5-7 Shared, 3 threads [5-7]
            unused 0-3: outside `cpus`
        "#]],
    );
    check(
        FLAT,
        r#"cpus: "4-7""#,
        &[("a", r#"place: ExplicitMask(cpus: "3-4")"#)],
        expect![[r#"
            error: model "a" cannot have ExplicitMask(cpus: "3-4"): 3 is outside the allowed CPUs, which are 4-7; free: 4-7
        "#]],
    );
    check(
        FLAT,
        r#"cpus: "8-15""#,
        &[("a", "")],
        expect![[r#"
        error: `cpus` is "8-15", which has none of the CPUs that the process may use: 0-7
    "#]],
    );
    check(
        FLAT,
        r#"cpus: "4-7", host_cpus: "0""#,
        &[("a", "")],
        expect![[r#"
            error: `host_cpus` has 0, outside the allowed CPUs, which are 4-7
        "#]],
    );
}

#[test]
fn without_host_cpus_the_host_keeps_off_held_cores_while_it_can() {
    for (place, host, unreserved) in [
        ("place: Reserved(cores: 6, lend: true)", "6-7", "6-7"),
        ("place: Reserved(cores: 8)", "0-7", ""),
    ] {
        let placement = plan(FLAT, "", &[("a", place)]).unwrap().placement;
        assert_eq!(placement.host_cpus.to_string(), host);
        assert_eq!(placement.unreserved.to_string(), unreserved);
    }
}

#[test]
fn the_cpus_of_a_device_are_intersected_with_those_of_the_model() {
    check(
        FLAT,
        r#"devices: {"cpu": (driver: Cpu, cpus: "4-7")}"#,
        &[
            ("a", r#"place: ExplicitMask(cpus: "2-5")"#),
            ("b", "place: Reserved(cores: 2)"),
        ],
        expect![[r#"
            a: 4-5 Shared, 2 threads [4-5]
            b: 6-7 Exclusive, 2 threads [6-7]
            unused 2-3: given to "a", but outside the `cpus` of its devices
            unused 0-1: nobody asked for them
        "#]],
    );
    check(
        FLAT,
        r#"devices: {"cpu": (driver: Cpu, cpus: "4-7")}"#,
        &[("a", r#"place: ExplicitMask(cpus: "0-3")"#)],
        expect![[r#"
            error: model "a" cannot have ExplicitMask(cpus: "0-3"): it would get 0-3, but its device "cpu" has cpus "4-7"
        "#]],
    );
}

#[track_caller]
fn check_environment(variables: &[(&str, &str)], expected: Expect) {
    let models = [("my-model.v2", "place: Reserved(cores: 1)"), ("b", "")];
    let config = config_text(r#"cpus: "0-3""#, &models).parse().unwrap();
    expected.assert_eq(&outline(plan_of(config, &machine(FLAT), variables)));
}

#[test]
fn the_environment_overrides_cpus_and_place() {
    check_environment(
        &[("CORELOOM_CPUS", "2 - 5")],
        expect![[r#"
        b: 3-5 Shared, 3 threads [3-5]
        my-model.v2: 2 Exclusive, 1 threads [2]
        unused 0-1,6-7: outside CORELOOM_CPUS
    "#]],
    );
    check_environment(
        &[
            ("CORELOOM_MODEL_MY_MODEL_V2_CPUS", "2,3"),
            ("CORELOOM_CPUS", ""),
        ],
        expect![[r#"
            b: 0-3 Shared, 4 threads [0-3]
            my-model.v2: 2-3 Shared, 2 threads [2-3]
            unused 4-7: outside `cpus`
        "#]],
    );
}

#[test]
fn a_bad_variable_is_named() {
    check_environment(
        &[("CORELOOM_CPUS", "all")],
        expect![[r#"
        error: CORELOOM_CPUS=all: "all" is not a CPU number from 0 to 65535; a CPU list looks like "0-3,8"
    "#]],
    );
    check_environment(
        &[("CORELOOM_CPUS", "9")],
        expect![[r#"
        error: CORELOOM_CPUS is "9", which has none of the CPUs that the process may use: 0-7
    "#]],
    );
    check_environment(
        &[("CORELOOM_MODEL_B_CPUS", "7")],
        expect![[r#"
        error: model "b" cannot have ExplicitMask(cpus: "7") from CORELOOM_MODEL_B_CPUS: 7 is outside the allowed CPUs, which are 0-3; free: 0-3
    "#]],
    );
    check_environment(
        &[("CORELOOM_MODEL_MY_MODEL_CPUS", "1")],
        expect![[r#"
        error: the environment names a model that the config lacks: unknown variable `CORELOOM_MODEL_MY_MODEL_CPUS`; did you mean `CORELOOM_MODEL_MY_MODEL_V2_CPUS`?
    "#]],
    );

    let config = config_text("", &[("a-b", ""), ("a.b", "")])
        .parse()
        .unwrap();
    let plan = plan_of(config, &machine(FLAT), &[("CORELOOM_MODEL_A_B_CPUS", "1")]);
    assert_mentions(&outline(plan), &["could mean", "\"a-b\"", "\"a.b\""]);
}

#[test]
fn the_command_reads_the_environment() {
    let folder = Folder::new();
    folder.write("m.onnx", stand_in());
    let args = ["plan", "m.onnx", "--topology", "rk3588", "--format", "json"];
    let plan = finish(
        folder
            .command(&args)
            .env("CORELOOM_MODEL_MODEL_CPUS", "1-2"),
    )
    .json();
    assert_eq!(plan["models"]["model"]["cpus"], serde_json::json!([1, 2]));
    let reasons = plan["models"]["model"]["reasons"].to_string();
    assert_mentions(&reasons, &["CORELOOM_MODEL_MODEL_CPUS overrides"]);
}

#[test]
fn all_models_together_keep_within_the_slots_of_a_quota() {
    let models = [("a", ""), ("b", "hint: Throughput"), ("c", "streams: 6")];
    for (quota, workers) in [(0.5, 1), (1.5, 1), (4.0, 4), (8.0, 8), (100.0, 8)] {
        let plan = plan(&format!("{FLAT}, quota_cpus: {quota}"), "", &models).unwrap();
        assert_eq!(plan.placement.workers.len(), workers, "{quota}");
        for got in plan.placement.models.values() {
            assert_eq!(got.team.threads(), workers, "{quota}");
            assert_eq!(got.pinned, workers == 8, "{quota}");
        }
    }
}

#[test]
fn under_a_quota_reservations_are_of_slots() {
    check(
        QUOTA,
        "",
        &[("a", "place: Reserved(cores: 2)"), ("b", "")],
        expect![[r#"
            a: 0-7 Exclusive, 2 threads unpinned
            b: 0-7 Shared, 1 threads unpinned
        "#]],
    );
    check(
        QUOTA,
        "",
        &[("a", "place: Reserved(cores: 3, lend: true)"), ("b", "")],
        expect![[r#"
            a: 0-7 Lent, 3 threads unpinned
            b: 0-7 Shared, 3 threads unpinned
        "#]],
    );
    check(
        QUOTA,
        "",
        &[("a", "place: Reserved(cores: 3)"), ("b", "")],
        expect![[r#"
            error: model "b" cannot have Shared: no slot is left; the quota of 3.5 CPUs gives 3 slots, "a" holds 3
        "#]],
    );
    check(
        QUOTA,
        "",
        &[
            ("a", "place: Reserved(cores: 2)"),
            ("b", "place: Reserved(cores: 2)"),
        ],
        expect![[r#"
            error: model "b" cannot have Reserved(cores: 2): it needs 2 slots; the quota of 3.5 CPUs gives 3 slots, "a" holds 2, free: 1
        "#]],
    );
}

#[test]
fn under_a_quota_masks_still_hold() {
    check(
        QUOTA,
        "",
        &[
            ("a", r#"place: ExplicitMask(cpus: "4-7", exclusive: true)"#),
            ("b", ""),
        ],
        expect![[r#"
            a: 4-7 Exclusive, 1 threads [4]
            b: 0-3 Shared, 2 threads unpinned
        "#]],
    );
}

#[test]
fn a_host_that_loses_cpus_goes_on_with_what_is_left_and_says_so() {
    let models = [
        ("a", r#"place: ExplicitMask(cpus: "2-5")"#),
        ("b", "place: Reserved(cores: 4)"),
    ];
    let plan = plan(FLAT, "", &models).unwrap();
    let mut smaller: Topology = machine(FLAT);
    smaller.allowed = Some("0-3".parse::<CpuSet>().unwrap());
    let (left, moment) = (smaller.machine(), Moment::default());
    let placed = plan
        .solver
        .place_on_what_is_left(&left, &plan.placement, &moment);
    let got = placed.unwrap().models;
    assert_eq!(describe(&got["a"]), "2-3 Shared, 2 threads [2-3]");
    assert_eq!(describe(&got["b"]), "0-3 Shared, 4 threads [0-3]");
    assert_mentions(&got["a"].reasons[0], &["4-5 is outside the allowed CPUs"]);
    assert_mentions(&got["b"].reasons[0], &["not Reserved(cores: 4)"]);
}
