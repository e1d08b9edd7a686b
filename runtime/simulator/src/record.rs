//! What the simulation saw: each CPU's busy time, each model's CPUs and steps, and the timeline.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;
use std::time::Duration;

use coreloom_abi::{CpuId, CpuSet, Loop, Machine};
use coreloom_host::report::{StepReport, Trace};
use coreloom_pool::policy::Nanos;

/// Perfetto loads a few hundred megabytes of JSON, and a span takes a hundred bytes.
const MAX_SPANS: usize = 2_000_000;

/// A worker's time on one step.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub worker: usize,
    pub model: usize,
    /// As [`Record::label`] numbers it.
    pub label: usize,
    pub start: Nanos,
    pub time: Nanos,
}

pub(crate) struct Record {
    cpus: Vec<CpuId>,
    busy: Vec<Nanos>,
    /// By model, whether each worker has computed for it.
    seen: Vec<Vec<bool>>,
    numbers: BTreeMap<(usize, String), usize>,
    totals: Vec<Total>,
    timeline: Option<Timeline>,
}

/// All the steps of one model that have one label.
#[derive(Default)]
struct Total {
    label: String,
    model: usize,
    steps: u64,
    time: Nanos,
    flops: f64,
    bytes: f64,
}

#[derive(Default)]
struct Timeline {
    blocks: Vec<Block>,
    requests: Vec<(usize, Range<Nanos>)>,
    /// For each worker, the index of its latest block.
    latest: BTreeMap<usize, usize>,
    full_at: Option<Nanos>,
}

impl Timeline {
    fn has_room(&mut self, now: Nanos) -> bool {
        if self.blocks.len() + self.requests.len() >= MAX_SPANS {
            self.full_at.get_or_insert(now);
        }
        self.full_at.is_none()
    }
}

impl Record {
    pub fn new(machine: &Machine, models: usize, with_timeline: bool) -> Self {
        Self {
            cpus: machine.cpus.iter().map(|cpu| cpu.id).collect(),
            busy: vec![0; machine.cpus.len()],
            seen: vec![vec![false; machine.cpus.len()]; models],
            numbers: BTreeMap::new(),
            totals: Vec::new(),
            timeline: with_timeline.then(Timeline::default),
        }
    }

    /// The number that stands for the steps of `model` with this label.
    pub fn label(&mut self, model: usize, label: &str) -> usize {
        let number = self.numbers.entry((model, label.to_owned()));
        *number.or_insert_with(|| {
            let label = label.to_owned();
            self.totals.push(Total {
                label,
                model,
                ..Total::default()
            });
            self.totals.len() - 1
        })
    }

    pub fn block(&mut self, block: Block) {
        self.busy[block.worker] += block.time;
        self.seen[block.model][block.worker] = true;
        if let Some(timeline) = &mut self.timeline
            && timeline.has_room(block.start)
        {
            // Blocks that follow each other in one step are one span.
            match timeline
                .latest
                .get(&block.worker)
                .map(|&at| &mut timeline.blocks[at])
            {
                Some(last)
                    if (last.label, last.start + last.time) == (block.label, block.start) =>
                {
                    last.time += block.time;
                }
                _ => {
                    timeline.latest.insert(block.worker, timeline.blocks.len());
                    timeline.blocks.push(block);
                }
            }
        }
    }

    pub fn step(&mut self, label: usize, work: &Loop, time: Nanos) {
        let total = &mut self.totals[label];
        (total.steps, total.time) = (total.steps + 1, total.time + time);
        total.flops += work.flops as f64;
        total.bytes += work.bytes as f64;
    }

    pub fn request(&mut self, model: usize, time: Range<Nanos>) {
        if let Some(timeline) = &mut self.timeline
            && timeline.has_room(time.end)
        {
            timeline.requests.push((model, time));
        }
    }

    /// The time that each CPU has computed for, blocks that have only begun included.
    pub fn busy(&self) -> BTreeMap<CpuId, Nanos> {
        self.cpus
            .iter()
            .copied()
            .zip(self.busy.iter().copied())
            .collect()
    }

    pub fn cpus_seen(&self, model: usize) -> CpuSet {
        let cpus = self.cpus.iter().zip(&self.seen[model]);
        cpus.filter(|(_, seen)| **seen)
            .map(|(&cpu, _)| cpu)
            .collect()
    }

    /// The mean of `requests` requests of `model` by label.
    pub fn profile(&self, model: usize, requests: u64) -> Vec<StepReport> {
        let report = |total: &Total| {
            let time = Duration::from_nanos(total.time);
            StepReport::new(
                &total.label,
                requests,
                total.steps,
                time,
                total.flops,
                total.bytes,
            )
        };
        let own = self
            .totals
            .iter()
            .filter(|total| total.model == model && total.steps > 0);
        own.map(report).collect()
    }

    /// When the timeline became full, if it did.
    pub fn timeline_full_at(&self) -> Option<Nanos> {
        self.timeline.as_ref()?.full_at
    }

    pub fn write_timeline(&self, names: &[&str], out: &mut dyn Write) -> io::Result<()> {
        let span = |start, end| Duration::from_nanos(start)..Duration::from_nanos(end);
        let mut trace = Trace::new(out)?;
        for block in self.timeline.iter().flat_map(|timeline| &timeline.blocks) {
            let (model, label) = (names[block.model], &self.totals[block.label].label);
            let time = span(block.start, block.start + block.time);
            trace.block(self.cpus[block.worker], model, label, time)?;
        }
        for (model, time) in self.timeline.iter().flat_map(|timeline| &timeline.requests) {
            trace.request(names[*model], span(time.start, time.end))?;
        }
        trace.finish().map(drop)
    }
}
