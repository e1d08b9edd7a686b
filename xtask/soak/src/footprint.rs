//! What the process holds of the system, and whether that has stopped growing.

use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use anyhow::{Context, Result, ensure};
use coreloom::Host;

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Footprint {
    /// Since the last was taken.
    peak_mib: f64,
    resident_mib: f64,
    /// What is allocated. The rest of the resident memory is code, stacks and the gaps in the heap.
    heap_mib: f64,
    threads: usize,
    descriptors: usize,
}

impl Footprint {
    /// Of a host whose models have been unloaded, once their threads have had time to end.
    pub fn settled(host: &Host) -> Result<Self> {
        // The main thread, the host's two, and a worker for each CPU. A sample taken while slow
        // devices still wind down would hide any later growth.
        let idle = 3 + thread::available_parallelism()?.get();
        let start = Instant::now();
        thread::sleep(Duration::from_secs(2));
        while entries("/proc/self/task")? > idle {
            ensure!(start.elapsed() < PATIENCE, "threads outlive their models");
            thread::sleep(Duration::from_secs(1));
        }
        host.trim();
        let status = fs::read_to_string("/proc/self/status")?;
        let mib = |key: &str| {
            let kib = status.lines().find_map(|line| line.strip_prefix(key));
            let kib = kib.with_context(|| format!("Linux gives no {key}"))?;
            anyhow::Ok(kib.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
        };
        fs::write("/proc/self/clear_refs", "5").context("cannot reset the peak")?;
        Ok(Self {
            peak_mib: mib("VmHWM:")?,
            resident_mib: mib("VmRSS:")?,
            heap_mib: heap_bytes() as f64 / f64::from(1 << 20),
            threads: entries("/proc/self/task")?,
            descriptors: entries("/proc/self/fd")?,
        })
    }
}

fn entries(folder: &str) -> Result<usize> {
    Ok(fs::read_dir(folder)?.count())
}

#[cfg(target_env = "gnu")]
fn heap_bytes() -> usize {
    // SAFETY: it takes no pointer, and may be called from any thread.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

#[cfg(not(target_env = "gnu"))]
fn heap_bytes() -> usize {
    unimplemented!("the soak needs glibc, to ask how much is allocated")
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:10.0}{:11.1}", self.peak_mib, self.resident_mib)?;
        write!(
            f,
            "{:10.2}{:9}{:13}",
            self.heap_mib, self.threads, self.descriptors
        )
    }
}

/// Holds the second half of a run against the first. Peaks vary with the configs that were drawn.
pub fn check_level(footprints: &[Footprint]) -> Result<()> {
    let (early, late) = footprints.split_at(footprints.len() / 2);
    let check = |what: &str, allowance: f64, figure: fn(&Footprint) -> f64| {
        let [early, late] = [early, late].map(|half| half.iter().map(figure).fold(0.0, f64::max));
        ensure!(
            late <= early * allowance,
            "{what} grew from {early:.1} to {late:.1}"
        );
        Ok(())
    };
    check("peak memory", 1.25, |it| it.peak_mib)?;
    check("memory without models", 1.1, |it| it.resident_mib)?;
    check("the heap without models", 1.02, |it| it.heap_mib)?;
    check("threads", 1.0, |it| it.threads as f64)?;
    check("descriptors", 1.0, |it| it.descriptors as f64)
}
