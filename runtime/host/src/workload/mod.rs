//! What a model is given when no application is: inputs, and the times at which they arrive.

mod arrivals;
mod inputs;

pub use arrivals::Arrivals;
pub use inputs::{input_shapes, sample_inputs};

/// An endless, seeded choice among `samples`, of which there is at least one.
pub fn draws<'a, T>(
    samples: &'a [T],
    model: &str,
    seed: u64,
) -> impl Iterator<Item = &'a T> + use<'a, T> {
    // Not the generator of the arrivals, or a sample would follow from the gap before it.
    let mut random = random(!seed, model);
    std::iter::repeat_with(move || &samples[random.usize(..samples.len())])
}

/// A generator of its own for each name, so that adding a model or an input changes no other's
/// numbers.
fn random(seed: u64, name: &str) -> fastrand::Rng {
    let mix = |state: u64, byte: u8| fastrand::Rng::with_seed(state ^ u64::from(byte)).u64(..);
    fastrand::Rng::with_seed(name.bytes().fold(mix(seed, 0), mix))
}
