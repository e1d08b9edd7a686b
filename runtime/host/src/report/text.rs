//! A report as tables for people.

use std::fmt;

use super::{Report, StepReport, Table};

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.latencies(), self.resources())?;
        for (name, model) in self.models.iter().filter(|(_, it)| it.unanswered > 0) {
            let count = model.unanswered;
            writeln!(
                f,
                "{name:?} is overloaded: {count} more requests went unanswered"
            )?;
        }
        if !self.cpu_use.is_empty() {
            let mut table = Table::new(&["CPU", "busy"]);
            for (cpu, &share) in &self.cpu_use {
                table.row(&[cpu, &percent(share)]);
            }
            write!(f, "\n{table}")?;
        }
        for (name, model) in &self.models {
            for (kind, steps) in [("operator", &model.operators), ("step", &model.profile)] {
                if !steps.is_empty() {
                    let table = profile(kind, steps);
                    write!(f, "\nthe mean request of {name:?}, by {kind}:\n{table}")?;
                }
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
            "CPU s",
            "starved s",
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
                &Table::figure(model.starved_seconds),
                &model.preemptions,
                &model.cpus_seen,
                &model.execution_devices.join(", "),
            ]);
        }
        table
    }
}

fn profile(kind: &str, steps: &[StepReport]) -> Table {
    let total: f64 = steps.iter().map(|step| step.ms).sum();
    let mut table = Table::new(&[kind, "times", "ms", "share", "GFLOP/s", "GB/s"]);
    for step in steps {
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

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
