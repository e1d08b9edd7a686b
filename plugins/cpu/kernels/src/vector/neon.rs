//! Four floats in a NEON register.

use std::arch::aarch64::*;

use super::{Kernel, Vector, intrinsics};

#[derive(Clone, Copy)]
pub struct Neon(pub float32x4_t);

impl Vector for Neon {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = crate::Isa::Neon.tile_vectors();

    #[inline(never)]
    unsafe fn enter<K: Kernel>(kernel: K) -> K::Output {
        // SAFETY: the caller's promise.
        unsafe { kernel.run::<Self>() }
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(vdupq_n_f32(value)) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(vld1q_f32(from)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { vst1q_f32(to, self.0) }
    }

    intrinsics! {
        fn add(self, other) -> Self { Self(vaddq_f32(self.0, other.0)) }
        fn sub(self, other) -> Self { Self(vsubq_f32(self.0, other.0)) }
        fn mul(self, other) -> Self { Self(vmulq_f32(self.0, other.0)) }
        fn div(self, other) -> Self { Self(vdivq_f32(self.0, other.0)) }
        fn mul_add(self, factor, addend) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn at_least(self, floor) -> Self { Self(vmaxq_f32(floor.0, self.0)) }
        fn at_most(self, ceiling) -> Self { Self(vminq_f32(ceiling.0, self.0)) }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn abs(self) -> Self { Self(vabsq_f32(self.0)) }
        fn round(self) -> Self { Self(vrndnq_f32(self.0)) }
        fn power_of_two(self) -> Self {
            let exponent = vaddq_s32(vcvtnq_s32_f32(self.0), vdupq_n_s32(127));
            Self(vreinterpretq_f32_s32(vshlq_n_s32::<23>(exponent)))
        }
        fn if_less(self, other, yes, no) -> Self {
            Self(vbslq_f32(vcltq_f32(self.0, other.0), yes.0, no.0))
        }
        fn sum(self) -> f32 { vaddvq_f32(self.0) }
        fn maximum(self) -> f32 { vmaxvq_f32(self.0) }
    }
}
