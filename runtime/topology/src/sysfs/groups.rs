//! Reads which CPUs share a core, a cache, a package and a NUMA node.
//!
//! Sharing comes from the kernel's lists, never from its ids, which repeat on some machines. Lists
//! are cut down to the online CPUs, and a CPU whose own file is bad is found in its neighbours'.

use std::collections::BTreeMap;

use coreloom_abi::{CpuId, CpuSet};

use super::cpu_folder;
use super::files::Files;
use crate::Caches;
use crate::topology::{in_order, only, union};

/// No core has more hardware threads (POWER8). Some hypervisors call a whole guest one core.
const MAX_SIBLINGS: usize = 8;

/// Adds `set` to disjoint `groups`, joining those that it touches.
fn join(groups: &mut Vec<CpuSet>, mut set: CpuSet) {
    let touched: Vec<CpuSet> = (groups.extract_if(.., |group| !group.is_disjoint(&set))).collect();
    set |= &union(&touched);
    groups.push(set);
}

/// The CPUs of each core that has several.
pub(super) fn siblings(files: &Files, online: &CpuSet) -> Vec<CpuSet> {
    let (mut cores, mut known) = (Vec::new(), CpuSet::new());
    for cpu in online.iter() {
        if known.contains(cpu) {
            continue;
        }
        let folder = format!("{}/topology", cpu_folder(cpu));
        let listed = (files.list_or_mask(&folder, "core_cpus_list", "core_cpus"))
            .or_else(|| files.list_or_mask(&folder, "thread_siblings_list", "thread_siblings"));
        let Some(listed) = listed else { continue };
        let core = &(&listed & online) | &only(cpu);
        known |= &core;
        if core.len() > 1 {
            join(&mut cores, core);
        }
    }
    let unknown = online - &known;
    if !unknown.is_empty() {
        files.remark(format!(
            "no SMT sibling lists for CPUs {unknown}: each is taken as a core of its own"
        ));
    }
    for core in cores.extract_if(.., |core| core.len() > MAX_SIBLINGS) {
        files.remark(format!(
            "CPUs {core} are listed as one core, which no hardware has: each is taken as its own"
        ));
    }
    in_order(cores)
}

/// The data caches of one level: the CPUs and the KiB, or 0, of each.
#[derive(Default)]
pub(super) struct Level {
    caches: Vec<(CpuSet, u32)>,
    /// The CPUs of the caches whose size is known, for which nothing more need be read.
    complete: CpuSet,
}

impl Level {
    pub fn cpus(&self) -> CpuSet {
        union(self.sets())
    }

    pub fn sets(&self) -> impl Iterator<Item = &CpuSet> {
        self.caches.iter().map(|(cpus, _)| cpus)
    }

    pub fn kib(&self, cpu: CpuId) -> Option<u32> {
        let (_, kib) = self.caches.iter().find(|(cpus, _)| cpus.contains(cpu))?;
        (*kib > 0).then_some(*kib)
    }

    fn add(&mut self, mut cpus: CpuSet, mut kib: u32) {
        let listed = cpus.clone();
        for (touched, size) in (self.caches).extract_if(.., |(set, _)| !set.is_disjoint(&listed)) {
            cpus |= &touched;
            kib = kib.max(size);
        }
        if kib > 0 {
            self.complete |= &cpus;
        }
        self.caches.push((cpus, kib));
    }

    /// The form that a file has: by size, with the private caches in one list.
    pub fn by_size(&self, cores: &[CpuSet]) -> Vec<Caches> {
        let mut caches: Vec<_> = self.caches.iter().collect();
        caches.sort_by_cached_key(|(cpus, _)| cpus.first());
        let mut sizes = Vec::<Caches>::new();
        for (cpus, kib) in caches {
            let index = sizes.iter().position(|size| size.kib == *kib);
            let index = index.unwrap_or(sizes.len());
            sizes.resize_with(sizes.len().max(index + 1), Caches::default);
            sizes[index].kib = *kib;
            match cores.contains(cpus) {
                true => sizes[index].per_core |= cpus,
                false => sizes[index].shared_by.push(cpus.clone()),
            }
        }
        sizes
    }
}

