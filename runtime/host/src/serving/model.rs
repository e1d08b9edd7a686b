//! The handle through which a model is run.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coreloom_abi::{Priority, Tensor};
use coreloom_graph::Value;
use coreloom_pool::Pool;

use super::station::Submitter;
use super::waiting::Waiting;
use super::{Context, Outputs, Request, Station, Statistics, loan};
use crate::auto::Readiness;
use crate::config::ModelConfig;
use crate::execution::{Deployment, Detail, Input, Recording};
use crate::npy::Arrays;
use crate::{Error, ErrorKind, Host, Result, workload};

/// One of a host's models. Cloning is cheap, any number of threads may use it at once, and it
/// follows reloads. It keeps its host alive.
#[derive(Clone)]
pub struct Model {
    pub(super) station: Arc<Station>,
    host: Host,
}

/// What one request wants otherwise than its model's config.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(super) priority: Option<Priority>,
    pub(super) deadline: Option<Duration>,
    pub(super) outputs: Option<Vec<String>>,
    pub(super) submitted_at: Option<Instant>,
    is_awaited: bool,
}

impl Options {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = Some(priority);
        self
    }

    /// It is late once this long has passed since its submission.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Only these outputs, in this order.
    pub fn outputs(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.outputs = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Counts its deadline and its latency from an earlier moment, such as when it reached a server.
    pub fn submitted_at(mut self, moment: Instant) -> Self {
        self.submitted_at = Some(moment);
        self
    }

    /// For a caller that sends no more until it has the answer, such as an async task. Under
    /// `when_full: Wait`, submitting then returns at once, and the request waits for room instead.
    pub fn awaited(mut self) -> Self {
        self.is_awaited = true;
        self
    }
}

/// What a model is at present.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Properties {
    pub name: String,
    /// Those that a request must give. Each has a `name`, a `dtype()` and a `shape`, and
    /// displays as `float32[batch, 3]`.
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// The config in force.
    pub config: ModelConfig,
    /// The devices that it may use, best first: all the candidates of `Auto`, or else the same
    /// as `execution_devices`.
    pub device_priorities: Vec<String>,
    /// The devices that it runs on. One that only stands in for a better one is in brackets.
    pub execution_devices: Vec<String>,
    /// The candidates of `Auto` that lost or are set aside, each with the reason.
    pub passed_over: Vec<(String, String)>,
    /// How many requests in flight keep it busy, and the device that it is moving to.
    pub optimal_requests: usize,
    /// From opening the files until it was ready, warming up included.
    pub load_time: Duration,
}

impl Model {
    pub(crate) fn new(host: Host, station: Arc<Station>) -> Self {
        Self { station, host }
    }

    pub fn name(&self) -> &str {
        &self.station.name
    }

