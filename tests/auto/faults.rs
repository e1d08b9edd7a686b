//! Devices that fail or hang while they serve.

use std::time::Duration;

use coreloom::{ErrorKind, Options, Priority};

use super::{
    AN_HOUR, GPU_THEN_CPU, PATIENCE, Rig, ask, device, devices, eventually, settle, why_not,
};
use crate::support::assert_mentions;

/// The model is on `gpu` from the start, which is not tried again within the test.
fn on_gpu(auto: &str) -> String {
    format!("{GPU_THEN_CPU}, auto: (start_on_cpu: false, try_again_ms: 3600000, {auto})")
}

#[test]
fn a_request_that_fails_runs_again_on_the_next_device() {
    let rig = Rig::new();
    let (_, model) = rig.start(&device("gpu", "fault: Fail(after: 2)"), &on_gpu(""));
    for (id, expected) in (0..).zip(["gpu", "gpu", "cpu", "cpu"]) {
        let outputs = model.run(ask(id)).unwrap();
        assert_eq!(outputs.devices(), [expected]);
        assert_eq!(outputs, rig.right_answer(id));
    }
    assert_eq!(devices(&model), ["cpu"]);
    assert_mentions(&why_not(&model, "gpu"), &["the device was lost"]);
    assert_eq!(model.statistics().unwrap().failed, 0);
}

#[test]
fn without_retry_that_request_fails_and_the_next_moves_on() {
    let gpu = device("gpu", "fault: Fail(after: 0)");
    let (_, model) = Rig::new().start(&gpu, &on_gpu("retry: false"));
    let error = model.run(ask(1)).unwrap_err();
    assert_mentions(&error.to_string(), &["\"gpu\"", "the device was lost"]);
    assert_eq!(model.run(ask(1)).unwrap().devices(), ["cpu"]);
}

