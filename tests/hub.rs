//! `hf://` names through the command, against a mock of the hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::models;
use crate::support::{Finished, Folder, assert_mentions, finish};

const NAME: &str = "hf://acme/adder/onnx/model.onnx";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves the adder under `NAME`, and nothing else.
#[derive(Default)]
struct Hub {
    /// The head of each request, in lower case.
    requests: Mutex<Vec<String>>,
    breaks_off: AtomicBool,
}

impl Hub {
    fn start() -> (Arc<Self>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Arc::new(Self::default());
        let server = Arc::clone(&hub);
        std::thread::spawn(move || {
            listener
                .incoming()
                .for_each(|it| server.answer(it.unwrap()))
        });
        (hub, endpoint)
    }

    fn answer(&self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let head = head.join("\n").to_lowercase();
        self.requests.lock().unwrap().push(head.clone());
        let (status, mut body) = match head.contains(" /acme/adder/resolve/main/onnx/model.onnx ") {
            true => ("200 OK", models::adder()),
            false => ("404 Not Found", Vec::new()),
        };
        let answer = format!(
            "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\
             etag: \"adder\"\r\nx-repo-commit: {COMMIT}\r\n\r\n",
            body.len()
        );
        if head.starts_with("head") {
            body.clear();
        } else if self.breaks_off.load(SeqCst) {
            body.truncate(body.len() / 2);
        }
        let _ = stream.write_all(&[answer.as_bytes(), &body].concat());
    }
}

fn run_online(folder: &Folder, endpoint: &str, name: &str) -> Finished {
    let mut command = folder.command(&["run", name]);
    command
        .env_remove("HF_HUB_OFFLINE")
        .env("NO_PROXY", "127.0.0.1");
    finish(
        command
            .env("HF_ENDPOINT", endpoint)
            .env("HF_TOKEN", "made-up"),
    )
}

#[test]
fn a_model_is_downloaded_once_and_then_runs_offline() {
    let (folder, (hub, endpoint)) = (Folder::new(), Hub::start());
    let offline = folder.coreloom(&["run", NAME]).failure();
    assert_mentions(&offline, &[NAME, "HF_HUB_OFFLINE"]);

    let printed = run_online(&folder, &endpoint, NAME).text();
    assert_eq!(run_online(&folder, &endpoint, NAME).text(), printed);
    assert_eq!(folder.coreloom(&["run", NAME]).text(), printed);
    let requests = hub.requests.lock().unwrap();
    assert_eq!(requests.len(), 2, "{requests:?}");
    assert_mentions(&requests[1], &["get ", "authorization: bearer made-up"]);
    let cached = format!("hf/hub/models--acme--adder/snapshots/{COMMIT}/onnx/model.onnx");
    assert_eq!(
        std::fs::read(folder.path(&cached)).unwrap(),
        models::adder()
    );
}

#[test]
fn an_interrupted_download_is_no_model() {
    let (folder, (hub, endpoint)) = (Folder::new(), Hub::start());
    hub.breaks_off.store(true, SeqCst);
    assert_mentions(
        &run_online(&folder, &endpoint, NAME).failure(),
        &["broke off"],
    );
    assert_mentions(
        &folder.coreloom(&["run", NAME]).failure(),
        &["not in the cache"],
    );
    hub.breaks_off.store(false, SeqCst);
    assert_mentions(&run_online(&folder, &endpoint, NAME).text(), &["sum"]);
}

#[test]
fn a_wrong_name_is_named() {
    let (folder, (_hub, endpoint)) = (Folder::new(), Hub::start());
    let absent = "hf://acme/adder/absent.onnx";
    assert_mentions(
        &run_online(&folder, &endpoint, absent).failure(),
        &[absent, "404"],
    );
    let short = run_online(&folder, &endpoint, "hf://acme/adder").failure();
    assert_mentions(&short, &["hf://OWNER/REPO/FILE"]);
}
