//! Which of an `Auto` model's candidates run it, and why the others do not.

use std::sync::Arc;

use coreloom_abi::{Error, Result};

use super::models::{Loader, Subject};
use super::{Device, PartitionPlan};
use crate::config::{ByteSize, Hint};

/// What `Auto` chose for one model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AutoPlan {
    /// Every candidate, best first.
    pub candidates: Vec<String>,
    /// Those that can run the model, best first. There is at least one.
    pub routes: Vec<Route>,
    /// Each of the others, with the reason.
    pub losers: Vec<(String, String)>,
    /// In a running host, those that are judged once they have been opened. Best first.
    pub(crate) unopened: Vec<Arc<Device>>,
}

/// A whole model on one candidate, with what that lacks on the default devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    pub device: Arc<Device>,
    pub partitions: Arc<[PartitionPlan]>,
}

/// A device that `Auto` may choose, or why it cannot.
#[derive(Clone)]
pub struct Contender {
    pub name: String,
    pub device: Result<Arc<Device>, String>,
    /// Nothing is to be asked of it yet, so that it adds nothing to the time of loading.
    pub is_deferred: bool,
}

/// What one `Auto` model chooses from.
#[derive(Clone)]
pub struct Field {
    /// Best first.
    pub contenders: Vec<Contender>,
    /// The default devices, which take what a contender lacks.
    pub helpers: Vec<Arc<Device>>,
}

impl AutoPlan {
    /// What became of each candidate, in sentences.
    pub fn reasons(&self, hint: Hint) -> Vec<String> {
        let reason = |name: &String| {
            let rank = self.routes.iter().position(|it| it.device.name == *name);
            let lost = self.losers.iter().find(|(loser, _)| loser == name);
            let fate = match (lost, rank, hint) {
                (Some((_, why)), ..) => format!("lost: {why}"),
                (_, None, _) => "is judged once it has been opened".to_owned(),
                (_, _, Hint::CumulativeThroughput) => "runs a replica".to_owned(),
                (_, Some(0), _) => "is chosen".to_owned(),
                _ => "is in reserve, behind a better candidate".to_owned(),
            };
            let adapter = rank.and_then(|rank| self.routes[rank].device.scout.look().ok());
            match adapter.filter(|it| !it.name.is_empty()) {
                Some(it) if it.is_software => {
                    format!("Auto: {name:?} {fate} ({}, a software adapter)", it.name)
                }
                Some(it) => format!("Auto: {name:?} {fate} ({})", it.name),
                None => format!("Auto: {name:?} {fate}"),
            }
        };
        self.candidates.iter().map(reason).collect()
    }

    fn has_judged(&self, name: &str) -> bool {
        let routes = self.routes.iter().map(|route| &route.device);
        let routes = routes.chain(&self.unopened).map(|device| &device.name);
        let mut judged = routes.chain(self.losers.iter().map(|(loser, _)| loser));
        judged.any(|it| it == name)
    }
}

impl Loader {
    /// Finds the model's device, or all of them under `CumulativeThroughput`. Call it for the
    /// most urgent models first.
    pub(super) fn choose(&mut self, subject: &Subject, field: &Field) -> Result<AutoPlan> {
        let mut plan = AutoPlan::default();
        for contender in &field.contenders {
            plan.candidates.push(contender.name.clone());
            if plan.routes.is_empty() || subject.config.hint == Hint::CumulativeThroughput {
                self.judge(&mut plan, subject, field, contender);
            }
        }
        // The CPU has lost, so loading must wait for the others after all.
        if plan.routes.is_empty() && !plan.unopened.is_empty() {
            let mut field = field.clone();
            (field.contenders.iter_mut()).for_each(|it| it.is_deferred = false);
            return self.choose(subject, &field);
        }
        // With nothing else left, it shares the least of the devices that others have.
        for contender in field.contenders.iter().rev() {
            if plan.routes.is_empty() && self.holder(subject, contender).is_some() {
                plan.losers.retain(|(loser, _)| *loser != contender.name);
                self.try_out(&mut plan, subject, field, contender);
            }
        }
        if !plan.routes.is_empty() {
            return Ok(plan);
        }
        let reasons = plan.reasons(subject.config.hint).join("\n");
        let message = format!("no candidate of `Auto` can run it\n{reasons}");
        Err(Error::new(message))
    }

