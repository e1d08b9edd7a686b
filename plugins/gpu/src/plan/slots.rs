//! Sharing working memory among tensors that are never in use together.
//!
//! Each slot is a buffer of its own, and not a part of one arena: wgpu lets no dispatch have a
//! buffer both read-only and writable, and an adapter limits the size of one.

use std::cmp::Reverse;

use super::{Plan, Storage};

/// Gives a slot to each buffer that has a size.
pub fn assign(plan: &mut Plan, sizes: &[Option<usize>]) {
    let mut needs: Vec<_> = (lifetimes(plan).into_iter().zip(sizes).enumerate())
        .filter_map(|(buffer, (lifetime, size))| Some((lifetime, (*size)?, buffer)))
        .collect();
    // The first buffer of a slot then sets its size, and slots come largest first.
    needs.sort_by_key(|&(_, size, _)| Reverse(size));
    let mut bookings: Vec<Vec<(usize, usize)>> = Vec::new();
    for ((first, last), size, buffer) in needs {
        let is_free = |taken: &Vec<_>| taken.iter().all(|&(from, to)| to < first || last < from);
        let slot = bookings.iter().position(is_free).unwrap_or_else(|| {
            plan.slots.push(size);
            bookings.push(Vec::new());
            bookings.len() - 1
        });
        bookings[slot].push((first, last));
        plan.buffers[buffer] = Storage::Slot(slot);
    }
}

/// When each buffer is first and last used. Uploads are at time 0, and dispatches follow.
fn lifetimes(plan: &Plan) -> Vec<(usize, usize)> {
    let end = plan.dispatches.len() + 1;
    let inputs = plan.inputs.iter().map(|(_, view)| view);
    let early = inputs.chain(plan.faults.iter().map(|faults| &faults.flag));
    let dispatched = (plan.dispatches.iter().zip(1..))
        .flat_map(|(it, time)| it.shader.buffers.iter().map(move |&buffer| (buffer, time)));
    let uses = (early.map(|view| (view.buffer, 0)).chain(dispatched))
        .chain(plan.results().map(|view| (view.buffer, end)));
    let mut lifetimes = vec![(end, 0); plan.buffers.len()];
    for (buffer, time) in uses {
        let (first, last) = &mut lifetimes[buffer.0];
        (*first, *last) = (time.min(*first), time.max(*last));
    }
    lifetimes
}
