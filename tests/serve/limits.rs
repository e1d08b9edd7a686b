//! The stated limits on bodies, buffers, connections and slow clients.

use coreloom::DType;
use coreloom_graph::GraphBuilder;
use xtask_client::grpc::{field, integer};

use super::queues::hanging;
use super::*;

const HEAD: &str = "POST /v2/models/relu/infer HTTP/1.1\r\nhost: x\r\n";

fn rows(bytes: usize) -> [Input; 1] {
    [floats("x", &vec![0.0; bytes / 12 * 3])]
}

#[test]
fn a_large_body_is_refused_in_a_way_that_its_sender_sees() {
    let server = Server::start(RELU, &["--max-body", "64KiB"]);
    let cause = ["64 KiB (--max-body)"];
    // More than the sockets hold, so this client is still sending when it is refused.
    let mut connection = server.send(&http::inference("relu", &rows(16 << 20), &[]));
    assert_error(connection.receive().unwrap(), 413, &cause);
    let next = connection.exchange(&http::inference("relu", &row(), &[]));
    assert_rectified(next.unwrap());

    let claim = format!("{HEAD}content-length: 1000000000000\r\n\r\n");
    assert_error(server.exchange(claim.as_bytes()), 413, &cause);
    let chunk = format!("1000\r\n{}\r\n", " ".repeat(0x1000));
    let endless = format!(
        "{HEAD}transfer-encoding: chunked\r\n\r\n{}",
        chunk.repeat(17)
    );
    assert_error(server.exchange(endless.as_bytes()), 413, &cause);

    let client = Grpc::connect(server.grpc).unwrap();
    let message = grpc::frame(&grpc::inference("relu", &rows(4 << 20), &[]));
    for frame in [message, vec![0, 255, 255, 255, 255].into()] {
        let answer = client.call("ModelInfer", frame).unwrap();
        assert_status(answer, RESOURCE_EXHAUSTED, &cause);
    }
    assert_eq!(client.call("ServerLive", grpc::frame(b"")).unwrap().code, 0);
}

#[test]
fn what_a_request_claims_is_never_allocated() {
    let server = Server::start(RELU, &["--max-body", "8GiB", "--max-buffered", "8GiB"]);
    let mut inputs = row();
    inputs[0].shape = vec![1 << 29, 3];
    let json =
        r#"{"inputs": [{"name": "x", "shape": [536870912, 3], "datatype": "FP32", "data": [1]}]}"#;
    let claim = format!("{HEAD}content-length: 6000000000\r\nexpect: 100-continue\r\n\r\n");
    let before = peak_address_space(&server);

    let mut waiting = server.send(claim.as_bytes());
    assert_eq!(waiting.receive().unwrap().status, 100);
    assert_error(server.post("/v2/models/relu/infer", json), 400, &["but 1"]);
    let answer = server.exchange(&http::inference("relu", &inputs, &[]));
    assert_error(answer, 400, &["but 3"]);
    let answer = server.call("ModelInfer", &grpc::inference("relu", &inputs, &[]));
    assert_status(answer, INVALID_ARGUMENT, &["but 3"]);
    let client = Grpc::connect(server.grpc).unwrap();
    let answer = client.call("ModelInfer", vec![0, 255, 255, 255, 255].into());
    assert_status(answer.unwrap(), INVALID_ARGUMENT, &["but 0 were sent"]);
    assert!(peak_address_space(&server) - before < 2 << 30);

    inputs[0].shape = vec![1 << 40, 3];
    let answer = server.exchange(&http::inference("relu", &inputs, &[]));
    assert_error(answer, 413, &["12 TiB", "--max-body"]);
}

fn peak_address_space(server: &Server) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix("VmPeak:"));
    let kib = value.unwrap().trim_end_matches("kB").trim();
    kib.parse::<u64>().unwrap() << 10
}

