//! Whole fetches, from mock servers on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use ring::digest;
use tempfile::TempDir;

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const NAME: &str = "hf://acme/tiny/onnx/model.onnx";
const BODY: &[u8] = b"hello\n";
/// What `git hash-object` gives for `BODY`.
const GIT_ID: &str = "ce013625030ba8dba906f756967f9e9ca394464a";

struct Server {
    url: String,
    /// The head of each request, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    fn start(respond: impl Fn(&str) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let seen = Arc::clone(&requests);
        thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let head = head.join("\n").to_lowercase();
                seen.lock().unwrap().push(head.clone());
                let _ = stream.write_all(&respond(&head));
            }
        });
        Self { url, requests }
    }

    fn count(&self, part: &str) -> usize {
        let requests = self.requests.lock().unwrap();
        requests.iter().filter(|head| head.contains(part)).count()
    }

    fn hub(&self, home: &TempDir) -> Hub {
        let settings = Settings::read(|name| match name {
            "HF_HOME" => Some(home.path().into()),
            "HF_ENDPOINT" => Some(format!("{}/", self.url).into()),
            "HF_TOKEN" => Some("secret".into()),
            _ => None,
        });
        Hub::new(settings.unwrap())
    }
}

fn answer(request: &str, status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n"
    );
    let body = if request.starts_with("get") {
        body
    } else {
        &[]
    };
    [head.as_bytes(), body].concat()
}

fn file(request: &str, etag: &str, body: &[u8]) -> Vec<u8> {
    let headers = format!("etag: \"{etag}\"\r\nx-repo-commit: {COMMIT}\r\n");
    answer(request, 200, &headers, body)
}

fn sha256(bytes: &[u8]) -> String {
    download::hex(digest::digest(&digest::SHA256, bytes))
}

fn fetch(hub: &Hub, name: &str) -> Result<Vec<u8>, String> {
    let cached = hub.file(&name.parse().unwrap());
    Ok(fs::read(cached.map_err(|cause| cause.to_string())?.path).unwrap())
}

fn in_repository(home: &TempDir, path: &str) -> PathBuf {
    home.path().join("hub/models--acme--tiny").join(path)
}

#[test]
fn a_file_is_downloaded_once_into_the_usual_layout() {
    let (server, home) = (
        Server::start(|r| file(r, GIT_ID, BODY)),
        TempDir::new().unwrap(),
    );
    let mut hub = server.hub(&home);
    hub.settings.offline = true;
    assert!(fetch(&hub, NAME).unwrap_err().contains("HF_HUB_OFFLINE"));
    hub.settings.offline = false;
    let pinned = format!("hf://acme/tiny@{COMMIT}/onnx/model.onnx");
    for name in [NAME, NAME, &pinned] {
        assert_eq!(fetch(&hub, name).unwrap(), BODY);
    }
    assert_eq!(server.count("/acme/tiny/resolve/main/onnx/model.onnx"), 2);
    assert_eq!(server.count("http/1.1"), 2);

    let link = in_repository(&home, &format!("snapshots/{COMMIT}/onnx/model.onnx"));
    let target = PathBuf::from(format!("../../../blobs/{GIT_ID}"));
    assert_eq!(fs::read_link(link).unwrap(), target);
    let reference = fs::read_to_string(in_repository(&home, "refs/main"));
    assert_eq!(reference.unwrap(), COMMIT);

    // Another revision with the same bytes needs no second download.
    assert_eq!(
        fetch(&hub, "hf://acme/tiny@v2/onnx/model.onnx").unwrap(),
        BODY
    );
    assert_eq!(server.count("get /"), 1);
    hub.settings.offline = true;
    assert_eq!(fetch(&hub, NAME).unwrap(), BODY);
}

#[test]
fn the_token_follows_redirects_only_within_the_hub() {
    let store = Server::start(|request| answer(request, 200, "etag: \"other\"\r\n", BODY));
    let to_store = format!(
        "location: {}/blob\r\nx-linked-etag: \"{}\"\r\nx-linked-size: 6\r\n\
         x-repo-commit: {COMMIT}\r\n",
        store.url,
        sha256(BODY)
    );
    let server = Server::start(move |request| match request.contains(" /renamed") {
        false => answer(request, 307, "location: /renamed\r\n", b""),
        true => answer(request, 302, &to_store, b"moved"),
    });
    let home = TempDir::new().unwrap();
    assert_eq!(fetch(&server.hub(&home), NAME).unwrap(), BODY);
    assert_eq!(server.count("authorization: bearer secret"), 4);
    assert_eq!((store.count("get /blob"), store.count("secret")), (1, 0));
}