/// Levels 1, 2 and 3.
pub(super) fn caches(files: &Files, online: &CpuSet) -> [Level; 3] {
    let mut levels: [Level; 3] = Default::default();
    let mut unlisted = CpuSet::new();
    for cpu in online.iter() {
        let folder = format!("{}/cache", cpu_folder(cpu));
        for index in files.numbered(&folder, "index") {
            let folder = format!("{folder}/index{index}");
            let Some(number @ 1..=3) = files.number::<usize>(&format!("{folder}/level")) else {
                continue;
            };
            let level = &mut levels[number - 1];
            let for_code =
                || files.text(&format!("{folder}/type")).as_deref() == Some("Instruction");
            if level.complete.contains(cpu) || for_code() {
                continue;
            }
            let Some(listed) = files.list_or_mask(&folder, "shared_cpu_list", "shared_cpu_map")
            else {
                unlisted.insert(cpu);
                level.add(only(cpu), 0);
                continue;
            };
            let kib = files.parsed(&format!("{folder}/size"), "a size", parse_kib);
            level.add(&(&listed & online) | &only(cpu), kib.unwrap_or(0));
        }
    }
    if !unlisted.is_empty() {
        files.remark(format!(
            "a cache of CPUs {unlisted} does not list who shares it: \
             it is taken as private unless another CPU lists it"
        ));
    }
    let unknown = online - &union(levels.iter().flat_map(Level::sets));
    if !unknown.is_empty() {
        files.remark(format!("no caches are listed for CPUs {unknown}"));
    }
    levels
}

fn parse_kib(text: &str) -> Option<u32> {
    match text.strip_suffix('M') {
        Some(mib) => mib.parse::<u32>().ok()?.checked_mul(1024),
        None => text.strip_suffix('K')?.parse().ok(),
    }
}

/// The CPUs of each package. CPUs in one of the sets of `together` are in one package whatever
/// their ids say: older ARM kernels call each cluster a package, though all share a cache.
pub(super) fn packages<'a>(
    files: &Files,
    online: &CpuSet,
    together: impl Iterator<Item = &'a CpuSet>,
) -> Vec<CpuSet> {
    let (mut by_id, mut packages) = (BTreeMap::<i64, CpuSet>::new(), Vec::new());
    for cpu in online.iter() {
        let folder = format!("{}/topology", cpu_folder(cpu));
        if let Some(id @ 0..) = files.number(&format!("{folder}/physical_package_id")) {
            by_id.entry(id).or_default().insert(cpu);
        } else if let Some(listed) =
            (files.list_or_mask(&folder, "package_cpus_list", "package_cpus"))
                .or_else(|| files.list_or_mask(&folder, "core_siblings_list", "core_siblings"))
        {
            join(&mut packages, &(&listed & online) | &only(cpu));
        }
    }
    by_id.into_values().for_each(|set| join(&mut packages, set));
    let stated = union(&packages);
    for set in together.filter(|set| !set.is_disjoint(&stated)) {
        join(&mut packages, set.clone());
    }
    let mut packages = in_order(packages);
    let unknown = online - &union(&packages);
    if !unknown.is_empty() {
        files.remark(format!(
            "no package is given for CPUs {unknown}: they are taken to be in the first"
        ));
        packages.resize(packages.len().max(1), CpuSet::new());
        packages[0] |= &unknown;
    }
    in_order(packages)
}

/// The CPUs of each node that has any.
pub(super) fn nodes(files: &Files, online: &CpuSet, packages: &[CpuSet]) -> BTreeMap<u32, CpuSet> {
    const FOLDER: &str = "sys/devices/system/node";
    let numbers = files.numbered(FOLDER, "node");
    // A kernel built without NUMA has no such folder.
    if numbers.is_empty() {
        return BTreeMap::from([(0, online.clone())]);
    }
    let (mut nodes, mut left) = (BTreeMap::new(), online.clone());
    for number in numbers {
        let listed = files.list_or_mask(&format!("{FOLDER}/node{number}"), "cpulist", "cpumap");
        let cpus = &listed.unwrap_or_default() & &left;
        if !cpus.is_empty() {
            left -= &cpus;
            nodes.insert(number, cpus);
        }
    }
    // Memory is attached to a socket, so CPUs in no node are at least not in another socket's.
    for cpus in packages.iter().map(|package| package & &left) {
        if let Some(number) = (0..).find(|n| !nodes.contains_key(n))
            && !cpus.is_empty()
        {
            files.remark(format!(
                "CPUs {cpus} are in no NUMA node: they are taken as node {number}"
            ));
            nodes.insert(number, cpus);
        }
    }
    nodes
}
