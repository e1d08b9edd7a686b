//! What a slow device adds to the time to the first answer under `Auto`, which should be nothing.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{Args, Row, load};
use crate::engines::{Engines, MODEL, Setup};
use crate::rounds::{alternate, median, ratios};
use crate::{dist, process};

/// The first answer under `Auto` may take so many times that of `cpu` alone.
const BAR: f64 = 1.2;

/// The first really compiles before it sleeps, and so wants the CPUs.
const SIMULATED: [(&str, &str); 2] = [
    ("simulated", "Simulated(compile_ms: 5000)"),
    ("slow to open", "Simulated(open_ms: 5000)"),
];

pub fn run(args: &Args, engines: &Engines) -> Result<()> {
    let mut devices = Vec::from(SIMULATED.map(|(name, driver)| (name, driver, String::new())));
    match gpu() {
        Ok(library) => devices.push(("gpu", "Gpu()", format!("{library:?}"))),
        Err(error) => println!("`gpu` is left out: {error}"),
    }
    let mut worst = 0.0f64;
    for cpus in args.machines(false)? {
        let cores = cpus.len();
        println!("\nFrom opening the file to the first answer, on {cores} cores, with `cpu` alone");
        println!("and as a multiple of that with Auto([DEVICE, \"cpu\"])");
        let names: String = devices.iter().map(|it| format!("{:>14}", it.0)).collect();
        println!("{:17}{:>10}{names}", "model", "cpu ms");
        for row in args.rows(load::ROWS)? {
            let alone = Setup::ours("cpu", &[(MODEL, &row.path, "")]);
            let others = devices.iter().map(|(name, driver, plugins)| {
                Setup::from_config(name, &config(&row, driver, plugins))
            });
            let setups: Vec<_> = std::iter::once(alone).chain(others).collect();
            let inputs = engines.tensors.inputs(&row.path, row.shape(1))?;
            let times = alternate(setups.len(), args.rounds.into(), |index, _| {
                let mut engine = engines.start(&setups[index], &cpus)?;
                engine.first_answer(&inputs.file)
            })?;
            print!("{:17}{:10.0}", row.label(), median(&times[0]));
            for with_device in &times[1..] {
                let ratio = median(&ratios(with_device, &times[0]));
                worst = worst.max(ratio);
                print!("{ratio:14.2}");
            }
            println!();
        }
    }
    ensure!(worst <= BAR, "a first answer took {worst:.2} times as long");
    Ok(())
}

/// Builds its library, whose loading then counts too. Without an adapter it just loses.
fn gpu() -> Result<PathBuf> {
    const PACKAGE: &str = "coreloom-gpu";
    process::release_plugin(PACKAGE)?;
    let folder = process::target_folder()?.join("release");
    Ok(folder.join(dist::dylib(PACKAGE)))
}

fn config(row: &Row, driver: &str, plugins: &str) -> String {
    format!(
        r#"Host(plugins: [{plugins}], devices: {{"device": (driver: {driver})}},
            models: {{{MODEL:?}: (path: {:?}, run_on: Auto(["device", "cpu"]))}})"#,
        row.path
    )
}
