//! Sends each model its requests, from threads that stand for the application's.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coreloom::config::RunOn;
use coreloom::{Error, ErrorKind, Host, Options};
use coreloom_host::report::Tally;
use coreloom_host::workload::{Arrivals, draws};

use super::subject::Subject;

/// The most requests of one model that a timeline shows.
pub const MAX_SPANS: usize = 1 << 18;
/// How long the requests that are open at the end are waited for, beside the time that one takes.
/// An overloaded model's queue could take minutes.
const PATIENCE: Duration = Duration::from_secs(5);
/// How often the optimal number of requests is read, where it can change.
const FOLLOW_EVERY: Duration = Duration::from_millis(50);
const SEED: u64 = 0;

/// How one model's requests ended.
#[derive(Clone, Default)]
pub struct Log {
    pub tally: Tally,
    pub last_answer: Option<Instant>,
    pub first_failure: Option<String>,
    pub unanswered: u64,
    /// From when each request was due to its answer, if those are kept.
    pub spans: Vec<Range<Instant>>,
}

/// A log that several threads write.
struct Book {
    log: Mutex<Log>,
    all_answered: Condvar,
    keeps_spans: bool,
}

impl Book {
    fn lock(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn enter(&self, outcome: Result<Range<Instant>, Error>) {
        let mut log = self.lock();
        match outcome {
            Ok(span) => {
                log.tally.answered(span.end - span.start);
                log.last_answer = log.last_answer.max(Some(span.end));
                if self.keeps_spans && log.spans.len() < MAX_SPANS {
                    log.spans.push(span);
                }
            }
            Err(error) => match error.kind() {
                ErrorKind::QueueFull | ErrorKind::OutOfMemory => log.tally.refused += 1,
                _ => {
                    log.tally.failed += 1;
                    log.first_failure.get_or_insert_with(|| error.to_string());
                }
            },
        }
    }

    /// Enters the outcome of a request that was counted as unanswered.
    fn settle(&self, outcome: Result<Range<Instant>, Error>) {
        self.enter(outcome);
        let mut log = self.lock();
        log.unanswered -= 1;
        if log.unanswered == 0 {
            self.all_answered.notify_one();
        }
    }
}

/// Sends all the subjects their traffic during `window`, and gives each one's log.
pub fn send(
    host: &Host,
    subjects: &[Subject],
    window: &Range<Instant>,
    keeps_spans: bool,
) -> Result<Vec<Log>> {
    let book = |_| Book {
        log: Mutex::default(),
        all_answered: Condvar::new(),
        keeps_spans,
    };
    let books: Vec<_> = subjects.iter().map(book).map(Arc::new).collect();
    // The senders inherit this, and so stay off the cores that a model holds.
    let cpus = host.unreserved_cpus();
    if !cpus.is_empty() {
        coreloom_pool::os::confine_this_thread(&cpus)
            .with_context(|| format!("cannot move to the CPUs {cpus}"))?;
    }
    thread::scope(|scope| {
        let mut saturators = Vec::new();
        for (subject, book) in subjects.iter().zip(&books) {
            let traffic = subject.properties.config.traffic;
            if let Some(arrivals) = Arrivals::new(traffic, subject.model.name(), SEED) {
                sender().spawn_scoped(scope, || on_time(subject, arrivals, window, book))?;
                continue;
            }
            saturators.push(sender().spawn_scoped(scope, || saturate(subject, window.end, book))?);
        }
        let mut ends = saturators.into_iter().map(|saturator| saturator.join());
        ends.try_for_each(|end| end.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
    .context("cannot start a thread")?;
    Ok(books.iter().map(|book| book.lock().clone()).collect())
}

fn sender() -> thread::Builder {
    thread::Builder::new().name("bench".into())
}

/// Keeps the optimal number of requests in flight until `end`. Under `Auto`, that number changes
/// with the device.
fn saturate(subject: &Subject, end: Instant, book: &Book) -> std::io::Result<()> {
    let wanted = &AtomicUsize::new(subject.properties.optimal_requests);
    let can_change = matches!(subject.properties.config.run_on, Some(RunOn::Auto(_)));
    thread::scope(|scope| {
        let mut lanes = 0;
        loop {
            while lanes < wanted.load(Relaxed) {
                sender()
                    .spawn_scoped(scope, move || flat_out(subject, (lanes, wanted), end, book))?;
                lanes += 1;
            }
            if !can_change || Instant::now() + FOLLOW_EVERY >= end {
                return Ok(());
            }
            thread::sleep(FOLLOW_EVERY);
            if let Ok(properties) = subject.model.properties() {
                wanted.store(properties.optimal_requests, Relaxed);
            }
        }
    })
}

/// Keeps one request in flight until `end`, while more than `lane` are `wanted`. Sends at least one.
fn flat_out(subject: &Subject, (lane, wanted): (usize, &AtomicUsize), end: Instant, book: &Book) {
    for inputs in draws(&subject.samples, subject.model.name(), SEED + lane as u64) {
        let start = Instant::now();
        let outcome = subject.model.run(inputs);
        let now = Instant::now();
        book.enter(outcome.map(|_| start..now));
        while lane >= wanted.load(Relaxed) && Instant::now() < end {
            thread::sleep(FOLLOW_EVERY.min(end - Instant::now()));
        }
        if Instant::now() >= end {
            break;
        }
    }
}

/// Sends a request whenever one is due, whether or not the earlier ones have been answered.
fn on_time(subject: &Subject, arrivals: Arrivals, window: &Range<Instant>, book: &Arc<Book>) {
    let give_up = window.end + PATIENCE + subject.first_answer;
    let arrivals = arrivals.take_while(|&after| after < window.end - window.start);
    for (after, inputs) in arrivals.zip(draws(&subject.samples, subject.model.name(), SEED)) {
        let (due, now) = (window.start + after, Instant::now());
        if now > give_up {
            let name = subject.model.name();
            tracing::warn!("{name:?} fell behind, and got only the requests due in {after:.1?}");
            break;
        }
        thread::sleep(due - now);
        book.lock().unanswered += 1;
        let options = Options::new().submitted_at(due);
        match subject.model.submit_with(inputs, &options) {
            Ok(request) => {
                let book = Arc::clone(book);
                request.on_answer(move |answer| {
                    book.settle(answer.map(|outputs| due..outputs.timing().finished));
                });
            }
            Err(error) => book.settle(Err(error)),
        }
    }
    thread::sleep(window.end - Instant::now());
    let is_open = |log: &mut Log| log.unanswered > 0;
    let patience = give_up - Instant::now();
    drop(
        book.all_answered
            .wait_timeout_while(book.lock(), patience, is_open),
    );
}
