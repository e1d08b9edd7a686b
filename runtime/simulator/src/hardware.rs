//! How long a block takes on a CPU, given what the other CPUs are doing.
//!
//! Workers are named by their index among the machine's CPUs. Rates are per nanosecond, which
//! makes them the topology's GFLOP/s and GB/s.

use std::collections::BTreeMap;

use coreloom_abi::{Cpu, Machine};
use coreloom_pool::policy::Nanos;
use coreloom_topology::{CoreCosts, Costs, Topology};

/// What a block asks of the hardware.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub flops: f64,
    pub bytes: f64,
    /// The share of `bytes` that the worker's last-level cache does not hold.
    pub missed: f64,
}

pub(crate) struct Hardware {
    threads: Vec<Thread>,
    cores: Vec<Core>,
    nodes: Vec<Node>,
    engaged_cores: usize,
    /// The cores that were busy when `all_busy` was measured.
    allowed_cores: usize,
    costs: Costs,
}

struct Thread {
    core: usize,
    node: usize,
    /// Which last-level cache it reads through, and that cache's size.
    domain: usize,
    cache_bytes: u64,
    costs: CoreCosts,
    engaged: bool,
    /// The rate at which its latest block would read memory if nobody else did.
    appetite: f64,
}

#[derive(Clone, Default)]
struct Core {
    threads: usize,
    engaged: usize,
}

#[derive(Clone, Default)]
struct Node {
    engaged: usize,
    appetite: f64,
}

/// Numbers the distinct keys of the CPUs from 0.
fn numbered<K: Ord>(machine: &Machine, key: fn(&Cpu) -> K) -> Vec<usize> {
    let mut numbers = BTreeMap::new();
    let mut number = |cpu| {
        let next = numbers.len();
        *numbers.entry(key(cpu)).or_insert(next)
    };
    machine.cpus.iter().map(&mut number).collect()
}

impl Hardware {
    pub fn new(topology: &Topology) -> Self {
        let (machine, core_costs) = (topology.machine(), topology.core_costs());
        let core = numbered(&machine, |cpu| cpu.core);
        let node = numbered(&machine, |cpu| cpu.node);
        let domain = numbered(&machine, |cpu| (cpu.package, cpu.l3));
        let thread = |(index, cpu): (usize, &Cpu)| Thread {
            core: core[index],
            node: node[index],
            domain: domain[index],
            cache_bytes: cpu.l3_bytes.max(cpu.l2_bytes),
            costs: core_costs[cpu.tier as usize],
            engaged: false,
            appetite: 0.0,
        };
        let mut cores = vec![Core::default(); core.len()];
        core.iter().for_each(|&core| cores[core].threads += 1);
        Self {
            threads: machine.cpus.iter().enumerate().map(thread).collect(),
            cores,
            nodes: vec![Node::default(); node.len()],
            engaged_cores: 0,
            allowed_cores: machine.one_per_core(&machine.allowed()).len(),
            costs: topology.costs(),
        }
    }

    pub fn shares_cache(&self, a: usize, b: usize) -> bool {
        self.threads[a].domain == self.threads[b].domain
    }

    /// What the worker's last-level cache holds for this process.
    pub fn cache_bytes(&self, worker: usize) -> f64 {
        let thread = &self.threads[worker];
        thread.cache_bytes as f64 * thread.costs.cache_share.value()
    }

    pub fn gflops(&self, worker: usize) -> f64 {
        self.threads[worker].costs.gflops.value()
    }

    pub fn wake(&self) -> Nanos {
        (self.costs.wake_us.value() * 1e3) as Nanos
    }

    /// The time until `to` sees what `from` has written.
    pub fn hop(&self, from: usize, to: usize) -> Nanos {
        match (from == to, self.shares_cache(from, to)) {
            (true, _) => 0,
            (_, true) => self.costs.near_hop_ns.value() as Nanos,
            (_, false) => self.costs.far_hop_ns.value() as Nanos,
        }
    }

