//! Turning floats, bytes and weights into words.
//!
//! These are plain loops, which the compiler vectorises for each instruction set.

use super::{Columns, Integers, Word};
use crate::Kernels;
use crate::vector::{Kernel, Vector, for_vectors};

/// An unsigned byte `q` stands for `(q - zero) * step`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantization {
    pub step: f32,
    pub zero: i32,
}

impl Quantization {
    /// ONNX's `DynamicQuantizeLinear`, for a range that holds 0.
    pub fn for_range([least, greatest]: [f32; 2]) -> Self {
        let step = if greatest == least {
            1.0
        } else {
            (greatest - least) / 255.0
        };
        let zero = (-least / step).clamp(0.0, 255.0).round_ties_even() as i32;
        Self { step, zero }
    }

    /// NaN gives 0.
    #[inline(always)]
    pub fn apply(self, x: f32) -> u8 {
        // Adding this leaves the nearest integer in the lowest bits.
        const ROUNDER: f32 = 12_582_912.0;
        let (zero, steps) = (self.zero as f32, x / self.step);
        let steps = if steps > -zero { steps } else { -zero };
        let steps = if steps < 255.0 - zero {
            steps
        } else {
            255.0 - zero
        };
        ((steps + ROUNDER).to_bits() as i32).wrapping_add(self.zero) as u8
    }
}

impl Kernels {
    /// The least and greatest of these floats and 0.
    pub fn range(self, floats: &[f32]) -> [f32; 2] {
        // SAFETY: the kernel keeps within the slice.
        unsafe { self.run(Extremes(floats)) }
    }
}

struct Extremes<'a>(&'a [f32]);

impl Kernel for Extremes<'_> {
    type Output = [f32; 2];

    #[inline(always)]
    unsafe fn run<V: Vector>(self) -> [f32; 2] {
        // SAFETY: the caller's promise.
        unsafe {
            // Four of each, since a comparison takes four cycles.
            let (mut lows, mut highs) = ([V::splat(0.0); 4], [V::splat(0.0); 4]);
            let mut groups = self.0.chunks_exact(4 * V::LANES);
            for group in &mut groups {
                for i in 0..4 {
                    let x = V::load(group.as_ptr().add(i * V::LANES));
                    (lows[i], highs[i]) = (lows[i].at_most(x), highs[i].at_least(x));
                }
            }
            let mut low = lows[0].at_most(lows[1]).at_most(lows[2].at_most(lows[3]));
            let mut high = highs[0]
                .at_least(highs[1])
                .at_least(highs[2].at_least(highs[3]));
            let rest = groups.remainder();
            for_vectors!(V, rest.len(), |at, count| {
                let x = V::load_some(rest.as_ptr().add(at), count);
                (low, high) = (low.at_most(x), high.at_least(x));
            });
            [-low.of(0.0).sub(low).maximum(), high.maximum()]
        }
    }
}

impl Integers {
    /// Writes a row of a left operand: its [words](Integers::words), and then their sum.
    pub fn quantize(self, floats: &[f32], quantization: Quantization, row: &mut [u32]) {
        self.write_row(floats, move |x| quantization.apply(x), row);
    }

    /// [`Integers::quantize`] for bytes. Signed ones gain 128, and so must their zero point.
    pub fn widen(self, bytes: &[u8], signed: bool, row: &mut [u32]) {
        let flip = if signed { 128 } else { 0 };
        self.write_row(bytes, move |byte| byte ^ flip, row);
    }

    fn write_row<T: Copy>(self, from: &[T], byte: impl Fn(T) -> u8, row: &mut [u32]) {
        assert_eq!(row.len(), self.words(from.len()) + 1);
        // SAFETY: the kernel keeps within the slices.
        unsafe {
            self.kernels.run(Row {
                integers: self,
                from,
                byte,
                row,
            })
        }
    }
}

struct Row<'a, T, F> {
    integers: Integers,
    from: &'a [T],
    byte: F,
    row: &'a mut [u32],
}

impl<T: Copy, F: Fn(T) -> u8> Kernel for Row<'_, T, F> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let (last, words) = self.row.split_last_mut().expect("a row has its sum");
        let (shift, mut sum) = (self.integers.input_shift(), 0i32);
        words.last_mut().into_iter().for_each(|word| *word = 0);
        // SAFETY: any bits are valid in both types.
        unsafe {
            if self.integers.word() == Word::Halves {
                for (to, &from) in words.align_to_mut::<u16>().1.iter_mut().zip(self.from) {
                    *to = (self.byte)(from).into();
                    sum = sum.wrapping_add(i32::from(*to));
                }
            } else {
                for (to, &from) in words.align_to_mut::<u8>().1.iter_mut().zip(self.from) {
                    let byte = (self.byte)(from);
                    (*to, sum) = (byte ^ shift as u8, sum.wrapping_add(i32::from(byte)));
                }
            }
        }
        *last = sum.wrapping_sub(shift.wrapping_mul(self.from.len() as i32)) as u32;
    }
}

/// Packs weights, `N` to a word, into panels like those of floats.
pub struct Pack<'a, const N: usize> {
    pub matrix: &'a [u8],
    pub signed: bool,
    pub columns: Columns<'a>,
    pub packed: &'a mut [u32],
}

impl<const N: usize> Kernel for Pack<'_, N> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let (Columns { sums, offsets }, panel_width) = (self.columns, V::TILE_VECTORS * V::LANES);
        let (columns, shift) = (sums.len(), if self.signed { 0 } else { 128 });
        let depth = self.matrix.len() / columns.max(1);
        for (sum, offset) in sums.iter_mut().zip(offsets) {
            *offset = shift - *offset;
            *sum = offset.wrapping_mul(depth as i32);
        }
        for (row, bytes) in self.matrix.chunks_exact(columns.max(1)).enumerate() {
            let (place, mask) = (row % N * (32 / N), u32::MAX >> (32 - 32 / N));
            for (panel, (bytes, sums)) in bytes
                .chunks(panel_width)
                .zip(sums.chunks_mut(panel_width))
                .enumerate()
            {
                let start = panel * panel_width * depth.div_ceil(N)
                    + row / N * bytes.len().next_multiple_of(V::LANES);
                for ((word, &byte), sum) in self.packed[start..].iter_mut().zip(bytes).zip(sums) {
                    let weight = i32::from((byte ^ shift as u8) as i8);
                    *word |= (weight as u32 & mask) << place;
                    *sum = sum.wrapping_add(weight);
                }
            }
        }
    }
}
