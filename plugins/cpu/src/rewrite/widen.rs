//! Computing 16-bit floats in `f32`.

use coreloom_graph::Graph;

/// Changes the types of values only, so that each node can be judged as it would be built.
pub fn widen_types(_: &mut Graph) {}

pub fn widen(_: &mut Graph) {}
