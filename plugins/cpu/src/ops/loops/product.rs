//! The loops of a matrix product of floats, which most of the heavy operators come down to.

use std::sync::Arc;

use coreloom_abi::{DType, Result};
use coreloom_kernels::{COLUMN_GROUP, Gemm, Kernels, Left, Patches, Region};

use super::cut::{Cut, Piece, Sizes};
use super::{Packed, is_rows};
use crate::ops::fused::Epilogue;
use crate::plan::{Buffers, Cost, Planner, View};

/// About what it costs to come to a row for another panel, or to locate one of its taps.
const VISIT_FLOPS: u64 = 384;

/// A left operand.
pub enum Rows {
    /// With the output's batch axes, and contiguous rows.
    Matrix(View),
    /// The windows of channels-last images. Each batch has the next `step` channels.
    Windows {
        images: View,
        patches: Patches,
        step: usize,
    },
}

/// `output = epilogue(left * right)`, for each entry of the axes before the last two.
///
/// The output has contiguous rows. So has the residual, which has its shape, and the bias, which
/// lacks the axis of the rows.
pub struct Product {
    pub left: Rows,
    pub right: Packed,
    pub epilogue: Epilogue,
    pub output: View,
}

impl Product {
    pub fn emit(self, planner: &mut Planner) -> Result<()> {
        if self.output.is_empty() {
            return Ok(());
        }
        let (target, rows) = (planner.target, self.output.shape[self.output.rank() - 2]);
        assert!(self.fits_together(target.kernels));
        let Packed { depth, columns, .. } = self.right;
        let batches = self.output.len() / (rows * columns);
        let sizes = Sizes {
            batches,
            rows,
            depth,
            columns,
        };
        let (taps, left_bytes) = match &self.left {
            Rows::Matrix(left) => (0, left.bytes()),
            Rows::Windows {
                images, patches, ..
            } => (patches.taps(), images.bytes()),
        };
        // What padding reads.
        let zeros = depth
            .checked_div(taps)
            .map(|len| planner.zeros(DType::F32, len));
        let zeros = zeros.transpose()?;
        let streams_rows = sizes.weights_stay_in_cache(target)
            && self.output.bytes() + left_bytes > target.l2_bytes as u64 / 2;
        let product = Arc::new(self);
        for span in sizes.slabs(target) {
            let cut = Cut::new(sizes, span.1 - span.0, target);
            let cost = product.cost(target.kernels, sizes, span, left_bytes);
            let table_bytes = taps * cut.band_rows() * size_of::<*const f32>();
            let (product, zeros) = (product.clone(), zeros.clone());
            planner.emit(
                cut.units(),
                cost,
                table_bytes,
                move |buffers, units, scratch| {
                    for piece in cut.pieces(units) {
                        let left = product.left(buffers, sizes, &piece, zeros.as_ref(), scratch);
                        let mut gemm =
                            product.gemm(target.kernels, buffers, sizes, &piece, left, span);
                        // A band's first piece brings the weights in.
                        if streams_rows && piece.rows.start > 0 {
                            gemm.upcoming = upcoming(&gemm, sizes, &piece);
                        }
                        // SAFETY: the piece lies within every operand, and no other unit has it.
                        unsafe { target.kernels.gemm(&gemm) };
                    }
                    Ok(())
                },
            );
        }
        Ok(())
    }

    fn fits_together(&self, kernels: Kernels) -> bool {
        let (Packed { depth, columns, .. }, Epilogue { bias, residual, .. }) =
            (&self.right, &self.epilogue);
        let (batch, &[rows, _]) = self.output.shape.split_last_chunk().expect("two axes");
        let left_fits = match &self.left {
            Rows::Matrix(left) => is_rows(left, batch, &[rows, *depth]),
            Rows::Windows {
                images,
                patches,
                step,
            } => {
                let ([deep, high, wide], count) = (patches.slides, images.shape[0]);
                let channels = step * batch.iter().product::<usize>();
                is_rows(
                    images,
                    &[count, deep.input, high.input, wide.input],
                    &[channels],
                ) && rows == count * deep.output * high.output * wide.output
            }
        };
        left_fits
            && self.right.is_for(kernels, batch)
            && bias.iter().all(|bias| is_rows(bias, batch, &[*columns]))
            && (residual.iter().chain([&self.output]))
                .all(|view| is_rows(view, batch, &[rows, *columns]))
    }

    fn cost(
        &self,
        kernels: Kernels,
        sizes: Sizes,
        (start, end): (usize, usize),
        left_bytes: u64,
    ) -> Cost {
        let weights = (sizes.batches * kernels.packed_len(end - start, sizes.columns)) as u64;
        let mut cost = Cost::new(
            (2 * sizes.rows as u64).saturating_mul(weights),
            4 * weights
                + left_bytes / sizes.depth.max(1) as u64 * (end - start) as u64
                + self.output.bytes(),
        );
        let taps = match &self.left {
            Rows::Windows { patches, .. } => patches.taps(),
            Rows::Matrix(_) => 0,
        };
        let visits = sizes.columns.div_ceil(COLUMN_GROUP) + taps;
        let mut more =
            (VISIT_FLOPS * visits as u64).saturating_mul((sizes.batches * sizes.rows) as u64);
        if end == sizes.depth {
            more = more.saturating_add(self.epilogue.activation.flops() * self.output.len() as u64);
            cost.bytes += self.epilogue.residual.as_ref().map_or(0, View::bytes);
        }
        cost.flops = cost.flops.saturating_add(more);
        cost
    }

