//! The CPUs that a host may use at all, and those that it keeps for itself.

use coreloom_abi::{CpuSet, Machine};

use crate::config::{Config, ConfigError};

/// A machine as one host sees it.
pub struct Ceiling {
    /// Only CPUs inside both `inherited` and the config's `cpus` are allowed.
    pub machine: Machine,
    pub allowed: CpuSet,
    /// What the process's mask and cpuset allow.
    pub inherited: CpuSet,
    /// The name of the setting that narrowed it.
    pub narrowed_by: &'static str,
    /// Empty unless the config has `host_cpus`.
    pub host_cpus: CpuSet,
    pub notes: Vec<String>,
}

/// What to do with a setting that names CPUs which the process may not use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    Fail,
    /// They were taken from a running host, which goes on with the rest.
    Tolerate,
}

impl Ceiling {
    pub fn new(
        machine: &Machine,
        config: &Config,
        from_environment: Option<&CpuSet>,
        missing: Missing,
    ) -> Result<Self, ConfigError> {
        let mut ceiling = Self {
            machine: machine.clone(),
            allowed: machine.allowed(),
            inherited: machine.allowed(),
            narrowed_by: from_environment.map_or("`cpus`", |_| "CORELOOM_CPUS"),
            host_cpus: CpuSet::new(),
            notes: Vec::new(),
        };
        if ceiling.allowed.is_empty() {
            return Err(ConfigError::new("the machine allows no CPU"));
        }
        let cpus = from_environment.or(config.cpus.as_ref());
        if let Some(problem) = cpus.and_then(|cpus| ceiling.narrow(cpus).err()) {
            match (missing, from_environment) {
                (Missing::Tolerate, _) => ceiling.notes.push(problem),
                (Missing::Fail, Some(_)) => return Err(ConfigError::new(problem)),
                (Missing::Fail, None) => return Err(config.error_at(&["cpus"], problem)),
            }
        }
        let host_cpus = config.host_cpus.as_ref();
        if let Some(problem) = host_cpus.and_then(|cpus| ceiling.keep_for_host(cpus).err()) {
            match missing {
                Missing::Tolerate => ceiling.notes.push(problem),
                Missing::Fail => return Err(config.error_at(&["host_cpus"], problem)),
            }
        }
        Ok(ceiling)
    }

    /// A ceiling may be higher than the machine, as long as something is left under both.
    fn narrow(&mut self, cpus: &CpuSet) -> Result<(), String> {
        let (setting, inherited) = (self.narrowed_by, &self.inherited);
        if cpus.is_disjoint(inherited) {
            return Err(format!(
                "{setting} is {cpus:?}, which has none of the CPUs that the process may use: \
                 {inherited}"
            ));
        }
        self.allowed = cpus & inherited;
        self.notes.push(match cpus.is_subset(inherited) {
            true => format!("{setting} keeps the host to {cpus}"),
            false => format!(
                "{setting} is {cpus}, of which the process may use {}",
                self.allowed
            ),
        });
        for cpu in &mut self.machine.cpus {
            cpu.allowed = self.allowed.contains(cpu.id);
        }
        Ok(())
    }

    fn keep_for_host(&mut self, cpus: &CpuSet) -> Result<(), String> {
        self.host_cpus = cpus & &self.allowed;
        match cpus - &self.allowed {
            _ if cpus.is_empty() => Err("`host_cpus` names no CPU".to_owned()),
            outside if outside.is_empty() => Ok(()),
            outside => Err(format!(
                "`host_cpus` has {outside}, outside the allowed CPUs, which are {}",
                self.allowed
            )),
        }
    }
}
