//! What the kernels' tests share.

use fastrand::Rng;

use crate::Kernels;

/// Seeded floats between -1 and 1.
pub fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

/// Runs the same seeded cases on every instruction set that this CPU has.
pub fn cases(check: impl Fn(Kernels, &mut Rng)) {
    for kernels in Kernels::available() {
        for seed in 0..60 {
            println!("{kernels:?}, seed {seed}");
            check(kernels, &mut Rng::with_seed(seed));
        }
    }
}

/// The tolerance is absolute below 1 and relative above.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: impl IntoIterator<Item = f64>, tolerance: f64) {
    let expected: Vec<_> = expected.into_iter().collect();
    assert_eq!(actual.len(), expected.len());
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let close = (actual as f64 - expected).abs() <= tolerance * expected.abs().max(1.0);
        assert!(close, "element {index} is {actual}, not {expected}");
    }
}

pub fn bytes_of(floats: &[f32]) -> Vec<u8> {
    floats.iter().flat_map(|x| x.to_ne_bytes()).collect()
}
