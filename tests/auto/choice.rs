//! Which candidate the plan chooses, and why the others lose.

use coreloom::ConfigError;
use coreloom::config::{ModelConfig, Priority};
use serde_json::{Value, json};

use super::{GPU_THEN_CPU, Rig, adapters, ask, device, devices, settle};
use crate::support::assert_mentions;

fn try_plan(devices: &str, models: &[(&str, &str)]) -> Result<Value, ConfigError> {
    adapters::try_plan(devices, models, false)
}

fn plan(devices: &str, fields: &str) -> Value {
    try_plan(devices, &[("a", fields)]).unwrap()["a"].take()
}

fn refusal(devices: &str, fields: &str) -> String {
    try_plan(devices, &[("a", fields)]).unwrap_err().to_string()
}

#[test]
fn the_first_that_can_run_the_model_wins_and_each_loser_has_its_reason() {
    let all = r#""unplugged": (driver: NoSuchDriver()),
        "absent": (driver: Simulated(fault: Absent)),
        "narrow": (driver: Simulated(), supported_ops: ["Conv"]),
        "small": (driver: Simulated(), supported_ops: ["MatMul"], memory: "1 KiB"),
        "gpu": (driver: Simulated())"#;
    let order = r#"run_on: Auto(["unplugged", "absent", "narrow", "small", "gpu", "cpu"])"#;
    let model = plan(all, order);
    assert_eq!(model["auto"]["devices"], json!(["gpu", "cpu"]));
    assert_eq!(model["partitions"][0]["device"], "gpu");
    for (loser, why) in [
        ("unplugged", "its plugin was not found"),
        ("absent", "there is no adapter"),
        ("narrow", "none of the model's operators"),
        ("small", "1 KiB left of its `memory`"),
    ] {
        assert_mentions(model["auto"]["lost"][loser].as_str().unwrap(), &[why]);
        assert_mentions(&model["reasons"].to_string(), &[why]);
    }
}

#[test]
fn what_the_chosen_device_lacks_runs_on_the_default_ones() {
    let rig = Rig::new();
    let gpu = r#""gpu": (driver: Simulated(), unsupported_ops: ["Softmax"])"#;
    let (_, model) = rig.start(gpu, r#"run_on: Auto(["gpu"])"#);
    let outputs = model.run(ask(3)).unwrap();
    assert_eq!(outputs.devices(), ["gpu", "cpu"]);
    assert_eq!(outputs, rig.right_answer(3));
}

#[test]
fn an_empty_list_ranks_accelerators_by_speed_and_leaves_the_simulated_device_out() {
    let all = r#""integrated": (driver: Card(flops: 1e12)), "software": (driver: Card(flops: 1e9)),
        "the discrete": (driver: Card(flops: 2e13)), "a trial": (driver: Simulated()),
        "unplugged": (driver: NoSuchDriver())"#;
    let auto = plan(all, "run_on: Auto([])")["auto"].take();
    let ranked = json!(["the discrete", "integrated", "cpu", "software"]);
    assert_eq!(auto["devices"], ranked);
    assert_mentions(
        &auto["lost"].to_string(),
        &["must be named", "NoSuchDriver"],
    );
    assert_eq!(
        plan("", "run_on: Auto([])")["auto"]["devices"],
        json!(["cpu"])
    );
}

#[test]
fn the_more_urgent_model_gets_the_better_device_and_the_last_is_shared() {
    let both = device("gpu", "") + &device("npu", "");
    let at = |priority| format!(r#"run_on: Auto(["gpu", "npu"]), priority: {priority}"#);
    let [low, medium, high] = ["Low", "Medium", "High"].map(at);
    let models = [("a", &*low), ("b", &medium), ("c", &high), ("d", &high)];
    let plan = try_plan(&both, &models).unwrap();
    let chosen = ["a", "b", "c", "d"].map(|name| plan[name]["partitions"][0]["device"].clone());
    assert_eq!(chosen, ["npu", "npu", "gpu", "gpu"]);
    assert_eq!(
        plan["b"]["auto"]["lost"]["gpu"],
        "the more urgent model \"c\" has it"
    );
}

#[test]
fn a_reserve_takes_no_memory_from_another_models_first_choice() {
    let both = device("gpu", "") + r#""npu": (driver: Simulated(), memory: "100 KiB")"#;
    let urgent = r#"run_on: Auto(["gpu", "npu"]), priority: High"#;
    let other = r#"run_on: Partition(["npu"])"#;
    let plan = try_plan(&both, &[("a", urgent), ("b", other)]).unwrap();
    assert_eq!(plan["b"]["partitions"].as_array().unwrap().len(), 1);
}

#[test]
fn a_more_urgent_model_that_is_loaded_later_takes_the_device_and_gives_it_back() {
    let rig = Rig::new();
    let (host, first) = rig.start(&device("gpu", ""), GPU_THEN_CPU);
    settle(&first);
    let mut urgent: ModelConfig = first.properties().unwrap().config;
    urgent.priority = Priority::High;
    host.load("urgent", urgent).unwrap();
    let urgent = host.model("urgent").unwrap();
    settle(&urgent);
    assert_eq!([devices(&urgent), devices(&first)], [["gpu"], ["cpu"]]);
    host.unload("urgent").unwrap();
    settle(&first);
    assert_eq!(first.run(ask(1)).unwrap().devices(), ["gpu"]);
}

#[test]
fn a_device_that_is_asked_for_alone_works_or_fails() {
    let absent = device("gpu", "fault: Absent");
    for run_on in [r#"run_on: Only("gpu")"#, r#"run_on: Auto(["gpu"])"#] {
        assert_mentions(&refusal(&absent, run_on), &["\"gpu\"", "no adapter"]);
    }
    let models = [("a", GPU_THEN_CPU), ("b", r#"run_on: Only("gpu")"#)];
    let error = try_plan(r#""gpu": (driver: NoSuchDriver())"#, &models).unwrap_err();
    assert_mentions(&error.to_string(), &["NoSuchDriver"]);
}

#[test]
fn mistakes_are_errors_and_not_lost_candidates() {
    let gpu = device("gpu", "");
    for (devices, fields, why) in [
        (&*gpu, r#"run_on: Auto(["gpv", "cpu"])"#, "gpv"),
        (&gpu, r#"run_on: Auto(["gpu", "gpu"])"#, "listed twice"),
        (&gpu, "auto: (retry: false)", "needs `run_on: Auto"),
        (&gpu, "hint: CumulativeThroughput", "needs `run_on: Auto"),
        (&device("gpu", "run_ms: -1"), GPU_THEN_CPU, "`run_ms` is -1"),
        (&device("gpu", "compile: 1"), GPU_THEN_CPU, "compile_ms"),
    ] {
        assert_mentions(&refusal(devices, fields), &[why]);
    }
}
