//! A host in a process whose CPUs are not what they seem: refused, masked, throttled, or far away.

use std::io::Write;
use std::sync::Mutex;

use coreloom::CpuSet;
use coreloom::config::{Environment, ModelConfig};
use coreloom_abi::{
    Description, Device, OnnxModel, Plugin, Program, Refusal, Result, Setting, StepDevice, entry,
};
use coreloom_cpu::Cpu;
use coreloom_pool::os;
use coreloom_topology::LimitsReader;

use super::process::{alone, status};
use super::rig::{Rig, ask, eventually, fate};
use crate::placement::machine;
use crate::support::assert_mentions;

const MODEL: &str = r#"models: {"a": (path: "a.onnx")}"#;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Runs `test` in a process of its own, whose log is kept.
fn with_log(test: impl FnOnce()) {
    alone(|| {
        tracing_subscriber::fmt().with_writer(|| Log).init();
        test();
    });
}

fn times_logged(text: &str) -> usize {
    let log = LOG.lock().unwrap();
    String::from_utf8_lossy(&log).matches(text).count()
}

fn own_cpus() -> CpuSet {
    status("Cpus_allowed_list:").parse().unwrap()
}

/// A machine of eight CPUs, whose process has this `mask` and a cgroup with these `files`.
fn confined(mask: &str, files: &[(&str, &str)]) -> Rig {
    let mut rig = Rig::new(8);
    let write = |name: &str, text: &str| rig.folder.write(name, text);
    write("sys/devices/system/cpu/online", "0-7");
    write("proc/self/status", &format!("Cpus_allowed_list:\t{mask}"));
    write("proc/self/cgroup", "0::/");
    for (name, text) in files {
        write(&format!("sys/fs/cgroup/{name}"), text);
    }
    rig.setup.limits = Some(LimitsReader::from_sysroot(rig.folder.path("")));
    rig
}

#[test]
fn a_host_that_starts_empty_still_tells_of_a_variable_that_matches_no_model() {
    with_log(|| {
        let (mut rig, variable) = (Rig::new(2), "CORELOOM_MODEL_B_CPUS");
        rig.setup.environment = Some(Environment::from_variables([(variable, "1")]).unwrap());
        assert!(rig.try_host(MODEL).is_err());
        let host = rig.host("");
        let error = host.reload(rig.config(MODEL)).unwrap_err();
        assert_mentions(&error.to_string(), &[variable]);
        assert_eq!(times_logged(variable), 0);

        for name in ["a", "c", "b"] {
            let model = ModelConfig::new(rig.folder.path("a.onnx"));
            host.load(name, model).unwrap();
            assert_eq!(times_logged(variable), 1);
        }
        assert_eq!(host.plan().cpus("b").unwrap().to_string(), "1");
        host.reload(rig.config(MODEL)).unwrap();
    });
}

