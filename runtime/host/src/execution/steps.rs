//! A stage on a step device, as a job for the workers.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use coreloom_abi::import::{Program, Request};
use coreloom_abi::{Error, ErrorKind, Loop, Progress, Request as _, Result, Tensor};
use coreloom_pool::{Job, Outcome, Worker, os};

use super::flight::Leg;
use super::memory::Account;
use super::meter::Stopwatch;

pub struct StepJob {
    /// Made by the first worker, since planning for a new shape is work for the model's CPUs.
    request: Option<(Request, Arc<Account>)>,
    program: Program,
    scratch_bytes: usize,
    outputs: Vec<Tensor<'static>>,
    watch: Option<Stopwatch>,
    leg: Leg,
}

impl StepJob {
    pub fn new(program: Program, leg: Leg) -> Box<Self> {
        Box::new(Self {
            request: None,
            program,
            scratch_bytes: 0,
            outputs: Vec::new(),
            watch: leg.flight.deployment.meter.stopwatch(),
            leg,
        })
    }

    fn begin(&mut self) -> Result<(Request, Arc<Account>)> {
        if let Some(watch) = &mut self.watch {
            watch.start_step("(begin)", Loop::default(), Instant::now());
        }
        let flight = &self.leg.flight;
        let account = Arc::new(flight.deployment.ledger.open(flight));
        let budget = account.clone();
        let budget = move |bytes| budget.try_reserve(bytes);
        let request = self.program.begin(&self.leg.inputs, budget)?;
        self.leg.site().compiled.count_kept();
        Ok((request, account))
    }
}

impl Job for StepJob {
    fn next(&mut self) -> Result<Option<Loop>> {
        let (request, _) = match &mut self.request {
            Some(begun) => begun,
            None => {
                let begun = self.begin()?;
                self.request.insert(begun)
            }
        };
        let progress = request.next()?;
        // Before a step touches the memory that the device has just reserved.
        self.leg.flight.deployment.ledger.make_room();
        match progress {
            Progress::Step(step) => {
                self.scratch_bytes = step.scratch_bytes;
                if let Some(watch) = &mut self.watch {
                    watch.start_step(step.label, step.work, Instant::now());
                }
                Ok(Some(step.work))
            }
            Progress::Done(outputs) => {
                self.leg.site().tenant.observe();
                self.outputs = outputs;
                Ok(None)
            }
        }
    }

    fn run(&self, units: Range<usize>, worker: &Worker) -> Result<()> {
        let (request, _) = self.request.as_ref().expect("`next` comes first");
        let watch = self.watch.as_ref().filter(|watch| watch.times_blocks());
        let timed = watch.map(|watch| (watch, Instant::now()));
        // SAFETY: the pool runs each unit of the current step once.
        let block = |scratch: &mut [u8]| unsafe { request.run(units, scratch) };
        let result = worker.with_scratch(self.scratch_bytes, block);
        if let Some((watch, start)) = timed {
            watch.block(os::current_cpu(), start..Instant::now());
        }
        result
    }

    fn finish(self: Box<Self>, outcome: Outcome) {
        let this = *self;
        drop(this.watch);
        let account = this.request.map(|(request, account)| {
            drop(request);
            account
        });
        let result = match outcome {
            Outcome::Done => Ok(this.outputs),
            Outcome::Failed(error) => Err(error),
            Outcome::Cancelled => Err(Error::of_kind(ErrorKind::Cancelled, "it was cancelled")),
            Outcome::Panicked(_) => Err(Error::new("a worker panicked")),
        };
        drop(this.program);
        this.leg.end(result, account.and_then(Arc::into_inner));
    }
}
