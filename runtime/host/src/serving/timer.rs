//! The thread that tells stations when a batch has waited enough, or a deadline has passed.

use std::collections::BTreeMap;
use std::sync::Weak;
use std::thread::JoinHandle;
use std::time::Instant;

use coreloom_abi::CpuSet;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};

use super::Station;
use crate::{Result, threads};

#[derive(Clone)]
pub struct Timer(Sender<Order>);

enum Order {
    Ring(Instant, Weak<Station>),
    MoveTo(CpuSet),
    End,
}

impl Timer {
    pub fn start() -> Result<(Self, JoinHandle<()>)> {
        let (sender, orders) = unbounded();
        let thread = threads::spawn("coreloom-timer", move || serve(&orders))?;
        Ok((Self(sender), thread))
    }

    pub(super) fn ring_at(&self, time: Instant, station: Weak<Station>) {
        _ = self.0.send(Order::Ring(time, station));
    }

    pub fn move_to(&self, cpus: CpuSet) {
        _ = self.0.send(Order::MoveTo(cpus));
    }

    pub fn end(&self) {
        _ = self.0.send(Order::End);
    }
}

fn serve(orders: &Receiver<Order>) {
    let mut alarms = BTreeMap::<Instant, Vec<Weak<Station>>>::new();
    loop {
        let order = match alarms.first_key_value() {
            Some((&time, _)) => orders.recv_deadline(time),
            None => orders.recv().map_err(RecvTimeoutError::from),
        };
        match order {
            Ok(Order::Ring(time, station)) => alarms.entry(time).or_default().push(station),
            Ok(Order::MoveTo(cpus)) => threads::confine(&cpus),
            Ok(Order::End) | Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
        }
        while let Some(due) = alarms
            .first_entry()
            .filter(|due| *due.key() <= Instant::now())
        {
            let stations = due.remove();
            stations
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|station| station.ring());
        }
    }
}
