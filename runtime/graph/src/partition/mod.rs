//! Splits a graph across devices. A pure function: it compiles nothing and runs nothing.
//!
//! 1. `rules` finds the devices that may take each node.
//! 2. `units` ties together nodes that a value which cannot cross a cut runs between.
//! 3. Each unit goes to the first device left to it, and `layout` makes the fewest partitions.
//! 4. `fit` and `absorb` strike devices off units' lists, until memory suffices and no island
//!    costs more than it gains. Lists only shrink, so this ends.
//! 5. `explain` writes the result down, with the cause of each cut.

mod absorb;
mod explain;
mod fit;
mod layout;
mod refusal;
mod rules;
#[cfg(test)]
mod tests;
mod units;

use std::collections::BTreeMap;

use coreloom_abi::{Link, Result};

use crate::{Graph, ValueId};
pub use absorb::rough_flops;
use rules::Options;
use units::Units;

/// A device that a model may use, and what it says of the model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    pub name: String,
    /// Devices with the same text here can stand in for each other as replicas.
    pub driver: String,
    /// For each node of the graph, whether the device can run it, or why not.
    pub verdicts: Vec<Result<(), String>>,
    /// If not empty, the only operators allowed.
    pub supported_ops: Vec<String>,
    pub unsupported_ops: Vec<String>,
    /// What this model's partitions on the device may take together.
    pub memory_bytes: Option<u64>,
    /// `None` for a device that works in host memory, to which nothing is copied.
    pub link: Option<Link>,
}

impl Candidate {
    /// A device in host memory, with no rules and no limit.
    pub fn new(name: &str, driver: &str, verdicts: Vec<Result<(), String>>) -> Self {
        Self {
            name: name.into(),
            driver: driver.into(),
            verdicts,
            supported_ops: Vec::new(),
            unsupported_ops: Vec::new(),
            memory_bytes: None,
            link: None,
        }
    }
}

/// What to split, and over what.
pub struct Request<'a> {
    /// Cuts are priced at this graph's shapes, with open dimensions taken as 1.
    pub graph: &'a Graph,
    /// In order of preference.
    pub devices: &'a [Candidate],
    /// Device names by node name.
    pub assign: &'a BTreeMap<String, String>,
    /// Whether devices that are left over take copies of partitions.
    pub replicate: bool,
    /// The bytes that a graph would take on the device at this position in `devices`.
    pub estimate: &'a dyn Fn(usize, &Graph) -> Result<u64>,
}

/// A piece of a model that one device compiles.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Partition {
    /// A position in [`Request::devices`].
    pub device: usize,
    /// Partitions with one id share a device. Ids count from 0 in order of first use.
    pub logical_device: usize,
    pub replicas: Vec<Replica>,
    /// The positions in the whole graph of the nodes placed here.
    pub nodes: Vec<usize>,
    /// How many of `nodes` there are of each operator.
    pub ops: BTreeMap<String, usize>,
    /// What the device compiles: `nodes`, and copies of any that only prepare their weights.
    pub graph: Graph,
    /// The whole graph's ids for the inputs of `graph`, in their order.
    pub inputs: Vec<ValueId>,
    /// Likewise for its outputs. Each output of the model is in exactly one partition's list, once,
    /// even if it is a constant or an input.
    pub outputs: Vec<ValueId>,
    /// The earlier partitions that make some of `inputs`, with the bytes that come from each.
    pub depends_on: Vec<Dependency>,
    pub memory_bytes: u64,
    /// Why this is not part of an earlier partition. `None` for the first.
    pub cut: Option<Cut>,
    /// What else the partitioner chose here, in sentences.
    pub notes: Vec<String>,
}

/// A spare device that takes a copy of a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replica {
    pub device: usize,
    pub logical_device: usize,
}

/// An edge between partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dependency {
    pub partition: usize,
    pub bytes: u64,
}

/// The cause of a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cut {
    /// The name of the node that could not stay on a device that comes earlier.
    pub node: String,
    pub op: String,
    pub reason: String,
    /// All that enters the partition from others.
    pub bytes: u64,
}

/// The partitions of a graph, at least one, each after those that it depends on.
///
/// If some nodes fit no device, the error lists them all, with reasons and remedies.
pub fn partition(request: &Request) -> Result<Vec<Partition>> {
    let mut options = Options::new(request)?;
    refusal::check(request, &options)?;
    let units = Units::new(request, &mut options)?;
    let mut splitter = Splitter {
        request,
        units,
        options,
    };
    splitter.fit()?;
    splitter.absorb()?;
    splitter.explain()
}

/// The state that the steps share.
struct Splitter<'a> {
    request: &'a Request<'a>,
    units: Units,
    options: Options,
}
