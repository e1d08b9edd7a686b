//! Opens the config's devices and the default ones, and finds those that each model may use.

use std::collections::BTreeMap;
use std::sync::Arc;

use coreloom_abi::options;
use coreloom_graph::check_operator_name;

use super::Device;
use crate::config::{Config, ConfigError, DeviceConfig, ModelConfig};
use crate::plugins::{Defaults, Registry, Role};

pub struct Devices<'a> {
    config: &'a Config,
    defaults: &'a Defaults,
    by_name: BTreeMap<String, Arc<Device>>,
}

impl<'a> Devices<'a> {
    pub fn open(config: &'a Config, registry: &mut Registry<'a>) -> Result<Self, ConfigError> {
        let defaults = registry.defaults();
        let mut wanted = config.devices.clone();
        for (name, driver) in &defaults.devices {
            if !wanted.contains_key(name)
                && registry.has(driver.name()).map_err(ConfigError::new)?
            {
                wanted.insert(name.clone(), DeviceConfig::new(driver.clone()));
            }
        }
        let mut by_name = BTreeMap::new();
        for (name, device) in wanted {
            check_operators(config, &name, &device)?;
            let keys = ["devices", &name, "driver"];
            let device = Device {
                instance: registry.open(&device.driver, Role::Device, &keys)?.instance,
                name: name.clone(),
                config: device,
            };
            by_name.insert(name, Arc::new(device));
        }
        Ok(Self {
            config,
            defaults,
            by_name,
        })
    }

    /// The devices that `model` may use, in order of preference.
    pub fn of_model(
        &self,
        name: &str,
        model: &ModelConfig,
    ) -> Result<Vec<Arc<Device>>, ConfigError> {
        let keys = ["models", name, "run_on"];
        let Some(run_on) = &model.run_on else {
            return self.default_ones();
        };
        let mut devices = Vec::new();
        for (position, wanted) in run_on.devices().iter().enumerate() {
            let fail = |message| self.config.error_at_name(&keys, wanted, message);
            if run_on.devices()[..position].contains(wanted) {
                return Err(fail(format!("the device {wanted:?} is listed twice")));
            }
            let device = self.by_name.get(wanted);
            devices.push(device.ok_or_else(|| fail(self.not_found(wanted)))?.clone());
        }
        match devices.is_empty() {
            true => Err(self.config.error_at(&keys, "`run_on` names no device")),
            false => Ok(devices),
        }
    }

    fn default_ones(&self) -> Result<Vec<Arc<Device>>, ConfigError> {
        let names = self.defaults.devices.iter().map(|(name, _)| name);
        let present: Vec<_> = names
            .clone()
            .filter_map(|n| self.by_name.get(n))
            .cloned()
            .collect();
        if !present.is_empty() {
            return Ok(present);
        }
        let causes: String = names
            .map(|name| format!("; {}", self.not_found(name)))
            .collect();
        Err(ConfigError::new(format!(
            "a model has no `run_on`, and there is no default device{causes}"
        )))
    }

    fn not_found(&self, name: &str) -> String {
        if let Some((_, driver)) = self.defaults.devices.iter().find(|(own, _)| own == name) {
            return format!(
                "the device {name:?} needs the plugin {}, which was not found",
                driver.name()
            );
        }
        let known: Vec<&str> = self.by_name.keys().map(String::as_str).collect();
        options::unknown("device", name, &known)
    }
}

fn check_operators(config: &Config, name: &str, device: &DeviceConfig) -> Result<(), ConfigError> {
    let lists = [
        ("supported_ops", &device.supported_ops),
        ("unsupported_ops", &device.unsupported_ops),
    ];
    for (field, operators) in lists {
        for operator in operators {
            let fail = |error| config.error_at_name(&["devices", name, field], operator, error);
            check_operator_name(operator).map_err(fail)?;
        }
    }
    Ok(())
}
