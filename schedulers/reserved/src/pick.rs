//! Picks cores that lie close together: in one cache if they fit, else one node, else one package.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use coreloom_abi::{CacheId, Cpu, CpuSet, Machine, NodeId, PackageId};

/// A free core.
pub struct Core<'m> {
    pub first: &'m Cpu,
    pub cpus: CpuSet,
}

#[derive(Clone, Copy)]
enum Level {
    Cache,
    Node,
    Package,
    Machine,
}

/// A cache can span nodes, so a domain is named by all that lies above it.
type Domain = (Option<PackageId>, Option<NodeId>, Option<CacheId>);

impl Level {
    fn domain(self, cpu: &Cpu) -> Domain {
        match self {
            Self::Cache => (Some(cpu.package), Some(cpu.node), cpu.l3),
            Self::Node => (None, Some(cpu.node), None),
            Self::Package => (Some(cpu.package), None, None),
            Self::Machine => (None, None, None),
        }
    }

    fn sort<'a, 'm>(self, cores: &'a [Core<'m>]) -> BTreeMap<Domain, Vec<&'a Core<'m>>> {
        let mut domains = BTreeMap::<_, Vec<_>>::new();
        for core in cores {
            domains
                .entry(self.domain(core.first))
                .or_default()
                .push(core);
        }
        domains
    }

    /// Says only what tells `cpu`'s place from others on this machine.
    fn describe(self, machine: &Machine, cpu: &Cpu) -> String {
        let has_nodes = machine.cpus.iter().any(|other| other.node != cpu.node);
        let node = has_nodes.then(|| format!(" on node {}", cpu.node));
        let node = node.unwrap_or_default();
        match (self, cpu.l3) {
            (Self::Cache, Some(_)) => format!(" under one L3 cache{node}"),
            (Self::Cache, None) => node,
            (Self::Node, _) => format!("{node} across caches (none has as many free)"),
            (Self::Package, _) => " across nodes (none has as many free)".to_owned(),
            (Self::Machine, _) => " across packages (none has as many free)".to_owned(),
        }
    }
}

/// The CPUs of the best `count` of `cores`, which has as many, and a phrase for where they lie.
pub fn closest(machine: &Machine, mut cores: Vec<Core<'_>>, count: usize) -> (CpuSet, String) {
    sort_best_first(&mut cores);
    let speed = |domain: &[&Core]| domain[..count].iter().map(|c| c.first.speed).sum::<f64>();
    let best_at = |level: Level| {
        let fitting = level
            .sort(&cores)
            .into_values()
            .filter(|d| d.len() >= count);
        // Of equally fast domains, the tightest: that leaves the large ones whole for others.
        let best =
            fitting.min_by(|a, b| speed(b).total_cmp(&speed(a)).then(a.len().cmp(&b.len())))?;
        let cpus = best[..count].iter().flat_map(|core| core.cpus.iter());
        Some((cpus.collect(), level.describe(machine, best[0].first)))
    };
    let levels = [Level::Cache, Level::Node, Level::Package, Level::Machine];
    levels.into_iter().find_map(best_at).unwrap_or_default()
}

/// How many nodes `cpus` lie in, and how many caches.
pub fn spread(machine: &Machine, cpus: &CpuSet) -> [usize; 2] {
    [Level::Node, Level::Cache].map(|level| machine.group_by(cpus, |cpu| level.domain(cpu)).len())
}

/// Fast cores first, and then the fullest domains, so that a set which must span some spans few.
fn sort_best_first(cores: &mut [Core<'_>]) {
    let ranks = [Level::Node, Level::Cache].map(|level| {
        let sizes = level
            .sort(cores)
            .into_iter()
            .map(|(id, all)| (id, all.len()));
        (level, sizes.collect::<BTreeMap<_, _>>())
    });
    cores.sort_by_cached_key(|core| {
        let place = ranks.each_ref().map(|(level, sizes)| {
            let domain = level.domain(core.first);
            (Reverse(sizes[&domain]), domain)
        });
        (core.first.tier, place, core.first.l2, core.first.id)
    });
}
