//! Preemption, lending and starvation.

use coreloom::{Options, Priority};

use super::rig::{Rig, ask, ask_for, eventually, fate};

/// The tags of the blocks so far, without repeats.
fn turns(rig: &Rig) -> Vec<i64> {
    let mut tags: Vec<i64> = rig.desk.notes().blocks.iter().map(|it| it.0).collect();
    tags.dedup();
    tags
}

#[test]
fn the_worker_leaves_after_its_block_and_comes_back() {
    let cases = [
        ("priority: High", "priority: Low", Options::new()),
        ("", "", Options::new().priority(Priority::High)),
        (
            "priority: Low, place: Reserved(cores: 1, lend: true)",
            "priority: High",
            Options::new(),
        ),
    ];
    for (urgent, other, options) in cases {
        let rig = Rig::new(1);
        let host = rig.host(&format!(
            r#"models: {{"urgent": (path: "a.onnx", {urgent}), "other": (path: "a.onnx", {other})}}"#
        ));
        let [urgent, other] = ["urgent", "other"].map(|name| host.model(name).unwrap());
        let long = rig.halt(&other, ask_for(1, 20, 0));
        let short = urgent.submit_with(ask_for(2, 20, 0), &options).unwrap();
        rig.release(1);
        assert_eq!((fate(short.wait()), fate(long.wait())), (Ok(2), Ok(1)));
        assert_eq!(
            (turns(&rig), rig.desk.notes().blocks[1].0),
            (vec![1, 2, 1], 2)
        );
        assert_eq!(other.statistics().unwrap().preemptions, 1);
    }
}

#[test]
fn an_urgent_request_overtakes_a_running_one_of_its_own_model() {
    let rig = Rig::new(2);
    let model = rig.model("");
    let _endless = rig.keep_busy(&model, ask_for(1, 20, 0));
    let urgent = Options::new().priority(Priority::High);
    assert_eq!(fate(model.run_with(ask(2), &urgent)), Ok(2));
}

#[test]
fn reserved_cores_are_used_by_others_only_if_they_are_lent() {
    for (lend, workers) in [(false, 1), (true, 3)] {
        let rig = Rig::new(3);
        let host = rig.host(&format!(
            r#"models: {{"owner": (path: "a.onnx", place: Reserved(cores: 2, lend: {lend})),
                         "other": (path: "a.onnx")}}"#
        ));
        let _endless = rig.keep_busy(&host.model("other").unwrap(), ask_for(1, 20, 0));
        rig.wait_for_workers(1, workers);
        assert!(rig.desk.wait_until(|notes| notes.blocks_of(1) > 50));
        assert_eq!(rig.desk.notes().threads_of(1).len(), workers);
        assert_eq!(host.unreserved_cpus().len(), 1);
    }
}

#[test]
fn starvation_shows_in_the_statistics_and_a_starved_request_can_be_cancelled() {
    let rig = Rig::new(1);
    let host =
        rig.host(r#"models: {"a": (path: "a.onnx"), "low": (path: "a.onnx", priority: Low)}"#);
    let _endless = rig.keep_busy(&host.model("a").unwrap(), ask(1));
    let low = host.model("low").unwrap();
    let starved = low.submit(ask(2)).unwrap();
    eventually(|| low.statistics().unwrap().starved_time.as_millis() >= 20);
    assert_eq!(rig.begun(), [[1]]);
    drop(starved);
    rig.release(1);
    assert_eq!(fate(low.run(ask(3))), Ok(3));
    assert_eq!(rig.begun(), [[1], [3]]);
}

#[test]
fn a_long_request_does_not_hold_up_an_equal() {
    let rig = Rig::new(1);
    let host = rig.host(r#"models: {"a": (path: "a.onnx"), "b": (path: "a.onnx")}"#);
    let _endless = rig.keep_busy(&host.model("a").unwrap(), ask_for(1, 20, 0));
    assert_eq!(fate(host.model("b").unwrap().run(ask_for(2, 20, 0))), Ok(2));
}
