//! The reader against made-up machines, sound and damaged.

use std::fs;

use coreloom_abi::{CoreClass, CpuId, Isa};

use super::fixture::{Tree, set};
use crate::Topology;

/// Each tier as `CPUs class speed`, with `!` after a straggler.
fn tiers(tree: &Tree) -> String {
    let tiers = tree.read().tiers.into_iter().map(|tier| {
        let mark = if tier.straggler { "!" } else { "" };
        format!("{} {:?} {}{mark}", tier.cpus, tier.class, tier.speed)
    });
    tiers.collect::<Vec<_>>().join("; ")
}

/// Two P-cores with odd pairs and a favoured one, four E-cores, and two LP-E cores.
fn meteor_lake() -> Tree {
    let tree = Tree::new("0-9");
    tree.cores(&["0,3", "1-2"]).cache(3, "0-7", 12288);
    tree.cache(2, "4-7", 2048).cache(2, "8-9", 2048);
    tree.pmu("core", "0-3").pmu("atom", "4-9");
    tree.mhz("0,3", 4800).mhz("1-2", 5100);
    tree.mhz("4-7", 3800).mhz("8-9", 2500);
    tree.rating("0-3", 64).rating("4-7", 38).rating("8-9", 25);
    tree.file("sys/devices/system/node/node0/cpulist", "0-9");
    tree
}

#[test]
fn slow_cores_without_l3_are_stragglers() {
    let tree = meteor_lake();
    let expected = "0-3 Performance 1; 4-7 Efficient 0.59; 8-9 LowPower 0.39!";
    assert_eq!(tiers(&tree), expected);
    assert_eq!(tree.read().siblings, [set("0,3"), set("1-2")]);
    assert_eq!(tree.read().notes, [""; 0]);
}

#[test]
fn low_power_cores_that_are_half_the_machine_are_kept_however_slow() {
    let tree = Tree::new("0-7");
    tree.pmu("core", "0-3").pmu("atom", "4-7");
    tree.cache(3, "0-3", 8192).mhz("0-3", 4800).mhz("4-7", 2400);
    assert_eq!(tiers(&tree), "0-3 Performance 1; 4-7 LowPower 0.3");
}

#[test]
fn flat_ratings_on_a_hybrid_give_way_to_clocks() {
    let tree = Tree::new("0-3");
    tree.pmu("core", "0-1").pmu("atom", "2-3");
    tree.capacity("0-3", 1024).rating("0-3", 255);
    tree.mhz("0-1", 3200).mhz("2-3", 3100);
    assert_eq!(tiers(&tree), "0-1 Performance 1; 2-3 Efficient 0.58");
}

#[test]
fn the_l1_size_tells_designs_apart_where_the_kernel_does_not() {
    let tree = Tree::new("0-2");
    tree.cache(1, "2", 48).mhz("0-1", 2800).mhz("2", 3000);
    assert_eq!(tiers(&tree), "2 Performance 1; 0-1 Efficient 0.56");
}

#[test]
fn compact_zen_cores_are_a_tier_but_a_stacked_cache_is_not() {
    let tree = Tree::new("0-5");
    tree.cache(3, "0-1", 98304).cache(3, "2-5", 32768);
    tree.mhz("0-1", 5250).mhz("2-5", 5700);
    tree.rating("0-1", 166).rating("2-5", 236);
    assert_eq!(tiers(&tree), "0-5 Performance 1");

    tree.mhz("0-1", 5090).mhz("2-5", 3320);
    tree.rating("0-1", 200).rating("2-5", 128);
    assert_eq!(tiers(&tree), "0-1 Performance 1; 2-5 Efficient 0.64");
}

#[test]
fn arm_designs_are_tiers_and_their_speed_bins_are_not() {
    let tree = Tree::new("0-7");
    tree.arm_part("0-3", 0xd05).arm_part("4-7", 0xd0b);
    tree.mhz("0-3", 1800).mhz("4-5", 2256).mhz("6-7", 2352);
    assert_eq!(tiers(&tree), "4-7 Performance 1; 0-3 Efficient 0.47");

    tree.arm_part("7", 0xd44).capacity("7", 1024);
    tree.capacity("4-6", 800).capacity("0-3", 256);
    let expected = "7 Performance 1; 4-6 Performance 0.78; 0-3 Efficient 0.25";
    assert_eq!(tiers(&tree), expected);
}

#[test]
fn a_missing_l3_means_nothing_on_a_uniform_machine() {
    let tree = Tree::new("0-3");
    assert_eq!(tiers(&tree), "0-3 Performance 1");
    tree.cache(3, "0-1", 4096);
    assert_eq!(tiers(&tree), "0-3 Performance 1");
}

