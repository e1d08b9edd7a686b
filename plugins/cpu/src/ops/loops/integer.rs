//! The loops of a product of 8-bit integers, and of finding the range to quantise its input by.

use coreloom_abi::{DType, Element, Result};
use coreloom_graph::Constant;
use coreloom_kernels::{Columns, IntegerGemm, Quantization};

use super::cut::{Cut, Sizes};
use super::{is_rows, mismatch};
use crate::ops::Site;
use crate::ops::fused::Epilogue;
use crate::plan::{Buffers, Cost, Planner, View, Weight};

/// The ranges of this many parts of a tensor are found apart, at most.
const RANGE_PARTS: usize = 64;

/// Constant matrices of one depth, packed side by side.
pub struct IntegerMatrix {
    words: Weight,
    /// The two rows of [`Columns`].
    columns: Weight,
    has_offsets: bool,
    depth: usize,
}

impl IntegerMatrix {
    pub fn pack(site: &mut Site<'_>, parts: &[&Constant], zero_points: &[i64]) -> Result<Self> {
        let (kernels, depth, width) = (site.target.kernels, parts[0].shape[0], zero_points.len());
        let integers = kernels.integers();
        let mut columns: Vec<_> = zero_points
            .iter()
            .chain(zero_points)
            .map(|&zero| zero as i32)
            .collect();
        let (mut sums, mut offsets) = columns.split_at_mut(width);
        let len = |columns| kernels.packed_len(integers.words(depth), columns);
        let words = site.weights.pack(&[len(width)], |mut packed: &mut [u32]| {
            for part in parts {
                let width = part.shape[1];
                if let (Some(sums), Some(offsets), Some(to)) = (
                    sums.split_off_mut(..width),
                    offsets.split_off_mut(..width),
                    packed.split_off_mut(..len(width)),
                ) {
                    integers.pack(
                        &part.bytes,
                        part.dtype() == Some(DType::I8),
                        Columns { sums, offsets },
                        to,
                    );
                }
            }
        })?;
        let has_offsets = columns[width..].iter().any(|&offset| offset != 0);
        let columns = site
            .weights
            .pack(&[2, width], |to| to.copy_from_slice(&columns))?;
        Ok(Self {
            words,
            columns,
            has_offsets,
            depth,
        })
    }

    pub fn output_shape(&self, left: &View) -> Result<Vec<usize>> {
        let columns = self.columns.shape[1];
        match left.shape.split_last() {
            Some((&depth, outer)) if depth == self.depth => Ok([outer, &[columns]].concat()),
            _ => Err(mismatch(left, self.depth, columns)),
        }
    }

    /// Emits a loop that writes the words of each row of `left`, whose depth is not 0.
    pub fn words<T: Element>(
        &self,
        planner: &mut Planner,
        left: &View,
        write: impl Fn(&Buffers, &mut dyn Iterator<Item = (&[T], &mut [u32])>) + Send + Sync + 'static,
    ) -> Result<View> {
        let (depth, len) = (
            self.depth,
            planner.target.kernels.integers().words(self.depth) + 1,
        );
        // Whole cache lines, and an odd number of them so that rows fall into different sets.
        let stride = len.next_multiple_of(16) | 16;
        let (left, words) = (
            left.clone(),
            planner.tensor(DType::U32, &[left.len() / depth, stride])?,
        );
        let cost = Cost::new(32 * left.len() as u64, left.bytes() + words.bytes());
        planner.detail(format_args!("quantize"));
        planner.fill(
            &words,
            stride,
            cost,
            move |buffers, rows, words: &mut [u32]| {
                let from = buffers.read::<T>(&left)[rows.start * depth..].chunks_exact(depth);
                write(
                    buffers,
                    &mut from.zip(words.chunks_exact_mut(stride).map(|row| &mut row[..len])),
                );
                Ok(())
            },
        );
        Ok(words)
    }

