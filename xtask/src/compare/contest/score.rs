//! What one set-up's rounds add up to.

use crate::engines::Contest;
use crate::rounds::{median, quantile};

pub struct Score {
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub batches_a_second: f64,
    /// The batch model's share of the CPU time that the other left.
    pub leftover_share: Option<f64>,
}

impl Score {
    pub fn new(rounds: &[Vec<f64>], results: &[Contest], cores: usize) -> Self {
        let (mut latencies, mut seconds, mut batches) = (Vec::new(), 0.0, 0.0);
        for (due, result) in rounds.iter().zip(results) {
            let answers = result.answers.iter().zip(due);
            latencies.extend(answers.map(|(answer, due)| 1e3 * (answer - due)));
            let end = result.answers[result.answers.len() - 1];
            seconds += end;
            batches += finished_by(end, &result.batch_answers);
        }
        let used = |model: usize| -> Option<f64> {
            results.iter().map(|it| Some(it.cpu_seconds?[model])).sum()
        };
        let left = used(0).map(|used| seconds * cores as f64 - used);
        Self {
            p50_ms: median(&latencies),
            p99_ms: quantile(&latencies, 0.99),
            batches_a_second: batches / seconds,
            leftover_share: used(1).zip(left).map(|(used, left)| used / left),
        }
    }
}

/// How many back-to-back requests were done at `end`, with a fraction for the one under way.
fn finished_by(end: f64, answers: &[f64]) -> f64 {
    let starts = std::iter::once(&0.0).chain(answers);
    let share = |(start, answer): (&f64, &f64)| ((end - start) / (answer - start)).clamp(0.0, 1.0);
    starts.zip(answers).map(share).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_score_counts_from_when_requests_were_due_and_up_to_the_last_answer() {
        let result = Contest {
            answers: vec![1.5, 2.0],
            batch_answers: vec![1.0, 3.0],
            cpu_seconds: Some([1.0, 1.5]),
        };
        let score = Score::new(&[vec![1.0, 1.0]], &[result], 2);
        assert_eq!((score.p50_ms, score.batches_a_second), (750.0, 0.75));
        assert_eq!(score.leftover_share, Some(0.5));
    }
}
