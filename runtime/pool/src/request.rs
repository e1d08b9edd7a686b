//! A step device's request as a job, so that its owner need not vouch for the blocks.

use std::ops::Range;

use coreloom_abi::{Error, ErrorKind, Loop, Progress, Request, Result, Tensor};

use crate::{Job, Outcome, Worker};

/// Whoever a [`RequestJob`] runs for. Its methods are called on workers, and must not block.
pub trait Client: Send + Sync {
    type Request: Request;

    /// Called by the first worker.
    fn begin(&mut self) -> Result<Self::Request>;

    /// Told what the request does next, before it does that.
    fn note(&mut self, progress: &Progress<'_>);

    /// Calls `compute`, which runs one block.
    fn block(&self, compute: impl FnOnce() -> Result<()>) -> Result<()>;

    /// Called once, when the request has been dropped.
    fn finish(self, outputs: Result<Vec<Tensor<'static>>>);
}

pub struct RequestJob<C: Client> {
    request: Option<C::Request>,
    scratch_bytes: usize,
    outputs: Vec<Tensor<'static>>,
    client: C,
}

impl<C: Client> RequestJob<C> {
    pub fn new(client: C) -> Box<Self> {
        Box::new(Self {
            request: None,
            scratch_bytes: 0,
            outputs: Vec::new(),
            client,
        })
    }
}

impl<C: Client> Job for RequestJob<C> {
    fn next(&mut self) -> Result<Option<Loop>> {
        let request = match &mut self.request {
            Some(request) => request,
            none => none.insert(self.client.begin()?),
        };
        let progress = request.next()?;
        self.client.note(&progress);
        match progress {
            Progress::Step(step) => {
                self.scratch_bytes = step.scratch_bytes;
                Ok(Some(step.work))
            }
            Progress::Done(outputs) => {
                self.outputs = outputs;
                Ok(None)
            }
        }
    }

    unsafe fn run(&self, units: Range<usize>, worker: &Worker) -> Result<()> {
        let request = self.request.as_ref().expect("`next` comes first");
        // SAFETY: the caller's promise, since the job's steps are the request's.
        let block = |scratch: &mut [u8]| unsafe { request.run(units, scratch) };
        (self.client).block(|| worker.with_scratch(self.scratch_bytes, block))
    }

    fn finish(self: Box<Self>, outcome: Outcome) {
        let this = *self;
        drop(this.request);
        this.client.finish(match outcome {
            Outcome::Done => Ok(this.outputs),
            Outcome::Failed(error) => Err(error),
            Outcome::Cancelled => Err(Error::of_kind(ErrorKind::Cancelled, "it was cancelled")),
            Outcome::Panicked(_) => Err(Error::new("a worker panicked")),
        });
    }
}
