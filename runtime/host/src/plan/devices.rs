//! Opens the config's devices and the default ones, and finds those that each model may use.

use std::collections::BTreeMap;
use std::sync::Arc;

use coreloom_abi::options;
use coreloom_graph::check_operator_name;

use super::auto::{Contender, Field};
use super::{Adapters, Device};
use crate::config::{Config, ConfigError, DeviceConfig, Hint, ModelConfig, RunOn};
use crate::plugins::{Defaults, Registry, Role};

/// An accelerator that claims fewer operations a second than this ranks below the CPU.
const CPU_FLOPS: f64 = 1e11;

/// The devices that one model may use.
pub enum Wanted {
    /// In order of preference.
    Partition(Vec<Arc<Device>>),
    Auto(Field),
}

pub struct Devices<'a> {
    config: &'a Config,
    defaults: &'a Defaults,
    by_name: BTreeMap<String, Arc<Device>>,
    /// Those that only `Auto` can do without, since their plugins were not found.
    absent: BTreeMap<String, ConfigError>,
}

impl<'a> Devices<'a> {
    pub fn open(
        config: &'a Config,
        registry: &mut Registry<'a>,
        adapters: &mut Adapters,
    ) -> Result<Self, ConfigError> {
        let defaults = registry.defaults();
        let mut wanted = config.devices.clone();
        for (name, driver) in &defaults.devices {
            if !wanted.contains_key(name)
                && registry.has(driver.name()).map_err(ConfigError::new)?
            {
                wanted.insert(name.clone(), DeviceConfig::new(driver.clone()));
            }
        }
        let (mut by_name, mut absent) = (BTreeMap::new(), BTreeMap::new());
        for (name, device) in wanted {
            check_operators(config, &name, &device)?;
            let keys = ["devices", &name, "driver"];
            let opened = match registry.open(&device.driver, Role::Device, &keys) {
                Err(error)
                    if may_be_absent(config, defaults, &name)
                        && registry.has(device.driver.name()) == Ok(false) =>
                {
                    absent.insert(name, error);
                    continue;
                }
                opened => opened?,
            };
            let scout = adapters.scout(config, &device.driver, opened.instance);
            let device = Device {
                instance: scout.instance.clone(),
                datasheet: scout.instance.datasheet(),
                scout,
                name: name.clone(),
                config: device,
            };
            by_name.insert(name, Arc::new(device));
        }
        Ok(Self {
            config,
            defaults,
            by_name,
            absent,
        })
    }

    pub fn of_model(&self, name: &str, model: &ModelConfig) -> Result<Wanted, ConfigError> {
        let keys = ["models", name, "run_on"];
        let is_auto = matches!(model.run_on, Some(RunOn::Auto(_)));
        let is_cumulative = model.hint == Hint::CumulativeThroughput;
        for (is_set, field, what) in [
            (model.auto.is_some(), "auto", "auto"),
            (is_cumulative, "hint", "CumulativeThroughput"),
        ] {
            if is_set && !is_auto {
                let message = format!("`{what}` needs `run_on: Auto([...])`");
                return Err(self.config.error_at(&["models", name, field], message));
            }
        }
        let Some(run_on) = &model.run_on else {
            return self.default_ones().map(Wanted::Partition);
        };
        let (mut devices, mut contenders) = (Vec::new(), Vec::new());
        for (position, wanted) in run_on.devices().iter().enumerate() {
            let fail = |message| self.config.error_at_name(&keys, wanted, message);
            if run_on.devices()[..position].contains(wanted) {
                return Err(fail(format!("the device {wanted:?} is listed twice")));
            }
            let absence = self.absent.get(wanted);
            let is_known = absence.is_some() || self.is_default(wanted);
            match self.by_name.get(wanted) {
                Some(device) => devices.push(device.clone()),
                None if is_auto && is_known => {}
                None => {
                    return Err(absence.map_or_else(|| fail(self.not_found(wanted)), Clone::clone));
                }
            }
            contenders.push(self.contender(wanted));
        }
        match (is_auto, contenders.is_empty()) {
            (true, true) => Ok(self.field(self.ranked(model))),
            (true, false) => Ok(self.field(self.defer(model, contenders))),
            (false, true) => Err(self.config.error_at(&keys, "`run_on` names no device")),
            (false, false) => Ok(Wanted::Partition(devices)),
        }
    }

