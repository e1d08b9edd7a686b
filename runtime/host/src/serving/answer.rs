//! Where a request's answer is left, and the handle with which its caller waits for that.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use coreloom_pool::{Pool, Signal};

use super::{Model, Outputs};
use crate::Result;
use crate::queue::Key;
use crate::threads::lock;

/// One request, as its caller and its station both see it.
#[derive(Default)]
pub struct Call {
    state: Mutex<State>,
    /// Its latest place in the line. Used under the station's lock.
    pub key: Mutex<Option<Key>>,
}

#[derive(Default)]
enum State {
    #[default]
    Open,
    Thread(Signal),
    Task(Waker),
    Callback(Box<dyn FnOnce(Result<Outputs>) + Send>),
    Answered(Result<Outputs>),
    Taken,
}

impl Call {
    /// Called once, with no lock held.
    pub fn answer(&self, answer: Result<Outputs>) {
        let mut state = lock(&self.state);
        let listener = std::mem::replace(&mut *state, State::Taken);
        if let State::Callback(callback) = listener {
            drop(state);
            return contain(|| callback(answer));
        }
        *state = State::Answered(answer);
        drop(state);
        match listener {
            State::Thread(signal) => signal.set(),
            State::Task(waker) => contain(|| waker.wake()),
            State::Open => {}
            _ => unreachable!("a request is answered once"),
        }
    }

    /// True if it has been answered by `deadline`.
    pub fn wait(&self, pool: &Pool, deadline: Option<Instant>) -> bool {
        let mut state = lock(&self.state);
        if state.is_answered() {
            return true;
        }
        let signal = Signal::for_this_thread();
        *state = State::Thread(signal.clone());
        drop(state);
        pool.wait(&signal, deadline);
        signal.is_set()
    }

    pub fn wait_and_take(&self, pool: &Pool) -> Result<Outputs> {
        self.wait(pool, None);
        lock(&self.state).take()
    }
}

/// Calls the application's code. If that panics, the hook has reported it, and this thread has
/// other requests to see to.
fn contain(call: impl FnOnce()) {
    _ = catch_unwind(AssertUnwindSafe(call));
}

impl State {
    fn is_answered(&self) -> bool {
        matches!(self, Self::Answered(_) | Self::Taken)
    }

    fn take(&mut self) -> Result<Outputs> {
        match std::mem::replace(self, Self::Taken) {
            Self::Answered(answer) => answer,
            _ => panic!("the request's answer has already been taken"),
        }
    }
}

/// A submitted request. Wait for it, await it, or drop it to cancel it.
#[must_use = "dropping a request cancels it"]
pub struct Request {
    pub(super) model: Model,
    pub(super) call: Arc<Call>,
    /// Set when a full queue no longer holds up the thread that submitted it.
    pub(super) room: Option<Signal>,
}

impl Request {
    pub fn wait(self) -> Result<Outputs> {
        self.call.wait_and_take(self.model.pool()?)
    }

    /// Waits for at most `timeout`. True if [`Request::wait`] would now return at once.
    pub fn wait_timeout(&mut self, timeout: Duration) -> bool {
        let wait = |pool| self.call.wait(pool, Instant::now().checked_add(timeout));
        self.model.pool().map_or(true, wait)
    }

    /// Waits for at most `timeout`, on the thread that called [`Model::enqueue`]. True if that is
    /// no longer held up.
    #[doc(hidden)]
    pub fn wait_for_room(&mut self, timeout: Duration) -> bool {
        if let Some(room) = &self.room
            && let Ok(pool) = self.model.pool()
        {
            pool.wait(room, Instant::now().checked_add(timeout));
            return room.is_set();
        }
        true
    }

    /// Answers it with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), unless it has its
    /// answer already. Workers leave it at their next block.
    pub fn cancel(&self) {
        if self.model.pool().is_ok() && self.is_awaited() {
            self.model.station.cancel(&self.call);
        }
    }

    /// Lets it run on with no handle, and hands its answer to `callback`. That may be called on a
    /// worker, so it must be brief and must not wait. It may submit requests.
    pub fn on_answer(self, callback: impl FnOnce(Result<Outputs>) + Send + 'static) {
        if let Err(error) = self.model.pool() {
            return callback(Err(error));
        }
        let mut state = lock(&self.call.state);
        if state.is_answered() {
            let answer = state.take();
            drop(state);
            return callback(answer);
        }
        *state = State::Callback(Box::new(callback));
    }

    fn is_awaited(&self) -> bool {
        let state = lock(&self.call.state);
        matches!(*state, State::Open | State::Thread(_) | State::Task(_))
    }
}

impl Future for Request {
    type Output = Result<Outputs>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.model.pool()?;
        let mut state = lock(&self.call.state);
        if state.is_answered() {
            return Poll::Ready(state.take());
        }
        *state = State::Task(context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.model.name()).finish()
    }
}
