//! When refusals leave an overloaded server. If each left at once, clients that retry at once would
//! keep a core busy with refusing.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::lock;

/// Little beside the wait in a full queue.
const GAP: Duration = Duration::from_millis(10);

/// The latest departure, past or planned.
#[derive(Default)]
pub struct Pacer(Mutex<Option<Instant>>);

impl Pacer {
    /// Returns when a refusal may be sent.
    pub async fn wait(&self) {
        let now = Instant::now();
        let departure = self.book(now);
        if departure > now {
            sleep_until(departure).await;
        }
    }

    fn book(&self, now: Instant) -> Instant {
        let mut latest = lock(&self.0);
        let departure = match *latest {
            Some(planned) if planned > now => planned,
            Some(past) => now.max(past + GAP),
            None => now,
        };
        *latest.insert(departure)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_refusal_leaves_at_once_and_frequent_ones_together() {
        let (pacer, start) = (Pacer::default(), Instant::now());
        let leaves = |ms| (pacer.book(start + Duration::from_millis(ms)) - start).as_millis();
        let arrivals = [0, 1, 4, 9, 10, 15, 21, 40, 100, 109];
        let departures = [0, 10, 10, 10, 20, 20, 30, 40, 100, 110];
        assert_eq!(arrivals.map(leaves), departures);
    }
}
