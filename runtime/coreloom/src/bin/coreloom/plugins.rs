//! `coreloom plugins`: the schedulers and devices found, their origin and their options.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use coreloom::Config;
use coreloom::config::Environment;
use coreloom_host::plugins::{Registry, Role};

#[derive(clap::Args)]
pub struct Args {
    /// A config whose `plugins` are loaded too
    config: Option<PathBuf>,
}

const SECTIONS: [(Role, &str); 3] = [
    (Role::Placer, "Schedulers that give out CPUs"),
    (Role::Splitter, "Schedulers that cut loops into blocks"),
    (Role::Device, "Devices"),
];

pub fn run(args: Args, out: &mut dyn Write) -> Result<()> {
    let config = args
        .config
        .map(Config::from_file)
        .transpose()?
        .unwrap_or_default();
    let (plugins, environment) = (coreloom::built_in_plugins(), Environment::from_process()?);
    let mut registry = Registry::new(&config, &plugins, &environment)?;
    for problem in registry.load_searchable() {
        tracing::warn!("{problem}");
    }
    let mut sections = Vec::new();
    for (role, heading) in SECTIONS {
        let mut text = format!("{heading}, for `{}`\n", role.field());
        for found in registry
            .found()
            .filter(|found| found.roles().any(|its| its == role))
        {
            let (name, summary) = (found.library.name(), found.library.summary());
            text += &format!("  {name} ({}): {summary}\n", found.origin());
            text.extend(
                found
                    .library
                    .options()
                    .lines()
                    .map(|line| format!("      {line}\n")),
            );
        }
        sections.push(text);
    }
    Ok(out.write_all(sections.join("\n").as_bytes())?)
}
