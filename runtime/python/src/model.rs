//! The handle on one model.

use std::time::Duration;

use coreloom::config::RunOn;
use coreloom::{Dim, Options, Priority, Value};
use pyo3::prelude::*;
use serde_json::json;

use crate::arrays::{Input, copy, extent};
use crate::error::{invalid_input, raise, released};
use crate::request::Request;

#[pyclass(frozen, module = "coreloom._native")]
pub struct Model(pub coreloom::Model);

#[pymethods]
impl Model {
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// A full queue does not hold up the caller of a request that `is_awaited`.
    fn submit(
        &self,
        py: Python<'_>,
        inputs: Vec<Input<'_>>,
        outputs: Option<Vec<String>>,
        priority: Option<&str>,
        deadline_ms: Option<f64>,
        is_awaited: bool,
    ) -> PyResult<Request> {
        let mut options = options(outputs, priority, deadline_ms)?;
        if is_awaited {
            options = options.awaited();
        }
        let inputs = inputs.into_iter().map(Input::share);
        let mut inputs = inputs.collect::<PyResult<Vec<_>>>()?;
        let extents = inputs.iter().map(|(_, tensor)| extent(tensor)).collect();
        let request = released(py, || {
            // `Auto` may check a device on these after the answer, when the caller is free to
            // change them.
            if let Some(RunOn::Auto(_)) = self.0.properties()?.config.run_on {
                inputs.iter_mut().for_each(|(_, it)| *it = copy(it));
            }
            self.0.enqueue(inputs, &options)
        })?;
        Request::admitted(py, request, extents)
    }

    /// JSON: the inputs and the outputs, each a list of `[name, type, shape]`.
    fn signature(&self) -> PyResult<String> {
        let properties = self.0.properties().map_err(raise)?;
        let all = |values: &[Value]| values.iter().map(describe).collect::<Vec<_>>();
        Ok(json!([all(&properties.inputs), all(&properties.outputs)]).to_string())
    }

    /// JSON.
    fn properties(&self) -> PyResult<String> {
        Ok(self.0.properties().map_err(raise)?.to_json().to_string())
    }

    /// JSON.
    fn statistics(&self) -> PyResult<String> {
        let it = self.0.statistics().map_err(raise)?;
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        let statistics = json!({
            "requests": it.requests,
            "failed": it.failed,
            "refused": it.refused,
            "cancelled": it.cancelled,
            "late": it.late,
            "queued": it.queued,
            "running": it.running,
            "p50_ms": it.p50.map(milliseconds),
            "p90_ms": it.p90.map(milliseconds),
            "p99_ms": it.p99.map(milliseconds),
            "max_ms": it.max.map(milliseconds),
            "cpu_seconds": it.cpu_time.as_secs_f64(),
            "starved_seconds": it.starved_time.as_secs_f64(),
            "preemptions": it.preemptions,
            "cpus_seen": it.cpus_seen.iter().collect::<Vec<_>>(),
        });
        Ok(statistics.to_string())
    }

    fn reset_statistics(&self) {
        self.0.reset_statistics();
    }

    fn wait_until_ready(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let timeout = duration("timeout", seconds, 1.0)?;
        released(py, || self.0.wait_until_ready(timeout))
    }
}

fn options(
    outputs: Option<Vec<String>>,
    priority: Option<&str>,
    deadline_ms: Option<f64>,
) -> PyResult<Options> {
    let mut options = Options::new();
    if let Some(names) = outputs {
        options = options.outputs(names);
    }
    if let Some(name) = priority {
        let priority = serde_json::from_value::<Priority>(name.into());
        options = options.priority(priority.map_err(|e| invalid_input(format!("priority: {e}")))?);
    }
    if let Some(deadline) = deadline_ms {
        options = options.deadline(duration("deadline_ms", deadline, 1e-3)?);
    }
    Ok(options)
}

/// `amount` counts units of so many seconds.
fn duration(name: &str, amount: f64, unit: f64) -> PyResult<Duration> {
    let duration = Duration::try_from_secs_f64(amount * unit);
    duration.map_err(|error| invalid_input(format!("{name}={amount}: {error}")))
}

fn describe(value: &Value) -> serde_json::Value {
    let dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => json!(size),
        Dim::Named(name) => json!(**name),
        _ => json!(null),
    };
    let dims = value.shape.iter().flatten().map(dim);
    json!([value.name, value.ty.to_string(), dims.collect::<Vec<_>>()])
}
