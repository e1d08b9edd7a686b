//! Where each of a model's routes stands, and which takes a request.
//!
//! ```text
//! Cold ─▶ Compiling ─▶ Unproven ─▶ OnTrial ─▶ Ready ─▶ Cold, when a better one is ready
//!   ▲          │                       │         │
//!   └ in time Aside ◀──────────────────┴─────────┘
//! ```

use std::time::Duration;

use crate::config::{AutoOptions, Hint, ModelConfig};
use crate::plan::{AutoPlan, Route};
use crate::queue::Capacity;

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
    Compiling,
    /// It is compiled, and has yet to agree with a route that is ready.
    Unproven,
    OnTrial,
    Ready,
    /// For good, if there is no `until`.
    Aside {
        until: Option<Duration>,
        why: String,
    },
}

/// One route.
#[derive(Default)]
pub struct Member {
    pub device: String,
    pub phase: Phase,
    /// While it is compiled.
    pub capacity: Option<Capacity>,
    /// What its device's datasheet leads one to expect.
    stated: Option<Capacity>,
    /// Counts its compilations, so that a late failure of one does not harm the next.
    pub generation: u64,
    pub running: usize,
    pub is_engine: bool,
    /// Since when it has failed requests that no other route answered, and answered none.
    pub failing_since: Option<Duration>,
    /// How often it has been set aside since it last answered a request.
    strikes: u32,
    /// How long a request takes, and when that was last seen.
    pace: Option<(Duration, Duration)>,
}

pub struct Roster {
    /// Best first.
    pub members: Vec<Member>,
    pub options: AutoOptions,
    /// The route that answers while a better one compiles.
    pub stand_in: Option<usize>,
    pub is_cumulative: bool,
    /// Of the best candidate that is not open yet: how many routes are better, and its `stated`.
    unopened: Option<(usize, Option<Capacity>)>,
}

impl Member {
    pub fn compiled(&mut self, capacity: Capacity, phase: Phase) {
        (self.phase, self.capacity) = (phase, Some(capacity));
        self.generation += 1;
        (self.pace, self.failing_since) = (None, None);
    }

    pub fn release(&mut self, phase: Phase) {
        (self.phase, self.capacity) = (phase, None);
    }

    /// Takes over what is settled about `old`, and says whether that is ready.
    pub fn inherit(&mut self, old: &Self) -> bool {
        if old.phase == Phase::Ready || old.is_aside() {
            (self.phase, self.capacity) = (old.phase.clone(), old.capacity);
        }
        self.strikes = old.strikes;
        self.phase == Phase::Ready
    }

    /// Whether it is compiled as it was at `generation`.
    pub fn is_still(&self, generation: u64) -> bool {
        self.generation == generation && self.capacity.is_some()
    }

    fn lanes(&self) -> usize {
        self.capacity.map_or(0, |it| it.lanes)
    }

    pub fn has_free_lane(&self) -> bool {
        self.running < self.lanes()
    }

    fn is_aside(&self) -> bool {
        matches!(self.phase, Phase::Aside { .. })
    }

    /// Notes an answer that took `time`, if it had a lane to itself.
    pub fn answered(&mut self, time: Option<Duration>, now: Duration) {
        (self.strikes, self.failing_since) = (0, None);
        if let Some(time) = time {
            let before = self.pace(now).unwrap_or(time);
            self.pace = Some(((before * 3 + time) / 4, now));
        }
    }

    fn pace(&self, now: Duration) -> Option<Duration> {
        let (pace, seen) = self.pace?;
        (self.running > 0 || now - seen < pace * STALE_AFTER).then_some(pace)
    }

    /// Requests a second.
    fn rate(&self, pace: Duration) -> f64 {
        self.lanes() as f64 / pace.as_secs_f64()
    }
}

impl Roster {
    pub fn new(config: &ModelConfig, plan: &AutoPlan) -> Self {
        let member = |Route { device, .. }: &Route| Member {
            device: device.name.clone(),
            is_engine: device.is_engine(),
            stated: Capacity::stated(config, device),
            ..Member::default()
        };
        let members: Vec<_> = plan.routes.iter().map(member).collect();
        let options = config.auto.unwrap_or_default();
        let stand_in = members.iter().position(|member| !member.is_engine);
        let mut roster = Self {
            members,
            options,
            stand_in: stand_in.filter(|_| options.start_on_cpu),
            is_cumulative: config.hint == Hint::CumulativeThroughput,
            unopened: None,
        };
        roster.follow(config, plan);
        roster
    }

    /// Notes what is still to be opened under `plan`, which has the same routes.
    pub fn follow(&mut self, config: &ModelConfig, plan: &AutoPlan) {
        self.unopened = plan.unopened.first().map(|device| {
            let better = plan.candidates.iter().take_while(|it| **it != device.name);
            let is_route = |name: &&String| self.members.iter().any(|it| it.device == **name);
            let stated = Capacity::stated(config, device);
            (better.filter(is_route).count(), stated)
        });
    }

    /// Whether a device that is not open yet would serve if it were.
    pub fn expects_another(&self) -> bool {
        self.unopened.is_some_and(|(better, _)| {
            self.is_cumulative || self.members[..better].iter().all(Member::is_aside)
        })
    }

    /// What the best device that is on its way says that it will take.
    pub fn stated_by_newcomer(&self) -> Option<Capacity> {
        match self.expects_another() {
            true => self.unopened?.1,
            false => self.members[self.coming().next()?].stated,
        }
    }

    /// The routes that are in `phase`.
    pub fn all(&self, phase: Phase) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(move |&route| self.members[route].phase == phase)
    }

    /// The routes that take new requests.
    pub fn serving(&self) -> impl Iterator<Item = usize> {
        self.all(Phase::Ready).take(self.wanted_at_once())
    }

    /// The routes that should serve, and do not yet.
    pub fn coming(&self) -> impl Iterator<Item = usize> {
        let wanted = self.standing().take(self.wanted_at_once());
        wanted.filter(|&route| self.members[route].phase != Phase::Ready)
    }

    /// The route for a request that has failed on those `tried`.
    pub fn pick(&self, tried: &[usize], now: Duration) -> Option<usize> {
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

    /// Stops using `route`, for a time from `now` or else for good.
    pub fn set_aside(&mut self, route: usize, why: String, now: Option<Duration>) {
        let member = &mut self.members[route];
        let wait = self.options.try_again * (1 << member.strikes.min(MOST_DOUBLINGS));
        member.strikes = member.strikes.saturating_add(1);
        let until = now.map(|now| now + wait);
        member.release(Phase::Aside { until, why });
    }

    /// Makes the moves that need no event, and returns the spare routes that it has released.
    /// Those are kept if a request `may_need` them.
    pub fn tidy(&mut self, may_need: bool, now: Duration) -> Vec<usize> {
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
        let best = best.filter(|_| !self.is_cumulative && !may_need);
        let worse = best.map_or(0..0, |best| best + 1..self.members.len());
        let is_idle = |member: &Member| member.capacity.is_some() && member.running == 0;
        let spare: Vec<usize> = worse.filter(|&it| is_idle(&self.members[it])).collect();
        (spare.iter()).for_each(|&route| self.members[route].release(Phase::Cold));
        spare
    }

    /// When [`Roster::tidy`] has something to do.
    pub fn wake_at(&self) -> Option<Duration> {
        let time = |member: &Member| match member.phase {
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

    fn standing(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&route| !self.members[route].is_aside())
    }

    fn wanted_at_once(&self) -> usize {
        if self.is_cumulative { usize::MAX } else { 1 }
    }
}
