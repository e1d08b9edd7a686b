//! A stage on a step device, as a job for the workers.

use std::sync::Arc;
use std::time::Instant;

use coreloom_abi::import::{Program, Request};
use coreloom_abi::{Loop, Progress, Result, Tensor};
use coreloom_pool::{Client, Job, RequestJob, os};

use super::flight::Leg;
use super::memory::Account;
use super::meter::Stopwatch;

pub fn job(program: Program, leg: Leg) -> Box<dyn Job> {
    RequestJob::new(Steps {
        account: None,
        program,
        watch: leg.flight.deployment.meter.stopwatch(),
        leg,
    })
}

struct Steps {
    account: Option<Arc<Account>>,
    program: Program,
    watch: Option<Stopwatch>,
    leg: Leg,
}

impl Client for Steps {
    type Request = Request;

    /// On a worker, since planning for a new shape is work for the model's CPUs.
    fn begin(&mut self) -> Result<Request> {
        if let Some(watch) = &mut self.watch {
            watch.start_step("(begin)", Loop::default(), Instant::now());
        }
        let flight = &self.leg.flight;
        let account = Arc::new(flight.deployment.ledger.open(flight));
        let budget = account.clone();
        let budget = move |bytes| budget.try_reserve(bytes);
        let request = self.program.begin(&self.leg.inputs, budget)?;
        self.leg.site().compiled.count_kept();
        self.account = Some(account);
        Ok(request)
    }

    fn note(&mut self, progress: &Progress<'_>) {
        // Before a step touches the memory that the device has just reserved.
        self.leg.flight.deployment.ledger.make_room();
        match (progress, &mut self.watch) {
            (Progress::Step(step), Some(watch)) => {
                watch.start_step(step.label, step.work, Instant::now());
            }
            (Progress::Step(_), None) => {}
            (Progress::Done(_), _) => _ = self.leg.site().tenant.observe(),
        }
    }

    fn block(&self, compute: impl FnOnce() -> Result<()>) -> Result<()> {
        let watch = self.watch.as_ref().filter(|watch| watch.times_blocks());
        let timed = watch.map(|watch| (watch, Instant::now()));
        let result = compute();
        if let Some((watch, start)) = timed {
            watch.block(os::current_cpu(), start..Instant::now());
        }
        result
    }

    fn finish(self, outputs: Result<Vec<Tensor<'static>>>) {
        drop((self.watch, self.program));
        self.leg
            .end(outputs, self.account.and_then(Arc::into_inner));
    }
}
