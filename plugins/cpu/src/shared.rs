//! What has nothing to do with the CPU, and so serves the `gpu` device too: the fusions, strided
//! views, the geometry of windows, and computing shapes. It is no part of the stable interface.

use coreloom_abi::{Machine, Refusal, Result, Tensor};
use coreloom_graph::Graph;
pub use coreloom_kernels::{Slide, Unary};

use crate::compile::{self, Purpose, fold};
use crate::device::target;
pub use crate::ops::args::{axes_or_all, sizes};
pub use crate::ops::axis;
pub use crate::ops::elementwise::activation as unary_function;
pub use crate::ops::fused::{BIAS, RESIDUAL, SCALE, WEIGHTS, activation as fused_activation};
pub use crate::ops::window::Window;
pub use crate::plan::{BufferId, View, broadcast_shape};
use crate::program::Program;
use crate::request::run_here;
use crate::rewrite;
pub use crate::rewrite::DOMAIN as FUSED_DOMAIN;

/// The nodes that are malformed, or that a [`Routine`] cannot hold.
pub fn refusals(graph: &Graph) -> Result<Vec<Refusal>> {
    Ok(compile::refusals(
        graph.clone(),
        target(&Machine::default())?,
    ))
}

/// Folds constants, growing them by at most `spare_bytes`, and then fuses.
pub fn simplify(graph: &mut Graph, spare_bytes: u64) -> Result<()> {
    fold::constants(
        graph,
        target(&Machine::default())?,
        Purpose::Run,
        spare_bytes,
    )?;
    rewrite::fuse_portably(graph);
    Ok(())
}

/// A small graph that runs on the calling thread.
pub struct Routine(Program);

impl Routine {
    pub fn new(graph: Graph) -> Result<Self> {
        let target = target(&Machine::default())?;
        compile::program(graph, target, Purpose::Run, None, false).map(Self)
    }

    pub fn run(&self, inputs: Vec<Tensor<'_>>) -> Result<Vec<Tensor<'static>>> {
        run_here(&self.0, inputs)
    }
}
