//! `Auto` against the virtual clock, where its figures can be worked out by hand.

use serde_json::{Value, json};

use super::{GPU_THEN_CPU, Rig, device};
use crate::support::{Finished, assert_mentions};

const EVERY_10_MS: &str = "traffic: Periodic(every_ms: 10)";

/// One second of the model `a`, which must come out the same twice.
fn simulate(devices: &str, fields: &str) -> Finished {
    simulate_all(devices, &[("a", fields)])
}

fn simulate_all(devices: &str, models: &[(&str, &str)]) -> Finished {
    let rig = Rig::new();
    rig.config(devices, models);
    let line = "simulate host.ron --topology rk3588 --seconds 1 --format json";
    let run = || rig.folder.coreloom(&Vec::from_iter(line.split(' ')));
    let finished = run();
    assert_eq!(finished.stdout, run().stdout);
    finished
}

fn figures(devices: &str, fields: &str) -> Value {
    simulate(devices, fields).json()["models"]["a"].take()
}

#[track_caller]
fn assert_near(figure: &Value, expected: f64, margin: f64) {
    let figure = figure.as_f64().unwrap();
    assert!((figure - expected).abs() <= margin, "{figure}");
}

#[test]
fn the_cpu_serves_until_the_device_is_open_and_compiled() {
    let fields = format!("{GPU_THEN_CPU}, {EVERY_10_MS}");
    let gpu = |compile_ms| {
        device(
            "gpu",
            &format!("open_ms: 200, compile_ms: {compile_ms}, run_ms: 5"),
        )
    };
    let late = figures(&gpu(900), &fields);
    assert_eq!(late["execution_devices"], json!(["(cpu)"]));
    assert_near(&late["max_ms"], 0.0, 1.0);
    let soon = figures(&gpu(500), &fields);
    assert_eq!(soon["execution_devices"], json!(["gpu"]));
    // It is begun 50 ms after the first answer, so a quarter of the requests are left for it.
    assert_near(&soon["compute_ms"], 0.25 * 5.0, 0.2);
    assert_eq!(soon["load_ms"], 0.0);
    let waited = figures(&gpu(500), &format!("{fields}, auto: (start_on_cpu: false)"));
    assert_eq!(waited["load_ms"], 700.0);
    assert_near(&waited["compute_ms"], 5.0, 0.01);
}

#[test]
fn each_fault_sets_the_device_aside_and_loses_no_request() {
    let fields = format!("{GPU_THEN_CPU}, {EVERY_10_MS}, auto: (stuck_ms: 50)");
    let all = figures("", EVERY_10_MS)["requests"].take();
    for (fault, why, longest_ms) in [
        ("Compile", "compiling fails", 0.0),
        ("Wrong(by: 1)", "disagrees", 0.0),
        ("Fail(after: 5)", "a run fails", 2.0),
        ("Hang(after: 5)", "stuck", 50.0),
    ] {
        let finished = simulate(
            &device("gpu", &format!("run_ms: 2, fault: {fault}")),
            &fields,
        );
        assert_mentions(&finished.stderr, &["\"gpu\" is set aside", why]);
        let model = &finished.json()["models"]["a"];
        assert_eq!(model["execution_devices"], json!(["cpu"]), "{fault}");
        assert_eq!([&model["requests"], &model["failed"]], [&all, &json!(0)]);
        assert_near(&model["max_ms"], longest_ms, 1.0);
    }
}

#[test]
fn a_device_comes_back_after_its_time() {
    let auto = "auto: (retry: false, start_on_cpu: false, check: false, try_again_ms: 105)";
    let gpu = device("gpu", "run_ms: 2, fault: Fail(after: 14)");
    // Each round of 25 requests has 14 on the device, the one that fails, and 10 on the CPU.
    let model = figures(&gpu, &format!("{GPU_THEN_CPU}, {EVERY_10_MS}, {auto}"));
    assert_near(&model["failed"], 4.0, 0.0);
}

