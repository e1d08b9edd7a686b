//! Functions of broadcast elements, for any types and layouts.

use std::ops::Range;
use std::sync::Arc;

use coreloom_abi::{DType, Result};

use super::lanes::{self, Lane, lane_of, with_lane};
use crate::plan::{Buffers, Cost, Planner, View, Walk, broadcast_shape};

/// The elements that are converted and computed at a time.
const BLOCK: usize = 256;
const MAX_INPUTS: usize = 3;

/// The inputs and the output of an elementwise loop, with their axes in the output's memory order.
pub struct Aligned {
    pub inputs: Vec<View>,
    /// Dense.
    pub output: View,
    /// The output as the operator gives it.
    pub result: View,
}

impl Aligned {
    /// The output takes the layout of the largest input. Along an axis where every input repeats,
    /// such as that of an expanded mask, it repeats too.
    pub fn new(planner: &mut Planner, inputs: &[&View], dtype: DType) -> Result<Self> {
        let shapes: Vec<_> = inputs.iter().map(|view| &view.shape[..]).collect();
        let shape = broadcast_shape(&shapes)?;
        let inputs = inputs.iter().map(|view| view.broadcast_to(&shape));
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        for (axis, &size) in shape.iter().enumerate() {
            if size > 1 && inputs.iter().all(|view| view.strides[axis] == 0) {
                inputs.iter_mut().for_each(|view| view.shape[axis] = 1);
            }
        }
        let largest = inputs.iter().rev().max_by_key(|view| distinct(view));
        let order = largest.expect("there is an input").order();
        for view in &mut inputs {
            *view = view.permute(&order);
            // Transposing in tiles is quicker than reading across the grain.
            if view.len() > BLOCK && distinct(view) == view.len() && !view.order().is_sorted() {
                *view = planner.dense(view)?;
            }
        }
        let output = planner.tensor(dtype, &inputs[0].shape)?;
        let result = output.unpermute(&order).broadcast_to(&shape)?;
        Ok(Self {
            inputs,
            output,
            result,
        })
    }

    /// Emits a loop that gives `body` blocks of each input, gathered and converted as needed.
    pub fn emit<L: Lane>(&self, planner: &mut Planner, flops: u64, body: Arc<Body<L>>) {
        let readers: Vec<_> = self.inputs.iter().map(Reader::new).collect();
        let (dtype, cost) = (
            self.output.dtype,
            self.cost(flops + 16 * readers.len() as u64),
        );
        planner.fill(
            &self.output.as_bytes(),
            dtype.size(),
            cost,
            move |buffers, positions, output| {
                let (mut spares, mut results) =
                    ([[L::zero(); BLOCK]; MAX_INPUTS], [L::zero(); BLOCK]);
                for (start, output) in positions
                    .step_by(BLOCK)
                    .zip(output.chunks_mut(BLOCK * dtype.size()))
                {
                    let (len, mut inputs) = (output.len() / dtype.size(), [&[][..]; MAX_INPUTS]);
                    for ((input, reader), spare) in inputs.iter_mut().zip(&readers).zip(&mut spares)
                    {
                        *input = reader.read(buffers, start..start + len, spare);
                    }
                    body(&inputs, &mut results[..len])?;
                    lanes::store(&results[..len], dtype, output);
                }
                Ok(())
            },
        );
    }

    /// At `flops` for each element.
    pub fn cost(&self, flops: u64) -> Cost {
        let read = self
            .inputs
            .iter()
            .map(|view| distinct(view) * view.dtype.size());
        Cost::new(
            flops * self.output.len() as u64,
            read.sum::<usize>() as u64 + self.output.bytes(),
        )
    }
}

/// The number of elements, not counting repeats.
pub fn distinct(view: &View) -> usize {
    let axes = view.shape.iter().zip(&view.strides);
    axes.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size })
        .product()
}

