//! Starting on the CPU, and the checked move to a better device.

use std::time::Duration;

use coreloom::config::ModelConfig;
use coreloom::{ErrorKind, Tensor};

use super::{AN_HOUR, GPU_THEN_CPU, Rig, ask, device, devices, eventually, settle, why_not};
use crate::support::assert_mentions;

#[test]
fn the_cpu_answers_however_long_the_device_compiles() {
    let rig = Rig::new();
    let (host, model) = rig.start(&device("gpu", AN_HOUR), GPU_THEN_CPU);
    let outputs = model.run(ask(1)).unwrap();
    assert_eq!(outputs.devices(), ["cpu"]);
    assert_eq!(outputs, rig.right_answer(1));
    assert!(!model.wait_until_ready(Duration::from_millis(20)).unwrap());
    assert_eq!(devices(&model), ["(cpu)"]);
    assert_eq!(
        model.properties().unwrap().device_priorities,
        ["gpu", "cpu"]
    );
    // Nor does a change of config wait for it.
    host.load("b", ModelConfig::new(rig.folder.path("m.onnx")))
        .unwrap();
    assert_eq!(devices(&model), ["(cpu)"]);
}

#[test]
fn no_request_is_lost_in_the_switch_and_the_cpus_copy_is_freed() {
    let (rig, gpu) = (Rig::new(), device("gpu", "compile_ms: 50"));
    let alone = rig.start(&gpu, r#"run_on: Only("gpu")"#).0.memory().weights;
    let answers = [0, 1, 2, 3].map(|id| rig.right_answer(id));
    let (host, model) = rig.start(&gpu, &format!("{GPU_THEN_CPU}, hint: Throughput"));
    assert_eq!(model.properties().unwrap().optimal_requests, 4);
    std::thread::scope(|scope| {
        for (id, right) in (0i64..).zip(&answers) {
            let model = &model;
            scope.spawn(move || {
                eventually(|| {
                    let ids = [id];
                    let borrowed = [("ids", Tensor::from_slice([1], &ids).unwrap())];
                    let outputs = model.run(borrowed).unwrap();
                    assert_eq!(&outputs, right);
                    outputs.devices() == ["gpu"]
                });
            });
        }
    });
    assert_eq!(devices(&model), ["gpu"]);
    assert_eq!(model.properties().unwrap().optimal_requests, 1);
    eventually(|| host.memory().weights == alone);
}

#[test]
fn the_optimal_number_follows_the_device_the_batch_and_the_cap() {
    let (rig, gpu) = (Rig::new(), device("gpu", "concurrency: 2, best_batch: 4"));
    for (fields, optimal) in [
        ("", 2),
        ("streams: 1", 1),
        ("batch: (max: 3)", 6),
        ("batch: (max: 8)", 8),
        ("batch: (max: 8), requests: 5", 5),
    ] {
        let (_, model) = rig.start(&gpu, &format!("{GPU_THEN_CPU}, hint: Throughput, {fields}"));
        settle(&model);
        assert_eq!(model.properties().unwrap().optimal_requests, optimal);
        let requests = [0, 1, 2].map(|id| model.submit(ask(id)).unwrap());
        for request in requests {
            assert_eq!(request.wait().unwrap().devices(), ["gpu"]);
        }
    }
}

#[test]
fn before_the_switch_the_optimal_number_is_enough_for_the_device_too() {
    for slow in ["open_ms: 3600000", AN_HOUR] {
        let gpu = device("gpu", &format!("{slow}, concurrency: 16, best_batch: 4"));
        for (fields, optimal) in [
            ("", 1),
            ("hint: Throughput", 16),
            ("hint: Throughput, batch: (max: 8)", 64),
            ("hint: Throughput, batch: (max: 8), requests: 20", 20),
        ] {
            let (_, model) = Rig::new().start(&gpu, &format!("{GPU_THEN_CPU}, {fields}"));
            assert!(!model.wait_until_ready(Duration::from_millis(20)).unwrap());
            assert_eq!(model.properties().unwrap().optimal_requests, optimal);
        }
    }
}

#[test]
fn an_engine_takes_more_runs_at_once_than_the_cpu_has_streams() {
    let gpu = device("gpu", "concurrency: 9, fault: Hang(after: 0)");
    let (_, model) = Rig::new().start(&gpu, r#"run_on: Only("gpu"), hint: Throughput"#);
    let _requests = [0; 10].map(|id| model.submit(ask(id)).unwrap());
    let statistics = model.statistics().unwrap();
    assert_eq!((statistics.running, statistics.queued), (9, 1));
}

#[test]
fn a_device_that_disagrees_never_serves() {
    let rig = Rig::new();
    let (_, model) = rig.start(&device("gpu", "fault: Wrong(by: 0.01)"), GPU_THEN_CPU);
    settle(&model);
    assert_eq!(devices(&model), ["cpu"]);
    assert_mentions(
        &why_not(&model, "gpu"),
        &["disagrees", "\"y\"", "`tolerance`"],
    );
    assert_eq!(model.run(ask(5)).unwrap(), rig.right_answer(5));
}

#[test]
fn the_check_can_be_loosened_or_turned_off() {
    let (rig, gpu) = (Rig::new(), device("gpu", "fault: Wrong(by: 0.01)"));
    for auto in ["tolerance: 0.9", "check: false"] {
        let (_, model) = rig.start(&gpu, &format!("{GPU_THEN_CPU}, auto: ({auto})"));
        settle(&model);
        let outputs = model.run(ask(5)).unwrap();
        assert_eq!(outputs.devices(), ["gpu"]);
        assert_ne!(outputs, rig.right_answer(5));
    }
}

#[test]
fn generated_inputs_prove_nothing_so_the_switch_waits_for_a_request() {
    let rig = Rig::new();
    let fields = format!(r#"{GPU_THEN_CPU}, shapes: {{"ids": [1]}}"#);
    let (_, model) = rig.start(&device("gpu", ""), &fields);
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(model.run(ask(1)).unwrap().devices(), ["cpu"]);
    eventually(|| devices(&model) == ["gpu"]);
}

#[test]
fn a_budget_with_room_for_one_copy_keeps_the_model_on_the_cpu() {
    let rig = Rig::new();
    let mut config = rig.config(&device("gpu", ""), &[("a", GPU_THEN_CPU)]);
    config.memory = Some("120 KiB".parse().unwrap());
    let host = coreloom::Host::with_setup(config, rig.setup.clone()).unwrap();
    let model = host.model("a").unwrap();
    eventually(|| !model.properties().unwrap().passed_over.is_empty());
    assert_mentions(&why_not(&model, "gpu"), &["budget"]);
    assert_eq!(model.run(ask(1)).unwrap().devices(), ["cpu"]);
}

#[test]
fn without_a_start_on_the_cpu_loading_waits_for_the_device() {
    let fields = format!("{GPU_THEN_CPU}, auto: (start_on_cpu: false)");
    let (_, model) = Rig::new().start(&device("gpu", "compile_ms: 50"), &fields);
    assert_eq!(model.run(ask(1)).unwrap().devices(), ["gpu"]);
}

#[test]
fn a_failed_compile_moves_down_the_list() {
    let (rig, both) = (
        Rig::new(),
        device("gpu", "fault: Compile") + &device("npu", ""),
    );
    for start_on_cpu in [true, false] {
        let auto = format!("auto: (start_on_cpu: {start_on_cpu}, try_again_ms: 3600000)");
        let (_, model) = rig.start(
            &both,
            &format!(r#"run_on: Auto(["gpu", "npu", "cpu"]), {auto}"#),
        );
        settle(&model);
        assert_eq!(model.run(ask(1)).unwrap().devices(), ["npu"]);
        assert_mentions(&why_not(&model, "gpu"), &["compiling failed"]);
    }
    let error = rig
        .try_host(&both, &[("a", r#"run_on: Auto(["gpu"])"#)])
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Failed);
    assert_mentions(&error.to_string(), &["\"gpu\"", "compiling failed"]);
}

#[test]
fn another_models_coming_and_going_leaves_the_switch_made() {
    let rig = Rig::new();
    let (host, model) = rig.start(&device("gpu", ""), GPU_THEN_CPU);
    settle(&model);
    host.load("b", ModelConfig::new(rig.folder.path("m.onnx")))
        .unwrap();
    assert_eq!(devices(&model), ["gpu"]);
    host.unload("b").unwrap();
    assert_eq!(model.run(ask(1)).unwrap().devices(), ["gpu"]);
    host.unload("a").unwrap();
    eventually(|| host.memory().weights == 0);
}
