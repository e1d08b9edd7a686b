//! Taking the sequences of a recurrent layer through their steps.

use std::ops::Range;
use std::sync::Arc;

use coreloom_abi::{DType, Result};
use coreloom_kernels::Kernels;

use super::{BIAS, Cell, Direction, INITIAL, LENGTHS, rank_three};
use crate::ops::along::stretches;
use crate::ops::args::ensure;
use crate::ops::fused::Epilogue;
use crate::ops::gather::dense_indices;
use crate::ops::loops::{Packed, multiply_within_rows};
use crate::ops::matmul::multiply;
use crate::plan::{Buffers, Cost, Inputs, Planner, View};

/// About how long one loop works on one row.
const LOOP_NANOSECONDS: u64 = 50_000;
const MAX_LOOPS: usize = 1 << 14;

/// A node, for one shape. Its views are dense.
pub(super) struct Layer {
    cell: Cell,
    directions: Vec<Direction>,
    kernels: Kernels,
    steps: usize,
    batch: usize,
    hidden: usize,
    /// The input's part of the gates, by direction, step and sequence.
    projected: View,
    recurrence: Packed,
    /// For each direction, the bias of the recurrence.
    bias: View,
    lengths: View,
    /// The hidden state and the memory, by direction and sequence.
    initial: [View; 2],
}

/// What the loops keep for one sequence in one direction.
struct Row<'a> {
    hidden: &'a mut [f32],
    /// An LSTM's cell. A GRU keeps its hidden state after the reset gate here.
    memory: &'a mut [f32],
    /// The recurrence's part of the gates, and then the gates.
    sums: &'a mut [f32],
    gates: &'a mut [f32],
    /// The hidden state after each step.
    history: &'a mut [f32],
}

impl Layer {
    pub fn new(
        planner: &mut Planner,
        inputs: &Inputs,
        cell: Cell,
        directions: &[Direction],
        [w, r]: [Packed; 2],
        batch_first: bool,
    ) -> Result<Self> {
        let batch_second =
            |view| rank_three(view).map(|view| view.move_axis(usize::from(batch_first), 0));
        let x = batch_second(inputs.at(0)?)?;
        let (steps, batch, hidden, ways) = (x.shape[0], x.shape[1], r.depth, directions.len());
        let width = cell.gates() * hidden;
        let fit = [&w, &r]
            .iter()
            .all(|it| it.columns == width && it.view.shape[0] == ways);
        ensure!(
            fit && hidden > 0,
            "the weights do not suit {ways} directions of {hidden} features"
        );
        let zero = planner.constant(&[], &[0f32])?;
        let bias = inputs
            .get(BIAS)
            .unwrap_or(&zero)
            .broadcast_to(&[ways, 2 * width])?;
        let epilogue = Epilogue {
            residual: Some(bias.narrow(1, 0..width).insert_axis(1)),
            ..Epilogue::NONE
        };
        let rows = planner.reshape(&x, &[steps * batch, x.shape[2]])?;
        let projected = multiply(planner, &rows, &w, epilogue)?;
        let lengths = inputs
            .get(LENGTHS)
            .cloned()
            .map_or_else(|| planner.constant(&[], &[steps as i64]), Ok)?;
        let mut initial = |position| {
            let state = inputs
                .get(position)
                .map_or(Ok(zero.clone()), batch_second)?;
            planner.dense(&state.broadcast_to(&[ways, batch, hidden])?)
        };
        Ok(Self {
            initial: [initial(INITIAL)?, initial(INITIAL + 1)?],
            projected: planner.dense(&projected)?,
            bias: planner.dense(&bias.narrow(1, width..2 * width))?,
            lengths: dense_indices(planner, &lengths.broadcast_to(&[batch])?)?,
            kernels: planner.target.kernels,
            directions: directions.into(),
            recurrence: r,
            cell,
            steps,
            batch,
            hidden,
        })
    }

