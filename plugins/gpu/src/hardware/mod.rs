//! An open adapter: its buffers, its compiled shaders, and its errors.

mod adapters;
mod exit;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{self, Poll, Waker};

use coreloom_abi::{Error, ErrorKind, Result};
use wgpu::{Buffer, BufferUsages, ComputePipeline, ErrorFilter, SubmissionIndex};

pub use adapters::Kind;
use exit::Visit;

use crate::plan::Limits;

/// What a tensor's buffer is used for.
pub const TENSOR: BufferUsages = (BufferUsages::STORAGE)
    .union(BufferUsages::COPY_SRC)
    .union(BufferUsages::COPY_DST);

/// Buffers hold whole vectors of four words.
pub const BUFFER_UNIT: usize = 16;

pub struct Context {
    pub name: String,
    pub kind: Kind,
    pub limits: Limits,
    pub device: wgpu::Device,
    queue: wgpu::Queue,
    /// By their source. Sizes are not in it, so there are only so many.
    pipelines: Mutex<HashMap<String, ComputePipeline>>,
    /// Why nothing more can be done with it.
    loss: Arc<OnceLock<String>>,
}

impl Context {
    /// Opens the adapter at `index` among those of `kind`.
    pub fn open(kind: Option<Kind>, index: usize) -> Result<Self> {
        let _visit = Visit::begin()?;
        exit::precede_driver();
        let adapter = adapters::choose(kind, index);
        exit::precede_driver();
        let context = Self::on(&adapter?);
        exit::precede_driver();
        context
    }

