//! What slow cores do to a loop, by how it is cut.

use expect_test::expect;

use super::p50;

/// One loop of 2 GFLOP in 1,680 units, which divide evenly among 4, 6, 8, 14 or 16 cores.
const LOOP: &str = "steps: 1, units: 1680, mflop: 2000";

/// The time with one equal block for each core, and with adaptive blocks.
fn times(on: &str, cpus: &str, cores: usize) -> [f64; 2] {
    let fixed = format!("FixedBlock(size: {})", 1680 / cores);
    [&fixed, "Adaptive"].map(|split| {
        p50(
            on,
            LOOP,
            &format!("place: ExplicitMask(cpus: {cpus:?}), split: {split}"),
        )
    })
}

fn table(rows: &[(&str, [f64; 2])]) -> String {
    let row = |(name, [fixed, adaptive]): &(&str, [f64; 2])| {
        format!("{name}: fixed {fixed:.1} ms, adaptive {adaptive:.1} ms\n")
    };
    rows.iter().map(row).collect()
}

#[test]
fn on_meteor_lake_low_power_cores_hold_up_equal_blocks_and_not_adaptive_ones() {
    let [all, without_low_power, performance] = [("0-21", 16), ("0-19", 14), ("0-11", 6)]
        .map(|(cpus, cores)| times("meteor-lake-h", cpus, cores));
    assert!(all[0] > 1.3 * without_low_power[0] && without_low_power[0] > performance[0]);
    assert!(all[1] < without_low_power[1] && without_low_power[1] < 0.7 * performance[1]);
    expect![[r#"
        P, E and LP-E: fixed 4.5 ms, adaptive 2.0 ms
        P and E: fixed 3.4 ms, adaptive 2.1 ms
        P: fixed 3.0 ms, adaptive 3.0 ms
    "#]]
    .assert_eq(&table(&[
        ("P, E and LP-E", all),
        ("P and E", without_low_power),
        ("P", performance),
    ]));
}

#[test]
fn on_rk3588_little_cores_slow_equal_blocks_and_speed_adaptive_ones_up() {
    let [all, big] = [("0-7", 8), ("4-7", 4)].map(|(cpus, cores)| times("rk3588", cpus, cores));
    assert!(all[0] > 1.2 * big[0] && all[1] < 0.8 * big[1]);
    expect![[r#"
        big and little: fixed 24.8 ms, adaptive 14.0 ms
        big: fixed 19.4 ms, adaptive 19.4 ms
    "#]]
    .assert_eq(&table(&[("big and little", all), ("big", big)]));
}

#[test]
fn a_worker_at_a_third_of_the_speed_never_lengthens_an_adaptive_loop_by_5_percent() {
    let machine = r#"tiers: [(cpus: "0-2"), (cpus: "3", speed: 0.33)]"#;
    for units in [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 16, 25, 100, 1000] {
        // Units of 70 µs, near the most that a device should make them.
        let steps = format!("steps: 1, units: {units}, mflop: {units}");
        let [with, without] = ["0-3", "0-2"].map(|cpus| {
            p50(
                machine,
                &steps,
                &format!("place: ExplicitMask(cpus: {cpus:?})"),
            )
        });
        assert!(
            with < 1.05 * without,
            "{units} units: {with} ms against {without}"
        );
    }
}
