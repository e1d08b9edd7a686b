//! How a model's requests have fared.

use std::time::Duration;

use coreloom_abi::{CpuSet, Load};
use hdrhistogram::Histogram;

use super::Timing;
use crate::ErrorKind;

/// A model's figures since it was loaded, or since they were reset. Warming up is left out.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Statistics {
    /// Requests that got their outputs, late ones included.
    pub requests: u64,
    /// Requests that ended in any error but those below.
    pub failed: u64,
    /// Requests that a full queue or the memory budget turned away or dropped.
    pub refused: u64,
    pub cancelled: u64,
    /// Requests that missed their deadline, whether they were then answered or failed.
    pub late: u64,
    /// Requests that wait now.
    pub queued: u64,
    /// Requests that run now.
    pub running: u64,
    /// The time from submission to start, summed over `requests`.
    pub queue_time: Duration,
    /// The time from start to end, summed over `requests`.
    pub compute_time: Duration,
    /// The time of the workers, and of the threads from which engines were entered.
    pub cpu_time: Duration,
    /// The time for which requests had started and had no worker, summed over the requests.
    pub starved_time: Duration,
    /// How often a request lost workers to a more urgent one, or to a lender.
    pub preemptions: u64,
    /// Percentiles of the time from submission to outputs, within 1%.
    pub p50: Option<Duration>,
    pub p90: Option<Duration>,
    pub p99: Option<Duration>,
    pub max: Option<Duration>,
    /// Where it was seen to compute.
    pub cpus_seen: CpuSet,
}

/// The figures that requests change.
#[derive(Default)]
pub struct Counts {
    totals: Statistics,
    latencies: Latencies,
    /// Those since the placers were last told, if they ever were.
    recent: Option<Latencies>,
}

struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new(2).expect("two digits are supported"))
    }
}

impl Latencies {
    fn record(&mut self, latency: Duration) {
        let recorded = self.0.record(latency.as_nanos().min(1 << 60) as u64);
        recorded.expect("the histogram grows to hold it");
    }

    fn quantile(&self, quantile: f64) -> Option<Duration> {
        let nanos = || Duration::from_nanos(self.0.value_at_quantile(quantile));
        (!self.0.is_empty()).then(nanos)
    }
}

impl Counts {
    pub fn answered(&mut self, timing: Timing, is_late: bool) {
        self.totals.requests += 1;
        self.totals.late += u64::from(is_late);
        self.totals.queue_time += timing.started - timing.submitted;
        self.totals.compute_time += timing.finished - timing.started;
        for latencies in std::iter::once(&mut self.latencies).chain(&mut self.recent) {
            latencies.record(timing.finished - timing.submitted);
        }
    }

    pub fn failed(&mut self, kind: ErrorKind) {
        self.totals.late += u64::from(kind == ErrorKind::Late);
        *match kind {
            ErrorKind::QueueFull | ErrorKind::OutOfMemory => &mut self.totals.refused,
            ErrorKind::Cancelled => &mut self.totals.cancelled,
            _ => &mut self.totals.failed,
        } += 1;
    }

    pub fn reset(&mut self) {
        (self.totals, self.latencies) = Default::default();
    }

    pub fn statistics(&self) -> Statistics {
        let [p50, p90, p99, max] = [0.5, 0.9, 0.99, 1.0].map(|q| self.latencies.quantile(q));
        Statistics {
            p50,
            p90,
            p99,
            max,
            ..self.totals.clone()
        }
    }

    /// What has been answered since the last call.
    pub fn take_recent(&mut self) -> Load {
        let (recent, mut load) = (self.recent.get_or_insert_default(), Load::default());
        load.completed = recent.0.len();
        [load.p50, load.p99] = [0.5, 0.99].map(|q| recent.quantile(q).unwrap_or_default());
        recent.0.reset();
        load
    }
}
