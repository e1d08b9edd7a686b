//! A host's threads as the kernel sees them: where they may run, when they wake, and what is left
//! when one cannot start.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use coreloom::{Config, CpuSet, Host};

use super::process::{alone, alone_under, field, status, threads};
use super::rig::{Rig, ask, eventually, fate};
use crate::models::{classifier, noise, rectifier};
use crate::support::{Folder, assert_mentions, finish};

const ON_BOTH_DEVICES: &str = r#"models: {
    "a": (path: "a.onnx"), "b": (path: "b.onnx", run_on: Only("engine")),
}"#;

/// The `status` file of each thread of this process.
fn statuses() -> Vec<String> {
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let read = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status")).ok();
    threads.filter_map(read).collect()
}

#[test]
fn every_thread_keeps_to_the_inherited_mask() {
    let own: CpuSet = status("Cpus_allowed_list:").parse().unwrap();
    let last = own.iter().last().unwrap().to_string();
    alone_under(&["taskset", "-c", &last], || {
        let mut rig = Rig::new(1);
        rig.setup.topology = None;
        let (before, host) = (threads(), rig.host(ON_BOTH_DEVICES));
        for model in host.models() {
            assert_eq!(fate(model.submit(ask(1)).unwrap().wait()), Ok(1));
        }
        assert!(threads() > before);
        for status in statuses() {
            assert_eq!(field(&status, "Cpus_allowed_list:"), last, "{status}");
        }
    });
}

/// How often each worker has gone to sleep, once all of them are.
fn naps_of_workers() -> BTreeMap<u32, String> {
    let look = || -> Option<BTreeMap<_, _>> {
        let mut naps = BTreeMap::new();
        for status in statuses() {
            if let Ok(cpu) = field(&status, "Name:\tcoreloom-").parse() {
                field(&status, "State:").starts_with('S').then_some(())?;
                naps.insert(cpu, field(&status, "voluntary_ctxt_switches:").to_owned());
            }
        }
        Some(naps)
    };
    let mut last = None;
    eventually(|| std::mem::replace(&mut last, look()) == last && last.is_some());
    last.unwrap()
}

/// The median of several tries, since stopping or freezing the process wakes all of its threads.
fn workers_woken_by(work: impl Fn()) -> usize {
    let mut counts = [(); 7].map(|()| {
        let before = naps_of_workers();
        work();
        let after = naps_of_workers();
        after.iter().filter(|(cpu, it)| before[cpu] != **it).count()
    });
    counts.sort();
    counts[counts.len() / 2]
}

#[test]
fn a_request_wakes_only_the_workers_that_it_can_use() {
    alone(|| {
        let rig = Rig::new(4);
        rig.folder.write("tiny.onnx", rectifier());
        rig.folder.write("large.onnx", classifier());
        let config = r#"Host(models: {
            "tiny": (path: "tiny.onnx"), "large": (path: "large.onnx"),
            "elsewhere": (path: "tiny.onnx", run_on: Only("interpreter")),
        })"#;
        let config = Config::from_file(rig.folder.write("host.ron", config)).unwrap();
        let host = Host::with_setup(config, rig.setup.clone()).unwrap();
        let woken = |model, input, shape: &[usize]| {
            let (model, inputs) = (host.model(model).unwrap(), [(input, noise(1, shape, 1.0))]);
            workers_woken_by(|| drop(model.submit(&inputs).unwrap().wait().unwrap()))
        };
        assert_eq!(woken("elsewhere", "x", &[100, 3]), 0);
        assert_eq!(woken("tiny", "x", &[100, 3]), 1);
        assert_eq!(woken("large", "image", &[16, 3, 32, 32]), 4);
    });
}

#[test]
fn whichever_thread_cannot_start_the_host_unwinds_and_leaves_none() {
    let folder = Folder::new();
    let (mut cc, library) = (Command::new("cc"), folder.path("few_threads.so"));
    cc.arg(folder.write("few_threads.c", include_str!("few_threads.c")));
    let preload = format!("LD_PRELOAD={}", library.display());
    finish(cc.args(["-shared", "-fPIC", "-ldl", "-o"]).arg(library)).text();

    alone_under(&["env", &preload], || {
        // SAFETY: the symbol is an `atomic_int` of a library that is never unloaded.
        let starts_before_failure = unsafe {
            let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"starts_before_failure".as_ptr());
            symbol.cast::<AtomicI32>().as_ref().unwrap()
        };
        let (rig, before, mut errors) = (Rig::new(3), threads(), String::new());
        for starts in 0.. {
            starts_before_failure.store(starts, SeqCst);
            match rig.try_host(ON_BOTH_DEVICES) {
                // It can do without an engine's spare thread. For an even tag, the mock starts none.
                Ok(host) => assert!(host.models().iter().all(|it| it.run(ask(2)).is_ok())),
                Err(error) => {
                    assert_mentions(&error.to_string(), &["cannot start a"]);
                    errors += &error.to_string();
                }
            }
            eventually(|| threads() == before);
            if starts_before_failure.swap(-1, SeqCst) >= 0 {
                break;
            }
        }
        assert_mentions(&errors, &["a thread", "CPU 0", "CPU 1", "CPU 2"]);
    });
}
