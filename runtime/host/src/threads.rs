//! The host's own threads, which keep to given CPUs, and the locks that they share.

use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::thread::{self, Builder, JoinHandle};
use std::time::Duration;

use coreloom_abi::CpuSet;
use coreloom_pool::os;
use crossbeam_channel::{Receiver, RecvTimeoutError, bounded};

use crate::{Error, ErrorKind, Result};

/// Plugins run here, and may expect as much as a main thread has.
const STACK_BYTES: usize = 8 << 20;
/// A thread that takes longer to end is left behind, since it may be in a driver that has hung.
pub const CLOSING: Duration = Duration::from_secs(1);

/// No plugin or application code runs halfway through a change to what these locks guard.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One of the host's threads. Dropping this lets it run on.
pub struct Thread {
    handle: JoinHandle<()>,
    /// Nothing is sent. It disconnects when the thread's work has ended.
    presence: Receiver<()>,
}

impl Thread {
    /// Waits for it to end, for at most [`CLOSING`], unless it is this thread.
    pub fn join_or_leave(self) {
        if self.handle.thread().id() != thread::current().id()
            && self.presence.recv_timeout(CLOSING) == Err(RecvTimeoutError::Disconnected)
        {
            _ = self.handle.join();
        }
    }
}

/// Starts a thread, which inherits this one's CPUs and scheduling class.
pub fn spawn(name: &str, main: impl FnOnce() + Send + 'static) -> Result<Thread> {
    let (present, presence) = bounded(0);
    let handle = builder(name).spawn(move || {
        main();
        drop(present);
    });
    let handle = handle.map_err(cannot_start)?;
    Ok(Thread { handle, presence })
}

/// Does `work` on a thread of its own that keeps to `cpus`. The caller's thread is never changed.
pub fn on_cpus<T: Send>(cpus: &CpuSet, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let confined = || {
            confine(cpus);
            work()
        };
        let thread = builder("coreloom-load").spawn_scoped(scope, confined);
        let ended = thread.map_err(cannot_start)?.join();
        ended.unwrap_or_else(|payload| std::panic::resume_unwind(payload))
    })
}

pub fn confine(cpus: &CpuSet) {
    // Where a sandbox refuses this, it does so for each of the threads of every load.
    static WARNING: Once = Once::new();
    if let Err(error) = os::confine_this_thread(cpus) {
        WARNING.call_once(|| {
            tracing::warn!("a thread of the host cannot be kept to the CPUs {cpus}: {error}");
        });
    }
}

fn builder(name: &str) -> Builder {
    Builder::new().name(name.into()).stack_size(STACK_BYTES)
}

fn cannot_start(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Failed, format!("cannot start a thread: {error}"))
}
