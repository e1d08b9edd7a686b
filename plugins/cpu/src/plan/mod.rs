//! Planning: from operators and the shapes of a request to a list of loops over an arena.
//!
//! Small loops whose inputs are known run while planning, so shape arithmetic never reaches the
//! workers. An operator that needs a value which only running can give ends the [`Stage`]; the
//! request runs that and then plans the next.

mod arena;
#[allow(unsafe_code)]
mod buffers;
mod copy;
mod planner;
mod stage;
mod view;
mod walk;
#[allow(unsafe_code)]
mod write;

pub use buffers::{Bound, Buffers};
pub use planner::{Cost, Planner, Target, Task, Weight};
pub use stage::{Flow, Instruction, Stage};
pub use view::{BufferId, PerAxis, View, broadcast_shape, checked_bytes};
pub use walk::Walk;

use coreloom_abi::{Error, Result};

/// Plans one node: takes views of its inputs, emits loops, and gives views of its outputs. Trailing
/// outputs that the node does not name may be left out.
pub type Operator = Box<dyn Fn(&mut Planner, &Inputs) -> Result<Vec<View>> + Send + Sync>;

/// A node's inputs. One that is omitted, or that the operator took as a constant, is `None`.
pub struct Inputs(Vec<Option<View>>);

impl Inputs {
    pub fn get(&self, position: usize) -> Option<&View> {
        self.0.get(position)?.as_ref()
    }

    pub fn at(&self, position: usize) -> Result<&View> {
        let missing = || Error::new(format!("input {position} is missing"));
        self.get(position).ok_or_else(missing)
    }

    pub fn iter(&self) -> impl Iterator<Item = &View> {
        self.0.iter().flatten()
    }
}
