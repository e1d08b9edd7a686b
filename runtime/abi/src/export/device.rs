//! The tables of both kinds of device.

use std::ffi::c_void;

use super::{free, guard, into_handle, log_panic, offer};
use crate::marshal::{Keep, put, read, read_all, read_sized, slice};
use crate::{
    Budget, Device, EngineDevice, Program, Progress, Request, Result, Run, Session, Step,
    StepDevice, Tensor, Upload, raw,
};

fn device<P: Device>(name: &[u8]) -> Option<*const c_void> {
    let table = const {
        &raw::Device {
            size: size_of::<raw::Device>(),
            query: Some(query::<P>),
            estimate: Some(estimate::<P>),
            link: Some(link::<P>),
            datasheet: Some(datasheet::<P>),
            probe: Some(probe::<P>),
        }
    };
    offer(name, "device", table)
}

pub fn steps<P: StepDevice>(name: &[u8]) -> Option<*const c_void> {
    let table = const {
        &raw::Steps {
            size: size_of::<raw::Steps>(),
            compile: Some(compile_program::<P>),
            release: Some(free::<Box<dyn Program>>),
            describe: Some(describe::<P>),
            begin: Some(begin),
            next: Some(next),
            run: Some(run),
            end: Some(free::<Begun>),
            idle_bytes: Some(idle_bytes),
            trim: Some(trim),
        }
    };
    offer(name, "steps", table).or(device::<P>(name))
}

pub fn engine<P: EngineDevice>(name: &[u8]) -> Option<*const c_void> {
    let table = const {
        &raw::Engine {
            size: size_of::<raw::Engine>(),
            compile: Some(compile_session::<P>),
            release: Some(free::<Box<dyn Session>>),
            start: Some(start),
            cancel: Some(cancel),
            upload: Some(upload),
            release_upload: Some(free::<Upload>),
        }
    };
    offer(name, "engine", table).or(device::<P>(name))
}

unsafe extern "C" fn query<P: Device>(
    instance: *mut c_void,
    model: *const raw::Model,
    refusals: raw::Sink,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the arguments are as the ABI describes them.
    unsafe {
        guard(errors, || {
            let answer = (*instance.cast::<P>()).query(read(model)?)?;
            answer.iter().for_each(|refusal| put(refusals, refusal));
            Ok(())
        })
    }
}

unsafe extern "C" fn estimate<P: Device>(
    instance: *mut c_void,
    model: *const raw::Model,
    bytes: *mut u64,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the arguments are as the ABI describes them.
    unsafe {
        guard(errors, || {
            *bytes = (*instance.cast::<P>()).estimate(read(model)?)?;
            Ok(())
        })
    }
}

unsafe extern "C" fn link<P: Device>(instance: *mut c_void, link: *mut raw::Link) -> bool {
    let mut answer = None;
    // SAFETY: the arguments are as the ABI describes them.
    unsafe {
        log_panic(|| answer = (*instance.cast::<P>()).link());
        answer.map(|answer| *link = answer).is_some()
    }
}

unsafe extern "C" fn datasheet<P: Device>(instance: *mut c_void, datasheet: raw::Sink) {
    // SAFETY: the arguments are as the ABI describes them.
    log_panic(|| unsafe { put(datasheet, &(*instance.cast::<P>()).datasheet()) });
}

unsafe extern "C" fn probe<P: Device>(
    instance: *mut c_void,
    adapter: raw::Sink,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the arguments are as the ABI describes them.
    unsafe {
        guard(errors, || {
            put(adapter, &(*instance.cast::<P>()).probe()?);
            Ok(())
        })
    }
}

fn compiled<T>(weight_bytes: u64, concurrency: usize, model: T) -> raw::Compiled {
    raw::Compiled {
        size: size_of::<raw::Compiled>(),
        handle: into_handle(model),
        weight_bytes,
        concurrency,
    }
}

unsafe extern "C" fn compile_program<P: StepDevice>(
    instance: *mut c_void,
    model: *const raw::Model,
    setting: *const raw::Setting,
    answer: raw::Sink,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the arguments are as the ABI describes them.
    unsafe {
        guard(errors, || {
            let program = (*instance.cast::<P>()).compile(read(model)?, &read(setting)?)?;
            put(answer, &compiled(program.weight_bytes(), 0, program));
            Ok(())
        })
    }
}

unsafe extern "C" fn describe<P: StepDevice>(
    instance: *mut c_void,
    model: *const raw::Model,
    setting: *const raw::Setting,
    shapes: *const raw::Shape,
    shape_count: usize,
    steps: raw::Sink,
    working_bytes: *mut u64,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the arguments are as the ABI describes them.
    unsafe {
        guard(errors, || {
            let shapes = slice(shapes, shape_count).iter();
            let shapes: Vec<_> = shapes.map(|shape| shape.read()).collect();
            let plugin = &*instance.cast::<P>();
            let description = plugin.describe(read(model)?, &read(setting)?, &shapes)?;
            for (label, work) in &description.steps {
                put(steps, &Step::new(label, *work, 0));
            }
            *working_bytes = description.working_bytes;
            Ok(())
        })
    }
}

/// A request with the budget that it borrows, which is dropped after it.
struct Begun {
    request: Option<Box<dyn Request>>,
    budget: HostBudget,
}

struct HostBudget(raw::Budget);

