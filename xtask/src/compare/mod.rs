//! `cargo xtask compare`: times coreloom beside ONNX Runtime and OpenVINO.
//!
//! A machine's speed drifts, so engines take short turns, and only ratios within a round count.

mod auto;
mod contest;
mod load;
mod overhead;
mod scaling;
mod serving;
pub mod solo;

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::assets::{self, REFERENCE_MODELS};
use crate::engines::{self, Engines};

#[derive(clap::Args)]
pub struct Args {
    /// What to compare
    #[arg(default_value = "solo")]
    parts: Vec<Part>,
    /// Only these rows: a reference model or an .onnx file, and optionally tokens, as minilm:16
    #[arg(long, short, value_delimiter = ',', value_name = "MODEL[:TOKENS]")]
    model: Vec<String>,
    /// On how many cores [default: all, and for solo, avx2 and serving also one]
    #[arg(long, short, value_delimiter = ',')]
    cores: Vec<usize>,
    /// How many turns each engine gets, except in the contest
    #[arg(long, short, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Try only the settings that are usually a peer's best
    #[arg(long, short)]
    quick: bool,
    /// How many requests each set-up of the contest gets
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    requests: u32,
    /// Only these set-ups of the contest
    #[arg(long, value_delimiter = ',')]
    setup: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The latency of one model alone
    Solo,
    /// The same with AVX2 only, against OpenVINO
    Avx2,
    /// Time to the first answer, peak memory, and the cost of a new sequence length
    Load,
    /// What a slow device adds to the time to the first answer under Auto
    Auto,
    /// Requests a second in each engine's throughput mode
    Throughput,
    /// How time and memory grow with the batch and the sequence length
    Scaling,
    /// An interactive model beside a batch model
    Contest,
    /// An empty loop and GELU on a pool, against rayon and OpenMP
    Loops,
    /// What a request, an idle host and 1,000 loaded models cost
    Overhead,
    /// What serving adds to a request, and how it bears ten times its capacity
    Serving,
    /// All of these
    All,
}

pub fn run(args: Args) -> Result<()> {
    type Run = fn(&Args, &Engines) -> Result<()>;
    let parts: &[(Part, Run)] = &[
        (Part::Solo, solo::latency),
        (Part::Avx2, solo::latency_with_avx2),
        (Part::Load, load::run),
        (Part::Auto, auto::run),
        (Part::Throughput, solo::throughput),
        (Part::Scaling, scaling::run),
        (Part::Contest, contest::run),
        (Part::Loops, overhead::loops),
        (Part::Overhead, overhead::requests),
        (Part::Serving, serving::run),
    ];
    let engines = Engines::new()?;
    for (part, run) in parts {
        if args.parts.contains(part) || args.parts.contains(&Part::All) {
            run(&args, &engines)?;
        }
    }
    Ok(())
}

/// A model, and for text its sequence length.
struct Row {
    model: String,
    path: PathBuf,
    tokens: Option<usize>,
}

impl Row {
    fn parse(text: &str) -> Result<Self> {
        let (model, tokens) = match text.rsplit_once(':') {
            Some((model, tokens)) => (model, Some(tokens.parse()?)),
            None => (text, None),
        };
        let path = match REFERENCE_MODELS.contains(&model) {
            true => assets::model(model)?,
            false => std::path::absolute(model)?,
        };
        ensure!(
            path.is_file(),
            "{model} is no file, nor one of {REFERENCE_MODELS:?}"
        );
        let model = path.file_stem().unwrap_or_default().display().to_string();
        Ok(Self {
            model,
            path,
            tokens,
        })
    }

    fn label(&self) -> String {
        let tokens = self.tokens.map(|tokens| format!(":{tokens}"));
        format!("{}{}", self.model, tokens.unwrap_or_default())
    }

    fn shape(&self, batch: usize) -> engines::Shape {
        engines::Shape::new(batch, self.tokens.unwrap_or(128))
    }
}

impl Args {
    /// The `usual` rows of a part, or those that the user chose.
    fn rows(&self, usual: &[&str]) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for chosen in &self.model {
            let is_chosen = |row: &&&str| row.split(':').next() == Some(chosen);
            match usual.iter().filter(is_chosen).collect::<Vec<_>>() {
                lengths if lengths.is_empty() => rows.push(chosen.as_str()),
                lengths => rows.extend(lengths),
            }
        }
        let rows = if rows.is_empty() { usual } else { &rows };
        rows.iter().map(|row| Row::parse(row)).collect()
    }

    /// The CPUs for each number of cores that the user chose, or else for all cores.
    fn machines(&self, also_one_core: bool) -> Result<Vec<Vec<usize>>> {
        let all = engines::cores()?;
        let counts = match &self.cores[..] {
            [] if also_one_core && all.len() > 1 => vec![1, all.len()],
            [] => vec![all.len()],
            chosen => chosen.to_vec(),
        };
        let first = |count| {
            let most = all.len();
            ensure!(
                (1..=most).contains(&count),
                "--cores must be from 1 to {most}"
            );
            Ok(all[..count].to_vec())
        };
        counts.into_iter().map(first).collect()
    }
}
