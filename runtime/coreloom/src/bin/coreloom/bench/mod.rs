//! `coreloom bench`: all the models at once, under their traffic.

mod subject;
mod traffic;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coreloom::{Config, CpuId, Detail, Host, Recording};
use coreloom_host::report::{Report, Trace};

use crate::Format;
use subject::Subject;
use traffic::Log;

#[derive(clap::Args)]
pub struct Args {
    /// A RON file, or a bare .onnx path or hf:// name
    config: PathBuf,
    /// For how long requests are sent
    #[arg(long, value_name = "N", default_value = "5", value_parser = parse_seconds)]
    seconds: Duration,
    /// The shape of an input, in place of the `shapes` and `samples` of each model that has it
    #[arg(long, value_name = "NAME=1x128", value_parser = parse_shape)]
    shape: Vec<(String, Vec<usize>)>,
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// Also show where a request's time goes, by operator and by step
    #[arg(long)]
    profile: bool,
    /// Write a timeline of each CPU and of the requests, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

pub fn run(args: Args, out: &mut dyn Write) -> Result<()> {
    let config = Config::from_file(&args.config)?;
    ensure!(!config.models.is_empty(), "the config has no model");
    let host = Host::new(config)?;
    let subjects = Subject::prepare_all(&host, &args.shape)?;
    let cannot_write = |path: &PathBuf| format!("cannot write {}", path.display());
    let create = |path| File::create(path).with_context(|| cannot_write(path));
    let trace_file = args.trace.as_ref().map(create).transpose()?;
    if args.format == Format::Text {
        writeln!(out, "{}", host.plan())?;
        for subject in &subjects {
            writeln!(out, "{subject}")?;
        }
        writeln!(out, "\nrunning for {:?}\n", args.seconds)?;
    }

    let (report, measured) = measure(&host, &subjects, &args)?;
    if let (Some(path), Some(file)) = (&args.trace, trace_file) {
        write_trace(file, &subjects, &measured).with_context(|| cannot_write(path))?;
    }
    let text = match args.format {
        Format::Text => report.to_string(),
        Format::Json => serde_json::to_string_pretty(&report)? + "\n",
    };
    Ok(out.write_all(text.as_bytes())?)
}

/// What a run left behind, for each subject.
struct Measured {
    start: Instant,
    records: Vec<(Log, Recording)>,
}

fn measure(host: &Host, subjects: &[Subject], args: &Args) -> Result<(Report, Measured)> {
    for Subject { model, .. } in subjects {
        model.reset_statistics();
        match (&args.trace, args.profile) {
            (Some(_), _) => model.record(Detail::Timeline),
            (None, true) => model.record(Detail::Profile),
            (None, false) => {}
        }
    }
    tracing::info!("sending requests for {:?}", args.seconds);
    let (busy_before, start) = (host.busy_time(), Instant::now());
    let window = start..start + args.seconds;
    let logs = traffic::send(host, subjects, &window, args.trace.is_some())?;

    let mut report = Report::default();
    report.seconds = args.seconds.as_secs_f64();
    report.cpu_use = cpu_use(&busy_before, host.busy_time(), start.elapsed());
    let mut records = Vec::new();
    for (subject, log) in subjects.iter().zip(logs) {
        let recording = subject.model.take_recording();
        let mut figures = subject.report(&log, &window)?;
        if args.profile {
            figures.set_profile(recording.profile.clone());
        }
        report.models.insert(subject.model.name().into(), figures);
        records.push((log, recording));
    }
    Ok((report, Measured { start, records }))
}

fn cpu_use(
    before: &BTreeMap<CpuId, Duration>,
    after: BTreeMap<CpuId, Duration>,
    elapsed: Duration,
) -> BTreeMap<CpuId, f64> {
    let share = |(cpu, busy): (CpuId, Duration)| {
        let busy = busy.saturating_sub(before.get(&cpu).copied().unwrap_or_default());
        (cpu, busy.div_duration_f64(elapsed).min(1.0))
    };
    after.into_iter().map(share).collect()
}

fn write_trace(file: File, subjects: &[Subject], measured: &Measured) -> io::Result<()> {
    let since_start =
        |time: &Range<Instant>| time.start - measured.start..time.end - measured.start;
    let mut trace = Trace::new(BufWriter::new(file))?;
    for (subject, (log, recording)) in subjects.iter().zip(&measured.records) {
        let name = subject.model.name();
        for block in &recording.blocks {
            trace.block(block.cpu, name, &block.label, since_start(&block.time))?;
        }
        for request in &log.spans {
            trace.request(name, since_start(request))?;
        }
        if recording.blocks_lost > 0 || log.spans.len() == traffic::MAX_SPANS {
            tracing::warn!("the timeline of {name:?} is full and ends early; use fewer --seconds");
        }
    }
    trace.finish().map(drop)
}

pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    const WEEK: f64 = 7.0 * 24.0 * 3600.0;
    match text.parse() {
        Ok(seconds) if seconds > 0.0 && seconds <= WEEK => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(format!("expected a number above 0 and up to {WEEK}")),
    }
}

/// Also takes a shape as a config or Python writes it, as in `[1, 128]`.
fn parse_shape(text: &str) -> Result<(String, Vec<usize>), String> {
    let expected = || "expected an input's name and its shape, such as input_ids=1x128".to_owned();
    let (name, shape) = text.rsplit_once('=').ok_or_else(expected)?;
    let shape = shape.trim().trim_matches(['[', ']', '(', ')']);
    let sizes = shape.split_terminator(['x', 'X', ',']);
    let sizes: Result<_, _> = sizes.map(|size| size.trim().parse()).collect();
    Ok((name.into(), sizes.map_err(|_| expected())?))
}
