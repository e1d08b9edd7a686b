//! Engines within the slots of a cgroup's quota.

use coreloom::ErrorKind::Cancelled;
use coreloom::{Host, Model, Request};

use super::rig::{Inputs, Rig, ask, ask_for, eventually, fate};

/// Two slots on four CPUs, for `a` and `b` on engines, and `steps` and `urgent` on the workers.
fn two_slots() -> (Rig, Host) {
    let mut rig = Rig::new(4);
    rig.setup.topology.as_mut().unwrap().quota_cpus = Some(2.5);
    let host = rig.host(
        r#"models: {"a": (path: "a.onnx", run_on: Only("engine")),
                    "b": (path: "b.onnx", run_on: Only("twin")),
                    "steps": (path: "c.onnx"),
                    "urgent": (path: "c.onnx", priority: High)}"#,
    );
    (rig, host)
}

/// Submits `inputs`, and returns when the request has gone without a slot for many quanta.
fn starve(model: &Model, inputs: Inputs) -> Request {
    let starved = || model.statistics().unwrap().starved_time.as_millis();
    let (before, request) = (starved(), model.submit(inputs).unwrap());
    eventually(|| starved() >= before + 20);
    request
}

#[test]
fn only_a_higher_priority_runs_beside_an_engine_that_has_the_slots() {
    let (rig, host) = two_slots();
    let [a, b, steps, urgent] = ["a", "b", "steps", "urgent"].map(|name| host.model(name).unwrap());
    let requests = [
        rig.halt(&a, ask(1)),
        starve(&b, ask(2)),
        starve(&steps, ask_for(3, 9, 0)),
    ];
    assert_eq!(fate(urgent.run(ask_for(4, 9, 0))), Ok(4));
    assert_eq!(rig.begun(), [[1], [4]]);
    rig.release(1);
    assert_eq!(requests.map(|it| fate(it.wait())), [Ok(1), Ok(2), Ok(3)]);
}

#[test]
fn two_engines_take_turns() {
    let (rig, host) = two_slots();
    let [a, b] = ["a", "b"].map(|name| host.model(name).unwrap());
    rig.desk.change(|notes| notes.halted.insert(2));
    let mut requests = vec![rig.halt(&a, ask(1)), a.submit(ask(3)).unwrap()];
    requests.extend([starve(&b, ask(2)), b.submit(ask(4)).unwrap()]);
    rig.release(1);
    rig.wait_for_workers(2, 1);
    let before = a.statistics().unwrap().starved_time;
    eventually(|| a.statistics().unwrap().starved_time > before);
    rig.release(2);
    assert!(requests.into_iter().all(|it| it.wait().is_ok()));
    assert_eq!(rig.begun()[..2], [[1], [2]]);
    assert_eq!(rig.desk.notes().most_at_once, 1);
}

#[test]
fn an_engine_gets_the_slots_from_an_endless_equal_and_gives_them_back() {
    let (rig, host) = two_slots();
    let [a, steps] = ["a", "steps"].map(|name| host.model(name).unwrap());
    let _endless = rig.keep_busy(&steps, ask_for(9, 20, 0));
    rig.wait_for_workers(9, 2);
    let starved = || steps.statistics().unwrap().starved_time.as_millis();
    let blocks = || rig.desk.notes().blocks_of(9);
    for tag in 1..4 {
        let run = rig.halt(&a, ask(tag));
        let (blocks_before, starved_before) = (blocks(), starved());
        eventually(|| starved() >= starved_before + 20);
        // Each worker may have claimed a block just before it lost its slot.
        assert!(blocks() <= blocks_before + 2);
        rig.release(tag);
        assert_eq!(fate(run.wait()), Ok(tag));
        eventually(|| blocks() > blocks_before + 2);
    }
}

#[test]
fn cancelling_ends_the_wait_for_slots_and_the_engine_is_never_entered() {
    let (rig, host) = two_slots();
    let [a, b] = ["a", "b"].map(|name| host.model(name).unwrap());
    let _stuck = rig.halt(&a, ask(1));
    let waiting = starve(&b, ask(2));
    waiting.cancel();
    assert_eq!(fate(waiting.wait()), Err(Cancelled));
    // This one gets as far as the slots only once the other has left the model's one stream.
    let next = starve(&b, ask(4));
    rig.release(1);
    assert_eq!(fate(next.wait()), Ok(4));
    assert_eq!(rig.begun(), [[1], [4]]);
}

#[test]
fn a_host_that_is_dropped_releases_an_engine_that_waits_behind_a_stuck_one() {
    let (rig, host) = two_slots();
    let [a, b] = ["a", "b"].map(|name| host.model(name).unwrap());
    let requests = [rig.halt(&a, ask(1)), starve(&b, ask(2))];
    drop((requests, a, b, host));
    let is_one_left = |notes: &super::mocks::Notes| notes.released + 1 == notes.compiled;
    assert!(rig.desk.wait_until(is_one_left));
    assert_eq!(rig.begun(), [[1]]);
}
