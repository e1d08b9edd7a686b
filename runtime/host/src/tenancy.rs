//! A model's standing with the workers, which lasts through reloads.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use coreloom_pool::policy::Usage;
use coreloom_pool::{Layout, Pool, Tenant};

use crate::threads::lock;
use crate::{Result, Statistics};

pub struct Tenancy {
    pub pool: Pool,
    /// By device, since each may have CPUs of its own.
    seats: Mutex<BTreeMap<String, Seat>>,
}

struct Seat {
    tenant: Tenant,
    /// Its usage when the figures were last reset.
    before: Usage,
}

impl Tenancy {
    pub fn new(pool: &Pool) -> Self {
        Self {
            pool: pool.clone(),
            seats: Mutex::default(),
        }
    }

    /// Makes sure that `device` has a tenant. One that it had already is not moved.
    pub fn enrol(&self, device: &str, layout: impl FnOnce() -> Layout) -> Result<()> {
        if !lock(&self.seats).contains_key(device) {
            let seat = Seat {
                tenant: self.pool.tenant(layout())?,
                before: Usage::default(),
            };
            lock(&self.seats).insert(device.to_owned(), seat);
        }
        Ok(())
    }

    /// By device, those that it has left included: their last requests may still be running.
    pub fn tenants(&self) -> BTreeMap<String, Tenant> {
        let pair = |(device, seat): (&String, &Seat)| (device.clone(), seat.tenant.clone());
        lock(&self.seats).iter().map(pair).collect()
    }

    pub fn add_usage(&self, statistics: &mut Statistics) {
        for Seat { tenant, before } in lock(&self.seats).values() {
            let usage = tenant.usage();
            statistics.cpu_time += Duration::from_nanos(usage.cpu - before.cpu);
            let starved = usage.starved.saturating_sub(before.starved);
            statistics.starved_time += Duration::from_nanos(starved);
            statistics.preemptions += usage.preemptions - before.preemptions;
            statistics.cpus_seen |= &tenant.cpus_seen();
        }
    }

    pub fn reset_usage(&self) {
        for seat in lock(&self.seats).values_mut() {
            seat.before = seat.tenant.usage();
            seat.tenant.forget_cpus_seen();
        }
    }
}
