//! Runs test cases through the public library, in a process that `cargo xtask conformance` can
//! afford to lose. It answers each line of JSON with another.

#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coreloom::{DType, Element, Host, Tensor, f16, npy};
use serde::Deserialize;
use serde_json::json;

/// ONNX's own runner has the same relative bound. Its absolute one, 1e-7, lies under the rounding
/// of float32 sums whose terms cancel.
const RELATIVE: f64 = 1e-3;
const ABSOLUTE: f64 = 1e-5;
/// Two steps between neighbouring float16s.
const RELATIVE_FLOAT16: f64 = 2e-3;

const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Deserialize)]
struct Case {
    /// A config file with one model, named `model`.
    config: PathBuf,
    inputs: PathBuf,
    expected: PathBuf,
}

fn main() -> Result<()> {
    let (progress, watchdog) = mpsc::channel();
    thread::spawn(move || watch(&watchdog));
    let mut out = io::stdout();
    writeln!(out, "{{}}")?;
    for line in io::stdin().lines() {
        progress.send(true)?;
        let (outcome, detail) = judge(&serde_json::from_str(&line?)?)?;
        progress.send(false)?;
        writeln!(out, "{}", json!({"outcome": outcome, "detail": detail}))?;
    }
    Ok(())
}

/// Ends the process if a case hangs. It is told whenever one starts or ends.
fn watch(progress: &mpsc::Receiver<bool>) {
    let mut is_busy = false;
    loop {
        match progress.recv_timeout(PATIENCE) {
            Ok(now) => is_busy = now,
            Err(RecvTimeoutError::Timeout) if is_busy => std::process::abort(),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

fn judge(case: &Case) -> Result<(&'static str, String)> {
    let host = match Host::from_file(&case.config) {
        Ok(host) => host,
        Err(error) if is_refusal(&error.to_string()) => return Ok(("refused", error.to_string())),
        Err(error) => return Ok(("failed", error.to_string())),
    };
    let outputs = match host.model("model")?.run(&npy::read_npz(&case.inputs)?) {
        Ok(outputs) => outputs,
        // The interpreter can refuse a huge int64 only once it sees it.
        Err(error) if error.to_string().contains("does not fit in the 32 bits") => {
            return Ok(("refused", error.to_string()));
        }
        Err(error) => return Ok(("failed", error.to_string())),
    };
    Ok(
        match compare_all(|name| outputs.get(name), &case.expected) {
            Ok(()) => ("passed", String::new()),
            Err(difference) => ("wrong", format!("{difference:#}")),
        },
    )
}

/// Only the partitioner's verdict counts. A device that takes a node and then cannot compile it
/// has kept that node from the next device.
fn is_refusal(message: &str) -> bool {
    message.contains("remedy: ") && !message.contains("panicked")
}

fn compare_all<'a>(found: impl Fn(&str) -> Option<&'a Tensor<'static>>, file: &Path) -> Result<()> {
    for (name, expected) in npy::read_npz(file)? {
        let found = found(&name).with_context(|| format!("there is no output {name:?}"))?;
        compare(found, &expected).with_context(|| format!("output {name:?}"))?;
    }
    Ok(())
}

fn compare(found: &Tensor, expected: &Tensor) -> Result<()> {
    let is_alike = (found.dtype(), found.shape()) == (expected.dtype(), expected.shape());
    ensure!(is_alike, "it is {found:?}, not {expected:?}");
    match expected.dtype() {
        DType::F16 => compare_floats::<f16>(found, expected, RELATIVE_FLOAT16),
        DType::F32 => compare_floats::<f32>(found, expected, RELATIVE),
        DType::F64 => compare_floats::<f64>(found, expected, RELATIVE),
        dtype => {
            let [ours, theirs] = [found, expected].map(|it| it.as_bytes().chunks(dtype.size()));
            match ours.zip(theirs).enumerate().find(|(_, (a, b))| a != b) {
                Some((at, (a, b))) => bail!("element {at} has the bytes {a:?}, not {b:?}"),
                None => Ok(()),
            }
        }
    }
}

fn compare_floats<T: Element + Into<f64>>(
    found: &Tensor,
    expected: &Tensor,
    relative: f64,
) -> Result<()> {
    let pairs = found.as_slice::<T>()?.iter().zip(expected.as_slice::<T>()?);
    for (at, (&found, &expected)) in pairs.enumerate() {
        let (found, expected): (f64, f64) = (found.into(), expected.into());
        let is_close = match expected.is_finite() {
            true => (found - expected).abs() <= ABSOLUTE + relative * expected.abs(),
            false => found == expected || (found.is_nan() && expected.is_nan()),
        };
        ensure!(is_close, "element {at} is {found}, not {expected}");
    }
    Ok(())
}
