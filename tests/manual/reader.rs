//! Follows a page of the manual as a reader would. A block that nothing runs is a failure.
//!
//! | Block | Is |
//! |---|---|
//! | `console` | run: each `$` line must print the lines below it, with `...` for any text |
//! | `sh` | run, but for the commands that build, which are left to `cargo xtask verify` |
//! | any whose first line is a comment with a file's name | saved, and must be named by a block that runs |

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Finished, Folder, finish, repository};

/// What other tests take from the pages: all the blocks of a language, or one file.
const ELSEWHERE: &[(&str, &[&str])] = &[
    // xtask/snippets
    ("README.md", &["rust"]),
    ("docs/auto.md", &["rust"]),
    ("docs/library.md", &["rust"]),
    // cargo xtask test-python
    ("docs/python.md", &["python"]),
    // cargo xtask test-clients
    ("docs/serving.md", &["sh", "console", "python", "yaml"]),
    // cargo xtask verify
    ("docs/devices.md", &["ort.ron"]),
    ("docs/gpu.md", &["gpu.ron"]),
    ("docs/install.md", &["toml"]),
    // These are diagrams.
    ("docs/architecture.md", &["text"]),
];

/// The paths of the README and of the manual's pages, from the repository's root.
pub fn pages() -> Vec<String> {
    let files = fs::read_dir(repository().join("docs")).unwrap();
    let paths = files.map(|file| format!("docs/{}", file.unwrap().file_name().display()));
    let pages = paths.filter(|path| path.ends_with(".md"));
    pages.chain(["README.md".to_owned()]).collect()
}

pub fn read(page: &str) -> String {
    fs::read_to_string(repository().join(page)).unwrap()
}

pub struct Block<'a> {
    pub language: &'a str,
    pub text: &'a str,
}

impl Block<'_> {
    fn file(&self) -> Option<&str> {
        let (mark, name) = self.text.lines().next()?.split_once(' ')?;
        (["//", "#"].contains(&mark) && !name.contains(' ')).then_some(name)
    }
}

pub fn blocks(text: &str) -> Vec<Block<'_>> {
    let fenced = text.split("```").skip(1).step_by(2);
    let parts = fenced.map(|block| block.split_once('\n').unwrap());
    Vec::from_iter(parts.map(|(language, text)| Block { language, text }))
}

pub fn follow(folder: &Folder, page: &str) {
    let text = read(page);
    let blocks = blocks(&text);
    let is_elsewhere = |what| (ELSEWHERE.iter()).any(|it| it.0 == page && it.1.contains(&what));
    for block in blocks.iter().filter(|block| !is_elsewhere(block.language)) {
        match (block.language, block.file()) {
            ("console", _) => {
                let steps = format!("\n{}", block.text.trim_end());
                let (before, steps) = steps.split_once("\n$ ").unwrap();
                assert_eq!(before, "", "no command prints this, in {page}");
                steps.split("\n$ ").for_each(|step| check(folder, step));
            }
            ("sh", _) => {
                let lines = block.text.replace("\\\n", "");
                lines.lines().for_each(|line| run(folder, page, line));
            }
            (_, Some(file)) => {
                let root = file.split('/').next().unwrap();
                let names_it = |it: &Block| it.file().is_none() && it.text.contains(root);
                let is_used = is_elsewhere(file) || blocks.iter().any(names_it);
                assert!(is_used, "nothing in {page} uses {file}");
                folder.write(file, block.text);
            }
            (_, None) => panic!("nothing runs this block of {page}:\n{}", block.text),
        }
    }
}

/// Runs a line of an `sh` block.
fn run(folder: &Folder, page: &str, line: &str) {
    let finished = match Vec::from_iter(line.split(' '))[..] {
        ["cargo", ..] => return,
        ["pip", "install", ..] if page == "docs/install.md" => return,
        ["coreloom", "bench", ..] => shell(folder, &format!("{line} --seconds 0.1")),
        ["coreloom" | "source", ..] => shell(folder, line),
        _ => panic!("nothing runs this line of {page}: {line}"),
    };
    // The status of `source <(..)` is not that of the command in it.
    let has_worked = finished.status == Some(0) && !finished.stderr.contains("error");
    assert!(has_worked, "{line}\n{finished:?}");
}

/// Runs a command, and compares what it prints with the lines after it.
fn check(folder: &Folder, step: &str) {
    let (line, expected) = step.split_once('\n').unwrap_or((step, ""));
    let finished = shell(folder, line);
    let printed = format!("{}{}", finished.stdout, finished.stderr);
    let status = i32::from(expected.starts_with("error:"));
    assert_eq!(finished.status, Some(status), "{line}\n{printed}");
    assert!(fits(expected, printed.trim_end()), "{line}\n{printed}");
}

fn fits(pattern: &str, text: &str) -> bool {
    match pattern.split_once("...") {
        None => pattern == text,
        Some((start, pattern)) => text.strip_prefix(start).is_some_and(|rest| {
            let mut starts = (0..=rest.len()).filter_map(|at| rest.get(at..));
            starts.any(|rest| fits(pattern, rest))
        }),
    }
}

/// Kept between runs, since a plugin's dependencies take most of a minute to build.
pub fn target_folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("manual")
}

pub fn shell(folder: &Folder, line: &str) -> Finished {
    let coreloom = folder.command(&[]);
    let mut shell = Command::new("bash");
    for (name, value) in coreloom.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    let binaries = Path::new(coreloom.get_program()).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    shell.env("PATH", path).env("CARGO_NET_OFFLINE", "true");
    shell.env("CARGO_TARGET_DIR", target_folder());
    shell.env("CARGO_PROFILE_DEV_DEBUG", "false");
    finish(shell.args(["-c", line]).current_dir(folder.path("")))
}
