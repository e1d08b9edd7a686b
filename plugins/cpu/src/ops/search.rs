//! Operators that find positions: of the extremes, of the greatest few, of what is not zero.

use coreloom_abi::{DType, Result};

use super::along::Along;
use super::args::{ensure, number, single};
use super::formula::{Formula, Reader, cast};
use super::gather::{self, Places};
use super::lanes::{Lane, lane_of, with_lane};
use super::{Site, axis};
use crate::plan::{Cost, Operator, Planner, View};

/// `ArgMax` and `ArgMin`.
pub fn arg_extreme(site: &mut Site<'_>) -> Result<Operator> {
    let (node, lane) = (site.node, lane_of(site.dtype(0)?));
    let (along, keep) = (node.int_or("axis", 0)?, node.flag_or("keepdims", true)?);
    let (greatest, last) = (node.is("ArgMax"), node.flag_or("select_last_index", false)?);
    single(move |planner, inputs| {
        let input = cast(planner, inputs.at(0)?, lane)?;
        let axis = axis(along, input.rank())?;
        let along = Along::new(planner, &input, axis)?;
        let (output, result) = along.output(planner, DType::I64, 1)?;
        ensure!(along.len > 0 || output.is_empty(), "axis {axis} is empty");
        with_lane!(lane, L => find_extremes::<L>(planner, along, &output, greatest, last));
        Ok(if keep { result } else { result.index(axis, 0) })
    })
}

fn find_extremes<L: Lane>(
    planner: &mut Planner,
    along: Along,
    output: &View,
    greatest: bool,
    last: bool,
) {
    let Along {
        input, len, inner, ..
    } = along;
    planner.fill(
        output,
        1,
        Cost::new(64 * input.len() as u64, input.bytes()),
        move |buffers, lines, output| {
            let input = buffers.read::<L>(&input);
            for (line, output) in lines.zip(output) {
                let entries = input[line / inner * len * inner + line % inner..]
                    .iter()
                    .step_by(inner)
                    .take(len);
                let mut best = (0, if greatest { L::LEAST } else { L::GREATEST });
                for (position, &x) in (0i64..).zip(entries) {
                    if (if greatest { x > best.1 } else { x < best.1 }) || last && x == best.1 {
                        best = (position, x);
                    }
                }
                *output = best.0;
            }
            Ok(())
        },
    );
}

pub fn top_k(site: &mut Site<'_>) -> Result<Operator> {
    let (node, lane) = (site.node, lane_of(site.dtype(0)?));
    let stated = site
        .input(1)
        .is_none()
        .then(|| site.required_int("k"))
        .transpose()?;
    let (along, largest) = (node.int_or("axis", -1)?, node.flag_or("largest", true)?);
    Ok(Box::new(move |planner, inputs| {
        let input = inputs.at(0)?;
        let k = stated.map_or_else(|| number(planner, inputs.at(1)?), Ok)?;
        let (axis, last) = (axis(along, input.rank())?, input.rank() - 1);
        ensure!(
            (0..=input.shape[axis] as i64).contains(&k),
            "cannot take {k} of {}",
            input.shape[axis]
        );
        let rows = input.move_axis(axis, last);
        let lanes = cast(planner, &rows, lane)?;
        let (lanes, shape) = (
            planner.dense(&lanes)?,
            [&rows.shape[..last], &[k as usize]].concat(),
        );
        let indices = planner.tensor(DType::I64, &shape)?;
        with_lane!(lane, L => rank_rows::<L>(planner, lanes, &indices, largest));
        let values = gather::read(planner, &rows, Places::of_elements(&rows, &indices, last)?)?;
        Ok([values, indices]
            .map(|view| view.move_axis(last, axis))
            .into())
    }))
}

fn rank_rows<L: Lane>(planner: &mut Planner, input: View, output: &View, largest: bool) {
    let (len, k) = (
        input.shape[input.rank() - 1],
        output.shape[output.rank() - 1],
    );
    let cost = Cost::new(
        128 * input.len() as u64 + 2048 * output.len() as u64,
        input.bytes(),
    );
    let flip = if largest { u64::MAX } else { 0 };
    planner.fill(output, k.max(1), cost, move |buffers, rows, output| {
        let mut best = Vec::new();
        for (row, output) in rows.zip(output.chunks_exact_mut(k)) {
            // Candidates gather until there are plenty; the best of them then set the bar.
            let mut bar = u64::MAX;
            best.clear();
            for (position, &x) in (0i64..).zip(&buffers.read::<L>(&input)[row * len..][..len]) {
                if sort_key(x) ^ flip <= bar {
                    best.push((sort_key(x) ^ flip, position));
                    if best.len() == 2 * k + 32 {
                        bar = keep_least(&mut best, k);
                    }
                }
            }
            keep_least(&mut best, k);
            best.sort_unstable();
            output
                .iter_mut()
                .zip(&best)
                .for_each(|(to, &(_, position))| *to = position);
        }
        Ok(())
    });
}

