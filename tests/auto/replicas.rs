//! `CumulativeThroughput`: all the candidates at once.

use std::collections::BTreeSet;

use super::{Rig, ask, device, devices, eventually, settle, why_not};

const ALL: &str = r#"run_on: Auto(["gpu", "npu", "cpu"]), hint: CumulativeThroughput"#;
const BOTH: &str = r#"run_on: Auto(["gpu", "npu"]), hint: CumulativeThroughput"#;

#[test]
fn every_candidate_takes_requests_and_adds_its_lanes() {
    let rig = Rig::new();
    let both = device("gpu", "run_ms: 20, concurrency: 2") + &device("npu", "run_ms: 20");
    let (_, model) = rig.start(&both, ALL);
    settle(&model);
    assert_eq!(devices(&model), ["gpu", "npu", "cpu"]);
    assert_eq!(model.properties().unwrap().optimal_requests, 2 + 1 + 4);
    let (right, mut seen) = (rig.right_answer(1), BTreeSet::new());
    eventually(|| {
        for request in [0; 7].map(|_| model.submit(ask(1)).unwrap()) {
            let outputs = request.wait().unwrap();
            assert_eq!(outputs, right);
            seen.insert(outputs.devices().join("+"));
        }
        seen.len() == 3
    });
}

#[test]
fn a_much_slower_replica_is_measured_once_and_then_left_idle() {
    let (_, model) = Rig::new().start(&(device("gpu", "run_ms: 5000") + &device("npu", "")), BOTH);
    let round = || {
        let requests = [0; 4].map(|_| model.submit(ask(1)).unwrap());
        let answers = requests.map(|request| request.wait().unwrap());
        answers.iter().filter(|it| it.devices() == ["gpu"]).count()
    };
    assert_eq!([round(), round(), round()], [1, 0, 0]);
}

#[test]
fn a_replica_that_fails_or_disagrees_leaves_the_work_to_the_others() {
    let rig = Rig::new();
    let both = device("gpu", "fault: Fail(after: 1)") + &device("npu", "fault: Wrong(by: 1)");
    let (_, model) = rig.start(&both, &format!("{ALL}, auto: (try_again_ms: 3600000)"));
    settle(&model);
    assert!(why_not(&model, "npu").contains("disagrees"));
    let right = rig.right_answer(1);
    eventually(|| {
        assert_eq!(model.run(ask(1)).unwrap(), right);
        devices(&model) == ["cpu"]
    });
}