    fn left(
        &self,
        buffers: &Buffers,
        sizes: Sizes,
        piece: &Piece,
        zeros: Option<&View>,
        scratch: &mut [u8],
    ) -> Left {
        match (&self.left, zeros) {
            (
                Rows::Windows {
                    images,
                    patches,
                    step,
                },
                Some(zeros),
            ) => {
                // SAFETY: any bits are a pointer.
                let (_, table, _) = unsafe { scratch.align_to_mut() };
                let table = &mut table[..patches.taps() * piece.rows.len()];
                let first = buffers
                    .start::<f32>(images)
                    .wrapping_add(piece.batch * step);
                patches.locate(first, buffers.start(zeros), piece.rows.clone(), table);
                Left::Taps(table.as_ptr(), patches.taps())
            }
            (Rows::Matrix(left) | Rows::Windows { images: left, .. }, _) => {
                let (start, stride) =
                    buffers.row::<f32>(left, piece.batch * sizes.rows + piece.rows.start);
                Left::Matrix(start, stride)
            }
        }
    }

    fn gemm(
        &self,
        kernels: Kernels,
        buffers: &Buffers,
        sizes: Sizes,
        piece: &Piece,
        left: Left,
        span: (usize, usize),
    ) -> Gemm {
        let columns = &piece.columns;
        let corner = |view: &View| {
            let (start, stride) =
                buffers.row::<f32>(view, piece.batch * sizes.rows + piece.rows.start);
            (start.wrapping_add(columns.start), stride)
        };
        let right = buffers
            .row::<f32>(&self.right.view, piece.batch)
            .0
            .cast_const();
        let bias = self
            .epilogue
            .bias
            .as_ref()
            .map(|bias| buffers.row::<f32>(bias, piece.batch).0);
        let residual = self.epilogue.residual.as_ref().map(corner);
        // After a model's weights for one product come those for the next.
        let next = match columns.end == sizes.columns && span.1 < sizes.depth {
            true => span.1 * kernels.panel_width(),
            false if columns.end == sizes.columns => kernels.packed_len(sizes.depth, columns.end),
            false => columns.end * sizes.depth + span.0 * kernels.panel_width(),
        };
        Gemm {
            rows: piece.rows.len(),
            depth: sizes.depth,
            columns: columns.len(),
            span,
            left,
            right: right.wrapping_add(columns.start * sizes.depth),
            bias: bias.map_or(std::ptr::null(), |bias| bias.wrapping_add(columns.start)),
            residual: residual.map_or((std::ptr::null(), 0), |(start, stride)| (start, stride)),
            output: corner(&self.output),
            activation: self.epilogue.activation,
            next: right.wrapping_add(next),
            upcoming: [Region::EMPTY; 3],
        }
    }
}

/// The rows that come after a piece's, of the output, the left operand and the residual. Pieces of
/// the same rows take a share each.
fn upcoming(gemm: &Gemm, sizes: Sizes, piece: &Piece) -> [Region; 3] {
    let share = |(start, stride): (*const f32, isize), column: usize| {
        let floats = gemm.rows * stride.max(0) as usize;
        let [first, end] =
            [piece.columns.start, piece.columns.end].map(|at| floats * at / sizes.columns);
        match start.is_null() {
            true => Region::EMPTY,
            false => Region::of(
                start.wrapping_sub(column).wrapping_add(floats + first),
                end - first,
            ),
        }
    };
    let left = match gemm.left {
        Left::Matrix(start, stride) => share((start, stride), 0),
        Left::Taps(..) => Region::EMPTY,
    };
    let column = piece.columns.start;
    [
        share((gemm.output.0, gemm.output.1), column),
        left,
        share(gemm.residual, column),
    ]
}

/// In each of `rows`, which are `stride` long, multiplies the floats from `from` by matrix `batch`
/// of `right`, and writes that and `bias` to those from `to`, which lie after them.
pub fn multiply_within_rows(
    kernels: Kernels,
    buffers: &Buffers,
    (right, batch, bias): (&Packed, usize, &[f32]),
    (rows, stride): (&mut [f32], usize),
    [from, to]: [usize; 2],
) {
    let (depth, columns, view) = (right.depth, right.columns, &right.view);
    assert!(from + depth <= to && to + columns <= stride && columns <= bias.len());
    let first = (view.offset + batch as isize * view.strides[0]) as usize;
    let matrix = &buffers.whole::<f32>(view)[first..][..kernels.packed_len(depth, columns)];
    let start = rows.as_mut_ptr();
    let gemm = Gemm {
        bias: bias.as_ptr(),
        ..Gemm::plain(
            (rows.len() / stride, depth, columns),
            Left::Matrix(start.wrapping_add(from), stride as isize),
            matrix.as_ptr(),
            (start.wrapping_add(to), stride as isize),
        )
    };
    // SAFETY: every operand lies within a slice, and what is read of a row is not written.
    unsafe { kernels.gemm(&gemm) }
}