#[test]
fn pins_that_are_all_refused_give_one_warning_of_each_kind_and_the_host_serves() {
    with_log(|| {
        let mut rig = Rig::new(1);
        rig.setup.topology = Some(machine(r#"tiers: [(cpus: "9000-9003")]"#));
        let host = rig.host(MODEL);
        host.reload(rig.config(MODEL)).unwrap();
        assert_eq!(fate(host.model("a").unwrap().run(ask(1))), Ok(1));
        let warnings = ["cannot be pinned", "cannot be kept", "WARN"];
        assert_eq!(warnings.map(times_logged), [1, 1, 2]);
    });
}

#[test]
fn a_mask_far_smaller_than_the_cpuset_is_warned_of_unless_it_is_meant() {
    with_log(|| {
        let cpuset = |cpus| [("cpuset.cpus.effective", cpus)];
        confined("0-3", &cpuset("0-7")).host(MODEL);
        confined("0", &cpuset("0")).host(MODEL);
        confined("0", &cpuset("0-7")).host(&format!(r#"cpus: "0", {MODEL}"#));
        assert_eq!(times_logged("affinity mask"), 0);
        confined("0", &cpuset("0-7")).host(MODEL);
        assert_eq!(times_logged("mask allows only the CPUs 0 of 0-7"), 1);
    });
}

#[test]
fn pinning_the_caller_after_the_start_changes_no_plan() {
    alone(|| {
        let mut rig = Rig::new(1);
        rig.setup.topology = None;
        let host = rig.host(MODEL);
        let before = host.plan().to_json();
        os::confine_this_thread(&own_cpus().iter().take(1).collect()).unwrap();
        host.reload(rig.config(MODEL)).unwrap();
        assert_eq!(host.plan().to_json(), before);
        assert_eq!(rig.host(MODEL).plan().to_json(), before);
    });
}

#[test]
fn throttling_since_the_start_is_warned_of() {
    with_log(|| {
        let stat = |periods| format!("nr_periods 9000\nnr_throttled {periods}\n");
        let files = [("cpu.max", "200000 100000"), ("cpu.stat", &stat(500))];
        let rig = confined("0-7", &files);
        let _host = rig.host(MODEL);
        rig.folder.write("sys/fs/cgroup/cpu.stat", stat(542));
        eventually(|| times_logged("throttled the process in 42 periods") == 1);
    });
}

/// The `cpu` device, with a note of where each compilation may run.
#[derive(serde::Deserialize)]
struct Packer {}

static PACKED_ON: Mutex<Vec<(CpuSet, CpuSet)>> = Mutex::new(Vec::new());

impl Plugin for Packer {
    const NAME: &str = "Packer";
    const SUMMARY: &str = "";
}

impl Device for Packer {
    fn query(&self, model: OnnxModel) -> Result<Vec<Refusal>> {
        Cpu::default().query(model)
    }

    fn estimate(&self, model: OnnxModel) -> Result<u64> {
        Cpu::default().estimate(model)
    }
}

impl StepDevice for Packer {
    fn compile(&self, model: OnnxModel, setting: &Setting) -> Result<Box<dyn Program>> {
        (PACKED_ON.lock().unwrap()).push((setting.cpus.clone(), own_cpus()));
        Cpu::default().compile(model, setting)
    }

    fn describe(&self, model: OnnxModel, at: &Setting, all: &[Vec<usize>]) -> Result<Description> {
        Cpu::default().describe(model, at, all)
    }
}

#[test]
fn weights_are_packed_on_the_node_of_their_stream_and_only_before_the_host_is_ready() {
    // Two real CPUs stand for two nodes. With one, the second node is not there to be checked.
    let real = own_cpus();
    let mut ids = real.iter().map(|cpu| cpu.0).chain([9000]);
    let [first, second] = [(); 2].map(|()| ids.next().unwrap());
    let mut rig = Rig::new(1).with(entry!(Packer: steps));
    rig.setup.topology = Some(machine(&format!(
        r#"tiers: [(cpus: "{first},{second}")], nodes: {{0: "{first}", 1: "{second}"}}"#
    )));
    let config = r#"Host(devices: {"cpu": (driver: Packer())},
        models: {"a": (path: "a.onnx"), "b": (path: "b.onnx")})"#;
    let config = coreloom::Config::from_file(rig.folder.write("host.ron", config)).unwrap();
    let host = coreloom::Host::with_setup(config, rig.setup.clone()).unwrap();
    let packed = PACKED_ON.lock().unwrap().clone();
    assert!(packed.len() == 2 && packed[0].0.is_disjoint(&packed[1].0));
    for (stream, mask) in packed.iter().filter(|(stream, _)| stream.is_subset(&real)) {
        assert_eq!(mask, stream);
    }
    assert!(host.models().iter().all(|it| fate(it.run(ask(1))) == Ok(1)));
    assert_eq!(*PACKED_ON.lock().unwrap(), packed);
}
