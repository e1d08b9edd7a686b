//! Requests that are sent when they are due, whether or not earlier ones are answered.
//!
//! Each stream has a thread that sends and one that receives, which costs less CPU time than a
//! thread for each connection.

use std::os::fd::AsRawFd;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use serde::Deserialize;

use crate::caller::{Caller, Scratch, Target};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
pub struct Stream {
    target: Target,
    connections: usize,
    /// In seconds.
    due: Vec<f64>,
}

/// For each request, the second at which it ended and whether with its outputs.
type Ends = Vec<(f64, bool)>;
/// With the number of its latest request.
type Connection = Mutex<(Caller, usize)>;

pub fn run(streams: &[Stream]) -> Result<Vec<Ends>> {
    let all: Vec<_> = streams.iter().map(connect).collect::<Result<_>>()?;
    // By then the threads have started.
    let start = Instant::now() + Duration::from_millis(50);
    thread::scope(|scope| {
        let threads = streams.iter().zip(&all).map(|(stream, connections)| {
            let (free, freed) = mpsc::channel();
            let sender = scope.spawn(move || send(stream, connections, freed, start));
            let receiver = scope.spawn(move || receive(stream, connections, free, start));
            (sender, receiver)
        });
        let ends = Vec::from_iter(threads)
            .into_iter()
            .map(|(sender, receiver)| {
                let (sent, ends) = (sender.join(), receiver.join());
                let ends = ends.expect("no panic")?;
                sent.expect("no panic").map(|()| ends)
            });
        ends.collect()
    })
}

fn connect(stream: &Stream) -> Result<Vec<Connection>> {
    let connect = |_| {
        let caller = Caller::new(&stream.target)?;
        caller.socket.set_nonblocking(true)?;
        Ok(Mutex::new((caller, 0)))
    };
    (0..stream.connections).map(connect).collect()
}

fn send(
    stream: &Stream,
    connections: &[Connection],
    freed: mpsc::Receiver<usize>,
    start: Instant,
) -> Result<()> {
    let mut free = (0..connections.len()).chain(freed);
    for (request, &due) in stream.due.iter().enumerate() {
        let due = start + Duration::from_secs_f64(due);
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let index = free.next().context("nobody receives")?;
        let (caller, latest) = &mut *connections[index].lock().expect("no panic");
        *latest = request;
        caller.send()?;
    }
    Ok(())
}

fn receive(
    stream: &Stream,
    connections: &[Connection],
    free: mpsc::Sender<usize>,
    start: Instant,
) -> Result<Ends> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(connections.len()));
    for (index, connection) in connections.iter().enumerate() {
        let socket = connection.lock().expect("no panic").0.socket.as_raw_fd();
        (poll.registry()).register(&mut SourceFd(&socket), Token(index), Interest::READABLE)?;
    }
    let (mut ends, mut scratch) = (vec![(0.0, false); stream.due.len()], Scratch::new());
    let mut left = ends.len();
    while left > 0 {
        poll.poll(&mut events, Some(PATIENCE))?;
        ensure!(!events.is_empty(), "{left} requests got no response");
        for Token(index) in events.iter().map(|event| event.token()) {
            let (caller, request) = &mut *connections[index].lock().expect("no panic");
            if let Some(is_answered) = caller.receive(&mut scratch)? {
                ends[*request] = (start.elapsed().as_secs_f64(), is_answered);
                left -= 1;
                _ = free.send(index);
            }
        }
    }
    Ok(ends)
}
