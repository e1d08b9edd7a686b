//! Four floats in plain Rust, for CPUs that have none of the other instruction sets.

use std::array::from_fn;

use super::{Kernel, Vector};

#[derive(Clone, Copy)]
pub struct Portable(pub [f32; 4]);

/// Methods that are an expression in each lane `i`.
macro_rules! lanewise {
    ($(fn $name:ident($self:ident $(, $argument:ident)*) |$i:ident| $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name($self $(, $argument: Self)*) -> Self {
            Self(from_fn(|$i| $lane))
        }
    )*};
}

impl Vector for Portable {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = crate::Isa::Portable.tile_vectors();

    #[inline(never)]
    unsafe fn enter<K: Kernel>(kernel: K) -> K::Output {
        // SAFETY: the caller's promise.
        unsafe { kernel.run::<Self>() }
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { from.cast::<[f32; 4]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[f32; 4]>().write_unaligned(self.0) }
    }

    lanewise! {
        fn add(self, other) |i| self.0[i] + other.0[i];
        fn sub(self, other) |i| self.0[i] - other.0[i];
        fn mul(self, other) |i| self.0[i] * other.0[i];
        fn div(self, other) |i| self.0[i] / other.0[i];
        fn mul_add(self, factor, addend) |i| self.0[i] * factor.0[i] + addend.0[i];
        fn at_least(self, floor) |i| if floor.0[i] > self.0[i] { floor.0[i] } else { self.0[i] };
        fn at_most(self, top) |i| if top.0[i] < self.0[i] { top.0[i] } else { self.0[i] };
        fn sqrt(self) |i| self.0[i].sqrt();
        fn abs(self) |i| self.0[i].abs();
        fn round(self) |i| self.0[i].round_ties_even();
        fn power_of_two(self) |i| f32::from_bits(((self.0[i] as i32 + 127) as u32) << 23);
        fn if_less(self, other, yes, no) |i| if self.0[i] < other.0[i] { yes.0[i] } else { no.0[i] };
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }

    #[inline(always)]
    fn maximum(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }
}
