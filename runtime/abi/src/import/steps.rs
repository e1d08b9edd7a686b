//! Driving a device whose requests are lists of loops.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use super::library::Compiled;
use super::{Instance, call, collect, required};
use crate::marshal::{Keep, read, sink};
use crate::{Budget, Description, OnnxModel, Progress, Result, Setting, Tensor, raw};

impl Instance {
    /// Compiles `model` on a step device.
    pub fn compile_program(&self, model: OnnxModel, setting: &Setting) -> Result<Program> {
        let table = required(self.tables().steps, "steps")?;
        let compiled = self.compile(table.compile, table.release, model, setting)?;
        Ok(Program(compiled))
    }

    /// Lists a step device's steps for inputs of these shapes, without packing or computing.
    pub fn describe(
        &self,
        model: OnnxModel,
        setting: &Setting,
        shapes: &[Vec<usize>],
    ) -> Result<Description> {
        let describe = required(self.tables().steps.and_then(|t| t.describe), "describe")?;
        let (mut keep, mut working_bytes) = (Keep::default(), 0);
        let (model, setting) = (model.into_raw(&mut keep), keep.one(setting));
        let list = keep.array(shapes.iter().map(|dims| raw::Shape::new(dims)).collect());
        let (handle, count, bytes) = (self.handle(), shapes.len(), &raw mut working_bytes);
        // SAFETY: the arguments are as the ABI describes them.
        let steps = unsafe {
            collect(|out, errors| {
                describe(handle, &model, setting, list, count, out, bytes, errors)
            })?
        };
        Ok(Description {
            steps,
            working_bytes,
        })
    }
}

/// A model compiled by a step device. Cloning is cheap.
#[derive(Clone)]
pub struct Program(Arc<Compiled>);

impl Program {
    fn table(&self) -> &raw::Steps {
        let table = self.0.instance.tables().steps.as_ref();
        table.expect("a step device compiled this")
    }

    pub fn weight_bytes(&self) -> u64 {
        self.0.raw.weight_bytes
    }

    /// The working memory that it keeps for the next request.
    pub fn idle_bytes(&self) -> u64 {
        let entry = self.table().idle_bytes;
        // SAFETY: the handle is alive.
        entry.map_or(0, |idle_bytes| unsafe { idle_bytes(self.0.raw.handle) })
    }

    /// Gives that memory back.
    pub fn trim(&self) {
        if let Some(trim) = self.table().trim {
            // SAFETY: the handle is alive.
            unsafe { trim(self.0.raw.handle) }
        }
    }

    /// Makes one request. `budget` is dropped just after the request's memory is freed.
    ///
    /// No output borrows from the inputs, so once the request is dropped they are no longer read.
    pub fn begin(
        &self,
        inputs: &[Tensor<'static>],
        budget: impl Budget + 'static,
    ) -> Result<Request> {
        unsafe extern "C" fn reserve<B: Budget>(context: *mut c_void, bytes: u64) -> bool {
            // SAFETY: `context` is the budget below, which outlives the request.
            unsafe { &*context.cast::<B>() }.try_reserve(bytes)
        }
        fn to_raw<B: Budget>(budget: &Arc<B>) -> raw::Budget {
            raw::Budget {
                context: Arc::as_ptr(budget).cast_mut().cast(),
                reserve: reserve::<B>,
            }
        }
        let table = self.table();
        let (begin, end) = (required(table.begin, "begin")?, required(table.end, "end")?);
        let (mut keep, mut handle) = (Keep::default(), std::ptr::null_mut());
        let (list, budget) = (keep.pointers(inputs), Arc::new(budget));
        let (program, count, gate) = (self.0.raw.handle, inputs.len(), to_raw(&budget));
        // SAFETY: the arguments are as the ABI describes them.
        call(|errors| unsafe { begin(program, list, count, gate, &mut handle, errors) })?;
        Ok(Request {
            handle,
            end,
            program: self.clone(),
            _budget: budget,
        })
    }
}

/// One request on a step device. It keeps its program alive, and dropping it cancels it.
pub struct Request {
    handle: *mut c_void,
    end: unsafe extern "C" fn(*mut c_void),
    program: Program,
    _budget: Arc<dyn Budget>,
}

// SAFETY: the ABI lets a request move between threads, and `&mut` keeps `next` exclusive.
unsafe impl Send for Request {}
// SAFETY: as for `Send`.
unsafe impl Sync for Request {}

impl crate::Request for Request {
    fn next(&mut self) -> Result<Progress<'_>> {
        let next = required(self.program.table().next, "next")?;
        let (mut step, mut outputs) = (None, Vec::new());
        // SAFETY: the sinks take a step and tensors, and the label lasts as long as the borrow.
        unsafe {
            let mut take_step = |item: *const raw::Step| step = Some(read(item));
            let mut take_output =
                |item: *const raw::Tensor| outputs.push(read(item).map(Tensor::into_owned));
            let (steps, tensors) = (sink(&mut take_step), sink(&mut take_output));
            call(|errors| next(self.handle, steps, tensors, errors))?;
        }
        Ok(match step {
            Some(step) => Progress::Step(step?),
            None => Progress::Done(outputs.into_iter().collect::<Result<_>>()?),
        })
    }

    unsafe fn run(&self, units: Range<usize>, scratch: &mut [u8]) -> Result<()> {
        let run = required(self.program.table().run, "run")?;
        let (start, len) = (scratch.as_mut_ptr(), scratch.len());
        // SAFETY: the caller makes the promises that the ABI does.
        call(|errors| unsafe { run(self.handle, units.start, units.end, start, len, errors) })
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: this is the one `end`, and `&mut` shows that no other call has the request.
        unsafe { (self.end)(self.handle) }
    }
}
