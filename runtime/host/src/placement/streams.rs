//! Turns a hint into streams: teams of workers, each of which runs one request at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use coreloom_abi::{CpuSet, Grant, Hint, Hold, Machine, NodeId};

use super::tenant::Tenant;
use super::{Stream, counted, union, workers_of};

/// Makes streams for one tenant after another, and spreads them over the NUMA nodes.
pub struct Streamer<'a> {
    machine: &'a Machine,
    /// How many tenants have been narrowed to each node.
    lodgers: BTreeMap<NodeId, usize>,
    /// The most threads that a quota lets run at once.
    slots: usize,
}

/// The streams of one team.
pub struct Arrangement {
    pub streams: Vec<Stream>,
    /// What was left of the CPUs, if they were narrowed to one node.
    pub node: Option<CpuSet>,
    pub reason: String,
}

impl<'a> Streamer<'a> {
    pub fn new(machine: &'a Machine, slots: Option<usize>) -> Self {
        Self {
            machine,
            lodgers: BTreeMap::new(),
            slots: slots.unwrap_or(usize::MAX),
        }
    }

    /// Arranges `cpus`, which are those of `grant` that may have a worker, and are not empty.
    pub fn arrange(&mut self, tenant: &Tenant, grant: &Grant, cpus: &CpuSet) -> Arrangement {
        let width = grant.width.map_or(usize::MAX, |width| width as usize);
        let width = width.min(self.slots);
        let cap = tenant.requests.unwrap_or(usize::MAX);
        let mut node = None;
        let given = grant.streams.iter().map(|stream| stream & cpus);
        let given: Vec<CpuSet> = given.filter(|stream| !stream.is_empty()).collect();
        let (sets, mut reason) = match tenant.streams.map(|count| count.min(cap)) {
            count if !given.is_empty() && count.unwrap_or(given.len().min(cap)) == given.len() => {
                (given, "as its scheduler arranged them".to_owned())
            }
            _ if tenant.is_pool => (vec![self.threads(tenant, grant, cpus)], "for loops".into()),
            None | Some(1) if tenant.hint == Hint::Latency => {
                // A reservation or a mask that spans nodes was asked to.
                if grant.hold == Hold::Shared && !grant.exact {
                    node = self.one_node(cpus);
                }
                let cpus = self.threads(tenant, grant, node.as_ref().unwrap_or(cpus));
                (vec![cpus], "for Latency".to_owned())
            }
            count => {
                let cpus = self.threads(tenant, grant, cpus);
                let natural = self.natural_count(&cpus, width);
                let cause = match count {
                    _ if tenant.streams.unwrap_or(natural) > cap => "as `requests` allows no more",
                    Some(_) => "as `streams` asks",
                    None => "for Throughput",
                };
                let count = count.unwrap_or(natural.min(cap));
                // With more streams than may run at once, they take turns on that many workers.
                let best = self.stream(&cpus).cpus.into_iter().take(width).collect();
                let sets = self.divide(if count > width { &best } else { &cpus }, count);
                let each = if count > 1 { "each " } else { "" };
                let reason = format!("{cause}, {each}within one node and one kind of core");
                (sets, reason)
            }
        };
        if node.is_some() {
            reason += ", on one node so that its memory is near";
        }
        let mut streams: Vec<Stream> = sets.iter().map(|cpus| self.stream(cpus)).collect();
        share_width(&mut streams, width);
        let reason = format!("{}, {reason}", self.summary(&streams, cpus));
        Arrangement {
            streams,
            node,
            reason,
        }
    }

    /// SMT siblings share a core's arithmetic, so a second thread adds a little throughput and
    /// makes every step wait longer for its last block.
    fn threads(&self, tenant: &Tenant, grant: &Grant, cpus: &CpuSet) -> CpuSet {
        match grant.smt.unwrap_or(tenant.hint == Hint::Throughput) {
            true => cpus.clone(),
            false => self.machine.one_per_core(cpus),
        }
    }

    /// The node on which a newcomer would get the most, if `cpus` has several.
    fn one_node(&mut self, cpus: &CpuSet) -> Option<CpuSet> {
        let nodes = self.machine.group_by(cpus, |cpu| cpu.node);
        if nodes.len() < 2 {
            return None;
        }
        let share = |(node, cpus): &(NodeId, CpuSet)| {
            self.power(cpus) / (1 + self.lodgers.get(node).unwrap_or(&0)) as f64
        };
        let best = nodes
            .into_iter()
            .min_by(|a, b| share(b).total_cmp(&share(a)));
        let (node, cpus) = best?;
        *self.lodgers.entry(node).or_default() += 1;
        Some(cpus)
    }

    /// How many cores of the fastest kind `cpus` are worth.
    fn power(&self, cpus: &CpuSet) -> f64 {
        let cores = self.machine.one_per_core(cpus);
        let cores = cores.iter().filter_map(|id| self.machine.cpu(id));
        cores.map(|cpu| cpu.speed).sum()
    }

