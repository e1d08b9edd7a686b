//! The four types that operators compute in, and conversion between them and every element type.
//!
//! Each element type fits one of them exactly. So an operator is compiled four times at most, and
//! a cast is a load and a store, not one of 169 loops.

use std::ops::{Add, Div, Mul, Rem, Sub};

use coreloom_abi::{DType, Element, bf16, f16};
use half::slice::HalfFloatSliceExt;

use crate::plan::{Buffers, View};

/// Arithmetic on integers wraps.
pub trait Lane: Element + PartialOrd {
    const LEAST: Self;
    const GREATEST: Self;
    fn from_f32(x: f32) -> Self;
    fn from_f64(x: f64) -> Self;
    fn from_i64(x: i64) -> Self;
    fn from_u64(x: u64) -> Self;
    fn cast<L: Lane>(self) -> L;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// The quotient and the remainder, towards zero. An integer `other` is not 0.
    fn over(self, other: Self) -> Self;
    fn remainder(self, other: Self) -> Self;

    fn zero() -> Self {
        Self::default()
    }

    fn from_bool(x: bool) -> Self {
        if x { Self::from_i64(1) } else { Self::zero() }
    }

    fn is_true(self) -> bool {
        self != Self::zero()
    }

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    fn magnitude(self) -> Self {
        if self <= Self::zero() {
            Self::zero().minus(self)
        } else {
            self
        }
    }

    /// NaN if either is, as is `greater`.
    fn lesser(self, other: Self) -> Self {
        if other < self || other.is_nan() {
            other
        } else {
            self
        }
    }

    fn greater(self, other: Self) -> Self {
        if other > self || other.is_nan() {
            other
        } else {
            self
        }
    }
}

macro_rules! lane {
    (float $lane:ty, $from:ident) => {
        lane!($lane, $from, NEG_INFINITY, INFINITY,
            plus = add, minus = sub, times = mul, over = div, remainder = rem);
    };
    (integer $lane:ty, $from:ident) => {
        lane!($lane, $from, MIN, MAX, plus = wrapping_add, minus = wrapping_sub,
            times = wrapping_mul, over = wrapping_div, remainder = wrapping_rem);
    };
    ($lane:ty, $from:ident, $least:ident, $greatest:ident, $($name:ident = $method:ident),*) => {
        impl Lane for $lane {
            const LEAST: Self = Self::$least;
            const GREATEST: Self = Self::$greatest;
            fn from_f32(x: f32) -> Self { x as Self }
            fn from_f64(x: f64) -> Self { x as Self }
            fn from_i64(x: i64) -> Self { x as Self }
            fn from_u64(x: u64) -> Self { x as Self }
            fn cast<L: Lane>(self) -> L { L::$from(self) }
            $(fn $name(self, other: Self) -> Self { self.$method(other) })*
        }
    };
}

lane!(float f32, from_f32);
lane!(float f64, from_f64);
lane!(integer i64, from_i64);
lane!(integer u64, from_u64);

/// The lane type that holds every value of `dtype`.
pub fn lane_of(dtype: DType) -> DType {
    match dtype {
        DType::F32 | DType::F16 | DType::BF16 => DType::F32,
        DType::F64 | DType::U64 => dtype,
        _ => DType::I64,
    }
}

/// The least and the greatest value of a type that is narrower than its `i64` lanes.
pub fn limits(dtype: DType) -> Option<(i64, i64)> {
    let values = || 1i64 << (8 * dtype.size());
    match dtype {
        DType::Bool => Some((0, 1)),
        DType::U8 | DType::U16 | DType::U32 => Some((0, values() - 1)),
        DType::I8 | DType::I16 | DType::I32 => Some((-values() / 2, values() / 2 - 1)),
        _ => None,
    }
}

/// Evaluates an expression with a name standing for the lane type of a `DType`.
macro_rules! with_lane {
    ($dtype:expr, $lane:ident => $body:expr) => {
        match $crate::ops::lanes::lane_of($dtype) {
            DType::F32 => {
                type $lane = f32;
                $body
            }
            DType::F64 => {
                type $lane = f64;
                $body
            }
            DType::U64 => {
                type $lane = u64;
                $body
            }
            _ => {
                type $lane = i64;
                $body
            }
        }
    };
}
pub(crate) use with_lane;

