//! `LongestQueue`: an example of a third party's scheduler that rebalances a running host.
//!
//! Its models divide the free cores. Whenever it is asked again, one core moves from the model
//! with the least to do to the one with the most. It keeps no state: the host shows it its last
//! answer.

#![forbid(unsafe_code)]

use std::path::Path;
use std::time::Duration;

use coreloom_abi::{
    CpuSet, Demand, Error, Grant, Hold, PlaceAnswer, PlaceRequest, Placer, Plugin, Result,
};
use serde::Deserialize;

coreloom_abi::export!(LongestQueue: placer);

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct LongestQueue {
    every_ms: f64,
}

impl Default for LongestQueue {
    fn default() -> Self {
        Self { every_ms: 100.0 }
    }
}

impl Plugin for LongestQueue {
    const NAME: &str = "LongestQueue";
    const SUMMARY: &str = "divides the free cores, and moves them to the longest queue";
    const OPTIONS: &str = "every_ms: how often one core may move (100)";

    fn open(&mut self, _: &Path) -> Result<()> {
        match (1.0..=3_600_000.0).contains(&self.every_ms) {
            true => Ok(()),
            false => Err(Error::new("every_ms must be from 1 to 3600000")),
        }
    }
}

impl Placer for LongestQueue {
    fn place(request: &PlaceRequest<'_, Self>) -> Result<PlaceAnswer> {
        let (machine, demands) = (&request.machine, &request.demands[..]);
        let touched = machine.with_siblings(&(&machine.allowed() - &request.free));
        let cores = machine.group_by(&(&request.free - &touched), |cpu| cpu.core);
        let mut shares = deal(cores.into_values().collect(), demands);
        move_one(&mut shares, demands);

        let grant = |cores: Vec<CpuSet>| match cores.into_iter().reduce(|a, b| &a | &b) {
            Some(cpus) => Ok(Grant::new(cpus, Hold::Exclusive, "its share, by its queue")),
            None => Err("there are fewer free cores than models".to_owned()),
        };
        let every_ms = demands.iter().map(|demand| demand.options.every_ms);
        let wait = Duration::from_secs_f64(every_ms.fold(3_600_000.0, f64::min) / 1e3);
        Ok(PlaceAnswer::new(shares.into_iter().map(grant)).again_after(wait))
    }
}

/// Each model's cores: those that it had, unless that would leave a newcomer with none.
fn deal(cores: Vec<CpuSet>, demands: &[Demand<'_, LongestQueue>]) -> Vec<Vec<CpuSet>> {
    let had = |demand: &Demand<_>| cores.iter().any(|core| core.is_subset(&demand.previous));
    let is_settled = demands.iter().all(had);
    let mut shares = vec![Vec::new(); demands.len()];
    for core in cores {
        let able = (0..demands.len()).filter(|&i| core.is_subset(&demands[i].usable));
        let is_owner = |i: usize| is_settled && core.is_subset(&demands[i].previous);
        if let Some(taker) = able.min_by_key(|&i| (!is_owner(i), shares[i].len())) {
            shares[taker].push(core);
        }
    }
    shares
}

/// Moves a core to the model with the most requests for each core, if requests wait there and
/// the giver is still the better off afterwards.
fn move_one(shares: &mut [Vec<CpuSet>], demands: &[Demand<'_, LongestQueue>]) -> Option<()> {
    let each = |i: usize, change: f64| {
        let load = demands[i].load;
        (load.queued + load.running) as f64 / (shares[i].len() as f64 + change)
    };
    let waiting = (0..demands.len()).filter(|&i| demands[i].load.queued > 0);
    let taker = waiting.max_by(|&a, &b| each(a, 0.0).total_cmp(&each(b, 0.0)))?;
    let givers = (0..demands.len()).filter(|&i| shares[i].len() > 1);
    let givers = givers.filter(|&i| each(i, -1.0) < each(taker, 0.0));
    let giver = givers.min_by(|&a, &b| each(a, -1.0).total_cmp(&each(b, -1.0)))?;
    let suits = |core: &CpuSet| core.is_subset(&demands[taker].usable);
    let position = shares[giver].iter().rposition(suits)?;
    let core = shares[giver].remove(position);
    shares[taker].push(core);
    Some(())
}

#[cfg(test)]
mod tests {
    use coreloom_abi::Machine;

    use super::*;

    /// The answer for models with these CPUs and so many requests waiting, on six cores.
    fn place(models: &[(&str, u64)]) -> Vec<String> {
        let (options, mut request) = (LongestQueue::default(), PlaceRequest::new(Machine::flat(6)));
        for &(previous, queued) in models {
            let mut demand = Demand::new("model", &options, request.free.clone());
            demand.previous = previous.parse().unwrap_or_default();
            demand.load.queued = queued;
            request.demands.push(demand);
        }
        let grants = LongestQueue::place(&request).unwrap().grants.into_iter();
        grants
            .map(|grant| grant.unwrap().cpus.to_string())
            .collect()
    }

    #[test]
    fn one_core_at_a_time_goes_to_the_longest_queue_and_each_model_keeps_one() {
        assert_eq!(place(&[("", 0), ("", 0)]), ["0,2,4", "1,3,5"]);
        assert_eq!(place(&[("0-2", 0), ("3-5", 9)]), ["0-1", "2-5"]);
        assert_eq!(place(&[("0", 0), ("1-5", 9)]), ["0", "1-5"]);
        assert_eq!(place(&[("0-2", 8), ("3-5", 9)]), ["0-2", "3-5"]);
        assert_eq!(place(&[("0-5", 0), ("", 0)]), ["0,2,4", "1,3,5"]);
    }
}
