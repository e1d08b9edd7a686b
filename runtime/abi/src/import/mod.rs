//! The host's side of the ABI: safe handles over a plugin's C tables.
//!
//! Errors from here do not name the plugin; the host adds that. Answers are checked for their
//! form only. Whether they are legal, such as CPUs inside the ceiling, is the host's to judge.

mod engine;
mod library;
mod scheduler;
mod steps;

pub(crate) use engine::Resident;
pub use engine::Session;
pub use library::{Instance, Library};
pub use steps::{Program, Request};

use crate::marshal::{FromRaw, read, sink};
use crate::{Error, Result, raw};

/// An entry that the role requires.
fn required<F>(entry: Option<F>, name: &str) -> Result<F> {
    entry.ok_or_else(|| Error::new(format!("it has no `{name}` entry")))
}

/// Calls an entry with a sink for its error.
fn call(entry: impl FnOnce(raw::Sink) -> bool) -> Result<()> {
    let mut error = None;
    // SAFETY: the ABI says that this sink takes an error.
    let mut take = |item: *const raw::Error| error = Some(unsafe { read(item) });
    if entry(sink(&mut take)) {
        return Ok(());
    }
    Err(error.unwrap_or_else(|| Ok(Error::new("it failed without saying why")))?)
}

/// Calls an entry with a sink for its answers and one for its error.
///
/// # Safety
/// The entry puts `R`s into the first sink.
unsafe fn collect<R: Copy, T: FromRaw<R>>(
    entry: impl FnOnce(raw::Sink, raw::Sink) -> bool,
) -> Result<Vec<T>> {
    let mut answers = Vec::new();
    // SAFETY: the caller's promise.
    let mut take = |item: *const R| answers.push(unsafe { read(item) });
    call(|errors| entry(sink(&mut take), errors))?;
    answers.into_iter().collect()
}

/// Checks that there is one answer for each question.
fn one_each<T>(answers: Vec<T>, questions: usize, what: &str) -> Result<Vec<T>> {
    if answers.len() == questions {
        return Ok(answers);
    }
    let given = answers.len();
    Err(Error::new(format!(
        "it gave {given} answers for {questions} {what}"
    )))
}
