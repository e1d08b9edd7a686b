//! The pool's threads: starting, pinning, moving and stopping them.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use coreloom_abi::{CpuId, CpuSet, Error, Machine, Result};

use crate::dispatch::Shared;
use crate::policy::Nanos;
use crate::shift::{Until, serve};
use crate::sync::{MODELLED, thread, unpoisoned};
use crate::{Layout, Signal, Tenant, Worker, caller, os};

/// Blocks are the application's code too, and waiting ones nest.
const STACK_BYTES: usize = 8 << 20;

/// What a cgroup's quota asks of the workers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most workers that run at once.
    pub slots: Option<usize>,
    /// Where workers may run. One that is not listed is pinned to the CPU that names it.
    pub masks: BTreeMap<CpuId, CpuSet>,
}

/// The workers of one host. Cloning is cheap, and they stop when the last tenant and clone go.
#[derive(Clone)]
pub struct Pool(Arc<Owner>);

struct Owner {
    shared: Arc<Shared>,
    process: os::Process,
    staff: Mutex<Staff>,
}

#[derive(Default)]
struct Staff {
    limits: Arc<Limits>,
    threads: BTreeMap<CpuId, Thread>,
    has_warned: bool,
}

struct Thread {
    handle: thread::JoinHandle<()>,
    id: os::ThreadId,
    /// Why it is not confined as it should be.
    refusal: Option<String>,
}

impl Pool {
    /// A pool with no threads yet. They start as tenants are given their CPUs.
    pub fn new(machine: Machine) -> Self {
        Self(Arc::new(Owner {
            shared: Arc::new(Shared::new(machine)),
            process: os::Process::current(),
            staff: Mutex::default(),
        }))
    }

    pub fn tenant(&self, layout: Layout) -> Result<Tenant> {
        self.check_process()?;
        let mut staff = unpoisoned(self.0.staff.lock());
        self.staff(&mut staff, &layout)?;
        drop(staff);
        Ok(Tenant::new(self.clone(), layout))
    }

    /// Changes the limits and moves tenants, all at once. Running jobs follow at their next
    /// block. After an error, nothing has moved.
    pub fn rearrange(&self, limits: &Limits, moves: &[(Tenant, Layout)]) -> Result<()> {
        self.check_process()?;
        let mut staff = unpoisoned(self.0.staff.lock());
        let before = std::mem::replace(&mut staff.limits, Arc::new(limits.clone()));
        // Even if the limits are the same: a change of cpuset resets the masks of its threads.
        staff.confine_all(&self.shared().machine);
        let staffed = (moves.iter()).try_for_each(|(_, layout)| self.staff(&mut staff, layout));
        if staffed.is_err() {
            staff.limits = before;
            staff.confine_all(&self.shared().machine);
            return staffed;
        }
        drop(staff);
        let streams = moves
            .iter()
            .map(|(t, layout)| (t.id(), t.adopt(layout.clone())));
        let streams: Vec<_> = streams.collect();
        let mut dispatch = self.shared().lock();
        let now = dispatch.now;
        dispatch.policy.set_streams(streams, now);
        dispatch.policy.set_slots(limits.slots, now);
        Ok(())
    }

    /// Waits until `signal`, which this thread made, is set or `deadline` has passed. Inside a
    /// block, this is the only way to wait for a job: the worker serves other jobs meanwhile.
    pub fn wait(&self, signal: &Signal, deadline: Option<Instant>) {
        if !signal.is_set() {
            caller::wait(self.shared(), None, signal, deadline);
        }
    }

    /// A moment, in the terms of [`crate::policy::Terms::deadline`].
    pub fn time_of(&self, moment: Instant) -> Nanos {
        self.shared().clock.at(moment)
    }

    /// How many threads it has.
    pub fn threads(&self) -> usize {
        unpoisoned(self.0.staff.lock()).threads.len()
    }

    /// The time that a worker has spent on jobs so far.
    pub fn busy_time(&self, cpu: CpuId) -> Duration {
        let worker = self.shared().workers.get(cpu.0 as usize);
        Duration::from_nanos(worker.map_or(0, |worker| worker.busy.load(Relaxed)))
    }

    /// Frees the scratch memory of the workers that are not using it.
    pub fn trim(&self) {
        self.shared().workers.iter().for_each(Worker::trim);
    }