    fn cores(&self, cpus: &CpuSet) -> Vec<CpuSet> {
        let cores = self
            .machine
            .group_by(cpus, |cpu| (cpu.l3, cpu.l2, cpu.core));
        cores.into_values().collect()
    }

    /// What no stream may straddle, the strongest first. Caches count where `by_cache`.
    fn domains(&self, cpus: &CpuSet, by_cache: bool) -> Vec<CpuSet> {
        let key = |cpu: &coreloom_abi::Cpu| (cpu.tier, cpu.node, cpu.l3.filter(|_| by_cache));
        let mut domains: Vec<_> = self.machine.group_by(cpus, key).into_values().collect();
        domains.sort_by(|a, b| self.power(b).total_cmp(&self.power(a)));
        domains
    }

    /// Small streams waste least on waiting for each other, but each request in flight has working
    /// memory of its own in the shared caches, so streams grow with the machine.
    fn natural_count(&self, cpus: &CpuSet, width: usize) -> usize {
        let cores = self.cores(cpus).len().min(width);
        let cores_each = match cores {
            ..=4 => 1,
            5..=16 => 2,
            _ => 4,
        };
        let domains = self.domains(cpus, true);
        let count = |domain| (self.cores(domain).len() / cores_each).max(1);
        domains
            .iter()
            .map(count)
            .sum::<usize>()
            .min(width / cores_each)
    }

    /// `count` streams, given to the domains in proportion to their cores.
    fn divide(&self, cpus: &CpuSet, count: usize) -> Vec<CpuSet> {
        let mut domains = self.domains(cpus, true);
        if domains.len() > count {
            domains = self.domains(cpus, false);
            domains.truncate(count);
        }
        let cores: Vec<Vec<CpuSet>> = domains.iter().map(|domain| self.cores(domain)).collect();
        let mut counts = vec![1; domains.len()];
        for _ in domains.len()..count {
            let room = |&i: &usize| {
                let has_idle_thread = counts[i] < domains[i].len();
                (
                    has_idle_thread,
                    cores[i].len() * 1024 / (counts[i] + 1),
                    Reverse(i),
                )
            };
            let roomiest = (0..domains.len()).max_by_key(room).unwrap_or_default();
            counts[roomiest] += 1;
        }
        let streams = cores.into_iter().zip(counts);
        let mut streams: Vec<_> = streams.flat_map(|(cores, n)| cut(cores, n)).collect();
        let tier = |cpus: &CpuSet| Some(self.machine.cpu(cpus.first()?)?.tier);
        streams.sort_by_key(|cpus| (tier(cpus), cpus.first()));
        streams
    }

    /// A thread on each core comes before any second one, and fast cores before slow ones.
    fn stream(&self, cpus: &CpuSet) -> Stream {
        let firsts = self.machine.one_per_core(cpus);
        let tier = |id| self.machine.cpu(id).map(|cpu| cpu.tier);
        let mut stream = Stream::new(cpus.iter());
        stream
            .cpus
            .sort_by_key(|&id| (!firsts.contains(id), tier(id)));
        stream
    }

    /// "2 streams of 4 threads (one a core)".
    fn summary(&self, streams: &[Stream], offered: &CpuSet) -> String {
        let widths = || streams.iter().map(|stream| stream.width);
        let (least, most) = (widths().min().unwrap_or(0), widths().max().unwrap_or(0));
        let mut text = format!("{} of ", counted(streams.len(), "stream"));
        if least < most {
            text += &format!("{least} to ");
        }
        text += &counted(most, "thread");
        if streams
            .iter()
            .any(|stream| stream.width < stream.cpus.len())
        {
            text += " at a time";
        }
        let workers = workers_of(streams);
        if &self.machine.with_siblings(&workers) & offered != workers {
            text += " (one a core)";
        }
        text
    }
}

/// `count` even runs of `cores`. With too few, of their threads; and with too few of those,
/// streams take turns on a thread.
fn cut(cores: Vec<CpuSet>, count: usize) -> Vec<CpuSet> {
    let threads = || {
        cores
            .iter()
            .flat_map(CpuSet::iter)
            .map(|cpu| CpuSet::from_iter([cpu]))
    };
    let parts = if count <= cores.len() {
        cores.clone()
    } else {
        threads().collect()
    };
    let run = |i: usize| {
        let start = i * parts.len() / count;
        union(&parts[start..((i + 1) * parts.len() / count).max(start + 1)])
    };
    (0..count).map(run).collect()
}

/// Narrows streams until their widths add up to `width`, or each is one thread.
fn share_width(streams: &mut [Stream], width: usize) {
    for _ in width..streams.iter().map(|stream| stream.width).sum() {
        match streams.iter_mut().max_by_key(|stream| stream.width) {
            Some(widest) if widest.width > 1 => widest.width -= 1,
            _ => break,
        }
    }
}
