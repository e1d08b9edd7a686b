//! Mapped files, and giving their pages back. All of the crate's unsafe code is here.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use coreloom_abi::Bytes;
use memmap2::Mmap;

/// A whole file, mapped read-only.
#[derive(Clone)]
pub(crate) struct Mapping(Arc<Mmap>);

impl Mapping {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Asked first, because opening a pipe would wait for a writer.
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        // SAFETY: the manual requires that a model's files are replaced, never rewritten in place,
        // while it loads.
        let map = unsafe { Mmap::map(&File::open(path)?) }?;
        Ok(Self(Arc::new(map)))
    }

    pub fn bytes(&self) -> Bytes {
        Bytes::from_owner(self.clone())
    }

    /// The same bytes, whose pages leave this process when the last clone is dropped.
    pub fn lend(&self, bytes: Bytes) -> Bytes {
        let mapping = self.clone();
        Bytes::from_owner(Loan { mapping, bytes })
    }

    /// Drops the pages under `part`, if it lies in this file. Reading it again brings them back.
    pub fn release(&self, part: &[u8]) {
        let offset = part.as_ptr().addr().wrapping_sub(self.0.as_ptr().addr());
        if offset >= self.0.len() || part.len() > self.0.len() - offset {
            return;
        }
        #[cfg(unix)]
        // SAFETY: the range is inside a read-only mapping of a file, so its contents stay the same.
        // Failure only means that the pages stay.
        let _ = unsafe {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            self.0.unchecked_advise_range(advice, offset, part.len())
        };
    }
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

struct Loan {
    mapping: Mapping,
    bytes: Bytes,
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.mapping.release(&self.bytes);
    }
}
