//! The environment variables that override a config.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use coreloom_abi::CpuSet;

use super::ConfigError;

/// What the environment says. The default says nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Environment {
    /// `CORELOOM_CPUS`, which takes the place of the config's `cpus`.
    pub cpus: Option<CpuSet>,
    /// Each `CORELOOM_MODEL_<NAME>_CPUS`, by the whole name of the variable.
    pub model_cpus: BTreeMap<String, CpuSet>,
    /// Where plugins are looked for: `CORELOOM_PLUGIN_PATH`.
    pub plugin_path: Vec<PathBuf>,
}

impl Environment {
    /// The environment of this process.
    pub fn from_process() -> Result<Self, ConfigError> {
        Self::from_variables(std::env::vars_os())
    }

    /// An empty variable counts as unset.
    pub fn from_variables(
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Self, ConfigError> {
        let mut environment = Self::default();
        for (name, value) in variables {
            let (name, value) = (name.into(), value.into());
            let (name, text) = (name.to_string_lossy(), value.to_string_lossy());
            let cpus = || {
                let fail = |error| ConfigError::new(format!("{name}={text}: {error}"));
                text.parse::<CpuSet>().map_err(fail)
            };
            match name.strip_prefix("CORELOOM_") {
                _ if text.trim().is_empty() => {}
                Some("CPUS") => environment.cpus = Some(cpus()?),
                Some("PLUGIN_PATH") => {
                    let folders = std::env::split_paths(&value);
                    environment.plugin_path = folders.filter(|f| *f != PathBuf::new()).collect();
                }
                Some(rest) if rest.starts_with("MODEL_") && rest.ends_with("_CPUS") => {
                    environment.model_cpus.insert(name.to_string(), cpus()?);
                }
                _ => {}
            }
        }
        Ok(environment)
    }

    /// The variable that overrides the place of the model `name`.
    pub(crate) fn model_variable(name: &str) -> String {
        let letter = |c: char| match c.is_ascii_alphanumeric() {
            true => c.to_ascii_uppercase(),
            false => '_',
        };
        let name: String = name.chars().map(letter).collect();
        format!("CORELOOM_MODEL_{name}_CPUS")
    }
}