// SAFETY: the ABI lets any thread call a budget.
unsafe impl Send for HostBudget {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostBudget {}

impl Budget for HostBudget {
    fn try_reserve(&self, bytes: u64) -> bool {
        // SAFETY: the budget is valid until the request ends.
        unsafe { (self.0.reserve)(self.0.context, bytes) }
    }
}

unsafe extern "C" fn begin(
    program: *mut c_void,
    inputs: *const *const raw::Tensor,
    input_count: usize,
    budget: raw::Budget,
    request: *mut *mut c_void,
    errors: raw::Sink,
) -> bool {
    let handle = into_handle(Begun {
        request: None,
        budget: HostBudget(budget),
    });
    let begun = handle.cast::<Begun>();
    // SAFETY: the program, the inputs and the budget all last until the request's `end`.
    unsafe {
        let ok = guard(errors, || {
            let inputs = read_all(inputs, input_count)?;
            let program = &*program.cast::<Box<dyn Program>>();
            (*begun).request = Some(program.begin(inputs, &(*begun).budget)?);
            Ok(())
        });
        match ok {
            true => *request = handle,
            false => free::<Begun>(handle),
        }
        ok
    }
}

unsafe extern "C" fn next(
    request: *mut c_void,
    step: raw::Sink,
    outputs: raw::Sink,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the arguments are as the ABI describes them, and no other call has the request.
    unsafe {
        guard(errors, || {
            let request = (*request.cast::<Begun>()).request.as_mut();
            match request.expect("`begin` succeeded").next()? {
                Progress::Step(next) => put(step, &next),
                Progress::Done(tensors) => tensors.iter().for_each(|tensor| put(outputs, tensor)),
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn run(
    request: *mut c_void,
    start: usize,
    end: usize,
    scratch: *mut u8,
    scratch_bytes: usize,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the ABI makes the promises that `Request::run` asks for.
    unsafe {
        guard(errors, || {
            let request = (*request.cast::<Begun>()).request.as_ref();
            let scratch = match scratch_bytes {
                0 => &mut [],
                _ => std::slice::from_raw_parts_mut(scratch, scratch_bytes),
            };
            request.expect("`begin` succeeded").run(start..end, scratch)
        })
    }
}

unsafe extern "C" fn idle_bytes(program: *mut c_void) -> u64 {
    // SAFETY: the handle is from `compile_program`.
    log_panic(|| unsafe { &*program.cast::<Box<dyn Program>>() }.idle_bytes())
}

unsafe extern "C" fn trim(program: *mut c_void) {
    // SAFETY: the handle is from `compile_program`.
    log_panic(|| unsafe { &*program.cast::<Box<dyn Program>>() }.trim());
}

unsafe extern "C" fn compile_session<P: EngineDevice>(
    instance: *mut c_void,
    model: *const raw::Model,
    setting: *const raw::Setting,
    answer: raw::Sink,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the arguments are as the ABI describes them.
    unsafe {
        guard(errors, || {
            let session = (*instance.cast::<P>()).compile(read(model)?, &read(setting)?)?;
            let (bytes, concurrency) = (session.weight_bytes(), session.concurrency());
            put(answer, &compiled(bytes, concurrency, session));
            Ok(())
        })
    }
}

struct HostCompletion(raw::Completion);

// SAFETY: the ABI lets any thread finish a run.
unsafe impl Send for HostCompletion {}

impl HostCompletion {
    fn finish(self, outputs: Result<Vec<Tensor<'static>>>) {
        let mut keep = Keep::default();
        let (tensors, count, error) = match &outputs {
            Ok(tensors) => (keep.pointers(tensors), tensors.len(), std::ptr::null()),
            Err(error) => (std::ptr::null(), 0, keep.one(error)),
        };
        // SAFETY: taking `self` makes this the one call.
        unsafe { (self.0.finish)(self.0.context, tensors, count, error) }
    }
}

unsafe extern "C" fn start(
    session: *mut c_void,
    run_id: u64,
    inputs: *const *const raw::Tensor,
    input_count: usize,
    completion: raw::Completion,
) {
    let completion = HostCompletion(completion);
    // SAFETY: the handle is from `compile_session`, and the inputs last until the run finishes.
    let (session, inputs, uploads) = unsafe {
        let session = &*session.cast::<Box<dyn Session>>();
        let uploads = slice(inputs, input_count).iter().map(|&it| upload_of(it));
        (session, read_all(inputs, input_count), uploads.collect())
    };
    match inputs {
        Ok(inputs) => {
            let run = Run::new(run_id, inputs, uploads, Box::new(|o| completion.finish(o)));
            log_panic(|| session.start(run));
        }
        Err(error) => completion.finish(Err(error)),
    }
}

unsafe extern "C" fn cancel(session: *mut c_void, run_id: u64) {
    // SAFETY: the handle is from `compile_session`.
    log_panic(|| unsafe { &*session.cast::<Box<dyn Session>>() }.cancel(run_id));
}

unsafe extern "C" fn upload(
    session: *mut c_void,
    tensor: *const raw::Tensor,
    upload: *mut *mut c_void,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the handle is from `compile_session`, and the rest is as the ABI describes it.
    unsafe {
        guard(errors, || {
            let session = &*session.cast::<Box<dyn Session>>();
            let copy = session.upload(&read(tensor)?)?;
            *upload = copy.map_or(std::ptr::null_mut(), into_handle);
            Ok(())
        })
    }
}

/// # Safety
/// `input` is one of those given to `start`.
unsafe fn upload_of(input: *const raw::Tensor) -> Option<Upload> {
    // SAFETY: the host passes on only the handles that this plugin's `upload` made.
    unsafe {
        let input = read_sized(input).ok()?;
        (input.domain == raw::DOMAIN_UPLOADED).then(|| (*input.upload.cast::<Upload>()).clone())
    }
}
