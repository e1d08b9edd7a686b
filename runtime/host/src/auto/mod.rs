//! What `Auto` does with a model's requests and devices. It has no threads and no clock, so that
//! the host and the simulator make the same decisions.
//!
//! A *route* is the whole model on one candidate. A request, or a batch, makes one *attempt* after
//! another, each on one route. After every event, and at [`Dispatcher::wake_at`], the driver calls
//! [`Dispatcher::decide`] and does what that says. Times count from any one moment.

mod attempts;
mod roster;

use std::time::Duration;

use crate::config::ModelConfig;
use crate::plan::AutoPlan;
use crate::queue::{self, Capacity};
use crate::{Error, ErrorKind, Result};
use attempts::{Attempt, Trip};
use roster::{Phase, Roster};

/// Better devices are left alone for so long after loading, unless a request is answered sooner.
/// Their work would take CPUs from the first request, which mostly comes at once.
const HEAD_START: Duration = Duration::from_millis(250);
/// And for so long after that answer, so that a program that wants no more never opens them.
const LAST_CALL: Duration = Duration::from_millis(50);

/// A run that never ends keeps its compiled model and a thread. A device that has so many such
/// copies is not compiled for again until one of them has ended.
const MOST_STUCK_COPIES: usize = 3;

/// Whether a device may be compiled for, which has `stuck_copies` that hold abandoned runs.
pub fn admit(stuck_copies: usize) -> coreloom_abi::Result<()> {
    if stuck_copies < MOST_STUCK_COPIES {
        return Ok(());
    }
    let message = format!("{stuck_copies} compiled models are still stuck on it");
    Err(coreloom_abi::Error::new(message))
}

/// The state of one model. `T` is a request.
pub struct Dispatcher<T> {
    roster: Roster,
    start: Start,
    /// Those for which no route is ready.
    waiting: Vec<Trip<T>>,
    attempts: Vec<Attempt<T>>,
    last_attempt: AttemptId,
    actions: Vec<Action<T>>,
}

/// When the better devices are brought on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    Later,
    /// Then, or when the first request that is under way by then has ended.
    After(Duration),
    At(Duration),
    Begun,
}

pub type AttemptId = u64;

/// What the driver must do. Routes are named by their places in the plan.
pub enum Action<T> {
    /// Compile the route, and then call [`Dispatcher::compiled`].
    Compile(usize),
    /// Let go of the route's compiled form.
    Free(usize),
    /// If the route is compiled again, take nothing from its present form.
    Distrust(usize),
    /// Run the request, and then call [`Dispatcher::answered`] or [`Dispatcher::failed`].
    Run(AttemptId, usize, T),
    /// Run the witness, and then call [`Dispatcher::checked`] or [`Dispatcher::failed`].
    Check(AttemptId, usize),
    /// Stop an attempt that may never end. Nothing more is to be said of it.
    Abandon(AttemptId, Error),
    /// The request has nowhere left to go.
    Fail(T, Error),
    Warn(String),
}

/// How far a model is from serving on the best route that works.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    Ready,
    /// A device is compiled, and no request has come to check it with.
    NeedsInput,
    Coming,
}

impl<T: Clone> Dispatcher<T> {
    pub fn new(config: &ModelConfig, plan: &AutoPlan) -> Self {
        Self {
            roster: Roster::new(config, plan),
            start: Start::Later,
            waiting: Vec::new(),
            attempts: Vec::new(),
            last_attempt: 0,
            actions: Vec::new(),
        }
    }

    /// Has `build` compile what the first requests will run on, and what `is_compiled` already.
    pub fn load(
        &mut self,
        is_compiled: impl Fn(usize) -> bool,
        mut build: impl FnMut(usize) -> Result<Capacity>,
        now: impl Fn() -> Duration,
    ) -> Result<()> {
        let (stand_in, is_cumulative) = (self.roster.stand_in, self.roster.is_cumulative);
        let mut routes: Vec<usize> = self.roster.all(Phase::Cold).collect();
        routes.sort_by_key(|&route| Some(route) != stand_in);
        let mut kind = ErrorKind::Failed;
        for route in routes {
            let is_served = self.roster.serving().next().is_some();
            let phase = match !is_served || (is_cumulative && stand_in.is_none()) {
                true => Phase::Ready,
                false if is_compiled(route) => Phase::Unproven,
                false => continue,
            };
            let built = build(route).inspect_err(|error| kind = error.kind());
            self.take_compiled(route, built, phase, now());
        }
        match self.roster.serving().next() {
            Some(_) => Ok(()),
            None => Err(Error::new(kind, self.why_none_works())),
        }
    }

    /// Carries on with `route` as `before` left its `old` one, and says whether that was serving.
    pub(crate) fn inherit(&mut self, route: usize, before: &Self, old: usize) -> bool {
        self.start = before.start;
        self.roster.members[route].inherit(&before.roster.members[old])
    }

    /// The model has been warmed up, and now takes requests under `plan`.
    pub fn start(&mut self, config: &ModelConfig, plan: &AutoPlan, now: Duration) {
        self.roster.follow(config, plan);
        if self.start == Start::Later {
            self.start = Start::After(now + HEAD_START);
        }
    }

    /// Ends the head start.
    pub(crate) fn hurry(&mut self) {
        if self.start != Start::Later {
            self.start = Start::Begun;
        }
    }

    /// From now on it compiles only what a request needs.
    pub(crate) fn retire(&mut self) {
        self.start = Start::Later;
    }

    /// Whether the better devices may be opened and compiled.
    pub(crate) fn has_begun(&self) -> bool {
        self.start == Start::Begun
    }

