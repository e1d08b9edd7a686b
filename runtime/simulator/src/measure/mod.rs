//! Microbenchmarks that fill in the live machine's costs. No model is involved.
//!
//! A figure that the allowed CPUs cannot show, such as the gain from SMT on cores without it,
//! stays assumed.

mod latency;
mod product;
mod rate;

use std::hint::black_box;

use coreloom_abi::{Cpu, CpuId, Error, Machine, Result};
use coreloom_host::config::{Config, Environment};
use coreloom_host::plugins::{Plugins, Registry, Role};
use coreloom_topology::{CoreCosts, Figure, Topology};

use product::Product;
use rate::{Work, rates};

/// Makes one thread's arithmetic: a piece of work that returns the operations that it did.
type Kernel<'a> = &'a (dyn Fn() -> Work + Sync);

const MIB: u64 = 1 << 20;
const CACHE_LINE: usize = 64;
const PASSES: usize = 5;

/// The live machine with its costs measured, which takes a few seconds. Its arithmetic is that
/// of the first of the default devices.
pub fn measure(plugins: &Plugins, environment: &Environment) -> Result<Topology> {
    let Some((_, driver)) = plugins.defaults.devices.first() else {
        return Err(Error::new("there is no default device to measure with"));
    };
    let config = Config::new();
    let device = Registry::new(&config, plugins, environment)
        .and_then(|mut registry| registry.open(driver, Role::Device, &[]))
        .map_err(Error::new)?;
    let mut topology = Topology::live();
    let product = Product::compile(&device.instance, &topology.machine())
        .map_err(|error| error.context(format!("cannot measure with {}", driver.name())))?;
    fill_in(&mut topology, &|| product.work())?;
    Ok(topology)
}

fn fill_in(topology: &mut Topology, kernel: Kernel<'_>) -> Result<()> {
    let machine = topology.machine();
    let bench = Bench {
        // More threads than the quota allows would measure the throttling.
        slots: (machine.quota_cpus).map_or(usize::MAX, |quota| (quota as usize).max(1)),
        spare_bytes: topology.memory_limit_bytes.unwrap_or(u64::MAX) / 4,
        machine: &machine,
        kernel,
    };
    let mut core_costs = topology.core_costs();
    for (tier, costs) in (0..).zip(&mut core_costs) {
        if let Some(cpu) = bench.find(|cpu| cpu.tier == tier) {
            bench.measure_arithmetic(cpu, costs)?;
            bench.measure_reading(cpu, costs)?;
        }
    }

    let mut costs = topology.costs();
    let first = bench.fastest();
    let node = bench.cores(|cpu| cpu.node == first.node);
    costs.node_gb_per_second = measured(bench.memory_rate(first, &node)?);
    let other_core = |cpu: &Cpu| cpu.core != first.core && bench.slots > 1;
    let is_near = |cpu: &Cpu| (cpu.l3, cpu.package) == (first.l3, first.package);
    let near = bench.find(|cpu| other_core(cpu) && is_near(cpu));
    let far = bench.find(|cpu| other_core(cpu) && !is_near(cpu));
    if let Some(near) = near {
        costs.near_hop_ns = measured(latency::hop_ns(first.id, near.id)?);
    }
    if let Some(far) = far {
        costs.far_hop_ns = measured(latency::hop_ns(first.id, far.id)?);
    }
    let sleeper = near.or(far).unwrap_or(first);
    costs.wake_us = measured(latency::wake_ns(first.id, sleeper.id)? / 1e3);
    topology.set_costs(costs, &core_costs);
    Ok(())
}

struct Bench<'a> {
    machine: &'a Machine,
    kernel: Kernel<'a>,
    slots: usize,
    spare_bytes: u64,
}

