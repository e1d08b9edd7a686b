//! Aligned blocks of memory for weights, arenas and outputs.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::sync::Arc;

use coreloom_abi::{Bytes, DType, Element, Error, ErrorKind, Result, Tensor};
use memmap2::MmapMut;

/// A cache line, and the widest vector.
pub const ALIGNMENT: usize = 64;

/// From here up, memory is mapped, so that it goes back to the OS when dropped.
const MAPPED_BYTES: usize = 1 << 20;

const HUGE_PAGE: usize = 2 << 20;

/// Bytes, aligned to [`ALIGNMENT`] and zero when new. Cloning shares them.
#[derive(Clone)]
pub struct Block {
    start: *mut u8,
    len: usize,
    /// `None` for a request's inputs, which outlive it.
    owner: Option<Arc<Allocation>>,
}

// SAFETY: a block is plain bytes, and whoever writes through `start` keeps others away.
unsafe impl Send for Block {}
// SAFETY: as for `Send`.
unsafe impl Sync for Block {}

enum Allocation {
    Heap(*mut u8, Layout),
    Mapped(#[expect(dead_code, reason = "unmapped on drop")] MmapMut),
    Shared(#[expect(dead_code, reason = "released on drop")] Bytes),
}

// SAFETY: the pointer is only freed.
unsafe impl Send for Allocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Self::Heap(start, layout) = *self {
            // SAFETY: allocated with this layout in `Block::new`.
            unsafe { dealloc(start, layout) }
        }
    }
}

impl Block {
    /// A size that holds `len` bytes and takes about as many pages.
    pub fn roomy(len: usize) -> usize {
        match len >= MAPPED_BYTES {
            true => len.checked_next_multiple_of(HUGE_PAGE).unwrap_or(len),
            false => len,
        }
    }

    pub fn new(len: usize) -> Result<Self> {
        Self::allocate(len, MAPPED_BYTES)
    }

    /// For an output. The next request can have its pages again, if it came from the heap.
    pub fn short_lived(len: usize) -> Result<Self> {
        Self::allocate(len, 16 * MAPPED_BYTES)
    }

    fn allocate(len: usize, mapped_from: usize) -> Result<Self> {
        let refused = || {
            Error::of_kind(
                ErrorKind::OutOfMemory,
                format!("cannot allocate {len} bytes"),
            )
        };
        let (start, allocation) = if len >= mapped_from {
            // Room to start on a huge page. Pages that are never touched cost nothing.
            let mut map =
                MmapMut::map_anon(len.saturating_add(HUGE_PAGE)).map_err(|_| refused())?;
            let skip = map.as_ptr().align_offset(HUGE_PAGE);
            // Fewer faults and TLB misses where the kernel allows it, and no harm where not.
            #[cfg(target_os = "linux")]
            let _ = map.advise_range(memmap2::Advice::HugePage, skip, len);
            (map[skip..].as_mut_ptr(), Allocation::Mapped(map))
        } else {
            // Aligning by hand is quicker than asking the allocator to.
            let layout = Layout::array::<u8>(len + ALIGNMENT).map_err(|_| refused())?;
            // SAFETY: the size is not zero.
            let start = unsafe { alloc_zeroed(layout) };
            if start.is_null() {
                return Err(refused());
            }
            (
                start.wrapping_add(start.align_offset(ALIGNMENT)),
                Allocation::Heap(start, layout),
            )
        };
        Ok(Self {
            start,
            len,
            owner: Some(Arc::new(allocation)),
        })
    }