    pub fn compiled(&mut self, route: usize, built: Result<Capacity>, now: Duration) {
        self.take_compiled(route, built, Phase::Unproven, now);
    }

    /// A compiled route has moved to other CPUs.
    pub fn resize(&mut self, route: usize, capacity: Capacity) {
        let known = &mut self.roster.members[route].capacity;
        *known = known.and(Some(capacity));
    }

    /// A *witness* is a request with its right outputs, which a device is checked with.
    pub fn decide(&mut self, has_witness: bool, now: Duration) -> Vec<Action<T>> {
        self.abandon_stuck(now);
        let freed = self.roster.tidy(!self.waiting.is_empty(), now);
        self.actions.extend(freed.into_iter().map(Action::Free));
        self.dispatch(now);
        if self.head_start_ends().is_some_and(|at| at <= now) {
            self.start = Start::Begun;
        }
        if self.has_begun() {
            self.bring_on(has_witness, now);
        }
        std::mem::take(&mut self.actions)
    }

    /// When [`Dispatcher::decide`] may have something to say without other cause.
    pub fn wake_at(&self) -> Option<Duration> {
        let overdue = self.attempts.iter().filter_map(|it| it.stuck_at);
        let others = [self.roster.wake_at(), self.head_start_ends()];
        overdue.chain(others.into_iter().flatten()).min()
    }

    pub(crate) fn wants_witness(&self) -> bool {
        let roster = &self.roster;
        let is_engine = |route: usize| roster.members[route].is_engine;
        roster.options.check && (roster.expects_another() || roster.coming().any(is_engine))
    }

    /// The routes that take new requests.
    pub fn serving(&self) -> impl Iterator<Item = usize> {
        self.roster.serving()
    }

    /// Whether those only stand in for a better one.
    pub fn stands_in(&self) -> bool {
        !self.roster.is_cumulative && self.readiness() != Readiness::Ready
    }

    /// That of all the routes that serve, if any does.
    pub fn capacity(&self) -> Option<Capacity> {
        let each = (self.serving()).filter_map(|route| self.roster.members[route].capacity);
        each.reduce(Capacity::beside)
    }

    /// Enough for the routes that serve and for the one that is coming, as far as that says, so
    /// that a caller who asks once keeps both busy.
    pub fn optimal_requests(&self, config: &ModelConfig) -> usize {
        let both = [self.capacity(), self.roster.stated_by_newcomer()];
        let numbers = (both.into_iter().flatten()).map(|it| queue::optimal_requests(config, it));
        numbers.max().unwrap_or(1)
    }

    /// The candidates that are set aside, and why.
    pub(crate) fn causes(&self) -> Vec<(String, String)> {
        let causes = (self.roster.members.iter()).filter_map(|member| match &member.phase {
            Phase::Aside { why, .. } => Some((member.device.clone(), why.clone())),
            _ => None,
        });
        causes.collect()
    }

    pub(crate) fn readiness(&self) -> Readiness {
        let roster = &self.roster;
        let is_unproven = |route: usize| roster.members[route].phase == Phase::Unproven;
        if roster.coming().any(is_unproven) {
            Readiness::NeedsInput
        } else if roster.coming().next().is_some() || roster.expects_another() {
            Readiness::Coming
        } else {
            Readiness::Ready
        }
    }

    fn note_answer(&mut self, now: Duration) {
        if let Start::After(_) = self.start {
            self.start = Start::At(now + LAST_CALL);
        }
    }

    fn head_start_ends(&self) -> Option<Duration> {
        match self.start {
            Start::After(at) if self.attempts.is_empty() => Some(at),
            Start::At(at) => Some(at),
            _ => None,
        }
    }

    fn take_compiled(&mut self, route: usize, built: Result<Capacity>, to: Phase, now: Duration) {
        match built {
            Ok(capacity) => self.roster.members[route].compiled(capacity, to),
            Err(error) => self.set_aside(route, error.to_string(), Some(now)),
        }
    }

    /// Takes the routes that are coming one step further.
    fn bring_on(&mut self, has_witness: bool, now: Duration) {
        let coming: Vec<usize> = self.roster.coming().collect();
        for route in coming {
            self.summon(route);
            if has_witness && self.roster.members[route].phase == Phase::Unproven {
                self.roster.members[route].phase = Phase::OnTrial;
                let id = self.attempt(route, None, now);
                self.actions.push(Action::Check(id, route));
            }
        }
    }

    fn summon(&mut self, route: usize) {
        let phase = &mut self.roster.members[route].phase;
        if *phase == Phase::Cold {
            *phase = Phase::Compiling;
            self.actions.push(Action::Compile(route));
        }
    }

    /// For a time from `now`, or else for good.
    fn set_aside(&mut self, route: usize, why: String, now: Option<Duration>) {
        let device = &self.roster.members[route].device;
        let warning = Action::Warn(format!("{device:?} is set aside: {why}"));
        self.actions.extend([warning, Action::Free(route)]);
        self.roster.set_aside(route, why, now);
    }

    fn why_none_works(&self) -> String {
        let causes = self.causes().into_iter();
        let lines: String = causes.map(|(it, why)| format!("\n{it:?}: {why}")).collect();
        format!("no candidate of `Auto` works{lines}")
    }
}

/// Each of `devices` once, and in brackets if it only `stands_in` for a better one.
pub fn execution_devices<'a>(
    devices: impl Iterator<Item = &'a str>,
    stands_in: bool,
) -> Vec<String> {
    let mut names = Vec::new();
    for device in devices {
        let name = match stands_in {
            true => format!("({device})"),
            false => device.to_owned(),
        };
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}