    /// Says whether a worker has a job. Between that job's blocks it still counts as busy.
    pub fn engage(&mut self, worker: usize, engaged: bool) {
        let thread = &mut self.threads[worker];
        if std::mem::replace(&mut thread.engaged, engaged) == engaged {
            return;
        }
        let (core, node) = (&mut self.cores[thread.core], &mut self.nodes[thread.node]);
        if engaged {
            self.engaged_cores += usize::from(core.engaged == 0);
            (core.engaged, node.engaged) = (core.engaged + 1, node.engaged + 1);
        } else {
            (core.engaged, node.engaged) = (core.engaged - 1, node.engaged - 1);
            self.engaged_cores -= usize::from(core.engaged == 0);
            node.appetite -= std::mem::take(&mut thread.appetite);
        }
    }

    /// The time of a block that an engaged worker starts now.
    pub fn time(&mut self, worker: usize, demand: Demand) -> Nanos {
        let share = self.share_of_core(worker);
        let thread = &mut self.threads[worker];
        let costs = &thread.costs;
        let from_memory = demand.bytes * demand.missed;
        let compute = demand.flops / (costs.gflops.value() * share);
        let cached = (demand.bytes - from_memory) / (costs.cache_gb_per_second.value() * share);
        // Prefetching hides much of the shorter of the two times behind the longer, but not all.
        let at = |memory_rate: f64| {
            let transfer = cached + from_memory / memory_rate;
            (compute * compute + transfer * transfer).sqrt().max(1.0)
        };
        let own_rate = costs.memory_gb_per_second.value();
        let unhindered = at(own_rate);

        let node = &mut self.nodes[thread.node];
        let others = node.appetite - thread.appetite;
        thread.appetite = from_memory / unhindered;
        node.appetite = others + thread.appetite;
        // A worker gets what the others leave, and at least an equal share.
        let total = self.costs.node_gb_per_second.value();
        let available = (total - others).max(total / node.engaged as f64);
        match available < thread.appetite {
            true => (from_memory / available) as Nanos,
            false => unhindered as Nanos,
        }
    }

    /// The worker's speed relative to having the machine to itself.
    fn share_of_core(&self, worker: usize) -> f64 {
        let thread = &self.threads[worker];
        let core = &self.cores[thread.core];
        // From 1 for one alone to `full` for all, in a straight line.
        let between = |full: f64, busy: usize, all: usize| match busy {
            0 | 1 => 1.0,
            _ => 1.0 + (full - 1.0) * (busy - 1) as f64 / (all.max(busy) - 1) as f64,
        };
        let smt = between(thread.costs.smt_gain.value(), core.engaged, core.threads);
        let clock = between(
            thread.costs.all_busy.value(),
            self.engaged_cores,
            self.allowed_cores,
        );
        clock * smt / core.engaged as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hardware() -> Hardware {
        let text = r#"(
            version: 1,
            tiers: [(cpus: "0-3", costs: (
                gflops: Assumed(100), smt_gain: Assumed(1.25), memory_gb_per_second: Assumed(10),
            ))],
            siblings: ["0-1"],
            costs: (node_gb_per_second: Assumed(16)),
        )"#;
        Hardware::new(&Topology::from_ron(text).unwrap())
    }

    fn demand(flops: f64, bytes: f64) -> Demand {
        let missed = 1.0;
        Demand {
            flops,
            bytes,
            missed,
        }
    }

    #[test]
    fn siblings_share_a_core_and_other_cores_do_not() {
        let mut hardware = hardware();
        for (also_engaged, time) in [(0, 10_000), (2, 10_000), (1, 16_000)] {
            hardware.engage(also_engaged, true);
            assert_eq!(hardware.time(0, demand(1e6, 0.0)), time);
        }
    }

    #[test]
    fn memory_is_shared_only_with_those_that_want_it() {
        let mut hardware = hardware();
        hardware.engage(2, true);
        hardware.engage(3, true);
        hardware.time(3, demand(1e6, 0.0));
        assert_eq!(hardware.time(2, demand(0.0, 8e4)), 8_000);
        hardware.time(3, demand(0.0, 8e4));
        assert_eq!(hardware.time(2, demand(0.0, 8e4)), 10_000);
        hardware.engage(3, false);
        assert_eq!(hardware.time(2, demand(0.0, 8e4)), 8_000);
    }
}
