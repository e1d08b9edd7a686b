//! The application's own parallel loops, on the workers of one of the config's `pools`.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use coreloom_pool::{Cost, Tenant};

use crate::{Error, ErrorKind, Host, Result};

/// A place for the application's loops. Cloning is cheap, it follows reloads, and it keeps its
/// host alive.
///
/// A loop returns when all of its blocks have run, so its closure may borrow. A block may start
/// loops and run models. If one panics, those not yet begun are skipped, and the panic goes on in
/// the caller.
#[derive(Clone)]
pub struct Pool {
    pub(crate) place: Arc<LoopPlace>,
    pub(crate) host: Host,
}

pub(crate) struct LoopPlace {
    pub name: String,
    pub tenant: Tenant,
    pub is_loaded: AtomicBool,
}

impl Pool {
    pub fn name(&self) -> &str {
        &self.place.name
    }

    /// Calls `body` on blocks that cover `0..units`. The pool's `split` sizes them from the `cost`
    /// of one unit, so a cheap loop runs on one thread.
    #[inline]
    pub fn parallel_for(
        &self,
        units: usize,
        cost: impl Into<Cost>,
        body: impl Fn(Range<usize>) + Sync,
    ) -> Result<()> {
        self.run(|tenant| tenant.parallel_for(units, cost, body))
    }

    /// Calls `body` on [`Pool::block_count`] blocks of `block` units. The last may be shorter.
    pub fn parallel_for_blocks(
        &self,
        units: usize,
        block: usize,
        body: impl Fn(Range<usize>) + Sync,
    ) -> Result<()> {
        self.run(|tenant| tenant.parallel_for_blocks(units, block, body))
    }

    /// How many blocks [`Pool::parallel_for_blocks`] makes. Number `n` starts at `n * block`.
    pub fn block_count(units: usize, block: usize) -> usize {
        Tenant::block_count(units, block)
    }

    /// Calls `body` with the number and the units of each of `batches` even parts of `0..units`.
    pub fn parallel_for_batches(
        &self,
        units: usize,
        batches: usize,
        body: impl Fn(usize, Range<usize>) + Sync,
    ) -> Result<()> {
        self.run(|tenant| tenant.parallel_for_batches(units, batches, body))
    }

    /// Calls `body` with the number of each chunk of `len` items, and the chunk.
    pub fn for_each_chunk<T: Send>(
        &self,
        items: &mut [T],
        len: usize,
        body: impl Fn(usize, &mut [T]) + Sync,
    ) -> Result<()> {
        self.run(|tenant| tenant.for_each_chunk(items, len, body))
    }

    /// Calls `body` with the offset of each part of `items`, and the part. The pool's `split`
    /// sizes them from the `cost` of one item.
    pub fn for_each_part<T: Send>(
        &self,
        items: &mut [T],
        cost: impl Into<Cost>,
        body: impl Fn(usize, &mut [T]) + Sync,
    ) -> Result<()> {
        self.run(|tenant| tenant.for_each_part(items, cost, body))
    }

    #[inline]
    fn run(&self, run: impl FnOnce(&Tenant) -> coreloom_abi::Result<()>) -> Result<()> {
        match self.place.is_loaded.load(Relaxed) {
            true => run(&self.place.tenant).map_err(|error| self.explain(Some(error))),
            false => Err(self.explain(None)),
        }
    }

    /// The tenant refuses a forked child too, but only the host has a kind of error for that.
    #[cold]
    fn explain(&self, refusal: Option<coreloom_abi::Error>) -> Error {
        match (self.host.control(), refusal) {
            (Err(forked), _) => forked,
            (Ok(_), Some(refusal)) => refusal.into(),
            (Ok(_), None) => {
                let message = format!("the pool {:?} is no longer in the config", self.name());
                Error::new(ErrorKind::NotLoaded, message)
            }
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.name()).finish()
    }
}
