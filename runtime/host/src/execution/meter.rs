//! Timing a model's steps and blocks, for as long as somebody asks for that.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use coreloom_abi::{CpuId, Loop};

use crate::report::StepReport;
use crate::threads::lock;

/// About 60 MB of them.
const MAX_BLOCKS: usize = 1 << 20;

/// How much a recording holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// The time by kind of step.
    Profile,
    /// That, and every block.
    Timeline,
}

/// What a model did while it was recorded.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Recording {
    /// The time by kind of step, longest first.
    pub profile: Vec<StepReport>,
    pub blocks: Vec<Block>,
    /// The blocks after the first 1,048,576, which were not kept.
    pub blocks_lost: u64,
}

/// A CPU's time on part of a step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Block {
    pub cpu: CpuId,
    pub label: Arc<str>,
    pub time: Range<Instant>,
}

/// What one model's flights measure, across its deployments.
#[derive(Default)]
pub struct Meter {
    is_recording: AtomicBool,
    tape: Mutex<Option<Arc<Tape>>>,
    engine_nanos: AtomicU64,
}

struct Tape {
    detail: Detail,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    requests: u64,
    totals: BTreeMap<Arc<str>, Total>,
    recording: Recording,
}

#[derive(Default)]
struct Total {
    steps: u64,
    time: Duration,
    flops: f64,
    bytes: f64,
}

/// Times the steps of one stage. Dropping it ends the last, and writes them all to the tape.
pub struct Stopwatch {
    tape: Arc<Tape>,
    steps: Vec<(Arc<str>, Loop, Instant)>,
    blocks: Mutex<Vec<Block>>,
}

impl Meter {
    pub fn record(&self, detail: Detail) {
        let log = Mutex::default();
        *lock(&self.tape) = Some(Arc::new(Tape { detail, log }));
        self.is_recording.store(true, Relaxed);
    }

    pub fn take_recording(&self) -> Recording {
        self.is_recording.store(false, Relaxed);
        let Some(tape) = lock(&self.tape).take() else {
            return Recording::default();
        };
        let mut log = std::mem::take(&mut *lock(&tape.log));
        let report = |(label, total): (&Arc<str>, &Total)| {
            let (flops, bytes) = (total.flops, total.bytes);
            StepReport::new(label, log.requests, total.steps, total.time, flops, bytes)
        };
        log.recording.profile = log.totals.iter().map(report).collect();
        log.recording.profile.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        log.recording
    }

    /// Counts an answer towards the profile's mean request.
    pub fn count_request(&self) {
        if let Some(tape) = self.tape() {
            lock(&tape.log).requests += 1;
        }
    }

    /// The CPU time of the threads from which engines were entered.
    pub fn engine_time(&self) -> Duration {
        Duration::from_nanos(self.engine_nanos.load(Relaxed))
    }

    pub(super) fn add_engine_time(&self, time: Duration) {
        self.engine_nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    pub(super) fn stopwatch(&self) -> Option<Stopwatch> {
        Some(Stopwatch {
            tape: self.tape()?,
            steps: Vec::new(),
            blocks: Mutex::default(),
        })
    }

    fn tape(&self) -> Option<Arc<Tape>> {
        let is_recording = self.is_recording.load(Relaxed);
        is_recording.then(|| lock(&self.tape).clone())?
    }
}

impl Stopwatch {
    /// Ends the step before, and starts the next.
    pub fn start_step(&mut self, label: &str, work: Loop, now: Instant) {
        self.steps.push((label.into(), work, now));
    }

    pub fn times_blocks(&self) -> bool {
        self.tape.detail == Detail::Timeline
    }

    /// Notes a block of the current step.
    pub fn block(&self, cpu: Option<CpuId>, time: Range<Instant>) {
        if let Some((label, ..)) = self.steps.last().filter(|_| self.times_blocks()) {
            let (cpu, label) = (cpu.unwrap_or(CpuId(0)), label.clone());
            lock(&self.blocks).push(Block { cpu, label, time });
        }
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        let mut end = Instant::now();
        let log = &mut *lock(&self.tape.log);
        for (label, work, start) in self.steps.drain(..).rev() {
            let total = log.totals.entry(label).or_default();
            total.steps += 1;
            total.time += std::mem::replace(&mut end, start) - start;
            total.flops += work.flops as f64;
            total.bytes += work.bytes as f64;
        }
        let (mut blocks, recording) = (lock(&self.blocks), &mut log.recording);
        let room = MAX_BLOCKS - recording.blocks.len();
        recording.blocks_lost += blocks.len().saturating_sub(room) as u64;
        recording.blocks.extend(blocks.drain(..).take(room));
    }
}
