//! Refusing weights that would leave a more urgent model no room for a request.

use std::cmp::Reverse;
use std::collections::HashSet;

use coreloom_abi::Tensor;

use super::apply::blame;
use super::layouts::Layouts;
use crate::config::ByteSize;
use crate::execution::{Compiler, Signature};
use crate::plan::ModelPlan;
use crate::{Error, ErrorKind, Plan, Result, npy};

/// What a plan's models need of its memory budget.
pub struct Budget<'a> {
    plan: &'a Plan,
    limit: u64,
    /// The most urgent first, each with the working memory that less urgent ones must leave it.
    models: Vec<(&'a str, Option<u64>)>,
}

impl<'a> Budget<'a> {
    /// `None` if the plan has no limit, or no model.
    pub fn new(plan: &'a Plan) -> Option<Self> {
        let limit = plan.memory_bytes?;
        let priority = |name: &str| plan.models[name].config.priority;
        let mut names: Vec<&str> = plan.models.keys().map(String::as_str).collect();
        names.sort_by_key(|name| Reverse(priority(name)));
        let lowest = priority(names.last()?);
        let with_need = |name: &'a str| {
            let need = (priority(name) > lowest).then(|| working_bytes(plan, name));
            (name, need.flatten())
        };
        Some(Self {
            plan,
            limit,
            models: names.into_iter().map(with_need).collect(),
        })
    }

    /// Goes by the devices' estimates for what is not compiled yet. That must also fit beside
    /// the weights that are `booked` now, since those that it replaces go only later.
    pub fn check(&self, compiler: &Compiler, layouts: &Layouts, booked: u64) -> Result<()> {
        let (plan, limit) = (self.plan, self.limit);
        let priority = |name: &str| plan.models[name].config.priority;
        let (mut counted, mut settled, mut peak) = (HashSet::new(), 0u64, booked);
        let mut room: Option<(u64, &str)> = None;
        for equals in self.models.chunk_by(|a, b| priority(a.0) == priority(b.0)) {
            for &(name, _) in equals {
                let class = |device: &str| layouts.engine_class(name, device);
                let (compiled, to_come) = compiler.weigh(plan, name, class, &mut counted);
                let own = compiled.saturating_add(to_come);
                (settled, peak) = (settled.saturating_add(own), peak.saturating_add(to_come));
                let total = if to_come > 0 { peak } else { settled };
                if total.saturating_add(room.map_or(0, |(bytes, _)| bytes)) > limit {
                    return Err(blame(plan, name, self.refusal(own, total, room)));
                }
            }
            let needs = equals
                .iter()
                .filter_map(|&(name, need)| Some((need?, name)));
            // What does not fit anyway is no fault of those that follow.
            room = needs
                .filter(|(bytes, _)| bytes.saturating_add(settled) <= limit)
                .chain(room)
                .max();
        }
        Ok(())
    }

    fn refusal(&self, own: u64, total: u64, room: Option<(u64, &str)>) -> Error {
        let [own, total, limit] = [own, total, self.limit].map(ByteSize);
        let mut message = format!(
            "with its {own} of weights, weights take {total} of the memory budget of {limit}"
        );
        if let Some((bytes, name)) = room {
            let bytes = ByteSize(bytes);
            message += &format!(", and a request of the more urgent {name:?} needs {bytes} more");
        }
        Error::new(ErrorKind::OutOfMemory, message)
    }
}

/// What a request of a model's `shapes` or its largest sample needs, if its devices can tell.
fn working_bytes(plan: &Plan, name: &str) -> Option<u64> {
    let model = &plan.models[name];
    let given = (model.input_shapes.clone()).filter(|_| !model.config.shapes.is_empty());
    let shapes = given.into_iter().chain(largest_sample(model));
    let described = shapes.filter_map(|shapes| plan.describe(name, &shapes).ok());
    let parts = described.flatten().flatten();
    parts.map(|part| part.working_bytes).max()
}

/// Its inputs' shapes. A sample that cannot be used is reported by the warming up.
fn largest_sample(model: &ModelPlan) -> Option<Vec<Vec<usize>>> {
    let signature = Signature::new(&model.graph);
    let read = |path| signature.arrange(npy::read_npz(path).ok()?).ok();
    let size = |inputs: &Vec<Tensor>| inputs.iter().map(|it| it.as_bytes().len()).sum::<usize>();
    let samples = model.config.samples.iter().filter_map(read);
    let largest = samples.max_by_key(size)?;
    Some(largest.iter().map(|it| it.shape().to_vec()).collect())
}
