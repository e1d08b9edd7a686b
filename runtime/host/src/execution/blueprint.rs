//! All that it takes to make a [`Deployment`], so that this can be done later, on any thread.

use std::collections::BTreeMap;
use std::sync::Arc;

use coreloom_pool::Tenant;

use super::{Deployment, Ledger, Meter, Order};
use crate::Result;
use crate::placement::Allotment;
use crate::plan::ModelPlan;

pub struct Blueprint {
    pub model: ModelPlan,
    pub allotment: Allotment,
    /// One for each device of each partition.
    pub orders: Vec<Vec<Order>>,
    /// By device.
    pub tenants: BTreeMap<String, Tenant>,
    pub ledger: Arc<Ledger>,
    pub meter: Arc<Meter>,
}

impl Blueprint {
    /// Compiles the partitions that nobody has compiled yet, for as long as that takes.
    pub fn build(&self) -> Result<Deployment> {
        let on_each = |orders: &Vec<Order>| orders.iter().map(Order::fill).collect();
        let compiled = self.orders.iter().map(on_each).collect::<Result<_>>()?;
        Ok(Deployment::new(self, compiled))
    }

    /// Whether [`Blueprint::build`] has nothing to compile.
    pub(super) fn is_compiled(&self) -> bool {
        self.orders.iter().flatten().all(Order::is_filled)
    }

    /// Makes the next build start afresh on `device`, even if a stuck run keeps the old session.
    pub(super) fn distrust(&self, device: &str) {
        let orders = self.orders.iter().flatten();
        (orders.filter(|order| order.device().name == device)).for_each(Order::forget);
    }

    /// Whether what the two build can stand in for each other.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let is_same = |(own, theirs): (&Order, &Order)| {
            let streams = |it: &Self| it.allotment.on(&own.device().name).streams.len();
            own.is_like(theirs) && streams(self) == streams(other)
        };
        let (own, theirs) = (self.orders.iter().flatten(), other.orders.iter().flatten());
        self.model.config == other.model.config
            && own.clone().count() == theirs.clone().count()
            && own.zip(theirs).all(is_same)
    }
}
