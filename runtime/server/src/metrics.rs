//! The server's own figures, and all figures in Prometheus's text format.

use std::fmt::{Display, Write};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use coreloom_host::Statistics;

use crate::budget::Budget;
use crate::catalog::{Catalog, State};
use crate::fault::Cause;
use crate::lock;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The upper bounds of a histogram's buckets, in seconds.
const BOUNDS: [f64; 15] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
];

#[derive(Default)]
pub struct Counters {
    pub connections: AtomicUsize,
    errors: [AtomicU64; Cause::ALL.len()],
}

impl Counters {
    pub fn count(&self, cause: Cause) {
        self.errors[cause as usize].fetch_add(1, Relaxed);
    }
}

/// Unlike percentiles, it can be summed over replicas.
#[derive(Default)]
pub struct Histogram {
    counts: [AtomicU64; BOUNDS.len() + 1],
    nanos: AtomicU64,
}

impl Histogram {
    pub fn record(&self, time: Duration) {
        let bucket = BOUNDS.partition_point(|&bound| bound < time.as_secs_f64());
        self.counts[bucket].fetch_add(1, Relaxed);
        self.nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }
}

pub fn render(catalog: &Catalog, counters: &Counters, budget: &Budget) -> String {
    let mut page = Page::default();
    page.models(catalog);
    page.family("errors_total", "Error responses, by cause");
    for cause in Cause::ALL {
        let count = counters.errors[cause as usize].load(Relaxed);
        page.sample("", &[("cause", cause.forms().0)], count);
    }
    page.family("connections", "Open connections");
    page.sample("", &[], counters.connections.load(Relaxed));
    page.family("buffered_bytes", "What requests and unsent answers hold");
    page.sample("", &[], budget.used());
    page.family("reload_failed", "1 if the config's last reload failed");
    page.sample("", &[], u8::from(*lock(&catalog.is_stale)));
    if let Some(host) = catalog.host.get() {
        let memory = host.memory();
        page.family("memory_bytes", "What counts against the memory budget");
        page.sample("", &[("use", "weights")], memory.weights);
        page.sample("", &[("use", "working")], memory.working);
        page.sample("", &[("use", "kept")], memory.kept);
        page.family("worker_busy_seconds_total", "Each worker's computing");
        for (cpu, time) in host.busy_time() {
            page.sample("", &[("cpu", &cpu.0.to_string())], time.as_secs_f64());
        }
    }
    page.text
}

type Figure = (&'static str, &'static str, fn(&Statistics) -> f64);

#[rustfmt::skip]
const FIGURES: [Figure; 8] = [
    ("requests_late_total", "Requests that missed their deadline", |it| it.late as f64),
    ("requests_queued", "Requests that wait", |it| it.queued as f64),
    ("requests_running", "Requests that run", |it| it.running as f64),
    ("queue_seconds_total", "Answered requests' time to start", |it| it.queue_time.as_secs_f64()),
    ("compute_seconds_total", "Their time from then on", |it| it.compute_time.as_secs_f64()),
    ("cpu_seconds_total", "The workers' time", |it| it.cpu_time.as_secs_f64()),
    ("starved_seconds_total", "Time with work and no worker", |it| it.starved_time.as_secs_f64()),
    ("preemptions_total", "Losses of workers to more urgent work", |it| it.preemptions as f64),
];

#[derive(Default)]
struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    fn models(&mut self, catalog: &Catalog) {
        let mut models = Vec::new();
        self.family("model_ready", "1 if the model is loaded and warm");
        for (name, state) in catalog.states() {
            let is_ready = matches!(state, State::Ready(_));
            self.sample("", &[("model", &name)], u8::from(is_ready));
            if let State::Ready(served) = state {
                let statistics = served.model.statistics().unwrap_or_default();
                models.push((name, statistics, served.latencies));
            }
        }
        self.family("requests_total", "Requests that reached a model");
        for (name, statistics, _) in &models {
            for (outcome, count) in [
                ("answered", statistics.requests),
                ("failed", statistics.failed),
                ("refused", statistics.refused),
                ("cancelled", statistics.cancelled),
            ] {
                self.sample("", &[("model", name), ("outcome", outcome)], count);
            }
        }
        for (family, help, figure) in FIGURES {
            self.family(family, help);
            for (name, statistics, _) in &models {
                self.sample("", &[("model", name)], figure(statistics));
            }
        }
        let help = "From a request's arrival to its outputs";
        self.typed_family("request_duration_seconds", "histogram", help);
        for (name, _, latencies) in &models {
            self.histogram(name, latencies);
        }
    }

    fn histogram(&mut self, model: &str, histogram: &Histogram) {
        let bounds = BOUNDS.iter().map(f64::to_string).chain(["+Inf".to_owned()]);
        let mut total = 0;
        for (bound, count) in bounds.zip(&histogram.counts) {
            total += count.load(Relaxed);
            self.sample("_bucket", &[("model", model), ("le", &bound)], total);
        }
        let seconds = histogram.nanos.load(Relaxed) as f64 / 1e9;
        self.sample("_sum", &[("model", model)], seconds);
        self.sample("_count", &[("model", model)], total);
    }

    fn family(&mut self, name: &'static str, help: &str) {
        let is_counter = name.ends_with("_total");
        self.typed_family(name, if is_counter { "counter" } else { "gauge" }, help);
    }

    fn typed_family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        _ = writeln!(self.text, "# HELP coreloom_{name} {help}.");
        _ = writeln!(self.text, "# TYPE coreloom_{name} {kind}");
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let label = |(name, text): &(&str, &str)| {
            let text = text.replace('\\', r"\\").replace('\n', r"\n");
            format!("{name}=\"{}\"", text.replace('"', "\\\""))
        };
        let labels = match Vec::from_iter(labels.iter().map(label)).join(",") {
            none if none.is_empty() => none,
            labels => format!("{{{labels}}}"),
        };
        let family = self.family;
        _ = writeln!(self.text, "coreloom_{family}{suffix}{labels} {value}");
    }
}
