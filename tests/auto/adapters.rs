//! Devices that must find their hardware, which may be slow, missing or only a program.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use coreloom::{ConfigError, Plan};
use coreloom_abi::{
    Adapter, Device, EngineDevice, Error, Link, OnnxModel, Plugin, Refusal, Result, Session,
    Setting, entry,
};
use coreloom_simulated::Simulated;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{GPU_THEN_CPU, PATIENCE, Rig, ask, device, devices, eventually, settle, why_not};
use crate::support::assert_mentions;

/// By `counter`, how often such cards have been probed.
static PROBES: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

/// An accelerator that takes everything.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Card {
    flops: Option<f64>,
    is_missing: bool,
    is_software: bool,
    counter: usize,
    inner: Simulated,
}

impl Plugin for Card {
    const NAME: &str = "Card";
    const SUMMARY: &str = "";
}

impl Device for Card {
    fn query(&self, _: OnnxModel) -> Result<Vec<Refusal>> {
        Ok(Vec::new())
    }

    fn estimate(&self, _: OnnxModel) -> Result<u64> {
        Ok(0)
    }

    fn link(&self) -> Option<Link> {
        Some(Link {
            flops_per_second: self.flops.unwrap_or(1e12),
            bytes_per_second: 1e10,
            latency_seconds: 1e-5,
        })
    }

    fn probe(&self) -> Result<Adapter> {
        PROBES[self.counter].fetch_add(1, Relaxed);
        match self.is_missing {
            true => Err(Error::new("the slot is empty")),
            false => Ok(Adapter::new("Model 7", self.is_software)),
        }
    }
}

impl EngineDevice for Card {
    fn compile(&self, model: OnnxModel, setting: &Setting) -> Result<Box<dyn Session>> {
        self.inner.compile(model, setting)
    }
}

fn rig() -> Rig {
    let mut rig = Rig::new();
    rig.setup.plugins.linked.push(entry!(Card: engine));
    rig
}

/// The plans of the models, for this machine if it `is_local` and else for another.
pub fn try_plan(
    devices: &str,
    models: &[(&str, &str)],
    is_local: bool,
) -> Result<Value, ConfigError> {
    let rig = rig();
    let (config, setup) = (rig.config(devices, models), rig.setup);
    let (environment, topology) = (setup.environment.unwrap(), setup.topology.unwrap());
    let make = match is_local {
        true => Plan::with_local_adapters,
        false => Plan::new,
    };
    let plan = make(&config, &setup.plugins, &environment, &topology)?;
    Ok(plan.to_json()["models"].take())
}

#[test]
fn adapters_count_only_in_a_plan_for_this_machine() {
    let all = r#""a": (driver: Card(is_missing: true, counter: 1)),
        "b": (driver: Card(is_software: true, counter: 1)), "c": (driver: Card(counter: 1))"#;
    let plan = |is_local| try_plan(all, &[("m", "run_on: Auto([])")], is_local).unwrap();
    let elsewhere = &plan(false)["m"];
    assert_eq!(elsewhere["auto"]["devices"], json!(["a", "b", "c", "cpu"]));
    assert_eq!(PROBES[1].load(Relaxed), 0);
    let here = &plan(true)["m"];
    assert_eq!(here["auto"]["devices"], json!(["c", "cpu", "b"]));
    let reasons = ["the slot is empty", "Model 7, a software adapter"];
    assert_mentions(&here["reasons"].to_string(), &reasons);
}

