//! A model's properties as JSON.

use std::time::Duration;

use serde_json::{Map, Value, json};

use super::Properties;
use crate::config::{ModelConfig, RunOn};

impl Properties {
    /// As `coreloom properties` prints them. Keys are only ever added.
    pub fn to_json(&self) -> Value {
        let ends = |values: &[coreloom_graph::Value]| {
            let pairs = values
                .iter()
                .map(|it| (it.name.clone(), json!(it.to_string())));
            pairs.collect::<Map<_, _>>()
        };
        let passed_over = self.passed_over.iter();
        let passed_over = passed_over.map(|(device, why)| (device.clone(), json!(why)));
        let mut entry = settings(&self.config);
        entry["inputs"] = ends(&self.inputs).into();
        entry["outputs"] = ends(&self.outputs).into();
        entry["device_priorities"] = json!(self.device_priorities);
        entry["execution_devices"] = json!(self.execution_devices);
        entry["passed_over"] = passed_over.collect::<Map<_, _>>().into();
        entry["optimal_requests"] = json!(self.optimal_requests);
        entry["load_ms"] = json!(ms(self.load_time));
        entry
    }
}

/// The config in force, but for what `plan` shows.
fn settings(config: &ModelConfig) -> Value {
    let is_auto = matches!(config.run_on, Some(RunOn::Auto(_)));
    let auto = is_auto
        .then(|| config.auto.unwrap_or_default())
        .map(|auto| {
            json!({
                "start_on_cpu": auto.start_on_cpu,
                "check": auto.check,
                "tolerance": auto.tolerance,
                "retry": auto.retry,
                "stuck_ms": ms(auto.stuck),
                "try_again_ms": ms(auto.try_again),
            })
        });
    json!({
        "path": config.path.to_string_lossy(),
        "hint": config.hint,
        "priority": config.priority,
        "streams": config.streams,
        "requests": config.requests,
        "deadline_ms": config.deadline.map(ms),
        "batch": config.batch.map(|it| json!({"max": it.max, "wait_ms": ms(it.wait)})),
        "queue": {
            "max": config.queue.max,
            "when_full": format!("{:?}", config.queue.when_full),
            "when_late": format!("{:?}", config.queue.when_late),
        },
        "auto": auto,
    })
}

fn ms(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
