//! MiniLM, asked at random moments, beside a ResNet-50 that runs flat out.

use std::path::Path;

use anyhow::{Result, ensure};

use super::Args;
use super::rounds::{alternate, median, quantile};
use crate::assets;
use crate::engines::{BATCH, Contest, Effort, Engines, Inputs, Library, MODEL, Peer, Setup, Shape};

const REQUESTS_A_ROUND: usize = 25;
/// The set-up that the others' latencies are measured against.
const BASELINE: &str = "coreloom-alone";
/// The set-up whose capacity sets the rate.
const PACEMAKER: &str = "ort-alone";

struct Entrant {
    setup: Setup,
    meaning: &'static str,
    has_batch: bool,
}

pub fn run(args: &Args, engines: &Engines) -> Result<()> {
    let (minilm, resnet) = (assets::model("minilm")?, assets::model("resnet50")?);
    let text = engines.tensors.inputs(&minilm, Shape::new(1, 128))?.file;
    let image = engines.tensors.inputs(&resnet, Shape::new(1, 0))?;
    for cpus in args.machines(false)? {
        let mut entrants = our_entrants(&minilm, &resnet, cpus.len());
        entrants.extend(peer_entrants(&minilm, &resnet, &image, &cpus));
        let rate = capacity(engines, &entrants, &text, &cpus)? / 4.0;
        choose(&mut entrants, &args.setup)?;
        let rounds = arrivals(args.requests as usize, rate);
        let minutes = ((entrants.len() * args.requests as usize) as f64 / rate / 60.0).ceil();
        println!(
            "\nThe contest on {} cores, about {minutes} min: {} requests for minilm:128 at \
             {rate:.1} a second,\na quarter of ONNX Runtime's capacity, beside resnet50 flat out",
            cpus.len(),
            args.requests
        );

        let mut running = Vec::new();
        for entrant in &entrants {
            let mut engine = engines.open(&entrant.setup, &cpus)?;
            let batch = entrant.has_batch.then_some(image.file.as_path());
            engine.contest(&text, batch, &[0.0; 5])?;
            running.push((engine, batch));
        }
        let results = alternate(running.len(), rounds.len(), |index, round| {
            let (engine, batch) = &mut running[index];
            engine.contest(&text, *batch, &rounds[round])
        })?;
        let scores = results
            .iter()
            .map(|results| Score::new(&rounds, results, cpus.len()));
        print(&entrants, &scores.collect::<Vec<_>>());
    }
    Ok(())
}

fn our_entrants(minilm: &Path, resnet: &Path, cores: usize) -> Vec<Entrant> {
    let entrant = |name, meaning, fields: &str, batch: Option<&str>| {
        let mut models = vec![(MODEL, minilm, fields)];
        models.extend(batch.map(|fields| (BATCH, resnet, fields)));
        Entrant {
            setup: Setup::ours(name, &models),
            meaning,
            has_batch: batch.is_some(),
        }
    };
    let lent = format!("place: Reserved(cores: {cores}, lend: true)");
    vec![
        entrant(BASELINE, "MiniLM alone", "priority: High", None),
        entrant(
            "coreloom-priority",
            "High beside Low",
            "priority: High",
            Some("priority: Low"),
        ),
        entrant(
            "coreloom-lend",
            "every core reserved, and lent",
            &lent,
            Some(""),
        ),
        entrant("coreloom-default", "equal priorities", "", Some("")),
    ]
}

