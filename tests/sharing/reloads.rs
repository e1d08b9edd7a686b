//! Changing a running host: by its config, by its cgroup, and by a placer that rebalances.

use std::sync::Mutex;
use std::time::Duration;

use coreloom::ErrorKind::{Config, InvalidInput, NotLoaded};
use coreloom::Host;
use coreloom::config::ModelConfig;
use coreloom_abi::{Grant, Hold, Load, PlaceAnswer, PlaceRequest, Placer, Plugin, entry};
use coreloom_topology::LimitsReader;

use super::rig::{Rig, ask, ask_for, eventually, fate, model};
use crate::support::{assert_mentions, dylib};

fn cpus_of(host: &Host, model: &str) -> String {
    host.plan().placement.models[model].team.cpus.to_string()
}

#[test]
fn a_running_request_follows_its_model_to_other_cores() {
    let rig = Rig::new(2);
    let on =
        |cpu| format!(r#"models: {{"a": (path: "a.onnx", place: ExplicitMask(cpus: "{cpu}"))}}"#);
    let host = rig.host(&on(0));
    let request = rig.halt(&host.model("a").unwrap(), ask_for(1, 10, 0));
    host.reload(rig.config(&on(1))).unwrap();
    rig.release(1);
    assert_eq!(fate(request.wait()), Ok(1));
    let notes = rig.desk.notes();
    assert_eq!(
        notes.threads_of(1),
        [("coreloom-0", 1), ("coreloom-1", 19)].into()
    );
    assert_eq!(notes.compiled, 1);
}

#[test]
fn unloading_finishes_what_was_accepted_and_frees_the_cores_and_the_weights() {
    let rig = Rig::new(2);
    let host = rig.host(
        r#"models: {"a": (path: "a.onnx", place: Reserved(cores: 1)), "b": (path: "b.onnx")}"#,
    );
    let model = host.model("a").unwrap();
    let accepted = [rig.halt(&model, ask(1)), model.submit(ask(2)).unwrap()];
    std::fs::remove_file(rig.folder.path("b.onnx")).unwrap();
    host.unload("a").unwrap();
    assert_eq!(
        (fate(model.run(ask(3))), cpus_of(&host, "b")),
        (Err(NotLoaded), "0-1".into())
    );
    assert_eq!(host.unload("a").unwrap_err().kind(), NotLoaded);
    rig.release(1);
    assert_eq!(accepted.map(|request| fate(request.wait())), [Ok(1), Ok(2)]);
    assert!(rig.desk.wait_until(|notes| notes.released == 1));

    host.load("a", ModelConfig::new(rig.folder.path("c.onnx")))
        .unwrap();
    assert_eq!(fate(model.run(ask(4))), Ok(4));
}

#[test]
fn a_config_that_fails_leaves_the_old_one_serving() {
    let rig = Rig::new(2);
    let host = rig.host(r#"models: {"a": (path: "a.onnx", place: ExplicitMask(cpus: "1"))}"#);
    rig.folder.write("damaged.onnx", "not a model");
    let faults = [
        r#"path: "damaged.onnx""#,
        r#"path: "b.onnx", place: Reserved(cores: 3)"#,
        r#"path: "b.onnx", samples: ["missing.npz"]"#,
    ];
    for fault in faults {
        let config = rig.config(&format!(
            r#"models: {{"a": (path: "c.onnx"), "b": ({fault})}}"#
        ));
        assert_mentions(&host.reload(config).unwrap_err().to_string(), &["\"b\""]);
        assert_eq!((cpus_of(&host, "a"), host.models().len()), ("1".into(), 1));
        assert_eq!(
            (
                fate(host.model("a").unwrap().run(ask(1))),
                host.memory().weights
            ),
            (Ok(1), 1000)
        );
    }
}

#[test]
fn a_reload_reads_the_files_that_have_changed_and_no_others() {
    let rig = Rig::new(1);
    let host = rig.host(r#"models: {"a": (path: "a.onnx"), "b": (path: "b.onnx")}"#);
    let changed = host.model("a").unwrap();
    let accepted = [rig.halt(&changed, ask(1)), changed.submit(ask(2)).unwrap()];
    let next = rig.folder.write("next.onnx", model("renamed", "Abs"));
    std::fs::rename(next, rig.folder.path("a.onnx")).unwrap();
    host.reload(host.plan().config.clone()).unwrap();
    rig.release(1);
    assert_eq!(accepted.map(|request| fate(request.wait())), [Ok(1), Ok(2)]);
    assert_eq!(
        (fate(changed.run(ask(3))), rig.desk.notes().compiled),
        (Err(InvalidInput), 3)
    );
    assert_eq!(fate(changed.run([("renamed", &ask(4)[0].1)])), Ok(4));
}

#[test]
fn a_changed_cpuset_or_quota_is_followed() {
    let mut rig = Rig::new(4);
    let write = |rig: &Rig, name: &str, text: &str| {
        let draft = rig.folder.write("draft", text);
        std::fs::rename(draft, rig.folder.path(&format!("cg/{name}"))).unwrap();
    };
    rig.folder.write("sys/devices/system/cpu/online", "0-3\n");
    rig.folder.write(
        "proc/self/mountinfo",
        "30 25 0:26 / /cg rw - cgroup2 cgroup2 rw\n",
    );
    rig.folder.write("proc/self/cgroup", "0::/\n");
    rig.folder.write("cg/cpuset.cpus.effective", "0-3\n");
    rig.setup.limits = Some(LimitsReader::from_sysroot(rig.folder.path("")));
    let host = rig.host(r#"models: {"a": (path: "a.onnx", place: ExplicitMask(cpus: "2-3"))}"#);
    let model = host.model("a").unwrap();

    write(&rig, "cpuset.cpus.effective", "0-2\n");
    eventually(|| cpus_of(&host, "a") == "2");
    assert_eq!(fate(model.submit(ask_for(1, 9, 0)).unwrap().wait()), Ok(1));
    assert_eq!(rig.desk.notes().threads_of(1), [("coreloom-2", 18)].into());
    assert_eq!(
        host.reload(host.plan().config.clone()).unwrap_err().kind(),
        Config
    );
    host.load("b", ModelConfig::new(rig.folder.path("b.onnx")))
        .unwrap();

    write(&rig, "cpuset.cpus.effective", "0-3\n");
    write(&rig, "cpu.max", "150000 100000\n");
    eventually(|| host.plan().placement.slots == Some(1) && cpus_of(&host, "a") == "2-3");
    assert_eq!(fate(model.run(ask_for(2, 9, 0))), Ok(2));
}

#[test]
fn the_example_scheduler_moves_cores_to_the_longest_queue() {
    let rig = Rig::new(4);
    let (library, model) = (
        dylib("coreloom_longest_queue"),
        r#"(path: "a.onnx", place: LongestQueue(every_ms: 5))"#,
    );
    let host = rig.host(&format!(
        r#"plugins: [{library:?}], models: {{"a": {model}, "b": {model}}}"#
    ));
    let cores = |name| host.plan().placement.models[name].team.cpus.len();
    assert_eq!(["a", "b"].map(cores), [2, 2]);
    for (tag, name) in [(1, "a"), (2, "b")] {
        let model = host.model(name).unwrap();
        let requests = [
            rig.keep_busy(&model, ask_for(tag, 20, 0)),
            model.submit(ask(9)).unwrap(),
        ];
        rig.wait_for_workers(tag, 3);
        eventually(|| cores(name) == 3);
        rig.release(tag);
        assert_eq!(
            requests.map(|request| fate(request.wait())),
            [Ok(tag), Ok(9)]
        );
    }
}

#[test]
fn an_illegal_answer_keeps_the_old_plan_and_the_placer_is_asked_again_with_the_load() {
    static SHOWN: Mutex<Vec<(Load, f64)>> = Mutex::new(Vec::new());
    #[derive(serde::Deserialize)]
    struct Wayward {}
    impl Plugin for Wayward {
        const NAME: &str = "Wayward";
        const SUMMARY: &str = "asks for a CPU that is not there, from its second answer on";
    }
    impl Placer for Wayward {
        fn place(request: &PlaceRequest<'_, Self>) -> coreloom_abi::Result<PlaceAnswer> {
            let demand = &request.demands[0];
            let busy = request.cpu_use.iter().map(|(_, share)| share).sum();
            SHOWN.lock().unwrap().push((demand.load, busy));
            let cpus = if demand.previous.is_empty() { "1" } else { "7" };
            let grant = Grant::new(cpus.parse().unwrap(), Hold::Shared, "");
            Ok(PlaceAnswer::new([Ok(grant)]).again_after(Duration::from_millis(1)))
        }
    }
    let rig = Rig::new(2).with(entry!(Wayward: placer));
    let host = rig.host(r#"models: {"a": (path: "a.onnx", place: Wayward)}"#);
    let model = host.model("a").unwrap();
    let was_shown = |test: fn(&Load, f64) -> bool| {
        eventually(|| {
            SHOWN
                .lock()
                .unwrap()
                .iter()
                .any(|(load, busy)| test(load, *busy))
        });
    };
    let requests = [rig.keep_busy(&model, ask(1)), model.submit(ask(2)).unwrap()];
    was_shown(|load, busy| (load.running, load.queued) == (1, 1) && busy > 0.0);
    rig.release(1);
    assert_eq!(requests.map(|request| fate(request.wait())), [Ok(1), Ok(2)]);
    was_shown(|load, _| load.completed > 0 && !load.p99.is_zero());
    assert_eq!(cpus_of(&host, "a"), "1");
}
