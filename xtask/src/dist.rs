//! `cargo xtask dist`: packs the command, the plugins, the C header, completions and licences.

use std::collections::{BTreeMap, BTreeSet};
use std::env::consts::{ARCH, DLL_SUFFIX, OS};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::{self, repository};

const COPIED: [(&str, &str); 4] = [
    ("runtime/abi/include/coreloom.h", "include/coreloom.h"),
    ("README.md", "README.md"),
    ("LICENSE-APACHE", "LICENSE-APACHE"),
    ("LICENSE-MIT", "LICENSE-MIT"),
];
/// Each under the name that its shell looks for.
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "completions/coreloom.bash"),
    ("zsh", "completions/_coreloom"),
    ("fish", "completions/coreloom.fish"),
];

pub fn run() -> Result<()> {
    let folder = process::target_folder()?.join("dist");
    println!("{}", pack(&folder)?.display());
    Ok(())
}

/// Writes the archive into `folder`, and gives its path. It holds one folder of its own name.
pub fn pack(folder: &Path) -> Result<PathBuf> {
    let name = format!("coreloom-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION"));
    let stage = tempfile::tempdir()?;
    fill(&stage.path().join(&name))?;
    fs::create_dir_all(folder)?;
    let archive = folder.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "-czf"]).arg(&archive);
    process::run(tar.arg("-C").arg(stage.path()).arg(name))?;
    Ok(archive)
}

fn fill(root: &Path) -> Result<()> {
    fs::create_dir_all(root.join("include"))?;
    fs::create_dir_all(root.join("completions"))?;
    let sources = build_into(root)?;
    fs::write(root.join("LICENSE-THIRD-PARTY"), notices(&sources)?)?;
    for (from, to) in COPIED {
        fs::copy(repository().join(from), root.join(to))?;
    }
    for (shell, file) in COMPLETIONS {
        let mut coreloom = Command::new(root.join("coreloom"));
        fs::write(
            root.join(file),
            process::output(coreloom.args(["completions", shell]))?,
        )?;
    }
    Ok(())
}

/// The packages of the schedulers and the devices.
pub fn plugins() -> Result<Vec<String>> {
    let metadata = process::metadata()?;
    let is_plugin = |package: &&Value| {
        let manifest = Path::new(package["manifest_path"].as_str().unwrap_or_default());
        let parent = manifest.ancestors().nth(2);
        ["plugins", "schedulers"]
            .iter()
            .any(|it| parent == Some(&repository().join(it)))
    };
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let names = packages
        .filter(is_plugin)
        .filter_map(|it| it["name"].as_str());
    Ok(names.map(str::to_owned).collect())
}

/// Builds the command and every plugin's dylib, and gives the folders of others' crates in them.
fn build_into(root: &Path) -> Result<BTreeSet<PathBuf>> {
    let plugins = plugins()?;
    let mut args = vec!["--release", "--locked", "--package", "coreloom"];
    args.extend(plugins.iter().flat_map(|name| ["--package", name]));
    let artifacts = process::artifacts(&args)?;
    let built = process::target_folder()?.join("release");
    let dylibs = plugins.iter().map(|plugin| dylib(plugin));
    for file in dylibs.chain(["coreloom".to_owned()]) {
        let copied = fs::copy(built.join(&file), root.join(&file));
        copied.with_context(|| format!("cannot copy {file} from {}", built.display()))?;
    }
    let manifests = artifacts
        .iter()
        .filter_map(|it| it["manifest_path"].as_str());
    let folders = manifests.filter_map(|manifest| Path::new(manifest).parent());
    let others = folders.filter(|folder| !folder.starts_with(repository()));
    Ok(others.map(Path::to_owned).collect())
}

/// The file of a plugin's package.
pub fn dylib(package: &str) -> String {
    format!("lib{}{DLL_SUFFIX}", package.replace('-', "_"))
}

/// Each licence text in these crates' folders, once, below the crates that have it.
fn notices(sources: &BTreeSet<PathBuf>) -> Result<String> {
    let mut holders = BTreeMap::<String, Vec<_>>::new();
    for source in sources {
        let mut texts = Vec::new();
        for entry in fs::read_dir(source)? {
            let file = entry?.path();
            let name = file
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .to_uppercase();
            let starts = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"];
            if file.is_file() && starts.iter().any(|start| name.starts_with(start)) {
                texts.push(String::from_utf8_lossy(&fs::read(file)?).into_owned());
            }
        }
        if texts.is_empty() {
            let manifest = fs::read_to_string(source.join("Cargo.toml"))?;
            let is_terms = |line: &&str| {
                ["license =", "repository ="]
                    .iter()
                    .any(|it| line.starts_with(it))
            };
            texts.push(
                manifest
                    .lines()
                    .filter(is_terms)
                    .collect::<Vec<_>>()
                    .join("\n"),
            );
        }
        for text in texts {
            let name = source.file_name().unwrap_or_default().to_string_lossy();
            holders
                .entry(text.trim().to_owned())
                .or_default()
                .push(name);
        }
    }
    let sections = holders
        .iter()
        .map(|(text, names)| format!("==== {}\n\n{text}\n\n", names.join(", ")));
    Ok(sections.collect())
}