fn peer_entrants(minilm: &Path, resnet: &Path, image: &Inputs, cpus: &[usize]) -> Vec<Entrant> {
    use Library::{OnnxRuntime as Ort, OpenVino};
    let pair = [
        Peer::new(minilm, cpus),
        Peer::new(resnet, cpus).fixed(image),
    ];
    let both = |change: &dyn Fn(&mut Peer)| pair.iter().map(|peer| peer.with(change)).collect();
    let entrant = |name, meaning, library, peers: Vec<Peer>| {
        let models: Vec<_> = [MODEL, BATCH].into_iter().zip(peers).collect();
        Entrant {
            setup: Setup::peer(name, library, &models),
            meaning,
            has_batch: models.len() > 1,
        }
    };
    let mut tuned: Vec<_> = both(&|peer| peer.spin = false);
    tuned[1].idle = true;
    let calm = both(&|peer| (peer.pinned, peer.spin) = (false, false));
    let mut entrants = vec![
        entrant(
            "ort-tuned",
            "pinned, no spinning, ResNet-50 under SCHED_IDLE",
            Ort,
            tuned,
        ),
        entrant(PACEMAKER, "MiniLM alone, pinned", Ort, pair[..1].into()),
        entrant(
            "ort-default",
            "the defaults",
            Ort,
            both(&|peer| peer.pinned = false),
        ),
        entrant("ort-nospin", "no spinning", Ort, calm),
        entrant("ov-alone", "MiniLM alone", OpenVino, pair[..1].into()),
        entrant("ov-default", "the defaults", OpenVino, pair.to_vec()),
    ];
    if cpus.len() > 1 {
        let mut halves: Vec<_> = both(&|peer| peer.reserve = true);
        let (low, high) = cpus.split_at(cpus.len() / 2);
        (halves[0].cpus, halves[1].cpus) = (high.into(), low.into());
        entrants.push(entrant(
            "ort-split",
            "half the cores each, pinned",
            Ort,
            halves.clone(),
        ));
        entrants.push(entrant(
            "ov-reserve",
            "half the cores each, reserved",
            OpenVino,
            halves,
        ));
    }
    entrants
}

fn choose(entrants: &mut Vec<Entrant>, chosen: &[String]) -> Result<()> {
    let names: Vec<_> = entrants.iter().map(|it| it.setup.name.clone()).collect();
    for name in chosen {
        ensure!(
            names.contains(name),
            "{name} is none of {}",
            names.join(", ")
        );
    }
    entrants.retain(|it| chosen.is_empty() || chosen.contains(&it.setup.name));
    Ok(())
}

/// Requests a second.
fn capacity(engines: &Engines, entrants: &[Entrant], text: &Path, cpus: &[usize]) -> Result<f64> {
    let pacemaker = entrants.iter().find(|it| it.setup.name == PACEMAKER);
    let mut engine = engines.open(&pacemaker.expect("it is listed").setup, cpus)?;
    let effort = Effort {
        untimed: 3,
        least: 60,
        seconds: 0.0,
    };
    Ok(1e3 / median(&engine.time(MODEL, text, effort)?[0]))
}

/// For each round, the seconds at which requests are due: a seeded Poisson process.
fn arrivals(requests: usize, rate: f64) -> Vec<Vec<f64>> {
    let mut random = fastrand::Rng::with_seed(1);
    let gaps: Vec<_> = (0..requests)
        .map(|_| -(1.0 - random.f64()).ln() / rate)
        .collect();
    let add_up = |gaps: &[f64]| {
        (1..=gaps.len())
            .map(|end| gaps[..end].iter().sum())
            .collect()
    };
    gaps.chunks(REQUESTS_A_ROUND).map(add_up).collect()
}

struct Score {
    p50_ms: f64,
    p99_ms: f64,
    batches_a_second: f64,
    /// The batch model's share of the CPU time that the other left.
    leftover_share: Option<f64>,
}

impl Score {
    fn new(rounds: &[Vec<f64>], results: &[Contest], cores: usize) -> Self {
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

fn print(entrants: &[Entrant], scores: &[Score]) {
    println!("set-up               p50 ms   p99 ms  p50/alone  p99/alone  resnet50/s  of CPU left");
    let alone = entrants.iter().position(|it| it.setup.name == BASELINE);
    let alone = alone.map(|index| &scores[index]);
    let cell = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.2}"));
    for (entrant, score) in entrants.iter().zip(scores) {
        println!(
            "{:18}{:9.1}{:9.1}{:>11}{:>11}{:>12}{:>13}  {}",
            entrant.setup.name,
            score.p50_ms,
            score.p99_ms,
            cell(alone.map(|alone| score.p50_ms / alone.p50_ms)),
            cell(alone.map(|alone| score.p99_ms / alone.p99_ms)),
            cell(entrant.has_batch.then_some(score.batches_a_second)),
            cell(score.leftover_share.filter(|_| entrant.has_batch)),
            entrant.meaning,
        );
    }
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
