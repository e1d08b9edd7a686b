//! One request or batch on its way through a model's stages. Each stage starts as soon as those
//! that it reads from have ended, and is handed their tensors as they are.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use coreloom_abi::Tensor;
use coreloom_pool::policy::Terms;
use coreloom_pool::{Hold, Ticket};

use super::compiled::Form;
use super::gate::{RunKey, Standing};
use super::memory::Account;
use super::{Deployment, Site, steps};
use crate::config::ByteSize;
use crate::plan::blame;
use crate::threads::lock;
use crate::{Error, ErrorKind, Result};

type Tensors = Vec<Tensor<'static>>;
type Done = Box<dyn FnOnce(&Flight, Result<Tensors>) + Send>;

pub struct Flight {
    pub deployment: Arc<Deployment>,
    pub(super) terms: Terms,
    pub standing: Arc<Standing>,
    is_stopped: AtomicBool,
    state: Mutex<State>,
    devices: Mutex<Vec<Arc<str>>>,
    /// By stage, what keeps less urgent work off an engine's CPUs.
    holds: Mutex<Vec<(usize, Hold)>>,
}

#[derive(Default)]
struct State {
    /// By slot: the tensor, and how many readers it has left.
    values: Vec<(Option<Tensor<'static>>, usize)>,
    /// For each stage, how many of those before it have yet to end.
    needs: Vec<usize>,
    running: usize,
    brakes: Vec<Brake>,
    /// The budget for tensors that are between stages.
    accounts: Vec<Account>,
    fault: Option<Error>,
    done: Option<Done>,
}

/// How a stage that has started is stopped.
enum Brake {
    Job(Ticket),
    /// The stage, its site, and the run.
    Run(usize, usize, RunKey),
}

/// One stage of a flight, on the site and the stream that were least busy.
pub(super) struct Leg {
    pub flight: Arc<Flight>,
    pub inputs: Tensors,
    stage: usize,
    site: usize,
    stream: usize,
}

impl Flight {
    /// Once it has begun, `done` is called exactly once, when nothing reads the inputs any more.
    pub fn new(
        deployment: Arc<Deployment>,
        terms: Terms,
        done: impl FnOnce(&Flight, Result<Tensors>) + Send + 'static,
    ) -> Arc<Self> {
        let state = State {
            values: deployment.readers.iter().map(|&n| (None, n)).collect(),
            needs: deployment.stages.iter().map(|stage| stage.needs).collect(),
            done: Some(Box::new(done)),
            ..State::default()
        };
        Arc::new(Self {
            deployment,
            terms,
            standing: Arc::default(),
            is_stopped: AtomicBool::new(false),
            state: Mutex::new(state),
            devices: Mutex::default(),
            holds: Mutex::default(),
        })
    }

    /// Starts on `inputs`, in the graph's order. A caller that will wait `may_help`.
    pub fn begin(self: &Arc<Self>, inputs: Tensors, may_help: bool) {
        if let Some(fleet) = &self.deployment.fleet {
            return fleet.run(self, inputs, may_help);
        }
        let mut state = lock(&self.state);
        for ((value, _), input) in state.values.iter_mut().zip(inputs) {
            *value = Some(input);
        }
        let stages = self.deployment.stages.iter().enumerate();
        let first = stages.filter(|(_, stage)| stage.needs == 0);
        self.proceed(state, first.map(|(index, _)| index), may_help);
    }

    /// Starts on the inputs of several requests, stacked along axis 0.
    pub fn begin_stacked(self: &Arc<Self>, requests: &[Tensors]) {
        let account = self.deployment.ledger.open(self);
        let bytes = bytes_of(requests.iter().flatten());
        let stack = |input: usize| {
            let parts: Vec<_> = requests.iter().map(|inputs| &inputs[input]).collect();
            Ok(Tensor::from_rows(&parts)?)
        };
        let stacked = if account.try_reserve(bytes) {
            self.deployment.ledger.make_room();
            (0..requests[0].len()).map(stack).collect()
        } else {
            let message = format!("{} would exceed the memory budget", ByteSize(bytes));
            Err(Error::new(ErrorKind::OutOfMemory, message))
        };
        lock(&self.state).accounts.push(account);
        let inputs = stacked.unwrap_or_else(|error| {
            self.stop(error);
            Vec::new()
        });
        self.begin(inputs, false);
    }

