//! Dot products of small integers within each 32-bit lane. All are exact: none saturates.
//!
//! A vector of floats carries the lanes, as bits.

use crate::vector::{Portable, Vector};

/// How integers fill a 32-bit word. Weights are always signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    UnsignedBytes,
    SignedBytes,
    Halves,
}

impl Word {
    /// The integers in one word.
    pub const fn len(self) -> usize {
        match self {
            Self::Halves => 2,
            _ => 4,
        }
    }
}

/// Work that can be compiled for any [`Dot`].
pub trait DotKernel {
    /// # Safety
    /// The CPU has `D`'s instructions, and the kernel's pointers are valid.
    unsafe fn run<D: Dot>(self);
}

/// The methods need the CPU to have the type's instructions.
pub trait Dot {
    type V: Vector;

    /// Runs `kernel` in a function of its own, with the instructions enabled.
    unsafe fn enter<K: DotKernel>(kernel: K);
    unsafe fn dot(sums: Self::V, inputs: Self::V, weights: Self::V) -> Self::V;
    /// `a * b + addend` in wrapping 32-bit integers.
    unsafe fn mul_add(a: Self::V, b: Self::V, addend: Self::V) -> Self::V;
    unsafe fn to_float(integers: Self::V) -> Self::V;
}

/// Defines a [`Dot`] whose bodies see the lanes as `$lanes`.
macro_rules! dot {
    ($name:ident($vector:ty as $lanes:ty) $(if $features:literal)?, $mul_add:expr, $to_float:expr, |$sums:ident, $inputs:ident, $weights:ident| $dot:expr) => {
        pub struct $name;

        #[allow(unused_unsafe)]
        impl Dot for $name {
            type V = $vector;

            #[inline(never)]
            $(#[target_feature(enable = $features)])?
            unsafe fn enter<K: DotKernel>(kernel: K) {
                // SAFETY: the caller's promise.
                unsafe { kernel.run::<Self>() }
            }

            #[inline(always)]
            unsafe fn dot(sums: $vector, inputs: $vector, weights: $vector) -> $vector {
                // SAFETY: the caller's promise, and any bits are valid lanes.
                unsafe {
                    let [$sums, $inputs, $weights] = std::mem::transmute::<[$vector; 3], [$lanes; 3]>([sums, inputs, weights]);
                    std::mem::transmute::<$lanes, $vector>($dot)
                }
            }

            #[inline(always)]
            unsafe fn mul_add(a: $vector, b: $vector, addend: $vector) -> $vector {
                // SAFETY: as for `dot`.
                unsafe {
                    let [a, b, addend] = std::mem::transmute::<[$vector; 3], [$lanes; 3]>([a, b, addend]);
                    std::mem::transmute::<$lanes, $vector>($mul_add(a, b, addend))
                }
            }

            #[inline(always)]
            unsafe fn to_float(integers: $vector) -> $vector {
                let mut floats = integers;
                // SAFETY: as for `dot`.
                floats.0 = unsafe { $to_float(std::mem::transmute::<$vector, $lanes>(integers)) };
                floats
            }
        }
    };
}

type Four = [i32; 4];

fn mul_add_four(a: Four, b: Four, addend: Four) -> Four {
    std::array::from_fn(|i| a[i].wrapping_mul(b[i]).wrapping_add(addend[i]))
}

dot!(
    Plain(Portable as Four),
    mul_add_four,
    |lanes: Four| lanes.map(|lane| lane as f32),
    |sums, a, b| {
        let (low, high) = (|lane: i32| lane << 16 >> 16, |lane: i32| lane >> 16);
        mul_add_four(
            a.map(low),
            b.map(low),
            mul_add_four(a.map(high), b.map(high), sums),
        )
    }
);

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;

    use super::{Dot, DotKernel};
    use crate::vector::{Avx2, Avx512};

    #[inline(always)]
    unsafe fn mul_add_256(a: __m256i, b: __m256i, addend: __m256i) -> __m256i {
        // SAFETY: the caller has AVX2.
        unsafe { _mm256_add_epi32(_mm256_mullo_epi32(a, b), addend) }
    }

    #[inline(always)]
    unsafe fn mul_add_512(a: __m512i, b: __m512i, addend: __m512i) -> __m512i {
        // SAFETY: the caller has AVX-512.
        unsafe { _mm512_add_epi32(_mm512_mullo_epi32(a, b), addend) }
    }

    dot!(Halves256(Avx2 as __m256i) if "avx2,fma", mul_add_256, _mm256_cvtepi32_ps,
        |sums, a, b| _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)));
    dot!(Vnni256(Avx2 as __m256i) if "avx2,fma,avxvnni", mul_add_256, _mm256_cvtepi32_ps,
        |sums, a, b| _mm256_dpbusd_avx_epi32(sums, a, b));
    dot!(Halves512(Avx512 as __m512i) if "avx512f,avx512bw,avx512dq,avx512vl", mul_add_512, _mm512_cvtepi32_ps,
        |sums, a, b| _mm512_add_epi32(sums, _mm512_madd_epi16(a, b)));
    dot!(Vnni512(Avx512 as __m512i) if "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", mul_add_512, _mm512_cvtepi32_ps,
        |sums, a, b| _mm512_dpbusd_epi32(sums, a, b));
}

#[cfg(target_arch = "aarch64")]
pub mod arm {
    use std::arch::aarch64::*;

    use super::{Dot, DotKernel};
    use crate::vector::Neon;

    #[inline(always)]
    unsafe fn mul_add(a: int32x4_t, b: int32x4_t, addend: int32x4_t) -> int32x4_t {
        // SAFETY: NEON is always there.
        unsafe { vmlaq_s32(addend, a, b) }
    }

    /// Stable Rust has no intrinsic for it.
    #[inline]
    #[target_feature(enable = "dotprod")]
    fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
        // SAFETY: the instruction touches only these registers.
        unsafe {
            std::arch::asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack, preserves_flags));
        }
        sums
    }

    dot!(
        Halves(Neon as int32x4_t),
        mul_add,
        vcvtq_f32_s32,
        |sums, a, b| {
            let (a, b) = (vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b));
            vaddq_s32(
                sums,
                vpaddq_s32(
                    vmull_s16(vget_low_s16(a), vget_low_s16(b)),
                    vmull_high_s16(a, b),
                ),
            )
        }
    );
    dot!(Sdot(Neon as int32x4_t) if "dotprod", mul_add, vcvtq_f32_s32, |sums, a, b| sdot(sums, a, b));
}
