//! Lending a caller's inputs to other threads, for as long as it waits for its answer.
//!
//! This is sound because a request that nobody can cancel is answered only once it has left the
//! queue and its flight has ended. `Auto`, which answers while a stuck engine may still read, and
//! keeps a witness, copies what is borrowed first. No device's output borrows from an input.

use std::sync::Arc;

use coreloom_abi::Tensor;

use super::station::Submitter;
use super::waiting::Waiting;
use super::{Options, Outputs, Station};
use crate::Result;
use crate::execution::Deployment;

/// Runs one request without a copy of `inputs`, which are in the graph's order.
pub fn run(
    station: &Arc<Station>,
    deployment: Arc<Deployment>,
    inputs: Vec<Tensor<'_>>,
    options: &Options,
) -> Result<Outputs> {
    // SAFETY: nobody gets a handle on the request, and we neither return nor unwind before it is
    // answered or refused.
    let lend = |tensor: Tensor<'_>| unsafe { tensor.assume_static() };
    let (pool, inputs) = (
        &station.tenancy.pool,
        inputs.into_iter().map(lend).collect(),
    );
    let entry = Waiting::entry(pool, deployment, inputs, options);
    let (entry, call) = entry.map_err(|error| station.reject(error))?;
    let guard = AbortOnDrop;
    let answer = (station.submit(entry, Submitter::Waits)).and_then(|_| call.wait_and_take(pool));
    std::mem::forget(guard);
    answer
}

/// A panic would end the caller's borrow while workers still read.
struct AbortOnDrop;

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        std::process::abort();
    }
}
