//! Which devices may take each node, and why the others may not.

use std::collections::HashMap;
use std::rc::Rc;

use coreloom_abi::options::nearest;
use coreloom_abi::{Error, Result};

use super::{Candidate, Request};
use crate::Node;
use crate::limits::OPSETS;
use crate::operators::{check_operator_name, version};

/// Positions in [`Request::devices`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct DeviceSet(u128);

impl DeviceSet {
    const MAX: usize = u128::BITS as usize;

    pub fn first(self) -> Option<usize> {
        (self.0 != 0).then(|| self.0.trailing_zeros() as usize)
    }

    pub fn contains(self, device: usize) -> bool {
        self.0 >> device & 1 == 1
    }

    pub fn len(self) -> u32 {
        self.0.count_ones()
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// Why a node is not on a device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Obstacle {
    /// `unsupported_ops` lists this operator.
    Forbidden(String),
    /// `supported_ops` lacks this operator.
    NotAllowed(String),
    /// The device's own reason.
    Refused(String),
    OldOpset(i64),
    AssignedTo(String),
    /// It cannot be cut off from this node.
    TiedTo(Rc<str>),
    Full,
    Absorbed,
}

impl Obstacle {
    /// A clause about the node, which is "it".
    pub fn describe(&self, device: &str) -> String {
        match self {
            Self::Forbidden(op) => format!("`unsupported_ops` of {device} lists {op}"),
            Self::NotAllowed(op) => format!("`supported_ops` of {device} does not list {op}"),
            Self::Refused(reason) => format!("{device} refuses it: {reason}"),
            Self::OldOpset(opset) => format!("its form in opset {opset} is no longer supported"),
            Self::AssignedTo(other) => format!("`assign` puts it on {other}"),
            Self::TiedTo(node) => format!("it cannot be cut off from the {node}"),
            Self::Full => format!("the memory of {device} is full"),
            Self::Absorbed => format!("copies to and from {device} would cost more than they gain"),
        }
    }
}

/// The devices that are left to each node.
#[derive(Clone)]
pub(super) struct Options {
    pub allowed: Vec<DeviceSet>,
    pub assigned: Vec<bool>,
    /// By node and device.
    obstacles: HashMap<(usize, usize), Obstacle>,
}

impl Options {
    pub fn new(request: &Request) -> Result<Self> {
        check_devices(request)?;
        let nodes = &request.graph.nodes;
        let all = DeviceSet(u128::MAX >> (DeviceSet::MAX - request.devices.len()));
        let mut options = Self {
            allowed: vec![all; nodes.len()],
            assigned: vec![false; nodes.len()],
            obstacles: HashMap::new(),
        };
        for (position, target) in assignments(request)? {
            options.assigned[position] = true;
            let name = &request.devices[target].name;
            for device in (0..request.devices.len()).filter(|&device| device != target) {
                options.strike(position, device, Obstacle::AssignedTo(name.clone()));
            }
        }
        for (device, candidate) in request.devices.iter().enumerate() {
            for (position, (node, verdict)) in nodes.iter().zip(&candidate.verdicts).enumerate() {
                let refusal = || verdict.clone().err().map(Obstacle::Refused);
                if let Some(obstacle) = rule_against(node, candidate).or_else(refusal) {
                    options.strike(position, device, obstacle);
                }
            }
        }
        Ok(options)
    }

    /// Takes a device off a node's list. The first reason is the one that is kept.
    pub fn strike(&mut self, node: usize, device: usize, obstacle: Obstacle) {
        self.allowed[node].0 &= !(1 << device);
        self.obstacles.entry((node, device)).or_insert(obstacle);
    }

    pub fn obstacle(&self, node: usize, device: usize) -> Option<&Obstacle> {
        self.obstacles.get(&(node, device))
    }

    /// The first device left to a node, once every node is known to have one.
    pub fn choice(&self, node: usize) -> usize {
        self.allowed[node].first().expect("no list is emptied")
    }
}

fn check_devices(request: &Request) -> Result<()> {
    if !(1..=DeviceSet::MAX).contains(&request.devices.len()) {
        let most = DeviceSet::MAX;
        return Err(Error::new(format!("a model needs 1 to {most} devices")));
    }
    for device in request.devices {
        let context = |error: Error| error.context(format!("device {:?}", device.name));
        for name in device.supported_ops.iter().chain(&device.unsupported_ops) {
            check_operator_name(name).map_err(context)?;
        }
        let (answers, nodes) = (device.verdicts.len(), request.graph.nodes.len());
        if answers != nodes {
            let message = format!("it answered for {answers} nodes of {nodes}");
            return Err(context(Error::new(message)));
        }
    }
    Ok(())
}

/// The positions of each assigned node and of its device.
fn assignments(request: &Request) -> Result<Vec<(usize, usize)>> {
    let names = || request.graph.nodes.iter().map(|node| node.name.as_str());
    let positions: HashMap<&str, usize> = names().zip(0..).collect();
    let devices: Vec<&str> = request.devices.iter().map(|it| it.name.as_str()).collect();
    let resolve = |(node, device): (&String, &String)| {
        let Some(&position) = positions.get(node.as_str()) else {
            let hint = nearest(node, names()).map(|near| format!("; did you mean {near:?}?"));
            return Err(Error::new(format!(
                "`assign` names the node {node:?}, which the model does not have{}",
                hint.unwrap_or_default()
            )));
        };
        let Some(target) = devices.iter().position(|name| name == device) else {
            return Err(Error::new(format!(
                "`assign` puts {node:?} on {device:?}, but the model runs on {devices:?}; \
                 add that device to `run_on`"
            )));
        };
        Ok((position, target))
    };
    request.assign.iter().map(resolve).collect()
}

/// What forbids a node, or one in its bodies, whatever the device itself says.
fn rule_against(node: &Node, device: &Candidate) -> Option<Obstacle> {
    let listed = |names: &[String]| names.iter().any(|name| node.answers_to(name));
    let oldest = *OPSETS.start();
    if node.domain.is_empty()
        && node.opset < oldest
        && node.version() != version("", &node.op, oldest)
    {
        return Some(Obstacle::OldOpset(node.opset));
    }
    if listed(&device.unsupported_ops) {
        return Some(Obstacle::Forbidden(node.qualified_op()));
    }
    if !device.supported_ops.is_empty() && !listed(&device.supported_ops) {
        return Some(Obstacle::NotAllowed(node.qualified_op()));
    }
    let mut inner = node.subgraphs().flat_map(|body| &body.nodes);
    inner.find_map(|node| rule_against(node, device))
}
