//! A step device and an engine that return their first input, and do on the way what it says.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use coreloom_abi::{
    Budget, Description, Device, EngineDevice, Error, Loop, OnnxModel, Plugin, Program, Progress,
    Refusal, Request, Result, Run, Session, Setting, Step, StepDevice, Tensor,
};
use coreloom_graph::Graph;
use serde::Deserialize;

/// What one test's mocks have done, and what they are told to do. A request is known by its tag.
#[derive(Default)]
pub struct Desk {
    notes: Mutex<Notes>,
    changed: Condvar,
}

#[derive(Default)]
pub struct Notes {
    /// The blocks and runs of these do not return.
    pub halted: BTreeSet<i64>,
    /// Nor does any block after so many.
    pub halted_from: Option<usize>,
    /// These go on with one step after another.
    pub endless: BTreeSet<i64>,
    /// The entry of an engine that does not return, and how many calls are in it now.
    pub wedged: Option<Wedge>,
    pub wedged_calls: usize,
    /// The tags of each request or batch that began.
    pub begun: Vec<Vec<i64>>,
    /// The tag and the thread's name of each block.
    pub blocks: Vec<(i64, String)>,
    pub compiled: usize,
    pub released: usize,
    /// What each engine was told, and the `/proc/thread-self/stat` of the thread that told it.
    pub settings: Vec<(Setting, String)>,
    pub most_at_once: usize,
    at_once: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wedge {
    Compile,
    Cancel,
    Release,
}

static DESKS: Mutex<Vec<Arc<Desk>>> = Mutex::new(Vec::new());

impl Desk {
    /// A new one, with the number by which a config names it.
    pub fn open() -> (usize, Arc<Self>) {
        let mut desks = DESKS.lock().unwrap();
        desks.push(Arc::default());
        (desks.len() - 1, desks[desks.len() - 1].clone())
    }

    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap()
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Notes) -> T) -> T {
        let result = change(&mut self.notes());
        self.changed.notify_all();
        result
    }

    /// False if it has not come true within a minute.
    pub fn wait_until(&self, done: impl Fn(&Notes) -> bool) -> bool {
        let minute = Duration::from_secs(60);
        let waited = (self.changed).wait_timeout_while(self.notes(), minute, |notes| !done(notes));
        !waited.unwrap().1.timed_out()
    }

    fn pass(&self, entry: Wedge) {
        if self.notes().wedged == Some(entry) {
            self.change(|notes| notes.wedged_calls += 1);
            self.wait_until(|notes| notes.wedged != Some(entry));
            self.change(|notes| notes.wedged_calls -= 1);
        }
    }

    fn block(&self, tag: i64) {
        let name = thread::current().name().unwrap_or_default().to_owned();
        self.change(|notes| notes.blocks.push((tag, name)));
        let is_past = |notes: &Notes| notes.halted_from.is_some_and(|n| notes.blocks.len() > n);
        self.wait_until(|notes| !notes.halted.contains(&tag) && !is_past(notes));
    }
}

/// Both devices' options.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mock<const IS_ENGINE: bool> {
    desk: usize,
    #[serde(default)]
    weights: u64,
    #[serde(default)]
    concurrency: usize,
}

impl<const IS_ENGINE: bool> Plugin for Mock<IS_ENGINE> {
    const NAME: &str = if IS_ENGINE { "MockEngine" } else { "Mock" };
    const SUMMARY: &str = "for tests";
}

impl<const IS_ENGINE: bool> Device for Mock<IS_ENGINE> {
    fn query(&self, _: OnnxModel) -> Result<Vec<Refusal>> {
        Ok(Vec::new())
    }

    fn estimate(&self, _: OnnxModel) -> Result<u64> {
        Ok(self.weights)
    }
}

struct Compiled {
    desk: Arc<Desk>,
    outputs: usize,
    weights: u64,
    concurrency: usize,
    kept: AtomicU64,
}

impl Compiled {
    fn new<const E: bool>(mock: &Mock<E>, model: OnnxModel) -> Result<Box<Self>> {
        let desk = DESKS.lock().unwrap()[mock.desk].clone();
        desk.change(|notes| notes.compiled += 1);
        Ok(Box::new(Self {
            desk,
            outputs: Graph::from_model(model)?.outputs.len(),
            weights: mock.weights,
            concurrency: mock.concurrency,
            kept: AtomicU64::new(0),
        }))
    }

    /// The first row: a tag, units, and bytes of working memory. A negative tag is a bad input.
    fn read(&self, input: &Tensor) -> Result<[i64; 3]> {
        let numbers = input.as_slice::<i64>()?;
        let tags: Vec<i64> = numbers.iter().step_by(input.shape()[1]).copied().collect();
        self.desk.change(|notes| notes.begun.push(tags.clone()));
        match tags.iter().all(|&tag| tag >= 0) {
            true => Ok([numbers[0], numbers[1], numbers[2]]),
            false => Err(Error::invalid_input("a tag is negative")),
        }
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        self.desk.pass(Wedge::Release);
        self.desk.change(|notes| notes.released += 1);
    }
}

