//! The `simulated` device: an accelerator that is not there, with the delays and faults that its
//! options give it. Its results are real, since the `cpu` device computes them.

#![forbid(unsafe_code)]

mod session;

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::{Duration, Instant};

use coreloom_abi::{
    Adapter, Datasheet, Device, EngineDevice, Error, OnnxModel, Plugin, Refusal, Result, Session,
    Setting, StepDevice,
};
use coreloom_cpu::Cpu;
use serde::Deserialize;

const DAY_MS: f64 = 24.0 * 3600.0 * 1000.0;

/// `Simulated(compile_ms: 2000, run_ms: 1, fault: Fail(after: 100))`.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Simulated {
    open_ms: f64,
    compile_ms: f64,
    run_ms: f64,
    upload_ms: f64,
    concurrency: Option<NonZeroUsize>,
    best_batch: Option<NonZeroUsize>,
    fault: Option<Fault>,
}

/// Runs are counted for each compiled model, so compiling again cures it for as many more.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
enum Fault {
    Absent,
    Compile,
    Fail { after: u64 },
    Hang { after: u64 },
    Wrong { by: f32 },
}

impl Plugin for Simulated {
    const NAME: &str = "Simulated";
    const SUMMARY: &str = "an accelerator that is not there, for tests and trials";
    const OPTIONS: &str = "\
open_ms: the time that finding its adapter takes; 0 by default
compile_ms: the least time that compiling takes; 0 by default
run_ms: the least time that a run takes; 0 by default
upload_ms: what a run takes more unless all its inputs are on the device; 0 by default
concurrency: how many runs it takes at once under Throughput; 1 by default
best_batch: the rows beyond which a batch gains nothing; no limit by default
fault: Absent, Compile, Fail(after: runs), Hang(after: runs) or Wrong(by: amount)";

    fn open(&mut self, _: &Path) -> Result<()> {
        for (name, ms) in [
            ("open_ms", self.open_ms),
            ("compile_ms", self.compile_ms),
            ("run_ms", self.run_ms),
            ("upload_ms", self.upload_ms),
        ] {
            if !(0.0..=DAY_MS).contains(&ms) {
                let message = format!("`{name}` is {ms}, which is not a time from 0 to a day");
                return Err(Error::new(message));
            }
        }
        Ok(())
    }
}

/// It declares no link, so `Auto([])` never takes it for an accelerator.
impl Device for Simulated {
    fn query(&self, model: OnnxModel) -> Result<Vec<Refusal>> {
        // It is absent on every machine, and so also in a plan that opens no device.
        self.adapter()?;
        Cpu::default().query(model)
    }

    fn estimate(&self, model: OnnxModel) -> Result<u64> {
        Cpu::default().estimate(model)
    }

    fn datasheet(&self) -> Datasheet {
        let mut sheet = Cpu::default().datasheet();
        sheet.streams = Some(1..=self.concurrency());
        sheet.best_batch = self.best_batch.map(NonZeroUsize::get);
        sheet.open_time = time(self.open_ms);
        sheet.compile_time = time(self.compile_ms);
        sheet.run_time = time(self.run_ms + self.upload_ms);
        sheet.fault = self.fault.and_then(|fault| match fault {
            Fault::Absent => None,
            Fault::Compile => Some(coreloom_abi::Fault::Compile),
            Fault::Fail { after } => Some(coreloom_abi::Fault::Fail { after }),
            Fault::Hang { after } => Some(coreloom_abi::Fault::Hang { after }),
            Fault::Wrong { by } => (by != 0.0).then_some(coreloom_abi::Fault::Wrong),
        });
        sheet
    }

    fn probe(&self) -> Result<Adapter> {
        taking(self.open_ms, || self.adapter())
    }
}

impl Simulated {
    fn adapter(&self) -> Result<Adapter> {
        match self.fault {
            Some(Fault::Absent) => Err(Error::new("there is no adapter, as its `fault` says")),
            _ => Ok(Adapter::default()),
        }
    }

    fn concurrency(&self) -> usize {
        self.concurrency.map_or(1, NonZeroUsize::get)
    }
}

impl EngineDevice for Simulated {
    fn compile(&self, model: OnnxModel, setting: &Setting) -> Result<Box<dyn Session>> {
        let program = taking(self.compile_ms, || match self.fault {
            Some(Fault::Compile) => Err(Error::new("compiling failed, as its `fault` says")),
            _ => Cpu::default().compile(model, setting),
        });
        Ok(Box::new(session::Loaded::new(program?, *self)))
    }
}

fn time(ms: f64) -> Duration {
    Duration::from_secs_f64(ms / 1e3)
}

/// Does `work`, and sleeps for what is left of `ms`.
fn taking<T>(ms: f64, work: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), work());
    std::thread::sleep(time(ms).saturating_sub(start.elapsed()));
    result
}

coreloom_abi::export!(Simulated: engine);
