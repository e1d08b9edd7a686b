//! What a simulation says: `bench`'s report, and what that rests on.

use std::fmt;
use std::time::Duration;

use coreloom_abi::Result;
use coreloom_host::report::{Report, Table};
use serde::Serialize;

use crate::simulation::{Simulation, blame};

/// The result of one simulation. It serialises as the command's JSON, and displays as its text.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    pub machine: String,
    /// How the speed of the cores that computed is known.
    pub costs: Known,
    pub seed: u64,
    #[serde(flatten)]
    pub report: Report,
    /// How often a placer changed a model's CPUs.
    pub moves: u64,
    pub engines: Vec<EngineCost>,
    /// What went wrong without stopping the simulation.
    pub warnings: Vec<String>,
}

/// The one opaque cost of a partition on an engine, for its model's first sample.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct EngineCost {
    pub model: String,
    pub partition: usize,
    pub device: String,
    pub ms: f64,
    pub known_as: Known,
}

/// How a cost is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Known {
    Measured,
    Assumed,
}

impl Known {
    fn of(is_measured: bool) -> Self {
        if is_measured {
            Self::Measured
        } else {
            Self::Assumed
        }
    }
}

impl fmt::Display for Known {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Measured => "measured",
            Self::Assumed => "assumed",
        })
    }
}

impl Simulation<'_> {
    pub fn engine_costs(&mut self) -> Result<Vec<EngineCost>> {
        let mut costs = Vec::new();
        for index in 0..self.models.len() {
            for way in 0..self.models[index].ways.len() {
                costs.extend(self.engine_costs_of(index, way)?);
            }
        }
        Ok(costs)
    }

    fn engine_costs_of(&mut self, index: usize, way: usize) -> Result<Vec<EngineCost>> {
        let model = &mut self.models[index];
        let variant = model.variant(self.plan, way, model.sender.first, None);
        let variant = variant.map_err(blame(model.name))?;
        let (model, mut costs) = (&self.models[index], Vec::new());
        let works = model.variants[variant].iter().enumerate();
        for (partition, _) in works.filter(|(_, work)| work.engine_flops().is_some()) {
            for &device in &model.ways[way].sites[partition] {
                let name = model.devices[device].name;
                let time = self.engine_time(index, variant, partition, device, 0);
                costs.push(EngineCost {
                    model: model.name.to_owned(),
                    partition,
                    device: name.to_owned(),
                    ms: time as f64 / 1e6,
                    known_as: Known::of(self.measured(model.name, name).is_some()),
                });
            }
        }
        Ok(costs)
    }

    pub fn into_prediction(self, engines: Vec<EngineCost>) -> Prediction {
        let (record, topology) = (&self.workers.record, &self.plan.topology);
        let answers = self
            .models
            .iter()
            .filter_map(|model| model.counts.last_answer);
        let stopped = answers.fold(self.end, u64::max);
        let mut report = Report::default();
        report.seconds = self.settings.duration.as_secs_f64();
        for (index, model) in self.models.iter().enumerate() {
            let mut figures = model.report(index, &self.workers, self.end, stopped);
            if self.settings.profile {
                figures.set_profile(record.profile(index, figures.requests));
            }
            report.models.insert(model.name.to_owned(), figures);
        }
        let share = |(cpu, busy)| (cpu, (busy as f64 / stopped.max(1) as f64).min(1.0));
        report.cpu_use = record.busy().into_iter().map(share).collect();

        let mut tiers = topology.tiers.iter().zip(topology.core_costs());
        let is_measured = tiers.all(|(tier, costs)| {
            costs.gflops.is_measured() || tier.cpus.iter().all(|cpu| report.cpu_use[&cpu] == 0.0)
        });
        let full = record.timeline_full_at().map(Duration::from_nanos);
        let full = full.map(|at| format!("the timeline is full, and ends at {at:.1?}"));
        Prediction {
            machine: topology.name.clone(),
            costs: Known::of(is_measured && topology.costs().wake_us.is_measured()),
            seed: self.settings.seed,
            report,
            moves: self.keeper.moves,
            engines,
            warnings: (self
                .warnings
                .into_values()
                .chain(self.keeper.complaint)
                .chain(full))
            .collect(),
        }
    }
}

impl fmt::Display for Prediction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, machine, costs) = (self.report.seconds, &self.machine, self.costs);
        writeln!(
            f,
            "a prediction of {seconds} s on {machine:?}, from {costs} costs\n"
        )?;
        write!(f, "{}", self.report)?;
        if self.moves > 0 {
            writeln!(f, "\nplacers changed a model's CPUs {} times", self.moves)?;
        }
        if !self.engines.is_empty() {
            let mut table = Table::new(&["on an engine", "partition", "device", "ms", "known as"]);
            for cost in &self.engines {
                let ms = Table::figure(cost.ms);
                table.row(&[
                    &cost.model,
                    &cost.partition,
                    &cost.device,
                    &ms,
                    &cost.known_as,
                ]);
            }
            write!(f, "\n{table}")?;
        }
        Ok(())
    }
}

/// One row for each model on each machine.
pub fn comparison(predictions: &[Prediction]) -> Table {
    let mut table = Table::new(&[
        "machine",
        "model",
        "per second",
        "p50 ms",
        "p99 ms",
        "failed",
        "refused",
        "late",
        "CPUs",
        "costs",
    ]);
    for prediction in predictions {
        for (name, model) in &prediction.report.models {
            let engine = prediction.engines.iter().filter(|cost| cost.model == *name);
            let costs = match engine.map(|cost| cost.known_as).max() {
                Some(known) => format!("{}, engine {known}", prediction.costs),
                None => prediction.costs.to_string(),
            };
            table.row(&[
                &prediction.machine,
                name,
                &Table::figure(model.per_second),
                &Table::figure(model.p50_ms),
                &Table::figure(model.p99_ms),
                &model.failed,
                &model.refused,
                &model.late,
                &model.cpus_seen.len(),
                &costs,
            ]);
        }
    }
    table
}
