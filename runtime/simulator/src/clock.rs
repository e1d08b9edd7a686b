//! The virtual clock: things that will happen, taken in order of time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use coreloom_pool::policy::Nanos;

/// Workers, models, flights and legs are named by their indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Event {
    Pool(PoolEvent),
    /// An engine has finished this leg.
    EngineDone(u32),
    /// This flight has its outputs, or has failed.
    Landed(u32),
    /// This model has been compiled for this one of its ways.
    Compiled(u32, u32),
    /// A request of this model is due.
    Due(u32),
    /// A batch's wait, a request's deadline or one of `Auto`'s times may be over for this model.
    Look(u32),
    /// A run on an accelerator may have held others up for as long as it can.
    ClaimEnds,
    /// A placer asked to be called again now.
    Rebalance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PoolEvent {
    BlockEnd(u32),
    Awake(u32),
    /// This worker may have waited long enough for its job's next step.
    Impatient(u32),
    Tick,
}

/// Events at one time come in the order of their values, so nothing depends on chance.
#[derive(Default)]
pub(crate) struct Clock {
    now: Nanos,
    events: BinaryHeap<Reverse<(Nanos, Event)>>,
}

impl Clock {
    pub fn now(&self) -> Nanos {
        self.now
    }

    pub fn at(&mut self, time: Nanos, event: Event) {
        self.events.push(Reverse((time.max(self.now), event)));
    }

    pub fn after(&mut self, wait: Nanos, event: Event) {
        self.at(self.now.saturating_add(wait), event);
    }

    /// Moves on to the next event.
    pub fn advance(&mut self) -> Option<Event> {
        let Reverse((time, event)) = self.events.pop()?;
        self.now = time;
        Some(event)
    }
}

pub(crate) fn nanos(time: Duration) -> Nanos {
    Nanos::try_from(time.as_nanos()).unwrap_or(Nanos::MAX)
}
