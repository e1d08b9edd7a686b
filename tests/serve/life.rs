//! Readiness, signals, loading and unloading, and where the server's threads run.

use std::fs;

use coreloom::{CpuSet, Topology};
use libc::{SIGCONT, SIGHUP, SIGINT, SIGSTOP, SIGTERM};
use serde_json::json;
use xtask_client::grpc::{field, integer};

use super::queues::hanging;
use super::*;

/// Its requests wait until there are two.
const PAIRS: &str = r#"models: {"relu": (
    path: "relu.onnx", shapes: {"x": [1, 3]}, batch: (max: 2, wait_ms: 600000),
)}"#;

impl Server {
    fn reload(&self, fields: &str) {
        self.folder.write("host.ron", format!("Host({fields})"));
        self.signal(SIGHUP);
    }

    fn exit_status(&mut self) -> Option<i32> {
        self.process.wait().unwrap().code()
    }

    /// Each model's name and state.
    fn index(&self) -> Vec<String> {
        let index = json(self.post("/v2/repository/index", ""));
        let line = |it: &Value| format!("{} {}", it["name"], it["state"]).replace('"', "");
        index.as_array().unwrap().iter().map(line).collect()
    }
}

#[test]
fn a_server_is_live_but_not_ready_until_its_models_are_warm() {
    for slow in ["compile_ms: 600000", "fault: Hang(after: 0)"] {
        let config = format!(
            r#"devices: {{"slow": (driver: Simulated({slow}))}},
               models: {{"relu": (path: "relu.onnx", run_on: Only("slow"))}}"#
        );
        let mut server = Server::launch(Folder::new(), &config, &[]);
        let statuses = ["health/live", "health/ready", "models/relu/ready"];
        let statuses = statuses.map(|path| server.get(&format!("/v2/{path}")).status);
        assert_eq!(statuses, [200, 503, 503]);
        assert_eq!(server.call("ServerLive", b"").message(), integer(1, 1));
        assert_eq!(server.call("ServerReady", b"").message(), b"");
        assert_eq!(server.index(), ["relu LOADING"]);
        let answer = server.exchange(&http::inference("relu", &row(), &[]));
        assert_error(answer, 503, &["is loading"]);
        server.signal(SIGTERM);
        assert_eq!(server.exit_status(), Some(0));
    }
}