/// Gives the greatest key that is kept.
fn keep_least(entries: &mut Vec<(u64, i64)>, count: usize) -> u64 {
    let (key, _) = *entries.select_nth_unstable(count - 1).1;
    entries.truncate(count);
    key
}

/// An integer that sorts as `x` does, with NaN last.
fn sort_key<L: Lane>(x: L) -> u64 {
    const SIGN: u64 = 1 << 63;
    match L::DTYPE {
        DType::U64 => x.cast(),
        DType::I64 => x.cast::<u64>() ^ SIGN,
        _ if x.is_nan() => u64::MAX,
        _ => {
            // Adding 0 makes the two zeros one.
            let bits = (x.cast::<f64>() + 0.0).to_bits();
            if bits & SIGN == 0 { bits | SIGN } else { !bits }
        }
    }
}

/// The row-major positions of the elements that are not 0. How many there are decides later shapes,
/// so planning finds them, as a bit for each element. The list is made within the memory budget.
fn true_positions(planner: &mut Planner, view: &View) -> Result<View> {
    const MAX_LEN: usize = 1 << 28;
    ensure!(
        view.len() <= MAX_LEN,
        "it has {} elements to search; the limit is {MAX_LEN}",
        view.len()
    );
    let (buffers, reader) = (planner.known_buffers(view)?, Reader::new(view));
    // For each word: its bits, and how many are set before it.
    let (mut words, mut count, mut spare) = (Vec::new(), 0, [0f64; 256]);
    for start in (0..view.len()).step_by(spare.len()) {
        let block = reader.read(buffers, start..view.len().min(start + 256), &mut spare);
        for elements in block.chunks(64) {
            let bits = elements
                .iter()
                .rfold(0, |bits, x| bits << 1 | u64::from(x.is_true()));
            words.push((bits, count));
            count += bits.count_ones() as usize;
        }
    }
    let output = planner.tensor(DType::I64, &[count])?;
    let cost = Cost::new(32 * (count + words.len()) as u64, output.bytes());
    planner.fill(&output, 1, cost, move |_, entries, output: &mut [i64]| {
        let first = words.partition_point(|&(_, before)| before <= entries.start) - 1;
        let (mut skip, mut output) = (entries.start - words[first].1, output.iter_mut());
        for (start, &(mut bits, _)) in (64 * first as i64..).step_by(64).zip(&words[first..]) {
            (0..std::mem::take(&mut skip)).for_each(|_| bits &= bits - 1);
            while bits != 0 {
                let Some(position) = output.next() else {
                    return Ok(());
                };
                *position = start + i64::from(bits.trailing_zeros());
                bits &= bits - 1;
            }
        }
        Ok(())
    });
    Ok(output)
}

pub fn non_zero(site: &mut Site<'_>) -> Result<Operator> {
    site.dtype(0)?;
    let coordinate = Formula::ternary(800, |position: i64, stride, size| position / stride % size);
    single(move |planner, inputs| {
        let input = inputs.at(0)?;
        let (positions, shape) = (true_positions(planner, input)?, [input.rank(), 1]);
        let sizes: Vec<_> = input.shape.iter().map(|&size| size as i64).collect();
        let strides: Vec<i64> = (1..=sizes.len())
            .map(|next| sizes[next..].iter().product())
            .collect();
        let (strides, sizes) = (
            planner.constant(&shape, &strides)?,
            planner.constant(&shape, &sizes)?,
        );
        coordinate.apply(planner, &[&positions, &strides, &sizes], DType::I64)
    })
}

pub fn compress(site: &mut Site<'_>) -> Result<Operator> {
    site.require_inputs(2)?;
    let along = site.node.int("axis")?;
    single(move |planner, inputs| {
        let (input, positions) = (inputs.at(0)?, true_positions(planner, inputs.at(1)?)?);
        let (input, axis) = match along {
            Some(along) => (input.clone(), axis(along, input.rank())?),
            None => (planner.reshape(input, &[input.len()])?, 0),
        };
        gather::take(planner, &input, axis, &positions)
    })
}
