//! The plugins that one config can use.

use std::collections::BTreeMap;
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};

use coreloom_abi::import::Library;
use coreloom_abi::options;

use super::{Defaults, Found, Opened, Plugins, Role, dylib, search};
use crate::config::{Config, ConfigError, Environment, PluginChoice};

/// The linked plugins, those that the config lists, and those found by name since.
#[derive(Debug)]
pub struct Registry<'a> {
    config: &'a Config,
    defaults: &'a Defaults,
    plugin_path: &'a [PathBuf],
    found: BTreeMap<String, Found>,
    /// So that a thousand models with one choice share one instance.
    opened: BTreeMap<PluginChoice, Opened>,
}

impl<'a> Registry<'a> {
    /// Loads the libraries that `config` lists.
    pub fn new(
        config: &'a Config,
        plugins: &'a Plugins,
        environment: &'a Environment,
    ) -> Result<Self, ConfigError> {
        let mut registry = Self {
            config,
            defaults: &plugins.defaults,
            plugin_path: &environment.plugin_path,
            found: BTreeMap::new(),
            opened: BTreeMap::new(),
        };
        for library in plugins.linked.iter().copied().map(Library::linked) {
            let file = None;
            registry
                .add(Found { library, file })
                .map_err(ConfigError::new)?;
        }
        for listed in &config.plugins {
            let name = listed.to_string_lossy();
            let loaded = registry
                .locate(listed)
                .and_then(|file| registry.load(&file));
            loaded.map_err(|cause| config.error_at_name(&["plugins"], &name, cause))?;
        }
        Ok(registry)
    }

    pub fn defaults(&self) -> &'a Defaults {
        self.defaults
    }

    /// In order of name.
    pub fn found(&self) -> impl Iterator<Item = &Found> {
        self.found.values()
    }

    /// Loads all that a search by name could find, for a listing, and returns what went wrong.
    pub fn load_searchable(&mut self) -> Vec<String> {
        // A binary's folder may be full of libraries that have nothing to do with it.
        let is_ours = |file: &PathBuf| search::library_name(file).starts_with("coreloom_");
        let beside = search::beside_binary().map(|folder| search::dylibs_in(&folder));
        let on_path = self.plugin_path.iter().flat_map(|f| search::dylibs_in(f));
        let mut problems = Vec::new();
        for file in on_path.chain(beside.into_iter().flatten().filter(is_ours)) {
            if !self.found.keys().any(|n| search::is_named_for(&file, n)) {
                problems.extend(self.load(&file).err());
            }
        }
        problems
    }

    /// Whether there is a plugin called `name`, which is searched for if it is not yet known.
    pub(crate) fn has(&mut self, name: &str) -> Result<bool, String> {
        if !self.found.contains_key(name)
            && let Some(file) = search::find(&self.folders(), name)
        {
            self.load(&file)?;
        }
        Ok(self.found.contains_key(name))
    }

    /// Reads the options of `choice`, which the config has at `keys`.
    pub fn open(
        &mut self,
        choice: &PluginChoice,
        role: Role,
        keys: &[&str],
    ) -> Result<Opened, ConfigError> {
        let (config, name) = (self.config, choice.name());
        let fail = |span, message: String| config.error_in_choice(keys, choice, span, message);
        if !self.has(name).map_err(|cause| fail(None, cause))? {
            return Err(fail(None, self.not_found(name, role)));
        }
        let found = &self.found[name];
        if !role.suits(&found.library) {
            let fields: Vec<_> = found.roles().map(Role::field).collect();
            let message = match fields.first() {
                Some(field) => format!("{name} is no {role}; it belongs in `{field}`"),
                None => format!(
                    "{name} ({}) offers nothing that this host knows",
                    found.origin()
                ),
            };
            return Err(fail(None, message));
        }
        if let Some(opened) = self.opened.get(choice) {
            return Ok(opened.clone());
        }
        let instance = found.library.open(choice.options(), config.folder());
        let opened = Opened {
            choice: choice.clone(),
            instance: instance.map_err(|e| fail(e.span, format!("{name}: {}", e.message)))?,
        };
        self.opened.insert(choice.clone(), opened.clone());
        Ok(opened)
    }

    fn not_found(&self, name: &str, role: Role) -> String {
        let suitable = self.found().filter(|found| role.suits(&found.library));
        let mut known: Vec<&str> = suitable.map(|found| found.library.name()).collect();
        known.extend((role == Role::Placer).then_some("Pool"));
        let unknown = options::unknown(&role.to_string(), name, &known);
        if options::nearest(name, known).is_some() {
            return unknown;
        }
        format!(
            "{unknown}\nIf it is a plugin, list its library in `plugins`, or put \
             {DLL_PREFIX}{}{DLL_SUFFIX} in CORELOOM_PLUGIN_PATH or beside the program",
            name.to_lowercase()
        )
    }

    fn folders(&self) -> Vec<PathBuf> {
        let on_path = self.plugin_path.iter().cloned();
        on_path.chain(search::beside_binary()).collect()
    }

    /// The file that an entry of `plugins` means: a path from the config's folder, or a name.
    fn locate(&self, listed: &Path) -> Result<PathBuf, String> {
        if listed.components().count() > 1 {
            return Ok(self.config.folder().join(listed));
        }
        let folders = [vec![self.config.folder().to_owned()], self.folders()].concat();
        let mut files = folders.iter().map(|folder| folder.join(listed));
        let by_name = || search::find(&folders, &listed.to_string_lossy());
        let file = files.find(|file| file.is_file()).or_else(by_name);
        file.ok_or_else(|| {
            format!(
                "the plugin {} is not beside the config, in CORELOOM_PLUGIN_PATH, \
                 or beside the program",
                listed.display()
            )
        })
    }

    fn load(&mut self, file: &Path) -> Result<(), String> {
        let fail = |cause: String| format!("cannot load the plugin {}: {cause}", file.display());
        let real = file.canonicalize().map_err(|e| fail(e.to_string()))?;
        if self.found().any(|found| found.file.as_ref() == Some(&real)) {
            return Ok(());
        }
        let library = dylib::load(&real, file).map_err(fail)?;
        let file = Some(real);
        self.add(Found { library, file })
    }

    fn add(&mut self, found: Found) -> Result<(), String> {
        let name = found.library.name().to_owned();
        if let Some(first) = self.found.get(&name) {
            let (first, second) = (first.origin(), found.origin());
            return Err(format!(
                "two plugins are named {name}: {first}, and {second}"
            ));
        }
        self.found.insert(name, found);
        Ok(())
    }
}
