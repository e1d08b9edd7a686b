//! What a host does to its process. Each test runs again in a process of its own, to see that.

use std::any::Any;
use std::fs;
use std::process::Command;
use std::time::Duration;

use coreloom::config::ModelConfig;
use coreloom::{DType, ErrorKind, Host, Tensor};
use coreloom_graph::{GraphBuilder, dims};

use super::rig::{Rig, ask, eventually, fate};
use crate::models::noise;
use crate::support::{Folder, assert_mentions, finish};

pub fn alone(test: impl FnOnce()) {
    alone_under(&["env"], test);
}

/// The test's process is started by `launcher`, a program with its arguments.
pub fn alone_under(launcher: &[&str], test: impl FnOnce()) {
    const MARK: &str = "TEST_HAS_ITS_OWN_PROCESS";
    if std::env::var_os(MARK).is_some() {
        return test();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(launcher[0]);
    command
        .args(&launcher[1..])
        .arg(std::env::current_exe().unwrap());
    let finished = finish(command.env(MARK, "1").args(["--exact", &name]));
    assert_eq!(
        finished.status,
        Some(0),
        "{}{}",
        finished.stdout,
        finished.stderr
    );
    assert_mentions(&finished.stdout, &["1 passed"]);
}

fn entries(folder: &str) -> usize {
    fs::read_dir(folder).unwrap().count()
}

pub fn threads() -> usize {
    entries("/proc/self/task")
}

/// What follows `key` in a `status` file of `/proc`, if anything.
pub fn field<'a>(status: &'a str, key: &str) -> &'a str {
    let value = status.lines().find_map(|line| line.strip_prefix(key));
    value.unwrap_or_default().trim_end_matches("kB").trim()
}

/// A field of this thread's status.
pub fn status(key: &str) -> String {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    field(&status, key).to_owned()
}

#[test]
fn a_forked_child_gets_errors_and_may_drop_everything() {
    alone(|| {
        let rig = Rig::new(2);
        let host = rig.host(r#"pools: {"p": ()}, models: {"a": (path: "a.onnx")}"#);
        let (model, pool) = (host.model("a").unwrap(), host.pool("p").unwrap());
        let request = rig.halt(&model, ask(1));
        // SAFETY: the child ends below, and never returns to the test harness.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: it takes no pointer. A child that hangs is ended by the signal.
            unsafe { libc::alarm(60) };
            let errors = [
                model.run(ask(2)).err(),
                request.wait().err(),
                pool.parallel_for_blocks(2, 1, drop).err(),
                host.unload("a").err(),
            ];
            drop((host, model, pool));
            let kinds = errors.map(|error| error.map(|error| error.kind()));
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit(i32::from(kinds != [Some(ErrorKind::Forked); 4])) };
        }
        let mut status = -1;
        // SAFETY: the pointer is to our own variable.
        unsafe { libc::waitpid(child, &mut status, 0) };
        rig.release(1);
        assert_eq!((status, fate(request.wait())), (0, Ok(1)));
    });
}

