//! Products of 8-bit integers: `DynamicQuantizeLinear`, `MatMulInteger`, and the two fused with
//! their rescaling.

use coreloom_abi::{DType, Error, Result};
use coreloom_graph::Constant;
use coreloom_kernels::{Columns, IntegerGemm, Quantization};

use super::Site;
use super::fused::{self, BIAS, Epilogue, RESIDUAL, SCALE, WEIGHTS, ZERO_POINT};
use super::matmul::{Cut, Parts, Sizes, mismatch, split_columns};
use crate::plan::{Buffers, Cost, Operator, Planner, View, Weight};

/// The ranges of this many parts of a tensor are found apart, at most.
const RANGE_PARTS: usize = 64;

/// Constant matrices of one depth, packed side by side.
struct Matrix {
    words: Weight,
    /// The two rows of [`Columns`].
    columns: Weight,
    has_offsets: bool,
    depth: usize,
}

impl Matrix {
    fn pack(site: &mut Site<'_>, parts: &[&Constant], zero_points: &[i64]) -> Result<Self> {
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

    fn output_shape(&self, left: &View) -> Result<Vec<usize>> {
        let columns = self.columns.shape[1];
        match left.shape.split_last() {
            Some((&depth, outer)) if depth == self.depth => Ok([outer, &[columns]].concat()),
            _ => Err(mismatch(left, self.depth, columns)),
        }
    }

    /// Emits a loop that writes the words of each row of `left`, whose depth is not 0.
    fn words<T: coreloom_abi::Element>(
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

    /// `output` is a dense matrix, like the residual. Without `scales` it is of integers.
    fn multiply(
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
fn quantization(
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

pub fn dynamic_quantize_linear(site: &mut Site<'_>) -> Result<Operator> {
    site.require_all(1, DType::F32)?;
    Ok(Box::new(|planner, inputs| {
        let input = planner.dense(inputs.at(0)?)?;
        let found = quantization(planner, &input)?;
        let (for_step, for_zero) = (found.clone(), found.clone());
        let bytes = planner.tensor(DType::U8, &input.shape)?;
        let (step, zero) = (
            planner.tensor(DType::F32, &[])?,
            planner.tensor(DType::U8, &[])?,
        );
        let cost = Cost::new(64 * input.len() as u64, 5 * bytes.bytes());
        planner.fill(&bytes, 1, cost, move |buffers, range, bytes: &mut [u8]| {
            let (quantization, floats) = (found(buffers), &buffers.read(&input)[range]);
            bytes
                .iter_mut()
                .zip(floats)
                .for_each(|(byte, &x)| *byte = quantization.apply(x));
            Ok(())
        });
        planner.fill(&step, 1, Cost::default(), move |buffers, _, step| {
            step[0] = for_step(buffers).step;
            Ok(())
        });
        planner.fill(&zero, 1, Cost::default(), move |buffers, _, zero| {
            zero[0] = for_zero(buffers).zero as u8;
            Ok(())
        });
        Ok(vec![bytes, step, zero])
    }))
}

pub fn matmul_integer(site: &mut Site<'_>) -> Result<Operator> {
    let types = [site.dtype(0)?, site.dtype(1)?];
    let is_zero_of = |position: usize| {
        site.input(position + 2)
            .is_none_or(|zero| zero.dtype() == Some(types[position]))
    };
    if !types
        .iter()
        .all(|dtype| matches!(dtype, DType::U8 | DType::I8))
        || !is_zero_of(0)
        || !is_zero_of(1)
    {
        return Err(Error::new("the inputs are not matching 8-bit integers"));
    }
    let weights = site
        .take_constant(WEIGHTS)
        .filter(|weights| weights.shape.len() == 2 && !weights.is_empty());
    let weights = weights.ok_or_else(|| Error::new("B is not a constant matrix"))?;
    let zeros = site
        .input(3)
        .map_or(Some(vec![0]), |_| site.take_constant(3)?.to_i64s());
    let zeros = zeros.filter(|zeros| zeros.len() == 1 || zeros.len() == weights.shape[1]);
    let zeros =
        zeros.ok_or_else(|| Error::new("B's zero point is not a constant number or row"))?;
    if site.input(2).is_some_and(|zero| {
        zero.fixed_shape()
            .is_none_or(|shape| shape.iter().any(|&size| size != 1))
    }) {
        return Err(Error::new("A's zero point is not one number"));
    }
    let zeros: Vec<_> = zeros.into_iter().cycle().take(weights.shape[1]).collect();
    let (matrix, signed) = (
        Matrix::pack(site, &[weights], &zeros)?,
        types[0] == DType::I8,
    );
    Ok(Box::new(move |planner, inputs| {
        let (integers, left, zero) = (
            planner.target.kernels.integers(),
            planner.dense(inputs.at(0)?)?,
            inputs.get(2).cloned(),
        );
        let output = planner.tensor(DType::I32, &matrix.output_shape(&left)?)?;
        if zero.as_ref().is_some_and(|zero| zero.len() != 1) {
            return Err(Error::invalid_input("A's zero point is not one number"));
        }
        let words = matrix.words(planner, &left, move |_, rows| {
            rows.for_each(|(bytes, row)| integers.widen(bytes, signed, row))
        })?;
        let input = move |buffers: &Buffers| {
            let zero = zero.as_ref().map_or(0, |zero| buffers.read::<u8>(zero)[0]);
            Quantization {
                step: 1.0,
                zero: (zero ^ if signed { 128 } else { 0 }).into(),
            }
        };
        matrix.multiply(
            planner,
            (words, input),
            (None, Epilogue::NONE),
            output.clone(),
        );
        Ok(vec![output])
    }))
}

/// Quantises its input, and multiplies by one or several matrices: see [`Parts`].
pub fn dynamic_matmul(site: &mut Site<'_>) -> Result<Operator> {
    let (activation, parts) = (fused::activation(site.node)?, Parts::take(site));
    let matrix = Matrix::pack(
        site,
        &parts.matrices,
        &parts.joined(ZERO_POINT, 0, Constant::to_i64s),
    )?;
    let mut row = |position| {
        let floats = parts.joined(position, 0.0, Constant::to_f32s);
        site.weights
            .pack(&[floats.len()], |to| to.copy_from_slice(&floats))
    };
    let (scales, bias, widths) = (row(SCALE)?, row(BIAS)?, parts.widths());
    Ok(Box::new(move |planner, inputs| {
        let (integers, left) = (
            planner.target.kernels.integers(),
            planner.dense(inputs.at(0)?)?,
        );
        let shape = matrix.output_shape(&left)?;
        let output = planner.tensor(DType::F32, &shape)?;
        let (bias, residual) = (Some(planner.weight(&bias)), inputs.get(RESIDUAL).cloned());
        let mut epilogue = Epilogue {
            bias,
            residual,
            activation,
        };
        let rest = epilogue.split_off(&shape, scales.shape[0]);
        if let Some(residual) = &mut epilogue.residual {
            *residual = planner.dense(&residual.broadcast_to(&shape)?)?;
        }
        let input = quantization(planner, &left)?;
        let found = input.clone();
        let words = matrix.words(planner, &left, move |buffers, rows| {
            let quantization = found(buffers);
            rows.for_each(|(floats, row)| integers.quantize(floats, quantization, row));
        })?;
        let scales = Some(planner.weight(&scales));
        matrix.multiply(planner, (words, input), (scales, epilogue), output.clone());
        Ok(split_columns(&rest.apply(planner, output)?, &widths))
    }))
}
