//! A model loaded into ONNX Runtime.

use std::collections::HashMap;
use std::ffi::CStr;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use coreloom_abi::{Result, Run, Session, Tensor};
use coreloom_graph::{Graph, ValueId};
use ort_sys::{
    GraphOptimizationLevel, OrtAllocatorType, OrtLoggingLevel, OrtMemType, OrtMemoryInfo,
    OrtRunOptions, OrtSession, OrtSessionOptions,
};

use crate::api::{Names, Owned, Runtime, call, create};
use crate::providers::Provider;
use crate::{model, values};

const SETTINGS: [(&CStr, &CStr); 2] = [
    // Otherwise its threads spin for a long while after each run, on CPUs that others want.
    (c"session.force_spinning_stop", c"1"),
    // This rewrite also drops an `Expand` that takes an axis from 1 to 0.
    (
        c"optimization.disable_specified_optimizers",
        c"ExpandElimination",
    ),
];

type Running = HashMap<u64, Arc<Owned<OrtRunOptions>>>;

pub struct Loaded {
    runtime: Runtime,
    session: Owned<OrtSession>,
    host_memory: Owned<OrtMemoryInfo>,
    inputs: Names,
    outputs: Names,
    weight_bytes: u64,
    /// The options of each unfinished run, through which it can be stopped.
    running: Mutex<Running>,
}

fn options(runtime: Runtime, threads: usize) -> Result<Owned<OrtSessionOptions>> {
    let threads = i32::try_from(threads).unwrap_or(1).max(1);
    // SAFETY: the options are alive, and the strings are static.
    unsafe {
        let options = create!(runtime, CreateSessionOptions(), ReleaseSessionOptions)?;
        call!(runtime, SetIntraOpNumThreads(options.get(), threads))?;
        for (key, value) in SETTINGS.map(|(key, value)| (key.as_ptr(), value.as_ptr())) {
            call!(runtime, AddSessionConfigEntry(options.get(), key, value))?;
        }
        Ok(options)
    }
}

fn load(
    runtime: Runtime,
    graph: Graph,
    options: Owned<OrtSessionOptions>,
) -> Result<Owned<OrtSession>> {
    let model = model::prepare(graph)?;
    let keys = Names::new(model.weights.iter().map(|(key, _)| key))?;
    let place =
        |(_, bytes): &(_, coreloom_abi::Bytes)| (bytes.as_ptr().cast_mut().cast(), bytes.len());
    let (starts, lengths): (Vec<_>, Vec<_>) = model.weights.iter().map(place).unzip();
    let (files, options) = (keys.pointers(), options.get());
    // SAFETY: the three lists are of one length. It only reads the weights, and has its own copy
    // of them once the session is made.
    unsafe {
        let (names, data, sizes) = (files.as_ptr(), starts.as_ptr(), lengths.as_ptr());
        call!(
            runtime,
            AddExternalInitializersFromMemory(options, names, data, sizes, files.len())
        )?;
        let (proto, len) = (model.proto.as_ptr().cast(), model.proto.len());
        create!(
            runtime,
            CreateSessionFromArray(runtime.env, proto, len, options),
            ReleaseSession
        )
    }
}

/// Whether its CPU provider loads `graph`. Makes no thread, and logs nothing.
pub fn try_load(runtime: Runtime, graph: Graph) -> Result<()> {
    let options = options(runtime, 1)?;
    let plain = GraphOptimizationLevel::ORT_DISABLE_ALL;
    let quiet = OrtLoggingLevel::ORT_LOGGING_LEVEL_FATAL as i32;
    // SAFETY: the options are alive.
    unsafe {
        call!(
            runtime,
            SetSessionGraphOptimizationLevel(options.get(), plain)
        )?;
        call!(runtime, SetSessionLogSeverityLevel(options.get(), quiet))?;
    }
    load(runtime, graph, options).map(drop)
}

impl Loaded {
    pub fn new(
        runtime: Runtime,
        graph: Graph,
        providers: &[Provider],
        threads: usize,
    ) -> Result<Self> {
        let options = options(runtime, threads)?;
        for provider in providers {
            provider.append(runtime, &options)?;
        }
        let names = |ids: &[ValueId]| Names::new(ids.iter().map(|&id| &graph[id].name));
        let (kind, place) = (
            OrtAllocatorType::OrtDeviceAllocator,
            OrtMemType::OrtMemTypeDefault,
        );
        Ok(Self {
            runtime,
            // SAFETY: the arguments are plain numbers.
            host_memory: unsafe {
                create!(runtime, CreateCpuMemoryInfo(kind, place), ReleaseMemoryInfo)
            }?,
            inputs: names(&graph.inputs)?,
            outputs: names(&graph.outputs)?,
            weight_bytes: graph.weight_bytes(),
            session: load(runtime, graph, options)?,
            running: Mutex::default(),
        })
    }

    fn running(&self) -> MutexGuard<'_, Running> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, id: u64, inputs: &[Tensor]) -> Result<Vec<Tensor<'static>>> {
        let runtime = self.runtime;
        let (input_names, output_names) = (self.inputs.pointers(), self.outputs.pointers());
        let mut made = vec![ptr::null_mut(); output_names.len()];
        // SAFETY: the lent values go before the inputs do, and each list has the stated length.
        unsafe {
            let lend = |tensor| values::lend(runtime, &self.host_memory, tensor);
            let lent = inputs.iter().map(lend).collect::<Result<Vec<_>>>()?;
            let given: Vec<_> = lent.iter().map(|it| it.get().cast_const()).collect();
            let options = Arc::new(create!(runtime, CreateRunOptions(), ReleaseRunOptions)?);
            self.running().insert(id, options.clone());
            let status = (runtime.api.Run)(
                self.session.get(),
                options.get(),
                input_names.as_ptr(),
                given.as_ptr(),
                given.len().min(input_names.len()),
                output_names.as_ptr(),
                made.len(),
                made.as_mut_ptr(),
            );
            self.running().remove(&id);
            runtime.check(status)?;
        }
        let own = |value| Owned::new(value, runtime.api.ReleaseValue);
        let made: Vec<_> = made.into_iter().map(own).collect();
        let adopt = |value| values::apart_from(inputs, values::adopt(runtime, value)?);
        made.into_iter().map(adopt).collect()
    }
}

impl Session for Loaded {
    fn start(&self, run: Run) {
        let outputs = self.run(run.id(), run.inputs());
        run.finish(outputs);
    }

    fn cancel(&self, run_id: u64) {
        if let Some(options) = self.running().get(&run_id) {
            // SAFETY: the options are alive. If this fails, the run just goes on to its end.
            let _ = unsafe { call!(self.runtime, RunOptionsSetTerminate(options.get())) };
        }
    }

    fn weight_bytes(&self) -> u64 {
        self.weight_bytes
    }
}
