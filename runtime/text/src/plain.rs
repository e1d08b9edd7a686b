//! Takes out of RON what has no meaning: comments, trailing commas, `Some(..)` and odd spaces.
//!
//! They turn into blanks of the same length, so a place in the result is that place in the file.
//! Any field then takes `Some`, and a plugin in C need not parse any of these.

use std::ops::Range;

/// `text` with blanks for what has no meaning. A mistake is left for the parser to report.
pub fn blanked(text: &str) -> String {
    let mut blanks = Vec::new();
    // For each open bracket, the `Some(` that opened it, if one did.
    let mut open = Vec::new();
    let mut last = 0..0;
    for span in tokens(text) {
        let token = &text[span.clone()];
        if is_space(token) {
            blanks.push(span);
            continue;
        }
        match (&text[last.clone()], token) {
            (before, "(" | "[" | "{") => {
                open.push((before == "Some" && token == "(").then_some(last.start..span.end));
            }
            (before, ")" | "]" | "}") => {
                blanks.extend((before == ",").then_some(last));
                if let Some(Some(some)) = open.pop().filter(|_| token == ")") {
                    blanks.extend([some, span.clone()]);
                }
            }
            _ => {}
        }
        last = span;
    }
    let mut bytes = text.as_bytes().to_vec();
    for span in blanks {
        let within_lines = bytes[span].iter_mut().filter(|byte| **byte != b'\n');
        within_lines.for_each(|byte| *byte = b' ');
    }
    String::from_utf8(bytes).expect("whole characters were replaced")
}

/// Valid RON on one line, with a space after each comma and colon and no other.
pub fn tidy(text: &str) -> String {
    let spaced = |span: Range<usize>| match &text[span] {
        "," => ", ",
        ":" => ": ",
        token if is_space(token) => "",
        token => token,
    };
    tokens(text).map(spaced).collect()
}

/// `span`, grown to the whole of a quoted text that it starts in.
pub fn with_quotes(text: &str, span: Range<usize>) -> Range<usize> {
    let token = tokens(text).find(|token| token.contains(&span.start));
    let quoted = token.filter(|token| text[token.clone()].starts_with('"'));
    quoted.unwrap_or(span)
}

fn is_space(token: &str) -> bool {
    let is_invisible = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}');
    token.starts_with("//") || block_comment_len(token).is_some() || token.starts_with(is_invisible)
}

/// Comments, quoted texts and words, and every other character by itself.
fn tokens(text: &str) -> impl Iterator<Item = Range<usize>> {
    let at = |start: usize| Some(start..start + token_len(&text[start..])?);
    std::iter::successors(at(0), move |token| at(token.end))
}

/// What is never closed runs to the end.
fn token_len(rest: &str) -> Option<usize> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let after_hashes = rest.strip_prefix('r').map(|r| r.trim_start_matches('#'));
    let len = match rest.chars().next()? {
        _ if rest.starts_with("//") => rest.find(['\n', '\r']),
        _ if rest.starts_with("/*") => block_comment_len(rest),
        quote @ ('"' | '\'') => quoted_len(rest, quote),
        _ if after_hashes.is_some_and(|raw| raw.starts_with('"')) => {
            let (opening, body) = rest.split_once('"')?;
            let closing = opening.replace('r', "\"");
            body.find(&closing).map(|at| at + 2 * closing.len() + 1)
        }
        first if is_word(first) => rest.find(|c| !is_word(c)),
        first => Some(first.len_utf8()),
    };
    Some(len.unwrap_or(rest.len()))
}

fn quoted_len(rest: &str, quote: char) -> Option<usize> {
    let mut characters = rest.char_indices().skip(1);
    loop {
        match characters.next()? {
            (_, '\\') => drop(characters.next()),
            (at, c) if c == quote => return Some(at + 1),
            _ => {}
        }
    }
}

/// Block comments nest.
fn block_comment_len(rest: &str) -> Option<usize> {
    let (mut depth, mut at) = (1, 2);
    rest.strip_prefix("/*")?;
    while depth > 0 {
        (depth, at) = match rest.as_bytes().get(at..at + 2)? {
            b"/*" => (depth + 1, at + 2),
            b"*/" => (depth - 1, at + 2),
            _ => (depth, at + 1),
        };
    }
    Some(at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_has_no_meaning_goes_and_all_else_keeps_its_place() {
        let cases = [
            ("A(b: Some(4),)", "A(b:      4  )"),
            ("[Some ((1, 2),) , ]", "[      (1, 2)     ]"),
            ("a /* é /* b */\n*/ c // d", "a              \n   c     "),
            ("a // b\r\n\u{a0}c", "a      \n  c"),
        ];
        for (typed, plain) in cases {
            assert_eq!(blanked(typed), plain);
        }
        let untouched = [
            r#"("hf://a/*b*/", "\" Some(1,)", '"', Awesome(1))"#,
            r##"(r#"a" // b"#, r"\", 1)"##,
            "Some(1 /* never closed)",
            "Some(1]",
        ];
        for typed in untouched {
            assert_eq!(blanked(typed), typed);
        }
    }

    #[test]
    fn tidying_keeps_the_spaces_in_quotes() {
        assert_eq!(
            tidy("A (\n  b :\"0 ,  1\" ,c: [1,2]\n)"),
            r#"A(b: "0 ,  1", c: [1, 2])"#
        );
    }
}
