//! Why a config cannot be read or carried out, shown at its line where it has one.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// A mistake in a config, or something that it asks for and cannot have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    message: String,
    location: Option<Box<Location>>,
}

/// A place in a config file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    pub file: String,
    /// Counted from 1.
    pub line: usize,
    /// Counted from 1, in characters.
    pub column: usize,
    source_line: String,
    /// The bytes of `source_line` that are at fault.
    span: Range<usize>,
}

impl Location {
    /// Where `span` starts in `text`. A span from a plugin may be anything, so it is clamped.
    pub(super) fn new(file: &str, text: &str, span: Range<usize>) -> Self {
        let start = text.floor_char_boundary(span.start);
        let line_start = text[..start].rfind('\n').map_or(0, |at| at + 1);
        let source_line = text[line_start..].lines().next().unwrap_or_default();
        let within = |at: usize| source_line.floor_char_boundary(at.max(start) - line_start);
        Self {
            file: file.to_owned(),
            line: text[..start].matches('\n').count() + 1,
            column: text[line_start..start].chars().count() + 1,
            source_line: source_line.to_owned(),
            span: within(start)..within(span.end),
        }
    }
}

impl ConfigError {
    pub(crate) fn new(message: impl fmt::Display) -> Self {
        Self {
            message: message.to_string(),
            location: None,
        }
    }

    pub(super) fn at(mut self, location: Option<Location>) -> Self {
        self.location = location.map(Box::new);
        self
    }

    /// The cause, without the excerpt of the file.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// `None` for a config built in code, and for a cause that lies outside the file.
    pub fn location(&self) -> Option<&Location> {
        self.location.as_deref()
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(at) = &self.location else {
            return f.write_str(&self.message);
        };
        let snippet = Snippet::source(&at.source_line)
            .path(&at.file)
            .line_start(at.line)
            .annotation(AnnotationKind::Primary.span(at.span.clone()));
        let title = Level::ERROR.no_name().secondary_title(&self.message);
        f.write_str(&Renderer::plain().render(&[title.element(snippet)]))
    }
}

impl std::error::Error for ConfigError {}