    /// A new block with a copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut block = Self::new(bytes.len())?;
        // SAFETY: the block is new.
        unsafe { block.as_mut_slice() }.copy_from_slice(bytes);
        Ok(block)
    }

    /// The same bytes, aligned only as they are.
    ///
    /// # Safety
    /// The block is never written.
    unsafe fn share(bytes: Bytes) -> Self {
        Self {
            start: bytes.as_ptr().cast_mut(),
            len: bytes.len(),
            owner: Some(Arc::new(Allocation::Shared(bytes))),
        }
    }

    /// # Safety
    /// The block is never written, and is not read after the tensor is dropped.
    pub unsafe fn borrow(tensor: &Tensor<'_>) -> Self {
        let bytes = tensor.as_bytes();
        Self {
            start: bytes.as_ptr().cast_mut(),
            len: bytes.len(),
            owner: None,
        }
    }

    /// Whether another block shares these bytes, or any that were allocated with them.
    pub fn is_shared(&self) -> bool {
        self.owner
            .as_ref()
            .is_some_and(|owner| Arc::strong_count(owner) > 1)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn as_ptr<T>(&self) -> *mut T {
        self.start.cast()
    }

    /// # Safety
    /// Nothing else uses these bytes meanwhile, and they are valid as `T`.
    unsafe fn as_mut_slice<T>(&mut self) -> &mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len / size_of::<T>()) }
    }

    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self {
            start: self.start.wrapping_add(offset),
            len,
            owner: self.owner.clone(),
        }
    }

    /// # Safety
    /// The bytes are never written again.
    pub unsafe fn into_tensor(self, dtype: DType, shape: Vec<usize>) -> Result<Tensor<'static>> {
        let owner = self.owner.expect("outputs are never borrowed");
        // SAFETY: the caller's promise, and `owner` keeps the bytes alive.
        unsafe { Tensor::from_raw(dtype, shape, self.start, self.len, Some(owner)) }
    }
}

/// Lends `body` a scratch area of its own, aligned as a worker's is.
pub fn with_scratch(len: usize, body: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
    if len == 0 {
        return body(&mut []);
    }
    let mut block = Block::new(len)?;
    // SAFETY: the block is new.
    body(unsafe { block.as_mut_slice() })
}

/// Hands out the blocks of one model's weights, one after another, so that they share huge pages
/// and the end of one layer's weights is the start of the next's.
pub struct WeightStore {
    rest: Option<Block>,
    /// The bytes that are still expected.
    expected: usize,
    used: u64,
    most: u64,
}

impl WeightStore {
    pub fn new(expected_bytes: u64, most_bytes: u64) -> Self {
        Self {
            rest: None,
            expected: expected_bytes as usize,
            used: 0,
            most: most_bytes,
        }
    }

    /// A block of `len` bytes, whose zeroed elements `fill` writes.
    pub fn allocate<T: Element>(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [T]),
    ) -> Result<Block> {
        let mut block = self.next_block(len)?;
        // SAFETY: no block has had these bytes before, and zeros are valid elements.
        fill(unsafe { block.as_mut_slice() });
        Ok(block)
    }

    fn next_block(&mut self, len: usize) -> Result<Block> {
        let padded = len.next_multiple_of(ALIGNMENT);
        if self.used + padded as u64 > self.most {
            let message = format!(
                "the packed weights take more than the limit of {} bytes",
                self.most
            );
            return Err(Error::of_kind(ErrorKind::OutOfMemory, message));
        }
        let rest = match self.rest.take() {
            Some(rest) if rest.len() >= padded => rest,
            _ => Block::new(padded.max(self.expected))?,
        };
        self.rest = Some(rest.part(padded, rest.len() - padded));
        self.expected = self.expected.saturating_sub(padded);
        self.used += padded as u64;
        Ok(rest.part(0, len))
    }

    /// Counts bytes that were expected, and stay where they are.
    pub fn share(&mut self, bytes: Bytes) -> Block {
        self.expected = self.expected.saturating_sub(bytes.len());
        self.used += bytes.len() as u64;
        // SAFETY: loops write only the tensors that they made.
        unsafe { Block::share(bytes) }
    }

    pub fn used_bytes(&self) -> u64 {
        self.used
    }
}
