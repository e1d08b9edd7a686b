//! What `bench` measures and `simulate` predicts: the figures, their tables, and a timeline.

mod table;
mod text;
mod trace;

use std::collections::BTreeMap;
use std::time::Duration;

use coreloom_abi::{CpuId, CpuSet};
use hdrhistogram::Histogram;
use serde::{Serialize, Serializer};

pub use table::Table;
pub(crate) use table::{visible, wrap};
pub use trace::Trace;

/// The figures of one run. It serialises as the commands' JSON, and displays as their text.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// For how long requests were sent.
    pub seconds: f64,
    pub models: BTreeMap<String, ModelReport>,
    /// The share of the time, from 0 to 1, for which each CPU computed, where that is known.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub cpu_use: BTreeMap<CpuId, f64>,
}

/// One model's figures. Times of requests are `None` if none was answered.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ModelReport {
    /// Requests that were answered, late ones included.
    pub requests: u64,
    /// Requests that were accepted and ended in an error.
    pub failed: u64,
    /// Requests that a full queue or the memory budget turned away or dropped.
    pub refused: u64,
    /// Requests that missed their deadline, whether they were then answered or failed.
    pub late: u64,
    /// Requests that were still open when the run stopped waiting for them.
    pub unanswered: u64,
    pub per_second: f64,
    pub p50_ms: Option<f64>,
    pub p90_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub max_ms: Option<f64>,
    /// The mean time from a request's submission to its start.
    pub queue_ms: Option<f64>,
    /// The mean time from a request's start to its end.
    pub compute_ms: Option<f64>,
    pub cpu_seconds: f64,
    /// The time for which its requests had work and no worker, summed over the requests.
    pub starved_seconds: f64,
    /// How often a worker left this model for a more urgent one.
    pub preemptions: u64,
    /// From opening the file to the first answer.
    pub load_ms: f64,
    /// Where the model was seen to compute.
    #[serde(serialize_with = "as_list")]
    pub cpus_seen: CpuSet,
    pub execution_devices: Vec<String>,
    /// The time by kind of step, longest first, if that was asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<StepReport>,
    /// The same by operator, which is the first word of a step's label.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub operators: Vec<StepReport>,
}

impl ModelReport {
    /// Sets `profile`, and `operators` from it.
    pub fn set_profile(&mut self, steps: Vec<StepReport>) {
        let mut operators = BTreeMap::<&str, StepReport>::new();
        for step in &steps {
            let operator = step.label.split(' ').next().unwrap_or_default();
            let sum = operators.entry(operator).or_default();
            sum.label = operator.to_owned();
            sum.add(step);
        }
        self.operators = operators.into_values().collect();
        self.profile = steps;
        for list in [&mut self.operators, &mut self.profile] {
            list.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        }
    }
}

/// All the steps of one label, in the mean request.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    pub label: String,
    pub steps: f64,
    pub ms: f64,
    pub gflop_per_second: f64,
    pub gb_per_second: f64,
}

impl StepReport {
    /// From totals over `requests` requests.
    #[doc(hidden)]
    pub fn new(
        label: &str,
        requests: u64,
        steps: u64,
        time: Duration,
        flops: f64,
        bytes: f64,
    ) -> Self {
        let requests = requests.max(1) as f64;
        let nanoseconds = (time.as_nanos() as f64).max(1.0);
        Self {
            label: label.to_owned(),
            steps: steps as f64 / requests,
            ms: milliseconds(time) / requests,
            gflop_per_second: flops / nanoseconds,
            gb_per_second: bytes / nanoseconds,
        }
    }

    fn add(&mut self, other: &Self) {
        self.steps += other.steps;
        self.ms += other.ms;
        let weight = other.ms / self.ms.max(f64::MIN_POSITIVE);
        self.gflop_per_second += weight * (other.gflop_per_second - self.gflop_per_second);
        self.gb_per_second += weight * (other.gb_per_second - self.gb_per_second);
    }
}

