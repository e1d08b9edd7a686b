//! A timeline in the Trace Event Format, which Perfetto opens.

use std::io::{self, Write};
use std::ops::Range;
use std::time::Duration;

use coreloom_abi::{CpuId, CpuSet};
use serde_json::{Value, json};

/// The format groups tracks by process.
const CPUS: u32 = 1;
const REQUESTS: u32 = 2;

/// Writes one track for each CPU, with what it computed, and each model's requests.
/// Times count from the start of the run, and events may come in any order.
pub struct Trace<W: Write> {
    out: W,
    named: CpuSet,
    requests: u64,
}

impl<W: Write> Trace<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        let group = |pid, name| json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}});
        let groups = (group(CPUS, "CPUs"), group(REQUESTS, "Requests"));
        write!(out, "{{\"traceEvents\": [\n{},\n{}", groups.0, groups.1)?;
        Ok(Self {
            out,
            named: CpuSet::new(),
            requests: 0,
        })
    }

    /// `cpu` computed part of the step `label` of `model`.
    pub fn block(
        &mut self,
        cpu: CpuId,
        model: &str,
        label: &str,
        time: Range<Duration>,
    ) -> io::Result<()> {
        // Perfetto takes thread 0 for the kernel's idle task.
        let tid = u64::from(cpu.0) + 1;
        if !self.named.contains(cpu) {
            self.named.insert(cpu);
            let args = json!({"name": format!("CPU {cpu}")});
            self.event(
                json!({"ph": "M", "name": "thread_name", "pid": CPUS, "tid": tid, "args": args}),
            )?;
        }
        self.event(json!({
            "ph": "X", "name": format!("{model}: {label}"), "cat": model, "pid": CPUS, "tid": tid,
            "ts": microseconds(time.start), "dur": microseconds(time.end.saturating_sub(time.start)),
        }))
    }

    /// A request of `model` was due at the start of `time`, and ended at its end.
    pub fn request(&mut self, model: &str, time: Range<Duration>) -> io::Result<()> {
        self.requests += 1;
        for (phase, at) in [("b", time.start), ("e", time.end)] {
            self.event(json!({
                "ph": phase, "name": model, "cat": "request", "pid": REQUESTS,
                "id2": {"local": self.requests.to_string()}, "ts": microseconds(at),
            }))?;
        }
        Ok(())
    }

    /// Ends the file, and flushes it.
    pub fn finish(mut self) -> io::Result<W> {
        self.out.write_all(b"\n]}\n")?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn event(&mut self, event: Value) -> io::Result<()> {
        write!(self.out, ",\n{event}")
    }
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_and_each_cpu_is_named_once() {
        let (name, us) = ("a\"\\\n", Duration::from_micros);
        let mut trace = Trace::new(Vec::new()).unwrap();
        trace.block(CpuId(3), name, "Conv", us(5)..us(7)).unwrap();
        trace.block(CpuId(3), name, "Conv", us(7)..us(8)).unwrap();
        trace.request(name, us(1)..us(9)).unwrap();
        let json: Value = serde_json::from_slice(&trace.finish().unwrap()).unwrap();
        let events = json["traceEvents"].as_array().unwrap();
        let phases: String = events.iter().map(|e| e["ph"].as_str().unwrap()).collect();
        assert_eq!(phases, "MMMXXbe");
        assert_eq!(events[2]["args"]["name"], "CPU 3");
        assert_eq!(
            (&events[3]["ts"], &events[3]["dur"]),
            (&json!(5.0), &json!(2.0))
        );
        assert_eq!(events[6]["name"], name);
    }
}
