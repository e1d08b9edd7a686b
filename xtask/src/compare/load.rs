//! What the first use costs: opening a model, and meeting a new sequence length.

use anyhow::Result;

use super::{Args, Row};
use crate::engines::{Effort, Engines, Library, MODEL, Peer, Setup, Shape};
use crate::rounds::{alternate, median, ratios};

pub const ROWS: &[&str] = &[
    "resnet50",
    "resnet18",
    "mobilenetv3",
    "minilm:128",
    "minilm-int8:128",
    "bert-base:128",
];

pub fn run(args: &Args, engines: &Engines) -> Result<()> {
    let rows = args.rows(ROWS)?;
    for cpus in args.machines(false)? {
        println!(
            "\nFrom opening the file to the first answer, on {} cores",
            cpus.len()
        );
        println!(
            "A peer's memory is without Python, NumPy and its own import; ours is the whole process."
        );
        println!("{:17}{:^40}{:^40}", "", "milliseconds", "peak resident MiB");
        let columns = "  coreloom       ORT  OpenVINO  ours/ORT";
        println!("model            {columns}{columns}");
        for row in &rows {
            first_answer(args, engines, row, &cpus)?;
        }
        let texts: Vec<_> = rows.iter().filter(|row| row.tokens.is_some()).collect();
        if !texts.is_empty() {
            println!("\nThe first request of a new length, as a multiple of the next ones");
            println!("model              coreloom       ORT  OpenVINO");
        }
        for row in texts {
            new_lengths(args, engines, row, &cpus)?;
        }
    }
    Ok(())
}

/// Ours, ONNX Runtime and OpenVINO, each ready for any shape.
pub fn setups(row: &Row, cpus: &[usize]) -> [Setup; 3] {
    let peer = [(MODEL, Peer::new(&row.path, cpus))];
    let [ort, openvino] = Library::ALL.map(|library| Setup::peer(library.module(), library, &peer));
    let ours = Setup::ours("coreloom", &[(MODEL, &row.path, "")]);
    [ours, ort, openvino]
}

fn first_answer(args: &Args, engines: &Engines, row: &Row, cpus: &[usize]) -> Result<()> {
    let inputs = engines.tensors.inputs(&row.path, row.shape(1))?;
    let setups = setups(row, cpus);
    let results = alternate(setups.len(), args.rounds.into(), |index, _| {
        let mut engine = engines.start(&setups[index], cpus)?;
        let baseline = match engine.setup.library {
            Some(_) => engine.child.resident_mib()?,
            None => 0.0,
        };
        let ms = engine.first_answer(&inputs.file)?;
        Ok([ms, engine.child.peak_mib()? - baseline])
    })?;
    print!("{:17}", row.label());
    for figure in 0..2 {
        let of = |rounds: &Vec<[f64; 2]>| rounds.iter().map(|round| round[figure]).collect();
        let figures: Vec<Vec<_>> = results.iter().map(of).collect();
        for rounds in &figures {
            print!("{:10.0}", median(rounds));
        }
        print!("{:10.2}", median(&ratios(&figures[0], &figures[1])));
    }
    println!();
    Ok(())
}

fn new_lengths(args: &Args, engines: &Engines, row: &Row, cpus: &[usize]) -> Result<()> {
    let usual = row.shape(1);
    let warm = engines.tensors.inputs(&row.path, usual)?;
    let mut running = Vec::new();
    for setup in setups(row, cpus) {
        let mut engine = engines.open(&setup, cpus)?;
        engine.time(MODEL, &warm.file, Effort::ONE_REQUEST)?;
        running.push(engine);
    }
    let effort = Effort {
        least: 4,
        ..Effort::ONE_REQUEST
    };
    let costs = alternate(running.len(), args.rounds.into(), |index, round| {
        // Shorter and longer by turns, and never the same twice.
        let tokens = match round % 2 {
            0 if usual.tokens > 5 * (round + 1) => usual.tokens - 5 * (round + 1),
            _ => usual.tokens + 5 * (round + 1),
        };
        let new = engines.tensors.inputs(&row.path, Shape::new(1, tokens))?;
        // So that the first request is not also the one that finds the caches cold.
        running[index].time(MODEL, &warm.file, Effort::ONE_REQUEST)?;
        let times = running[index].time(MODEL, &new.file, effort)?.remove(0);
        Ok(times[0] / median(&times[1..]))
    })?;
    let costs: String = costs
        .iter()
        .map(|cost| format!("{:10.2}", median(cost)))
        .collect();
    println!("{:17}{costs}", row.label());
    Ok(())
}
