//! Which models' files a reload must read again. The rest keep their graphs, and so their weights.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use coreloom_graph::{Graph, external_files};

use crate::config::ModelConfig;
use crate::plan::{Graphs, Source, source};
use crate::{Config, Plan};

/// Whose files a change looks at.
#[derive(Clone, Copy)]
pub enum Reread<'a> {
    Changed,
    /// Other models go on even if their files have been deleted.
    Only(&'a str),
    Nothing,
}

/// For the model's file and each of its external ones: where it leads, its length, and its time.
type Stamp = Vec<(PathBuf, Option<(PathBuf, u64, SystemTime)>)>;

#[derive(Default)]
pub struct Files {
    /// A reload that fails leaves the older ones in use.
    versions: BTreeMap<Source, Vec<Version>>,
}

struct Version {
    stamp: Stamp,
    file: PathBuf,
    graph: Arc<Graph>,
}

impl Files {
    /// The graphs that are still good, and the stamps of the other files, taken before they are
    /// read so that a change in between is seen next time.
    pub fn survey(&self, config: &Config, reread: Reread) -> (Graphs, BTreeMap<Source, Stamp>) {
        let (mut known, mut stamps) = (Graphs::new(), BTreeMap::new());
        for (name, model) in &config.models {
            let may_be_gone = matches!(reread, Reread::Only(only) if only != name);
            let is_good = |version: &&Version| {
                let is_same = |(path, then): &(PathBuf, _)| match look(path) {
                    None if may_be_gone => true,
                    now => now == *then,
                };
                matches!(reread, Reread::Nothing) || version.stamp.iter().all(is_same)
            };
            let path = &source(model);
            match self
                .versions
                .get(path)
                .and_then(|all| all.iter().find(is_good))
            {
                Some(good) => {
                    _ = known.insert(path.clone(), (good.file.clone(), good.graph.clone()))
                }
                None => _ = stamps.entry(path.clone()).or_insert_with(|| stamp(model)),
            }
        }
        known.retain(|path, _| !stamps.contains_key(path));
        (known, stamps)
    }

    pub fn remember(&mut self, plan: &Plan, mut stamps: BTreeMap<Source, Stamp>) {
        for model in plan.models.values() {
            if let Some((path, stamp)) = stamps.remove_entry(&source(&model.config)) {
                let (file, graph) = (model.file.clone(), model.graph.clone());
                let versions = self.versions.entry(path).or_default();
                versions.insert(0, Version { stamp, file, graph });
            }
        }
    }

    /// Lets go of the graphs that `plan` does not use.
    pub fn keep_only(&mut self, plan: &Plan) {
        let mut before = std::mem::take(&mut self.versions);
        for model in plan.models.values() {
            if let Some((path, mut versions)) = before.remove_entry(&source(&model.config)) {
                versions.retain(|version| Arc::ptr_eq(&version.graph, &model.graph));
                versions.truncate(1);
                self.versions.insert(path, versions);
            }
        }
    }
}

fn stamp(model: &ModelConfig) -> Stamp {
    // A name on the hub is downloaded once, so it never changes. Nor do bytes in memory.
    if model.hub_name().is_some() || model.in_memory().is_some() {
        return Stamp::new();
    }
    let own = (model.path.clone(), look(&model.path));
    // Planning reports a file that cannot be read.
    let external = external_files(&model.path).unwrap_or_default();
    let paths = external.iter().map(|name| model.path.with_file_name(name));
    let others = paths.map(|path| (path.clone(), look(&path)));
    others.chain([own]).collect()
}

fn look(path: &Path) -> Option<(PathBuf, u64, SystemTime)> {
    let metadata = path.metadata().ok()?;
    let target = path.canonicalize().ok()?;
    Some((target, metadata.len(), metadata.modified().ok()?))
}
