//! A request in flight, which a thread waits for or an inbox hears of.

use std::ops::Range;
use std::pin::Pin;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::arrays::Output;
use crate::error::raise;

/// How long Ctrl-C may go unnoticed.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Dropping it cancels it.
#[pyclass(frozen, module = "coreloom._native")]
pub struct Request {
    /// `None` once its answer is taken. Locked only with the GIL, and never while waiting.
    request: Mutex<Option<coreloom::Request>>,
    inputs: Vec<Range<usize>>,
}

impl Request {
    /// Waits while a full queue holds up the caller, whose arrays have the extents `inputs`. An
    /// exception from a signal's handler cancels the request.
    pub fn admitted(
        py: Python<'_>,
        mut request: coreloom::Request,
        inputs: Vec<Range<usize>>,
    ) -> PyResult<Self> {
        // The first look keeps the GIL, since most requests are not held up.
        let mut has_room = request.wait_for_room(Duration::ZERO);
        while !has_room {
            py.check_signals()?;
            has_room = py.detach(|| request.wait_for_room(SIGNAL_INTERVAL));
        }
        let request = Mutex::new(Some(request));
        Ok(Self { request, inputs })
    }
}

fn already_answered() -> PyErr {
    PyRuntimeError::new_err("the request's answer has been taken")
}

#[pymethods]
impl Request {
    /// An exception from a signal's handler, such as `KeyboardInterrupt`, cancels the request.
    fn wait(&self, py: Python<'_>) -> PyResult<Vec<Output>> {
        let mut request = lock(&self.request).take().ok_or_else(already_answered)?;
        while !py.detach(|| request.wait_timeout(SIGNAL_INTERVAL)) {
            py.check_signals()?;
        }
        let outputs = request.wait().map_err(raise)?;
        Ok(Output::all(outputs, self.inputs.clone()))
    }

    /// The answer, or else `None`, and then `inbox` gets `key` when the answer has come.
    fn poll(&self, inbox: &Inbox, key: u64) -> PyResult<Option<Vec<Output>>> {
        let waker = Waker::from(Arc::new(Notice(inbox.sender.clone(), key)));
        let mut slot = lock(&self.request);
        let request = Pin::new(slot.as_mut().ok_or_else(already_answered)?);
        let Poll::Ready(answer) = request.poll(&mut Context::from_waker(&waker)) else {
            return Ok(None);
        };
        *slot = None;
        Ok(Some(Output::all(
            answer.map_err(raise)?,
            self.inputs.clone(),
        )))
    }

    fn cancel(&self) {
        lock(&self.request)
            .iter()
            .for_each(coreloom::Request::cancel);
    }
}

/// Where workers leave the keys of answered requests, for a Python thread to collect.
#[pyclass(frozen, module = "coreloom._native")]
pub struct Inbox {
    sender: Sender<u64>,
    receiver: Mutex<Receiver<u64>>,
}

#[pymethods]
impl Inbox {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = channel();
        let receiver = Mutex::new(receiver);
        Self { sender, receiver }
    }

    /// Waits for the next key.
    fn take(&self, py: Python<'_>) -> u64 {
        let key = py.detach(|| lock(&self.receiver).recv());
        key.expect("the inbox has a sender of its own")
    }
}

struct Notice(Sender<u64>, u64);

impl Wake for Notice {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(self.1);
    }
}
