//! The handles on a host and on its plan.

use std::path::PathBuf;
use std::sync::Arc;

use coreloom::Config;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde_json::json;

use crate::error::{raise, released};
use crate::model::Model;

#[pyclass(frozen, module = "coreloom._native")]
pub struct Host(coreloom::Host);

/// A model's file, or what that would hold.
#[derive(FromPyObject)]
enum Source {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

/// The config in a file, or else in RON text.
fn config(file: Option<PathBuf>, text: &str) -> coreloom::Result<Config> {
    Ok(file.map_or_else(|| text.parse(), Config::from_file)?)
}

#[pymethods]
impl Host {
    #[new]
    fn new(py: Python<'_>, file: Option<PathBuf>, text: &str) -> PyResult<Self> {
        released(py, || coreloom::Host::new(config(file, text)?)).map(Self)
    }

    fn reload(&self, py: Python<'_>, file: Option<PathBuf>, text: &str) -> PyResult<()> {
        released(py, || self.0.reload(config(file, text)?))
    }

    /// `fields` are the model's other fields, as RON.
    fn load(&self, py: Python<'_>, name: &str, source: Source, fields: &str) -> PyResult<()> {
        let text = format!("(models: {{\"\": (path: \"\",\n{fields}\n)}})");
        released(py, || {
            let mut model = config(None, &text)?.models.remove("").unwrap_or_default();
            match source {
                Source::Bytes(bytes) => model = model.with_bytes(bytes),
                Source::Path(path) => model.path = path,
            }
            self.0.load(name, model)
        })
    }

    fn unload(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        released(py, || self.0.unload(name))
    }

    fn model(&self, name: &str) -> PyResult<Model> {
        self.0.model(name).map(Model).map_err(raise)
    }

    fn names(&self) -> Vec<String> {
        let models = self.0.models();
        models.iter().map(|it| it.name().to_owned()).collect()
    }

    fn plan(&self) -> Plan {
        Plan(self.0.plan())
    }

    /// JSON.
    fn memory(&self) -> String {
        let it = self.0.memory();
        let memory = json!({"limit": it.limit, "weights": it.weights, "working": it.working, "kept": it.kept});
        memory.to_string()
    }
}

#[pyclass(frozen, module = "coreloom._native")]
pub struct Plan(Arc<coreloom::Plan>);

#[pymethods]
impl Plan {
    fn text(&self) -> String {
        self.0.to_string()
    }

    fn json(&self) -> String {
        self.0.to_json().to_string()
    }

    fn svg(&self) -> String {
        self.0.to_svg()
    }

    fn dot(&self) -> String {
        self.0.to_dot()
    }
}