    /// `left` is from [`IntegerMatrix::words`]. `output` is dense, like the residual. Without `scales` it is of integers.
    pub fn multiply(
        &self,
        planner: &mut Planner,
        (left, input): (
            View,
            impl Fn(&Buffers) -> Quantization + Send + Sync + 'static,
        ),
        (scales, epilogue): (Option<View>, Epilogue),
        output: View,
    ) {
        let (integers, has_offsets) = (planner.target.kernels.integers(), self.has_offsets);
        let (right, extras) = (planner.weight(&self.words), planner.weight(&self.columns));
        let (rows, words, columns) = (left.shape[0], integers.words(self.depth), extras.shape[1]);
        let is_output =
            |view: &View| view.is_dense() && view.bytes() == 4 * (rows * columns) as u64;
        assert!(left.dtype == DType::U32 && left.is_dense() && left.shape[1] > words);
        assert!(
            scales
                .iter()
                .chain(&epilogue.bias)
                .all(|row| is_rows(row, &[], &[columns]))
        );
        assert!(epilogue.residual.iter().chain([&output]).all(is_output));
        let cut = Cut::new(
            Sizes {
                batches: 1,
                rows,
                depth: words,
                columns,
            },
            words,
            planner.target,
        );
        let flops = rows as u64
            * (integers.word_flops() * right.len() as u64
                + (12 + epilogue.activation.flops()) * columns as u64);
        planner.detail(format_args!("{rows}x{}x{columns}", self.depth));
        planner.emit(
            cut.units(),
            Cost::new(flops, left.bytes() + right.bytes() + output.bytes()),
            0,
            move |buffers, units, _| {
                let input = input(buffers);
                for piece in cut.pieces(units) {
                    let (row, column) = (piece.rows.start, piece.columns.start);
                    let at = |view: Option<&View>, offset| {
                        view.map_or(std::ptr::null(), |view| {
                            buffers.start::<f32>(view).wrapping_add(offset + column)
                        })
                    };
                    let gemm = IntegerGemm {
                        rows: piece.rows.len(),
                        words,
                        columns: piece.columns.len(),
                        left: (buffers.row::<u32>(&left, row).0, left.shape[1]),
                        input,
                        right: buffers.start::<u32>(&right).wrapping_add(column * words),
                        column_sums: at(Some(&extras), 0).cast(),
                        column_offsets: at(has_offsets.then_some(&extras), columns).cast(),
                        scales: at(scales.as_ref(), 0),
                        bias: at(epilogue.bias.as_ref(), 0),
                        residual: (
                            at(epilogue.residual.as_ref(), row * columns),
                            columns as isize,
                        ),
                        activation: epilogue.activation,
                        output: (
                            at(Some(&output), row * columns).cast_mut(),
                            columns as isize,
                        ),
                    };
                    // SAFETY: the piece lies within every operand, and no other unit has it.
                    unsafe { integers.gemm(&gemm) };
                }
                Ok(())
            },
        );
    }
}

/// Emits a loop that finds the range of a dense tensor, and gives what later loops quantise by.
pub fn quantization(
    planner: &mut Planner,
    input: &View,
) -> Result<impl Fn(&Buffers) -> Quantization + Clone + use<>> {
    let (kernels, input) = (planner.target.kernels, input.clone());
    let part = input.len().div_ceil(RANGE_PARTS).max(4096);
    let ranges = planner.tensor(DType::F32, &[input.len().div_ceil(part), 2])?;
    let (written, cost) = (
        ranges.clone(),
        Cost::new(4 * input.len() as u64, input.bytes()),
    );
    planner.detail(format_args!("range"));
    planner.emit(ranges.shape[0], cost, 0, move |buffers, units, _| {
        for (unit, floats) in units
            .clone()
            .zip(buffers.read(&input).chunks(part).skip(units.start))
        {
            // SAFETY: each unit has a pair of its own.
            unsafe {
                buffers
                    .start::<[f32; 2]>(&written)
                    .add(unit)
                    .write(kernels.range(floats))
            };
        }
        Ok(())
    });
    Ok(move |buffers: &Buffers| Quantization::for_range(kernels.range(buffers.read(&ranges))))
}
