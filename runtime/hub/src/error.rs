//! Why a file could not be fetched, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};

/// A file could not be fetched. The message names the file and the cause.
#[derive(Debug, thiserror::Error)]
#[error("cannot fetch {name}: {cause}")]
pub struct Error {
    name: String,
    cause: Cause,
}

impl Error {
    pub(crate) fn new(name: &str, cause: Cause) -> Self {
        let name = name.to_owned();
        Self { name, cause }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error("the form of a name is hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE")]
    BadName,
    #[error("there is no home folder for the cache; set HF_HOME")]
    NoHome,
    #[error("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds above 0, not {0:?}")]
    BadTimeout(String),
    #[error("it is not in the cache at {}, and HF_HUB_OFFLINE is set", .0.display())]
    Offline(PathBuf),
    #[error("the request to {host} failed: {error}")]
    Network { host: String, error: ureq::Error },
    #[error("{0}")]
    Answer(String),
    #[error("{0}")]
    Model(String),
    #[error("the download broke off, and will go on from there next time: {0}")]
    Interrupted(io::Error),
    #[error("the download is damaged, and was discarded: {0}")]
    Damaged(String),
    #[error("cannot write {}: {error}", path.display())]
    Disk { path: PathBuf, error: io::Error },
}

/// For `map_err`: the cause of a failure at `path`.
pub fn disk(path: &Path) -> impl Fn(io::Error) -> Cause {
    move |error| Cause::Disk {
        path: path.to_owned(),
        error,
    }
}