    fn field(&self, contenders: Vec<Contender>) -> Wanted {
        Wanted::Auto(Field {
            contenders,
            helpers: self.default_ones().unwrap_or_default(),
        })
    }

    fn contender(&self, name: &str) -> Contender {
        let why = || match self.absent.get(name) {
            Some(error) => format!("its plugin was not found: {}", error.message()),
            None => self.not_found(name),
        };
        Contender {
            name: name.to_owned(),
            device: self.by_name.get(name).cloned().ok_or_else(why),
            is_deferred: false,
        }
    }

    /// Marks the engines that `model` need not wait for, since it can start on the CPU.
    fn defer(&self, model: &ModelConfig, mut contenders: Vec<Contender>) -> Vec<Contender> {
        let is_on_cpu = |it: &Contender| it.device.as_ref().is_ok_and(|it| !it.is_engine());
        let starts_on_cpu =
            model.auto.unwrap_or_default().start_on_cpu && contenders.iter().any(is_on_cpu);
        for contender in contenders.iter_mut().filter(|_| starts_on_cpu) {
            contender.is_deferred = contender.device.as_ref().is_ok_and(|it| {
                it.is_engine() && !self.is_default(&it.name) && it.scout.can_report_later()
            });
        }
        contenders
    }

    /// The accelerators and the first default device by speed, and then those that have no rank.
    fn ranked(&self, model: &ModelConfig) -> Vec<Contender> {
        let cpu = self.default_ones().unwrap_or_default().into_iter().next();
        let mut all = Vec::from_iter(cpu.map(|cpu| self.contender(&cpu.name)));
        let others = self.by_name.keys().chain(self.absent.keys());
        for name in others.filter(|name| !self.is_default(name)) {
            let mut contender = self.contender(name);
            if (contender.device.as_ref()).is_ok_and(|it| it.instance.link().is_none()) {
                contender.device = Err("it is no accelerator, so it must be named".to_owned());
            }
            all.push(contender);
        }
        let all = self.defer(model, all).into_iter();
        let mut ranked: Vec<_> = all.map(|it| (self.speed(&it), it)).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        ranked.into_iter().map(|(_, it)| it).collect()
    }

    /// In operations a second. A software adapter is slower than the CPU, whatever it claims.
    fn speed(&self, contender: &Contender) -> f64 {
        let Ok(device) = &contender.device else {
            return 0.0;
        };
        let is_software = || device.scout.look().is_ok_and(|it| it.is_software);
        match device.instance.link().map(|link| link.flops_per_second) {
            Some(flops) if !contender.is_deferred && is_software() => flops.min(CPU_FLOPS / 2.0),
            flops => flops.unwrap_or(CPU_FLOPS),
        }
    }

    fn is_default(&self, name: &str) -> bool {
        self.defaults.devices.iter().any(|(own, _)| own == name)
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
        let known = self.by_name.keys().chain(self.absent.keys());
        let known: Vec<&str> = known.map(String::as_str).collect();
        options::unknown("device", name, &known)
    }
}

/// Whether `device` is a candidate of some `Auto`, and no default device.
fn may_be_absent(config: &Config, defaults: &Defaults, device: &str) -> bool {
    let has_it = |model: &ModelConfig| match &model.run_on {
        Some(RunOn::Auto(names)) => names.is_empty() || names.iter().any(|it| it == device),
        _ => false,
    };
    config.models.values().any(has_it) && defaults.devices.iter().all(|(it, _)| it != device)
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