#[test]
fn a_device_that_keeps_hanging_costs_three_requests() {
    let auto = "auto: (retry: false, check: false, stuck_ms: 5, try_again_ms: 1)";
    let gpu = device("gpu", "fault: Hang(after: 0)");
    let model = figures(&gpu, &format!("{GPU_THEN_CPU}, {EVERY_10_MS}, {auto}"));
    assert_eq!(model["failed"], 3);
}

#[test]
fn without_auto_a_fault_reaches_the_requests() {
    let only = r#"run_on: Only("gpu")"#;
    let failing = figures(&device("gpu", "fault: Fail(after: 7)"), only);
    assert!(failing["requests"] == 7 && failing["failed"].as_u64() > Some(0));
    let hung = figures(&device("gpu", "fault: Hang(after: 7)"), only);
    assert_eq!([&hung["requests"], &hung["unanswered"]], [7, 1]);
    let broken = simulate(&device("gpu", "fault: Compile"), only);
    assert_mentions(&broken.failure(), &["compiling fails"]);
}

#[test]
fn replicas_add_up_and_a_slow_one_does_not_lower_the_total() {
    let fields = r#"run_on: Auto(["npu", "gpu"]), hint: CumulativeThroughput"#;
    let with_npu = |run_ms| {
        let npu = device("npu", &format!("run_ms: {run_ms}"));
        figures(&(device("gpu", "run_ms: 2, concurrency: 2") + &npu), fields)
    };
    assert_eq!(with_npu(4)["execution_devices"], json!(["npu", "gpu"]));
    assert_near(&with_npu(4)["per_second"], 1000.0 + 250.0, 10.0);
    assert_near(&with_npu(300)["per_second"], 1000.0, 10.0);
}

#[test]
fn batches_are_no_larger_than_the_device_has_use_for() {
    let gpu = device("gpu", "run_ms: 10, concurrency: 3, best_batch: 4");
    let fields = r#"run_on: Only("gpu"), hint: Throughput, batch: (max: 16, wait_ms: 100)"#;
    assert_near(
        &figures(&gpu, fields)["per_second"],
        3.0 * 4.0 * 100.0,
        15.0,
    );
}

/// The figures of `a`, and of a more urgent model beside it.
fn beside_urgent(devices: &str, fields: &str, urgent: &str) -> [Value; 2] {
    let urgent = format!("{urgent}, priority: High");
    let mut report = simulate_all(devices, &[("a", fields), ("b", &urgent)]).json();
    ["a", "b"].map(|name| report["models"][name].take())
}

#[test]
fn the_more_urgent_model_gets_the_better_device() {
    let fields = format!("{GPU_THEN_CPU}, {EVERY_10_MS}");
    let [plain, urgent] = beside_urgent(&device("gpu", "run_ms: 2"), &fields, &fields);
    assert_eq!(plain["execution_devices"], json!(["cpu"]));
    assert_eq!(urgent["execution_devices"], json!(["gpu"]));
}

#[test]
fn a_run_on_an_accelerator_waits_for_a_more_urgent_one_and_is_not_stuck_meanwhile() {
    let urgent = r#"run_on: Only("gpu"), traffic: Periodic(every_ms: 20)"#;
    let auto = r#"run_on: Auto(["gpu"]), auto: (stuck_ms: 10)"#;
    for run_on in [r#"run_on: Only("gpu")"#, auto] {
        let [plain, urgent] = beside_urgent(&device("gpu", "run_ms: 8"), run_on, urgent);
        // In each 20 ms, two runs start in the 12 ms that the other model leaves.
        assert_near(&plain["per_second"], 100.0, 3.0);
        assert_near(&plain["p99_ms"], 12.0, 0.2);
        assert_eq!(plain["failed"], 0);
        assert_near(&urgent["max_ms"], 8.0, 0.1);
    }
}

#[test]
fn a_long_run_holds_others_up_only_until_it_counts_as_stuck() {
    let only = r#"run_on: Only("gpu")"#;
    let later = format!("{only}, traffic: Poisson(per_second: 20)");
    let [plain, _] = beside_urgent(&device("gpu", "run_ms: 40000"), &later, only);
    assert_near(&plain["max_ms"], 30_000.0 + 40_000.0, 1000.0);
}
