//! Giving the buffers of a plan their addresses, and reading them from a running loop.

use coreloom_abi::{DType, Element, Result, Tensor};

use super::planner::Storage;
use super::{BufferId, Planner, Stage, View};
use crate::memory::Block;

/// The address and size of every buffer of a plan, for one request.
#[derive(Clone, Default)]
pub struct Buffers(Vec<(*mut u8, usize)>);

// SAFETY: the units of a loop write disjoint parts of buffers that none of them reads.
unsafe impl Send for Buffers {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffers {}

impl Buffers {
    /// # Safety
    /// `block` stays alive for as long as loops use the buffer.
    unsafe fn bind(&mut self, buffer: BufferId, block: &Block) {
        if self.0.len() <= buffer.0 {
            self.0
                .resize(buffer.0 + 1, (std::ptr::dangling_mut::<u64>().cast(), 0));
        }
        self.0[buffer.0] = (block.as_ptr(), block.len());
    }

    /// The whole buffer under a view, to be indexed by the offsets of a [`Walk`](super::Walk).
    /// `T` is any type of the right size but `bool`, for which `u8` stands in.
    pub fn whole<T: Element>(&self, view: &View) -> &[T] {
        assert!(size_of::<T>() == view.dtype.size() && T::DTYPE != DType::Bool);
        let (start, bytes) = self.0[view.buffer.0];
        // SAFETY: the block is alive and aligned, and no loop writes what it reads.
        unsafe { std::slice::from_raw_parts(start.cast(), bytes / size_of::<T>()) }
    }

    /// The elements of a dense view.
    pub fn read<T: Element>(&self, view: &View) -> &[T] {
        debug_assert!(view.is_dense());
        match view.len() {
            0 => &[],
            len => &self.whole(view)[view.offset as usize..][..len],
        }
    }

    /// The address of a view's first element.
    pub fn start<T>(&self, view: &View) -> *mut T {
        let bytes = view.offset * view.dtype.size() as isize;
        self.0[view.buffer.0].0.wrapping_offset(bytes).cast()
    }

    /// The address of the element at a row-major position.
    pub fn element<T>(&self, view: &View, position: usize) -> *mut T {
        let start = self.0[view.buffer.0].0;
        start
            .wrapping_add(view.offset_of(position).wrapping_mul(view.dtype.size()))
            .cast()
    }

    /// The address of a run along the last axis, counting through all the other axes, and the
    /// distance to the next run of the same matrix.
    pub fn row<T>(&self, view: &View, mut row: usize) -> (*mut T, isize) {
        let (mut start, outer) = (self.start::<T>(view), view.rank().saturating_sub(1));
        for (&size, &stride) in view.shape[..outer].iter().zip(&view.strides).rev() {
            if size > 1 {
                start = start.wrapping_offset((row % size) as isize * stride);
                row /= size;
            }
        }
        (start, view.strides[..outer].last().copied().unwrap_or(0))
    }
}

impl Planner {
    /// Says where the bytes of a new or unwritten buffer come from. Known ones get their address.
    pub(super) fn store(&mut self, buffer: BufferId, storage: Storage) {
        if let Storage::Known(block) = &storage {
            // SAFETY: `storage` keeps the block, and goes with `buffers` into the stage.
            unsafe { self.buffers.bind(buffer, block) };
        }
        self.storage[buffer.0] = storage;
    }
}

/// A stage's memory for one request.
#[derive(Default)]
pub struct Bound {
    pub buffers: Buffers,
    /// By buffer, the blocks of all but the stage's known ones.
    pub(super) blocks: Vec<Option<Block>>,
}

impl Stage {
    /// Gives every buffer an address. `arena` has at least `arena_bytes`, and the outputs get new blocks.
    ///
    /// # Safety
    /// `inputs` outlive the result, and nothing else uses `arena` meanwhile.
    pub unsafe fn bind(&self, inputs: &[Tensor<'_>], arena: &Block) -> Result<Bound> {
        let mut blocks = vec![None; self.storage.len()];
        for (block, storage) in blocks.iter_mut().zip(&self.storage) {
            if let Storage::Input(position) = *storage {
                // SAFETY: the caller's promise, and loops write only the tensors that they made.
                *block = Some(unsafe { Block::borrow(&inputs[position]) });
            }
        }
        for &(buffer, offset) in &self.offsets {
            if let Storage::Work { bytes, .. } = self.storage[buffer.0] {
                blocks[buffer.0] = Some(arena.part(offset, bytes));
            }
        }
        for view in self.outputs() {
            blocks[view.buffer.0] = Some(Block::short_lived(view.bytes() as usize)?);
        }
        let mut buffers = self.buffers.clone();
        for (buffer, block) in blocks.iter().enumerate() {
            if let Some(block) = block {
                // SAFETY: `blocks` goes with `buffers`.
                unsafe { buffers.bind(BufferId(buffer), block) };
            }
        }
        Ok(Bound { buffers, blocks })
    }

    /// # Safety
    /// The stage's loops have all run, and will not run on `bound` again.
    pub unsafe fn take_outputs(&self, bound: &Bound) -> Result<Vec<Tensor<'static>>> {
        let tensors = self.outputs().iter().map(|view| {
            let block = bound.blocks[view.buffer.0]
                .clone()
                .expect("outputs are bound");
            // SAFETY: the caller's promise.
            unsafe { block.into_tensor(view.dtype, view.shape.to_vec()) }
        });
        tensors.collect()
    }
}
