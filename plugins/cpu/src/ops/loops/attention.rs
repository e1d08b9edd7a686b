//! `softmax(queries * keys * scale + mask) * values` in one loop. The scores exist only for a few
//! queries at a time.

use coreloom_abi::{DType, Error, Result};
use coreloom_kernels::{Attention, Kernels, Strided};

use super::{Packed, mismatch};
use crate::plan::{Buffers, Cost, Planner, View, broadcast_shape};

/// The most multiply-adds in a unit.
const UNIT_STEPS: usize = 7 << 19;

/// What a score costs apart from the two products, in multiply-adds that take as long.
const SCORE_STEPS: usize = 40;

/// The operands, with the same axes before their last two.
pub struct Heads {
    queries: View,
    keys: View,
    values: View,
    mask: Option<View>,
    output: View,
}

fn matrix(view: &View) -> Result<(&[usize], [usize; 2])> {
    let split = view.shape.split_last_chunk();
    let (batch, &size) = split.ok_or_else(|| Error::invalid_input("attention takes matrices"))?;
    Ok((batch, size))
}

impl Heads {
    pub fn new(
        planner: &mut Planner,
        [queries, keys, values]: [&View; 3],
        mask: Option<&View>,
    ) -> Result<Self> {
        let mut operands = [queries, keys, values].into_iter().chain(mask);
        assert!(operands.all(|view| view.dtype == DType::F32));
        let (query_batch, [query_count, key_width]) = matrix(queries)?;
        let (key_batch, [depth, key_count]) = matrix(keys)?;
        let (value_batch, [value_count, value_width]) = matrix(values)?;
        if depth != key_width {
            return Err(mismatch(queries, depth, key_count));
        }
        let scores = broadcast_shape(&[
            &[query_batch, &[query_count, 1]].concat(),
            &[key_batch, &[1, key_count]].concat(),
            &[value_batch, &[1, 1]].concat(),
            mask.map_or(&[], |mask| &mask.shape),
        ])?;
        let (batch, &[query_count, key_count]) = scores.split_last_chunk().expect("two axes");
        if key_count != value_count {
            return Err(Error::invalid_input(format!(
                "there are {key_count} keys and {value_count} values"
            )));
        }
        let sized = |rows, columns| [batch, &[rows, columns]].concat();
        // Only the mask's own rows are copied, not one for each query of each head.
        let mask = mask.map(|mask| {
            let own = broadcast_shape(&[&mask.shape, &[key_count]])?;
            planner
                .with_dense_rows(&mask.broadcast_to(&own)?)?
                .broadcast_to(&scores)
        });
        // The heads of one query lie together, which is how the next product wants them.
        let mut order: Vec<_> = (0..scores.len()).collect();
        if batch.len() >= 2 {
            order.swap(batch.len() - 1, batch.len());
        }
        Ok(Self {
            queries: planner
                .with_dense_rows(&queries.broadcast_to(&sized(query_count, key_width))?)?,
            keys: keys.broadcast_to(&sized(key_width, key_count))?,
            values: values.broadcast_to(&sized(key_count, value_width))?,
            mask: mask.transpose()?,
            output: planner.tensor_in_order(
                DType::F32,
                &sized(query_count, value_width),
                &order,
            )?,
        })
    }

    /// Gives the output.
    pub fn emit(self, planner: &mut Planner, scale: f32, nan_is_zero: bool) -> Result<View> {
        let result = self.output.clone();
        if result.is_empty() {
            return Ok(result);
        }
        let kernels = planner.target.kernels;
        let ([key_width, key_count], [query_count, value_width]) =
            (matrix(&self.keys)?.1, matrix(&self.output)?.1);
        let heads = self.output.len() / (query_count * value_width);
        let query_steps = key_count.max(1) * (key_width + value_width + SCORE_STEPS);
        let most = (UNIT_STEPS / query_steps)
            .max(1)
            .next_multiple_of(Attention::QUERIES);
        let block = query_count
            .div_ceil(query_count.div_ceil(most))
            .next_multiple_of(Attention::QUERIES);
        let blocks = query_count.div_ceil(block);
        // A head that is one unit packs its own keys and values, and uses them while they are hot.
        let packed = match blocks {
            1 => None,
            _ => Some([
                Packed::new(planner, &self.keys)?,
                Packed::new(planner, &self.values)?,
            ]),
        };
        let lens = [
            kernels.packed_len(key_width, key_count),
            kernels.packed_len(key_count, value_width),
        ];
        let own = if packed.is_none() {
            lens[0] + lens[1]
        } else {
            0
        };
        let steps = query_count
            .saturating_mul(query_steps)
            .saturating_add(24 * own);
        let cost = Cost::new(
            (2 * heads as u64).saturating_mul(steps as u64),
            [&self.queries, &self.keys, &self.values, &self.output]
                .map(View::bytes)
                .iter()
                .sum(),
        );
        planner.detail(format_args!(
            "{heads}x{query_count}x{key_count}x{key_width}"
        ));
        let scratch_bytes = 4 * (Attention::scratch_len(key_count) + own);
        planner.emit(
            heads * blocks,
            cost,
            scratch_bytes,
            move |buffers, units, scratch| {
                // SAFETY: any bits are a float.
                let (_, scratch, _) = unsafe { scratch.align_to_mut::<f32>() };
                let (scores, own) = scratch.split_at_mut(Attention::scratch_len(key_count));
                for (head, first) in units.map(|unit| (unit / blocks, unit % blocks * block)) {
                    let [keys, values] = match &packed {
                        Some(packed) => packed
                            .each_ref()
                            .map(|packed| buffers.row::<f32>(&packed.view, head).0.cast_const()),
                        None => {
                            let (keys, values) = own.split_at_mut(lens[0]);
                            [
                                pack(kernels, buffers, &self.keys, head, keys),
                                pack(kernels, buffers, &self.values, head, &mut values[..lens[1]]),
                            ]
                        }
                    };
                    let output = |view: &View| buffers.row::<f32>(view, head * query_count + first);
                    let input = |view: &View| (output(view).0.cast_const(), output(view).1);
                    let head = Attention {
                        query_count: block.min(query_count - first),
                        key_count,
                        key_width,
                        value_width,
                        queries: input(&self.queries),
                        keys,
                        values,
                        scale,
                        mask: self.mask.as_ref().map_or((std::ptr::null(), 0), input),
                        nan_is_zero,
                        output: output(&self.output),
                    };
                    // SAFETY: the queries lie within every operand, and no other unit has them.
                    unsafe { kernels.attention(&head, scores) };
                }
                Ok(())
            },
        );
        Ok(result)
    }
}

fn pack(
    kernels: Kernels,
    buffers: &Buffers,
    matrices: &View,
    head: usize,
    to: &mut [f32],
) -> *const f32 {
    let rank = matrices.rank();
    let (depth, columns) = (matrices.shape[rank - 2], matrices.shape[rank - 1]);
    if !to.is_empty() {
        let from = Strided {
            start: buffers.row::<f32>(matrices, head * depth).0,
            strides: [matrices.strides[rank - 2], matrices.strides[rank - 1]],
        };
        // SAFETY: the head's matrix has that size.
        unsafe { kernels.pack(from, depth, columns, to) };
    }
    to.as_ptr()
}
