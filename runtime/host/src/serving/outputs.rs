//! A request's answer.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;
use std::time::Instant;

use coreloom_abi::Tensor;

use crate::execution::Signature;

/// A request's output tensors, by name or by position. They may outlive the host.
#[derive(Clone)]
pub struct Outputs {
    pub(super) signature: Arc<Signature>,
    /// Each with its position among the model's outputs.
    pub(super) tensors: Vec<(usize, Tensor<'static>)>,
    pub(super) timing: Timing,
    pub(super) devices: Vec<Arc<str>>,
}

/// When a request passed each point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    pub submitted: Instant,
    /// When it left the queue.
    pub started: Instant,
    pub finished: Instant,
}

impl Outputs {
    pub fn get(&self, name: &str) -> Option<&Tensor<'static>> {
        let found = self.iter().find(|(own, _)| *own == name);
        found.map(|(_, tensor)| tensor)
    }

    /// In the model's order, or in that of [`Options::outputs`](crate::Options::outputs).
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor<'static>)> {
        let declared = &self.signature.outputs;
        let tensors = self.tensors.iter();
        tensors.map(|(position, tensor)| (declared[*position].name.as_str(), tensor))
    }

    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    pub fn timing(&self) -> Timing {
        self.timing
    }

    /// The devices that computed it, in the order in which they began.
    pub fn devices(&self) -> Vec<&str> {
        self.devices.iter().map(|name| &**name).collect()
    }
}

impl Index<usize> for Outputs {
    type Output = Tensor<'static>;

    fn index(&self, position: usize) -> &Self::Output {
        &self.tensors[position].1
    }
}

impl Index<&str> for Outputs {
    type Output = Tensor<'static>;

    fn index(&self, name: &str) -> &Self::Output {
        match self.get(name) {
            Some(tensor) => tensor,
            None => panic!("no output is named {name:?} in {self:?}"),
        }
    }
}

impl IntoIterator for Outputs {
    type Item = (String, Tensor<'static>);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        let owned = |(name, tensor): (&str, &Tensor<'static>)| (name.to_owned(), tensor.clone());
        self.iter().map(owned).collect::<Vec<_>>().into_iter()
    }
}

/// Equal names, types, shapes and bits.
impl PartialEq for Outputs {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
