//! The parts of an `hf://` name.

use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::Cause;

pub const SCHEME: &str = "hf://";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const ESCAPED_IN_PATHS: &AsciiSet = &ESCAPED.remove(b'/');

/// `hf://OWNER/REPO[@REVISION]/FILE`. No part can lead out of a folder that it is joined to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub owner: String,
    pub repo: String,
    pub revision: String,
    pub file: String,
}

impl Name {
    /// The name of `relative`, a path that stays within this file's folder, at `commit`.
    pub fn beside(&self, relative: &str, commit: &str) -> Self {
        let mut parts: Vec<_> = self.file.split('/').collect();
        parts.pop();
        parts.extend(
            relative
                .split('/')
                .filter(|part| !matches!(*part, "" | ".")),
        );
        Self {
            revision: commit.into(),
            file: parts.join("/"),
            ..self.clone()
        }
    }

    pub fn url(&self, endpoint: &str) -> String {
        let revision = utf8_percent_encode(&self.revision, ESCAPED);
        let file = utf8_percent_encode(&self.file, ESCAPED_IN_PATHS);
        let Self { owner, repo, .. } = self;
        format!("{endpoint}/{owner}/{repo}/resolve/{revision}/{file}")
    }
}

impl FromStr for Name {
    type Err = Cause;

    fn from_str(text: &str) -> Result<Self, Cause> {
        let parts = || {
            let (owner, rest) = text.strip_prefix(SCHEME)?.split_once('/')?;
            let (repo, rest) = rest.split_at(rest.find(['@', '/'])?);
            let (revision, file) = match rest.strip_prefix('@') {
                Some(rest) => split_revision(rest)?,
                None => ("main", &rest[1..]),
            };
            let revision = percent_decode_str(revision).decode_utf8().ok()?;
            let valid = is_word(owner) && is_word(repo) && is_path(&revision) && is_path(file);
            valid.then(|| Self {
                owner: owner.into(),
                repo: repo.into(),
                revision: revision.into(),
                file: file.into(),
            })
        };
        parts().ok_or(Cause::BadName)
    }
}

/// The hub's own references, such as `refs/pr/3`, may be written without escaping their slashes.
fn split_revision(text: &str) -> Option<(&str, &str)> {
    let special = text.starts_with("refs/pr/") || text.starts_with("refs/convert/");
    let (end, _) = text.match_indices('/').nth(if special { 2 } else { 0 })?;
    Some((&text[..end], &text[end + 1..]))
}

/// Whether `text` can be an owner, a repository or an entity tag, and so a file's name.
pub fn is_word(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    text.chars().all(allowed) && is_path(text)
}

fn is_path(text: &str) -> bool {
    !text.contains(['\\', '\0']) && text.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// Whether `text` is a Git commit's full hash.
pub fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_become_urls() {
        for (name, url) in [
            ("hf://a/b/m.onnx", "/a/b/resolve/main/m.onnx"),
            ("hf://a/b.c@v1/x/m.onnx", "/a/b.c/resolve/v1/x/m.onnx"),
            ("hf://a/b@refs/pr/3/m", "/a/b/resolve/refs%2Fpr%2F3/m"),
            ("hf://a/b@x%2Fy/m", "/a/b/resolve/x%2Fy/m"),
            ("hf://a/b/é @2#", "/a/b/resolve/main/%C3%A9%20%402%23"),
        ] {
            assert_eq!(name.parse::<Name>().unwrap().url(""), url);
        }
    }

    #[test]
    fn incomplete_and_escaping_names_are_refused() {
        for rest in [
            "",
            "a",
            "a/b",
            "a/b/",
            "a/b@v1",
            "a/b@/m",
            "/b/m",
            "../b/m",
            "a/b/../m",
            "a/b//m",
            "a/b@../m",
            "a/b@..%2Fx/m",
            "a b/c/m",
        ] {
            assert!(format!("hf://{rest}").parse::<Name>().is_err(), "{rest}");
        }
    }
}
