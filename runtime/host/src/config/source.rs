//! The text that a config came from, kept so that later errors can point into it.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coreloom_text::plain;
use ron::value::RawValue;
use serde::de::{self, Deserializer as _};

use super::{Config, ConfigError, Location, PluginChoice};

/// Empty for a config built in code.
#[derive(Clone, Default)]
pub struct Source {
    pub name: String,
    pub text: Arc<str>,
    /// What is parsed: `text`, with blanks for what has no meaning.
    pub plain: Arc<str>,
    /// What the config's relative paths start from.
    pub folder: PathBuf,
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl Source {
    pub fn error(&self, span: Option<Range<usize>>, message: impl fmt::Display) -> ConfigError {
        let span = span.map(|span| plain::with_quotes(&self.plain, span));
        let location = span.map(|span| Location::new(&self.name, &self.text, span));
        ConfigError::new(message).at(location)
    }

    /// The text of the value that `keys` lead to.
    fn find(&self, keys: &[&str]) -> Option<&str> {
        keys.iter()
            .try_fold(&*self.plain, |text, key| field(text, key))
    }

    /// Where `part`, a slice of the text, lies in it.
    fn span_of(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr() - self.plain.as_ptr().addr();
        start..start + part.len()
    }

    /// Where `needle` is written in the value at `keys`, or else where that value is.
    fn locate(&self, keys: &[&str], needle: &str) -> Option<Range<usize>> {
        let value = self.find(keys)?;
        // In a list, one item may begin with the whole of another.
        let items = ron::from_str::<Vec<&RawValue>>(value).unwrap_or_default();
        let mut items = items.iter().map(|item| item.trim().get_ron());
        let within = value.matches(needle).next().filter(|_| !needle.is_empty());
        let found = items.find(|item| *item == needle).or(within);
        Some(self.span_of(found.unwrap_or(value)))
    }
}

impl Config {
    /// The folder that relative paths start from: the file's, or else the working directory.
    pub(crate) fn folder(&self) -> &Path {
        &self.source.folder
    }

    /// An error at the value that `keys` lead to, such as `["models", "search", "place"]`.
    pub(crate) fn error_at(&self, keys: &[&str], message: impl fmt::Display) -> ConfigError {
        self.source.error(self.source.locate(keys, ""), message)
    }

    /// An error at the string `name`, within the value that `keys` lead to.
    pub(crate) fn error_at_name(
        &self,
        keys: &[&str],
        name: &str,
        message: impl fmt::Display,
    ) -> ConfigError {
        let span = self.source.locate(keys, &format!("{name:?}"));
        self.source.error(span, message)
    }

    /// An error in `choice`, which is written at `keys`: at the bytes `within` of its options,
    /// or else at its name.
    pub(crate) fn error_in_choice(
        &self,
        keys: &[&str],
        choice: &PluginChoice,
        within: Option<Range<usize>>,
        message: impl fmt::Display,
    ) -> ConfigError {
        let span = self.source.locate(keys, choice.text()).map(|whole| {
            let name = whole.start..whole.start + choice.name().len();
            let options = whole.end.saturating_sub(choice.options().len());
            let shift = |at: usize| options.saturating_add(at).min(whole.end);
            match within.filter(|_| name.end < whole.end) {
                Some(span) => shift(span.start)..shift(span.end),
                None => name,
            }
        });
        self.source.error(span, message)
    }
}

/// The text of the entry `key` of the struct or map that `text` holds.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    struct Field<'k>(&'k str);
    impl<'de> de::Visitor<'de> for Field<'_> {
        type Value = Option<&'de RawValue>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a struct or a map")
        }

        fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut found = None;
            while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
                found = found.or((key == self.0).then_some(value));
            }
            Ok(found)
        }
    }
    let mut deserializer = ron::Deserializer::from_str(text).ok()?;
    let value = deserializer.deserialize_any(Field(key)).ok()??;
    Some(value.trim().get_ron())
}
