//! The requests that `bench` would send a model: their shapes, and when they are due.

use coreloom_abi::{Error, Result};
use coreloom_host::config::Traffic;
use coreloom_host::plan::ModelPlan;
use coreloom_host::queue::Rows;
use coreloom_host::workload::{Arrivals, draws, sample_inputs};
use coreloom_pool::policy::Nanos;

use crate::Settings;
use crate::clock::nanos;

/// More would take many minutes to simulate, and are most likely a slip in `traffic`.
const MAX_REQUESTS: f64 = 1e8;

/// The shape of each of a model's inputs, in the graph's order.
pub(crate) type Shapes = Vec<Vec<usize>>;

pub(crate) struct Sample {
    /// Its place among its model's samples.
    pub number: usize,
    pub shapes: Shapes,
    /// What it adds to a batch.
    pub rows: Option<Rows>,
}

/// One for each of a model's `samples`, or else the one that its `shapes` describe.
pub(crate) fn samples(model: &ModelPlan) -> Result<Vec<Sample>> {
    let all = match (&model.input_shapes, model.config.samples.is_empty()) {
        (Some(shapes), true) => vec![shapes.clone()],
        _ => read_shapes(model)?,
    };
    let sample = |(number, shapes): (usize, &Shapes)| Sample {
        number,
        shapes: shapes.clone(),
        rows: rows(shapes, &all),
    };
    Ok(all.iter().enumerate().map(sample).collect())
}

fn read_shapes(model: &ModelPlan) -> Result<Vec<Shapes>> {
    let inputs: Vec<_> = (model.graph.required_inputs().iter())
        .map(|&id| model.graph[id].clone())
        .collect();
    let mut all = Vec::new();
    for (arrays, path) in sample_inputs(&inputs, &model.config)?
        .iter()
        .zip(&model.config.samples)
    {
        let shape = |name: &String| match arrays.iter().find(|(own, _)| own == name) {
            Some((_, tensor)) => Ok(tensor.shape().to_vec()),
            None => Err(Error::new(format!("{} has no {name:?}", path.display()))),
        };
        let required = inputs.iter().map(|input| shape(&input.name));
        let defaults = (model.graph.defaults.iter()).map(|it| Ok(it.shape().to_vec()));
        all.push(required.chain(defaults).collect::<Result<_>>()?);
    }
    Ok(all)
}

/// Requests can be merged if their inputs agree on axis 0, and differ on no other.
fn rows(shapes: &Shapes, all: &[Shapes]) -> Option<Rows> {
    let count = *shapes.first()?.first()?;
    let is_alike = |other: &Shapes| {
        other
            .iter()
            .zip(shapes)
            .all(|(a, b)| a.get(1..) == b.get(1..))
    };
    let kind = all.iter().position(is_alike)? as u64;
    let has_rows = count > 0 && shapes.iter().all(|shape| shape.first() == Some(&count));
    has_rows.then_some(Rows { count, kind })
}

/// The application's side of one model.
pub(crate) struct Sender<'a> {
    draws: Box<dyn Iterator<Item = &'a Sample> + 'a>,
    /// `None` if it sends a request whenever another has ended.
    arrivals: Option<Arrivals>,
    /// When its next request is due, if it has arrivals. That may be long past.
    due: Option<Nanos>,
    /// It waits for room in the queue.
    pub is_held_up: bool,
    /// If it saturates, how many requests it keeps in flight at present.
    pub callers: usize,
    /// The sample that engines are checked and priced with.
    pub first: &'a Sample,
}

impl<'a> Sender<'a> {
    pub fn new(
        name: &str,
        traffic: Traffic,
        samples: &'a [Sample],
        settings: &Settings,
    ) -> Result<Self> {
        let per_second = match traffic {
            Traffic::Poisson { per_second } => per_second,
            Traffic::Periodic { every } => every.as_secs_f64().recip(),
            _ => 0.0,
        };
        let requests = per_second * settings.duration.as_secs_f64();
        if requests > MAX_REQUESTS {
            return Err(Error::new(format!(
                "its `traffic` comes to {requests:.0} requests, and at most {MAX_REQUESTS} \
                 are simulated"
            )));
        }
        Ok(Self {
            draws: Box::new(draws(samples, name, settings.seed)),
            arrivals: Arrivals::new(traffic, name, settings.seed),
            due: None,
            is_held_up: false,
            callers: 0,
            first: &samples[0],
        })
    }

    pub fn saturates(&self) -> bool {
        self.arrivals.is_none()
    }

    /// Moves on to the next arrival, and says when that is.
    pub fn next_due(&mut self) -> Option<Nanos> {
        self.due = self.arrivals.as_mut()?.next().map(nanos);
        self.due
    }

    /// The request that is due, and since when.
    pub fn send(&mut self, now: Nanos) -> (&'a Sample, Nanos) {
        let sample = self.draws.next().expect("draws are endless");
        (sample, self.due.unwrap_or(now))
    }
}
