//! Keeps one host busy with random requests, cancellations, reloads and device faults, and checks
//! its answers and what it holds of the system.

mod callers;
mod configs;
mod footprint;
mod problems;

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coreloom::{Config, Host};
use fastrand::Rng;

use callers::Ledger;
use footprint::Footprint;
use problems::Problems;

/// Every model is unloaded after each period, which makes their footprints comparable.
const PERIODS: u32 = 10;
const CALLERS: usize = 4;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [seconds, seed, text, images] = &args[..] else {
        bail!("this is started by `cargo xtask soak`");
    };
    let period = Duration::try_from_secs_f64(seconds.parse()?)? / PERIODS;
    let mut random = Rng::with_seed(seed.parse()?);
    let folder = tempfile::tempdir()?;
    let problems = Problems::new(Path::new(text), Path::new(images), folder.path())?;
    let host = Host::new(Config::new())?;

    println!("period   answers  reloads  peak MiB  then: MiB  heap MiB  threads  descriptors");
    let (ledger, mut footprints) = (Ledger::default(), Vec::new());
    for number in 1..=PERIODS {
        let reloads = run_period(&host, &problems, &ledger, period, &mut random)?;
        host.reload(Config::new())?;
        let left = Footprint::settled(&host)?;
        println!(
            "{number:6}{:10}{reloads:9}{left}",
            ledger.answered.load(Relaxed)
        );
        footprints.push(left);
    }
    ledger.conclude()?;
    footprint::check_level(&footprints)
}

/// Changes the config at random moments while the callers work, and says how often it did.
fn run_period(
    host: &Host,
    problems: &Problems,
    ledger: &Ledger,
    period: Duration,
    random: &mut Rng,
) -> Result<usize> {
    let reload = |random: &mut Rng| {
        let text = configs::random(problems, random);
        host.reload(text.parse()?).context(text)
    };
    reload(random)?;
    let end = Instant::now() + period;
    thread::scope(|scope| {
        let spawn = |_| {
            let random = random.fork();
            scope.spawn(move || callers::call_until(end, host, problems, ledger, random))
        };
        let callers = Vec::from_iter((0..CALLERS).map(spawn));
        let mut reloads = 1;
        while Instant::now() < end {
            thread::sleep(Duration::from_millis(random.u64(..2000)));
            reload(random)?;
            reloads += 1;
        }
        for caller in callers {
            caller.join().expect("a caller panicked")?;
        }
        for model in host.models() {
            let statistics = model.statistics()?;
            ensure!(statistics.queued == 0, "{} still has a queue", model.name());
        }
        Ok(reloads)
    })
}
