//! Whatever `/sys` and `/proc` hold, they give a machine that can be used and recorded.
//!
//! Each line of an input is `WHERE PATH TEXT`. It writes the text, with `|` for a new line, under
//! the folder of each CPU of a list, or with `/` under the root.

use std::fs;
use std::path::{Component, Path};

use coreloom_abi::CpuSet;
use coreloom_topology::Topology;

use crate::Target;
use crate::topology::assert_reads_back;

pub const TARGET: Target = Target {
    check,
    seeds: || {
        let seeds = include_str!("../seeds/sysfs.txt").split("\n\n");
        seeds.map(Vec::from).collect()
    },
};

const MAX_FOLDERS: usize = 8;

fn check(input: &[u8]) -> bool {
    let root = tempfile::tempdir().unwrap();
    for line in String::from_utf8_lossy(input).lines() {
        write(root.path(), line);
    }
    let topology = Topology::from_sysroot(root.path()).unwrap();
    assert!(!topology.machine().allowed().is_empty());
    assert_reads_back(&topology);
    topology.notes.is_empty()
}

/// Skips what cannot be written, or would not lie under `root`.
fn write(root: &Path, line: &str) -> Option<()> {
    let mut words = line.splitn(3, ' ');
    let (place, path, text) = (words.next()?, Path::new(words.next()?), words.next()?);
    let stays = |part| matches!(part, Component::Normal(_));
    let path = Some(path).filter(|path| path.components().all(stays))?;
    let folders = match place {
        "/" => vec![root.to_owned()],
        cpus => (cpus.parse::<CpuSet>().ok()?.iter().take(MAX_FOLDERS))
            .map(|cpu| root.join(format!("sys/devices/system/cpu/cpu{cpu}")))
            .collect(),
    };
    folders.iter().try_for_each(|folder| {
        let file = folder.join(path);
        fs::create_dir_all(file.parent()?).ok()?;
        fs::write(file, text.replace('|', "\n")).ok()
    })
}