    fn on(adapter: &wgpu::Adapter) -> Result<Self> {
        let (info, offered) = (adapter.get_info(), adapter.limits());
        let descriptor = wgpu::DeviceDescriptor {
            required_limits: offered.clone(),
            // Otherwise it takes memory in blocks of hundreds of megabytes.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = ready(adapter.request_device(&descriptor))
            .map_err(|error| Error::new(format!("cannot open {}: {error}", info.name)))?;
        let loss = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (loss.clone(), loss.clone());
        device.set_device_lost_callback(move |reason, message| {
            _ = on_loss.set(format!("{reason:?} {message}").trim_end().to_owned());
        });
        // wgpu's own handler panics.
        device.on_uncaptured_error(Arc::new(move |error| _ = on_error.set(error.to_string())));
        let kind = Kind::of(info.device_type);
        Ok(Self {
            name: info.name,
            kind,
            limits: limits(kind, &offered),
            device,
            queue,
            pipelines: Mutex::default(),
            loss,
        })
    }

    /// Fails if the device has been lost, as when its driver resets it.
    pub fn check(&self) -> Result<()> {
        match self.loss.get() {
            Some(why) => Err(Error::new(format!("the GPU was lost: {why}"))),
            None => Ok(()),
        }
    }

    /// Does `work`, and turns whatever wgpu reports on this thread meanwhile into its error.
    pub fn guard<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _visit = Visit::begin()?;
        self.check()?;
        let filters = [
            ErrorFilter::Internal,
            ErrorFilter::Validation,
            ErrorFilter::OutOfMemory,
        ];
        let mut scopes = filters.map(|filter| self.device.push_error_scope(filter));
        // wgpu panics if the device is lost while it waits.
        let outcome = catch_unwind(AssertUnwindSafe(work));
        scopes.reverse();
        let errors = scopes.map(|scope| ready(scope.pop()));
        if !matches!(outcome, Ok(Ok(_))) {
            // wgpu tells of a loss only when it is polled.
            _ = catch_unwind(AssertUnwindSafe(|| self.device.poll(wgpu::PollType::Poll)));
        }
        self.check()?;
        // Running out of memory comes first, since the invalid buffer then causes other errors.
        match errors.into_iter().flatten().next() {
            Some(wgpu::Error::OutOfMemory { .. }) => Err(Error::of_kind(
                ErrorKind::OutOfMemory,
                "the GPU is out of memory",
            )),
            Some(error) => Err(Error::new(format!("the GPU refused the work: {error}"))),
            None => outcome.unwrap_or_else(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied());
                Err(Error::new(format!(
                    "the GPU failed: {}",
                    text.unwrap_or("a panic")
                )))
            }),
        }
    }

    /// A buffer of at least `bytes`. One that the host writes starts mapped.
    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes.max(1).next_multiple_of(BUFFER_UNIT) as u64,
            usage,
            mapped_at_creation: usage.contains(BufferUsages::MAP_WRITE),
        })
    }

    /// A buffer that holds `bytes` for later submissions. It is staged by hand, since wgpu gives
    /// up the whole device when `write_buffer` finds no memory.
    pub fn filled(&self, bytes: &[u8], usage: BufferUsages) -> Result<Buffer> {
        let (len, limit) = (bytes.len(), self.limits.tensor_bytes);
        if len > limit {
            return Err(Error::new(format!(
                "it takes {len} bytes, and the GPU's limit is {limit}"
            )));
        }
        let buffer = self.buffer(len, usage | BufferUsages::COPY_DST);
        if len > 0 {
            let staging = self.buffer(len, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC);
            let mut mapped = staging.get_mapped_range_mut(..).map_err(Error::new)?;
            mapped.slice(..len).copy_from_slice(bytes);
            drop(mapped);
            staging.unmap();
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(&staging, 0, &buffer, 0, len as u64);
            self.submit(Some(encoder.finish()))?;
        }
        Ok(buffer)
    }

    pub fn submit(&self, commands: Option<wgpu::CommandBuffer>) -> Result<SubmissionIndex> {
        let submission = self.queue.submit(commands);
        submission.ok_or_else(|| Error::new("the GPU took no submission"))
    }

    /// Sleeps until a submission has run.
    pub fn wait(&self, submission: SubmissionIndex) -> Result<()> {
        let until = wgpu::PollType::Wait {
            submission_index: Some(submission),
            timeout: None,
        };
        self.device.poll(until).map(drop).map_err(Error::new)
    }

    /// Completes the copies of [`Context::filled`], which frees their staging memory.
    pub fn flush(&self) -> Result<()> {
        self.wait(self.submit(None)?)
    }

    pub fn pipeline(&self, source: &str) -> Result<ComputePipeline> {
        if let Some(pipeline) = lock(&self.pipelines).get(source) {
            return Ok(pipeline.clone());
        }
        // Without the lock, so that other models go on meanwhile.
        let pipeline = self.guard(|| Ok(self.compile(source)))?;
        exit::precede_driver();
        lock(&self.pipelines).insert(source.to_owned(), pipeline.clone());
        Ok(pipeline)
    }

    fn compile(&self, source: &str) -> ComputePipeline {
        let descriptor = wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(source.into()),
        };
        // A counter in each loop would keep drivers from unrolling it.
        let checks = wgpu::ShaderRuntimeChecks {
            force_loop_bounding: false,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        // SAFETY: every loop in our shaders counts towards a bound that it does not change.
        let module = unsafe { self.device.create_shader_module_trusted(descriptor, checks) };
        self.device
            .create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if exit::has_begun() {
            // The driver may be gone.
            let pipelines = std::mem::take(&mut *lock(&self.pipelines));
            std::mem::forget((pipelines, self.device.clone(), self.queue.clone()));
        }
    }
}

fn limits(kind: Kind, offered: &wgpu::Limits) -> Limits {
    // Shaders count elements in an `i32`, with room to spare.
    let tensor_bytes = (offered.max_storage_buffer_binding_size)
        .min(offered.max_buffer_size)
        .min(1 << 31) as usize;
    let threads =
        (offered.max_compute_invocations_per_workgroup).min(offered.max_compute_workgroup_size_x);
    Limits {
        tensor_bytes: tensor_bytes / BUFFER_UNIT * BUFFER_UNIT,
        workgroups_per_axis: offered.max_compute_workgroups_per_dimension as usize,
        // Vulkan does not say how many cores there are.
        busy_workgroups: match kind {
            Kind::Discrete | Kind::Virtual => 128,
            Kind::Integrated => 32,
            Kind::Software => 8,
        },
        large_tiles: kind == Kind::Discrete && threads >= 256,
    }
}

/// wgpu's futures are for browsers. With Vulkan, the work is done when the call returns.
fn ready<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut task::Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => unreachable!("wgpu's native futures are ready at once"),
    }
}

/// What these locks hold is valid whenever they are free, so a panic does not spoil it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
