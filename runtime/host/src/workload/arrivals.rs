//! When the requests of open-loop traffic are due.

use std::time::Duration;

use crate::config::Traffic;

/// The endless, rising times at which one model's requests are due, from the start of a run.
#[derive(Clone, Debug)]
pub struct Arrivals {
    gaps: Gaps,
    last: Option<Duration>,
}

#[derive(Clone, Debug)]
enum Gaps {
    Exponential { mean: f64, random: fastrand::Rng },
    Equal(Duration),
}

impl Arrivals {
    /// `None` for [`Traffic::Saturate`], where a request is due as soon as another has ended.
    pub fn new(traffic: Traffic, model: &str, seed: u64) -> Option<Self> {
        let gaps = match traffic {
            Traffic::Saturate => return None,
            Traffic::Periodic { every } => Gaps::Equal(every),
            Traffic::Poisson { per_second } => Gaps::Exponential {
                mean: 1.0 / per_second,
                random: super::random(seed, model),
            },
        };
        Some(Self { gaps, last: None })
    }
}

impl Iterator for Arrivals {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        let gap = match &mut self.gaps {
            Gaps::Equal(_) if self.last.is_none() => Duration::ZERO,
            Gaps::Equal(gap) => *gap,
            Gaps::Exponential { mean, random } => {
                Duration::try_from_secs_f64(*mean * (1.0 - random.f64()).recip().ln()).ok()?
            }
        };
        self.last = Some(self.last.unwrap_or_default().checked_add(gap)?);
        self.last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first(count: usize, traffic: Traffic, model: &str, seed: u64) -> Vec<f64> {
        let arrivals = Arrivals::new(traffic, model, seed).unwrap();
        arrivals.take(count).map(|due| due.as_secs_f64()).collect()
    }

    #[test]
    fn periodic_traffic_starts_at_once() {
        let every = Duration::from_millis(250);
        let times = first(3, Traffic::Periodic { every }, "a", 0);
        assert_eq!(times, [0.0, 0.25, 0.5]);
    }

    #[test]
    fn poisson_traffic_has_exponential_gaps_that_follow_the_seed_and_the_model() {
        let traffic = Traffic::Poisson { per_second: 100.0 };
        let times = first(20_000, traffic, "a", 1);
        assert!((195.0..205.0).contains(&times[19_999]));
        let long = times.windows(2).filter(|pair| pair[1] - pair[0] > 0.01);
        assert!((long.count() as f64 / 20_000.0 - (-1f64).exp()).abs() < 0.015);

        assert_eq!(first(5, traffic, "a", 1), times[..5]);
        assert_ne!(first(5, traffic, "a", 2), times[..5]);
        assert_ne!(first(5, traffic, "b", 1), times[..5]);
    }
}
