//! Running the application's loops on the workers: as a job that borrows from its caller, and
//! that stays for the caller's next loop while nobody else needs the pool.

use std::any::Any;
use std::cell::Cell;
use std::convert::Infallible;
use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex};

use coreloom_abi::{CpuId, Loop, Result};

use crate::caller::{self, Guest, Launch};
use crate::policy::{JobKind, Split, Terms};
use crate::sync::{UnsafeCell, unpoisoned};
use crate::{Blocks, Job, Outcome, Signal, Tenant, Worker};

pub(crate) type Body<'a> = dyn LoopBody + 'a;

/// A closure, with a loop over several blocks that is compiled for it.
pub(crate) trait LoopBody: Fn(Range<usize>) + Sync {
    fn run_blocks(&self, blocks: Blocks<'_>) -> usize;
}

impl<F: Fn(Range<usize>) + Sync> LoopBody for F {
    fn run_blocks(&self, blocks: Blocks<'_>) -> usize {
        let Ok(end) = blocks.run(|units| {
            self(units);
            Ok::<_, Infallible>(())
        });
        end
    }
}

/// A job is kept only for loops that its caller starts in the same circumstances.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Circumstances {
    /// [`Tenant::serial`], so it names the pool too.
    pub layout: u64,
    pub here: Option<CpuId>,
    pub kind: JobKind,
    /// Whether the thread's mask lets it compute.
    pub is_welcome: bool,
}

/// A job that was paused after this thread's last loop. It may have been ended since.
struct Kept {
    circumstances: Circumstances,
    guest: Guest,
    call: Arc<Call>,
}

#[cfg(not(all(test, feature = "loom")))]
thread_local! {
    static KEPT: Cell<Option<Kept>> = const { Cell::new(None) };
}

#[cfg(all(test, feature = "loom"))]
loom::thread_local! {
    static KEPT: Cell<Option<Kept>> = Cell::new(None);
}

/// Returns when every block of `split` has run, or goes on with the panic of one.
pub(crate) fn run(
    tenant: &Tenant,
    terms: Terms,
    circumstances: Circumstances,
    split: Split,
    body: &Body<'_>,
) {
    // SAFETY: both waits below end only when no block runs any more, and neither can unwind.
    let body = unsafe { std::mem::transmute::<&Body<'_>, *const Body<'static>>(body) };
    let shared = tenant.pool().shared();
    let kept = KEPT.try_with(Cell::take).ok().flatten();
    // SAFETY: equal circumstances mean that the guest is this pool's.
    let kept =
        kept.filter(|it| it.circumstances == circumstances && unsafe { it.guest.resume(&split) });
    let (guest, call) = match kept {
        Some(Kept { guest, call, .. }) => {
            // SAFETY: this thread is the opener, so no block reads the body.
            unsafe { call.set_body(body) };
            // SAFETY: it is this pool's guest, and has just resumed.
            (
                unsafe { guest.lead_again(shared, &split, &call.signal) },
                call,
            )
        }
        None => {
            let call = Arc::new(Call {
                body: UnsafeCell::new(body),
                panic: Mutex::new(None),
                signal: Signal::for_this_thread(),
            });
            let launch = Launch {
                tenant,
                job: Box::new(call.clone()),
                terms,
                first: Some(split),
            };
            (caller::wait(shared, Some(launch), &call.signal, None), call)
        }
    };
    if let Some(guest) = guest {
        let kept = Kept {
            circumstances,
            guest,
            call,
        };
        _ = KEPT.try_with(|cell| cell.set(Some(kept)));
        return;
    }
    let panic = unpoisoned(call.panic.lock()).take();
    if let Some(payload) = panic {
        resume_unwind(payload);
    }
}

/// What a caller shares with its job. Its own line, so that it stays in the workers' caches.
#[repr(align(64))]
struct Call {
    /// On the caller's stack. It dangles between loops, when no block can be claimed.
    body: UnsafeCell<*const Body<'static>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    signal: Signal,
}

// SAFETY: the body is `Sync` and only shared, and the board orders access to the pointer.
unsafe impl Send for Call {}
// SAFETY: as for `Send`.
unsafe impl Sync for Call {}

impl Call {
    /// # Safety
    /// No block may be running.
    unsafe fn set_body(&self, body: *const Body<'static>) {
        // SAFETY: the caller's promise. Writing the same again would take the line from others.
        self.body.with_mut(|cell| unsafe {
            #[expect(
                ambiguous_wide_pointer_comparisons,
                reason = "the vtable must match too"
            )]
            if *cell != body {
                *cell = body;
            }
        });
    }
}

impl Job for Arc<Call> {
    fn next(&mut self) -> Result<Option<Loop>> {
        Ok(None)
    }

    unsafe fn run(&self, units: Range<usize>, _: &Worker) -> Result<()> {
        // SAFETY: the block's claim keeps the caller waiting, and the pointer as it is.
        self.body.with(|body| unsafe { (**body)(units) });
        Ok(())
    }

    unsafe fn run_blocks(&self, blocks: Blocks<'_>, _: &Worker) -> Result<usize> {
        // SAFETY: as in `run`.
        Ok(self
            .body
            .with(|body| unsafe { (**body).run_blocks(blocks) }))
    }

    fn finish(self: Box<Self>, outcome: Outcome) {
        if let Outcome::Panicked(payload) = outcome {
            *unpoisoned(self.panic.lock()) = Some(payload);
        }
        self.signal.set();
    }
}