impl StepDevice for Mock<false> {
    fn compile(&self, model: OnnxModel, _: &Setting) -> Result<Box<dyn Program>> {
        Ok(Compiled::new(self, model)?)
    }

    /// A request is said to need 100 bytes a row.
    fn describe(&self, _: OnnxModel, _: &Setting, shapes: &[Vec<usize>]) -> Result<Description> {
        let mut description = Description::default();
        description.working_bytes = 100 * shapes[0][0] as u64;
        Ok(description)
    }
}

impl Program for Compiled {
    fn begin<'a>(
        &'a self,
        inputs: Vec<Tensor<'a>>,
        budget: &'a dyn Budget,
    ) -> Result<Box<dyn Request + 'a>> {
        let [tag, units, bytes] = self.read(&inputs[0])?;
        budget.reserve(bytes as u64)?;
        self.kept.store(0, Relaxed);
        Ok(Box::new(Steps {
            program: self,
            input: inputs[0].clone(),
            runs: (0..units).map(|_| AtomicU8::new(1)).collect(),
            steps: 0,
            tag,
            bytes: bytes as u64,
        }))
    }

    fn weight_bytes(&self) -> u64 {
        self.weights
    }

    fn idle_bytes(&self) -> u64 {
        self.kept.load(Relaxed)
    }

    fn trim(&self) {
        self.kept.store(0, Relaxed);
    }
}

struct Steps<'a> {
    program: &'a Compiled,
    input: Tensor<'a>,
    /// How often each unit of the step has run.
    runs: Vec<AtomicU8>,
    steps: usize,
    tag: i64,
    bytes: u64,
}

impl Steps<'_> {
    fn is_endless(&self) -> bool {
        self.program.desk.notes().endless.contains(&self.tag)
    }
}

impl Request for Steps<'_> {
    fn next(&mut self) -> Result<Progress<'_>> {
        if self.runs.iter().any(|runs| runs.swap(0, Relaxed) != 1) {
            return Err(Error::new("a unit did not run exactly once"));
        }
        self.steps += 1;
        if self.steps > 2 && !self.is_endless() {
            self.program.kept.store(self.bytes, Relaxed);
            let output = self.input.clone().into_owned();
            return Ok(Progress::Done(vec![output; self.program.outputs]));
        }
        // So costly that each unit is a block.
        let work = Loop::new(self.runs.len(), self.runs.len() as u64 * (1 << 30), 0);
        Ok(Progress::Step(Step::new("Mock", work, 64)))
    }

    unsafe fn run(&self, units: Range<usize>, _: &mut [u8]) -> Result<()> {
        self.runs[units]
            .iter()
            .for_each(|runs| _ = runs.fetch_add(1, Relaxed));
        self.program.desk.block(self.tag);
        if self.is_endless() {
            thread::sleep(Duration::from_micros(500));
        }
        Ok(())
    }
}

impl EngineDevice for Mock<true> {
    fn compile(&self, model: OnnxModel, setting: &Setting) -> Result<Box<dyn Session>> {
        let compiled = Compiled::new(self, model)?;
        compiled.desk.pass(Wedge::Compile);
        let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap_or_default();
        compiled
            .desk
            .change(|notes| notes.settings.push((setting.clone(), stat)));
        Ok(compiled)
    }
}

/// An odd tag is answered from another thread, after `start` has returned.
impl Session for Compiled {
    fn start(&self, run: Run) {
        let (desk, outputs) = (self.desk.clone(), self.outputs);
        let tag = match self.read(&run.inputs()[0]) {
            Ok([tag, ..]) => tag,
            Err(error) => return run.finish(Err(error)),
        };
        let answer = move || {
            desk.change(|notes| {
                notes.at_once += 1;
                notes.most_at_once = notes.most_at_once.max(notes.at_once);
            });
            desk.block(tag);
            desk.change(|notes| notes.at_once -= 1);
            let output = run.inputs()[0].clone().into_owned();
            run.finish(Ok(vec![output; outputs]));
        };
        match tag % 2 {
            0 => answer(),
            _ => drop(thread::spawn(answer)),
        }
    }

    fn cancel(&self, _: u64) {
        self.desk.pass(Wedge::Cancel);
    }

    fn concurrency(&self) -> usize {
        self.concurrency
    }

    fn weight_bytes(&self) -> u64 {
        self.weights
    }
}

impl Notes {
    /// How many blocks each thread has run for `tag`.
    pub fn threads_of(&self, tag: i64) -> HashMap<&str, usize> {
        let mut counts = HashMap::new();
        for (_, name) in self.blocks.iter().filter(|(own, _)| *own == tag) {
            *counts.entry(name.as_str()).or_default() += 1;
        }
        counts
    }

    pub fn blocks_of(&self, tag: i64) -> usize {
        self.threads_of(tag).values().sum()
    }
}
