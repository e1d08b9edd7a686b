//! A process that answers one line of JSON with another, and what Linux tells about it.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub struct Child {
    name: String,
    process: std::process::Child,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Child {
    /// Starts `command` with the mask `cpus`, and waits for its greeting.
    pub fn start(name: &str, mut command: Command, cpus: &[usize]) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let spawn = || (command.spawn()).with_context(|| format!("cannot start {name}"));
        let mut process = with_mask(cpus, spawn)?;
        let mut child = Self {
            name: name.into(),
            requests: process.stdin.take().expect("it is piped"),
            answers: BufReader::new(process.stdout.take().expect("it is piped")),
            process,
        };
        child.receive()?;
        Ok(child)
    }

    pub fn ask(&mut self, request: &Value) -> Result<Value> {
        let sent = self.requests.write_all(format!("{request}\n").as_bytes());
        sent.with_context(|| format!("{} has ended", self.name))?;
        self.receive()
    }

    /// One field of the answer to `request`.
    pub fn ask_for<T: DeserializeOwned>(&mut self, field: &str, request: &Value) -> Result<T> {
        Ok(serde_json::from_value(self.ask(request)?[field].take())?)
    }

    fn receive(&mut self) -> Result<Value> {
        let mut line = String::new();
        if self.answers.read_line(&mut line)? == 0 {
            bail!("{} ended with {}", self.name, self.process.wait()?);
        }
        let answer: Value = serde_json::from_str(&line)?;
        match answer["error"].as_str() {
            Some(error) => bail!("{}: {error}", self.name),
            None => Ok(answer),
        }
    }

    /// Waits until no thread is running, so that none spins into another engine's time.
    pub fn wait_until_asleep(&self) -> Result<()> {
        let start = Instant::now();
        let mut quiet_looks = 0;
        while quiet_looks < 2 {
            ensure!(
                start.elapsed().as_secs() < 30,
                "{} keeps running",
                self.name
            );
            thread::sleep(Duration::from_millis(2));
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.process.id()))?.flatten();
            let is_running = threads.any(|thread| {
                let status = fs::read_to_string(thread.path().join("status"));
                status.is_ok_and(|status| status.contains("State:\tR"))
            });
            quiet_looks = if is_running { 0 } else { quiet_looks + 1 };
        }
        Ok(())
    }

    pub fn resident_mib(&self) -> Result<f64> {
        resident_mib(self.process.id())
    }

    /// The most that was resident since the start, or since [`reset_peak`](Self::reset_peak).
    pub fn peak_mib(&self) -> Result<f64> {
        memory(self.process.id(), "VmHWM:")
    }

    pub fn reset_peak(&self) -> Result<()> {
        let path = format!("/proc/{}/clear_refs", self.process.id());
        fs::write(&path, "5").with_context(|| format!("cannot write {path}"))
    }
}

pub fn resident_mib(process: u32) -> Result<f64> {
    memory(process, "VmRSS:")
}

fn memory(process: u32, key: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(key));
    let value = value.with_context(|| format!("the kernel tells no {key}"))?;
    Ok(value.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Calls `start` on a thread that has the mask `cpus`, which the processes that it starts inherit.
pub fn with_mask<T: Send>(cpus: &[usize], start: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let confined = || {
        affinity::set_thread_affinity(cpus).map_err(|error| anyhow!("{error}"))?;
        start()
    };
    thread::scope(|scope| scope.spawn(confined).join().expect("no panic"))
}

pub fn allowed_cpus() -> Result<Vec<usize>> {
    affinity::get_thread_affinity().map_err(|error| anyhow!("{error}"))
}