    /// Runs one request and waits for its outputs. The inputs are not copied.
    pub fn run<'a>(&self, inputs: impl IntoIterator<Item = impl Input<'a>>) -> Result<Outputs> {
        self.run_with(inputs, &Options::new())
    }

    pub fn run_with<'a>(
        &self,
        inputs: impl IntoIterator<Item = impl Input<'a>>,
        options: &Options,
    ) -> Result<Outputs> {
        let (deployment, inputs) = self.admit(inputs)?;
        loan::run(&self.station, deployment, inputs, options)
    }

    /// Queues one request, and returns at once unless the queue is full under `when_full: Wait`.
    /// Inputs that borrow their elements are copied.
    pub fn submit<'a>(&self, inputs: impl IntoIterator<Item = impl Input<'a>>) -> Result<Request> {
        self.submit_with(inputs, &Options::new())
    }

    pub fn submit_with<'a>(
        &self,
        inputs: impl IntoIterator<Item = impl Input<'a>>,
        options: &Options,
    ) -> Result<Request> {
        let mut request = self.enqueue(inputs, options)?;
        request.wait_for_room(Duration::MAX);
        Ok(request)
    }

    /// [`Model::submit_with`] without its [`Request::wait_for_room`], for a caller that must look
    /// up from that wait.
    #[doc(hidden)]
    pub fn enqueue<'a>(
        &self,
        inputs: impl IntoIterator<Item = impl Input<'a>>,
        options: &Options,
    ) -> Result<Request> {
        let (deployment, inputs) = self.admit(inputs)?;
        let inputs = inputs.into_iter().map(Tensor::into_owned).collect();
        let entry = Waiting::entry(&self.station.tenancy.pool, deployment, inputs, options);
        let (entry, call) = entry.map_err(|error| self.station.reject(error))?;
        let submitter = match options.is_awaited {
            true => Submitter::Awaits,
            false => Submitter::GoesOn,
        };
        let room = self.station.submit(entry, submitter)?;
        let model = self.clone();
        Ok(Request { model, call, room })
    }

    pub fn properties(&self) -> Result<Properties> {
        let (deployment, load_time) = self.station()?.current()?;
        let (fleet, devices) = (deployment.fleet.as_ref(), deployment.devices());
        let auto = deployment.auto.as_ref();
        let losers = auto.iter().flat_map(|auto| auto.losers.clone());
        Ok(Properties {
            name: self.name().to_owned(),
            inputs: deployment.signature.required_inputs().to_vec(),
            outputs: deployment.signature.outputs.clone(),
            config: deployment.config.clone(),
            device_priorities: auto.map_or(&devices, |auto| &auto.candidates).clone(),
            execution_devices: devices,
            passed_over: losers
                .chain(fleet.iter().flat_map(|it| it.set_aside()))
                .collect(),
            optimal_requests: deployment.optimal_requests(),
            load_time,
        })
    }

    /// Waits for at most `timeout` until no better device is being opened, compiled or checked,
    /// and says whether that is so. If no request has come to check a device with, it runs one, on
    /// the first of [`Model::sample_inputs`].
    pub fn wait_until_ready(&self, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        let left = || timeout.saturating_sub(start.elapsed());
        loop {
            let (deployment, _) = self.station()?.current()?;
            let Some(fleet) = &deployment.fleet else {
                return Ok(true);
            };
            match fleet.wait(left()) {
                None => {}
                Some(Readiness::Ready) => return Ok(true),
                Some(Readiness::NeedsInput) if !left().is_zero() => {
                    let mut request = self.submit(&self.sample_inputs()?[0])?;
                    if request.wait_timeout(left()) {
                        request.wait()?;
                    }
                }
                Some(_) => return Ok(false),
            }
        }
    }

    /// Waits as [`Model::wait_until_ready`] does, and gives the device that the model then runs on,
    /// to put tensors on. If `timeout` passes first, the error is [`ErrorKind::Late`].
    pub fn context(&self, timeout: Duration) -> Result<Context> {
        let fail = |kind, message: String| Error::new(kind, message).of_model(self.name());
        if !self.wait_until_ready(timeout)? {
            let message = format!("its device is not ready after {timeout:?}");
            return Err(fail(ErrorKind::Late, message));
        }
        let (deployment, _) = self.station()?.current()?;
        let none = || fail(ErrorKind::Failed, "all its devices are set aside".into());
        Ok(Context {
            device: deployment.main_device().ok_or_else(none)?.to_owned(),
            model: self.clone(),
        })
    }

    /// At least one set of inputs: its config's `samples`, or else one generated from its `shapes`.
    pub fn sample_inputs(&self) -> Result<Vec<Arrays>> {
        let (deployment, _) = self.station()?.current()?;
        let inputs =
            workload::sample_inputs(deployment.signature.required_inputs(), &deployment.config);
        inputs.map_err(|error| Error::from(error).of_model(self.name()))
    }

    pub fn statistics(&self) -> Result<Statistics> {
        Ok(self.station()?.statistics())
    }

    pub fn reset_statistics(&self) {
        _ = self.station().map(Station::reset_statistics);
    }

    /// Starts to time the steps of the requests that start from now on.
    pub fn record(&self, detail: Detail) {
        _ = self.station().map(|station| station.meter.record(detail));
    }

    /// Stops that, and returns what was recorded.
    pub fn take_recording(&self) -> Recording {
        let taken = self.station().map(|station| station.meter.take_recording());
        taken.unwrap_or_default()
    }

    /// The pool, unless this is a forked child, which must take none of the host's locks.
    pub(super) fn pool(&self) -> Result<&Pool> {
        Ok(&self.host.control()?.pool)
    }

    pub(super) fn station(&self) -> Result<&Station> {
        self.pool().map(|_| &*self.station)
    }

    /// What a new request runs on, and its `inputs` checked and in the graph's order.
    fn admit<'a>(
        &self,
        inputs: impl IntoIterator<Item = impl Input<'a>>,
    ) -> Result<(Arc<Deployment>, Vec<Tensor<'a>>)> {
        let (deployment, _) = self.station()?.current()?;
        let inputs = deployment.signature.arrange(inputs);
        Ok((
            deployment,
            inputs.map_err(|error| self.station.reject(error))?,
        ))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.name()).finish()
    }
}
