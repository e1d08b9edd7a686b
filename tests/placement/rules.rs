//! The rules of masks, reservations, alternatives, pools and streams.

use expect_test::expect;

use super::{FLAT, SMT, check, plan};

/// Two packages, each of two nodes of four cores.
const TWO_SOCKETS: &str = r#"tiers: [(cpus: "0-15")], packages: ["0-7", "8-15"],
    nodes: {0: "0-3", 1: "4-7", 2: "8-11", 3: "12-15"}"#;

#[test]
fn a_reservation_takes_whole_cores_and_runs_one_thread_on_each() {
    check(
        SMT,
        "",
        &[("a", "place: Reserved(cores: 2)"), ("b", "")],
        expect![[r#"
            a: 0-1,4-5 Exclusive, 2 threads [0-1]
            b: 2-3,6-7 Shared, 2 threads [2-3]
            unused 4-5: idle SMT siblings on the cores that "a" holds
            unused 6-7: SMT siblings of cores that run one thread each
        "#]],
    );
}

#[test]
fn a_reservation_takes_its_class_and_otherwise_the_fastest_cores() {
    check(
        "rk3588",
        "",
        &[
            ("a", "place: Reserved(cores: 2, class: Efficient)"),
            ("b", "place: Reserved(cores: 2)"),
        ],
        expect![[r#"
            a: 0-1 Exclusive, 2 threads [0-1]
            b: 4-5 Exclusive, 2 threads [4-5]
            unused 2-3,6-7: nobody asked for them
        "#]],
    );
    check(
        FLAT,
        "",
        &[("a", "place: Reserved(cores: 1, class: Efficient)")],
        expect![[r#"
            error: model "a" cannot have Reserved(cores: 1, class: Efficient): it needs 1 whole Efficient core and can have 0; free: 0-7
        "#]],
    );
}

#[test]
fn the_highest_priority_reserves_the_fastest_cores() {
    check(
        "rk3588",
        "",
        &[
            ("a", "place: Reserved(cores: 4)"),
            ("b", "place: Reserved(cores: 4), priority: High"),
        ],
        expect![[r#"
            a: 0-3 Exclusive, 4 threads [0-3]
            b: 4-7 Exclusive, 4 threads [4-7]
        "#]],
    );
}

#[test]
fn a_reservation_of_any_class_leaves_the_cores_that_another_must_have() {
    check(
        "rk3588",
        "",
        &[
            ("a", "place: Reserved(cores: 2), priority: High"),
            ("b", "place: Reserved(cores: 4, class: Performance)"),
        ],
        expect![[r#"
            a: 0-1 Exclusive, 2 threads [0-1]
            b: 4-7 Exclusive, 4 threads [4-7]
            unused 2-3: nobody asked for them
        "#]],
    );
}

#[test]
fn reservations_are_packed_so_that_each_has_one_cache() {
    check(
        "ryzen-5950x",
        "",
        &[
            ("a", "place: Reserved(cores: 2)"),
            ("b", "place: Reserved(cores: 2)"),
            ("c", "place: Reserved(cores: 6)"),
            ("d", "place: Reserved(cores: 6)"),
        ],
        expect![[r#"
            a: 6-7,22-23 Exclusive, 2 threads [6-7]
            b: 14-15,30-31 Exclusive, 2 threads [14-15]
            c: 0-5,16-21 Exclusive, 6 threads [0-5]
            d: 8-13,24-29 Exclusive, 6 threads [8-13]
            unused 22-23: idle SMT siblings on the cores that "a" holds
            unused 30-31: idle SMT siblings on the cores that "b" holds
            unused 16-21: idle SMT siblings on the cores that "c" holds
            unused 24-29: idle SMT siblings on the cores that "d" holds
        "#]],
    );
}

#[test]
fn a_reservation_spans_nodes_only_if_it_must_and_then_within_a_package() {
    check(
        TWO_SOCKETS,
        "",
        &[
            ("a", "place: Reserved(cores: 3)"),
            ("b", "place: Reserved(cores: 6)"),
        ],
        expect![[r#"
            a: 0-2 Exclusive, 3 threads [0-2]
            b: 8-13 Exclusive, 6 threads [8-13]
            unused 3-7,14-15: nobody asked for them
        "#]],
    );
}

#[test]
fn reservations_avoid_the_cores_of_masks_and_of_the_host() {
    check(
        SMT,
        r#"host_cpus: "0""#,
        &[
            ("a", "place: Reserved(cores: 2)"),
            ("b", r#"place: ExplicitMask(cpus: "5")"#),
        ],
        expect![[r#"
            a: 2-3,6-7 Exclusive, 2 threads [2-3]
            b: 5 Shared, 1 threads [5]
            unused 0: kept for the host by `host_cpus`
            unused 6-7: idle SMT siblings on the cores that "a" holds
            unused 1,4: nobody asked for them
        "#]],
    );
}

#[test]
fn lent_cores_are_shared_but_not_reserved_again() {
    check(
        FLAT,
        "",
        &[("a", "place: Reserved(cores: 8, lend: true)"), ("b", "")],
        expect![[r#"
            a: 0-7 Lent, 8 threads [0-7]
            b: 0-7 Shared, 8 threads [0-7]
        "#]],
    );
    check(
        FLAT,
        "",
        &[
            ("a", "place: Reserved(cores: 8, lend: true)"),
            ("b", "place: Reserved(cores: 1)"),
        ],
        expect![[r#"
            error: model "b" cannot have Reserved(cores: 1): it needs 1 whole core and can have 0; "a" holds 0-7, no CPU is free
        "#]],
    );
}

#[test]
fn masks_may_overlap_and_shared_models_join_them() {
    check(
        FLAT,
        "",
        &[
            ("a", r#"place: ExplicitMask(cpus: "0-3")"#),
            ("b", r#"place: ExplicitMask(cpus: "2-5")"#),
            ("c", ""),
        ],
        expect![[r#"
            a: 0-3 Shared, 4 threads [0-3]
            b: 2-5 Shared, 4 threads [2-5]
            c: 0-7 Shared, 8 threads [0-7]
        "#]],
    );
}

#[test]
fn an_exclusive_mask_idles_its_siblings() {
    check(
        SMT,
        "",
        &[
            ("a", r#"place: ExplicitMask(cpus: "0-1", exclusive: true)"#),
            ("b", "hint: Throughput"),
        ],
        expect![[r#"
            a: 0-1 Exclusive, 2 threads [0-1]
            b: 2-3,6-7 Shared, 4 threads [2,6] [3,7]
            unused 4-5: idle SMT siblings on the cores that "a" holds
        "#]],
    );
}

#[test]
fn a_conflict_names_the_models_and_what_is_free() {
    check(
        FLAT,
        "",
        &[
            ("a", r#"place: ExplicitMask(cpus: "0-3", exclusive: true)"#),
            ("b", r#"place: ExplicitMask(cpus: "3-4")"#),
        ],
        expect![[r#"
            error: model "b" cannot have ExplicitMask(cpus: "3-4"): "a" has 3 too, and an exclusive mask shares with nobody; "a" holds 0-3, free: 4-7
        "#]],
    );
    check(
        SMT,
        "",
        &[
            ("a", r#"place: ExplicitMask(cpus: "0")"#),
            ("b", r#"place: ExplicitMask(cpus: "4", exclusive: true)"#),
        ],
        expect![[r#"
            error: model "b" cannot have ExplicitMask(cpus: "4", exclusive: true): "a" has 0, on the same cores by SMT, and an exclusive mask shares with nobody; "a" has 0, free: 1-7
        "#]],
    );
    check(
        FLAT,
        r#"host_cpus: "0""#,
        &[("a", r#"place: ExplicitMask(cpus: "0-1", exclusive: true)"#)],
        expect![[r#"
            error: model "a" cannot have ExplicitMask(cpus: "0-1", exclusive: true): "host_cpus" has 0 too, and an exclusive mask shares with nobody; "host_cpus" has 0, free: 1-7
        "#]],
    );
    check(
        FLAT,
        "",
        &[
            ("a", "place: Reserved(cores: 5)"),
            ("b", "place: Reserved(cores: 4)"),
        ],
        expect![[r#"
            error: model "b" cannot have Reserved(cores: 4): it needs 4 whole cores and can have 3; "a" holds 0-4, free: 5-7
        "#]],
    );
}

#[test]
fn a_model_left_with_no_cpu_is_an_error() {
    check(
        SMT,
        "",
        &[("a", "place: Reserved(cores: 4)"), ("b", "")],
        expect![[r#"
            error: model "b" cannot have Shared: every CPU that it may use is held exclusively; "a" holds 0-7, no CPU is free
        "#]],
    );
}

#[test]
fn the_lowest_priority_falls_back_first_and_then_the_last_name() {
    check(
        FLAT,
        "",
        &[
            (
                "a",
                "place: [Reserved(cores: 6), Reserved(cores: 1)], priority: Low",
            ),
            ("b", "place: [Reserved(cores: 6), Reserved(cores: 1)]"),
        ],
        expect![[r#"
            a: 6 Exclusive, 1 threads [6]
            b: 0-5 Exclusive, 6 threads [0-5]
            unused 7: nobody asked for them
        "#]],
    );
    check(
        FLAT,
        "",
        &[
            ("b", "place: [Reserved(cores: 6), Reserved(cores: 1)]"),
            ("a", "place: [Reserved(cores: 6), Reserved(cores: 1)]"),
        ],
        expect![[r#"
            a: 0-5 Exclusive, 6 threads [0-5]
            b: 6 Exclusive, 1 threads [6]
            unused 7: nobody asked for them
        "#]],
    );
}

#[test]
fn a_model_falls_back_for_one_that_has_no_alternative() {
    check(
        FLAT,
        "",
        &[
            (
                "a",
                "place: [Reserved(cores: 8), Reserved(cores: 7)], priority: High",
            ),
            ("b", "priority: Low"),
        ],
        expect![[r#"
            a: 0-6 Exclusive, 7 threads [0-6]
            b: 7 Shared, 1 threads [7]
        "#]],
    );
}

#[test]
fn when_no_alternative_is_left_each_has_its_reason() {
    check(
        FLAT,
        "",
        &[(
            "a",
            r#"place: [Reserved(cores: 9), ExplicitMask(cpus: "8"), Shared(class: LowPower)]"#,
        )],
        expect![[r#"
            error: model "a" cannot have Reserved(cores: 9): it needs 9 whole cores and can have 8; free: 0-7
            model "a" cannot have ExplicitMask(cpus: "8"): 8 is offline or absent; the machine has CPUs 0-7; free: 0-7
            model "a" cannot have Shared(class: LowPower): it may use no LowPower CPU; free: 0-7
        "#]],
    );
}

#[test]
fn many_models_fall_back_together_without_trying_every_combination() {
    let names: Vec<String> = (10..30).map(|number| format!("m{number}")).collect();
    let place = "place: [Reserved(cores: 2), Reserved(cores: 1)]";
    let models: Vec<_> = names.iter().map(|name| (name.as_str(), place)).collect();
    let error = plan(r#"tiers: [(cpus: "0-18")]"#, "", &models).unwrap_err();
    let refusal = r#"model "m29" cannot have Reserved(cores: 1)"#;
    assert!(error.message().starts_with(refusal), "{error}");

    let plan = plan(r#"tiers: [(cpus: "0-22")]"#, "", &models).unwrap();
    let got = plan.placement.models.values();
    let cores: Vec<usize> = got.map(|got| got.team.cpus.len()).collect();
    assert_eq!(cores, [&[2; 3][..], &[1; 17]].concat());
}

#[test]
fn models_in_a_pool_share_its_cpus_and_nobody_else_does() {
    check(
        FLAT,
        r#"pools: {"p": (place: Reserved(cores: 2))}"#,
        &[
            ("a", r#"place: Pool("p")"#),
            ("b", r#"place: Pool("p"), hint: Throughput"#),
            ("c", ""),
        ],
        expect![[r#"
            a: 0-1 Exclusive, 2 threads [0-1]
            b: 0-1 Exclusive, 2 threads [0] [1]
            c: 2-7 Shared, 6 threads [2-7]
            p: 0-1 Exclusive, 2 threads [0-1]
        "#]],
    );
}

#[test]
fn an_application_keeps_cpus_through_a_pool() {
    check(
        "raptor-lake",
        r#"pools: {"app": (place: ExplicitMask(cpus: "20-23", exclusive: true))}"#,
        &[
            ("a", r#"place: ExplicitMask(cpus: "0-11", exclusive: true)"#),
            (
                "b",
                r#"place: ExplicitMask(cpus: "12-19", exclusive: true)"#,
            ),
        ],
        expect![[r#"
            a: 0-11 Exclusive, 6 threads [0,2,4,6,8,10]
            b: 12-19 Exclusive, 6 threads [12,14,16-19]
            app: 20-23 Exclusive, 4 threads [20-23]
            unused 1,3,5,7,9,11: idle SMT siblings on the cores that "a" holds
            unused 13,15: idle SMT siblings on the cores that "b" holds
            unused 24-31: nobody asked for them
        "#]],
    );
}

#[test]
fn very_slow_cores_are_left_out_unless_asked_for_or_alone() {
    check(
        "meteor-lake-u",
        "",
        &[("a", "")],
        expect![[r#"
        a: 0-11 Shared, 10 threads [0,2,4-11]
        unused 1,3: SMT siblings of cores that run one thread each
        unused 12-13: so slow that they are used only when asked for
    "#]],
    );
    check(
        "meteor-lake-u",
        "",
        &[("a", "place: Shared(class: LowPower)")],
        expect![[r#"
            a: 12-13 Shared, 2 threads [12-13]
            unused 0-11: nobody asked for them
        "#]],
    );
    check(
        "meteor-lake-u",
        r#"cpus: "12-13""#,
        &[("a", "place: Reserved(cores: 1)"), ("b", "")],
        expect![[r#"
            a: 12 Exclusive, 1 threads [12]
            b: 13 Shared, 1 threads [13]
            unused 0-11: outside `cpus`
        "#]],
    );
    check(
        "meteor-lake-u",
        "",
        &[("a", "place: Reserved(cores: 11)")],
        expect![[r#"
            error: model "a" cannot have Reserved(cores: 11): it needs 11 whole cores and can have 10 (the very slow 12-13 must be asked for by class); free: 0-13
        "#]],
    );
}

#[test]
fn latency_is_one_stream_on_one_node_and_models_spread_over_the_nodes() {
    check(
        TWO_SOCKETS,
        "",
        &[("a", ""), ("b", "")],
        expect![[r#"
            a: 0-3 Shared, 4 threads [0-3]
            b: 4-7 Shared, 4 threads [4-7]
            unused 8-15: given out, but the streams keep to other cores
        "#]],
    );
}

#[test]
fn a_mask_that_spans_nodes_is_taken_at_its_word() {
    check(
        TWO_SOCKETS,
        "",
        &[("a", r#"place: ExplicitMask(cpus: "0-15")"#)],
        expect![[r#"
            a: 0-15 Shared, 16 threads [0-15]
        "#]],
    );
}

#[test]
fn throughput_streams_straddle_no_node_and_no_tier() {
    check(
        TWO_SOCKETS,
        "",
        &[
            ("a", "hint: Throughput"),
            ("b", r#"place: ExplicitMask(cpus: "3-4"), hint: Throughput"#),
        ],
        expect![[r#"
            a: 0-15 Shared, 16 threads [0-1] [2-3] [4-5] [6-7] [8-9] [10-11] [12-13] [14-15]
            b: 3-4 Shared, 2 threads [3] [4]
        "#]],
    );
    check(
        "rk3588",
        "",
        &[("a", "hint: Throughput, streams: 3")],
        expect![[r#"
            a: 0-7 Shared, 8 threads [4-5] [6-7] [0-3]
        "#]],
    );
}

#[test]
fn streams_overrides_the_hint_and_requests_caps_it() {
    check(
        FLAT,
        "",
        &[
            ("a", "streams: 2"),
            ("b", "hint: Throughput, requests: 2"),
            ("c", "hint: Throughput, streams: 8, requests: 3"),
        ],
        expect![[r#"
            a: 0-7 Shared, 8 threads [0-3] [4-7]
            b: 0-7 Shared, 8 threads [0-3] [4-7]
            c: 0-7 Shared, 8 threads [0-1] [2-4] [5-7]
        "#]],
    );
}

#[test]
fn shared_cores_limits_the_width_and_not_which_cores() {
    check(
        SMT,
        "",
        &[
            ("a", "place: Shared(cores: 2)"),
            ("b", "place: Shared(cores: 2, smt: true)"),
            ("c", "place: Shared(cores: 2), streams: 3"),
            ("d", "place: Shared(smt: false), hint: Throughput"),
        ],
        expect![[r#"
            a: 0-7 Shared, 2 threads [0-3]
            b: 0-7 Shared, 4 threads [0-7]
            c: 0-7 Shared, 2 threads [0] [0] [1]
            d: 0-7 Shared, 4 threads [0] [1] [2] [3]
        "#]],
    );
}
