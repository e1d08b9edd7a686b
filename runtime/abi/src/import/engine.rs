//! Driving a device that has threads or hardware of its own.

use std::ffi::c_void;
use std::sync::Arc;

use super::library::Compiled;
use super::{Instance, required};
use crate::engine::Completion;
use crate::marshal::{Keep, read, read_all};
use crate::{Error, OnnxModel, Result, Setting, Tensor, raw};

impl Instance {
    /// Compiles `model` on an engine. Call it from a thread that carries the setting's CPUs.
    pub fn compile_session(&self, model: OnnxModel, setting: &Setting) -> Result<Session> {
        let table = required(self.tables().engine, "engine")?;
        let compiled = self.compile(table.compile, table.release, model, setting)?;
        Ok(Session(compiled))
    }
}

/// A model compiled by an engine. Cloning is cheap.
///
/// Each run holds a clone. Keep one until the runs are done: the last one to go releases the
/// model, and an engine's own thread is a poor place for that.
#[derive(Clone)]
pub struct Session(Arc<Compiled>);

impl Session {
    fn table(&self) -> Option<raw::Engine> {
        self.0.instance.tables().engine
    }

    pub fn weight_bytes(&self) -> u64 {
        self.0.raw.weight_bytes
    }

    /// How many runs may be unfinished at once.
    pub fn concurrency(&self) -> usize {
        self.0.raw.concurrency.max(1)
    }

    /// Begins a run, and may block until it is over. `done` is called exactly once, from any
    /// thread, and must not panic. By then the inputs are no longer read.
    pub fn start(
        &self,
        run_id: u64,
        inputs: &[Tensor<'static>],
        done: impl FnOnce(Result<Vec<Tensor<'static>>>) + Send + 'static,
    ) {
        let start = match required(self.table().and_then(|table| table.start), "start") {
            Ok(start) => start,
            Err(error) => return done(Err(error)),
        };
        let pending: Box<Pending> = Box::new((self.clone(), Box::new(done)));
        let context = Box::into_raw(pending).cast();
        let mut keep = Keep::default();
        let (list, completion) = (keep.pointers(inputs), raw::Completion { context, finish });
        // SAFETY: the arguments are as the ABI describes them.
        unsafe { start(self.0.raw.handle, run_id, list, inputs.len(), completion) }
    }

    /// Asks the engine to end a run early. Its `done` is still called.
    pub fn cancel(&self, run_id: u64) {
        if let Some(cancel) = self.table().and_then(|table| table.cancel) {
            // SAFETY: the handle is alive.
            unsafe { cancel(self.0.raw.handle, run_id) }
        }
    }
}

type Pending = (Session, Completion);

unsafe extern "C" fn finish(
    context: *mut c_void,
    outputs: *const *const raw::Tensor,
    output_count: usize,
    error: *const raw::Error,
) {
    // SAFETY: `context` is the box from `start`, finished once, and the rest is valid now.
    let ((session, done), outputs) = unsafe {
        let outputs = match error.is_null() {
            true => read_all(outputs, output_count),
            false => read::<_, Error>(error).and_then(Err),
        };
        (*Box::from_raw(context.cast::<Pending>()), outputs)
    };
    let outputs = outputs.map(|tensors| tensors.into_iter().map(Tensor::into_owned).collect());
    // First, so that a host which waits for `done` before it lets go holds the last clone.
    drop(session);
    done(outputs);
}