#[test]
fn everything_can_be_dropped_in_any_order_and_leaves_no_thread() {
    alone(|| {
        let (rig, before) = (Rig::new(2), threads());
        for order in 0..120 {
            let device = ["cpu", "engine"][order % 7 % 2];
            let model = format!(r#"(path: "a.onnx", run_on: Only("{device}"))"#);
            let host = rig.host(&format!(r#"pools: {{"p": ()}}, models: {{"a": {model}}}"#));
            let (model, pool) = (host.model("a").unwrap(), host.pool("p").unwrap());
            let (outputs, request) = (model.run(ask(1)).unwrap(), model.submit(ask(3)).unwrap());
            let kept = outputs[0].clone();
            let mut things: Vec<Box<dyn Any>> =
                vec![Box::new(host), Box::new(model), Box::new(pool)];
            things.extend([Box::new(outputs) as _, Box::new(request) as _]);
            (1..=5).rev().fold(order, |digits, left| {
                things.remove(digits % left);
                digits / left
            });
            assert_eq!(kept, ask(1)[0].1);
        }
        assert!(rig.desk.wait_until(|notes| notes.released == 120));
        eventually(|| threads() == before);
    });
}

#[test]
fn many_models_add_no_threads_and_an_idle_host_sleeps() {
    alone(|| {
        let rig = Rig::new(2);
        let models = |count: usize| {
            let model = |index| {
                rig.folder.write(
                    &format!("{count}/{index}.onnx"),
                    super::rig::model("x", "Abs"),
                );
                let device = ["cpu", "engine"][index % 2];
                format!(r#""{index}": (path: "{count}/{index}.onnx", run_on: Only("{device}")),"#)
            };
            format!("models: {{{}}}", (0..count).map(model).collect::<String>())
        };
        let before = threads();
        let host = rig.host(&models(2));
        host.reload(rig.config(&models(1000))).unwrap();
        assert!(
            host.models()
                .iter()
                .all(|model| fate(model.run(ask(2))) == Ok(2))
        );
        // The workers, the keeper, the timer, and two threads for engines.
        eventually(|| threads() == before + 6);
        let is_running = |thread: fs::DirEntry| {
            let status = fs::read_to_string(thread.path().join("status")).unwrap_or_default();
            status.contains("Name:\tcoreloom-") && status.contains("State:\tR")
        };
        let all_sleep = || {
            !fs::read_dir("/proc/self/task")
                .unwrap()
                .flatten()
                .any(is_running)
        };
        eventually(|| {
            (0..10).all(|_| (std::thread::sleep(Duration::from_millis(2)), all_sleep()).1)
        });
    });
}

#[test]
fn a_second_host_cannot_take_held_cores_and_the_caller_is_never_changed() {
    alone(|| {
        let (mut rig, mask) = (Rig::new(1), status("Cpus_allowed_list:"));
        rig.setup.topology = None;
        let cpu = mask.parse::<coreloom::CpuSet>().unwrap().first().unwrap();
        let place = format!(r#"ExplicitMask(cpus: "{cpu}", exclusive: true)"#);
        let holding = |name| format!(r#"models: {{"{name}": (path: "a.onnx", place: {place})}}"#);
        let first = rig.host(&holding("first"));
        let fates = [1, -1].map(|tag| fate(first.model("first").unwrap().run(ask(tag))));
        assert_eq!(fates, [Ok(1), Err(ErrorKind::InvalidInput)]);
        let error = rig.try_host(&holding("second")).unwrap_err().to_string();
        assert_mentions(
            &error,
            &["\"second\" cannot have", "\"first\" of another host"],
        );
        drop(first);
        rig.host(&holding("second"));
        assert_eq!(status("Cpus_allowed_list:"), mask);
        let subnormal = std::hint::black_box(f32::MIN_POSITIVE) / 4.0;
        assert_eq!(subnormal.to_bits(), 1 << 21);
    });
}

#[test]
fn memory_goes_back_to_the_system_on_unload_and_after_a_large_request() {
    alone(|| {
        const MIB: usize = 1 << 10;
        let (folder, mut graph) = (Folder::new(), GraphBuilder::new(17));
        let x = graph.input("x", DType::F32, dims!["rows", 1]);
        let weights =
            [[1, 1024], [1024, 1024], [1024, 1]].map(|it| graph.tensor(noise(1, &it, 0.1)));
        let y = weights.into_iter().fold(x, |x, weight| {
            let product = graph.op("MatMul", &[x, weight]);
            graph.op("Softmax", &[product])
        });
        graph.output("y", y);
        graph.save(folder.path("model.onnx")).unwrap();
        let host = Host::from_file(folder.path("model.onnx")).unwrap();
        let model = host.model("model").unwrap();
        let run = |rows| {
            drop(
                model
                    .run([("x", Tensor::new([rows, 1], vec![1f32; rows]).unwrap())])
                    .unwrap(),
            )
        };
        let resident = || status("RssAnon:").parse::<usize>().unwrap();
        run(1);
        let (small, files) = (resident(), entries("/proc/self/fd"));
        run(4096);
        assert!(resident() > small + 15 * MIB);
        host.trim();
        assert!(resident() < small + 6 * MIB);
        for _ in 0..20 {
            host.unload("model").unwrap();
            host.load("model", ModelConfig::new(folder.path("model.onnx")))
                .unwrap();
            run(1);
        }
        eventually(|| resident() < small + 6 * MIB && entries("/proc/self/fd") <= files);
    });
}
