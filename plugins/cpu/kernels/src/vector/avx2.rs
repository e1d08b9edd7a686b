//! Eight floats in an AVX2 register.

use std::arch::x86_64::*;

use super::{Kernel, Vector, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx2(pub __m256);

impl Vector for Avx2 {
    const LANES: usize = 8;
    const TILE_VECTORS: usize = crate::Isa::Avx2.tile_vectors();

    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn enter<K: Kernel>(kernel: K) -> K::Output {
        // SAFETY: the caller's promise.
        unsafe { kernel.run::<Self>() }
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm256_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm256_loadu_ps(from)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm256_maskload_ps(from, first(count))) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_maskstore_ps(to, first(count), self.0) }
    }

    intrinsics! {
        fn add(self, other) -> Self { Self(_mm256_add_ps(self.0, other.0)) }
        fn sub(self, other) -> Self { Self(_mm256_sub_ps(self.0, other.0)) }
        fn mul(self, other) -> Self { Self(_mm256_mul_ps(self.0, other.0)) }
        fn div(self, other) -> Self { Self(_mm256_div_ps(self.0, other.0)) }
        fn mul_add(self, factor, addend) -> Self {
            Self(_mm256_fmadd_ps(self.0, factor.0, addend.0))
        }
        fn at_least(self, floor) -> Self { Self(_mm256_max_ps(floor.0, self.0)) }
        fn at_most(self, ceiling) -> Self { Self(_mm256_min_ps(ceiling.0, self.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn abs(self) -> Self { Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0)) }
        fn power_of_two(self) -> Self {
            let exponent = _mm256_add_epi32(_mm256_cvtps_epi32(self.0), _mm256_set1_epi32(127));
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(exponent)))
        }
        fn round(self) -> Self { Self(_mm256_round_ps::<_MM_FROUND_NO_EXC>(self.0)) }
        fn if_less(self, other, yes, no) -> Self {
            Self(_mm256_blendv_ps(no.0, yes.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0)))
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn maximum(self) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

#[inline(always)]
unsafe fn first(count: usize) -> __m256i {
    // SAFETY: the caller has AVX2.
    unsafe {
        _mm256_cmpgt_epi32(
            _mm256_set1_epi32(count as i32),
            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
        )
    }
}