    /// Whether this is a forked child of the process that has the threads. A child must not use
    /// the pool, whose locks may have been held at the fork, but may drop it.
    pub fn has_forked(&self) -> bool {
        self.0.process.has_forked()
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        match self.has_forked() {
            true => Err(Error::new(
                "this process was forked from the one that has the workers; make a new host",
            )),
            false => Ok(()),
        }
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    /// What each worker holds for as long as it runs.
    #[cfg(all(test, not(feature = "loom")))]
    pub(crate) fn watch_shared(&self) -> std::sync::Weak<Shared> {
        Arc::downgrade(&self.0.shared)
    }

    pub(crate) fn limits(&self) -> Arc<Limits> {
        unpoisoned(self.0.staff.lock()).limits.clone()
    }

    /// Makes sure that each of a layout's CPUs has its thread.
    fn staff(&self, staff: &mut Staff, layout: &Layout) -> Result<()> {
        if layout.streams.is_empty() || layout.streams.iter().any(|s| s.cpus.is_empty()) {
            return Err(Error::new("a tenant was given no CPU"));
        }
        for &cpu in layout.streams.iter().flat_map(|stream| &stream.cpus) {
            if !staff.threads.contains_key(&cpu) {
                let thread = self.spawn(cpu, staff.limits.mask(cpu))?;
                staff.threads.insert(cpu, thread);
            }
            let Some(refusal) = &staff.threads[&cpu].refusal else {
                continue;
            };
            let message = format!("a worker cannot be pinned to CPU {cpu}: {refusal}");
            if layout.must_pin {
                return Err(Error::new(message));
            }
            if !std::mem::replace(&mut staff.has_warned, true) {
                tracing::warn!("{message}; such workers run unpinned");
            }
        }
        Ok(())
    }

    fn spawn(&self, cpu: CpuId, mask: CpuSet) -> Result<Thread> {
        let shared = self.0.shared.clone();
        if cpu.0 as usize >= shared.workers.len() {
            return Err(Error::new(format!("this machine has no CPU {cpu}")));
        }
        let (report, started) = std::sync::mpsc::channel();
        let main = move || {
            if !MODELLED {
                let confined = confine(&mask, &shared.machine, os::confine_this_thread);
                _ = report.send((os::this_thread(), confined));
            }
            caller::become_worker(&shared, cpu);
            serve(&shared, shared.worker(cpu), Until::Told);
        };
        let builder = thread::Builder::new().name(format!("coreloom-{cpu}"));
        let builder = if MODELLED {
            builder
        } else {
            builder.stack_size(STACK_BYTES)
        };
        let failed = |error| Error::new(format!("cannot start a worker for CPU {cpu}: {error}"));
        let handle = builder.spawn(main).map_err(failed)?;
        _ = self
            .shared()
            .worker(cpu)
            .thread
            .set(handle.thread().clone());
        let report = (!MODELLED).then(|| started.recv().ok()).flatten();
        let (id, refusal) = report.unwrap_or_default();
        Ok(Thread {
            handle,
            id,
            refusal,
        })
    }
}

impl Limits {
    fn mask(&self, cpu: CpuId) -> CpuSet {
        let pinned = || CpuSet::from_iter([cpu]);
        self.masks.get(&cpu).cloned().unwrap_or_else(pinned)
    }

    pub(crate) fn floats(&self, cpu: CpuId) -> bool {
        self.mask(cpu).iter().ne([cpu])
    }
}

impl Staff {
    fn confine_all(&mut self, machine: &Machine) {
        for (&cpu, thread) in self.threads.iter_mut().filter(|_| !MODELLED) {
            let id = thread.id;
            thread.refusal = confine(&self.limits.mask(cpu), machine, |m| os::confine(id, m));
        }
    }
}

/// Gives a thread `mask`, or else all the allowed CPUs and the reason.
fn confine(
    mask: &CpuSet,
    machine: &Machine,
    set: impl Fn(&CpuSet) -> std::io::Result<()>,
) -> Option<String> {
    let refusal = set(mask).err()?;
    _ = set(&machine.allowed());
    Some(refusal.to_string())
}

impl Drop for Owner {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut unpoisoned(self.staff.get_mut()).threads);
        if self.process.has_forked() {
            return std::mem::forget(threads);
        }
        self.shared.close();
        // The last job's end may have dropped the last handle, on a worker.
        let this = thread::current().id();
        for thread in threads.into_values() {
            if thread.handle.thread().id() != this {
                _ = thread.handle.join();
            }
        }
    }
}
