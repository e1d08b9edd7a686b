//! Reads RON files as people save and type them, so that configs and topologies take the same forms.

#![forbid(unsafe_code)]

pub mod plain;

use std::fs::File;
use std::io::{Error, ErrorKind, Read, Result};
use std::path::Path;

/// Reads a file, but no more than `max_mib` of one that never ends.
pub fn read_bytes(path: &Path, max_mib: u64) -> Result<Vec<u8>> {
    let (mut bytes, limit) = (Vec::new(), max_mib << 20);
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        let cause = format!("it may be at most {max_mib} MiB");
        return Err(Error::new(ErrorKind::FileTooLarge, cause));
    }
    Ok(bytes)
}

/// The same as UTF-8, without a byte-order mark.
pub fn read(path: &Path, max_mib: u64) -> Result<String> {
    match String::from_utf8(read_bytes(path, max_mib)?) {
        // UTF-16 without a mark can be valid UTF-8, but is full of NULs.
        Ok(text) if !text.contains('\0') => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        _ => Err(Error::other(
            "it is not UTF-8 text; if it is UTF-16 or in another encoding, save it as UTF-8",
        )),
    }
}
