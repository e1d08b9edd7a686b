//! Driving a device that has threads or hardware of its own.

use std::ffi::c_void;
use std::sync::Arc;

use super::library::Compiled;
use super::{Instance, call, required};
use crate::engine::Completion;
use crate::marshal::{Keep, ToRaw, read, read_all};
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
        let (mut keep, mut residents) = (Keep::default(), Vec::new());
        let mut raws = Vec::with_capacity(inputs.len());
        for input in inputs {
            let mut raw = input.to_raw(&mut keep);
            if let Some(resident) = input.resident.as_ref().filter(|it| self.may_use(it)) {
                (raw.domain, raw.upload) = (raw::DOMAIN_UPLOADED, resident.handle);
                residents.push(resident.clone());
            }
            raws.push(raw);
        }
        let pointers: Vec<_> = raws.iter().map(std::ptr::from_ref).collect();
        let pending: Box<Pending> = Box::new(((self.clone(), residents), Box::new(done)));
        let context = Box::into_raw(pending).cast();
        let (list, completion) = (pointers.as_ptr(), raw::Completion { context, finish });
        // SAFETY: the arguments are as the ABI describes them.
        unsafe { start(self.0.raw.handle, run_id, list, inputs.len(), completion) }
    }

    fn may_use(&self, resident: &Resident) -> bool {
        resident.instance.tables().address == self.0.instance.tables().address
    }

    /// `tensor` with a copy on the device, if the engine has a use for one.
    pub fn upload(&self, mut tensor: Tensor<'static>) -> Result<Tensor<'static>> {
        let Some((table, upload)) = self.table().and_then(|table| Some((table, table.upload?)))
        else {
            return Ok(tensor);
        };
        let release = required(table.release_upload, "release_upload")?;
        let (mut keep, mut handle) = (Keep::default(), std::ptr::null_mut());
        // Only an owned one can be sure that its elements stay the same as the copy's.
        tensor = tensor.into_owned();
        let raw = keep.one(&tensor);
        // SAFETY: the arguments are as the ABI describes them.
        call(|errors| unsafe { upload(self.0.raw.handle, raw, &mut handle, errors) })?;
        tensor.resident = (!handle.is_null()).then(|| {
            Arc::new(Resident {
                handle,
                release,
                instance: self.0.instance.clone(),
            })
        });
        Ok(tensor)
    }

    /// Asks the engine to end a run early. Its `done` is still called.
    pub fn cancel(&self, run_id: u64) {
        if let Some(cancel) = self.table().and_then(|table| table.cancel) {
            // SAFETY: the handle is alive.
            unsafe { cancel(self.0.raw.handle, run_id) }
        }
    }
}

/// A tensor's copy on a device, released when the last tensor and run that have it are gone.
pub(crate) struct Resident {
    handle: *mut c_void,
    release: unsafe extern "C" fn(*mut c_void),
    instance: Instance,
}

// SAFETY: the ABI lets any thread use and release an upload.
unsafe impl Send for Resident {}
// SAFETY: as for `Send`.
unsafe impl Sync for Resident {}

impl Drop for Resident {
    fn drop(&mut self) {
        // SAFETY: this is the one release, and runs hold this alive.
        unsafe { (self.release)(self.handle) }
    }
}

/// What a run keeps alive, and its end.
type Pending = ((Session, Vec<Arc<Resident>>), Completion);

unsafe extern "C" fn finish(
    context: *mut c_void,
    outputs: *const *const raw::Tensor,
    output_count: usize,
    error: *const raw::Error,
) {
    // SAFETY: `context` is the box from `start`, finished once, and the rest is valid now.
    let ((kept, done), outputs) = unsafe {
        let outputs = match error.is_null() {
            true => read_all(outputs, output_count),
            false => read::<_, Error>(error).and_then(Err),
        };
        (*Box::from_raw(context.cast::<Pending>()), outputs)
    };
    let outputs = outputs.map(|tensors| tensors.into_iter().map(Tensor::into_owned).collect());
    // First, so that a host which waits for `done` before it lets go holds the last clone.
    drop(kept);
    done(outputs);
}
