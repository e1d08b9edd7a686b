//! Devices with threads of their own, and models of several partitions.

use coreloom::ErrorKind::{Cancelled, InvalidInput};

use super::rig::{Rig, ask, ask_for, fate};
use crate::support::assert_mentions;

const DIAMOND: &str = r#"models: {"a": (path: "diamond.onnx", run_on: Partition(["cpu", "engine", "twin"]),
    assign: {"first": "cpu", "left": "engine", "right": "twin", "last": "cpu"})}"#;

#[test]
fn independent_partitions_run_at_once_and_nothing_is_copied() {
    let rig = Rig::new(2);
    let host = rig.host(DIAMOND);
    let (model, inputs) = (host.model("a").unwrap(), ask(2));
    assert_eq!(
        model.properties().unwrap().execution_devices,
        ["cpu", "engine", "twin"]
    );
    // The first partition passes its two blocks, and the sides then wait for each other.
    rig.desk.change(|notes| notes.halted_from = Some(2));
    let request = model.submit(&inputs).unwrap();
    assert!(rig.desk.wait_until(|notes| notes.most_at_once == 2));
    rig.desk.change(|notes| notes.halted_from = None);
    let outputs = request.wait().unwrap();
    assert_eq!(
        outputs["y"].as_bytes().as_ptr(),
        inputs[0].1.as_bytes().as_ptr()
    );
    assert_eq!((rig.begun().len(), host.memory().working), (4, 0));
}

#[test]
fn a_failure_names_its_device_and_stops_the_partitions_that_follow() {
    let rig = Rig::new(2);
    let model = rig.host(DIAMOND).model("a").unwrap();
    let error = model.run(ask(-1)).unwrap_err();
    assert_eq!((error.kind(), rig.begun().len()), (InvalidInput, 1));
    assert_mentions(
        &error.to_string(),
        &["model \"a\"", "device \"cpu\"", "a tag is negative"],
    );
    assert_eq!(fate(model.run(ask(1))), Ok(1));
}

#[test]
fn an_engine_is_never_entered_more_often_than_it_allows() {
    let rig = Rig::new(4);
    let model = r#"(path: "a.onnx", run_on: Only("engine"), hint: Throughput)"#;
    let host = rig.host(&format!(r#"models: {{"a": {model}, "b": {model}}}"#));
    std::thread::scope(|scope| {
        for tag in 0..8 {
            let model = host.model(["a", "b"][tag as usize / 4]).unwrap();
            scope.spawn(move || {
                (0..20).for_each(|_| assert_eq!(fate(model.run(ask(tag))), Ok(tag)))
            });
        }
    });
    let notes = rig.desk.notes();
    assert_eq!((notes.compiled, notes.most_at_once), (1, 1));
}

#[test]
fn replicas_share_the_requests() {
    let rig = Rig::new(2);
    let model = rig.model(r#"run_on: Partition(["engine", "twin"]), hint: Throughput"#);
    assert_eq!(model.properties().unwrap().optimal_requests, 2);
    let _running = [1, 2].map(|tag| rig.halt(&model, ask(tag)));
    assert_eq!(rig.desk.notes().most_at_once, 2);
    drop(rig);
}

#[test]
fn a_stuck_engine_holds_up_neither_its_callers_nor_other_models() {
    let rig = Rig::new(1);
    let model = |name| format!(r#""{name}": (path: "{name}.onnx", run_on: Only("engine"))"#);
    let host = rig.host(&format!(
        "models: {{{}}}",
        ["a", "b", "c"].map(model).join(",")
    ));
    for (name, tag) in [("a", 2), ("b", 4)] {
        let stuck = rig.halt(&host.model(name).unwrap(), ask(tag));
        stuck.cancel();
        assert_eq!(fate(stuck.wait()), Err(Cancelled));
    }
    assert_eq!(fate(host.model("c").unwrap().run(ask(6))), Ok(6));
    drop(host);
    assert_eq!(rig.desk.notes().released, 1);
    [2, 4].into_iter().for_each(|tag| rig.release(tag));
    assert!(rig.desk.wait_until(|notes| notes.released == 3));
}

#[test]
fn a_running_engine_keeps_borrowers_off_its_cores() {
    let rig = Rig::new(1);
    let host = rig.host(
        r#"models: {"owner": (path: "a.onnx", run_on: Only("engine"), place: Reserved(cores: 1, lend: true)),
                    "other": (path: "a.onnx")}"#,
    );
    let _running = rig.halt(&host.model("owner").unwrap(), ask(2));
    let mut borrower = host
        .model("other")
        .unwrap()
        .submit(ask_for(3, 5, 0))
        .unwrap();
    assert!(!borrower.wait_timeout(std::time::Duration::from_millis(50)));
    rig.release(2);
    assert_eq!(fate(borrower.wait()), Ok(3));
}

#[cfg(target_os = "linux")]
#[test]
fn an_engine_is_rebuilt_to_yield_only_while_something_more_urgent_shares_its_cpus() {
    let rig = Rig::new(1);
    let low = r#""low": (path: "a.onnx", run_on: Only("engine"), priority: Low)"#;
    let host = rig.host(&format!("models: {{{low}}}"));
    host.reload(rig.config(&format!(r#"models: {{{low}, "a": (path: "a.onnx")}}"#)))
        .unwrap();
    host.unload("a").unwrap();
    // Field 41 of proc_pid_stat(5). The name, which is field 2, has no space here.
    let policy = |(_, stat): &(_, String)| stat.split(' ').nth(40).unwrap().parse().unwrap();
    let policies: Vec<i32> = rig.desk.notes().settings.iter().map(policy).collect();
    assert_eq!(policies[1..], [libc::SCHED_IDLE, policies[0]]);
}
