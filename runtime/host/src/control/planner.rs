//! Making a running host's plans, from what it remembers of files, devices and variables.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use coreloom_abi::CpuSet;
use coreloom_topology::{LimitsReader, Topology};

use super::files::{Files, Reread};
use crate::config::Environment;
use crate::plan::{Adapters, Policy};
use crate::plugins::Plugins;
use crate::{Config, Plan, Result, Setup, threads};

/// A mask is suspect if it allows at most one in so many CPUs.
const NARROW: usize = 4;

/// Makes plans for the machine as it is now.
pub struct Planner {
    plugins: Plugins,
    environment: Environment,
    /// The models' variables that have never matched a model, and whether that has been said.
    unmatched: BTreeMap<String, bool>,
    pub topology: Topology,
    /// False if the topology is assumed.
    pub is_live: bool,
    pub files: Files,
    pub adapters: Adapters,
}

/// A plan, and how long its models took to read.
pub struct Draft {
    pub plan: Plan,
    pub reading_time: Duration,
}

impl Planner {
    pub fn new(setup: Setup, policy: Policy) -> Result<Self> {
        let environment = (setup.environment).map_or_else(Environment::from_process, Ok)?;
        let variables = environment.model_cpus.keys();
        Ok(Self {
            plugins: setup.plugins,
            unmatched: variables.map(|name| (name.clone(), false)).collect(),
            environment,
            is_live: setup.topology.is_none(),
            topology: setup.topology.unwrap_or_else(Topology::live),
            files: Files::default(),
            adapters: Adapters::new(policy),
        })
    }

    /// Reads and plans `config` on the CPUs that loading may use.
    pub fn draft(
        &mut self,
        config: &Config,
        reread: Reread,
        before: Option<&Plan>,
    ) -> Result<Draft> {
        let start = Instant::now();
        let environment = self.environment_for(config, reread);
        if matches!(reread, Reread::Changed) {
            self.adapters.forget_failures();
        }
        // One model can come or go even while the others' demands cannot be met.
        let reduced = before.filter(|plan| {
            !matches!(reread, Reread::Changed)
                && plan.solver.place(&self.topology.machine()).is_err()
        });
        let reduced = reduced.map(|plan| &plan.placement);
        let plan = threads::on_cpus(&self.loading_cpus(config, before), || {
            let (known, stamps) = self.files.survey(config, reread);
            let plan = Plan::revised(
                config,
                &self.plugins,
                &environment,
                &self.topology,
                (&known, &mut self.adapters),
                reduced,
            )?;
            self.files.remember(&plan, stamps);
            Ok(plan)
        })?;
        let reading_time = start.elapsed();
        Ok(Draft { plan, reading_time })
    }

    /// Leaves out the variables that match no model of `config` and are no mistake: those whose
    /// model has been unloaded, and those whose model may yet be loaded on its own.
    fn environment_for(&mut self, config: &Config, reread: Reread) -> Environment {
        let names = config.models.keys();
        let matched: Vec<String> = names.map(|it| Environment::model_variable(it)).collect();
        (self.unmatched).retain(|variable, _| !matched.contains(variable));
        let mut environment = self.environment.clone();
        let names_all_models = matches!(reread, Reread::Changed) && !matched.is_empty();
        environment.model_cpus.retain(|variable, _| {
            matched.contains(variable)
                || (names_all_models && self.unmatched.contains_key(variable))
        });
        if !names_all_models && !matched.is_empty() {
            for (variable, is_said) in &mut self.unmatched {
                if !std::mem::replace(is_said, true) {
                    tracing::warn!("{variable} has no effect so far: no model has that name");
                }
            }
        }
        environment
    }

    /// OpenMP can bind the main thread before we start, and its mask then looks like the machine.
    pub fn warn_of_a_narrow_mask(&self, config: &Config, limits: &LimitsReader) {
        let (allowed, offered) = (self.topology.machine().allowed(), limits.without_mask());
        let is_meant = config.cpus.is_some() || self.environment.cpus.is_some();
        if !is_meant && allowed.len() * NARROW <= offered.len() {
            tracing::warn!(
                "the process's affinity mask allows only the CPUs {allowed} of {offered}. If that \
                 is meant, say so with `cpus`; if a library bound the main thread, as OpenMP does \
                 under OMP_PROC_BIND, start the host before it"
            );
        }
    }

    /// The best guess at `host_cpus` before the placement is known.
    fn loading_cpus(&self, config: &Config, before: Option<&Plan>) -> CpuSet {
        let limits = [
            self.environment.cpus.as_ref().or(config.cpus.as_ref()),
            config.host_cpus.as_ref(),
            before.map(|plan| &plan.placement.host_cpus),
        ];
        let narrow = |cpus: CpuSet, limit: &CpuSet| match cpus.is_disjoint(limit) {
            true => cpus,
            false => &cpus & limit,
        };
        let allowed = self.topology.machine().allowed();
        limits.into_iter().flatten().fold(allowed, narrow)
    }
}
