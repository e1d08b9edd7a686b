//! The right operand of a product, packed when the model is compiled or by a loop of the request.

use coreloom_abi::{DType, Result};
use coreloom_graph::Constant;
use coreloom_kernels::{COLUMN_GROUP, Kernels, Strided};

use super::is_rows;
use crate::ops::Weights;
use crate::plan::{Cost, Planner, View, Weight};

/// Matrices in the kernels' layout. The last axis of `view` runs through one of them.
#[derive(Clone)]
pub struct Packed {
    pub view: View,
    pub depth: usize,
    pub columns: usize,
}

/// A [`Packed`] that is part of the model.
pub struct PackedWeight {
    pub weight: Weight,
    pub depth: usize,
    pub columns: usize,
}

impl PackedWeight {
    /// Packs `f32` matrices, which are the last two axes of `constant`, or their transposes.
    pub fn new(
        weights: &mut Weights,
        kernels: Kernels,
        constant: &Constant,
        transposed: bool,
    ) -> Result<Self> {
        Self::side_by_side(weights, kernels, &[constant], transposed)
    }

    /// Packs matrices of one depth as the columns of one. All but the last have a multiple of
    /// [`COLUMN_GROUP`] columns, and there are several only if each constant is one matrix.
    pub fn side_by_side(
        weights: &mut Weights,
        kernels: Kernels,
        parts: &[&Constant],
        transposed: bool,
    ) -> Result<Self> {
        let size = |part: &Constant| match (&part.shape[..], transposed) {
            (&[.., depth, columns], false) | (&[.., columns, depth], true) => (depth, columns),
            _ => unreachable!("a matrix has two axes"),
        };
        let (depth, columns) = (
            size(parts[0]).0,
            parts.iter().map(|part| size(part).1).sum(),
        );
        let mut shape = parts[0].shape[..parts[0].shape.len() - 2].to_vec();
        shape.push(kernels.packed_len(depth, columns));
        let weight = weights.pack_factors(&shape, |mut packed| {
            let mut subnormals = 0;
            for &part in parts.iter().filter(|part| !part.is_empty()) {
                let (_, columns) = size(part);
                for matrix in part.bytes.chunks_exact(4 * depth * columns) {
                    let strides = if transposed {
                        [1, depth as isize]
                    } else {
                        [columns as isize, 1]
                    };
                    let to = packed.split_off_mut(..kernels.packed_len(depth, columns));
                    let from = Strided {
                        start: matrix.as_ptr().cast(),
                        strides,
                    };
                    // SAFETY: `matrix` has that many floats.
                    subnormals += unsafe {
                        kernels.pack_weight(
                            from,
                            depth,
                            columns,
                            to.expect("there is room for each"),
                        )
                    };
                }
            }
            subnormals
        })?;
        Ok(Self {
            weight,
            depth,
            columns,
        })
    }

    pub fn view(&self, planner: &mut Planner) -> Packed {
        Packed {
            view: planner.weight(&self.weight),
            depth: self.depth,
            columns: self.columns,
        }
    }
}

impl Packed {
    /// Whether it has a matrix of these kernels' size for each entry of `batch`.
    pub(super) fn is_for(&self, kernels: Kernels, batch: &[usize]) -> bool {
        is_rows(
            &self.view,
            batch,
            &[kernels.packed_len(self.depth, self.columns)],
        )
    }

    /// Emits a loop that packs the matrices in the last two axes of an `f32` view.
    pub fn new(planner: &mut Planner, matrices: &View) -> Result<Self> {
        assert_eq!(matrices.dtype, DType::F32);
        let (kernels, rank) = (planner.target.kernels, matrices.rank());
        let mut matrices = matrices.clone();
        let batch_shape = matrices.shape[..rank - 2].to_vec();
        // A matrix that is repeated is packed once.
        for axis in 0..rank - 2 {
            if matrices.strides[axis] == 0 {
                matrices.shape[axis] = matrices.shape[axis].min(1);
            }
        }
        let (depth, columns) = (matrices.shape[rank - 2], matrices.shape[rank - 1]);
        let len = kernels.packed_len(depth, columns);
        let packed = planner.tensor(DType::F32, &[&matrices.shape[..rank - 2], &[len]].concat())?;
        let view = packed.broadcast_to(&[&batch_shape[..], &[len]].concat())?;
        let groups = columns.div_ceil(COLUMN_GROUP);
        let units = packed.len() / len.max(1) * groups;
        planner.detail(format_args!("pack"));
        let cost = Cost::new(16 * packed.len() as u64, 2 * packed.bytes());
        planner.emit(units, cost, 0, move |buffers, units, _| {
            let strides = [matrices.strides[rank - 2], matrices.strides[rank - 1]];
            for unit in units {
                let (batch, column) = (unit / groups, unit % groups * COLUMN_GROUP);
                let width = COLUMN_GROUP.min(columns - column);
                let start = buffers.element::<f32>(&matrices, batch * depth * columns + column);
                // SAFETY: the columns lie within both tensors, and no other unit has them.
                unsafe {
                    let to = buffers
                        .start::<f32>(&packed)
                        .add(batch * len + column * depth);
                    let to = std::slice::from_raw_parts_mut(to, kernels.packed_len(depth, width));
                    kernels.pack(Strided { start, strides }, depth, width, to);
                }
            }
            Ok(())
        });
        Ok(Self {
            view,
            depth,
            columns,
        })
    }
}
