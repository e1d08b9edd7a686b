//! How time and memory grow with the batch and with the sequence length.

use anyhow::Result;

use super::{Args, Row, load};
use crate::engines::{Effort, Engines, MODEL, Shape};
use crate::rounds::{alternate, median, ratios};

const BATCHES: [usize; 4] = [1, 2, 5, 10];
const LENGTHS: [usize; 4] = [51, 128, 256, 512];

/// One size of a request: how many rows or tokens, and a number in proportion to its arithmetic.
struct Size {
    count: usize,
    shape: Shape,
    arithmetic: usize,
}

pub fn run(args: &Args, engines: &Engines) -> Result<()> {
    for cpus in args.machines(false)? {
        for row in args.rows(&["resnet50", "minilm:128"])? {
            let table = |unit, sizes: &[Size]| {
                let (model, cores) = (&row.model, cpus.len());
                println!("\nGrowth of {model} with its {unit}, on {cores} cores");
                measure(args, engines, &row, &cpus, sizes).map(|it| print(unit, sizes, &it))
            };
            let by_batch = BATCHES.map(|count| Size {
                count,
                shape: row.shape(count),
                arithmetic: count,
            });
            table("batch", &by_batch)?;
            let width = match row.model.as_str() {
                "minilm" | "minilm-int8" => 384,
                "bert-base" => 768,
                _ => continue,
            };
            // For n tokens of width w, a layer takes 24nw² for its weights and 4n²w for attention.
            let by_length = LENGTHS.map(|count| Size {
                count,
                shape: Shape::new(1, count),
                arithmetic: count * (6 * width + count),
            });
            table("tokens", &by_length)?;
        }
    }
    Ok(())
}

/// What one engine took for each size.
struct Growth {
    /// In each round.
    ms: Vec<Vec<f64>>,
    peak_mib: Vec<f64>,
}

fn measure(
    args: &Args,
    engines: &Engines,
    row: &Row,
    cpus: &[usize],
    sizes: &[Size],
) -> Result<Vec<Growth>> {
    let inputs = sizes
        .iter()
        .map(|size| engines.tensors.inputs(&row.path, size.shape));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let (mut running, mut peaks) = (Vec::new(), Vec::new());
    for setup in load::setups(row, cpus) {
        let mut engine = engines.open(&setup, cpus)?;
        for inputs in &inputs {
            engine.child.reset_peak()?;
            engine.time(MODEL, &inputs.file, Effort::ONE_REQUEST)?;
            peaks.push(engine.child.peak_mib()?);
        }
        running.push(engine);
    }
    let effort = Effort {
        untimed: 1,
        least: 1,
        seconds: 0.1,
    };
    let times = alternate(peaks.len(), args.rounds.into(), |index, _| {
        let (engine, size) = (index / sizes.len(), index % sizes.len());
        Ok(median(
            &running[engine].time(MODEL, &inputs[size].file, effort)?[0],
        ))
    })?;
    let each_engine = times.chunks(sizes.len()).zip(peaks.chunks(sizes.len()));
    Ok(Vec::from_iter(each_engine.map(|(ms, peak_mib)| Growth {
        ms: ms.into(),
        peak_mib: peak_mib.into(),
    })))
}

fn print(unit: &str, sizes: &[Size], growths: &[Growth]) {
    println!(
        "Time keeps to the arithmetic at 1 or less, and memory to the tensors while its column is level."
    );
    let titles = [
        "milliseconds",
        "time over arithmetic",
        "peak MiB for each one more",
    ];
    println!(
        "      {}",
        titles.map(|title| format!("{title:>30}")).concat()
    );
    println!("{unit:6}{}", "  coreloom       ORT  OpenVINO".repeat(3));
    let cells = |cell: &dyn Fn(&Growth) -> f64| {
        String::from_iter(growths.iter().map(|it| format!("{:10.2}", cell(it))))
    };
    for (step, size) in sizes.iter().enumerate() {
        print!("{:6}{}", size.count, cells(&|it| median(&it.ms[step])));
        if step > 0 {
            let work = size.arithmetic as f64 / sizes[0].arithmetic as f64;
            let added = (size.count - sizes[0].count) as f64;
            let time = cells(&|it| median(&ratios(&it.ms[step], &it.ms[0])) / work);
            let memory = cells(&|it| (it.peak_mib[step] - it.peak_mib[0]) / added);
            print!("{time}{memory}");
        }
        println!();
    }
}
