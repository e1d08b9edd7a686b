//! Keeping the server's threads on the CPUs that the host's plan gives to serving.

use std::collections::HashMap;
use std::sync::Mutex;
use std::thread;

use coreloom_abi::CpuSet;
use coreloom_pool::os;

use crate::lock;

#[derive(Default)]
pub struct Home(Mutex<State>);

#[derive(Default)]
struct State {
    /// `None` until there is a plan.
    cpus: Option<CpuSet>,
    threads: HashMap<thread::ThreadId, os::ThreadId>,
}

impl Home {
    /// The calling thread follows every move from now on. It must leave before it ends.
    pub fn join(&self) {
        let (mut state, thread) = (lock(&self.0), os::this_thread());
        state.threads.insert(thread::current().id(), thread);
        state.cpus.iter().for_each(|cpus| confine(thread, cpus));
    }

    pub fn leave(&self) {
        lock(&self.0).threads.remove(&thread::current().id());
    }

    pub fn move_to(&self, cpus: &CpuSet) {
        let mut state = lock(&self.0);
        if state.cpus.as_ref() != Some(cpus) {
            state.threads.values().for_each(|&it| confine(it, cpus));
            state.cpus = Some(cpus.clone());
        }
    }
}

fn confine(thread: os::ThreadId, cpus: &CpuSet) {
    if let Err(error) = os::confine(thread, cpus) {
        tracing::warn!("a thread of the server cannot be kept to the CPUs {cpus}: {error}");
    }
}