#[test]
fn sigterm_finishes_what_was_accepted_and_takes_no_more() {
    let mut server = Server::start(PAIRS, &[]);
    let (address, message) = (server.grpc, grpc::inference("relu", &row(), &[]));
    let queued = std::thread::spawn(move || {
        Grpc::connect(address)?.call("ModelInfer", grpc::frame(&message))
    });
    server.wait_for(r#"requests_queued{model="relu"}"#, 1);
    let headers = format!("{}: 0\r\nexpect: 100-continue\r\n", http::JSON_LENGTH);
    let request = http::request("POST", "/v2/models/relu/infer", &headers, &row()[0].bytes);
    let (head, body) = request.split_at(request.len() - 12);
    let mut half_sent = server.send(head);
    assert_eq!(half_sent.receive().unwrap().status, 100);
    // Neither of these will take part in closing.
    let (_idle, idle_grpc) = (server.connect(), Grpc::connect(address).unwrap());
    idle_grpc.call("ServerLive", grpc::frame(b"")).unwrap();

    server.signal(SIGTERM);
    server.expect("stopping");
    let listening = format!("0100007F:{:04X} 00000000:0000 0A", server.http.port());
    eventually(|| {
        !fs::read_to_string("/proc/net/tcp")
            .unwrap()
            .contains(&listening)
    });
    assert_rectified(half_sent.exchange(body).unwrap());
    assert_eq!(queued.join().unwrap().unwrap().code, 0);
    assert_eq!(server.exit_status(), Some(0));
}

#[test]
fn sigterm_answers_requests_that_were_sent_but_not_yet_accepted_or_read() {
    let mut server = Server::start(RELU, &[]);
    let request = http::inference("relu", &row(), &[]);
    let mut used = [(); 20].map(|()| server.send(&request));
    (used.iter_mut()).for_each(|it| assert_rectified(it.receive().unwrap()));

    server.signal(SIGSTOP);
    (used.iter_mut()).for_each(|it| it.send(&request).unwrap());
    let new = [(); 100].map(|()| server.send(&request));
    server.signal(SIGTERM);
    server.signal(SIGCONT);
    for mut connection in used.into_iter().chain(new) {
        assert_rectified(connection.receive().unwrap());
    }
    assert_eq!(server.exit_status(), Some(0));
}

#[test]
fn an_answer_that_is_still_being_read_outlasts_sigterm() {
    let mut server = Server::start(RELU, &[]);
    let input = [floats("x", &vec![1.0; 6 << 20])];
    let mut slow = server.send(&http::inference("relu", &input, &[]));
    server.wait_for(r#"requests_total{model="relu",outcome="answered"}"#, 1);
    server.signal(SIGTERM);
    // Longer than an idle connection would be kept.
    std::thread::sleep(Duration::from_millis(2500));
    assert!(slow.receive().unwrap().parts().unwrap().1 == input[0].bytes);
    assert_eq!(server.exit_status(), Some(0));
}

#[test]
fn a_stuck_device_does_not_keep_a_server_that_has_answered_everything() {
    let mut server = Server::start(&hanging(""), &[]);
    let abandoned = server.send(&http::inference("stuck", &row(), &[]));
    server.wait_for(r#"requests_running{model="stuck"}"#, 1);
    drop(abandoned);
    server.signal(SIGTERM);
    assert_eq!(server.exit_status(), Some(0));
}

#[test]
fn a_second_signal_does_not_wait() {
    let mut server = Server::start(&hanging(""), &[]);
    let _stuck = server.send(&http::inference("stuck", &row(), &[]));
    server.wait_for(r#"requests_running{model="stuck"}"#, 1);
    server.signal(SIGINT);
    server.expect("stopping");
    server.signal(SIGINT);
    assert_eq!(server.exit_status(), Some(1));
}

#[test]
fn sighup_reloads_and_a_bad_config_changes_nothing() {
    let mut server = Server::start(PAIRS, &[]);
    let mut accepted = server.send(&http::inference("relu", &row(), &[]));
    server.wait_for(r#"requests_queued{model="relu"}"#, 1);

    server.reload(r#"models: {"new": (paht: "relu.onnx")}"#);
    server.wait_for("reload_failed", 1);
    eventually(|| server.log().contains("did you mean `path`?"));
    assert_eq!(server.index(), ["relu READY"]);

    server.reload(r#"models: {"new": (path: "relu.onnx")}"#);
    server.expect("reloaded");
    assert_rectified(accepted.receive().unwrap());
    assert_eq!(server.index(), ["new READY"]);
    assert_eq!(server.metric("reload_failed"), 0.0);
    assert_rectified(server.exchange(&http::inference("new", &row(), &[])));
}

#[test]
fn a_reload_warms_up_a_changed_file_and_no_other() {
    let mut server = Server::start(RELU, &[]);
    assert_rectified(server.exchange(&http::inference("relu", &row(), &[])));
    let mut runs_after_reload = |file: Option<Vec<u8>>| {
        if let Some(file) = file {
            server.folder.write("relu.onnx", file);
        }
        server.reload(RELU);
        server.expect("reloaded");
        server.metric(r#"requests_total{model="relu",outcome="answered"}"#)
    };
    let runs = [None, Some(adder()), None].map(&mut runs_after_reload);
    assert_eq!(runs, [1.0, 2.0, 2.0]);
}

#[test]
fn loading_and_unloading_are_off_by_default() {
    let server = Server::start(RELU, &[]);
    for (action, method) in [("load", "Load"), ("unload", "Unload")] {
        let answer = server.post(&format!("/v2/repository/models/relu/{action}"), "");
        assert_error(answer, 403, &["--model-control"]);
        let answer = server.call(&format!("RepositoryModel{method}"), &field(2, "relu"));
        assert_status(answer, PERMISSION_DENIED, &["--model-control"]);
    }
    assert_eq!(server.index(), ["relu READY"]);
}

#[test]
fn clients_may_load_only_the_configs_models() {
    let mut server = Server::start(RELU, &["--model-control"]);
    let [load, unload] = ["load", "unload"].map(|it| format!("/v2/repository/models/relu/{it}"));
    let file = server.folder.path("add.onnx").display().to_string();
    for name in ["add.onnx", &file] {
        let answer = server.post(&format!("/v2/repository/models/{name}/load"), "");
        assert_error(answer, 404, &["unknown model"]);
    }
    let body = json!({"parameters": {"config": json!({"path": file}).to_string()}});
    assert_error(
        server.post(&load, body.to_string()),
        400,
        &["\"config\" is refused"],
    );
    let from_a_page = http::request("POST", &unload, "origin: null\r\n", b"");
    assert_error(server.exchange(&from_a_page), 403, &["web page"]);

    json(server.post(&unload, ""));
    server.reload(RELU);
    server.expect("reloaded");
    assert_eq!(server.index(), ["relu UNAVAILABLE"]);
    assert_eq!(
        json(server.post("/v2/repository/index", r#"{"ready": true}"#)),
        json!([])
    );
    assert_eq!(server.get("/v2/health/ready").status, 200);
    let request = http::inference("relu", &row(), &[]);
    assert_error(server.exchange(&request), 404, &["not loaded: unloaded"]);

    fs::remove_file(server.folder.path("relu.onnx")).unwrap();
    assert_error(server.post(&load, ""), 400, &["relu.onnx"]);
    assert_eq!(server.index(), ["relu UNAVAILABLE"]);
    server.folder.write("relu.onnx", rectifier());
    json(server.post(&load, ""));
    assert_rectified(server.exchange(&request));
}

/// The masks of the main thread, and of the threads that the server has made.
fn masks(server: &Server) -> Vec<CpuSet> {
    let threads = fs::read_dir(format!("/proc/{}/task", server.process.id())).unwrap();
    let statuses = threads.filter_map(|it| fs::read_to_string(it.ok()?.path().join("status")).ok());
    let mask = |status: String| {
        let value = |key| status.lines().find_map(|line| line.strip_prefix(key));
        let is_ours =
            ["coreloom", "coreloom-serve", "coreloom-models"].contains(&value("Name:\t")?);
        is_ours.then_some(value("Cpus_allowed_list:\t")?.parse().unwrap())
    };
    statuses.filter_map(mask).collect()
}

#[test]
fn its_threads_keep_to_host_cpus_and_off_reserved_cores_through_reloads() {
    let allowed = Topology::live().machine().allowed();
    let last = allowed.iter().last().unwrap();
    let mut server = Server::start(&format!(r#"host_cpus: "{}", {RELU}"#, last.0), &[]);
    let check = |server: &Server, expected: CpuSet| {
        // Large enough to start a thread for decoding.
        let large = [floats("x", &vec![0.0; 600_000])];
        json(server.exchange(&http::inference("relu", &large, &[])));
        let masks = masks(server);
        assert!(
            masks.len() >= 3 && masks.iter().all(|it| *it == expected),
            "{masks:?}"
        );
    };
    check(&server, CpuSet::from_iter([last]));

    let place = format!(
        r#"place: ExplicitMask(cpus: "{}", exclusive: true)"#,
        last.0
    );
    server.reload(&format!(
        r#"models: {{"relu": (path: "relu.onnx", {place})}}"#
    ));
    server.expect("reloaded");
    let machine = Topology::live().machine();
    let core_of = |id| machine.cpus.iter().find(|cpu| cpu.id == id).unwrap().core;
    let rest = CpuSet::from_iter(allowed.iter().filter(|&id| core_of(id) != core_of(last)));
    check(&server, if rest.is_empty() { allowed } else { rest });
}

#[test]
fn it_moves_bytes_on_each_of_its_host_cpus() {
    let allowed = Topology::live().machine().allowed();
    let cpus = CpuSet::from_iter(allowed.iter().take(2));
    let mut server = Server::start(&format!(r#"host_cpus: "{cpus}", {RELU}"#), &[]);
    assert_rectified(server.exchange(&http::inference("relu", &row(), &[])));
    let answer = server.call("ModelInfer", &grpc::inference("relu", &row(), &[]));
    assert_eq!(answer.code, 0, "{}", answer.error);
    // A server on one CPU has only its main thread and the models'.
    let usable = std::thread::available_parallelism().unwrap().get();
    let threads = if cpus.len().min(usable) == 1 { 2 } else { 4 };
    assert_eq!(masks(&server), vec![cpus; threads]);
    server.signal(SIGTERM);
    server.expect("stopping");
    assert!(server.process.wait().unwrap().success());
}
