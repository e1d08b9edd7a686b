//! What the end-to-end tests share: a scratch folder, the command, and the plugins' dylibs.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// The root of the repository.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The dylib of a plugin crate, such as `coreloom_shared`. Cargo builds it beside this binary
/// for every dependency and dev-dependency of `coreloom` that has the crate type `cdylib`.
pub fn dylib(library: &str) -> PathBuf {
    let name = format!("{DLL_PREFIX}{library}{DLL_SUFFIX}");
    let path = std::env::current_exe().unwrap().with_file_name(name);
    assert!(path.exists(), "{} was not built", path.display());
    path
}

/// A temporary folder that the command runs in.
pub struct Folder(TempDir);

impl Default for Folder {
    fn default() -> Self {
        Self::new()
    }
}

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file, and the folders that lead to it.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// The command, in this folder, without the user's settings and with the hub switched off.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_coreloom"));
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            let ours = ["CORELOOM_", "HF_", "HUGGING"].map(|start| text.starts_with(start));
            if ours.contains(&true) && text != "CORELOOM_MAX_ISA" {
                command.env_remove(name);
            }
        }
        command.env("HF_HOME", self.path("hf"));
        command.env("HF_HUB_OFFLINE", "1");
        command.current_dir(self.0.path()).args(args);
        command
    }

    /// Runs the command to its end.
    pub fn coreloom(&self, args: &[&str]) -> Finished {
        finish(&mut self.command(args))
    }
}

/// Runs a command to its end.
pub fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap();
    Finished {
        status: output.status.code(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

/// What a command left behind.
#[derive(Debug)]
pub struct Finished {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Standard output, of a command that must have succeeded.
    #[track_caller]
    pub fn text(self) -> String {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self.stdout
    }

    /// Standard output as JSON, of a command that must have succeeded.
    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    /// Standard error, of a command that must have failed with status 1.
    #[track_caller]
    pub fn failure(self) -> String {
        assert_eq!(self.status, Some(1), "{self:?}");
        self.stderr
    }
}

/// Fails, showing `text`, unless it holds every one of `parts`.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
