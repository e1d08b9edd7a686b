//! Tries one combination of alternatives: asks each placer in turn, and checks every answer.

use std::collections::BTreeMap;
use std::time::Duration;

use coreloom_abi::{CpuSet, Demand, Grant, Hold, Holder, Load, PlaceRequest};

use super::ceiling::Ceiling;
use super::tenant::{Alternative, Tenant};
use super::{Moment, Placement, quota};
use crate::config::{Config, ConfigError};
use crate::plugins::Opened;

/// A placer that asks for less would keep the host busy placing.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);
/// How many holders a refusal names.
const MAX_NAMED: usize = 8;

/// All that a placement depends on.
pub struct Question<'a> {
    pub config: &'a Config,
    pub ceiling: &'a Ceiling,
    pub tenants: &'a [Tenant],
    pub previous: &'a Placement,
    pub moment: &'a Moment,
}

/// For each tenant, the alternative to try, or `None` to leave it out.
pub type Choices = [Option<usize>];

/// A tenant, and the placer that it is trying.
type Asker<'a> = (usize, &'a Opened);

/// A demand that cannot be met, which is nobody's fault.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub tenant: usize,
    pub alternative: usize,
    pub reason: String,
}

/// The state of a round, and at its end the result.
pub struct Round<'a> {
    question: &'a Question<'a>,
    choices: Vec<Option<usize>>,
    /// By tenant. A member of a pool has a copy of the pool's.
    pub grants: Vec<Option<Grant>>,
    /// A round with any refusal has failed.
    pub refusals: Vec<Refusal>,
    pub again_after: Option<Duration>,
    holders: Vec<Holder>,
    /// The CPUs of all the holders, and the whole cores of those that do not share.
    taken: CpuSet,
    exclusive: CpuSet,
}

impl<'a> Round<'a> {
    /// An error is a placer's fault, which no other combination would excuse.
    pub fn run(question: &'a Question<'a>, choices: &Choices) -> Result<Self, ConfigError> {
        let mut round = Self {
            question,
            choices: choices.to_vec(),
            grants: vec![None; choices.len()],
            refusals: Vec::new(),
            again_after: None,
            holders: Vec::new(),
            taken: CpuSet::new(),
            exclusive: CpuSet::new(),
        };
        if !question.ceiling.host_cpus.is_empty() {
            round.hold(
                "host_cpus".into(),
                &question.ceiling.host_cpus,
                Hold::Shared,
            );
        }
        for askers in round.by_placer().values() {
            if round.refusals.is_empty() {
                round.ask(askers)?;
            }
        }
        if round.refusals.is_empty() {
            round.join_pools();
            round.check_devices();
        }
        if round.refusals.is_empty()
            && let Some((tenant, reason)) = quota::shortage(question, &round)
        {
            round.refuse(tenant, reason);
        }
        Ok(round)
    }

