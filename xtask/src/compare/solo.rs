//! One model alone: its latency and its throughput, against each peer's best settings.

use anyhow::Result;

use super::{Args, Row};
use crate::engines::{Effort, Engine, Engines, Inputs, Library, MODEL, Peer, Setup};
use crate::rounds::{alternate, geometric_mean, median, quantile, ratios};

pub const LATENCY_ROWS: &[&str] = &[
    "resnet50",
    "resnet18",
    "mobilenetv3",
    "minilm:16",
    "minilm:128",
    "minilm-int8:128",
    "bert-base:128",
];
const THROUGHPUT_ROWS: &[&str] = &["resnet50", "minilm:128"];

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Latency,
    Avx2,
    Throughput { batch: usize },
}

pub fn latency(args: &Args, engines: &Engines) -> Result<()> {
    println!("\nLatency of one request, in milliseconds");
    table(args, engines, Mode::Latency)
}

pub fn latency_with_avx2(args: &Args, engines: &Engines) -> Result<()> {
    println!("\nLatency of one request with AVX2 only, in milliseconds");
    table(args, engines, Mode::Avx2)
}

pub fn throughput(args: &Args, engines: &Engines) -> Result<()> {
    for batch in [1, 8] {
        println!("\nThroughput at batch {batch}, in images or texts a second");
        table(args, engines, Mode::Throughput { batch })?;
    }
    Ok(())
}

fn table(args: &Args, engines: &Engines, mode: Mode) -> Result<()> {
    let is_latency = !matches!(mode, Mode::Throughput { .. });
    let rows = args.rows(if is_latency {
        LATENCY_ROWS
    } else {
        THROUGHPUT_ROWS
    })?;
    let mut all = Vec::new();
    for cpus in args.machines(is_latency)? {
        let mut speedups = Vec::new();
        for row in &rows {
            let outcome = race(args, engines, row, &cpus, mode)?;
            if all.is_empty() && speedups.is_empty() {
                println!(
                    "model            cores  coreloom       ORT  OpenVINO  speed-up   quartiles    \
                     error  the faster peer"
                );
            }
            speedups.push(outcome.print(row, cpus.len(), mode));
        }
        let mean = geometric_mean(&speedups);
        println!("geometric mean   {:5}{mean:40.2}", cpus.len());
        all.extend(speedups);
    }
    let (mean, least) = (geometric_mean(&all), quantile(&all, 0.0));
    println!("speed-up over the faster peer: geometric mean {mean:.2}, least {least:.2}");
    Ok(())
}

struct Outcome {
    /// Milliseconds for each request, in each round.
    ours: Vec<f64>,
    peers: Vec<(Setup, Vec<f64>)>,
    /// How far our answer is from the first peer's, since a wrong answer is no race won.
    error: f64,
}

fn race(args: &Args, engines: &Engines, row: &Row, cpus: &[usize], mode: Mode) -> Result<Outcome> {
    let (batch, seconds) = match mode {
        Mode::Throughput { batch } => (batch, 0.6),
        _ => (1, 0.15),
    };
    let inputs = engines.tensors.inputs(&row.path, row.shape(batch))?;
    let setups = setups(args, row, &inputs, cpus, mode);
    let (mut running, mut answers) = (Vec::<Engine>::new(), Vec::new());
    for setup in &setups {
        let (mut engine, answer) = (engines.open(setup, cpus)?, engines.tensors.file("npz"));
        engine.answer(&inputs.file, &answer)?;
        engine.child.wait_until_asleep()?;
        running.push(engine);
        answers.push(answer);
    }
    let error = engines.tensors.distance(&answers[0], &answers[1])?;
    let effort = Effort {
        untimed: 1,
        least: 2,
        seconds,
    };
    let mut times = alternate(running.len(), args.rounds.into(), |index, _| {
        let lanes = running[index].time(MODEL, &inputs.file, effort)?;
        let rate = |lane: &Vec<f64>| lane.len() as f64 / lane.iter().sum::<f64>();
        Ok(match mode {
            Mode::Throughput { .. } => lanes.iter().map(rate).sum::<f64>().recip(),
            _ => median(&lanes[0]),
        })
    })?;
    Ok(Outcome {
        ours: times.remove(0),
        peers: setups.into_iter().skip(1).zip(times).collect(),
        error,
    })
}