    /// Ends it with `why`, as soon as its running stages allow.
    pub fn stop(&self, why: Error) {
        let mut state = lock(&self.state);
        state.fault.get_or_insert(why.clone());
        self.is_stopped.store(true, Relaxed);
        self.standing.waive();
        let brakes = std::mem::take(&mut state.brakes);
        drop(state);
        brakes.iter().for_each(|brake| self.pull(brake));
        if let Some(fleet) = &self.deployment.fleet {
            fleet.recall(self, why);
        }
    }

    /// Lets it run on, but hold up nobody on an accelerator.
    pub fn step_back(&self) {
        self.standing.waive();
        for site in self.deployment.sites() {
            if let Form::Engine(engine) = &site.compiled.form {
                engine.gate.look_again();
            }
        }
        let fleet = self.deployment.fleet.as_ref();
        (fleet.and_then(|it| it.attempt_for(self))).inspect(|attempt| attempt.step_back());
    }

    /// Whether it waits for more urgent runs on an accelerator.
    pub fn is_held_up(&self) -> bool {
        let fleet = self.deployment.fleet.as_ref();
        let attempt = fleet.and_then(|it| it.attempt_for(self));
        attempt.as_deref().unwrap_or(self).standing.is_held_up()
    }

    /// Stops a flight that may never end, and gives its CPUs back.
    pub(super) fn abandon(&self, why: Error) {
        self.stop(why);
        let holds = std::mem::take(&mut *lock(&self.holds));
        drop(holds);
    }

    /// Those that its stages have started on, in that order.
    pub fn devices(&self) -> Vec<Arc<str>> {
        lock(&self.devices).clone()
    }

    pub(super) fn set_devices(&self, devices: Vec<Arc<str>>) {
        *lock(&self.devices) = devices;
    }

    /// Ends a flight that a fleet has run.
    pub(super) fn finish(&self, outputs: Result<Tensors>) {
        let state = std::mem::take(&mut *lock(&self.state));
        self.end(state, |_| outputs);
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }

    fn pull(&self, brake: &Brake) {
        match *brake {
            Brake::Job(ref ticket) => ticket.cancel(),
            Brake::Run(stage, site, key) => {
                let compiled = &self.deployment.stages[stage].sites[site].compiled;
                if let Form::Engine(engine) = &compiled.form {
                    engine.cancel(key);
                }
            }
        }
    }

    fn fit(&self, brake: Brake) {
        let mut state = lock(&self.state);
        if state.fault.is_none() {
            return state.brakes.push(brake);
        }
        drop(state);
        self.pull(&brake);
    }

    /// Starts the stages that are `ready`, or ends the flight if nothing is left.
    fn proceed(
        self: &Arc<Self>,
        mut state: std::sync::MutexGuard<'_, State>,
        ready: impl Iterator<Item = usize>,
        may_help: bool,
    ) {
        let legs: Vec<Leg> = match state.fault {
            None => ready.map(|stage| self.leg(&mut state, stage)).collect(),
            Some(_) => Vec::new(),
        };
        state.running += legs.len();
        if state.running == 0 {
            let ended = std::mem::take(&mut *state);
            drop(state);
            let slots = self.deployment.outputs.iter();
            return self.end(ended, |it| Ok(slots.map(|&slot| it.read(slot)).collect()));
        }
        drop(state);
        let last = legs.len().saturating_sub(1);
        for (index, leg) in legs.into_iter().enumerate() {
            self.launch(leg, may_help && index == last);
        }
    }

    fn leg(self: &Arc<Self>, state: &mut State, index: usize) -> Leg {
        let stage = &self.deployment.stages[index];
        let (site, stream) = stage.take_least_busy(self.terms.stream);
        let (mut devices, name) = (lock(&self.devices), &stage.sites[site].name);
        if !devices.contains(name) {
            devices.push(name.clone());
        }
        Leg {
            flight: self.clone(),
            inputs: stage.inputs.iter().map(|&slot| state.read(slot)).collect(),
            stage: index,
            site,
            stream,
        }
    }

