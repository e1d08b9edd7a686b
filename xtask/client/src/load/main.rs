//! The load of `cargo xtask compare serving`. It answers one line of JSON with another.

#![forbid(unsafe_code)]

mod caller;
mod http1;
mod http2;
mod traffic;

use std::io::{self, Write};
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use caller::{Caller, Scratch, Target};
use traffic::Stream;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    /// Requests back to back. Gives their times in milliseconds.
    Time { target: Target, seconds: f64 },
    /// Several streams at once. Gives, for each request, the second at which it ended and whether
    /// with its outputs.
    Traffic(Vec<Stream>),
    /// Each connection asks again as soon as it is answered or refused. Gives the answers a second.
    Insist {
        target: Target,
        connections: usize,
        seconds: f64,
    },
}

fn main() -> Result<()> {
    let mut out = io::stdout();
    writeln!(out, "{{}}")?;
    for line in io::stdin().lines() {
        let answer = match serde_json::from_str(&line?)? {
            Order::Time { target, seconds } => time(&target, seconds),
            Order::Traffic(streams) => traffic::run(&streams).map(|it| json!({"answers": it})),
            Order::Insist {
                target,
                connections,
                seconds,
            } => insist(&target, connections, seconds),
        };
        let answer = answer.unwrap_or_else(|error| json!({"error": format!("{error:#}")}));
        writeln!(out, "{answer}")?;
    }
    Ok(())
}

fn time(target: &Target, seconds: f64) -> Result<Value> {
    let (mut caller, mut scratch) = (Caller::new(target)?, Scratch::new());
    let mut call = || {
        let start = Instant::now();
        caller.send()?;
        let is_answered = caller.receive(&mut scratch)?;
        ensure!(is_answered == Some(true), "a lone request was refused");
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    // A new connection's windows have yet to grow.
    for _ in 0..3 {
        call()?;
    }
    let (mut times, start) = (Vec::new(), Instant::now());
    while start.elapsed().as_secs_f64() < seconds {
        times.push(call()?);
    }
    Ok(json!({"ms": times}))
}

fn insist(target: &Target, connections: usize, seconds: f64) -> Result<Value> {
    let connect = |_| Ok((Caller::new(target)?, Scratch::new()));
    let callers: Vec<_> = (0..connections).map(connect).collect::<Result<_>>()?;
    let start = Instant::now();
    let repeat = move |(mut caller, mut scratch): (Caller, Scratch)| {
        let mut ends = Vec::new();
        loop {
            caller.send()?;
            let is_answered = caller.receive(&mut scratch)? == Some(true);
            match start.elapsed().as_secs_f64() {
                end if end > seconds => return anyhow::Ok(ends),
                end => ends.extend(is_answered.then_some(end)),
            }
        }
    };
    let spawn = |caller| thread::spawn(move || repeat(caller));
    let threads = Vec::from_iter(callers.into_iter().map(spawn));
    let ends = threads.into_iter().map(|it| it.join().expect("no panic"));
    let ends = ends.collect::<Result<Vec<_>>>()?.concat();
    // The time after the last answer went to one that is not counted.
    let last = ends.iter().copied().reduce(f64::max).unwrap_or(seconds);
    Ok(json!({"per_second": ends.len() as f64 / last}))
}