#[test]
fn a_bad_request_sets_no_device_aside() {
    let (_, model) = Rig::new().start(&device("gpu", ""), &on_gpu(""));
    assert_eq!(
        model.run(ask(64)).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert_eq!(model.run(ask(1)).unwrap().devices(), ["gpu"]);
}

#[test]
fn a_request_that_fails_everywhere_names_each_device_and_blames_none() {
    let both = device("gpu", "fault: Fail(after: 0)") + &device("npu", "fault: Fail(after: 0)");
    let (_, model) = Rig::new().start(&both, r#"run_on: Auto(["gpu", "npu"])"#);
    let error = model.run(ask(1)).unwrap_err();
    assert_mentions(&error.to_string(), &["\"gpu\"", "\"npu\""]);
    assert_eq!(devices(&model), ["gpu"]);
}

#[test]
fn a_device_that_was_set_aside_comes_back() {
    for fault in ["Fail", "Hang"] {
        let gpu = device("gpu", &format!("fault: {fault}(after: 3)"));
        let fields = format!("{GPU_THEN_CPU}, auto: (try_again_ms: 10, stuck_ms: 500)");
        let (_, model) = Rig::new().start(&gpu, &fields);
        for expected in ["gpu", "cpu", "gpu"] {
            eventually(|| model.run(ask(1)).unwrap().devices() == [expected]);
        }
    }
}

#[test]
fn a_stuck_device_is_left_behind_and_keeps_no_cpu_from_other_models() {
    let (rig, urgent) = (Rig::new(), on_gpu("stuck_ms: 50") + ", priority: High");
    let models = [("a", &*urgent), ("b", "priority: Low")];
    let host = rig
        .try_host(&device("gpu", "fault: Hang(after: 0)"), &models)
        .unwrap();
    let [model, other] = ["a", "b"].map(|name| host.model(name).unwrap());
    let requests = [0, 1, 2].map(|id| (id, model.submit(ask(id)).unwrap()));
    for (id, request) in requests {
        assert_eq!(request.wait().unwrap(), rig.right_answer(id));
    }
    assert_mentions(&why_not(&model, "gpu"), &["stuck", "50ms"]);
    assert!(other.submit(ask(1)).unwrap().wait_timeout(PATIENCE));
}

#[test]
fn the_last_candidate_times_out_too_and_is_tried_again() {
    let fields = r#"run_on: Auto(["gpu"]), auto: (stuck_ms: 500, try_again_ms: 10)"#;
    let (_, model) = Rig::new().start(&device("gpu", "fault: Hang(after: 1)"), fields);
    eventually(|| model.run(ask(1)).is_ok());
    assert_mentions(&model.run(ask(1)).unwrap_err().to_string(), &["stuck"]);
    eventually(|| model.run(ask(1)).is_ok());
}

#[test]
fn a_last_candidate_that_does_nothing_but_fail_is_compiled_anew() {
    let fields = r#"run_on: Auto(["gpu"]), auto: (try_again_ms: 10)"#;
    let (_, model) = Rig::new().start(&device("gpu", "fault: Fail(after: 1)"), fields);
    assert!(model.run(ask(1)).is_ok() && model.run(ask(1)).is_err());
    eventually(|| model.run(ask(1)).is_ok());
}

#[test]
fn a_device_that_keeps_hanging_is_left_with_three_copies_even_through_a_reload() {
    let (rig, gpu) = (Rig::new(), device("gpu", "fault: Hang(after: 0)"));
    let copy = rig.start("", "").0.memory().weights;
    let fields = |ms| format!("{GPU_THEN_CPU}, auto: (stuck_ms: {ms}, try_again_ms: 1)");
    let (host, model) = rig.start(&gpu, &fields(200));
    for ms in [200, 201] {
        host.reload(rig.config(&gpu, &[("a", &fields(ms))]))
            .unwrap();
        eventually(|| {
            assert_eq!(model.run(ask(1)).unwrap().devices(), ["cpu"]);
            let passed_over = model.properties().unwrap().passed_over;
            (passed_over.iter()).any(|(_, why)| why.contains("3 compiled models are still stuck"))
        });
        eventually(|| host.memory().weights == (1 + 3) * copy);
    }
}

#[test]
fn a_device_that_hangs_in_its_check_never_serves() {
    let fields = format!("{GPU_THEN_CPU}, auto: (stuck_ms: 50, try_again_ms: 3600000)");
    let (_, model) = Rig::new().start(&device("gpu", "fault: Hang(after: 0)"), &fields);
    settle(&model);
    assert_eq!(devices(&model), ["cpu"]);
    assert_mentions(&why_not(&model, "gpu"), &["stuck"]);
}

#[test]
fn a_request_that_waits_for_the_next_device_can_be_cancelled() {
    let both = device("gpu", "fault: Fail(after: 0)") + &device("npu", AN_HOUR);
    let (_, model) = Rig::new().start(&both, r#"run_on: Auto(["gpu", "npu"])"#);
    let mut first = model.submit(ask(1)).unwrap();
    assert!(!first.wait_timeout(Duration::from_millis(100)));
    // The model's one lane is the first request's until that is cancelled.
    let _second = model.submit(ask(2)).unwrap();
    assert_eq!(model.statistics().unwrap().queued, 1);
    first.cancel();
    assert_eq!(first.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    eventually(|| model.statistics().unwrap().queued == 0);
}

#[test]
fn an_urgent_request_passes_those_that_wait_for_the_device() {
    let (_, model) = Rig::new().start(&device("gpu", "run_ms: 100"), &on_gpu(""));
    let submit = |priority| model.submit_with(ask(1), &Options::new().priority(priority));
    let lazy = [0; 50].map(|_| submit(Priority::Low).unwrap());
    submit(Priority::High).unwrap().wait().unwrap();
    assert!(model.statistics().unwrap().queued > 0);
    drop(lazy);
}

#[test]
fn every_request_gets_its_own_answer_while_devices_come_and_go() {
    let rig = Rig::new();
    let answers = [0, 1, 2, 3].map(|id| rig.right_answer(id));
    let both = device("gpu", "fault: Fail(after: 7), concurrency: 2")
        + &device("npu", "fault: Hang(after: 20)");
    for hint in ["Latency", "Throughput", "CumulativeThroughput"] {
        let fields = format!(
            r#"run_on: Auto(["gpu", "npu", "cpu"]), hint: {hint}, batch: (max: 2),
               auto: (try_again_ms: 0.1, stuck_ms: 20)"#
        );
        let (_, model) = rig.start(&both, &fields);
        std::thread::scope(|scope| {
            for (id, right) in (0..).zip(&answers) {
                let model = &model;
                scope.spawn(move || {
                    for _ in 0..100 {
                        drop(model.submit(ask(id)).unwrap());
                        assert_eq!(&model.run(ask(id)).unwrap(), right);
                    }
                });
            }
        });
        let statistics = model.statistics().unwrap();
        assert_eq!((statistics.failed, statistics.queued), (0, 0));
    }
}

#[test]
fn a_stuck_device_gives_a_quotas_slots_back_for_the_next() {
    let mut rig = Rig::new();
    rig.setup.topology.as_mut().unwrap().quota_cpus = Some(2.0);
    let hangs = device("gpu", "fault: Hang(after: 0)");
    let (_, model) = rig.start(&hangs, &on_gpu("stuck_ms: 50"));
    assert_eq!(model.run(ask(1)).unwrap(), rig.right_answer(1));
    assert_mentions(&why_not(&model, "gpu"), &["stuck"]);
}
