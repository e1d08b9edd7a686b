//! The second kind of device: engines, which have threads or hardware of their own.

use crate::{Device, Error, OnnxModel, Result, Setting, Tensor};

/// A device that runs whole requests by itself.
///
/// `compile` and `start` are entered from threads that carry the setting's CPUs and scheduling
/// class, so threads made there inherit both. When the setting changes, the host compiles again.
pub trait EngineDevice: Device {
    fn compile(&self, model: OnnxModel, setting: &Setting) -> Result<Box<dyn Session>>;
}

/// A model compiled by an engine. It outlives its runs.
pub trait Session: Send + Sync {
    /// Begins a run, and finishes it before returning or later from any thread.
    fn start(&self, run: Run);

    /// Tries to end a run early. It must still be finished, and may be already.
    fn cancel(&self, run_id: u64) {
        let _ = run_id;
    }

    /// How many runs may be unfinished at once.
    fn concurrency(&self) -> usize {
        1
    }

    /// The bytes that it holds for as long as it lives.
    fn weight_bytes(&self) -> u64;
}

pub(crate) type Completion = Box<dyn FnOnce(Result<Vec<Tensor<'static>>>) + Send>;

/// One request to an engine. Dropping it unfinished fails the request.
pub struct Run {
    id: u64,
    inputs: Vec<Tensor<'static>>,
    done: Option<Completion>,
}

impl Run {
    pub(crate) fn new(id: u64, inputs: Vec<Tensor<'static>>, done: Completion) -> Self {
        let done = Some(done);
        Self { id, inputs, done }
    }

    /// What [`Session::cancel`] calls it.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// In the graph's order. They may be the caller's memory, so they last only as long as the run.
    pub fn inputs(&self) -> &[Tensor<'_>] {
        &self.inputs
    }

    /// Answers the request, with outputs in the graph's order.
    pub fn finish(mut self, outputs: Result<Vec<Tensor<'static>>>) {
        self.complete(outputs);
    }

    fn complete(&mut self, outputs: Result<Vec<Tensor<'static>>>) {
        self.inputs.clear();
        if let Some(done) = self.done.take() {
            done(outputs);
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if self.done.is_some() {
            self.complete(Err(Error::new(match std::thread::panicking() {
                true => "panicked while running a request",
                false => "dropped a request without answering it",
            })));
        }
    }
}