#[test]
fn a_missing_adapter_loses_in_a_host_and_fails_a_model_that_needs_it() {
    let (rig, gpu) = (rig(), r#""gpu": (driver: Card(is_missing: true))"#);
    let (_, model) = rig.start(gpu, GPU_THEN_CPU);
    settle(&model);
    assert_eq!(devices(&model), ["cpu"]);
    assert_mentions(&why_not(&model, "gpu"), &["the slot is empty"]);
    let alone = rig.try_host(gpu, &[("a", r#"run_on: Only("gpu")"#)]);
    assert_mentions(&alone.unwrap_err().to_string(), &["the slot is empty"]);
}

#[test]
fn a_host_stays_on_the_cpu_before_a_software_adapter() {
    let gpu = r#""gpu": (driver: Card(is_software: true))"#;
    let (_, model) = rig().start(gpu, "run_on: Auto([])");
    settle(&model);
    assert_eq!(model.run(ask(1)).unwrap().devices(), ["cpu"]);
    let priorities = model.properties().unwrap().device_priorities;
    assert_eq!(priorities, ["cpu", "gpu"]);
}

#[test]
fn loading_asks_nothing_of_a_device_that_takes_an_hour_to_open() {
    let (host, model) = Rig::new().start(&device("gpu", "open_ms: 3600000"), GPU_THEN_CPU);
    assert_eq!(model.run(ask(1)).unwrap().devices(), ["cpu"]);
    assert!(!model.wait_until_ready(Duration::from_millis(20)).unwrap());
    assert_eq!(devices(&model), ["(cpu)"]);
    assert_mentions(&host.plan().to_string(), &["once it has been opened"]);
}

#[test]
fn a_device_that_is_slow_to_open_keeps_no_other_from_serving() {
    let both = device("gpu", "open_ms: 3600000") + &device("npu", "");
    let (_, model) = Rig::new().start(&both, r#"run_on: Auto(["gpu", "npu", "cpu"])"#);
    eventually(|| model.run(ask(1)).unwrap().devices() == ["npu"]);
    assert_eq!(devices(&model), ["(npu)"]);
}

#[test]
fn a_device_is_opened_once_for_all_models_and_reloads() {
    let (rig, gpu) = (rig(), r#""gpu": (driver: Card(counter: 2))"#);
    let models = [("a", GPU_THEN_CPU), ("b", GPU_THEN_CPU)];
    let host = rig.try_host(gpu, &models).unwrap();
    host.models().iter().for_each(settle);
    host.reload(rig.config(gpu, &models)).unwrap();
    assert!(host.models().iter().all(|it| devices(it) == ["gpu"]));
    assert_eq!(PROBES[2].load(Relaxed), 1);
}

#[test]
fn the_more_urgent_model_gets_the_best_device_that_turns_out_to_be_there() {
    let both = r#""gpu": (driver: Card(is_missing: true)), "npu": (driver: Card())"#;
    let at = |priority| format!(r#"run_on: Auto(["gpu", "npu", "cpu"]), priority: {priority}"#);
    let models = [("a", &*at("Low")), ("b", &at("High"))];
    let host = rig().try_host(both, &models).unwrap();
    host.models().iter().for_each(settle);
    let chosen = Vec::from_iter(host.models().iter().map(devices));
    assert_eq!(chosen, [["cpu"], ["npu"]]);
}

#[test]
fn loading_waits_for_the_device_if_the_cpu_cannot_run_the_model() {
    let lame = r#""cpu": (driver: Cpu(), unsupported_ops: ["Softmax"]),
        "interpreter": (driver: Interpreter(), unsupported_ops: ["Softmax"]),"#;
    let (_, model) = Rig::new().start(&(device("gpu", "") + lame), GPU_THEN_CPU);
    assert_eq!(model.run(ask(1)).unwrap().devices(), ["gpu"]);
}

#[test]
fn a_run_on_real_hardware_leaves_its_cpus_to_less_urgent_models() {
    let gpu = r#""gpu": (driver: Card(inner: (fault: Hang(after: 0))))"#;
    let urgent = r#"run_on: Only("gpu"), priority: High"#;
    let host = rig().try_host(gpu, &[("a", urgent), ("b", "priority: Low")]);
    let [urgent, other] = ["a", "b"].map(|name| host.as_ref().unwrap().model(name).unwrap());
    let _endless = urgent.submit(ask(1)).unwrap();
    eventually(|| !urgent.statistics().unwrap().cpus_seen.is_empty());
    assert!(other.submit(ask(1)).unwrap().wait_timeout(PATIENCE));
}
