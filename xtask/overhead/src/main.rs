//! Measures one thing in a process of its own, and prints the figures as JSON.

mod loops;
mod requests;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["coreloom"] => loops::coreloom()?,
        ["rayon"] => loops::rayon()?,
        ["rayon-inside"] => loops::rayon_inside()?,
        ["openmp", library, blocks] => loops::openmp(library, blocks)?,
        ["requests"] => println!("{}", serde_json::to_string(&requests::measure()?)?),
        _ => bail!("this is started by `cargo xtask compare`"),
    }
    Ok(())
}

/// Each row's name and value.
type Figures = Vec<(String, f64)>;

/// The median time of `call` in microseconds, over bursts long enough to hide the clock.
fn microseconds(mut call: impl FnMut()) -> f64 {
    let mut burst = |calls: u32| {
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        start.elapsed()
    };
    let mut calls = 1;
    burst(2);
    while burst(calls) < Duration::from_millis(1) {
        calls *= 2;
    }
    let mut times: Vec<Duration> = (0..5).map(|_| burst(calls)).collect();
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e6 / f64::from(calls)
}
