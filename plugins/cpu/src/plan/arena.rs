//! Laying buffers out in one block, so that those never in use together share bytes.

use std::ops::Range;

use crate::memory::ALIGNMENT;

/// Gives each buffer, a size and the tasks that use it, an offset. Also gives the total size.
///
/// Buffers come in the order of their first use. Each takes the lowest gap that fits, which is
/// likely to be in cache already.
pub fn lay_out(buffers: &[(usize, Range<usize>)]) -> (Vec<usize>, usize) {
    // In order of offset: the bytes of each buffer in use, and when that ends.
    let mut live: Vec<(Range<usize>, usize)> = Vec::new();
    let mut total = 0;
    let offsets = buffers.iter().map(|(bytes, tasks)| {
        live.retain(|&(_, end)| end > tasks.start);
        let (mut offset, mut place) = (0usize, 0);
        while let Some((taken, _)) = live.get(place)
            && offset.saturating_add(*bytes) > taken.start
        {
            (offset, place) = (taken.end, place + 1);
        }
        // A sum too large to allocate stays so, and is refused then.
        let end = offset.saturating_add(bytes.next_multiple_of(ALIGNMENT));
        live.insert(place, (offset..end, tasks.end));
        total = total.max(end);
        offset
    });
    (offsets.collect(), total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_in_use_together_never_overlap() {
        let mut rng = fastrand::Rng::with_seed(1);
        let buffers: Vec<_> = (0..300)
            .map(|i| (rng.usize(1..5000), i / 2..i / 2 + rng.usize(1..9)))
            .collect();
        let (offsets, total) = lay_out(&buffers);
        for (a, b) in (0..300).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let apart =
                offsets[a] + buffers[a].0 <= offsets[b] || offsets[b] + buffers[b].0 <= offsets[a];
            assert!(apart || buffers[b].1.end <= buffers[a].1.start);
        }
        assert!(
            total < 16 * 5056,
            "{total} bytes for at most 16 buffers at once"
        );
    }
}
