//! Taking turns, and the statistics of what was measured in them.

use anyhow::Result;

/// Measures each of `count` things once a round, in an order that reverses every round, and
/// gives each thing's results.
pub fn alternate<T>(
    count: usize,
    rounds: usize,
    mut measure: impl FnMut(usize, usize) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut results: Vec<_> = (0..count).map(|_| Vec::new()).collect();
    for round in 0..rounds {
        for turn in 0..count {
            let thing = if round % 2 == 0 {
                turn
            } else {
                count - 1 - turn
            };
            results[thing].push(measure(thing, round)?);
        }
    }
    Ok(results)
}

/// With interpolation between neighbours, as NumPy's.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let at = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[at.floor() as usize], sorted[at.ceil() as usize]);
    below + (above - below) * at.fract()
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

/// Half the width of a rough 95% interval for the median: the notch of a box plot.
pub fn margin(values: &[f64]) -> f64 {
    1.58 * (quantile(values, 0.75) - quantile(values, 0.25)) / (values.len() as f64).sqrt()
}

/// The ratio in each round.
pub fn ratios(above: &[f64], below: &[f64]) -> Vec<f64> {
    above.iter().zip(below).map(|(a, b)| a / b).collect()
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_reverse_and_results_stay_with_their_thing() {
        let mut clock = 0..;
        let results = alternate(3, 2, |_, _| Ok(clock.next().unwrap())).unwrap();
        assert_eq!(results, [[0, 5], [1, 4], [2, 3]]);
    }

    #[test]
    fn statistics_have_their_usual_values() {
        assert_eq!(median(&[4.0, 1.0, 3.0, 2.0]), 2.5);
        assert_eq!(quantile(&[0.0, 8.0, 4.0], 0.75), 6.0);
        assert!((geometric_mean(&[0.5, 8.0]) - 2.0).abs() < 1e-12);
    }
}
