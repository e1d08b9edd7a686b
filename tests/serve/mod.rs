//! `coreloom serve`, as a process on loopback.

mod errors;
mod life;
mod limits;
mod protocol;
mod queues;

use std::io::{BufRead, BufReader, Lines};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use xtask_client::Input;
use xtask_client::grpc::{self, Grpc};
use xtask_client::http::{self, Http};

use crate::models::{adder, rectifier};
use crate::support::{Folder, assert_mentions};

const RELU: &str = r#"models: {"relu": (path: "relu.onnx")}"#;

/// gRPC's status codes.
const INVALID_ARGUMENT: u8 = 3;
const NOT_FOUND: u8 = 5;
const PERMISSION_DENIED: u8 = 7;
const RESOURCE_EXHAUSTED: u8 = 8;
const UNIMPLEMENTED: u8 = 12;
const UNAVAILABLE: u8 = 14;

struct Server {
    folder: Folder,
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
    http: SocketAddr,
    grpc: SocketAddr,
}

impl Server {
    /// Returns when it is ready. `fields` are those of the config's `Host`.
    fn start(fields: &str, options: &[&str]) -> Self {
        let mut server = Self::launch(Folder::new(), fields, options);
        server.expect("ready");
        server
    }

    /// Returns when it listens.
    fn launch(folder: Folder, fields: &str, options: &[&str]) -> Self {
        folder.write("relu.onnx", rectifier());
        folder.write("add.onnx", adder());
        folder.write("host.ron", format!("Host({fields})"));
        let mut command = folder.command(&["serve", "host.ron", "--http", "0", "--grpc", "0"]);
        let log = std::fs::File::create(folder.path("log")).unwrap();
        command.args(options).stdout(Stdio::piped()).stderr(log);
        let mut process = command.spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let [http, grpc] = ["http ", "grpc "].map(|start| {
            let line = lines.next().unwrap().unwrap();
            line.strip_prefix(start).unwrap().parse().unwrap()
        });
        Self {
            folder,
            process,
            lines,
            http,
            grpc,
        }
    }

    #[track_caller]
    fn expect(&mut self, line: &str) {
        let printed = self.lines.next().map(Result::unwrap);
        assert_eq!(printed.as_deref(), Some(line), "{}", self.log());
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path("log")).unwrap()
    }

    fn signal(&self, signal: libc::c_int) {
        // SAFETY: it takes no pointer, and the process has not been waited for.
        let status = unsafe { libc::kill(self.process.id() as libc::pid_t, signal) };
        assert_eq!(status, 0);
    }

    fn connect(&self) -> Http {
        Http::connect(self.http).unwrap()
    }

    /// Leaves the answer to be received.
    fn send(&self, request: &[u8]) -> Http {
        let mut connection = self.connect();
        connection.send(request).unwrap();
        connection
    }

    fn exchange(&self, request: &[u8]) -> http::Answer {
        self.send(request).receive().unwrap()
    }

    fn get(&self, path: &str) -> http::Answer {
        self.exchange(&http::request("GET", path, "", b""))
    }

    fn post(&self, path: &str, body: impl AsRef<[u8]>) -> http::Answer {
        self.exchange(&http::request("POST", path, "", body.as_ref()))
    }

    fn call(&self, method: &str, message: &[u8]) -> grpc::Answer {
        let client = Grpc::connect(self.grpc).unwrap();
        client.call(method, grpc::frame(message)).unwrap()
    }

    /// Takes its name and labels, without `coreloom_`.
    fn metric(&self, sample: &str) -> f64 {
        let page = String::from_utf8(self.get("/metrics").body).unwrap();
        let start = format!("coreloom_{sample} ");
        let value = page.lines().find_map(|line| line.strip_prefix(&start));
        let value = value.unwrap_or_else(|| panic!("no {start}in\n{page}"));
        value.parse().unwrap()
    }

    #[track_caller]
    fn wait_for(&self, sample: &str, value: u32) {
        eventually(|| self.metric(sample) == f64::from(value));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[track_caller]
fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed().as_secs() < 60, "it never came to that");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn floats(name: &str, values: &[f32]) -> Input {
    Input {
        name: name.into(),
        datatype: "FP32".into(),
        shape: vec![values.len() as i64 / 3, 3],
        bytes: values.iter().flat_map(|it| it.to_le_bytes()).collect(),
    }
}

/// An input of the rectifier.
fn row() -> [Input; 1] {
    [floats("x", &[-1.0, 0.5, 2.0])]
}

#[track_caller]
fn json(answer: http::Answer) -> Value {
    let (json, _) = answer.parts().unwrap();
    assert_eq!(answer.status, 200, "{json}");
    json
}

#[track_caller]
fn assert_rectified(answer: http::Answer) {
    let (json, binary) = answer.parts().unwrap();
    assert_eq!(binary, floats("y", &[0.0, 0.5, 2.0]).bytes, "{json}");
}

#[track_caller]
fn assert_error(answer: http::Answer, status: u16, parts: &[&str]) {
    let (json, _) = answer.parts().unwrap();
    assert_eq!(answer.status, status, "{json}");
    assert_mentions(json["error"].as_str().unwrap(), parts);
}

#[track_caller]
fn assert_status(answer: grpc::Answer, code: u8, parts: &[&str]) {
    assert_eq!(answer.code, code, "{}", answer.error);
    assert_mentions(&answer.error, parts);
}
