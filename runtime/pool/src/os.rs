//! Every call to the operating system. Elsewhere than on Linux, threads are left as they are.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use coreloom_abi::{CpuId, CpuSet, Priority};

/// The kernel's name for a thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadId(#[allow(dead_code)] i32);

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Remembers which process made something. A forked child has its memory, but not its threads.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Relaxed);
            }
            static WATCH: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler only changes an atomic, which is allowed after a fork.
            WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        }
        Self(FORKS.load(Relaxed))
    }

    /// Whether this code runs in a child that was forked since. It takes no lock and no call.
    #[inline]
    pub fn has_forked(self) -> bool {
        FORKS.load(Relaxed) != self.0
    }
}

/// Gives the allocator's free pages back to the system.
pub fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and may be called from any thread.
    unsafe {
        libc::malloc_trim(0);
    }
}

pub use system::*;

#[cfg(target_os = "linux")]
mod system {
    use super::*;

    fn check(status: libc::c_int) -> io::Result<()> {
        match status {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// Confines the calling thread, and those that it makes from now on, to `cpus`.
    pub fn confine_this_thread(cpus: &CpuSet) -> io::Result<()> {
        let ids: Vec<usize> = cpus.iter().map(|cpu| cpu.0 as usize).collect();
        // The `affinity` crate's set has a fixed width.
        if ids.iter().any(|&id| id >= libc::CPU_SETSIZE as usize) {
            return confine(ThreadId(0), cpus);
        }
        affinity::set_thread_affinity(ids).map_err(|error| io::Error::other(error.to_string()))
    }

    pub fn confine(thread: ThreadId, cpus: &CpuSet) -> io::Result<()> {
        let bits = libc::c_ulong::BITS;
        let len = cpus.iter().last().map_or(0, |cpu| cpu.0 / bits) + 1;
        let mut words: Vec<libc::c_ulong> = vec![0; len as usize];
        for cpu in cpus.iter() {
            words[(cpu.0 / bits) as usize] |= 1 << (cpu.0 % bits);
        }
        let bytes = size_of_val(words.as_slice());
        // SAFETY: the kernel reads at most `bytes` bytes, which is the size of the buffer.
        check(unsafe { libc::sched_setaffinity(thread.0, bytes, words.as_ptr().cast()) })
    }

    /// The CPUs on which the calling thread may run.
    pub fn this_threads_cpus() -> Option<CpuSet> {
        let ids = affinity::get_thread_affinity().ok()?;
        Some(ids.into_iter().map(|id| CpuId(id as u32)).collect())
    }

    /// Makes the calling thread, and those that it makes, yield to more urgent ones. `High`
    /// changes nothing. An unprivileged thread cannot undo this.
    pub fn lower_this_thread(priority: Priority) -> io::Result<()> {
        let thread = this_thread().0;
        // SAFETY: a zeroed `sched_param` is priority 0, and the other calls take no pointer.
        check(unsafe {
            match priority {
                Priority::High => 0,
                Priority::Medium => {
                    let nice = libc::getpriority(libc::PRIO_PROCESS, thread as libc::id_t);
                    libc::setpriority(libc::PRIO_PROCESS, thread as libc::id_t, nice + 10)
                }
                Priority::Low => {
                    libc::sched_setscheduler(thread, libc::SCHED_IDLE, &std::mem::zeroed())
                }
            }
        })
    }

    pub fn this_thread() -> ThreadId {
        // SAFETY: the call has no arguments and cannot fail.
        ThreadId(unsafe { libc::syscall(libc::SYS_gettid) } as i32)
    }

    /// The CPU that the calling thread is on. It is read without entering the kernel.
    #[inline]
    pub fn current_cpu() -> Option<CpuId> {
        // SAFETY: the call has no arguments.
        let id = u32::try_from(unsafe { libc::sched_getcpu() }).ok();
        // loom must see the same in every execution.
        id.filter(|_| !crate::sync::MODELLED).map(CpuId)
    }

    /// How many CPUs there are, offline ones included.
    pub(crate) fn configured_cpus() -> usize {
        // SAFETY: the call takes no pointer.
        usize::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }).unwrap_or(0)
    }

    /// A number that changes every few milliseconds, and is much cheaper to read than the time.
    pub(crate) fn epoch() -> u64 {
        read_clock(libc::CLOCK_MONOTONIC_COARSE).as_nanos() as u64
    }

    /// The CPU time that the calling thread has used.
    pub fn this_threads_time() -> Duration {
        read_clock(libc::CLOCK_THREAD_CPUTIME_ID)
    }

    fn read_clock(clock: libc::clockid_t) -> Duration {
        // SAFETY: zeroes are a valid time, and the call writes only to it.
        let time = unsafe {
            let mut time: libc::timespec = std::mem::zeroed();
            libc::clock_gettime(clock, &mut time);
            time
        };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::*;

    pub fn confine_this_thread(_: &CpuSet) -> io::Result<()> {
        Ok(())
    }

    pub fn confine(_: ThreadId, _: &CpuSet) -> io::Result<()> {
        Ok(())
    }

    pub fn this_threads_cpus() -> Option<CpuSet> {
        None
    }

    pub fn lower_this_thread(_: Priority) -> io::Result<()> {
        Ok(())
    }

    pub fn this_thread() -> ThreadId {
        ThreadId(0)
    }

    pub fn current_cpu() -> Option<CpuId> {
        None
    }

    pub(crate) fn configured_cpus() -> usize {
        0
    }

    pub(crate) fn epoch() -> u64 {
        0
    }

    pub fn this_threads_time() -> Duration {
        Duration::ZERO
    }
}
