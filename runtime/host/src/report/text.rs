//! A report as tables for people.

use std::fmt;

use super::{ModelReport, Report, Table};

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.latencies(), self.resources())?;
        if !self.cpu_use.is_empty() {
            let mut table = Table::new(&["CPU", "busy"]);
            for (cpu, &share) in &self.cpu_use {
                table.row(&[cpu, &percent(share)]);
            }
            write!(f, "\n{table}")?;
        }
        for (name, model) in &self.models {
            if !model.profile.is_empty() {
                write!(f, "\nthe mean request of {name:?}:\n{}", model.steps())?;
            }
        }
        Ok(())
    }
}

impl Report {
    fn latencies(&self) -> Table {
        let mut table = Table::new(&[
            "model",
            "requests",
            "per second",
            "p50 ms",
            "p90 ms",
            "p99 ms",
            "max ms",
            "failed",
            "refused",
            "late",
        ]);
        for (name, model) in &self.models {
            table.row(&[
                name,
                &model.requests,
                &Table::figure(model.per_second),
                &Table::figure(model.p50_ms),
                &Table::figure(model.p90_ms),
                &Table::figure(model.p99_ms),
                &Table::figure(model.max_ms),
                &model.failed,
                &model.refused,
                &model.late,
            ]);
        }
        table
    }

    fn resources(&self) -> Table {
        let mut table = Table::new(&[
            "model",
            "load ms",
            "queue ms",
            "compute ms",
            "CPU seconds",
            "preemptions",
            "CPUs seen",
            "devices",
        ]);
        for (name, model) in &self.models {
            table.row(&[
                name,
                &Table::figure(model.load_ms),
                &Table::figure(model.queue_ms),
                &Table::figure(model.compute_ms),
                &Table::figure(model.cpu_seconds),
                &model.preemptions,
                &model.cpus_seen,
                &model.execution_devices.join(", "),
            ]);
        }
        table
    }
}

impl ModelReport {
    fn steps(&self) -> Table {
        let total: f64 = self.profile.iter().map(|step| step.ms).sum();
        let mut table = Table::new(&["step", "times", "ms", "share", "GFLOP/s", "GB/s"]);
        for step in &self.profile {
            table.row(&[
                &step.label,
                &((step.steps * 10.0).round() / 10.0),
                &Table::figure(step.ms),
                &percent(step.ms / total),
                &Table::figure(step.gflop_per_second),
                &Table::figure(step.gb_per_second),
            ]);
        }
        table
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
