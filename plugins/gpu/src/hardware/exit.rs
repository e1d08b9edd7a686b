//! Keeps the process from tearing a driver down under a thread that is in it.
//!
//! A host does not wait for a device that is still compiling, so a short program may exit then.
//! The C library runs the driver's destructors, and that thread would crash the process.

use std::ffi::c_int;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use coreloom_abi::{Error, ErrorKind, Result};

use super::lock;

/// A GPU that hangs must not keep the process alive.
const PATIENCE: Duration = Duration::from_secs(10);

struct State {
    visits: usize,
    is_exiting: bool,
}

static STATE: Mutex<State> = Mutex::new(State {
    visits: 0,
    is_exiting: false,
});
static VISIT_ENDED: Condvar = Condvar::new();

// SAFETY: this is its signature in standard C, and it only stores the pointer.
unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// Has exiting wait for visits. Handlers run in reverse order, so call it again whenever the
/// driver may have added its own.
pub fn precede_driver() {
    atexit(wait_for_visits);
}

extern "C" fn wait_for_visits() {
    let mut state = lock(&STATE);
    if !std::mem::replace(&mut state.is_exiting, true) {
        drop(VISIT_ENDED.wait_timeout_while(state, PATIENCE, |state| state.visits > 0));
    }
}

pub fn has_begun() -> bool {
    lock(&STATE).is_exiting
}

/// A thread's stay in the driver. They nest, and a refused one cuts the outer ones short.
pub struct Visit(());

impl Visit {
    pub fn begin() -> Result<Self> {
        let mut state = lock(&STATE);
        if state.is_exiting {
            let message = "the process is exiting";
            return Err(Error::of_kind(ErrorKind::Cancelled, message));
        }
        state.visits += 1;
        Ok(Self(()))
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        lock(&STATE).visits -= 1;
        VISIT_ENDED.notify_all();
    }
}
