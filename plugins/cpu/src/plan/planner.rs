//! What operators plan with: new buffers, known values, and loops.

use std::collections::HashMap;
use std::ops::Range;

use coreloom_abi::{DType, Element, Error, Loop, Result, Tensor};
use coreloom_kernels::Kernels;

use super::view::checked_bytes;
use super::{BufferId, Buffers, PerAxis, View};
use crate::memory::Block;

/// The machine that loops are shaped for.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub kernels: Kernels,
    /// One core's share of its L2 cache.
    pub l2_bytes: usize,
    /// The machine's cores, whichever of them will run the model.
    pub cores: usize,
}

/// What a whole loop costs. Work that is not vectorised counts as the flops that take as long:
/// about 32 for each cycle.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub flops: u64,
    pub bytes: u64,
}

impl Cost {
    pub fn new(flops: u64, bytes: u64) -> Self {
        Self { flops, bytes }
    }

    /// Roughly, on one core with its data in cache. Good for choosing between sizes of work.
    pub fn nanoseconds(self) -> u64 {
        (self.flops / 64).max(self.bytes / 32)
    }
}

pub(super) type Body<T = u8> = dyn Fn(&Buffers, Range<usize>, &mut [T]) -> Result<()> + Send + Sync;

/// One loop of a plan.
pub struct Task {
    pub label: String,
    pub work: Loop,
    pub scratch_bytes: usize,
    pub body: Box<Body>,
}

impl Task {
    pub fn nanoseconds(&self) -> u64 {
        Cost::new(self.work.flops, self.work.bytes).nanoseconds()
    }
}

/// A dense constant of a compiled model.
pub struct Weight {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// `None` if the model will only be described.
    pub block: Option<Block>,
}

/// Where a buffer's bytes come from.
#[derive(Clone)]
pub(super) enum Storage {
    /// The request's input at this position.
    Input(usize),
    /// Bytes that exist while planning.
    Known(Block),
    /// A weight of a plan that will only be described, or what an earlier stage has done with.
    Absent,
    /// Written by a loop, and in use while these tasks run.
    Work { bytes: usize, tasks: Range<usize> },
}

/// Collects the buffers and loops of a plan.
///
/// An operator may keep any view that it is given or makes for the loops that it emits, and for
/// no others. Its loops run in order, each after the last has finished.
pub struct Planner {
    pub target: Target,
    pub(super) storage: Vec<Storage>,
    /// The addresses of the known buffers.
    pub(super) buffers: Buffers,
    pub(super) tasks: Vec<Task>,
    /// The buffers that the current operator uses.
    pub(super) used: Vec<BufferId>,
    /// Set when the current operator fails for want of a value that only running can give.
    pub(super) needs_value: bool,
    /// The dense copies that were made of views.
    pub(super) copies: HashMap<View, View>,
    /// What loops that ran while planning have written.
    pub(super) folded_bytes: usize,
    /// The label of the next loop.
    pub(super) label: String,
}

impl Planner {
    pub(super) fn new(target: Target) -> Self {
        Self {
            target,
            storage: Vec::new(),
            buffers: Buffers::default(),
            tasks: Vec::new(),
            used: Vec::new(),
            needs_value: false,
            copies: HashMap::new(),
            folded_bytes: 0,
            label: String::new(),
        }
    }

    pub(super) fn add(&mut self, storage: Storage, dtype: DType, shape: &[usize]) -> View {
        let buffer = BufferId(self.storage.len());
        self.storage.push(Storage::Absent);
        self.store(buffer, storage);
        self.used.push(buffer);
        View::dense(buffer, dtype, shape)
    }

    /// A new dense tensor, which holds anything until a loop writes it.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let (bytes, next) = (checked_bytes(dtype, shape)?, self.tasks.len());
        Ok(self.add(
            Storage::Work {
                bytes,
                tasks: next..next,
            },
            dtype,
            shape,
        ))
    }

    /// A new tensor whose axes lie in memory in this [order](View::order).
    pub fn tensor_in_order(
        &mut self,
        dtype: DType,
        shape: &[usize],
        order: &[usize],
    ) -> Result<View> {
        let stored: PerAxis<_> = order.iter().map(|&axis| shape[axis]).collect();
        Ok(self.tensor(dtype, &stored)?.unpermute(order))
    }

    /// A tensor whose elements are known now.
    pub fn constant<T: Element>(&mut self, shape: &[usize], elements: &[T]) -> Result<View> {
        self.known(&Tensor::from_slice(shape, elements)?)
    }

    pub fn known(&mut self, tensor: &Tensor<'_>) -> Result<View> {
        let block = Block::copy_of(tensor.as_bytes())?;
        Ok(self.add(Storage::Known(block), tensor.dtype(), tensor.shape()))
    }

    /// A list of zeros. However long it is, it takes no memory until a loop reads it.
    pub fn zeros(&mut self, dtype: DType, len: usize) -> Result<View> {
        let block = Block::new(checked_bytes(dtype, &[len])?)?;
        Ok(self.add(Storage::Known(block), dtype, &[len]))
    }

    pub fn weight(&mut self, weight: &Weight) -> View {
        let storage = weight.block.clone().map_or(Storage::Absent, Storage::Known);
        self.add(storage, weight.dtype, &weight.shape)
    }

    pub fn is_known(&self, view: &View) -> bool {
        view.is_empty() || matches!(self.storage[view.buffer.0], Storage::Known(_))
    }

    /// The buffers, to read `view` now. If only running can tell its elements, this fails; the
    /// operator passes the error on, and is called again once the loops before it have run.
    pub fn known_buffers(&mut self, view: &View) -> Result<&Buffers> {
        if !self.is_known(view) {
            self.needs_value = true;
            return Err(Error::new("what it does depends on the values of an input"));
        }
        Ok(&self.buffers)
    }

    /// The elements of a small tensor, in row-major order, from [`Planner::known_buffers`].
    pub fn values<T: Element>(&mut self, view: &View) -> Result<Vec<T>> {
        let buffers = self.known_buffers(view)?;
        let element = |position| buffers.whole::<T>(view)[view.offset_of(position)];
        let mut values = Vec::new();
        values
            .try_reserve_exact(view.len())
            .map_err(Error::invalid_input)?;
        values.extend((0..view.len()).map(element));
        Ok(values)
    }

    /// [`Planner::values`] of a shape, axes or indices.
    pub fn ints(&mut self, view: &View) -> Result<Vec<i64>> {
        match view.dtype {
            DType::I64 => self.values(view),
            DType::I32 => Ok(self
                .values::<i32>(view)?
                .into_iter()
                .map(i64::from)
                .collect()),
            other => Err(Error::invalid_input(format!(
                "expected integers, not {other}"
            ))),
        }
    }

    /// Says more about the operator's next loops in profiles, such as their sizes.
    pub fn detail(&mut self, detail: std::fmt::Arguments<'_>) {
        let op = self.label.split(' ').next().unwrap_or_default();
        self.label = format!("{op} {detail}");
    }

    /// Emits any loop. `body` gets some units and a scratch area. Units write disjoint memory,
    /// through [`Buffers::start`], and take well under 100 microseconds each.
    pub fn emit(
        &mut self,
        units: usize,
        cost: Cost,
        scratch_bytes: usize,
        body: impl Fn(&Buffers, Range<usize>, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) {
        if units > 0 {
            self.tasks.push(Task {
                label: self.label.clone(),
                work: Loop::new(units, cost.flops, cost.bytes),
                scratch_bytes,
                body: Box::new(body),
            });
        }
    }
}
