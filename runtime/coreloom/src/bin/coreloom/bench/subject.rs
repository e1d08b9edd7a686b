//! One model under measurement: its inputs, its first answer, and its figures.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coreloom::config::Traffic;
use coreloom::npy::Arrays;
use coreloom::{Host, Model, Properties};
use coreloom_host::report::{ModelReport, milliseconds};
use coreloom_host::workload;

use super::traffic::Log;

pub struct Subject {
    pub model: Model,
    pub properties: Properties,
    /// At least one set of inputs.
    pub samples: Vec<Arrays>,
    /// How long its first request took.
    pub first_answer: Duration,
}

impl Subject {
    /// Gives each of the host's models its inputs, and has it answer once.
    pub fn prepare_all(host: &Host, shapes: &[(String, Vec<usize>)]) -> Result<Vec<Self>> {
        let mut names = Vec::new();
        for model in host.models() {
            names.extend(model.properties()?.inputs.into_iter().map(|it| it.name));
        }
        names.sort();
        names.dedup();
        for (name, _) in shapes {
            ensure!(
                names.contains(name),
                "--shape names {name:?}, but the inputs are {names:?}"
            );
        }
        let prepare = |model: Model| {
            let name = format!("model {:?}", model.name());
            Self::prepare(model, shapes).context(name)
        };
        host.models().into_iter().map(prepare).collect()
    }

    fn prepare(model: Model, shapes: &[(String, Vec<usize>)]) -> Result<Self> {
        let properties = model.properties()?;
        let is_ours = |name: &String| properties.inputs.iter().any(|input| input.name == *name);
        let ours = shapes.iter().filter(|(name, _)| is_ours(name));
        let ours: BTreeMap<_, _> = ours.cloned().collect();
        let mut config = properties.config.clone();
        if !ours.is_empty() {
            (config.shapes, config.samples) = (ours, Vec::new());
        }
        let samples = workload::sample_inputs(&properties.inputs, &config)?;

        let start = Instant::now();
        let answer = model.run(&samples[0]);
        let first_answer = start.elapsed();
        answer.with_context(|| match config.samples.first() {
            Some(file) => format!("it cannot run {}", file.display()),
            None => format!(
                "it cannot run the generated inputs {}; give it other `shapes`, or real `samples`",
                describe(&samples[0])
            ),
        })?;
        Ok(Self {
            model,
            properties,
            samples,
            first_answer,
        })
    }

    /// The figures of a run that sent requests during `window`.
    pub fn report(&self, log: &Log, window: &Range<Instant>) -> Result<ModelReport> {
        let name = self.model.name();
        if let Some(error) = &log.first_failure {
            tracing::warn!("requests of {name:?} failed, the first with: {error}");
        }
        let statistics = self.model.statistics()?;
        let end = log.last_answer.unwrap_or(window.end).max(window.end);
        let mut report = log.tally.report(end - window.start);
        let mean = |total| {
            (statistics.requests > 0).then(|| milliseconds(total) / statistics.requests as f64)
        };
        report.late = statistics.late;
        report.unanswered = log.unanswered;
        report.queue_ms = mean(statistics.queue_time);
        report.compute_ms = mean(statistics.compute_time);
        report.cpu_seconds = statistics.cpu_time.as_secs_f64();
        report.starved_seconds = statistics.starved_time.as_secs_f64();
        report.preemptions = statistics.preemptions;
        report.cpus_seen = statistics.cpus_seen;
        report.load_ms = milliseconds(self.load_time());
        report.execution_devices = self.model.properties()?.execution_devices;
        Ok(report)
    }

    /// From opening the file to the first answer, which is the warm-up's if there was one.
    fn load_time(&self) -> Duration {
        let config = &self.properties.config;
        match config.shapes.is_empty() && config.samples.is_empty() {
            true => self.properties.load_time + self.first_answer,
            false => self.properties.load_time,
        }
    }
}

/// What the model is sent, and when.
impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} gets requests ", self.model.name())?;
        match self.properties.config.traffic {
            Traffic::Poisson { per_second } => write!(f, "at random, {per_second} a second"),
            Traffic::Periodic { every } => write!(f, "every {every:?}"),
            _ => write!(
                f,
                "back to back, {} at a time",
                self.properties.optimal_requests
            ),
        }?;
        match &self.samples[..] {
            [only] => write!(f, ": {}", describe(only)),
            several => write!(f, ": drawn from {} samples", several.len()),
        }
    }
}

fn describe(inputs: &Arrays) -> String {
    let one = |(name, tensor): &(String, _)| format!("{} {tensor:?}", name.escape_debug());
    inputs.iter().map(one).collect::<Vec<_>>().join(", ")
}
