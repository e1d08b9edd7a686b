//! The thread that says when a batch has waited enough, a deadline has passed, or a device is stuck.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use coreloom_abi::CpuSet;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};

use crate::Result;
use crate::threads::{self, Thread};

/// What the timer rings. It does so on its own thread, so `ring` must be brief.
pub trait Alarm: Send + Sync {
    fn ring(self: Arc<Self>);
}

#[derive(Clone)]
pub struct Timer(Sender<Order>);

enum Order {
    Ring(Instant, Weak<dyn Alarm>),
    MoveTo(CpuSet),
    End,
}

impl Timer {
    pub fn start() -> Result<(Self, Thread)> {
        let (sender, orders) = unbounded();
        let thread = threads::spawn("coreloom-timer", move || serve(&orders))?;
        Ok((Self(sender), thread))
    }

    pub fn ring_at(&self, time: Instant, alarm: Weak<dyn Alarm>) {
        _ = self.0.send(Order::Ring(time, alarm));
    }

    pub fn move_to(&self, cpus: CpuSet) {
        _ = self.0.send(Order::MoveTo(cpus));
    }

    pub fn end(&self) {
        _ = self.0.send(Order::End);
    }
}

fn serve(orders: &Receiver<Order>) {
    let mut alarms = BTreeMap::<Instant, Vec<Weak<dyn Alarm>>>::new();
    loop {
        let order = match alarms.first_key_value() {
            Some((&time, _)) => orders.recv_deadline(time),
            None => orders.recv().map_err(RecvTimeoutError::from),
        };
        match order {
            Ok(Order::Ring(time, alarm)) => alarms.entry(time).or_default().push(alarm),
            Ok(Order::MoveTo(cpus)) => threads::confine(&cpus),
            Ok(Order::End) | Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
        }
        while let Some(due) = alarms
            .first_entry()
            .filter(|due| *due.key() <= Instant::now())
        {
            let alarms = due.remove();
            (alarms.iter().filter_map(Weak::upgrade)).for_each(Alarm::ring);
        }
    }
}
