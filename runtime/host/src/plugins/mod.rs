//! Finds schedulers and devices by name, linked in or in dylibs, and opens them with their options.
//!
//! The host knows no plugin by name. Even the defaults are its caller's.

#[allow(unsafe_code)]
mod dylib;
mod registry;
mod search;

use std::fmt;
use std::path::PathBuf;

use coreloom_abi::import::{Instance, Library};
use coreloom_abi::{Entry, Level, Loop, Result, Share, Tier};
use coreloom_pool::policy::Team;

use crate::config::PluginChoice;
pub use registry::Registry;

/// What a program brings to its hosts: the plugins linked into it, and its defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plugins {
    /// Add a program's own here. A default that is taken out is looked for as a dylib, like any
    /// other plugin.
    pub linked: Vec<Entry>,
    #[doc(hidden)]
    pub defaults: Defaults,
}

impl Plugins {
    #[doc(hidden)]
    pub fn new(linked: impl IntoIterator<Item = Entry>, defaults: Defaults) -> Self {
        Library::set_log(log);
        let linked = linked.into_iter().collect();
        Self { linked, defaults }
    }
}

/// What a config gets where it says nothing.
#[derive(Clone, Debug)]
pub struct Defaults {
    pub place: PluginChoice,
    pub split: PluginChoice,
    /// The placer for masks that come from the environment. It takes `(cpus: "0-3")`.
    pub mask_placer: String,
    /// Names and drivers, in order of preference. One whose plugin is absent is left out.
    pub devices: Vec<(String, PluginChoice)>,
}

/// A plugin that was found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found {
    pub library: Library,
    /// `None` if it is linked in.
    pub file: Option<PathBuf>,
}

impl Found {
    /// Where it came from, in words.
    pub fn origin(&self) -> String {
        let file = self.file.as_ref().map(|file| file.display().to_string());
        file.unwrap_or_else(|| "linked in".to_owned())
    }

    pub fn roles(&self) -> impl Iterator<Item = Role> {
        let roles = [Role::Placer, Role::Splitter, Role::Device];
        roles.into_iter().filter(|role| role.suits(&self.library))
    }
}

/// What a config can use a plugin for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Role {
    Placer,
    Splitter,
    Device,
}

impl Role {
    /// The field of the config that names such a plugin.
    pub fn field(self) -> &'static str {
        match self {
            Self::Placer => "place",
            Self::Splitter => "split",
            Self::Device => "driver",
        }
    }

    fn suits(self, library: &Library) -> bool {
        match self {
            Self::Placer => library.is_placer(),
            Self::Splitter => library.is_splitter(),
            Self::Device => library.is_step_device() || library.is_engine(),
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Placer => "placer",
            Self::Splitter => "splitter",
            Self::Device => "driver",
        })
    }
}

/// A plugin with its options read. Cloning is cheap.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Opened {
    pub choice: PluginChoice,
    pub instance: Instance,
}

impl Opened {
    /// Asks a splitter. Its failure, or an answer that could not run the loop, is put down to it.
    pub fn split(&self, work: &Loop, tiers: &[Tier]) -> Result<Vec<Share>> {
        let shares = self.instance.split(work, tiers);
        let checked = shares.and_then(|shares| Team::check(tiers, &shares).map(|()| shares));
        let name = self.choice.name();
        checked.map_err(|error| error.context(format!("the scheduler {name} failed")))
    }
}

fn log(level: Level, message: &str) {
    match level {
        Level::Error => tracing::error!(target: "coreloom_plugin", "{message}"),
        Level::Warn => tracing::warn!(target: "coreloom_plugin", "{message}"),
        Level::Info => tracing::info!(target: "coreloom_plugin", "{message}"),
        _ => tracing::debug!(target: "coreloom_plugin", "{message}"),
    }
}
