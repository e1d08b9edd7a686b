//! Matrix products of 8-bit integers, exact on every instruction set.
//!
//! Both operands are stored as 32-bit [words](Word) of neighbouring depths, so the loops are those
//! of the float product with a dot product in place of the multiply-add. The zero points come in at
//! the end, from the sums of the rows and of the columns.

mod dot;
mod quantize;
#[cfg(test)]
mod tests;
mod tile;

use dot::{DotKernel, Word};
pub use quantize::Quantization;

use crate::{Isa, Kernels, Unary};

/// The integer kernels for one instruction set. Having one proves that this CPU can run them.
#[derive(Clone, Copy, Debug)]
pub struct Integers {
    kernels: Kernels,
    /// Whether they use an instruction for dot products of bytes.
    has_dot: bool,
}

/// What a column of weights needs besides its words: one slice for each.
pub struct Columns<'a> {
    /// The sum of its weights, less their zero point.
    pub sums: &'a mut [i32],
    /// Minus its zero point as stored. On entry, the zero point as the model has it.
    pub offsets: &'a mut [i32],
}

/// `(left - zero) * (right - zeros)` for some rows and columns, as `i32` or else as
/// `activation(that * step * scales + bias + residual)`. Pairs are a first element and the distance
/// between rows.
#[derive(Clone, Copy)]
pub struct IntegerGemm {
    pub rows: usize,
    pub words: usize,
    pub columns: usize,
    /// Each row is `words` words and then their sum, as [`Integers::quantize`] writes it.
    pub left: (*const u32, usize),
    pub input: Quantization,
    pub right: *const u32,
    /// As in [`Columns`]. The offsets are null if all are 0.
    pub column_sums: *const i32,
    pub column_offsets: *const i32,
    /// Null for integer output. The bias and the residual may be null too.
    pub scales: *const f32,
    pub bias: *const f32,
    pub residual: (*const f32, isize),
    pub activation: Unary,
    pub output: (*mut f32, isize),
}

impl Kernels {
    pub fn integers(self) -> Integers {
        let has_dot = match self.isa() {
            // A topology does not say, and most machines have them.
            isa if !self.can_run => isa != Isa::Portable,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => std::arch::is_aarch64_feature_detected!("dotprod"),
            _ => false,
        };
        Integers {
            kernels: self,
            has_dot,
        }
    }
}

impl Integers {
    fn word(self) -> Word {
        match (self.has_dot, self.kernels.isa()) {
            (false, _) => Word::Halves,
            (true, Isa::Neon) => Word::SignedBytes,
            (true, _) => Word::UnsignedBytes,
        }
    }

    /// What is taken from an unsigned input to store it.
    fn input_shift(self) -> i32 {
        if self.word() == Word::SignedBytes {
            128
        } else {
            0
        }
    }

    /// The words that hold this much depth. [`Kernels::packed_len`] of them hold a matrix.
    pub fn words(self, depth: usize) -> usize {
        depth.div_ceil(self.word().len())
    }

    /// What one word of a product costs, in the operations of a float product that take as long.
    pub fn word_flops(self) -> u64 {
        if self.has_dot { 2 } else { 4 }
    }

    /// Packs a row-major matrix of bytes into zeroed words.
    pub fn pack(self, matrix: &[u8], signed: bool, columns: Columns<'_>, packed: &mut [u32]) {
        // SAFETY: the kernel has only slices.
        unsafe {
            match self.word().len() {
                4 => self.kernels.run(quantize::Pack::<4> {
                    matrix,
                    signed,
                    columns,
                    packed,
                }),
                _ => self.kernels.run(quantize::Pack::<2> {
                    matrix,
                    signed,
                    columns,
                    packed,
                }),
            }
        }
    }

    /// # Safety
    /// The pointers are valid for the sizes, nothing else uses the output, and these kernels made
    /// the words on both sides.
    pub unsafe fn gemm(self, gemm: &IntegerGemm) {
        let mut gemm = *gemm;
        gemm.input.zero -= self.input_shift();
        assert!(self.kernels.can_run);
        // SAFETY: the caller's promise, and the instructions are present.
        unsafe {
            match (self.kernels.isa(), self.has_dot) {
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx512, true) => gemm.run::<dot::x86::Vnni512>(),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx512, false) => gemm.run::<dot::x86::Halves512>(),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx2, true) => gemm.run::<dot::x86::Vnni256>(),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx2, false) => gemm.run::<dot::x86::Halves256>(),
                #[cfg(target_arch = "aarch64")]
                (Isa::Neon, true) => gemm.run::<dot::arm::Sdot>(),
                #[cfg(target_arch = "aarch64")]
                (Isa::Neon, false) => gemm.run::<dot::arm::Halves>(),
                _ => gemm.run::<dot::Plain>(),
            }
        }
    }
}