    /// The alternative that `tenant` is trying.
    pub fn choice(&self, tenant: usize) -> Option<&'a Alternative> {
        Some(&self.question.tenants[tenant].alternatives[self.choices[tenant]?])
    }

    /// The pool that `tenant` is trying to join.
    pub fn pool_of(&self, tenant: usize) -> Option<usize> {
        let Alternative::Pool(name) = self.choice(tenant)? else {
            return None;
        };
        let mut tenants = self.question.tenants.iter();
        tenants.position(|other| other.is_pool && other.name == *name)
    }

    /// The tenants of each placer, in the order of asking.
    fn by_placer(&self) -> BTreeMap<(Option<i32>, &'a str), Vec<Asker<'a>>> {
        let mut placers = BTreeMap::<_, Vec<_>>::new();
        for tenant in 0..self.choices.len() {
            if let Some(Alternative::Placer(opened)) = self.choice(tenant) {
                let library = opened.instance.library();
                let askers = placers.entry((library.precedence(), library.name()));
                askers.or_default().push((tenant, opened));
            }
        }
        placers
    }

    fn ask(&mut self, askers: &[Asker]) -> Result<(), ConfigError> {
        let Question {
            ceiling, moment, ..
        } = self.question;
        let mut request = PlaceRequest::new(ceiling.machine.clone());
        request.free = self.free();
        request.shareable = &ceiling.allowed - &self.exclusive;
        request.holders = self.holders.clone();
        (request.now, request.cpu_use) = (moment.now, moment.cpu_use.clone());
        for &(index, opened) in askers {
            let tenant = &self.question.tenants[index];
            let usable = tenant.usable(&ceiling.allowed);
            let mut demand = Demand::new(tenant.label(), &opened.instance, usable);
            (demand.priority, demand.hint) = (tenant.priority, tenant.hint);
            demand.streams = tenant.streams.map(|streams| streams as u32);
            demand.load = self.load(index);
            if let Some(before) = tenant.allotment_in(self.question.previous) {
                demand.previous = before.granted.clone();
            }
            request.demands.push(demand);
        }

        let answer = askers[0].1.instance.library().place(&request);
        let answer = answer.map_err(|error| self.fault(askers[0], format!("failed: {error}")))?;
        let wait = answer.again_after.map(|wait| wait.max(SHORTEST_WAIT));
        self.again_after = wait.into_iter().chain(self.again_after).min();
        let mut refused = Vec::new();
        for (&asker, grant) in askers.iter().zip(answer.grants) {
            match grant {
                Ok(grant) => self.accept(asker, grant)?,
                Err(reason) => refused.push((asker.0, reason)),
            }
        }
        for (tenant, reason) in refused {
            self.refuse(tenant, format!("{reason}; {}", self.who_has_what()));
        }
        Ok(())
    }

    /// A model's own load, or that of a pool's members.
    fn load(&self, index: usize) -> Load {
        let Question {
            tenants, moment, ..
        } = self.question;
        let own = |tenant: usize| moment.loads.get(&tenants[tenant].name).copied();
        if !tenants[index].is_pool {
            return own(index).unwrap_or_default();
        }
        let members = (0..tenants.len()).filter(|&tenant| self.pool_of(tenant) == Some(index));
        members
            .filter_map(own)
            .fold(Load::default(), |mut all, load| {
                all.queued += load.queued;
                all.running += load.running;
                all.completed += load.completed;
                (all.p50, all.p99) = (all.p50.max(load.p50), all.p99.max(load.p99));
                all
            })
    }

    fn accept(&mut self, asker: Asker, grant: Grant) -> Result<(), ConfigError> {
        let tenant = &self.question.tenants[asker.0];
        if let Some(offence) = self.offence(&grant) {
            let message = format!("gave an illegal answer: {tenant} would get {offence}");
            return Err(self.fault(asker, message));
        }
        self.hold(tenant.label(), &grant.cpus, grant.hold);
        self.grants[asker.0] = Some(grant);
        Ok(())
    }

    /// What makes `grant` illegal, if anything.
    fn offence(&self, grant: &Grant) -> Option<String> {
        let Ceiling {
            machine, allowed, ..
        } = self.question.ceiling;
        if grant.cpus.is_empty() {
            return Some("no CPUs".to_owned());
        }
        if !grant.cpus.is_subset(allowed) {
            let outside = &grant.cpus - allowed;
            return Some(format!(
                "{outside}, outside the allowed CPUs, which are {allowed}"
            ));
        }
        let misfit = |stream: &&CpuSet| stream.is_empty() || !stream.is_subset(&grant.cpus);
        if let Some(stream) = grant.streams.iter().find(misfit) {
            return Some(format!(
                "the stream {stream:?}, which is no part of its CPUs"
            ));
        }
        let shares = grant.hold == Hold::Shared;
        let (claim, closed) = match shares {
            true => (grant.cpus.clone(), &self.exclusive),
            false => (machine.with_siblings(&grant.cpus), &self.taken),
        };
        if claim.is_disjoint(closed) {
            return None;
        }
        let mut rivals = self
            .holders
            .iter()
            .filter(|h| !shares || h.hold == Hold::Exclusive);
        let rival = rivals.find(|rival| !rival.cpus.is_disjoint(&claim))?;
        Some(format!(
            "{}, but {} on the same cores",
            grant.cpus,
            describe(rival)
        ))
    }

    fn hold(&mut self, name: String, cpus: &CpuSet, hold: Hold) {
        let cpus = match hold {
            Hold::Shared => cpus.clone(),
            Hold::Exclusive | Hold::Lent => self.question.ceiling.machine.with_siblings(cpus),
        };
        self.taken |= &cpus;
        if hold == Hold::Exclusive {
            self.exclusive |= &cpus;
        }
        self.holders.push(Holder::new(name, cpus, hold));
    }

    fn join_pools(&mut self) {
        for tenant in 0..self.choices.len() {
            if let Some(pool) = self.pool_of(tenant) {
                self.grants[tenant] = self.grants[pool].clone();
            }
        }
    }

    fn check_devices(&mut self) {
        for (index, tenant) in self.question.tenants.iter().enumerate() {
            let Some(grant) = &self.grants[index] else {
                continue;
            };
            let mut devices = tenant.limited_devices();
            if let Some((device, cpus)) = devices.find(|(_, cpus)| cpus.is_disjoint(&grant.cpus)) {
                let got = &grant.cpus;
                let reason =
                    format!("it would get {got}, but its device {device:?} has cpus {cpus:?}");
                self.refuse(index, reason);
            }
        }
    }

    fn free(&self) -> CpuSet {
        &self.question.ceiling.allowed - &self.taken
    }

    fn who_has_what(&self) -> String {
        let mut parts: Vec<String> = self.holders.iter().take(MAX_NAMED).map(describe).collect();
        if self.holders.len() > MAX_NAMED {
            parts.push(format!(
                "{} more have others",
                self.holders.len() - MAX_NAMED
            ));
        }
        parts.push(match self.free() {
            free if free.is_empty() => "no CPU is free".to_owned(),
            free => format!("free: {free}"),
        });
        parts.join(", ")
    }

    fn refuse(&mut self, tenant: usize, reason: String) {
        self.refusals.push(Refusal {
            tenant,
            alternative: self.choices[tenant].unwrap_or_default(),
            reason,
        });
    }

    fn fault(&self, (tenant, opened): Asker, what: String) -> ConfigError {
        let Question {
            config, tenants, ..
        } = self.question;
        let message = format!("the scheduler {} {what}", opened.choice.name());
        config.error_in_choice(&tenants[tenant].keys(), &opened.choice, None, message)
    }
}

fn describe(holder: &Holder) -> String {
    let verb = if holder.hold == Hold::Shared {
        "has"
    } else {
        "holds"
    };
    format!("{:?} {verb} {}", holder.name, holder.cpus)
}
