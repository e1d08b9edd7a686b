//! Workers and parallel loops. This crate knows nothing of models.
//!
//! A [`Pool`] has at most one worker for each CPU. A [`Tenant`] is given some of them, and runs
//! [`Job`]s there: lists of loops whose blocks the workers claim. [`policy`] decides who runs
//! what. `README.md`, beside this crate's manifest, explains how the threads agree.
//!
//! ```
//! use std::sync::Arc;
//! use coreloom_abi::{CpuId, Machine, Share};
//! use coreloom_pool::{Layout, Pool, policy::Stream};
//!
//! let pool = Pool::new(Machine::flat(1));
//! let splitter = Arc::new(|_: &_, _: &_| Ok(vec![Share::new(1, 64)]));
//! let tenant = pool.tenant(Layout::new(vec![Stream::new([CpuId(0)])], splitter))?;
//! let mut numbers = [1; 1000];
//! tenant.for_each_chunk(&mut numbers, 100, |index, chunk| chunk.fill(index))?;
//! assert_eq!(numbers[999], 9);
//! # Ok::<(), coreloom_abi::Error>(())
//! ```

mod board;
mod caller;
mod dispatch;
mod job;
mod lease;
mod loops;
#[cfg(all(test, feature = "loom"))]
mod models;
pub mod os;
pub mod policy;
mod pool;
mod request;
mod seat;
mod series;
mod shift;
mod stretch;
mod sync;
mod tenant;
#[cfg(all(test, not(feature = "loom")))]
mod tests;

pub use caller::Signal;
pub use job::{Job, Outcome};
pub use loops::Cost;
pub use pool::{Limits, Pool};
pub use request::{Client, RequestJob};
pub use seat::Worker;
pub use stretch::Blocks;
pub use tenant::{Hold, Layout, Splitter, Tenant, Ticket};
