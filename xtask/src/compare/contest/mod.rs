//! MiniLM, asked at random moments, beside a ResNet-50 that runs flat out.

mod entrants;
mod score;

use std::path::Path;

use anyhow::Result;

use super::Args;
use crate::assets;
use crate::engines::{Effort, Engines, MODEL, Shape};
use crate::rounds::{alternate, median};
use entrants::{BASELINE, Entrant, PACEMAKER};
use score::Score;

const REQUESTS_A_ROUND: usize = 25;

pub fn run(args: &Args, engines: &Engines) -> Result<()> {
    let (minilm, resnet) = (assets::model("minilm")?, assets::model("resnet50")?);
    let text = engines.tensors.inputs(&minilm, Shape::new(1, 128))?.file;
    let image = engines.tensors.inputs(&resnet, Shape::new(1, 0))?;
    for cpus in args.machines(false)? {
        let mut entrants = entrants::ours(&minilm, &resnet, cpus.len());
        entrants.extend(entrants::peers(&minilm, &resnet, &image, &cpus));
        let rate = capacity(engines, &entrants, &text, &cpus)? / 4.0;
        entrants::choose(&mut entrants, &args.setup)?;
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
