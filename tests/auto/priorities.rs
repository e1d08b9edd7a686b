//! Models of different priorities on one accelerator. They have different CPUs, so that only the
//! device can make one wait for another.

use std::sync::mpsc::channel;
use std::time::Duration;

use coreloom::{Host, Model, Options, Priority, Request};

use super::{Rig, ask, device, devices, eventually};

const HIGH: &str = r#"run_on: Only("gpu"), priority: High, place: ExplicitMask(cpus: "0")"#;
const LOW: &str = r#"run_on: Only("gpu"), priority: Low, place: ExplicitMask(cpus: "1")"#;
/// Each model's second run never ends.
const HANGS: &str = "fault: Hang(after: 1)";
/// A request that is free to start has nearly always been answered by then.
const A_WHILE: Duration = Duration::from_millis(200);
/// Less than it takes for a run to count as stuck, which frees the device in any case.
const SOON: Duration = Duration::from_secs(25);

fn start(rig: &Rig, devices: &str, high: &str, low: &str) -> (Host, [Model; 2]) {
    let host = rig.try_host(devices, &[("high", high), ("low", low)]);
    let host = host.unwrap();
    let models = ["high", "low"].map(|name| host.model(name).unwrap());
    (host, models)
}

fn under_auto(fields: &str) -> String {
    fields.replace(r#"Only("gpu")"#, r#"Auto(["gpu"])"#)
}

/// A request whose run has begun on a device that [`HANGS`].
fn hang(model: &Model) -> Request {
    model.run(ask(1)).unwrap();
    model.reset_statistics();
    let endless = model.submit(ask(1)).unwrap();
    eventually(|| !model.statistics().unwrap().cpus_seen.is_empty());
    endless
}

#[track_caller]
fn held_up(model: &Model) -> Request {
    let mut request = model.submit(ask(1)).unwrap();
    assert!(!request.wait_timeout(A_WHILE));
    request
}

#[track_caller]
fn assert_answered(mut request: Request) {
    assert!(request.wait_timeout(SOON));
    assert!(request.wait().unwrap().devices().contains(&"gpu"));
}

#[test]
fn all_of_an_urgent_models_requests_go_before_another_models() {
    let (rig, gpu) = (
        Rig::new(),
        device("gpu", "run_ms: 5, fault: Hang(after: 5)"),
    );
    let at = |priority| HIGH.replace("High", priority);
    let models = [("a", HIGH), ("b", &at("Medium")), ("c", LOW)];
    let host = rig.try_host(&gpu, &models).unwrap();
    let [first, medium, low] = ["a", "b", "c"].map(|name| host.model(name).unwrap());
    (0..5).for_each(|_| drop(first.run(ask(1)).unwrap()));
    let endless = first.submit(ask(1)).unwrap();

    let (sender, answers) = channel();
    for model in [&low, &medium].repeat(3) {
        let (sender, name) = (sender.clone(), model.name().to_owned());
        let request = model.submit(ask(1)).unwrap();
        request.on_answer(move |answer| sender.send((name, answer.is_ok())).unwrap());
    }
    assert!(answers.recv_timeout(A_WHILE).is_err());
    endless.cancel();
    for expected in ["b", "b", "b", "c", "c", "c"] {
        let answer = answers.recv_timeout(SOON).unwrap();
        assert_eq!(answer, (expected.to_owned(), true));
    }
}

#[test]
fn equals_and_urgent_requests_of_a_lazy_model_are_not_held_up() {
    let (_host, [high, low]) = start(&Rig::new(), &device("gpu", HANGS), HIGH, LOW);
    let (_endless, _lazy) = (hang(&high), held_up(&low));
    let urgent = Options::new().priority(Priority::High);
    assert_answered(low.submit_with(ask(1), &urgent).unwrap());
}

#[test]
fn a_stuck_run_and_those_behind_it_free_the_device() {
    // Without `Auto` this takes 30 s, asleep.
    for fields in [
        under_auto(HIGH) + ", auto: (stuck_ms: 100)",
        HIGH.to_owned(),
    ] {
        let gpu = device("gpu", "fault: Hang(after: 0)");
        let (_host, [high, low]) = start(&Rig::new(), &gpu, &fields, LOW);
        let _endless = [0, 1].map(|id| high.submit(ask(id)).unwrap());
        let _started = low.submit(ask(1)).unwrap();
        eventually(|| !low.statistics().unwrap().cpus_seen.is_empty());
    }
}

#[test]
fn a_run_that_waits_behind_a_cancelled_one_holds_nobody_up() {
    let (gpu, medium) = (device("gpu", HANGS), HIGH.replace("High", "Medium"));
    let (_host, [medium, low]) = start(&Rig::new(), &gpu, &medium, LOW);
    let endless = hang(&medium);
    let urgent = Options::new().priority(Priority::High);
    let _behind = medium.submit_with(ask(1), &urgent).unwrap();
    let lazy = held_up(&low);
    endless.cancel();
    assert_answered(lazy);
}

#[test]
fn a_model_that_is_unloaded_or_compiled_anew_frees_the_device() {
    let (rig, gpu) = (Rig::new(), device("gpu", HANGS));
    for fields in [HIGH.to_owned(), under_auto(HIGH)] {
        let moved = fields.replace(r#""0""#, r#""2""#);
        for after in [&[("low", LOW)][..], &[("low", LOW), ("high", &moved)]] {
            let (host, [high, low]) = start(&rig, &gpu, &fields, LOW);
            let (_endless, lazy) = (hang(&high), held_up(&low));
            host.reload(rig.config(&gpu, after)).unwrap();
            assert_answered(lazy);
        }
    }
}

#[test]
fn a_model_that_is_loaded_later_waits_too_but_its_warm_up_does_not() {
    let (rig, gpu) = (Rig::new(), device("gpu", HANGS));
    let host = rig.try_host(&gpu, &[("high", HIGH)]).unwrap();
    let endless = hang(&host.model("high").unwrap());
    let warmed = format!(r#"{LOW}, shapes: {{"ids": [1]}}"#);
    let config = rig.config(&gpu, &[("high", HIGH), ("low", &warmed)]);
    host.reload(config).unwrap();
    let lazy = held_up(&host.model("low").unwrap());
    drop(endless);
    assert_answered(lazy);
}

#[test]
fn auto_does_not_take_a_wait_for_more_urgent_runs_for_a_stuck_device() {
    let lazy = under_auto(LOW) + ", auto: (stuck_ms: 20)";
    let (_host, [high, low]) = start(&Rig::new(), &device("gpu", HANGS), HIGH, &lazy);
    let (_endless, _lazy) = (hang(&high), held_up(&low));
    assert_eq!(devices(&low), ["gpu"]);
}

#[test]
fn other_devices_are_not_held_up() {
    let both = device("gpu", HANGS) + &device("npu", HANGS);
    for other in ["npu", "interpreter", "cpu"] {
        let (_host, [high, low]) = start(&Rig::new(), &both, HIGH, &LOW.replace("gpu", other));
        let _endless = hang(&high);
        assert!(low.submit(ask(1)).unwrap().wait_timeout(SOON));
    }
}

#[test]
fn models_with_several_partitions_on_the_device_never_deadlock() {
    let gpu = r#""gpu": (driver: Simulated(concurrency: 2), unsupported_ops: ["MatMul"])"#;
    let split = |fields: &str| {
        fields.replace(
            r#"Only("gpu")"#,
            r#"Partition(["gpu", "cpu"]), hint: Throughput"#,
        )
    };
    let (host, models) = start(&Rig::new(), gpu, &split(HIGH), &split(LOW));
    assert_eq!(
        host.plan().to_json()["models"]["low"]["partitions"][2]["device"],
        "gpu"
    );
    let priorities = [Priority::Low, Priority::Medium, Priority::High].repeat(30);
    let requests = priorities.into_iter().flat_map(|priority| {
        let options = Options::new().priority(priority);
        (models.each_ref()).map(|model| model.submit_with(ask(1), &options).unwrap())
    });
    Vec::from_iter(requests)
        .into_iter()
        .for_each(assert_answered);
}
