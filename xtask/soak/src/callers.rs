//! Threads that ask, wait, give up, and account for every answer.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coreloom::ErrorKind::{Cancelled, Late, NotLoaded, QueueFull};
use coreloom::{Host, Options, Outputs, Priority, Request};
use fastrand::Rng;

use crate::configs::MODELS;
use crate::problems::{Kind, Problem, Problems};

/// A request that has no answer after this long is lost.
const PATIENCE: Duration = Duration::from_secs(120);
const IN_FLIGHT: usize = 4;

#[derive(Default)]
pub struct Ledger {
    sent: AtomicU64,
    pub answered: AtomicU64,
    /// By the devices that computed it, or the kind of error.
    fates: Mutex<BTreeMap<String, u64>>,
}

impl Ledger {
    /// Every model has a sound device to fall back on, so no fault may reach a caller.
    fn enter(&self, problem: &Problem, answer: coreloom::Result<Outputs>) -> Result<()> {
        let fate = match answer {
            Ok(outputs) => {
                problem.check(&outputs)?;
                format!("right, from {}", outputs.devices().join(" and "))
            }
            Err(error) if [Cancelled, Late, NotLoaded, QueueFull].contains(&error.kind()) => {
                format!("{:?}", error.kind())
            }
            Err(error) => bail!(error),
        };
        *self.fates.lock().unwrap().entry(fate).or_default() += 1;
        self.answered.fetch_add(1, Relaxed);
        Ok(())
    }

    pub fn conclude(&self) -> Result<()> {
        for (fate, count) in &*self.fates.lock().unwrap() {
            println!("{count:16}  {fate}");
        }
        let (sent, answered) = (self.sent.load(Relaxed), self.answered.load(Relaxed));
        ensure!(sent == answered, "{sent} requests got {answered} answers");
        Ok(())
    }
}

/// A request that has not been accounted for.
enum Open {
    Handle(Request),
    Callback(mpsc::Receiver<coreloom::Result<Outputs>>),
}

impl Open {
    fn answer(self) -> Result<coreloom::Result<Outputs>> {
        match self {
            Self::Handle(mut request) => {
                ensure!(request.wait_timeout(PATIENCE), "a request was lost");
                Ok(request.wait())
            }
            Self::Callback(answer) => answer.recv_timeout(PATIENCE).context("a request was lost"),
        }
    }
}

pub fn call_until(
    end: Instant,
    host: &Host,
    problems: &Problems,
    ledger: &Ledger,
    mut random: Rng,
) -> Result<()> {
    let mut open: Vec<(&str, Problem, Open)> = Vec::new();
    let close = |(name, problem, request): (&str, Problem, Open)| {
        let entered = request.answer().and_then(|it| ledger.enter(&problem, it));
        entered.with_context(|| format!("model {name:?}"))
    };
    while Instant::now() < end {
        let (name, kind, _) = MODELS[random.usize(..MODELS.len())];
        // Asked as often, the real models would leave no time for the small one.
        let is_due = matches!(kind, Kind::Sums) || random.u8(..16) == 0;
        let Some(model) = host.model(name).ok().filter(|_| is_due) else {
            continue;
        };
        let problem = problems.draw(kind, &mut random)?;
        let options = match random.u8(..6) {
            0 => Options::new().priority(Priority::High),
            1 => Options::new().deadline(Duration::from_micros(random.u64(..20_000))),
            _ => Options::new(),
        };
        ledger.sent.fetch_add(1, Relaxed);
        let answer = match random.u8(..5) {
            0 => model.run_with(&problem.inputs, &options),
            _ => match model.submit_with(&problem.inputs, &options) {
                Err(refusal) => Err(refusal),
                Ok(request) => {
                    open.push((name, problem, follow(request, &mut random)));
                    if open.len() > IN_FLIGHT {
                        close(open.remove(0))?;
                    }
                    continue;
                }
            },
        };
        (ledger.enter(&problem, answer)).with_context(|| format!("model {name:?}"))?;
    }
    open.into_iter().try_for_each(close)
}

/// Keeps a request's handle, cancels it at some moment of its life, or leaves it to a callback.
fn follow(mut request: Request, random: &mut Rng) -> Open {
    match random.u8(..4) {
        0 => {
            request.wait_timeout(Duration::from_micros(random.u64(..500)));
            request.cancel();
        }
        1 => {
            let (sender, answer) = mpsc::channel();
            request.on_answer(move |it| _ = sender.send(it));
            return Open::Callback(answer);
        }
        _ => {}
    }
    Open::Handle(request)
}