#[test]
fn a_request_of_countless_parts_is_refused_before_it_is_parsed() {
    let server = Server::start(RELU, &[]);
    let cause = ["at most 256 KiB"];
    let body = format!(r#"{{"parameters": {{"a": [{}0]}}}}"#, "0,".repeat(200_000));
    assert_error(server.post("/v2/models/relu/infer", &body), 413, &cause);
    assert_error(server.post("/v2/repository/index", &body), 413, &cause);
    let (inputs, sizes) = (field(5, b"").repeat(200_000), field(3, [1; 400_000]));
    for message in [inputs, field(5, sizes)] {
        for method in ["ModelInfer", "RepositoryModelLoad"] {
            assert_status(server.call(method, &message), RESOURCE_EXHAUSTED, &cause);
        }
    }
}

#[test]
fn queued_inputs_are_bounded_and_leave_room_for_urgent_requests() {
    let options = ["--max-body", "1MiB", "--max-buffered", "1MiB"];
    let server = Server::start(&hanging("priority: Low"), &options);
    let large = http::inference("stuck", &rows(300 << 10), &[]);
    let held = [(); 2].map(|()| server.send(&large));
    server.wait_for(r#"requests_queued{model="stuck"}"#, 1);

    assert_error(server.exchange(&large), 503, &["1 MiB", "--max-buffered"]);
    let urgent =
        |bytes| server.exchange(&http::inference("relu", &rows(bytes), &[("priority", 1)]));
    assert_eq!(urgent(300 << 10).status, 200);
    assert_error(urgent(600 << 10), 503, &["--max-buffered"]);
    drop(held);
    server.wait_for("buffered_bytes", 0);
    assert_eq!(urgent(600 << 10).status, 200);
}

fn budget(size: &str) -> [&str; 4] {
    ["--max-body", size, "--max-buffered", size]
}

/// Sends `kib` of a longer body.
fn upload(server: &Server, model: &str, kib: usize) -> Http {
    let path = format!("/v2/models/{model}/infer");
    let request = http::request("POST", &path, "", &vec![b' '; (kib << 10) + 1]);
    server.send(&request[..request.len() - 1])
}

#[test]
fn unfinished_uploads_leave_room_for_more_urgent_requests() {
    let server = Server::start(&hanging("priority: Low"), &budget("2MiB"));
    let _first = upload(&server, "relu", 1016);
    server.wait_for("buffered_bytes", 1 << 20);
    // Each would just fit in the budget.
    for (model, kib) in [("stuck", 600), ("relu", 1015)] {
        let answer = upload(&server, model, kib).receive().unwrap();
        assert_error(answer, 503, &["--max-buffered"]);
    }
    let message = grpc::inference("relu", &rows(1000 << 10), &[]);
    assert_status(
        server.call("ModelInfer", &message),
        UNAVAILABLE,
        &["--max-buffered"],
    );

    server.wait_for("buffered_bytes", 1 << 20);
    let _second = upload(&server, "relu", 880);
    server.wait_for("buffered_bytes", (1024 + 888) << 10);
    let urgent = [("priority", 1)];
    assert_rectified(server.exchange(&http::inference("relu", &row(), &urgent)));
    let answer = server.call("ModelInfer", &grpc::inference("relu", &row(), &urgent));
    assert_eq!(answer.code, 0);
}

#[test]
fn grpc_probes_pass_a_full_budget_if_they_are_small() {
    let server = Server::start(RELU, &budget("64KiB"));
    let _full = upload(&server, "relu", 56);
    server.wait_for("buffered_bytes", 64 << 10);
    assert_status(
        server.call("ServerMetadata", b""),
        UNAVAILABLE,
        &["--max-buffered"],
    );
    for method in ["ServerLive", "ServerReady", "ModelReady"] {
        let answer = server.call(method, &field(1, "relu"));
        assert_eq!(answer.message(), integer(1, 1), "{}", answer.error);
    }
    let answer = server.call("ServerLive", &field(1, [0; 5000]));
    assert_status(answer, RESOURCE_EXHAUSTED, &["a probe"]);
}

#[test]
fn outputs_that_wait_to_be_written_as_json_count_against_the_budget() {
    let (folder, mut graph) = (Folder::new(), GraphBuilder::new(17));
    let x = graph.input("x", DType::F32, vec![1.into()]);
    let shape = graph.ints(&[50_000]);
    let y = graph.op("Expand", &[x, shape]);
    graph.output("y", y);
    graph.save(folder.path("grow.onnx")).unwrap();
    let models = r#"models: {"grow": (path: "grow.onnx")}"#;
    let mut server = Server::launch(folder, models, &budget("256KiB"));
    server.expect("ready");
    let body = r#"{"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}]}"#;
    let ask = || server.post("/v2/models/grow/infer", body);

    let other = upload(&server, "grow", 92);
    server.wait_for("buffered_bytes", 100 << 10);
    assert_error(ask(), 503, &["--max-buffered"]);
    drop(other);
    server.wait_for("buffered_bytes", 0);
    assert_eq!(json(ask())["outputs"][0]["data"][49_999], 1.0);
}

#[test]
fn a_connection_beyond_the_limit_is_told_so_and_probes_still_pass() {
    let server = Server::start(RELU, &["--max-connections", "2"]);
    let request = http::inference("relu", &row(), &[]);
    let mut within = [(); 2].map(|()| server.send(&request));
    (within.iter_mut()).for_each(|it| assert_rectified(it.receive().unwrap()));

    // Such a connection has only a moment, which a loaded machine may let pass.
    let beyond = |request: &[u8]| loop {
        if let Ok(answer) = server.connect().exchange(request) {
            break answer;
        }
    };
    assert_error(beyond(&request), 503, &["2 connections"]);
    let probe = http::request("GET", "/v2/health/live", "", b"");
    assert_eq!(beyond(&probe).status, 200);
    let live = || Grpc::connect(server.grpc)?.call("ServerLive", grpc::frame(b""));
    let answer = std::iter::repeat_with(live).find_map(Result::ok).unwrap();
    assert_eq!(answer.message(), integer(1, 1), "{}", answer.error);
    assert!(server.connect().receive().is_err());
    assert_rectified(within[0].exchange(&request).unwrap());
    drop(within);
    eventually(|| beyond(&request).status == 200);
}

#[test]
fn slow_clients_lose_their_connections_but_slow_models_do_not() {
    let server = Server::start(&hanging(""), &["--client-timeout", "3"]);
    let _patient = server.send(&http::inference("stuck", &row(), &[]));
    let _deaf = server.send(&http::inference("relu", &rows(12 << 20), &[]));
    let (mut silent, mut stammering) = (server.connect(), server.send(HEAD.as_bytes()));
    let unfinished = server.exchange(format!("{HEAD}content-length: 2\r\n\r\n{{").as_bytes());
    assert_error(unfinished, 408, &["--client-timeout"]);
    assert!(silent.receive().is_err() && stammering.receive().is_err());
    // The patient one, and the one that asks.
    server.wait_for("connections", 2);
    assert_eq!(server.metric(r#"requests_running{model="stuck"}"#), 1.0);
    assert!(server.metric("buffered_bytes") < 1e5);
}