#[test]
fn an_interrupted_download_looks_incomplete_and_is_resumed() {
    let healthy = Arc::new(AtomicBool::new(false));
    let is_healthy = Arc::clone(&healthy);
    let server = Server::start(move |request| {
        let whole = file(request, GIT_ID, BODY);
        if request.starts_with("head") {
            whole
        } else if is_healthy.load(Ordering::SeqCst) && request.contains("range: bytes=4-") {
            answer(request, 206, "", &BODY[4..])
        } else {
            whole[..whole.len() - 2].to_vec()
        }
    });
    let home = TempDir::new().unwrap();
    let error = fetch(&server.hub(&home), NAME).unwrap_err();
    assert!(error.contains("broke off"), "{error}");
    for path in [&format!("blobs/{GIT_ID}"), "snapshots", "refs"] {
        assert!(!in_repository(&home, path).exists(), "{path}");
    }
    healthy.store(true, Ordering::SeqCst);
    assert_eq!(fetch(&server.hub(&home), NAME).unwrap(), BODY);
}

#[test]
fn a_damaged_download_is_discarded() {
    for etag in [GIT_ID.to_owned(), sha256(BODY)] {
        let server = Server::start(move |request| file(request, &etag, b"hallo\n"));
        let home = TempDir::new().unwrap();
        let error = fetch(&server.hub(&home), NAME).unwrap_err();
        assert!(error.contains("checksum"), "{error}");
        assert_eq!(in_repository(&home, "blobs").read_dir().unwrap().count(), 0);
    }
    let server = Server::start(|request| match request.starts_with("head") {
        true => file(request, "opaque", BODY),
        false => file(request, "opaque", b"hi"),
    });
    let error = fetch(&server.hub(&TempDir::new().unwrap()), NAME).unwrap_err();
    assert!(error.contains("2 bytes, not 6"), "{error}");
}

#[test]
fn fetches_at_the_same_time_share_one_download() {
    let (server, home) = (
        Server::start(|r| file(r, GIT_ID, BODY)),
        TempDir::new().unwrap(),
    );
    // Each opens the lock file for itself, so threads exclude each other as processes do.
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(fetch(&server.hub(&home), NAME).unwrap(), BODY));
        }
    });
    assert_eq!(server.count("get /"), 1);
}

#[test]
fn a_silent_server_is_given_up_on() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = Server {
        url: format!("http://{}", silent.local_addr().unwrap()),
        requests: Arc::default(),
    };
    let home = TempDir::new().unwrap();
    let mut hub = server.hub(&home);
    hub.settings.patience = std::time::Duration::from_millis(50);
    assert!(fetch(&hub, NAME).unwrap_err().contains("timeout"));
}

#[test]
fn refusals_name_their_cause() {
    let escaping = format!("etag: \"../../x\"\r\nx-repo-commit: {COMMIT}\r\n");
    for (status, headers, expected) in [
        (404, "x-error-code: EntryNotFound\r\n", "no such file"),
        (
            404,
            "x-error-code: RevisionNotFound\r\n",
            "no such revision",
        ),
        (403, "x-error-code: GatedRepo\r\n", "gated"),
        (401, "", "HF_TOKEN may not read it"),
        (503, "", "try again later"),
        (302, "location: /again\r\n", "redirects without end"),
        (200, "", "check HF_ENDPOINT"),
        (200, &escaping, "valid ETag"),
    ] {
        let headers = headers.to_owned();
        let server = Server::start(move |request| answer(request, status, &headers, b""));
        let error = fetch(&server.hub(&TempDir::new().unwrap()), NAME).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

fn model_with_external_data(location: &str) -> Vec<u8> {
    use coreloom_graph::proto::{GraphProto, ModelProto, StringStringEntryProto, TensorProto};
    let weight = TensorProto {
        data_location: Some(1),
        external_data: vec![StringStringEntryProto {
            key: Some("location".into()),
            value: Some(location.into()),
        }],
        ..Default::default()
    };
    let graph = GraphProto {
        initializer: vec![weight],
        ..Default::default()
    };
    prost::Message::encode_to_vec(&ModelProto {
        ir_version: Some(8),
        graph: Some(graph),
        ..Default::default()
    })
}

#[test]
fn external_data_comes_from_the_models_commit_and_folder() {
    for (location, is_inside) in [("./w/data.bin", true), ("../../data.bin", false)] {
        let model = model_with_external_data(location);
        let server = Server::start(move |request| match request.contains("data.bin") {
            true => file(request, GIT_ID, BODY),
            false => file(request, &sha256(&model), &model),
        });
        let home = TempDir::new().unwrap();
        let model = server.hub(&home).model(&NAME.parse().unwrap());
        let data = model.map(|model| fs::read(model.path.with_file_name("w/data.bin")).unwrap());
        assert_eq!(data.ok().as_deref(), is_inside.then_some(BODY));
        let asked = server.count(&format!("get /acme/tiny/resolve/{COMMIT}/onnx/w/data.bin"));
        assert_eq!(asked, usize::from(is_inside));
    }
}
