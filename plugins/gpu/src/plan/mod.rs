//! A plan: the dispatches of one request, for inputs of certain shapes. It is plain data.

mod kernel;
mod slots;

use coreloom_abi::{DType, Error, ErrorKind, Result, Tensor, byte_len};
use coreloom_cpu::shared::{BufferId, View};

pub use kernel::{Kernel, Shader};

use crate::words::{self, WORD};

/// What planning knows of the adapter.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The largest buffer that a kernel can be given.
    pub tensor_bytes: usize,
    pub workgroups_per_axis: usize,
    /// About how many workgroups keep all of it at work.
    pub busy_workgroups: usize,
    /// Whether it takes workgroups of 256 threads that hold 64 sums each.
    pub large_tiles: bool,
}

pub struct Plan {
    pub buffers: Vec<Storage>,
    /// The size of each slot, largest first.
    pub slots: Vec<usize>,
    /// The inputs that kernels read, by position, and where each goes.
    pub inputs: Vec<(usize, View)>,
    pub dispatches: Vec<Dispatch>,
    pub outputs: Vec<Output>,
    pub faults: Option<Faults>,
}

pub enum Storage {
    /// The program's weight with the buffer's own number.
    Weight,
    /// Elements that the host computed.
    Known(Vec<u8>),
    /// Working memory, which buffers that are never in use together share.
    Slot(usize),
}

pub struct Dispatch {
    pub shader: Shader,
    pub workgroups: [u32; 2],
}

pub enum Output {
    /// A dense view.
    Computed(View),
    Known(Tensor<'static>),
    Input(usize),
}

/// How kernels report a bad input: `flag` starts at 0, and they set it to `n + 1` for message `n`.
pub struct Faults {
    pub flag: View,
    pub messages: Vec<String>,
}

impl Plan {
    /// What is read back, in order.
    pub fn results(&self) -> impl Iterator<Item = &View> {
        let computed = self.outputs.iter().filter_map(|output| match output {
            Output::Computed(view) => Some(view),
            _ => None,
        });
        self.faults.iter().map(|it| &it.flag).chain(computed)
    }

    /// About what keeping it costs, on the host and the GPU together, without its slots.
    pub fn size_bytes(&self) -> usize {
        let buffers = self.buffers.iter().map(|storage| match storage {
            Storage::Known(bytes) => 2 * bytes.len(),
            _ => 0,
        });
        let outputs = self.outputs.iter().map(|output| match output {
            Output::Known(tensor) => tensor.as_bytes().len(),
            _ => 0,
        });
        let sources = self.dispatches.iter().map(|it| it.shader.source.len());
        buffers.chain(outputs).chain(sources).sum()
    }
}

/// What operators add their tensors and kernels to.
pub struct Planner {
    pub limits: Limits,
    plan: Plan,
    /// The size of each buffer that needs a slot.
    sizes: Vec<Option<usize>>,
}

impl Planner {
    pub fn new(limits: Limits, weights: usize) -> Self {
        let plan = Plan {
            buffers: (0..weights).map(|_| Storage::Weight).collect(),
            slots: Vec::new(),
            inputs: Vec::new(),
            dispatches: Vec::new(),
            outputs: Vec::new(),
            faults: None,
        };
        let sizes = vec![None; weights];
        Self {
            limits,
            plan,
            sizes,
        }
    }

    /// A new row-major tensor, for a kernel to fill.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let (bytes, limit) = (byte_len(DType::F32, shape)?, self.limits.tensor_bytes);
        if bytes > limit {
            let message = format!(
                "a tensor of shape {shape:?} takes {bytes} bytes, and the GPU's limit is {limit}"
            );
            return Err(Error::of_kind(ErrorKind::OutOfMemory, message));
        }
        self.sizes.push(Some(bytes));
        self.plan.buffers.push(Storage::Slot(0));
        Ok(View::dense(BufferId(self.sizes.len() - 1), dtype, shape))
    }

    /// A new tensor whose axes lie in memory in `order`, the outermost first.
    pub fn tensor_in_order(
        &mut self,
        dtype: DType,
        shape: &[usize],
        order: &[usize],
    ) -> Result<View> {
        let stored: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        Ok(self.tensor(dtype, &stored)?.unpermute(order))
    }

    pub fn input(&mut self, position: usize, tensor: &Tensor<'_>) -> Result<View> {
        let view = self.tensor(tensor.dtype(), tensor.shape())?;
        self.plan.inputs.push((position, view.clone()));
        Ok(view)
    }

    /// A tensor that is the same for every request of this plan.
    pub fn known(&mut self, tensor: &Tensor<'_>) -> Result<View> {
        let view = self.tensor(tensor.dtype(), tensor.shape())?;
        let words = words::encode(tensor.dtype(), tensor.as_bytes())?;
        self.plan.buffers[view.buffer.0] = Storage::Known(words.into_owned());
        self.sizes[view.buffer.0] = None;
        Ok(view)
    }

    /// The flag, and what a kernel sets it to for the request to fail with `message`.
    pub fn fault(&mut self, message: String) -> Result<(View, usize)> {
        let mut faults = match self.plan.faults.take() {
            Some(faults) => faults,
            None => Faults {
                flag: self.tensor(DType::I32, &[])?,
                messages: Vec::new(),
            },
        };
        faults.messages.push(message);
        let faults = self.plan.faults.insert(faults);
        Ok((faults.flag.clone(), faults.messages.len()))
    }

    /// Runs the kernel's `work(group, thread)` in `groups` workgroups of `threads`.
    pub fn dispatch(&mut self, kernel: Kernel, groups: usize, threads: usize) -> Result<()> {
        if groups > 0 {
            let down = groups.div_ceil(self.limits.workgroups_per_axis);
            self.plan.dispatches.push(Dispatch {
                shader: kernel.finish(groups, threads)?,
                workgroups: [groups.div_ceil(down) as u32, down as u32],
            });
        }
        Ok(())
    }

    /// Runs the kernel's `item(index)` for each index below `count`.
    pub fn for_each(&mut self, mut kernel: Kernel, count: usize) -> Result<()> {
        /// The most that every Vulkan device takes.
        const THREADS: usize = 128;
        kernel.int("items", count);
        kernel.code(include_str!("../shaders/each.wgsl"));
        self.dispatch(kernel, count.div_ceil(THREADS), THREADS)
    }

    pub fn finish(mut self, outputs: Vec<Output>) -> Plan {
        self.plan.outputs = outputs;
        slots::assign(&mut self.plan, &self.sizes);
        self.plan
    }
}

/// The bytes that a dense view takes on the GPU.
pub fn bytes_of(view: &View) -> usize {
    view.len() * WORD
}
