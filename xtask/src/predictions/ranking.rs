//! Whether predictions put configs in the order that measurements do.

use super::Outcome;
use crate::rounds::{median, ratios};

/// One config is clearly slower than another if it is in every round, and by this much in the
/// median round.
const CLEARLY: f64 = 1.25;

/// How many pairs measure clearly apart, and those of them that are predicted otherwise.
pub fn check(outcomes: &[Outcome]) -> (usize, Vec<String>) {
    let (mut apart, mut swapped) = (0, Vec::new());
    for slow in outcomes {
        for quick in outcomes {
            let measured = ratios(&slow.measured, &quick.measured);
            if median(&measured) < CLEARLY || measured.iter().any(|&ratio| ratio <= 1.0) {
                continue;
            }
            apart += 1;
            if median(&ratios(&slow.predicted, &quick.predicted)) <= 1.0 {
                let (slow, quick) = (&slow.name, &quick.name);
                swapped.push(format!(
                    "{slow} is slower than {quick}, but not predicted so"
                ));
            }
        }
    }
    (apart, swapped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_clear_differences_must_be_predicted() {
        let outcome = |name: &str, measured: [f64; 3], predicted: f64| Outcome {
            name: name.to_owned(),
            measured: measured.to_vec(),
            predicted: vec![predicted; 3],
        };
        let (apart, swapped) = check(&[
            outcome("quick", [10.0; 3], 10.0),
            outcome("near", [11.0; 3], 9.0),
            outcome("erratic", [9.0, 30.0, 30.0], 9.0),
            outcome("slow", [20.0; 3], 9.5),
        ]);
        assert_eq!(apart, 2);
        assert_eq!(swapped, ["slow is slower than quick, but not predicted so"]);
    }
}
