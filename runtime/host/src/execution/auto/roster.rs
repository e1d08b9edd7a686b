//! Where each of a model's routes stands, and which takes a request. It has no threads or clock.
//!
//! ```text
//! Cold ─▶ Due ─▶ Compiling ─▶ Unproven ─▶ OnTrial ─▶ Ready ─▶ Cold, when a better one is ready
//!   ▲                │                       │         │
//!   └─── in time ─── Aside ◀─────────────────┴─────────┘
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::{AutoOptions, Hint, ModelConfig};
use crate::execution::Deployment;

/// The wait before a device is tried again doubles at most this often.
const MOST_DOUBLINGS: u32 = 6;
/// A replica that does less than this share of the best one's work adds only stragglers.
const LEAST_SHARE: f64 = 0.1;
/// A replica that has been idle for so many times its pace is measured anew.
const STALE_AFTER: u32 = 50;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Cold,
    /// It is to be compiled.
    Due,
    Compiling,
    /// It is compiled, and has yet to agree with a route that is ready.
    Unproven,
    OnTrial,
    Ready,
    /// For good, if there is no `until`.
    Aside {
        until: Option<Instant>,
        why: String,
    },
}

/// One route.
#[derive(Default)]
pub struct Member {
    pub phase: Phase,
    pub deployment: Option<Arc<Deployment>>,
    /// Counts its deployments, so that a late failure of one does not harm the next.
    pub generation: u64,
    pub running: usize,
    pub is_engine: bool,
    /// How often it has been set aside since it last answered a request.
    strikes: u32,
    /// How long a request takes, and when that was last seen.
    pace: Option<(Duration, Instant)>,
}

pub struct Roster {
    /// Best first.
    pub members: Vec<Member>,
    pub options: AutoOptions,
    /// The route that answers while a better one compiles.
    pub stand_in: Option<usize>,
    pub is_cumulative: bool,
    /// Deployments to drop once no lock is held.
    pub spent: Vec<Arc<Deployment>>,
}

impl Member {
    pub fn lanes(&self) -> usize {
        self.deployment.as_ref().map_or(0, |it| it.lanes())
    }

    pub fn has_free_lane(&self) -> bool {
        self.running < self.lanes()
    }

    pub fn is_aside(&self) -> bool {
        matches!(self.phase, Phase::Aside { .. })
    }

    /// Notes an answer that took `time`, if it had a lane to itself.
    pub fn answered(&mut self, time: Option<Duration>, now: Instant) {
        self.strikes = 0;
        if let Some(time) = time {
            let before = self.pace(now).unwrap_or(time);
            self.pace = Some(((before * 3 + time) / 4, now));
        }
    }

    fn pace(&self, now: Instant) -> Option<Duration> {
        let (pace, seen) = self.pace?;
        (self.running > 0 || now - seen < pace * STALE_AFTER).then_some(pace)
    }

    /// Requests a second.
    fn rate(&self, pace: Duration) -> f64 {
        self.lanes() as f64 / pace.as_secs_f64()
    }
}

impl Roster {
    pub fn new(config: &ModelConfig, are_engines: impl Iterator<Item = bool>) -> Self {
        let member = |is_engine| Member {
            is_engine,
            ..Member::default()
        };
        let members: Vec<_> = are_engines.map(member).collect();
        let options = config.auto.unwrap_or_default();
        let stand_in = members.iter().position(|member| !member.is_engine);
        Self {
            members,
            options,
            stand_in: stand_in.filter(|_| options.start_on_cpu),
            is_cumulative: config.hint == Hint::CumulativeThroughput,
            spent: Vec::new(),
        }
    }