/// Counts how one model's requests end, in bounded memory.
#[derive(Clone, Debug)]
pub struct Tally {
    /// In nanoseconds, to three digits.
    latencies: Histogram<u64>,
    pub failed: u64,
    pub refused: u64,
    pub late: u64,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            latencies: Histogram::new(3).expect("three digits are supported"),
            failed: 0,
            refused: 0,
            late: 0,
        }
    }
}

impl Tally {
    /// Counts an answer that came `latency` after it was due.
    pub fn answered(&mut self, latency: Duration) {
        let nanoseconds = latency.as_nanos().min(1 << 60) as u64;
        let recorded = self.latencies.record(nanoseconds);
        recorded.expect("the histogram grows to hold it");
    }

    /// The counts, the rate over `elapsed`, and the latencies. The rest is the caller's to fill in.
    pub fn report(&self, elapsed: Duration) -> ModelReport {
        let requests = self.latencies.len();
        let quantile = |quantile| {
            let nanoseconds = self.latencies.value_at_quantile(quantile);
            (requests > 0).then_some(nanoseconds as f64 / 1e6)
        };
        ModelReport {
            requests,
            failed: self.failed,
            refused: self.refused,
            late: self.late,
            per_second: requests as f64 / elapsed.as_secs_f64().max(1e-9),
            p50_ms: quantile(0.5),
            p90_ms: quantile(0.9),
            p99_ms: quantile(0.99),
            max_ms: quantile(1.0),
            ..ModelReport::default()
        }
    }
}

/// A time in the unit of the `_ms` fields.
pub fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

fn as_list<S: Serializer>(cpus: &CpuSet, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(cpus.iter())
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;

    fn report() -> Report {
        let mut tally = Tally::default();
        (1..=200).for_each(|ms| tally.answered(Duration::from_millis(ms)));
        tally.late = 7;
        let mut busy = tally.report(Duration::from_secs(4));
        busy.cpus_seen = "0-1".parse().unwrap();
        busy.execution_devices = vec!["cpu".into()];
        let time = Duration::from_millis(400);
        busy.set_profile(vec![
            StepReport::new("MatMul 8x8", 200, 600, time, 4e10, 2e9),
            StepReport::new("Softmax", 200, 200, time * 2, 8e8, 8e9),
            StepReport::new("MatMul 64x64", 200, 200, time * 3, 24e10, 6e9),
        ]);
        let starved = Tally::default().report(Duration::from_secs(4));
        Report {
            seconds: 4.0,
            models: [("busy".into(), busy), ("starved".into(), starved)].into(),
            cpu_use: [(CpuId(0), 1.0), (CpuId(1), 0.25)].into(),
        }
    }

    #[test]
    fn the_json_has_lists_of_cpus_and_no_latency_without_an_answer() {
        let json = serde_json::to_value(report()).unwrap();
        let busy = &json["models"]["busy"];
        assert_eq!(busy["cpus_seen"], serde_json::json!([0, 1]));
        assert_eq!(busy["per_second"], 50.0);
        assert!((busy["p99_ms"].as_f64().unwrap() - 198.0).abs() < 0.2);
        assert!(json["models"]["starved"]["p50_ms"].is_null());
    }

    #[test]
    fn the_text_is_aligned() {
        expect![[r#"
            model    requests  per second  p50 ms  p90 ms  p99 ms  max ms  failed  refused  late
            busy          200        50.0     100     180     198     200       0        0     7
            starved         0           0       -       -       -       -       0        0     0

            model    load ms  queue ms  compute ms  CPU s  starved s  preemptions  CPUs seen  devices
            busy           0         -           -      0          0            0        0-1      cpu
            starved        0         -           -      0          0            0                    

            CPU    busy
            0    100.0%
            1     25.0%

            the mean request of "busy", by operator:
            operator  times    ms  share  GFLOP/s  GB/s
            MatMul        4  8.00  66.7%      175  5.00
            Softmax       1  4.00  33.3%     1.00  10.0

            the mean request of "busy", by step:
            step          times    ms  share  GFLOP/s  GB/s
            MatMul 64x64      1  6.00  50.0%      200  5.00
            Softmax           1  4.00  33.3%     1.00  10.0
            MatMul 8x8        3  2.00  16.7%      100  5.00
        "#]]
        .assert_eq(&report().to_string());
    }
}