    fn launch(&self, leg: Leg, may_help: bool) {
        let (stage, index, terms) = (leg.stage, leg.site, leg.terms());
        let site = &self.deployment.stages[stage].sites[index];
        let fit = |ticket| self.fit(Brake::Job(ticket));
        match &site.compiled.form {
            Form::Engine(engine) => self.fit(Brake::Run(stage, index, engine.submit(leg))),
            Form::Steps(program) => {
                let job = steps::job(program.clone(), leg);
                match may_help {
                    true => site.tenant.submit_and_help(job, terms, fit),
                    false => fit(site.tenant.submit(job, terms)),
                }
            }
        }
    }

    fn end(&self, mut state: State, outputs: impl FnOnce(&mut State) -> Result<Tensors>) {
        let result = match state.fault.take() {
            None => outputs(&mut state),
            Some(fault) => Err(fault),
        };
        let done = state.done.take().expect("a flight ends once");
        drop(state);
        done(self, result);
    }
}

impl State {
    /// The last reader takes the tensor, so that it is freed when that reader is done.
    fn read(&mut self, slot: usize) -> Tensor<'static> {
        let (value, readers) = &mut self.values[slot];
        *readers -= 1;
        let tensor = if *readers == 0 {
            value.take()
        } else {
            value.clone()
        };
        tensor.expect("a value is written before it is read")
    }
}

impl Leg {
    pub fn site(&self) -> &Site {
        &self.flight.deployment.stages[self.stage].sites[self.site]
    }

    pub fn terms(&self) -> Terms {
        let mut terms = self.flight.terms;
        terms.stream = self.stream;
        terms
    }

    /// Holds the stream's CPUs until [`Leg::let_go`], or until the flight is abandoned.
    /// Under a quota it first waits for the slots, or for the flight to be stopped.
    pub fn hold(&self) {
        let fit = |ticket| self.flight.fit(Brake::Job(ticket));
        let hold = self.site().tenant.hold(self.terms(), fit);
        lock(&self.flight.holds).push((self.stage, hold));
    }

    pub fn let_go(&self) {
        let is_own = |(stage, _): &mut (usize, _)| *stage == self.stage;
        let hold = lock(&self.flight.holds).extract_if(.., is_own).next();
        drop(hold);
    }

    /// Hands on the stage's outputs, which `account` paid for.
    pub fn end(mut self, outputs: coreloom_abi::Result<Tensors>, account: Option<Account>) {
        self.inputs.clear();
        self.site().give_back(self.stream);
        self.site().compiled.note_use();
        let (flight, stage) = (&self.flight, &self.flight.deployment.stages[self.stage]);
        let outputs = outputs.and_then(|outputs| stage.check(outputs));
        let account = account.filter(|_| outputs.is_ok() && !stage.feeds.is_empty());
        let outputs = outputs.unwrap_or_else(|error| {
            flight.stop(self.explain(error));
            Vec::new()
        });
        if let Some(account) = &account {
            account.shrink_to(bytes_of(&outputs));
        }
        let mut state = lock(&flight.state);
        state.accounts.extend(account);
        for (&(slot, _), output) in stage.outputs.iter().zip(outputs) {
            state.values[slot].0 = Some(output);
        }
        state.running -= 1;
        stage.feeds.iter().for_each(|&next| state.needs[next] -= 1);
        let ready = stage.feeds.iter().filter(|&&next| state.needs[next] == 0);
        let ready: Vec<usize> = ready.copied().collect();
        flight.proceed(state, ready.into_iter(), false);
    }

    fn explain(&self, error: coreloom_abi::Error) -> Error {
        let error = Error::from(blame(&self.site().device)(error));
        match error.kind() {
            ErrorKind::OutOfMemory => self.flight.deployment.ledger.explain(error),
            _ => error,
        }
    }
}

fn bytes_of<'a>(tensors: impl IntoIterator<Item = &'a Tensor<'static>>) -> u64 {
    tensors.into_iter().map(|t| t.as_bytes().len() as u64).sum()
}
