//! The cores that the hosts of this process hold, so that no two believe they have the same.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use coreloom_abi::CpuSet;
use coreloom_pool::os::Process;

use crate::placement::Placement;
use crate::threads::lock;
use crate::{Error, ErrorKind, Result};

static HELD: Mutex<Vec<Claim>> = Mutex::new(Vec::new());

struct Claim {
    host: u64,
    process: Process,
    holder: String,
    cpus: CpuSet,
}

/// One host's part in the list. A host on an assumed machine has none, nor has one that has ended.
pub struct Claims(Mutex<Option<u64>>);

impl Claims {
    pub fn new(is_live: bool) -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        Self(Mutex::new(is_live.then(|| LAST.fetch_add(1, Relaxed))))
    }

    /// Holds what all of `placements` hold, in place of what it held.
    pub fn hold(&self, placements: &[&Placement]) -> Result<()> {
        let number = lock(&self.0);
        let Some(host) = *number else { return Ok(()) };
        let mut wanted = Vec::new();
        for placement in placements {
            let models = placement.models.iter().map(|it| ("model", it));
            let all = models.chain(placement.pools.iter().map(|it| ("pool", it)));
            for (kind, (name, allotment)) in all.filter(|(_, (_, it))| !it.held.is_empty()) {
                wanted.push(Claim {
                    host,
                    process: Process::current(),
                    holder: format!("{kind} {name:?}"),
                    cpus: allotment.held.clone(),
                });
            }
        }
        let mut held = lock(&HELD);
        held.retain(|claim| !claim.process.has_forked());
        for other in held.iter().filter(|other| other.host != host) {
            if let Some(own) = wanted.iter().find(|own| !own.cpus.is_disjoint(&other.cpus)) {
                let cpus = &own.cpus & &other.cpus;
                let message = format!(
                    "{} cannot have the CPUs {cpus}: {} of another host in this process holds them",
                    own.holder, other.holder
                );
                return Err(Error::new(ErrorKind::Config, message));
            }
        }
        held.retain(|claim| claim.host != host);
        held.extend(wanted);
        Ok(())
    }

    /// For good, even if a change that is under way goes on.
    pub fn release(&self) {
        let host = lock(&self.0).take();
        lock(&HELD).retain(|claim| Some(claim.host) != host);
    }
}

impl Drop for Claims {
    fn drop(&mut self) {
        self.release();
    }
}
