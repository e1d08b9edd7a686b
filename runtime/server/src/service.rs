//! What the server does, whichever protocol asks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use coreloom_graph::{Dim, Value};
use coreloom_host::{Options, Outputs};
use tokio::sync::oneshot;

use crate::Settings;
use crate::backlog::Backlog;
use crate::budget::Budget;
use crate::catalog::{Catalog, Order, Orders, Served, State, VERSION};
use crate::fault::{Cause, Result, invalid};
use crate::metrics::Counters;
use crate::pacer::Pacer;
use crate::ticket::Ticket;
use crate::wire::grpc::messages::{IndexEntry, ModelMetadata, ServerMetadata, TensorMetadata};
use crate::wire::{self, Inference};

pub struct Service {
    pub settings: Settings,
    pub catalog: Arc<Catalog>,
    pub budget: Arc<Budget>,
    pub backlog: Backlog,
    pub counters: Counters,
    pub pacer: Pacer,
    pub is_stopping: AtomicBool,
    orders: Orders,
}

impl Service {
    pub fn new(settings: Settings, catalog: Arc<Catalog>, orders: Orders) -> Self {
        Self {
            budget: Budget::new(settings.max_buffered),
            backlog: Backlog::default(),
            counters: Counters::default(),
            pacer: Pacer::default(),
            is_stopping: AtomicBool::new(false),
            settings,
            catalog,
            orders,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.catalog.host.get().is_some() && !self.is_stopping.load(Relaxed)
    }

    pub fn metadata(&self) -> ServerMetadata {
        let extensions = [
            "binary_tensor_data",
            "model_configuration",
            "model_repository",
            "schedule_policy",
        ];
        ServerMetadata {
            name: "coreloom".to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            extensions: extensions.map(String::from).into(),
        }
    }

    pub fn model_metadata(&self, name: &str, version: &str) -> Result<ModelMetadata> {
        let properties = self.catalog.served(name, version)?.model.properties()?;
        Ok(ModelMetadata {
            name: properties.name,
            versions: vec![VERSION.to_owned()],
            platform: "onnx_onnxv1".to_owned(),
            inputs: properties.inputs.iter().map(describe).collect(),
            outputs: properties.outputs.iter().map(describe).collect(),
        })
    }

    pub fn index(&self, only_ready: bool) -> Vec<IndexEntry> {
        let entry = |(name, state)| {
            let (state, reason) = match state {
                State::Ready(_) => ("READY", String::new()),
                _ if only_ready => return None,
                State::Loading => ("LOADING", String::new()),
                State::Unavailable(reason) => ("UNAVAILABLE", reason),
            };
            Some(IndexEntry {
                name,
                version: VERSION.to_owned(),
                state: state.to_owned(),
                reason,
            })
        };
        let states = self.catalog.states();
        states.into_iter().filter_map(entry).collect()
    }

    /// A client's order to load or unload, with the names of the parameters that it came with.
    pub async fn control(&self, order: Order, parameters: Vec<String>) -> Result<()> {
        if !self.settings.model_control {
            let message = "loading and unloading are off; start the server with --model-control";
            return Err(Cause::Forbidden.because(message));
        }
        if let Some(name) = parameters.iter().find(|name| *name != "unload_dependents") {
            return Err(invalid(format_args!(
                "the parameter {name:?} is refused: models are only what the server's config says"
            )));
        }
        let (answer, answered) = oneshot::channel();
        let sent = self.orders.try_send((order, answer));
        sent.map_err(|_| Cause::Overloaded.because("too many loads and unloads wait"))?;
        let stopped = |_| Cause::NotReady.because("the server is stopping");
        answered.await.map_err(stopped)?
    }

    /// Dropping the future cancels the request.
    pub async fn infer(
        &self,
        served: &Served,
        inference: Inference,
        ticket: &mut Ticket,
    ) -> Result<Outputs> {
        ticket.follow(&inference, served);
        ticket.hold_tensors(inference.inputs.iter().map(|(_, tensor)| tensor))?;
        ticket.charge.check_share(ticket.priority)?;

        let mut options = Options::new().awaited();
        options = options
            .priority(ticket.priority)
            .submitted_at(ticket.arrived);
        if let Some(deadline) = inference.timeout.into_iter().chain(served.deadline).min() {
            options = options.deadline(deadline);
        }
        if !inference.outputs.is_empty() {
            options = options.outputs(inference.outputs);
        }
        let request = served.model.submit_with(inference.inputs, &options)?;
        let outputs = ticket.in_time(request).await??;
        served.latencies.record(ticket.arrived.elapsed());
        Ok(outputs)
    }
}

/// The protocol cannot say that a rank is unknown, so that is one open dimension.
fn describe(value: &Value) -> TensorMetadata {
    let size = |dim: &Dim| dim.fixed().map_or(-1, |size| size as i64);
    let shape = value.shape.as_ref().map(|dims| dims.iter().map(size));
    TensorMetadata {
        name: value.name.clone(),
        datatype: value.dtype().map_or("INVALID", wire::datatype).to_owned(),
        shape: shape.map_or(vec![-1], Vec::from_iter),
    }
}
