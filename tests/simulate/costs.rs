//! Each figure of a topology file has the effect that the manual says.

use coreloom::DType;
use coreloom_graph::GraphBuilder;
use coreloom_simulator::Known;

use super::{FOUR, SMALL, assert_near, p50, simulate, simulate_with};
use crate::placement::config_text;

fn four_cores(core: &str, rest: &str) -> String {
    format!(r#"tiers: [(cpus: "0-3", costs: (gflops: Assumed(100), {core}))], {rest}"#)
}

#[test]
fn arithmetic_takes_the_time_that_the_cores_need() {
    assert_near(p50(FOUR, SMALL, "place: Shared(cores: 1)"), 4.0);
    assert_near(p50(FOUR, SMALL, ""), 1.0);
    assert_near(p50(FOUR, SMALL, r#"shapes: {"input_ids": [3, 1]}"#), 3.0);
    assert_near(
        p50(&four_cores("all_busy: Assumed(0.8)", ""), SMALL, ""),
        1.25,
    );
    assert_near(p50(&four_cores("", "quota_cpus: 2.5"), SMALL, ""), 2.0);
    let smt = four_cores("smt_gain: Assumed(1.25)", r#"siblings: ["0-1", "2-3"]"#);
    assert_near(p50(&smt, SMALL, ""), 2.0);
    assert_near(p50(&smt, SMALL, "place: Shared(smt: true)"), 1.6);
}

#[test]
fn weights_come_from_the_cache_if_they_fit_and_else_from_shared_memory() {
    let with_l3 = |kib| {
        let rest = format!(
            r#"l3: [(kib: {kib}, shared_by: ["0-3"])], costs: (node_gb_per_second: Assumed(20))"#
        );
        four_cores(
            "cache_gb_per_second: Assumed(40), memory_gb_per_second: Assumed(10)",
            &rest,
        )
    };
    let (steps, one) = ("steps: 4, units: 1000, mb: 50", "place: Shared(cores: 1)");
    assert_near(p50(&with_l3(1 << 20), steps, one), 5.0);
    assert_near(p50(&with_l3(1), steps, one), 20.0);
    assert_near(p50(&with_l3(1), steps, ""), 10.0);
}

#[test]
fn sleeping_workers_must_be_woken_and_steps_handed_over() {
    let sleepy = four_cores("", "costs: (wake_us: Assumed(500))");
    assert_near(p50(&sleepy, SMALL, "traffic: Periodic(every_ms: 10)"), 1.5);
    assert_near(p50(&sleepy, SMALL, ""), 1.0);

    let two_dies = r#"l3: [(shared_by: ["0-1", "2-3"])], costs: (far_hop_ns: Assumed(100000))"#;
    let two_dies = four_cores("", two_dies);
    assert_near(
        p50(&two_dies, SMALL, r#"place: ExplicitMask(cpus: "0-1")"#),
        2.0,
    );
    assert!(p50(&two_dies, SMALL, r#"place: ExplicitMask(cpus: "1-2")"#) > 2.3);
}

#[test]
fn streams_give_throughput_at_the_price_of_latency() {
    let prediction = simulate(FOUR, SMALL, &[("m", "hint: Throughput, streams: 4")]);
    assert_near(prediction.report.models["m"].p50_ms, 4.0);
    assert_near(prediction.report.models["m"].per_second, 1000.0);
    prediction
        .report
        .cpu_use
        .values()
        .for_each(|&busy| assert_near(busy, 1.0));
}

#[test]
fn a_partition_on_an_engine_is_one_labelled_cost_between_the_others() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, vec![1.into(), 1000.into(), 1000.into()]);
    let x = graph.op("Softmax", &[x]);
    let x = graph.op("MatMul", &[x, x]);
    let x = graph.op("Softmax", &[x]);
    graph.output("y", x);
    let devices =
        format!(r#"devices: {{"cpu": (driver: Steps({SMALL}), unsupported_ops: ["MatMul"])}}"#);
    let config = config_text(&devices, &[("m", "")]);
    let prediction = simulate_with(FOUR, &config, &graph.build().unwrap().to_bytes()).unwrap();

    let [engine] = &prediction.engines[..] else {
        panic!("{prediction}")
    };
    assert_eq!(
        (engine.partition, &*engine.device, engine.known_as),
        (1, "interpreter", Known::Assumed)
    );
    // Two GFLOP, at half the speed of four cores.
    assert_near(engine.ms, 10.0);
    let model = &prediction.report.models["m"];
    assert_near(model.p50_ms, 12.0);
    assert_eq!(model.execution_devices, ["cpu", "interpreter"]);
}

#[test]
fn under_a_quota_an_engine_takes_turns_with_its_equals() {
    let mut graph = GraphBuilder::new(17);
    let x = graph.input("x", DType::F32, vec![1.into(), 1000.into(), 1000.into()]);
    let y = graph.op("MatMul", &[x, x]);
    graph.output("y", y);
    let (model, machine) = (graph.build().unwrap(), four_cores("", "quota_cpus: 2.5"));
    let devices = format!(r#"devices: {{"cpu": (driver: Steps({SMALL}))}}"#);
    let engine = r#"run_on: Only("interpreter")"#;
    // Alone on the two slots, a request takes 20 ms on the engine and 2 ms on `cpu`.
    for (other, seconds) in [(engine, 0.02), (r#"run_on: Only("cpu")"#, 0.002)] {
        let config = config_text(&devices, &[("a", engine), ("b", other)]);
        let prediction = simulate_with(&machine, &config, &model.to_bytes()).unwrap();
        let [a, b] = ["a", "b"].map(|name| prediction.report.models[name].per_second);
        let shares = [a * 0.02, b * seconds];
        assert_near(shares[0] + shares[1], 1.0);
        assert!(shares.iter().all(|&share| share > 0.4), "{prediction}");
    }
}