/// Reads stretches of a view, in row-major order, as lanes.
pub struct Reader {
    view: View,
    walk: Walk<1>,
}

impl Reader {
    pub fn new(view: &View) -> Self {
        Self {
            view: view.clone(),
            walk: Walk::new([view]),
        }
    }

    /// The elements where they lie if they can be used there, and otherwise gathered in `spare`.
    pub fn read<'a, L: Lane>(
        &self,
        buffers: &'a Buffers,
        positions: Range<usize>,
        spare: &'a mut [L],
    ) -> &'a [L] {
        let (_, [step]) = self.walk.inner();
        if self.view.dtype == L::DTYPE && self.walk.axes.len() == 1 && step == 1 {
            return &buffers.whole(&self.view)[self.view.offset as usize..][positions];
        }
        let spare = &mut spare[..positions.len()];
        self.walk.for_each_run(positions, |run, [offset]| {
            lanes::load(buffers, &self.view, offset, step, &mut spare[run]);
        });
        spare
    }
}

type Body<L> = dyn Fn(&[&[L]], &mut [L]) -> Result<()> + Send + Sync;
type Plan = dyn Fn(&mut Planner, &[&View], DType) -> Result<View> + Send + Sync;

/// A function of up to three elements. They are converted to its lane type first, and its result
/// is converted to the output's type. Each constructor takes the flops of one element.
pub struct Formula(Box<Plan>);

impl Formula {
    pub fn unary<L: Lane>(flops: u64, f: impl Fn(L) -> L + Send + Sync + 'static) -> Self {
        Self::of_slices(
            flops,
            Arc::new(move |inputs, output| {
                output
                    .iter_mut()
                    .zip(inputs[0])
                    .for_each(|(y, &x)| *y = f(x));
                Ok(())
            }),
        )
    }

    pub fn binary<L: Lane>(flops: u64, f: impl Fn(L, L) -> L + Send + Sync + 'static) -> Self {
        Self::checked(flops, move |a, b| Ok(f(a, b)))
    }

    /// A function of two elements that can fail.
    pub fn checked<L: Lane>(
        flops: u64,
        f: impl Fn(L, L) -> Result<L> + Send + Sync + 'static,
    ) -> Self {
        Self::of_slices(
            flops,
            Arc::new(move |inputs, output| {
                for ((y, &a), &b) in output.iter_mut().zip(inputs[0]).zip(inputs[1]) {
                    *y = f(a, b)?;
                }
                Ok(())
            }),
        )
    }

    pub fn ternary<L: Lane>(flops: u64, f: impl Fn(L, L, L) -> L + Send + Sync + 'static) -> Self {
        Self::of_slices(
            flops,
            Arc::new(move |inputs, output| {
                let operands = inputs[0].iter().zip(inputs[1]).zip(inputs[2]);
                for (y, ((&a, &b), &c)) in output.iter_mut().zip(operands) {
                    *y = f(a, b, c);
                }
                Ok(())
            }),
        )
    }

    fn of_slices<L: Lane>(flops: u64, body: Arc<Body<L>>) -> Self {
        Self(Box::new(move |planner, inputs, dtype| {
            let aligned = Aligned::new(planner, inputs, dtype)?;
            aligned.emit(planner, flops, body.clone());
            Ok(aligned.result)
        }))
    }

    pub fn apply(&self, planner: &mut Planner, inputs: &[&View], output: DType) -> Result<View> {
        (self.0)(planner, inputs, output)
    }
}

/// The elements of `view` as another type.
pub fn cast(planner: &mut Planner, view: &View, to: DType) -> Result<View> {
    if view.dtype == to {
        return Ok(view.clone());
    }
    // An integer goes straight to the float, so that it is rounded once.
    let lane = lane_of(if to.is_float() && !view.dtype.is_float() {
        to
    } else {
        view.dtype
    });
    with_lane!(lane, L => Formula::unary::<L>(0, |x| x)).apply(planner, &[view], to)
}