/// Fills `to` with elements of the buffer under `view`, from `offset` and `step` apart.
pub fn load<L: Lane>(buffers: &Buffers, view: &View, offset: usize, step: isize, to: &mut [L]) {
    macro_rules! convert {
        ($source:ty, $convert:expr) => {
            load_run(buffers.whole::<$source>(view), offset, step, to, $convert)
        };
    }
    match view.dtype {
        DType::F32 => convert!(f32, L::from_f32),
        DType::F64 => convert!(f64, L::from_f64),
        DType::I64 => convert!(i64, L::from_i64),
        DType::U64 => convert!(u64, L::from_u64),
        DType::F16 if step == 1 => load_halves(&buffers.whole(view)[offset..], to),
        DType::F16 => convert!(f16, |x| L::from_f32(x.into())),
        DType::BF16 => convert!(bf16, |x| L::from_f32(x.into())),
        DType::I32 => convert!(i32, |x| L::from_i64(x.into())),
        DType::U32 => convert!(u32, |x| L::from_i64(x.into())),
        DType::I16 => convert!(i16, |x| L::from_i64(x.into())),
        DType::U16 => convert!(u16, |x| L::from_i64(x.into())),
        DType::I8 => convert!(i8, |x| L::from_i64(x.into())),
        DType::U8 => convert!(u8, |x| L::from_i64(x.into())),
        _ => convert!(u8, |x| L::from_i64(x.min(1).into())),
    }
}

/// The first element of a view that has one.
pub fn first<L: Lane>(buffers: &Buffers, view: &View) -> L {
    let mut value = [L::zero()];
    load(buffers, view, view.offset as usize, 0, &mut value);
    value[0]
}

fn load_run<S: Copy, L: Lane>(
    from: &[S],
    offset: usize,
    step: isize,
    to: &mut [L],
    convert: impl Fn(S) -> L,
) {
    if step == 1 {
        for (to, &from) in to.iter_mut().zip(&from[offset..]) {
            *to = convert(from);
        }
    } else if step == 0 {
        to.fill(convert(from[offset]));
    } else {
        for (index, to) in to.iter_mut().enumerate() {
            *to = convert(from[offset.wrapping_add_signed(index as isize * step)]);
        }
    }
}

/// `half` converts slices with the CPU's instructions, and single values much more slowly.
const HALVES: usize = 128;

fn load_halves<L: Lane>(from: &[f16], to: &mut [L]) {
    let mut floats = [0.0; HALVES];
    for (to, from) in to.chunks_mut(HALVES).zip(from.chunks(HALVES)) {
        from[..to.len()].convert_to_f32_slice(&mut floats[..to.len()]);
        load_run(&floats, 0, 1, to, L::from_f32);
    }
}

/// Writes lanes as the bytes of elements of `dtype`. Integers that do not fit wrap.
pub fn store<L: Lane>(from: &[L], dtype: DType, to: &mut [u8]) {
    match dtype {
        DType::F32 => store_run(from, to, |x| x.cast::<f32>().to_ne_bytes()),
        DType::F64 => store_run(from, to, |x| x.cast::<f64>().to_ne_bytes()),
        DType::I64 => store_run(from, to, |x| x.cast::<i64>().to_ne_bytes()),
        DType::U64 => store_run(from, to, |x| x.cast::<u64>().to_ne_bytes()),
        DType::F16 => store_halves(from, to),
        DType::BF16 => store_run(from, to, |x| bf16::from_f32(x.cast()).to_ne_bytes()),
        DType::I32 | DType::U32 => store_run(from, to, |x| (x.cast::<i64>() as u32).to_ne_bytes()),
        DType::I16 | DType::U16 => store_run(from, to, |x| (x.cast::<i64>() as u16).to_ne_bytes()),
        DType::I8 | DType::U8 => store_run(from, to, |x| [x.cast::<i64>() as u8]),
        _ => store_run(from, to, |x| [x.is_true().into()]),
    }
}

fn store_run<L: Copy, const N: usize>(from: &[L], to: &mut [u8], convert: impl Fn(L) -> [u8; N]) {
    for (to, &from) in to.as_chunks_mut().0.iter_mut().zip(from) {
        *to = convert(from);
    }
}

fn store_halves<L: Lane>(from: &[L], to: &mut [u8]) {
    let (mut floats, mut halves) = ([0.0; HALVES], [f16::ZERO; HALVES]);
    for (from, to) in from.chunks(HALVES).zip(to.chunks_mut(2 * HALVES)) {
        load_run(from, 0, 1, &mut floats, L::cast);
        halves.convert_from_f32_slice(&floats);
        store_run(&halves, to, f16::to_ne_bytes);
    }
}
