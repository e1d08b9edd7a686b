//! Running one request on a model's compiled partitions.
//!
//! A `Deployment` is a model as compiled and placed at one time. A `Flight` is one request, or one
//! batch, on its way through that deployment's stages. A stage on a step device becomes a job for
//! the workers (`steps`); one on an engine is entered from a `door`'s threads (`engine`),
//! when its `gate` allows. `auto` chooses among several deployments of one model.

mod auto;
mod blueprint;
mod compiled;
mod deployment;
mod door;
mod engine;
mod flight;
mod gate;
mod memory;
mod meter;
mod signature;
mod steps;

pub use auto::{Fleet, Route};
pub use blueprint::Blueprint;
pub use compiled::{Compiled, Compiler, Order};
pub use deployment::{Deployment, Site};
pub use flight::Flight;
pub use memory::{Ledger, MemoryUse};
pub use meter::{Block, Detail, Meter, Recording};
pub use signature::{Input, Signature};