/// Ours, and then every setting that may be a peer's best.
fn setups(args: &Args, row: &Row, inputs: &Inputs, cpus: &[usize], mode: Mode) -> Vec<Setup> {
    let streams = matches!(mode, Mode::Throughput { .. });
    let any_shape = Peer::new(&row.path, cpus).with(|peer| peer.streams = streams);
    let fixed = any_shape.clone().fixed(inputs);
    let is_wide = !args.quick && cpus.len() > 1;
    let hint = if streams { "hint: Throughput" } else { "" };
    let mut setups = vec![Setup::ours("coreloom", &[(MODEL, &row.path, hint)])];
    for library in Library::ALL {
        let is_ort = library == Library::OnnxRuntime;
        let mut shapes = vec![("fixed shape", &fixed)];
        // Which of the two suits a text model in ONNX Runtime varies, so even `--quick` tries both.
        if inputs.dimensions.len() > 1 && (is_ort || !args.quick) {
            shapes.push(("any shape", &any_shape));
        }
        let mut threads: Vec<(_, fn(&mut Peer))> = vec![("pinned", |_| {})];
        if is_wide {
            threads.push(("unpinned", |peer| peer.pinned = false));
        }
        if is_wide && streams {
            threads.push(("one stream", |peer| peer.streams = false));
        }
        if is_wide && is_ort && !streams {
            threads.push(("dynamic blocks", |peer| peer.dynamic_blocks = true));
        }
        for (shape, peer) in shapes {
            for (manner, change) in &threads {
                let name = format!("{}, {manner}, {shape}", library.module());
                setups.push(Setup::peer(&name, library, &[(MODEL, peer.with(change))]));
            }
        }
    }
    if mode == Mode::Avx2 {
        // ONNX Runtime has no such switch.
        setups.retain(|setup| setup.library != Some(Library::OnnxRuntime));
        for setup in &mut setups {
            setup.environment = vec![("CORELOOM_MAX_ISA", "avx2"), ("ONEDNN_MAX_CPU_ISA", "AVX2")];
        }
    }
    setups
}

impl Outcome {
    /// Prints the row, and gives its speed-up over the faster peer.
    fn print(&self, row: &Row, cores: usize, mode: Mode) -> f64 {
        let figure = |times: &[f64]| match mode {
            Mode::Throughput { batch } => format!("{:.1}", 1e3 * batch as f64 / median(times)),
            _ => format!("{:.2}", median(times)),
        };
        let best = |libraries: &[Library]| {
            let speedup = |peer: &&(_, Vec<f64>)| median(&ratios(&peer.1, &self.ours));
            let peers = self.peers.iter();
            peers
                .filter(|peer| peer.0.library.is_some_and(|it| libraries.contains(&it)))
                .min_by(|a, b| speedup(a).total_cmp(&speedup(b)))
        };
        let [ort, openvino] =
            Library::ALL.map(|library| best(&[library]).map_or("-".into(), |peer| figure(&peer.1)));
        let (faster, times) = best(&Library::ALL).expect("there is a peer");
        let speedups = ratios(times, &self.ours);
        let [low, speedup, high] = [0.25, 0.5, 0.75].map(|share| quantile(&speedups, share));
        println!(
            "{:17}{cores:5}{:>10}{ort:>10}{openvino:>10}{speedup:10.2}{low:7.2}-{high:.2}{:9.0e}  {}",
            row.label(),
            figure(&self.ours),
            self.error,
            faster.name,
        );
        speedup
    }
}
