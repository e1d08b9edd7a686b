//! Made-up `/sys` and `/proc` trees, for tests.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use coreloom_abi::CpuSet;

use crate::Topology;

pub(crate) fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

pub(crate) struct Tree(tempfile::TempDir);

impl Tree {
    /// One package of single-threaded cores, with private L1 and L2 caches.
    pub fn new(online: &str) -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        tree.file("sys/devices/system/cpu/online", online);
        tree.each(online, "topology/physical_package_id", 0);
        for cpu in set(online).iter() {
            tree.cores(&[&cpu.to_string()]);
        }
        tree
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn read(&self) -> Topology {
        Topology::from_sysroot(self.root()).unwrap()
    }

    pub fn file(&self, path: &str, text: impl Display) -> &Self {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
        self
    }

    pub fn remove(&self, path: &str) -> &Self {
        let path = self.root().join(path);
        (fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))).unwrap();
        self
    }

    /// Writes one file in the folder of each of `cpus`.
    pub fn each(&self, cpus: &str, name: &str, text: impl Display) -> &Self {
        for cpu in set(cpus).iter() {
            self.file(&format!("{}/{name}", super::cpu_folder(cpu)), &text);
        }
        self
    }

    pub fn cores(&self, cores: &[&str]) -> &Self {
        for core in cores {
            self.each(core, "topology/thread_siblings_list", core);
            self.cache(1, core, 32).cache(2, core, 1024);
        }
        self
    }

    pub fn cache(&self, level: u32, cpus: &str, kib: u32) -> &Self {
        let name = |file: &str| format!("cache/index{level}/{file}");
        self.each(cpus, &name("level"), level)
            .each(cpus, &name("shared_cpu_list"), cpus)
            .each(cpus, &name("size"), format!("{kib}K"))
    }

    pub fn mhz(&self, cpus: &str, mhz: u32) -> &Self {
        self.each(cpus, "cpufreq/cpuinfo_max_freq", mhz * 1000)
    }

    pub fn rating(&self, cpus: &str, rating: u32) -> &Self {
        self.each(cpus, "acpi_cppc/highest_perf", rating)
    }

    pub fn capacity(&self, cpus: &str, capacity: u32) -> &Self {
        self.each(cpus, "cpu_capacity", capacity)
    }

    pub fn pmu(&self, name: &str, cpus: &str) -> &Self {
        self.file(&format!("sys/devices/cpu_{name}/cpus"), cpus)
    }

    pub fn arm_part(&self, cpus: &str, part: u32) -> &Self {
        let midr = format!("{:#018x}", 0x410f_0000 | part << 4);
        self.each(cpus, "regs/identification/midr_el1", midr)
    }

    /// Every file of the tree.
    pub fn files(&self) -> Vec<PathBuf> {
        let (mut files, mut folders) = (Vec::new(), vec![self.root().to_owned()]);
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).unwrap().map(|e| e.unwrap().path()) {
                if path.is_dir() {
                    &mut folders
                } else {
                    &mut files
                }
                .push(path);
            }
        }
        files
    }
}
