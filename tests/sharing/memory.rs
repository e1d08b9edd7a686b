//! The memory budget. Each mock model of its own file has 1,000 bytes of weights.

use coreloom::ErrorKind::OutOfMemory;
use coreloom::config::ModelConfig;
use coreloom::{Priority, Tensor, npy};

use super::rig::{Rig, ask, ask_for, eventually, fate};
use crate::support::assert_mentions;

#[test]
fn a_load_past_the_budget_is_refused_before_it_is_compiled() {
    let rig = Rig::new(1);
    let host = rig.host(r#"memory: "1500 B", models: {"a": (path: "a.onnx")}"#);
    let second = || ModelConfig::new(rig.folder.path("b.onnx"));
    let error = host.load("b", second()).unwrap_err();
    assert_eq!((error.kind(), rig.desk.notes().compiled), (OutOfMemory, 1));
    assert_mentions(
        &error.to_string(),
        &["model \"b\"", "1000 B of weights", "1.5 KiB"],
    );
    assert_eq!(fate(host.model("a").unwrap().run(ask(1))), Ok(1));
    host.unload("a").unwrap();
    eventually(|| host.memory().weights == 0);
    host.load("b", second()).unwrap();
}

#[test]
fn a_request_past_the_budget_fails_and_the_next_succeeds() {
    let rig = Rig::new(1);
    let host = rig.host(r#"memory: "2000 B", models: {"a": (path: "a.onnx")}"#);
    let model = host.model("a").unwrap();
    let error = model.run(ask_for(1, 1, 1001)).unwrap_err();
    assert_eq!(error.kind(), OutOfMemory);
    assert_mentions(&error.to_string(), &["1001 bytes", "weights take 1000 B"]);
    assert_eq!(fate(model.run(ask_for(2, 1, 1000))), Ok(2));
    assert_eq!(
        (model.statistics().unwrap().refused, host.memory().working),
        (1, 0)
    );
}

#[test]
fn less_urgent_requests_give_way_and_equal_ones_do_not() {
    for (priority, expected) in [
        ("High", [Ok(2), Err(OutOfMemory)]),
        ("Medium", [Err(OutOfMemory), Ok(1)]),
    ] {
        let rig = Rig::new(2);
        let host = rig.host(&format!(
            r#"memory: "2000 B",
               models: {{"old": (path: "a.onnx"), "new": (path: "a.onnx", priority: {priority})}}"#
        ));
        let old = rig.keep_busy(&host.model("old").unwrap(), ask_for(1, 1, 600));
        let new = host.model("new").unwrap().run(ask_for(2, 1, 600));
        rig.release(1);
        assert_eq!([new, old.wait()].map(fate), expected);
    }
}

#[test]
fn less_urgent_weights_leave_room_for_an_urgent_request() {
    let rig = Rig::new(1);
    let with_rows = |rows| {
        rig.try_host(&format!(
            r#"memory: "2500 B", models: {{"low": (path: "b.onnx", priority: Low),
                                           "urgent": (path: "a.onnx", shapes: {{"x": [{rows}, 3]}})}}"#
        ))
    };
    with_rows(5).unwrap();
    let error = with_rows(6).unwrap_err().to_string();
    assert_mentions(&error, &["model \"low\"", "\"urgent\" needs 600 B"]);
}

#[test]
fn kept_memory_goes_when_it_is_needed_and_when_the_model_is_idle() {
    let rig = Rig::new(1);
    let host =
        rig.host(r#"memory: "3000 B", models: {"a": (path: "a.onnx"), "b": (path: "b.onnx")}"#);
    for (name, bytes) in [("a", 600), ("b", 700)] {
        host.model(name).unwrap().run(ask_for(1, 1, bytes)).unwrap();
        assert_eq!(host.memory().kept, bytes as u64);
    }
    eventually(|| host.memory().kept == 0);
}

#[test]
fn raising_the_budget_stops_no_request_and_a_failed_reload_keeps_the_old_budget() {
    let rig = Rig::new(1);
    let host = rig.host(r#"memory: "2000 B", models: {"a": (path: "a.onnx")}"#);
    let running = rig.keep_busy(&host.model("a").unwrap(), ask_for(1, 1, 600));
    let raise = |fields: &str| {
        let reloaded = host.reload(rig.config(&format!(
            r#"memory: "4000 B", models: {{"a": (path: "a.onnx"), "b": (path: "b.onnx", {fields})}}"#
        )));
        (reloaded.is_ok(), host.memory().limit)
    };
    assert_eq!(raise(r#"samples: ["missing.npz"]"#), (false, Some(2000)));
    assert_eq!(raise(""), (true, Some(4000)));
    rig.release(1);
    assert_eq!(fate(running.wait()), Ok(1));
}

#[test]
fn weights_that_would_take_an_urgent_requests_room_are_never_compiled() {
    let rig = Rig::new(1);
    for rows in [1, 6] {
        let x = Tensor::new([rows, 3], vec![1i64; rows * 3]).unwrap();
        npy::write_npz(rig.folder.path(&format!("{rows}.npz")), [("x", &x)]).unwrap();
    }
    for fields in [r#"shapes: {"x": [6, 3]}"#, r#"samples: ["1.npz", "6.npz"]"#] {
        let host = rig.host(&format!(
            r#"memory: "3500 B", models: {{"urgent": (path: "a.onnx", {fields})}}"#
        ));
        let load = |name, file| {
            let mut model = ModelConfig::new(rig.folder.path(file));
            model.priority = Priority::Low;
            host.load(name, model)
        };
        load("low", "b.onnx").unwrap();
        let compiled = rig.desk.notes().compiled;
        // Shared weights count once, and those that are being replaced still count.
        load("twin", "b.onnx").unwrap();
        host.unload("twin").unwrap();
        for name in ["other", "low"] {
            let error = load(name, "c.onnx").unwrap_err().to_string();
            assert_mentions(&error, &[name, "\"urgent\" needs 600 B"]);
        }
        assert_eq!(rig.desk.notes().compiled, compiled);
    }
}
