//! The second kind of device: engines, which have threads or hardware of their own.

use std::any::Any;
use std::sync::Arc;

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

    /// Copies `tensor` to the device, for later runs to find through [`Run::uploaded`]. `None` if
    /// that would gain nothing.
    fn upload(&self, tensor: &Tensor<'_>) -> Result<Option<Upload>> {
        let _ = tensor;
        Ok(None)
    }
}

/// A tensor's copy on a device, in whatever form the plugin likes. It may outlive its session.
pub type Upload = Arc<dyn Any + Send + Sync>;

pub(crate) type Completion = Box<dyn FnOnce(Result<Vec<Tensor<'static>>>) + Send>;

/// One request to an engine. Dropping it unfinished fails the request.
pub struct Run {
    id: u64,
    inputs: Vec<Tensor<'static>>,
    uploads: Vec<Option<Upload>>,
    done: Option<Completion>,
}

impl Run {
    pub(crate) fn new(
        id: u64,
        inputs: Vec<Tensor<'static>>,
        uploads: Vec<Option<Upload>>,
        done: Completion,
    ) -> Self {
        Self {
            id,
            inputs,
            uploads,
            done: Some(done),
        }
    }

    /// What [`Session::cancel`] calls it.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// In the graph's order. They may be the caller's memory, so they last only as long as the run.
    pub fn inputs(&self) -> &[Tensor<'_>] {
        &self.inputs
    }

    /// The copy of an input that [`Session::upload`] made, if there is one. Any session of this
    /// plugin may have made it, so check that it is on the same hardware, and else use the input.
    pub fn uploaded<T: Any>(&self, input: usize) -> Option<&T> {
        self.uploads.get(input)?.as_deref()?.downcast_ref()
    }

    /// Answers the request, with outputs in the graph's order.
    pub fn finish(mut self, outputs: Result<Vec<Tensor<'static>>>) {
        self.complete(outputs);
    }

    fn complete(&mut self, outputs: Result<Vec<Tensor<'static>>>) {
        self.inputs.clear();
        self.uploads.clear();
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
