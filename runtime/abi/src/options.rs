//! Reading RON the way coreloom does everywhere: `Some` is optional, and errors carry their place.

use ron::extensions::Extensions;
use serde::Deserialize;

use crate::{Error, Result};

/// Reads `text`. An error has a byte span within it, and a suggestion where a name is near.
pub fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    let options = ron::Options::default().with_default_extension(Extensions::IMPLICIT_SOME);
    options.from_str(text).map_err(|error| {
        let start = byte_offset(text, error.span.start);
        let end = byte_offset(text, error.span.end).max(start);
        // The parser's span may begin with the blanks before the token at fault.
        let start = end - text[start..end].trim_start().len();
        let habit = habit(&error.code, &text[start..], &text[end..]).map(str::to_owned);
        Error::new(habit.unwrap_or_else(|| explain(&error.code))).at(start..end)
    })
}

/// The known name that `typed` is most likely a slip for.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // The distance is quadratic in the length, and nobody mistypes a name into a longer text.
    if typed.len() > 256 {
        return None;
    }
    let (typed, letters) = (typed.to_lowercase(), |name: &str| name.chars().count());
    known
        .into_iter()
        .map(|name| (strsim::osa_distance(&typed, &name.to_lowercase()), name))
        .filter(|&(distance, name)| distance <= letters(&typed).max(letters(name)).div_ceil(3))
        .min()
        .map(|(_, name)| name)
}

/// "unknown field `core`; did you mean `cores`?", or else the list of what is known.
pub fn unknown(what: &str, typed: &str, known: &[&str]) -> String {
    match nearest(typed, known.iter().copied()) {
        Some(name) => format!("unknown {what} `{typed}`; did you mean `{name}`?"),
        None if known.is_empty() => format!("unknown {what} `{typed}`; there are none"),
        None => format!(
            "unknown {what} `{typed}`; expected one of `{}`",
            known.join("`, `")
        ),
    }
}

/// Plain words for a slip in the syntax, many of which are habits from other formats. `rest` is
/// the text from the fault on, and `after` is what follows the fault.
fn habit(code: &ron::Error, rest: &str, after: &str) -> Option<&'static str> {
    use ron::Error::*;
    let after_digits = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    Some(match (code, rest.chars().next()) {
        (Message(_) | InvalidValueForType { .. } | MissingStructField { .. }, _) => return None,
        (InvalidEscape(_), _) => "a backslash starts an escape; write it twice, or `/` in a path",
        (ExpectedStringEnd, _) => "this text has no closing quote",
        (Eof | ExpectedComma | ExpectedIdentifier, _) if after.trim().is_empty() => {
            "the text ends before every bracket is closed"
        }
        (_, Some('\'' | '‘' | '’' | '“' | '”' | '„')) => {
            "text goes in plain double quotes: \""
        }
        (_, Some('#')) | (ExpectedAttribute, _) => "a comment starts with `//`",
        (ExpectedMapColon, _) => "expected a colon: write `name: value`",
        (SuggestRawIdentifier(_), _) => "expected a field's name: write `name: value`",
        (ExpectedIdentifier, Some('"')) => "expected a name without quotes",
        (ExpectedString, _) => "expected text in double quotes",
        (ExpectedBoolean, _) => "expected `true` or `false`",
        (ExpectedFloat, Some('0'..='9')) if after_digits.starts_with('-') => {
            "a CPU list goes in quotes, such as \"0-3,8\""
        }
        (ExpectedFloat, _) => "expected a number",
        (ExpectedInteger, _) | (ExpectedComma, Some('.')) => "expected a whole number",
        (IntegerOutOfBounds, _) => "this number is negative or too large",
        (ExpectedComma, _) => "expected a comma or a closing bracket",
        (ExpectedArray, _) => "expected a list in square brackets",
        (ExpectedMap, _) => "expected a map in braces: {\"name\": value}",
        (ExpectedStructLike | ExpectedNamedStructLike(_), _) => {
            "expected fields in round brackets: (name: value)"
        }
        (TrailingCharacters, _) => "this comes after the last bracket was closed",
        (ExceededRecursionLimit, _) => "brackets are nested too deeply",
        _ => return None,
    })
}

fn explain(code: &ron::Error) -> String {
    match code {
        ron::Error::NoSuchStructField {
            expected, found, ..
        } => unknown("field", found, expected),
        ron::Error::NoSuchEnumVariant {
            expected, found, ..
        } => unknown("value", found, expected),
        ron::Error::MissingStructField { field, .. } => format!("the field `{field}` is missing"),
        ron::Error::DuplicateStructField { field, .. } => {
            format!("the field `{field}` is given twice")
        }
        ron::Error::ExpectedDifferentStructName { expected, found } => {
            format!("expected `{expected}` or no name, not `{found}`")
        }
        ron::Error::InvalidValueForType { expected, .. } if expected.contains("nonzero") => {
            "expected a whole number above 0".to_owned()
        }
        ron::Error::Message(message) => message.clone(),
        other => {
            let mut message = other.to_string();
            if let Some(initial) = message.get_mut(..1) {
                initial.make_ascii_lowercase();
            }
            message
        }
    }
}

/// The parser counts lines and characters from 1.
fn byte_offset(text: &str, position: ron::error::Position) -> usize {
    let lines = text.split_inclusive('\n').take(position.line - 1);
    let line_start: usize = lines.map(str::len).sum();
    let before = text[line_start..].chars().take(position.col - 1);
    line_start + before.map(char::len_utf8).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CoreClass, CpuSet};

    #[derive(Debug, Deserialize, PartialEq)]
    #[serde(deny_unknown_fields)]
    struct Options {
        cores: Option<u32>,
        class: Option<CoreClass>,
        cpus: Option<CpuSet>,
    }

    #[test]
    fn some_is_optional() {
        assert_eq!(parse::<Options>("(cores: 4)"), parse("(cores: Some(4),)"));
        assert_eq!(parse::<Options>("(cores: 4)").unwrap().cores, Some(4));
    }

    #[test]
    fn errors_point_at_the_token() {
        let cases = [
            ("(/* é */\n  core: 4)", "core", "did you mean `cores`?"),
            (
                "(class: efficient)",
                "efficient",
                "did you mean `Efficient`?",
            ),
            ("(speed: 1)", "speed", "one of `cores`, `class`, `cpus`"),
            ("(cpus: 4)", "4", "a count or a CPU number"),
        ];
        for (text, token, message) in cases {
            let error = parse::<Options>(text).unwrap_err();
            assert_eq!(&text[error.span.clone().unwrap()], token);
            assert!(error.message.contains(message), "{error}");
        }
    }
}
