//! Full queues, priorities, timeouts, and clients that go away.

use super::*;

const QUEUED: &str = r#"requests_queued{model="stuck"}"#;
const RUNNING: &str = r#"requests_running{model="stuck"}"#;
const CANCELLED: &str = r#"requests_total{model="stuck",outcome="cancelled"}"#;

/// Beside `relu`, a model `stuck` with these `fields`, which answers nothing after its warm-up.
pub fn hanging(fields: &str) -> String {
    format!(
        r#"devices: {{"tar": (driver: Simulated(fault: Hang(after: 1)))}},
           models: {{
               "relu": (path: "relu.onnx"),
               "stuck": (path: "relu.onnx", run_on: Only("tar"), {fields}),
           }}"#
    )
}

fn request(parameters: &[(&str, u64)]) -> Vec<u8> {
    http::inference("stuck", &row(), parameters)
}

#[test]
fn a_full_queue_refuses_the_least_urgent() {
    let server = Server::start(&hanging("priority: High, queue: (max: 1)"), &[]);
    // It can only hang if the warm-up has had the one run that ends.
    let _running = server.send(&request(&[]));
    server.wait_for(RUNNING, 1);
    let mut low = server.send(&request(&[("priority", 3)]));
    server.wait_for(QUEUED, 1);

    let answer = server.exchange(&request(&[("priority", 9)]));
    assert_error(answer, 503, &["stuck", "is refused"]);
    let _medium = server.send(&request(&[("priority", 2)]));
    assert_error(low.receive().unwrap(), 503, &["dropped for another"]);
    let message = grpc::inference("stuck", &row(), &[("priority", 2)]);
    assert_status(
        server.call("ModelInfer", &message),
        UNAVAILABLE,
        &["is refused"],
    );
}

#[test]
fn a_client_that_retries_at_once_is_refused_at_most_every_10_ms() {
    let server = Server::start(&hanging("queue: (max: 1)"), &[]);
    let _running = server.send(&request(&[]));
    server.wait_for(RUNNING, 1);
    let _queued = server.send(&request(&[]));
    server.wait_for(QUEUED, 1);

    let (mut http, grpc) = (server.connect(), Grpc::connect(server.grpc).unwrap());
    let frame = grpc::frame(&grpc::inference("stuck", &row(), &[]));
    let start = Instant::now();
    for _ in 0..15 {
        assert_error(http.exchange(&request(&[])).unwrap(), 503, &["is refused"]);
        let answer = grpc.call("ModelInfer", frame.clone()).unwrap();
        assert_status(answer, UNAVAILABLE, &["is refused"]);
    }
    assert!(start.elapsed() >= 29 * Duration::from_millis(10));
    assert_eq!(server.metric(r#"errors_total{cause="overloaded"}"#), 30.0);
}

#[test]
fn a_queue_that_makes_callers_wait_blocks_no_thread() {
    let server = Server::start(&hanging("queue: (max: 1, when_full: Wait)"), &[]);
    let waiting = [(); 20].map(|()| server.send(&request(&[])));
    server.wait_for(QUEUED, 19);
    drop(waiting);
    server.wait_for(CANCELLED, 20);
}

#[test]
fn a_timeout_ends_a_request_that_runs_or_waits() {
    let server = Server::start(&hanging(""), &[]);
    let timeout = [("timeout", 20_000)];
    assert_error(
        server.exchange(&request(&timeout)),
        503,
        &["timeout of 20ms"],
    );
    let answer = server.call("ModelInfer", &grpc::inference("stuck", &row(), &timeout));
    assert_status(answer, UNAVAILABLE, &["timeout of 20ms"]);
    assert_eq!(
        [CANCELLED, QUEUED, RUNNING].map(|it| server.metric(it)),
        [2.0, 0.0, 0.0]
    );
    for time in [0, u64::MAX] {
        assert_rectified(server.exchange(&http::inference("relu", &row(), &[("timeout", time)])));
    }
}

#[test]
fn a_client_that_goes_away_cancels_its_request() {
    let server = Server::start(&hanging(""), &[]);
    let running = server.send(&request(&[]));
    server.wait_for(RUNNING, 1);

    let client = Grpc::connect(server.grpc).unwrap();
    let call_until_queued = || {
        let frame = grpc::frame(&grpc::inference("stuck", &row(), &[]));
        let answer = client.call_or_cancel("ModelInfer", frame, || server.metric(QUEUED) == 1.0);
        assert!(answer.unwrap().is_none());
    };
    call_until_queued();
    client.call("ServerLive", grpc::frame(b"")).unwrap();
    server.wait_for(CANCELLED, 1);
    call_until_queued();
    drop(client);
    server.wait_for(CANCELLED, 2);
    drop(running);
    server.wait_for(CANCELLED, 3);
    server.wait_for("buffered_bytes", 0);
}
