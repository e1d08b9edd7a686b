//! The load of `cargo xtask compare serving`. It answers one line of JSON with another.

#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};
use xtask_client::Input;
use xtask_client::grpc::{self, Grpc};
use xtask_client::http::{self, Http};

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    /// Requests back to back. Gives their times in milliseconds.
    Time { target: Target, seconds: f64 },
    /// Several streams at once. Gives, for each request, the second at which it ended and whether
    /// with its outputs.
    Traffic(Vec<Stream>),
}

#[derive(Deserialize)]
struct Target {
    is_grpc: bool,
    address: SocketAddr,
    model: String,
    inputs: Vec<Input>,
}

/// Requests that are sent at the seconds `due`, whether or not earlier ones are answered.
#[derive(Deserialize)]
struct Stream {
    target: Target,
    connections: usize,
    due: Vec<f64>,
}

/// A connection, with the request that it repeats.
enum Caller {
    Http(Http, Vec<u8>),
    Grpc(Grpc, Bytes),
}

impl Caller {
    fn new(target: &Target) -> Result<Self> {
        let (address, model, inputs) = (target.address, &target.model, &target.inputs);
        Ok(if target.is_grpc {
            let frame = grpc::frame(&grpc::inference(model, inputs, &[]));
            Self::Grpc(Grpc::connect(address)?, frame)
        } else {
            Self::Http(Http::connect(address)?, http::inference(model, inputs, &[]))
        })
    }

    /// False if it is refused.
    fn call(&mut self) -> Result<bool> {
        match self {
            Self::Http(http, request) => match http.exchange(request)? {
                answer if [200, 503].contains(&answer.status) => Ok(answer.status == 200),
                answer => bail!("{}", String::from_utf8_lossy(&answer.body)),
            },
            Self::Grpc(grpc, frame) => match grpc.call("ModelInfer", frame.clone())? {
                answer if [0, 14].contains(&answer.code) => Ok(answer.code == 0),
                answer => bail!("{}", answer.error),
            },
        }
    }
}

fn main() -> Result<()> {
    let mut out = io::stdout();
    writeln!(out, "{{}}")?;
    for line in io::stdin().lines() {
        let answer = match serde_json::from_str(&line?)? {
            Order::Time { target, seconds } => time(&target, seconds),
            Order::Traffic(streams) => traffic(&streams),
        };
        let answer = answer.unwrap_or_else(|error| json!({"error": format!("{error:#}")}));
        writeln!(out, "{answer}")?;
    }
    Ok(())
}

fn time(target: &Target, seconds: f64) -> Result<Value> {
    let mut caller = Caller::new(target)?;
    // A new connection's windows have yet to grow.
    for _ in 0..3 {
        caller.call()?;
    }
    let (mut times, start) = (Vec::new(), Instant::now());
    while start.elapsed().as_secs_f64() < seconds {
        let start = Instant::now();
        anyhow::ensure!(caller.call()?, "a lone request was refused");
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(json!({"ms": times}))
}

fn traffic(streams: &[Stream]) -> Result<Value> {
    let mut callers = Vec::new();
    for (index, stream) in streams.iter().enumerate() {
        for _ in 0..stream.connections {
            callers.push((index, Caller::new(&stream.target)?));
        }
    }
    let next = Vec::from_iter(streams.iter().map(|_| AtomicUsize::new(0)));
    let unanswered = |stream: &Stream| vec![(0.0, false); stream.due.len()];
    let answers = Mutex::new(Vec::from_iter(streams.iter().map(unanswered)));
    // By then all the threads have started.
    let start = Instant::now() + Duration::from_millis(50);
    let send = |index: usize, mut caller: Caller| loop {
        let request = next[index].fetch_add(1, Relaxed);
        let Some(&due) = streams[index].due.get(request) else {
            return anyhow::Ok(());
        };
        let due = start + Duration::from_secs_f64(due);
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let is_answered = caller.call()?;
        let answer = (start.elapsed().as_secs_f64(), is_answered);
        answers.lock().expect("no panic")[index][request] = answer;
    };
    thread::scope(|scope| {
        let spawn = |(index, caller)| scope.spawn(move || send(index, caller));
        let threads = Vec::from_iter(callers.into_iter().map(spawn));
        (threads.into_iter()).try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    Ok(json!({"answers": answers}))
}