    /// Judges the candidates that [`Loader::choose`] did not need. Call it when every model has
    /// its device, so that a reserve takes no memory from a first choice.
    pub(super) fn add_reserves(&mut self, plan: &mut AutoPlan, subject: &Subject, field: &Field) {
        for contender in &field.contenders {
            if !plan.has_judged(&contender.name) {
                self.judge(plan, subject, field, contender);
            }
        }
    }

    /// Keeps the engines of `partitions` from the `Auto` of less urgent models.
    pub(super) fn hold(&mut self, subject: &Subject, partitions: &[PartitionPlan]) {
        let devices = partitions.iter().flat_map(|part| &part.devices);
        for device in devices.filter(|device| device.is_engine()) {
            let holder = (subject.config.priority, subject.name.to_owned());
            self.holders.entry(device.name.clone()).or_insert(holder);
        }
    }

    /// The more urgent model that has `contender`.
    fn holder(&self, subject: &Subject, contender: &Contender) -> Option<&str> {
        let (priority, name) = self.holders.get(&contender.name)?;
        (*priority > subject.config.priority).then_some(name)
    }

    fn judge(&mut self, plan: &mut AutoPlan, subject: &Subject, field: &Field, it: &Contender) {
        match self.holder(subject, it).filter(|_| !field.helps(&it.name)) {
            Some(holder) => {
                let why = format!("the more urgent model {holder:?} has it");
                plan.losers.push((it.name.clone(), why));
            }
            None if it.is_deferred => plan.unopened.extend(it.device.clone()),
            None => self.try_out(plan, subject, field, it),
        }
    }

    fn try_out(&mut self, plan: &mut AutoPlan, subject: &Subject, field: &Field, it: &Contender) {
        let device = it.device.clone().map_err(Error::new);
        match device.and_then(|device| self.route(subject, field, device)) {
            Ok(route) => plan.routes.push(route),
            Err(error) => plan.losers.push((it.name.clone(), error.message)),
        }
    }

    fn route(&mut self, subject: &Subject, field: &Field, device: Arc<Device>) -> Result<Route> {
        let helpers = field.helpers.iter().filter(|it| it.name != device.name);
        let devices: Vec<_> = std::iter::once(&device).chain(helpers).cloned().collect();
        // A default device is a fair choice even if the other one does all the work.
        let must_use_first = !field.helps(&device.name);
        match self.split(subject, &devices, must_use_first)? {
            Some(partitions) => Ok(Route { device, partitions }),
            None => Err(self.why_idle(subject, &device)?),
        }
    }

    /// Why the partitioner gave `device` nothing.
    fn why_idle(&self, subject: &Subject, device: &Arc<Device>) -> Result<Error> {
        let it = self.candidate(device, &subject.graph, false)?;
        let is_listed = |op: &String| {
            (it.supported_ops.is_empty() || it.supported_ops.contains(op))
                && !it.unsupported_ops.contains(op)
        };
        let mut nodes = subject.graph.nodes.iter().zip(&it.verdicts);
        if !nodes.any(|(node, verdict)| verdict.is_ok() && is_listed(&node.qualified_op())) {
            return Ok(Error::new("it takes none of the model's operators"));
        }
        let mut message = "no part of the model is worth moving to it".to_owned();
        if let Some(left) = it.memory_bytes {
            message += &format!(" and fits the {} left of its `memory`", ByteSize(left));
        }
        Ok(self.name_occupants(Error::new(message), std::slice::from_ref(device)))
    }
}

impl Field {
    fn helps(&self, name: &str) -> bool {
        self.helpers.iter().any(|helper| helper.name == name)
    }
}
