//! Sixteen floats in an AVX-512 register.

use std::arch::x86_64::*;

use super::{Kernel, Vector, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx512(pub __m512);

impl Vector for Avx512 {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = crate::Isa::Avx512.tile_vectors();

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn enter<K: Kernel>(kernel: K) -> K::Output {
        // SAFETY: the caller's promise.
        unsafe { kernel.run::<Self>() }
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm512_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm512_loadu_ps(from)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { _mm512_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm512_maskz_loadu_ps(first(count), from)) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { _mm512_mask_storeu_ps(to, first(count), self.0) }
    }

    intrinsics! {
        fn add(self, other) -> Self { Self(_mm512_add_ps(self.0, other.0)) }
        fn sub(self, other) -> Self { Self(_mm512_sub_ps(self.0, other.0)) }
        fn mul(self, other) -> Self { Self(_mm512_mul_ps(self.0, other.0)) }
        fn div(self, other) -> Self { Self(_mm512_div_ps(self.0, other.0)) }
        fn mul_add(self, factor, addend) -> Self {
            Self(_mm512_fmadd_ps(self.0, factor.0, addend.0))
        }
        fn at_least(self, floor) -> Self { Self(_mm512_max_ps(floor.0, self.0)) }
        fn at_most(self, ceiling) -> Self { Self(_mm512_min_ps(ceiling.0, self.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn abs(self) -> Self { Self(_mm512_andnot_ps(_mm512_set1_ps(-0.0), self.0)) }
        fn power_of_two(self) -> Self {
            let exponent = _mm512_add_epi32(_mm512_cvtps_epi32(self.0), _mm512_set1_epi32(127));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(exponent)))
        }
        fn times_power_of_two(self, exponent) -> Self { Self(_mm512_scalef_ps(self.0, exponent.0)) }
        fn round(self) -> Self { Self(_mm512_roundscale_ps::<_MM_FROUND_NO_EXC>(self.0)) }
        fn if_less(self, other, yes, no) -> Self {
            let less = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0);
            Self(_mm512_mask_blend_ps(less, no.0, yes.0))
        }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn maximum(self) -> f32 { _mm512_reduce_max_ps(self.0) }
    }
}

#[inline(always)]
fn first(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as u16
}