    /// The routes that are in `phase`.
    pub fn all(&self, phase: Phase) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(move |&route| self.members[route].phase == phase)
    }

    /// The routes that take new requests.
    pub fn serving(&self) -> impl Iterator<Item = &Member> {
        let routes = self.all(Phase::Ready).take(self.wanted_at_once());
        routes.map(|route| &self.members[route])
    }

    /// The routes that should serve, and do not yet.
    pub fn coming(&self) -> impl Iterator<Item = usize> {
        let wanted = self.standing().take(self.wanted_at_once());
        wanted.filter(|&route| self.members[route].phase != Phase::Ready)
    }

    /// The route for a request that has failed on those `tried`.
    pub fn pick(&self, tried: &[usize], now: Instant) -> Option<usize> {
        let untried = || (self.all(Phase::Ready)).filter(|route| !tried.contains(route));
        if !self.is_cumulative {
            return untried().next();
        }
        let rate = |route: usize| {
            let member = &self.members[route];
            member.pace.map_or(0.0, |(pace, _)| member.rate(pace))
        };
        let best = untried().max_by(|&a, &b| rate(a).total_cmp(&rate(b)).then(b.cmp(&a)))?;
        let helps = |&route: &usize| {
            let member = &self.members[route];
            let is_fast = |pace| member.rate(pace) >= rate(best) * LEAST_SHARE;
            member.has_free_lane() && member.pace(now).is_none_or(is_fast)
        };
        // One that is not measured comes first, and then the quickest.
        let helpful = untried().filter(helps);
        let quickest = helpful.min_by_key(|&route| self.members[route].pace(now));
        quickest.or(Some(best))
    }

    /// The routes worth compiling for a request that [`Roster::pick`] has none for.
    pub fn awaited(&self, tried: &[usize]) -> Vec<usize> {
        let is_left = |route: &usize| match self.is_cumulative {
            true => tried.is_empty(),
            false => tried.iter().all(|failed| failed < route),
        };
        let left = || self.standing().filter(is_left);
        let stand_in = left().find(|&route| Some(route) == self.stand_in);
        left().take(1).chain(stand_in).collect()
    }

    /// Whether a request that has failed on those `tried` has anywhere to go.
    pub fn has_way(&self, tried: &[usize]) -> bool {
        self.all(Phase::Ready).any(|it| !tried.contains(&it)) || !self.awaited(tried).is_empty()
    }

    pub fn summon(&mut self, route: usize) {
        if self.members[route].phase == Phase::Cold {
            self.members[route].phase = Phase::Due;
        }
    }

    pub fn compiled(&mut self, route: usize, deployment: Deployment, phase: Phase) {
        let member = &mut self.members[route];
        (member.phase, member.deployment) = (phase, Some(Arc::new(deployment)));
        member.generation += 1;
        member.pace = None;
    }

    /// Stops using `route`, for a time from `now` or else for good.
    pub fn set_aside(&mut self, route: usize, why: String, now: Option<Instant>) {
        let member = &mut self.members[route];
        let wait = self.options.try_again * (1 << member.strikes.min(MOST_DOUBLINGS));
        member.strikes = member.strikes.saturating_add(1);
        let until = now.map(|now| now + wait);
        self.release(route, Phase::Aside { until, why });
    }

    /// Makes the moves that need no event. Spare routes are kept if a request `may_need` them.
    pub fn tidy(&mut self, may_need: bool, now: Instant) {
        for route in (0..self.members.len()).rev() {
            match self.members[route].phase {
                Phase::Aside { until, .. } if until.is_some_and(|until| until <= now) => {
                    self.members[route].phase = Phase::Cold;
                }
                Phase::Unproven if !self.needs_proof(route) => {
                    self.members[route].phase = Phase::Ready;
                }
                _ => {}
            }
        }
        let best = self.all(Phase::Ready).next();
        if let Some(best) = best.filter(|_| !self.is_cumulative && !may_need) {
            for route in best + 1..self.members.len() {
                let member = &self.members[route];
                if member.deployment.is_some() && member.running == 0 {
                    self.release(route, Phase::Cold);
                }
            }
        }
    }

    /// When [`Roster::tidy`] has something to do, or a route is to be compiled.
    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let time = |member: &Member| match member.phase {
            Phase::Due => Some(now),
            Phase::Aside { until, .. } => until,
            _ => None,
        };
        self.members.iter().filter_map(time).min()
    }

    /// An engine is checked against a route that it would take requests from.
    fn needs_proof(&self, route: usize) -> bool {
        let is_relieved = |other| self.is_cumulative || other > route;
        self.options.check
            && self.members[route].is_engine
            && self.all(Phase::Ready).any(is_relieved)
    }

    fn release(&mut self, route: usize, phase: Phase) {
        self.members[route].phase = phase;
        self.spent.extend(self.members[route].deployment.take());
    }

    fn standing(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&route| !self.members[route].is_aside())
    }

    fn wanted_at_once(&self) -> usize {
        if self.is_cumulative { usize::MAX } else { 1 }
    }
}