impl Bench<'_> {
    fn find(&self, wanted: impl Fn(&Cpu) -> bool) -> Option<&Cpu> {
        (self.machine.cpus.iter()).find(|cpu| cpu.allowed && wanted(cpu))
    }

    fn fastest(&self) -> &Cpu {
        let allowed = self.machine.cpus.iter().filter(|cpu| cpu.allowed);
        let fastest = allowed.min_by_key(|cpu| cpu.tier);
        fastest.expect("a topology allows at least one CPU")
    }

    /// One allowed CPU of each wanted core, as far as the quota goes.
    fn cores(&self, wanted: impl Fn(&Cpu) -> bool) -> Vec<CpuId> {
        let cpus = self.machine.select(|cpu| cpu.allowed && wanted(cpu));
        let cores = self.machine.one_per_core(&cpus);
        cores.iter().take(self.slots).collect()
    }

    /// Every figure is the median of passes at different times, since a core's speed comes and goes.
    fn measure_arithmetic(&self, cpu: &Cpu, costs: &mut CoreCosts) -> Result<()> {
        let core = (self.machine).select(|other| other.allowed && other.core == cpu.core);
        let siblings: Vec<CpuId> = core.iter().collect();
        let mut crowd = vec![cpu.id];
        crowd.extend(self.cores(|other| other.core != cpu.core));
        crowd.truncate(self.slots);

        let [mut gflops, mut smt_gain, mut all_busy] = [const { Vec::new() }; 3];
        for _ in 0..PASSES {
            let alone = rates(&[cpu.id], self.kernel)?[0];
            gflops.push(alone);
            if (2..=self.slots).contains(&siblings.len()) {
                smt_gain.push(rates(&siblings, self.kernel)?.iter().sum::<f64>() / alone);
            }
            if crowd.len() > 1 {
                all_busy.push((rates(&crowd, self.kernel)?[0] / alone).min(1.0));
            }
        }
        for (figure, passes) in [
            (&mut costs.gflops, gflops),
            (&mut costs.smt_gain, smt_gain),
            (&mut costs.all_busy, all_busy),
        ] {
            if !passes.is_empty() {
                *figure = measured(median(passes));
            }
        }
        Ok(())
    }

    fn measure_reading(&self, cpu: &Cpu, costs: &mut CoreCosts) -> Result<()> {
        let memory_rate = self.memory_rate(cpu, &[cpu.id])?;
        costs.memory_gb_per_second = measured(memory_rate);
        // Too much for the L2 and little for the L3, or else what the last level does hold.
        let least = match (cpu.l2_bytes, cpu.l3_bytes) {
            (0, 0) => return Ok(()),
            (l2, 0) => l2 / 2,
            (l2, l3) => (4 * l2).max(4 * MIB).min(l3 / 2),
        };
        let rate_over = |bytes| Ok::<_, Error>(rates(&[cpu.id], &|| reader(bytes))?[0]);
        let cache_rate = rate_over(least)?;
        costs.cache_gb_per_second = measured(cache_rate);

        let size = cpu.l3_bytes.max(cpu.l2_bytes);
        if size <= self.spare_bytes && cache_rate > memory_rate {
            // A buffer's rate lies between the two as far as the cache holds it.
            let mut held = least as f64;
            for bytes in [size / 4, size / 2, size]
                .into_iter()
                .filter(|&bytes| bytes > least)
            {
                let saved = |rate: f64| memory_rate.recip() - rate.recip();
                let found = (saved(rate_over(bytes)?) / saved(cache_rate)).min(1.0);
                held = held.max(found * bytes as f64);
            }
            costs.cache_share = measured(held / size as f64);
        }
        Ok(())
    }

    /// The bytes a nanosecond that `cpus` together read from more than `near`'s caches hold.
    fn memory_rate(&self, near: &Cpu, cpus: &[CpuId]) -> Result<f64> {
        let node = self.machine.select(|cpu| cpu.node == near.node);
        let caches = self.machine.group_by(&node, |cpu| cpu.l3).len() as u64;
        let bytes = (4 * caches * near.l3_bytes).clamp(128 * MIB, 2048 * MIB);
        let each = bytes.min(self.spare_bytes) / cpus.len() as u64;
        Ok(rates(cpus, &|| reader(each))?.iter().sum())
    }
}

/// Work that goes round a buffer of `bytes`, a piece at a time, fetching every cache line.
fn reader(bytes: u64) -> Work {
    // Filled by the thread that reads it, so that its pages are real and on that thread's node.
    let buffer = vec![1u8; (bytes as usize).max(CACHE_LINE)];
    let mut start = 0;
    Box::new(move || {
        let piece = &buffer[start..buffer.len().min(start + MIB as usize)];
        start = (start + piece.len()) % buffer.len();
        let lines = black_box(piece).as_chunks::<CACHE_LINE>().0;
        black_box(lines.iter().fold(0, |bits, line| bits | line[0]));
        piece.len() as u64
    })
}

/// `value` to three digits, which is more than a measurement means.
fn measured(value: f64) -> Figure {
    let rounded = format!("{:.2e}", value.clamp(1e-3, 1e6)).parse();
    Figure::Measured(rounded.unwrap_or(value))
}

/// The middle of `samples`, which a few interruptions do not move.
fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use coreloom_abi::CpuSet;

    use super::*;

    #[test]
    fn only_what_the_allowed_cpus_can_show_is_called_measured() {
        let mut topology = Topology::live();
        let cpu = topology.machine().allowed().first().unwrap();
        let tier = topology.machine().cpu(cpu).unwrap().tier as usize;
        topology.allowed = Some(CpuSet::from_iter([cpu]));
        topology.memory_limit_bytes = Some(16 * MIB);
        fill_in(&mut topology, &|| Box::new(|| black_box(1))).unwrap();

        let topology = Topology::from_ron(&topology.to_ron()).unwrap();
        let (core, costs) = (topology.core_costs()[tier], topology.costs());
        for figure in [core.gflops, core.memory_gb_per_second, costs.wake_us] {
            assert!(figure.is_measured());
        }
        for figure in [core.smt_gain, core.all_busy, costs.near_hop_ns] {
            assert!(!figure.is_measured());
        }
    }
}
