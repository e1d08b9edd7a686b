//! Where Linux says that a process's threads run.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};

/// For each thread, the CPUs that it was found running on, one for each time.
pub struct Sightings(BTreeMap<OsString, Vec<usize>>);

impl Sightings {
    /// Watches a command to its end, and also gives what it printed, which must fit in a pipe.
    pub fn of(command: &mut Command) -> Result<(Self, Vec<u8>)> {
        let mut process = command.stdout(Stdio::piped()).spawn()?;
        let mut seen = BTreeMap::<_, Vec<_>>::new();
        while process.try_wait()?.is_none() {
            let threads = fs::read_dir(format!("/proc/{}/task", process.id()));
            for thread in threads.into_iter().flatten().flatten() {
                if let Some(cpu) = running_on(&thread.path()) {
                    seen.entry(thread.file_name()).or_default().push(cpu);
                }
            }
            thread::sleep(Duration::from_millis(20));
        }
        let output = process.wait_with_output()?;
        ensure!(output.status.success(), "it ended with {}", output.status);
        Ok((Self(seen), output.stdout))
    }

    /// How often any thread was found on this CPU.
    pub fn on(&self, cpu: usize) -> usize {
        self.0.values().flatten().filter(|it| **it == cpu).count()
    }

    /// The CPUs of the two threads that ran most often, in order.
    pub fn busiest(self) -> Vec<BTreeSet<usize>> {
        let mut threads: Vec<_> = self.0.into_values().collect();
        threads.sort_by_key(|cpus| std::cmp::Reverse(cpus.len()));
        let mut busiest: Vec<_> = threads
            .into_iter()
            .take(2)
            .map(BTreeSet::from_iter)
            .collect();
        busiest.sort();
        busiest
    }
}

/// The CPU of the thread that has this folder in `/proc`, if it is running now.
fn running_on(thread: &Path) -> Option<usize> {
    let stat = fs::read_to_string(thread.join("stat")).ok()?;
    // After the name come field 3, the state, and so on to field 39, the CPU.
    let fields: Vec<_> = stat.rsplit(") ").next()?.split(' ').collect();
    fields.get(36).filter(|_| fields[0] == "R")?.parse().ok()
}
