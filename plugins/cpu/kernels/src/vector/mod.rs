//! The vector of floats that kernels are written over.
//!
//! Everything that handles a vector is `#[inline(always)]` and is no closure, so that it ends up
//! inside [`Vector::enter`], the one function that is compiled with the instructions enabled.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;

/// Work that can be compiled for any vector type.
pub trait Kernel {
    type Output;

    /// # Safety
    /// The CPU has `V`'s instructions, and the kernel's pointers are as its fields describe them.
    unsafe fn run<V: Vector>(self) -> Self::Output;
}

/// Making a vector is unsafe, because the CPU must have its instructions. Having one proves that
/// it does, so arithmetic is safe.
pub trait Vector: Copy {
    const LANES: usize;
    /// The vectors across one tile of a matrix product, which the number of registers decides.
    const TILE_VECTORS: usize;

    /// Runs `kernel` in a function of its own, with this type's instructions enabled.
    unsafe fn enter<K: Kernel>(kernel: K) -> K::Output;

    unsafe fn splat(value: f32) -> Self;
    /// Needs no alignment.
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);

    /// Reads `count` floats, at most `LANES`. The other lanes are 0.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        let mut lanes = [0.0; 16];
        // SAFETY: the caller's promise; no vector has more than 16 lanes.
        unsafe {
            from.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
            Self::load(lanes.as_ptr())
        }
    }

    /// Writes `count` floats, at most `LANES`.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        let mut lanes = [0.0; 16];
        // SAFETY: as for `load_first`.
        unsafe {
            self.store(lanes.as_mut_ptr());
            to.copy_from_nonoverlapping(lanes.as_ptr(), count);
        }
    }

    /// `load_first`, but a plain `load` for a whole vector, since masked accesses can be slow.
    #[inline(always)]
    unsafe fn load_some(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            match count == Self::LANES {
                true => Self::load(from),
                false => Self::load_first(from, count),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_some(self, to: *mut f32, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match count == Self::LANES {
                true => self.store(to),
                false => self.store_first(to, count),
            }
        }
    }

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    /// `self * factor + addend`, rounded once where the CPU can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// A NaN in `self` stays; one in `floor` may or may not.
    fn at_least(self, floor: Self) -> Self;
    fn at_most(self, ceiling: Self) -> Self;
    fn sqrt(self) -> Self;
    fn abs(self) -> Self;
    /// To the nearest integer, ties to even.
    fn round(self) -> Self;
    /// 2 to the power of `self`, which holds integers from -126 to 127.
    fn power_of_two(self) -> Self;
    /// `if self < other { yes } else { no }` in each lane.
    fn if_less(self, other: Self, yes: Self, no: Self) -> Self;
    fn sum(self) -> f32;
    fn maximum(self) -> f32;

    /// `self` times [`Vector::power_of_two`] of `exponent`.
    #[inline(always)]
    fn times_power_of_two(self, exponent: Self) -> Self {
        self.mul(exponent.power_of_two())
    }

    /// `value` in every lane.
    #[inline(always)]
    fn of(self, value: f32) -> Self {
        // SAFETY: `self` proves that the instructions are present.
        unsafe { Self::splat(value) }
    }

    /// The first `count` lanes of `self`, and `fill` in the others.
    #[inline(always)]
    fn keep_first(self, count: usize, fill: f32) -> Self {
        if count == Self::LANES {
            return self;
        }
        const INDEX: [f32; 16] = [
            0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.,
        ];
        // SAFETY: `self` proves that the instructions are present.
        let index = unsafe { Self::load(INDEX.as_ptr()) };
        index.if_less(self.of(count as f32), self, self.of(fill))
    }
}

/// Asks for the cache line at `address`, which need not be valid, to be brought into L2.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// [`prefetch`] for a run of floats.
#[inline(always)]
pub fn prefetch_floats(start: *const f32, len: usize) {
    for at in (0..len).step_by(16) {
        prefetch(start.wrapping_add(at).cast());
    }
}

/// Runs a body for each vector's worth of `0..len`, with its start and its number of lanes. The
/// body is compiled twice, so that in the main loop that number is a constant.
macro_rules! for_vectors {
    ($vector:ident, $len:expr, |$at:ident, $count:ident| $body:expr) => {{
        let (len, mut $at) = ($len, 0);
        while $at + $vector::LANES <= len {
            let $count = $vector::LANES;
            $body;
            $at += $vector::LANES;
        }
        if $at < len {
            let $count = len - $at;
            $body;
        }
    }};
}
pub(crate) use for_vectors;

/// Methods whose bodies are intrinsics, which having a vector makes safe.
macro_rules! intrinsics {
    ($(fn $name:ident($self:ident $(, $argument:ident)*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($self $(, $argument: Self)*) -> $output {
            // SAFETY: `self` proves that the instructions are present.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
