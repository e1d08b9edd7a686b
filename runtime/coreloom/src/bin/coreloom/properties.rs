//! `coreloom properties`: loads a config, and shows what each model then is.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use coreloom::Host;
use coreloom_host::report::Table;
use serde_json::{Map, Value, json};

use crate::Format;

#[derive(clap::Args)]
pub struct Args {
    /// A RON file, or a bare .onnx path or hf:// name
    config: PathBuf,
    /// First wait, for at most so long, until each model under Auto is on its best device
    #[arg(long, value_name = "SECONDS")]
    wait: Option<u32>,
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

pub fn run(args: Args, out: &mut dyn Write) -> Result<()> {
    let host = Host::from_file(&args.config)?;
    let (start, mut models) = (Instant::now(), Map::new());
    for model in host.models() {
        let name = model.name();
        if let Some(seconds) = args.wait {
            let left = Duration::from_secs(seconds.into()).saturating_sub(start.elapsed());
            let is_ready = model.wait_until_ready(left)?;
            ensure!(
                is_ready,
                "the device of {name:?} is not ready after {seconds} s"
            );
        }
        models.insert(name.to_owned(), model.properties()?.to_json());
    }
    match args.format {
        Format::Text => write!(out, "{}", table(&models))?,
        Format::Json => writeln!(out, "{:#}", json!({"models": models}))?,
    }
    Ok(())
}

fn table(models: &Map<String, Value>) -> Table {
    let mut table = Table::new(&["model", "property", "value"]);
    for (name, entry) in models {
        let properties = entry.as_object().into_iter().flatten();
        for (property, value) in properties.filter(|(_, value)| !value.is_null()) {
            table.row(&[name, property, value]);
        }
    }
    table
}
