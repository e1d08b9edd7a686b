//! Running sums and products.

use coreloom_abi::{DType, Result};

use super::along::Along;
use super::args::{number, single};
use super::formula::cast;
use super::lanes::{Lane, lane_of, with_lane};
use super::{Site, axis};
use crate::plan::{Cost, Operator, Planner, View};

#[derive(Clone, Copy)]
struct Scan {
    multiplies: bool,
    /// Whether an entry's total leaves that entry out.
    exclusive: bool,
    reverse: bool,
}

/// `CumSum` and `CumProd`.
pub fn cumulative(site: &mut Site<'_>) -> Result<Operator> {
    let (node, dtype) = (site.node, site.dtype(0)?);
    site.require_indices(1)?;
    let scan = Scan {
        multiplies: node.is("CumProd"),
        exclusive: node.flag_or("exclusive", false)?,
        reverse: node.flag_or("reverse", false)?,
    };
    single(move |planner, inputs| {
        let axis = axis(number(planner, inputs.at(1)?)?, inputs.at(0)?.rank())?;
        let input = cast(planner, inputs.at(0)?, lane_of(dtype))?;
        let along = Along::new(planner, &input, axis)?;
        let (output, result) = along.output(planner, input.dtype, along.len)?;
        with_lane!(dtype, L => scan.emit::<L>(planner, along, &output));
        cast(planner, &result, dtype)
    })
}

impl Scan {
    fn emit<L: Lane>(self, planner: &mut Planner, along: Along, output: &View) {
        let Along {
            input, len, inner, ..
        } = along;
        let (block, cost) = (
            (len * inner).max(1),
            Cost::new(128 * output.len() as u64, 2 * output.bytes()),
        );
        planner.fill(
            output,
            block,
            cost,
            move |buffers, blocks, output: &mut [L]| {
                let input = buffers.read::<L>(&input)[blocks.start * block..].chunks_exact(block);
                input
                    .zip(output.chunks_exact_mut(block))
                    .for_each(|(input, output)| self.run(input, inner, output));
                Ok(())
            },
        );
    }

    fn run<L: Lane>(self, input: &[L], inner: usize, output: &mut [L]) {
        let place = |turn: usize| {
            if self.reverse {
                input.len() - 1 - turn
            } else {
                turn
            }
        };
        for turn in 0..inner {
            output[place(turn)] = if self.exclusive {
                L::from_bool(self.multiplies)
            } else {
                input[place(turn)]
            };
        }
        for turn in inner..input.len() {
            let (at, before) = (place(turn), place(turn - inner));
            let term = input[if self.exclusive { before } else { at }];
            output[at] = if self.multiplies {
                output[before].times(term)
            } else {
                output[before].plus(term)
            };
        }
    }
}
