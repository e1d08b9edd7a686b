//! Running a model on its config's inputs before it is called ready.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coreloom_abi::Tensor;
use coreloom_pool::Signal;
use coreloom_pool::policy::Terms;

use crate::execution::{Deployment, Flight};
use crate::serving::Station;
use crate::{Error, ErrorKind, Result, workload};

/// A reload does not wait longer than this for more urgent work to leave a model a worker,
/// or its accelerator.
const PATIENCE: Duration = Duration::from_secs(1);

/// The inputs to warm up with: each of the `samples`, or one of the `shapes`, or none. Samples
/// that do not fit the model are an error.
pub fn inputs(deployment: &Deployment) -> Result<Vec<Vec<Tensor<'static>>>> {
    let (config, signature) = (&deployment.config, &deployment.signature);
    if config.samples.is_empty() && config.shapes.is_empty() {
        return Ok(Vec::new());
    }
    let sets = match workload::sample_inputs(signature.required_inputs(), config) {
        Err(error) if config.samples.is_empty() => {
            tracing::warn!("{} is not warmed up: {error}", config.path.display());
            Vec::new()
        }
        sets => sets?,
    };
    let arrange = |(index, set)| {
        signature
            .arrange(set)
            .map_err(|error| match config.samples.get(index) {
                Some::<&std::path::PathBuf>(file) => {
                    Error::new(error.kind(), format!("{}: {error}", file.display()))
                }
                None => error,
            })
    };
    sets.iter().enumerate().map(arrange).collect()
}

/// Runs each set of inputs once. A model that cannot take them still loads.
pub fn up(station: &Station, deployment: &Arc<Deployment>, sets: Vec<Vec<Tensor<'static>>>) {
    let starved = || station.statistics().starved_time;
    let (limit, start) = (starved() + PATIENCE, Instant::now());
    for inputs in sets.into_iter().take_while(|_| starved() < limit) {
        let (name, signal) = (station.name.clone(), Signal::for_this_thread());
        let ended = signal.clone();
        let terms = Terms::new(deployment.config.priority, None, 0);
        let flight = Flight::new(deployment.clone(), terms, move |_, outputs| {
            if let Err(error) = outputs {
                tracing::warn!("model {name:?} is not warmed up: {error}");
            }
            ended.set();
        });
        flight.begin(inputs, false);
        let is_held_up = || start.elapsed() >= PATIENCE && flight.is_held_up();
        while !signal.is_set() {
            let soon = Instant::now() + PATIENCE / 4;
            station.tenancy.pool.wait(&signal, Some(soon));
            if starved() >= limit || is_held_up() {
                flight.stop(Error::new(
                    ErrorKind::Cancelled,
                    "more urgent work has its CPUs or its device",
                ));
            }
        }
    }
}