    /// The multiples of `hidden` in a row before its history.
    fn preamble(&self) -> usize {
        2 + 2 * self.cell.gates()
    }

    fn row_len(&self) -> usize {
        (self.preamble() + self.steps).saturating_mul(self.hidden)
    }

    fn row<'a>(&self, row: &'a mut [f32]) -> Row<'a> {
        let (hidden, rest) = row.split_at_mut(self.hidden);
        let (memory, rest) = rest.split_at_mut(self.hidden);
        let (sums, rest) = rest.split_at_mut(self.recurrence.columns);
        let (gates, history) = rest.split_at_mut(self.recurrence.columns);
        Row {
            hidden,
            memory,
            sums,
            gates,
            history,
        }
    }

    /// Gives the history, the hidden state and the memory, each by direction and sequence.
    pub fn emit(self, planner: &mut Planner) -> Result<[View; 3]> {
        let (ways, preamble, steps) = (self.directions.len(), self.preamble(), self.steps);
        let rows = planner.tensor(
            DType::F32,
            &[ways, self.batch, preamble + steps, self.hidden],
        )?;
        let weights = (self.hidden * self.recurrence.columns) as u64;
        let step = Cost::new(2 * weights + 400 * self.hidden as u64 + 2000, 4 * weights);
        let each = ((LOOP_NANOSECONDS / step.nanoseconds()) as usize).max(steps / MAX_LOOPS + 1);
        // Two directions can share a loop, and so use two cores, unless they would drive each
        // other's weights out of one core's cache.
        let together = if 2 * step.bytes > planner.target.l2_bytes as u64 {
            1
        } else {
            ways
        };
        let layer = Arc::new(self);
        for first_way in (0..ways).step_by(together) {
            let rows = rows.narrow(0, first_way..first_way + together);
            for first in (0..steps.max(1)).step_by(each) {
                let turns = first..steps.min(first + each);
                layer
                    .clone()
                    .emit_turns(planner, &rows, first_way, turns, step);
            }
        }
        Ok([
            rows.narrow(2, preamble..preamble + steps),
            rows.index(2, 0),
            rows.index(2, 1),
        ])
    }

    /// Emits one loop over `rows`, which are those of the directions from `first_way` on.
    fn emit_turns(
        self: Arc<Self>,
        planner: &mut Planner,
        rows: &View,
        first_way: usize,
        turns: Range<usize>,
        step: Cost,
    ) {
        let count = (turns.len() * rows.shape[0] * self.batch) as u64;
        let cost = Cost::new(
            step.flops.saturating_mul(count),
            step.bytes.saturating_mul(count),
        );
        planner.fill(
            rows,
            self.row_len(),
            cost,
            move |buffers, numbers, mut rows| {
                for (way, sequences) in stretches(numbers, self.batch) {
                    let part = rows
                        .split_off_mut(..sequences.len() * self.row_len())
                        .expect("it has these rows");
                    self.advance(buffers, first_way + way, sequences, turns.clone(), part)?;
                }
                Ok(())
            },
        );
    }

    /// Takes some sequences of one direction through some turns.
    fn advance(
        &self,
        buffers: &Buffers,
        way: usize,
        sequences: Range<usize>,
        turns: Range<usize>,
        rows: &mut [f32],
    ) -> Result<()> {
        let (lengths, width) = (
            &buffers.read::<i64>(&self.lengths)[sequences.clone()],
            self.recurrence.columns,
        );
        ensure!(
            lengths
                .iter()
                .all(|length| (0..=self.steps as i64).contains(length)),
            "a sequence's length is not from 0 to {}",
            self.steps
        );
        if turns.start == 0 {
            for (sequence, row) in sequences.clone().zip(rows.chunks_exact_mut(self.row_len())) {
                let (row, start) = (self.row(row), (way * self.batch + sequence) * self.hidden);
                for (state, initial) in [row.hidden, row.memory].into_iter().zip(&self.initial) {
                    state.copy_from_slice(&buffers.read(initial)[start..][..self.hidden]);
                }
            }
        }
        let (direction, projected) = (&self.directions[way], buffers.read::<f32>(&self.projected));
        for turn in turns {
            self.recur(buffers, way, 0, rows);
            for ((sequence, row), &length) in sequences
                .clone()
                .zip(rows.chunks_exact_mut(self.row_len()))
                .zip(lengths)
            {
                let Some(left) = (length as usize).checked_sub(turn + 1) else {
                    self.row(row).history[turn * self.hidden..][..self.hidden].fill(0.0);
                    continue;
                };
                let step = if direction.backwards { left } else { turn };
                let input = &projected
                    [((way * self.steps + step) * self.batch + sequence) * width..][..width];
                self.update(buffers, way, input, row);
                let row = self.row(row);
                row.history[step * self.hidden..][..self.hidden].copy_from_slice(row.hidden);
            }
        }
        Ok(())
    }

    /// Sets each row's sums from the state that starts `from` floats into it.
    fn recur(&self, buffers: &Buffers, way: usize, from: usize, rows: &mut [f32]) {
        let bias = &buffers.read(&self.bias)[way * self.recurrence.columns..];
        multiply_within_rows(
            self.kernels,
            buffers,
            (&self.recurrence, way, bias),
            (rows, self.row_len()),
            [from, 2 * self.hidden],
        );
    }

    /// One step of one row, whose sums are ready.
    fn update(&self, buffers: &Buffers, way: usize, input: &[f32], whole: &mut [f32]) {
        let (len, functions) = (self.hidden, &self.directions[way].activations);
        let activate = |function: usize, values: &mut [f32]| {
            self.kernels.unary_in_place(functions[function], values)
        };
        let row = self.row(whole);
        combine(row.gates, input, row.sums, |_, input, sum| input + sum);
        match self.cell {
            Cell::Rnn => self.kernels.unary(functions[0], row.gates, row.hidden),
            Cell::Lstm => {
                // The gates for input, output and forgetting, and then the new memory.
                let (gates, new) = row.gates.split_at_mut(3 * len);
                activate(0, gates);
                activate(1, new);
                new.iter_mut()
                    .zip(&*gates)
                    .for_each(|(new, admit)| *new *= admit);
                combine(row.memory, &gates[2 * len..], new, |old, keep, new| {
                    old * keep + new
                });
                self.kernels.unary(functions[2], row.memory, new);
                combine(row.hidden, &gates[len..], new, |_, show, shown| {
                    show * shown
                });
            }
            Cell::Gru {
                linear_before_reset,
            } => {
                // The gates for updating and resetting, and then the new state.
                activate(0, &mut row.gates[..2 * len]);
                let source = if linear_before_reset {
                    &row.sums[2 * len..]
                } else {
                    &*row.hidden
                };
                combine(row.memory, &row.gates[len..], source, |_, reset, x| {
                    reset * x
                });
                if !linear_before_reset {
                    self.recur(buffers, way, len, whole);
                }
                let row = self.row(whole);
                let (gates, new) = row.gates.split_at_mut(2 * len);
                let recurrent = if linear_before_reset {
                    row.memory
                } else {
                    &mut row.sums[2 * len..]
                };
                combine(new, &input[2 * len..], recurrent, |_, input, recurrent| {
                    input + recurrent
                });
                activate(1, new);
                combine(row.hidden, gates, new, |old, keep, new| {
                    keep * old + (1.0 - keep) * new
                });
            }
        }
    }
}

/// Replaces each of `values` with a function of it and of the elements of `a` and `b`.
fn combine(values: &mut [f32], a: &[f32], b: &[f32], function: impl Fn(f32, f32, f32) -> f32) {
    for ((value, &a), &b) in values.iter_mut().zip(a).zip(b) {
        *value = function(*value, a, b);
    }
}
