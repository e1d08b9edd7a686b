//! The layout of the Hugging Face cache.
//!
//! ```text
//! .locks/models--OWNER--REPO/ETAG.lock     held while that blob is written
//! models--OWNER--REPO/
//!     blobs/ETAG                           the bytes
//!     snapshots/COMMIT/FILE                a relative link to a blob
//!     refs/REVISION                        the commit of a branch or tag
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::client::Remote;
use crate::error::disk;
use crate::name::is_commit;
use crate::{Cached, Cause, Name};

/// One repository's part of the cache.
pub struct Repository {
    folder: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, name: &Name) -> Self {
        let folder = format!("models--{}--{}", name.owner, name.repo);
        Self {
            locks: cache.join(".locks").join(&folder),
            folder: cache.join(folder),
        }
    }

    pub fn find(&self, name: &Name) -> Option<Cached> {
        let commit = match is_commit(&name.revision) {
            true => name.revision.clone(),
            false => fs::read_to_string(self.reference(name)).ok()?.trim().into(),
        };
        let path = self.snapshot(&commit, name);
        (is_commit(&commit) && path.is_file()).then_some(Cached { commit, path })
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// Waits for the sole right to write a blob, which lasts until the file is dropped.
    pub fn lock(&self, etag: &str) -> Result<File, Cause> {
        let path = self.locks.join(format!("{etag}.lock"));
        let file = create(&path, |path| File::create(path))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            tracing::warn!(
                "waiting for another download, which holds {}",
                path.display()
            );
        }
        file.lock().map_err(disk(&path))?;
        Ok(file)
    }

    /// Gives a complete blob its name. The caller holds the blob's lock.
    pub fn publish(&self, name: &Name, remote: &Remote) -> Result<Cached, Cause> {
        let path = self.snapshot(&remote.commit, name);
        if !path.is_file() {
            let up = "../".repeat(name.file.split('/').count() + 1);
            let target = PathBuf::from(format!("{up}blobs/{}", remote.etag));
            replace(&path, &remote.etag, |new| link(&target, new))?;
        }
        if !is_commit(&name.revision) {
            let write = |new: &Path| fs::write(new, &remote.commit);
            replace(&self.reference(name), &remote.etag, write)?;
        }
        let commit = remote.commit.clone();
        Ok(Cached { commit, path })
    }

    fn reference(&self, name: &Name) -> PathBuf {
        self.folder.join("refs").join(&name.revision)
    }

    fn snapshot(&self, commit: &str, name: &Name) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(&name.file)
    }
}

/// Calls `make` once the folders that lead to `path` exist.
pub fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Cause> {
    let folder = path.parent().expect("the path is inside the cache");
    fs::create_dir_all(folder).map_err(disk(folder))?;
    make(path).map_err(disk(path))
}

/// Makes a file under a name that the lock on `etag` keeps for us, and moves it into place, so
/// that no reader sees half of it.
fn replace(
    path: &Path,
    etag: &str,
    make: impl FnOnce(&Path) -> io::Result<()>,
) -> Result<(), Cause> {
    let new = path.with_file_name(format!("{etag}.tmp"));
    let _ = fs::remove_file(&new);
    create(&new, make)?;
    fs::rename(&new, path).map_err(disk(path))
}

#[cfg(unix)]
fn link(target: &Path, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, path)
}

#[cfg(not(unix))]
fn link(target: &Path, path: &Path) -> io::Result<()> {
    fs::hard_link(path.with_file_name(target), path)
}
