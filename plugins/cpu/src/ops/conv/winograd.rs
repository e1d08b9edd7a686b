//! When [`Winograd`]'s method pays.

use coreloom_kernels::Winograd;

use crate::ops::Site;
use crate::ops::window::Window;

/// With fewer tiles in an image, reading the expanded filters takes longer than the method saves.
const LEAST_TILES: usize = 24;

/// With fewer channels, the transforms cost more than the method saves.
const LEAST_CHANNELS: usize = 32;

/// The side of an image whose size the model leaves open, times its channels. Networks halve the
/// one as they double the other.
const USUAL_SIDE_BY_CHANNELS: usize = 56 * 64;

/// The tile for these filters, if any. It takes the memory that the expanded filters need.
pub fn choose(
    site: &mut Site<'_>,
    shape: &[usize],
    groups: usize,
    window: &Window,
) -> Option<Winograd> {
    let &[outputs, channels, 3, 3] = shape else {
        return None;
    };
    let is_plain = groups == 1
        && window
            .strides
            .iter()
            .chain(&window.dilations)
            .all(|&n| n == 1);
    if !is_plain || outputs.min(channels) < LEAST_CHANNELS {
        return None;
    }
    let known = site.input(0)?.shape.as_deref().unwrap_or_default();
    let side = |axis: usize| known.get(axis).and_then(|dim| dim.fixed());
    let sides =
        [2, 3].map(|axis| side(axis).unwrap_or((USUAL_SIDE_BY_CHANNELS / channels).max(14)));
    let extra_bytes = |tile: Winograd| (4 * (tile.points() - 9) * outputs * channels) as u64;
    let tile = [Winograd::Four, Winograd::Two].into_iter().find(|&tile| {
        let [high, wide] = sides.map(|side| side.div_ceil(tile.side()));
        high.saturating_mul(wide) >= LEAST_TILES && extra_bytes(tile) <= site.weights.spare_bytes
    })?;
    site.weights.spare_bytes -= extra_bytes(tile);
    Some(tile)
}
