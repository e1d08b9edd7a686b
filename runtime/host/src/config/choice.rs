//! A plugin named by its RON type, with its options still as text.

use std::fmt;
use std::str::FromStr;

use coreloom_text::plain;
use ron::value::RawValue;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::ConfigError;

/// A scheduler or a driver with its options, such as `Reserved(cores: 4)`.
///
/// In code, parse one: `"FixedBlock(size: 16)".parse()?`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PluginChoice {
    /// Valid RON that starts with the name.
    text: String,
    name_len: usize,
}

impl PluginChoice {
    pub fn name(&self) -> &str {
        &self.text[..self.name_len]
    }

    /// What follows the name, brackets included. A bare name has the options `()`.
    pub fn options(&self) -> &str {
        match self.text[self.name_len..].trim_start() {
            "" => "()",
            options => options,
        }
    }

    /// The choice with the layout that it has in the config.
    pub(super) fn text(&self) -> &str {
        &self.text
    }

    fn from_raw(raw: &RawValue) -> Result<Self, String> {
        let text = raw.trim().get_ron();
        let rest = text.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
        if !text.starts_with(char::is_alphabetic) || rest.starts_with(['"', '\'', '#']) {
            return Err(format!(
                "expected a plugin's name without quotes, and its options in brackets, \
                 such as Name(option: 1), but found {text}"
            ));
        }
        Ok(Self {
            text: text.to_owned(),
            name_len: text.len() - rest.len(),
        })
    }
}

impl FromStr for PluginChoice {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let blanked = plain::blanked(text);
        let raw = RawValue::from_ron(&blanked)
            .map_err(|error| ConfigError::new(format!("{text} is not valid RON: {error}")))?;
        Self::from_raw(raw).map_err(ConfigError::new)
    }
}

/// The choice on one line.
impl fmt::Display for PluginChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&plain::tidy(&self.text))
    }
}

impl<'de> Deserialize<'de> for PluginChoice {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_raw(<&RawValue>::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

/// One way to place a model or a pool.
///
/// In code, parse one: `"Reserved(cores: 2)".parse()?`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// Wherever this scheduler says.
    Placer(PluginChoice),
    /// On the CPUs of the pool of this name.
    Pool(String),
}

impl TryFrom<PluginChoice> for Place {
    type Error = ConfigError;

    fn try_from(choice: PluginChoice) -> Result<Self, ConfigError> {
        if choice.name() != "Pool" {
            return Ok(Self::Placer(choice));
        }
        match ron::from_str(choice.options()) {
            Ok((name,)) => Ok(Self::Pool(name)),
            Err(_) => Err(ConfigError::new(format!(
                "expected the name of a pool in quotes, such as Pool(\"decode\"), but found {}",
                choice.text
            ))),
        }
    }
}

impl FromStr for Place {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        text.parse::<PluginChoice>()?.try_into()
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Placer(choice) => choice.fmt(f),
            Self::Pool(name) => write!(f, "Pool({name:?})"),
        }
    }
}

/// Reads one place, or a list of alternatives.
pub fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Place>, D::Error> {
    let text = <&RawValue>::deserialize(deserializer)?.trim().get_ron();
    let places = match ron::from_str::<Vec<&RawValue>>(text) {
        Ok(list) => list.iter().map(|raw| raw.get_ron()).collect(),
        Err(_) => vec![text],
    };
    if places.is_empty() {
        return Err(D::Error::custom("the list of alternatives is empty"));
    }
    let parse = |text: &str| text.parse().map_err(D::Error::custom);
    places.into_iter().map(parse).collect()
}