#[test]
fn clusters_that_share_a_cache_are_one_package() {
    let tree = Tree::new("0-3");
    tree.each("2-3", "topology/physical_package_id", 8442);
    assert_eq!(tree.read().packages, [set("0-1"), set("2-3")]);
    tree.cache(3, "0-3", 3072);
    assert_eq!(tree.read().packages, []);
}

#[test]
fn sparse_and_high_numbers_masks_and_nul_bytes_are_read() {
    let tree = Tree::new("33,63-64,1023-1024");
    tree.each("63-65", "topology/thread_siblings_list", "63-65\n\0");
    tree.file("sys/devices/system/cpu/present", "0,33,63-65,1023-1024");
    tree.file(
        "sys/devices/system/node/node2/cpumap",
        "1,80000002,00000001",
    );
    tree.file("sys/devices/system/node/node8/cpulist", "1000-1030");
    tree.file("sys/devices/system/node/node250/cpulist", "");
    let topology = tree.read();
    assert_eq!(topology.siblings, [set("63-64")]);
    assert_eq!(topology.offline, set("0,65"));
    let nodes = [(2, set("33,63-64")), (8, set("1023-1024"))];
    assert_eq!(topology.nodes, nodes.into());
    assert_eq!(topology.machine().cpu(CpuId(1024)).unwrap().node.0, 8);
}

#[test]
fn a_guest_that_is_all_one_core_is_not_believed() {
    let tree = Tree::new("0-15");
    tree.each("0-15", "topology/thread_siblings_list", "0-15");
    let topology = tree.read();
    assert_eq!(topology.siblings, []);
    assert!(topology.notes[0].contains("0-15 are listed as one core"));
}

#[test]
fn cpuinfo_gives_the_name_and_instructions_and_at_need_the_cpus() {
    let tree = Tree::new("0");
    let cpu = |id| format!("processor\t: {id}\nmodel name\t: A  \"chip\"\nflags\t: fma avx2\n\n");
    tree.remove("sys").file("proc/cpuinfo", cpu(0) + &cpu(2));
    let topology = tree.read();
    assert_eq!((topology.online(), topology.isa), (set("0,2"), Isa::Avx2));
    assert!(topology.notes[0].contains("from /proc/cpuinfo"));
    let again = Topology::from_ron(&topology.to_ron()).unwrap();
    assert_eq!(again.name, "A \"chip\"");
}

#[test]
fn no_one_damaged_file_loses_a_cpu_or_makes_a_core_low_power() {
    let tree = meteor_lake();
    for file in tree.files() {
        let sound = fs::read(&file).unwrap();
        let damages: [Option<&[u8]>; 3] = [None, Some(b""), Some(b"\xff-99999999999999999999")];
        for damage in damages {
            damage
                .map_or_else(|| fs::remove_file(&file), |d| fs::write(&file, d))
                .unwrap();
            let topology = tree.read();
            let machine = topology.machine();
            let case = format!("{} as {damage:?}", file.display());
            assert_eq!(machine.allowed(), set("0-9"), "{case}");
            let low_power = machine.select(|cpu| cpu.class == CoreClass::LowPower);
            assert_eq!(low_power, set("8-9"), "{case}");
            let again = Topology::from_ron(&topology.to_ron());
            assert_eq!(again.map(|again| again.machine()), Ok(machine), "{case}");
        }
        fs::write(&file, sound).unwrap();
    }
}

#[test]
fn what_no_machine_has_can_still_be_recorded() {
    let tree = Tree::new("0-3");
    tree.cores(&["0-1", "2-3"]).mhz("0-2", 4000).mhz("3", 1000);
    tree.file("proc/self/mounts", "none / cgroup2 rw 0 0");
    tree.file("cpu.max", "1 100000000");
    let again = Topology::from_ron(&tree.read().to_ron()).unwrap();
    assert_eq!((again.tiers.len(), again.quota_cpus), (1, Some(1e-6)));
}

#[test]
fn bad_files_are_reported_once_for_each_cause() {
    let tree = meteor_lake();
    tree.each("0-9", "cpufreq/cpuinfo_max_freq", "<unknown>");
    tree.remove("sys/devices/system/cpu/cpu5/acpi_cppc");
    let notes = tree.read().notes;
    assert_eq!(notes.len(), 2, "{notes:?}");
    assert!(notes[0].ends_with("cpu0/cpufreq/cpuinfo_max_freq and 9 more: not a number"));
    assert!(notes[1].starts_with("no rating is given for CPUs 5"));
}

#[test]
fn the_live_machine_has_an_allowed_cpu_and_reads_back() {
    let topology = Topology::live();
    assert!(!topology.machine().allowed().is_empty());
    let again = Topology::from_ron(&topology.to_ron()).unwrap();
    assert_eq!(again.machine(), topology.machine());
}
