//! Reads a config from a file or from text.

use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use coreloom_abi::{Error, options};
use coreloom_text::plain;

use super::source::Source;
use super::{Config, ConfigError, ModelConfig};

/// Room for tens of thousands of models.
const MAX_MIB: u64 = 4;

const EXAMPLE: &str = r#"the shortest is Host(models: {"name": (path: "model.onnx")})"#;

impl Config {
    /// Reads a RON file. A bare `.onnx` path or `hf://` name stands for a host with one model,
    /// named `model`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let model = ModelConfig::new(path);
        let is_onnx = path
            .extension()
            .is_some_and(|e| e.eq_ignore_ascii_case("onnx"));
        if is_onnx || model.hub_name().is_some() {
            return Ok(Self::new().with_model(Self::SOLE_MODEL, model));
        }
        let name = path.display().to_string();
        let fail = |cause: io::Error| {
            let hint = match cause.kind() {
                io::ErrorKind::FileTooLarge => "; if this is a model, its name must end in .onnx",
                _ => "",
            };
            ConfigError::new(format!("cannot read {name}: {cause}{hint}"))
        };
        let text = coreloom_text::read(path, MAX_MIB).map_err(fail)?;
        // Absolute, so that the paths keep their meaning if the working directory changes.
        let absolute = std::path::absolute(path).map_err(fail)?;
        let folder = absolute.parent().unwrap_or(&absolute);
        Self::parse(&name, &text, folder)
    }

    fn parse(name: &str, text: &str, folder: &Path) -> Result<Self, ConfigError> {
        let source = Source {
            name: name.to_owned(),
            text: text.into(),
            plain: plain::blanked(text).into(),
            folder: folder.to_owned(),
        };
        let mut config: Self =
            options::parse(&source.plain).map_err(|error| explain(&source, error))?;
        for model in config.models.values_mut() {
            if model.hub_name().is_none() {
                model.path = folder.join(&model.path);
            }
            let samples = model.samples.iter().map(|sample| folder.join(sample));
            model.samples = samples.collect();
        }
        config.source = source;
        Ok(config)
    }
}

/// Reads RON text. Its relative paths start from the working directory.
impl FromStr for Config {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::parse("config", text, &PathBuf::new())
    }
}

fn explain(source: &Source, error: Error) -> ConfigError {
    let text = &source.plain;
    // The parser learns that a whole value is wrong only at its end.
    let found = error.message.split_once(", but found ");
    let value = found.zip(error.span.clone()).and_then(|((_, value), at)| {
        let start = text[..at.end].rfind(value)?;
        Some(start..start + value.len())
    });
    // RON starts with a bracket, which may have a name before it.
    let is_comment = |line: &&str| line.trim().is_empty() || line.trim_start().starts_with('#');
    let first = text.lines().find(|line| !is_comment(line));
    let after_name = first.map(|line| line.trim().trim_start_matches(char::is_alphabetic));
    let message = match after_name.map(str::trim_start) {
        None => format!("the config is empty; {EXAMPLE}"),
        Some(rest) if rest.is_empty() || rest.starts_with('(') => error.message,
        Some(_) if text.trim_start().starts_with("Host") => error.message,
        Some(_) => format!("the config must be RON, not YAML, JSON or TOML; {EXAMPLE}"),
    };
    source.error(value.or(error.span), message)
}
